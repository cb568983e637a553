pub fn all() -> Vec<crate::support::Trial> {
    vec![]
}

//! Rules, the matcher and the tools around them.
use uopc::{rewrite::*};
#[test]
fn smoke() {
    let a = PatternMatcher::<()>::parse("a", include_str!("../../src/lower/rules/algebra.rules")).unwrap();
    let a = a + PatternMatcher::parse("f", include_str!("../../src/lower/rules/fast_math.rules")).unwrap();
    let a = a + Search::index_rules().unwrap(); let only = std::env::var("ONLY").unwrap_or_default(); let a = a.filter(|r| only.split(',').any(|o| r.name().contains(o) || r.file() == o));
    let mut t = std::time::Instant::now();
    let mut t = t;
    for f in Prover::new().with_timeout(std::time::Duration::from_secs(2)).prove(&a, &mut ()) { println!("{f} {:?}", t.elapsed()); t = std::time::Instant::now(); }
}

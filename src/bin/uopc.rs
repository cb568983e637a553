//! The `uopc` command, with the built-in backends.

fn main() -> std::process::ExitCode {
    uopc::cli::main(registry())
}

#[cfg(not(feature = "models"))]
fn registry() -> uopc::Registry {
    uopc::Registry::new()
}

#[cfg(feature = "models")]
fn registry() -> uopc::Registry {
    use std::hash::{DefaultHasher, Hash, Hasher};

    let mut seed = DefaultHasher::new();
    std::env::var_os("UOPC_MODEL_SEED").hash(&mut seed);
    uopc::models::registry(&uopc::models::Panel::new(seed.finish()).into())
}

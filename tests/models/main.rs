//! The backends that have models, each driving its model.

mod common;
#[path = "../support/mod.rs"]
mod support;

fn main() -> std::process::ExitCode {
    let mut trials: Vec<support::Trial> = Vec::new();
    trials.extend([]);
    support::run(trials)
}

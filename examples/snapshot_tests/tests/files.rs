//! Each `.uop` file under `snapshots/` is a test.

fn main() -> uopc::Result<std::process::ExitCode> {
    Ok(uopc::file_tests!("snapshots", uopc::testing::Setup::new().with_rules(snapshot_tests::rules()?)))
}

//! The file tests under `snapshots/`.

fn main() -> std::process::ExitCode {
    uopc::file_tests!("snapshots")
}

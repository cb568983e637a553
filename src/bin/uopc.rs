//! The `uopc` command, with the built-in backends.

fn main() -> std::process::ExitCode {
    uopc::cli::main(uopc::Registry::new())
}

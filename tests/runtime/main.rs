//! Encoding, linking and replay, on the built-in devices and on a simulated one.

mod binding;
mod checker;
mod common;
mod compiling;
mod counting;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod float_mode;
#[cfg(unix)]
mod forking;
mod kit;
mod memory;
mod queues;
mod random;
mod simulated;
#[path = "../support/mod.rs"]
mod support;

fn main() -> std::process::ExitCode {
    #[cfg(unix)]
    forking::fork_if_asked();
    let areas = [binding::trials(), checker::trials(), compiling::trials(), memory::trials(), queues::trials()];
    let trials = areas.into_iter().flatten().chain(kit::trials());
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    let trials = trials.chain(float_mode::trials());
    #[cfg(unix)]
    let trials = trials.chain(forking::trials());
    support::run(trials)
}

//! Encoding, linking and replay, on the built-in devices and on a simulated one.

mod binding;
mod checker;
mod common;
mod compiling;
mod counting;
mod memory;
mod queues;
mod random;
mod simulated;
#[path = "../support/mod.rs"]
mod support;

fn main() -> std::process::ExitCode {
    let areas = [binding::trials(), checker::trials(), compiling::trials(), memory::trials(), queues::trials()];
    support::run(areas.into_iter().flatten())
}

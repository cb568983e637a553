//! Device `vulkan`, on whichever driver is installed, and its modules under Khronos's tools.

#[path = "../runtime/common.rs"]
mod common;
mod modules;
mod queues;
#[path = "../runtime/random.rs"]
mod random;
#[path = "../support/mod.rs"]
mod support;

fn main() -> std::process::ExitCode {
    support::run(modules::trials().into_iter().chain(queues::trials()))
}

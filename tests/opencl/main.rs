//! Device `opencl`, on whichever driver is installed.

#[path = "../runtime/common.rs"]
mod common;
mod groups;
mod images;
mod queues;
#[path = "../runtime/random.rs"]
mod random;
mod soak;
#[path = "../support/mod.rs"]
mod support;

use support::Trial;
use uopc::Registry;

/// The trials of these functions, each of which is given a registry in which `opencl` opens.
macro_rules! on_device {
    ($($function:ident),* $(,)?) => {
        vec![$($crate::with_device(concat!(module_path!(), "::", stringify!($function)), $function)),*]
    };
}
use on_device;

fn with_device(path: &str, body: fn(Registry)) -> Trial {
    let registry = Registry::new();
    let need = registry.open("opencl").map(|_| registry).map_err(|error| error.to_string());
    support::test_with(path.trim_start_matches("opencl::"), need, body)
}

fn main() -> std::process::ExitCode {
    support::run([groups::trials(), images::trials(), queues::trials(), soak::trials()].into_iter().flatten())
}

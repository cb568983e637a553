//! Device `cpu`: C with vector types, built by the system's compiler and run on a pool of threads.

mod compiler;
mod driver;
mod features;
mod pool;
// PENDING mod target;

pub use driver::Cpu;
// PENDING pub use target::{target, variant};
// STAND-IN until the targets exist.
use crate::exec::unlowered::Target;

fn target() -> Target {
    Target
}

fn variant(_: &str) -> crate::Result<Target> {
    Ok(Target)
}

fn vector_bytes_of(_: &Target) -> u64 {
    0
}

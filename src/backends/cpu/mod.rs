//! Device `cpu`: C with vector types, built by the system's compiler and run on a pool of threads.

mod compiler;
mod driver;
mod features;
mod pool;
mod render;
mod target;

pub use driver::Cpu;
pub use target::{target, variant};

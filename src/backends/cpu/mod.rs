//! The host's processor: its schedules, threads and queue rules, and the route to machine code through C.
//!
//! Another way to make machine code is a [`Route`], registered as [`Cpu::through`].

mod binary;
mod compiler;
mod driver;
pub mod features;
pub mod pages;
mod pool;
mod render;
mod route;
mod target;

pub use compiler::ThroughC;
pub use driver::Cpu;
pub use route::Route;
pub(crate) use target::extensions;
#[cfg(feature = "llvm")]
pub(crate) use target::neon_ops;
pub use target::{processor, target, variant};

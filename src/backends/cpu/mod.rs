//! The host's processor: its schedules, threads and queue rules, and the route to machine code through C.

mod binary;
mod compiler;
mod driver;
pub(super) mod features;
mod library;
pub(super) mod pages;
mod pool;
mod render;
mod route;
mod target;

pub(super) use compiler::ThroughC;
pub use driver::Cpu;
pub(super) use route::Route;
#[cfg(feature = "x86")]
pub(super) use target::processor;
pub use target::{target, variant};

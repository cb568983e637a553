//! Kernels and device commands as one graph, rewritten by rules into a command buffer that is replayed.

pub mod backends;
#[cfg(feature = "cli")]
pub mod cli;
pub mod conform;
pub mod debug;
pub mod encode;
mod error;
pub mod exec;
mod float_mode;
pub mod frontend;
pub mod lower;
#[cfg(feature = "models")]
pub mod models;
pub mod rewrite;
#[cfg(feature = "testing")]
pub mod testing;
mod threads;
mod tune;
pub mod uop;

pub use error::{Error, ErrorKind, Result};
pub use exec::{Buffer, CompileOptions, Compiled, Device, DeviceStatus, Element, Instance, Registry};
pub use tune::{Improvement, Tuned, tune};

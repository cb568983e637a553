//! Device `nv`: push buffers for NVIDIA's Ampere and Ada GPUs, for an embedder who owns a channel.
//!
//! It opens no driver. The embedder implements [`Gpu`], and registers [`Nv::with_gpu`]; see `docs/nv.md`.

mod assembler;
mod channel;
mod classes;
mod cubin;
mod driver;
mod errand;
mod gpu;
mod kernel;
mod memory;
mod packets;
mod qmd;
mod queue;
mod rules;

pub use channel::Channel;
pub use driver::Nv;
pub use gpu::{Gpu, Properties};

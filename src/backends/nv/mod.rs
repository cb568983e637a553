//! Device `nv`: push buffers for NVIDIA's Ampere and Ada GPUs, for an embedder who owns a channel.
//!
//! It opens no driver. The embedder implements [`Gpu`], and registers [`Nv::with_gpu`]; see `docs/nv.md`.

mod assembler;
mod channel;
mod classes;
mod cubin;
mod driver;
mod gpu;
mod kernel;
mod memory;
mod one_shot;
mod packets;
mod qmd;
mod queue;
mod rules;
mod shared;

pub use channel::Channel;
pub use driver::Nv;
pub use gpu::{Gpu, Properties};

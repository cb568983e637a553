//! AMD's GPUs, reached in three ways that run the same code objects.
//!
//! `amd` writes PM4 and SDMA packets for the kernel's driver, `hsa` writes AQL packets for the HSA runtime, and `hip`
//! calls the HIP runtime.
#![allow(unsafe_code)]

mod backend;
mod batch;
pub(crate) mod bindings;
mod code_object;
mod compiler;
#[cfg(feature = "models")]
pub(crate) mod declarations;
mod driver;
pub(crate) mod hip;
pub(crate) mod hsa;
pub(crate) mod kfd;
mod matrix_cores;
mod memory;
mod pins;
mod services;
mod target;

pub(crate) use backend::Amd;
#[cfg(feature = "models")]
pub(crate) use pins::is_read_only;

//! Ways in: captures, tensor files and builders.

mod capture;
mod compare;
mod data;
pub(crate) mod files;

pub use capture::{Capture, Check};
pub use compare::Tolerance;
pub use data::{HostTensor, HubFile, StoredTensor, TensorFiles, save_safetensors};

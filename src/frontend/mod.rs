//! Ways in: builders, captures and tensor files, and the checks of a capture.

mod builder;
mod capture;
mod compare;
mod data;
pub(crate) mod files;

pub use builder::{Buffer, Builder, Operand, Operands, Tensor, Value, Window};
pub use capture::{Capture, Check};
pub use compare::Tolerance;
pub use data::{HostTensor, HubFile, StoredTensor, TensorFiles, save_safetensors};

//! Ways in: builders, captures and tensor files, and the checks of a capture.

mod block_format;
mod builder;
mod capture;
mod checks;
mod compare;
pub(crate) mod data;
pub(crate) mod files;
pub(crate) mod formats;
mod inputs;
mod interface;
mod json;
#[cfg(feature = "onnx")]
pub mod onnx;
mod saved;

pub use block_format::BlockFormat;
pub use builder::{
    Border, Buffer, Builder, Detached, Evaluated, Formula, Formulas, Interpolation, Normalised, Operand, Operands,
    Outside, Tensor, Value, Window,
};
pub use capture::{Capture, Check};
pub use checks::{CheckResult, compare};
pub use compare::Tolerance;
pub use data::{HostTensor, HubFile, StoredTensor, TensorFiles, save_safetensors, update_safetensors};
pub use files::read_text;
pub use inputs::Inputs;
pub use interface::{Interface, Port, Variable};
pub use saved::SavedExecutable;

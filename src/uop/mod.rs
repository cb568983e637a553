//! The graph: ops, dtypes, interning, value ranges, the verifier, the text form and the reference evaluator.

mod anti_dependences;
mod arg;
mod bounds;
mod build;
mod command;
pub(crate) mod conflicts;
mod dtype;
pub mod eval;
mod graph;
pub mod limits;
mod nest;
mod op;
mod pointwise;
mod program;
mod races;
mod range_sets;
pub mod scalar;
pub(crate) mod tensor;
pub(crate) mod text;
mod typing;
pub(crate) mod updates;
mod verify;
mod walk;

pub use arg::{Access, Arg, AxisKind, BufferDecl, Code, Meaning, OpDecl, Role, VarDecl};
pub use bounds::Bounds;
pub use command::Command;
pub use dtype::{DType, Scalar};
pub use graph::{Graph, Id};
pub use nest::{Nest, Step, StepKind};
pub use op::Op;
pub use pointwise::Pointwise;
pub use program::Program;
pub use tensor::TensorOp;
pub use verify::verify_kernel;
pub(crate) use walk::Replacements;
pub use walk::{IdMap, IdSet, Sources};

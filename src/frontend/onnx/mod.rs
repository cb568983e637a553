//! ONNX models, read at run time and compiled for the sizes that they are run with. `docs/onnx.md` is the guide.
//!
//! ```no_run
//! use uopc::frontend::onnx::{Array, Model};
//!
//! let mut session = Model::open("model.onnx")?.session(&uopc::Device::open("cpu")?)?;
//! let outputs = session.run([("x", Array::new(&[1, 3], &[0.5f32, 1.0, 2.0])?)])?;
//! println!("{:?}", outputs["y"].tensor()?.to_vec::<f32>()?);
//! # Ok::<(), uopc::Error>(())
//! ```

mod array;
mod constant;
mod cut;
mod data_sets;
mod element;
mod graph;
mod idioms;
mod imports;
mod loops;
mod model;
mod operators;
mod order;
mod part;
mod plan;
mod port;
mod proto;
mod read;
mod session;
mod symbols;
mod trace;
mod value;

pub use array::Array;
pub use data_sets::data_sets;
#[cfg(feature = "cli")]
pub(crate) use data_sets::read_side;
pub use model::{Model, Unsupported};
pub use operators::{NEWEST_OPSET, operators};
pub use port::{Dimension, Port};
pub use session::{Session, Statistics};
pub use value::Value;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/onnx.md")]
struct Guide;

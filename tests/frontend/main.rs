//! The ways in: captures, tensor files and the builder.

mod bits;
mod captures;
mod comparing;
mod files;
mod gguf;
mod indexing;
mod layers;
mod loops;
mod mathematics;
#[cfg(feature = "onnx")]
mod onnx;
mod places;
mod random_tensors;
mod tensors;

use uopc::frontend::Builder;
use uopc::{Device, Instance};

/// An instance of the built program on the reference evaluator.
fn interpret(builder: &Builder) -> Instance {
    Device::open("interp").unwrap().compile(&builder.finish().unwrap()).unwrap().instantiate().unwrap()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: uopc::Result<T>, cause: &str) {
    let message = result.expect_err(cause).to_string();
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}

//! Any bytes are refused or read, and a model that is read is refused or traced.
#![no_main]

use uopc::frontend::HostTensor;
use uopc::frontend::onnx::{Array, Dimension, Model, Port, Value};

/// Ones, with at most three along each axis.
fn small(port: &Port) -> Option<(String, Value)> {
    let size = |axis: &Dimension| if let Dimension::Fixed(size) = axis { 3.min(*size) } else { 2 };
    let shape: Vec<u64> = port.shape()?.iter().take(6).map(size).collect();
    let ones = HostTensor::from_lanes(port.dtype()?, &shape, (0..shape.iter().product()).map(|_: u64| 1)).ok()?;
    Some((port.name().into(), Array::from(ones).into()))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let device = uopc::Device::open("interp").unwrap();
    if let Ok(mut session) = Model::from_bytes(bytes.to_vec()).and_then(|model| model.session(&device)) {
        session.set_timeout(std::time::Duration::from_millis(100));
        _ = session.programs(session.model().inputs().iter().filter_map(small).collect());
    }
});

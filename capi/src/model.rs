//! ONNX models, which compile for the sizes that they are run with.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_void};

use uopc::frontend::HostTensor;
use uopc::frontend::onnx::{Array, Dimension, Model, Port, Session, Value};
use uopc::uop::DType;
use uopc::{Error, ErrorKind, Result};

use crate::boundary::{UopcStatus, answer, create, free, guard, invalid, required, start_of, text, to_c};
use crate::compile::{UopcDevice, UopcOptions, or_default};

/// An ONNX model on a device, with the inputs of its next run and the outputs of its last.
pub struct UopcModel {
    session: Session,
    /// The inputs, and then the outputs.
    ports: Vec<Described>,
    inputs: BTreeMap<String, Value>,
    outputs: BTreeMap<String, (Value, CString)>,
}

struct Described {
    /// Its name, role and dtype.
    labels: [CString; 3],
    shape: Option<Vec<i64>>,
}

/// An input or an output, as a model declares it. Its pointers last as long as the model.
#[repr(C)]
pub struct UopcPortInfo {
    /// Its name.
    pub name: *const c_char,
    /// "input" or "output".
    pub role: *const c_char,
    /// Such as "f32"; "" if the model does not say.
    pub dtype: *const c_char,
    /// The size of each axis, or -1 for any size; null if the model does not say.
    pub shape: *const i64,
    /// The number of axes.
    pub rank: usize,
}

/// An output of a run, on the host. Its pointers last until the model runs again or is freed.
#[repr(C)]
pub struct UopcTensor {
    /// Such as "f32".
    pub dtype: *const c_char,
    /// The size of each axis.
    pub shape: *const u64,
    /// The number of axes.
    pub rank: usize,
    /// Its elements, row by row.
    pub data: *const c_void,
    /// Their size.
    pub bytes: usize,
}

fn describe(port: &Port, role: &str) -> Described {
    let size = |axis: &Dimension| if let Dimension::Fixed(size) = axis { *size as i64 } else { -1 };
    Described {
        labels: [port.name(), role, port.dtype().map_or("", |dtype| dtype.name())].map(to_c),
        shape: port.shape().map(|shape| shape.iter().map(size).collect()),
    }
}

impl UopcModel {
    fn output(&self, name: &str) -> Result<&(Value, CString)> {
        let missing = || Error::new(ErrorKind::Binding, format!("the last run gave no output {name:?}"));
        self.outputs.get(name).ok_or_else(missing)
    }

    fn give(&mut self, name: &str, value: Value) -> Result<()> {
        if !self.session.model().inputs().iter().any(|port| port.name() == name) {
            return Err(Error::new(ErrorKind::Binding, format!("the model has no input {name:?}")));
        }
        self.inputs.insert(name.into(), value);
        Ok(())
    }
}

/// Opens an ONNX model. Its files must not change while it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_model_open(
    device: Option<&UopcDevice>,
    path: *const c_char,
    options: Option<&UopcOptions>,
    result: *mut *mut UopcModel,
) -> UopcStatus {
    let open = || {
        // SAFETY: the caller passes a valid string.
        let (UopcDevice(device), model) = (required(device, "device")?, Model::open(unsafe { text(path, "path") }?)?);
        let sides = [(model.inputs(), "input"), (model.outputs(), "output")];
        let ports = sides.iter().flat_map(|(ports, role)| ports.iter().map(|port| describe(port, role))).collect();
        let session = model.session_with(device, &or_default(options))?;
        Ok(UopcModel { session, ports, inputs: BTreeMap::new(), outputs: BTreeMap::new() })
    };
    // SAFETY: the caller passes a valid pointer.
    unsafe { create(result, open) }
}

/// The number of a model's inputs and outputs; 0 for null.
#[unsafe(no_mangle)]
pub extern "C" fn uopc_model_port_count(model: Option<&UopcModel>) -> usize {
    model.map_or(0, |model| model.ports.len())
}

/// Describes the input or output at a position below `uopc_model_port_count`. Inputs come first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_model_port(
    model: Option<&UopcModel>,
    position: usize,
    result: *mut UopcPortInfo,
) -> UopcStatus {
    let describe = || {
        let port = required(model, "model")?
            .ports
            .get(position)
            .ok_or_else(|| invalid(format!("there is no port {position}")))?;
        let [name, role, dtype] = port.labels.each_ref().map(|label| label.as_ptr());
        let (shape, rank) = port.shape.as_ref().map_or((std::ptr::null(), 0), |shape| (shape.as_ptr(), shape.len()));
        Ok(UopcPortInfo { name, role, dtype, shape, rank })
    };
    // SAFETY: the caller passes a valid pointer.
    unsafe { answer(result, describe) }
}

/// Copies a tensor in, for all later runs. `shape` may be null if `rank` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_model_set_input(
    model: Option<&mut UopcModel>,
    name: *const c_char,
    dtype: *const c_char,
    shape: *const u64,
    rank: usize,
    data: *const c_void,
    bytes: usize,
) -> UopcStatus {
    // SAFETY: the caller passes valid strings, that many sizes, and that many bytes.
    guard(|| unsafe {
        let dtype: DType = text(dtype, "dtype")?.parse()?;
        required((rank == 0 || !shape.is_null()).then_some(()), "shape")?;
        let shape = std::slice::from_raw_parts(start_of(shape.cast(), rank.saturating_mul(8))?.cast(), rank);
        let tensor =
            HostTensor::new(dtype.scalar(), shape, std::slice::from_raw_parts(start_of(data, bytes)?, bytes).to_vec())?;
        required(model, "model")?.give(text(name, "name")?, Array::from(tensor).into())
    })
}

/// Makes an output of the last run an input of later ones, without a copy, as for a cache of keys and values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_model_feed(
    model: Option<&mut UopcModel>,
    output: *const c_char,
    input: *const c_char,
) -> UopcStatus {
    guard(|| {
        // SAFETY: the caller passes valid strings.
        let (model, output, input) =
            unsafe { (required(model, "model")?, text(output, "output")?, text(input, "input")?) };
        model.give(input, model.output(output)?.0.clone())
    })
}

/// Runs a model, after compiling it if its inputs' sizes are new. The calling thread needs 768 KiB of stack.
#[unsafe(no_mangle)]
pub extern "C" fn uopc_model_run(model: Option<&mut UopcModel>) -> UopcStatus {
    guard(|| {
        let model = required(model, "model")?;
        model.outputs.clear();
        for (name, value) in model.session.run(model.inputs.clone())? {
            let dtype = to_c(value.members().first().map_or("", |array| array.dtype().name()));
            model.outputs.insert(name, (value, dtype));
        }
        Ok(())
    })
}

/// An output of the last run, which must be one tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_model_output(
    model: Option<&UopcModel>,
    name: *const c_char,
    result: *mut UopcTensor,
) -> UopcStatus {
    let read = || {
        // SAFETY: the caller passes a valid string.
        let (value, dtype) = required(model, "model")?.output(unsafe { text(name, "name") }?)?;
        let tensor = value.tensor()?.to_host()?;
        let (shape, bytes) = (tensor.shape(), tensor.bytes());
        Ok(UopcTensor {
            dtype: dtype.as_ptr(),
            shape: shape.as_ptr(),
            rank: shape.len(),
            data: bytes.as_ptr().cast(),
            bytes: bytes.len(),
        })
    };
    // SAFETY: the caller passes a valid pointer.
    unsafe { answer(result, read) }
}

/// Frees a model. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_model_free(model: *mut UopcModel) {
    // SAFETY: the caller gives it up.
    unsafe { free(model) }
}

//! Devices, options and compiled programs.

use std::ffi::{CString, c_char};
use std::sync::Arc;

use uopc::frontend::{Capture, Interface, SavedExecutable};
use uopc::{CompileOptions, Compiled, Device, Result};

use crate::boundary::{UopcStatus, create, free, guard, invalid, required, text, to_c};

/// An open device.
pub struct UopcDevice(Device);

/// How to compile. Null stands for the defaults.
pub struct UopcOptions(CompileOptions);

/// A compiled program.
#[derive(Clone)]
pub struct UopcProgram {
    pub(crate) compiled: Compiled,
    pub(crate) device: Device,
    pub(crate) interface: Arc<Interface>,
    /// The name, role and dtype of each buffer.
    labels: Arc<[[CString; 3]]>,
}

/// A buffer of a program. Its pointers last as long as the program.
#[repr(C)]
pub struct UopcBufferInfo {
    /// Its name.
    pub name: *const c_char,
    /// "input", "output", "weight" or "state".
    pub role: *const c_char,
    /// Such as "f32".
    pub dtype: *const c_char,
    /// The size of each axis.
    pub shape: *const u64,
    /// The number of axes.
    pub rank: usize,
    /// The size of all its elements.
    pub bytes: u64,
}

impl UopcProgram {
    fn new(compiled: Compiled, device: &Device, interface: Interface) -> Self {
        let labels = interface
            .buffers()
            .iter()
            .map(|port| [&port.decl.name, port.decl.role.name(), port.dtype.name()].map(to_c));
        Self { compiled, device: device.clone(), labels: labels.collect(), interface: interface.into() }
    }
}

fn or_default(options: Option<&UopcOptions>) -> CompileOptions {
    options.map(|options| options.0.clone()).unwrap_or_default()
}

fn compile(device: Option<&UopcDevice>, capture: Capture, options: Option<&UopcOptions>) -> Result<UopcProgram> {
    let UopcDevice(device) = required(device, "device")?;
    Ok(UopcProgram::new(
        device.compile_with(capture.program(), &or_default(options))?,
        device,
        Interface::of(capture.program()),
    ))
}

/// Opens a device, such as "cpu".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_device_open(name: *const c_char, result: *mut *mut UopcDevice) -> UopcStatus {
    // SAFETY: the caller passes valid pointers.
    unsafe { create(result, || Device::open(text(name, "name")?).map(UopcDevice)) }
}

/// Frees a device. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_device_free(device: *mut UopcDevice) {
    // SAFETY: the caller gives it up.
    unsafe { free(device) }
}

/// Makes the default options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_options_new(result: *mut *mut UopcOptions) -> UopcStatus {
    // SAFETY: the caller passes a valid pointer.
    unsafe { create(result, || Ok(UopcOptions(CompileOptions::default()))) }
}

/// Sets "threads" (0 is one for each core), or a switch: "fuse" and "cache", which start on, or "fast_math", "tf32",
/// "deterministic", "weights_in_place" and "allow_code", which start off.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_options_set(
    options: Option<&mut UopcOptions>,
    name: *const c_char,
    value: u64,
) -> UopcStatus {
    guard(|| {
        let (UopcOptions(options), is_on) = (required(options, "options")?, value != 0);
        // SAFETY: the caller passes a valid string.
        match unsafe { text(name, "name") }? {
            "threads" => options.threads = is_on.then_some(value as usize),
            "cache" => options.cache = is_on,
            "allow_code" => options.allow_code = is_on,
            "fuse" => options.lower = options.lower.clone().with_fuse(is_on),
            "fast_math" => options.lower = options.lower.clone().with_fast_math(is_on),
            "tf32" => options.lower = options.lower.clone().with_tf32(is_on),
            "deterministic" => options.lower = options.lower.clone().with_deterministic(is_on),
            "weights_in_place" => options.lower = options.lower.clone().with_weights_in_place(is_on),
            other => return Err(invalid(format!("there is no option {other:?}"))),
        }
        Ok(())
    })
}

/// Frees options. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_options_free(options: *mut UopcOptions) {
    // SAFETY: the caller gives them up.
    unsafe { free(options) }
}

/// Compiles the text of a .uop file or of a capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_compile(
    device: Option<&UopcDevice>,
    source: *const c_char,
    options: Option<&UopcOptions>,
    result: *mut *mut UopcProgram,
) -> UopcStatus {
    // SAFETY: the caller passes valid pointers.
    unsafe { create(result, || compile(device, Capture::parse_any("source", text(source, "source")?)?, options)) }
}

/// Compiles a .uop file or a capture. Its weights are given to an instance, as with `uopc_load_tensors`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_compile_file(
    device: Option<&UopcDevice>,
    path: *const c_char,
    options: Option<&UopcOptions>,
    result: *mut *mut UopcProgram,
) -> UopcStatus {
    // SAFETY: the caller passes valid pointers.
    unsafe { create(result, || compile(device, Capture::load_any(text(path, "path")?)?, options)) }
}

/// Loads a file from `uopc build`. It holds machine code, so it must come from someone you trust.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_load_trusted(
    device: Option<&UopcDevice>,
    path: *const c_char,
    options: Option<&UopcOptions>,
    result: *mut *mut UopcProgram,
) -> UopcStatus {
    // SAFETY: the caller passes valid pointers, and vouches for the file.
    unsafe {
        create(result, || {
            let (UopcDevice(device), saved) =
                (required(device, "device")?, SavedExecutable::open(text(path, "path")?)?);
            Ok(UopcProgram::new(saved.load(device, &or_default(options))?, device, saved.interface()?))
        })
    }
}

/// The number of a program's inputs, outputs, weights and state buffers; 0 for null.
#[unsafe(no_mangle)]
pub extern "C" fn uopc_program_buffer_count(program: Option<&UopcProgram>) -> usize {
    program.map_or(0, |program| program.labels.len())
}

/// Describes the buffer at a position below `uopc_program_buffer_count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_program_buffer(
    program: Option<&UopcProgram>,
    position: usize,
    result: *mut UopcBufferInfo,
) -> UopcStatus {
    guard(|| {
        let (program, result) = (required(program, "program")?, required(std::ptr::NonNull::new(result), "result")?);
        let port = program
            .interface
            .buffers()
            .get(position)
            .ok_or_else(|| invalid(format!("there is no buffer {position}")))?;
        let [name, role, dtype] = program.labels[position].each_ref().map(|label| label.as_ptr());
        let (shape, bytes) = (&port.decl.shape, port.decl.size() * port.dtype.bytes() as u64);
        // SAFETY: the caller passes a valid pointer.
        unsafe { result.write(UopcBufferInfo { name, role, dtype, shape: shape.as_ptr(), rank: shape.len(), bytes }) };
        Ok(())
    })
}

/// Frees a program. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_program_free(program: *mut UopcProgram) {
    // SAFETY: the caller gives it up.
    unsafe { free(program) }
}

//! Finding a device, and building programs for it.

use std::sync::{Arc, LazyLock};

use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{
    CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_OUT_OF_RESOURCES, ClError,
    error_text,
};
use opencl3::platform::get_platforms;
use opencl3::program::Program;

use super::target::{Limits, Style};
use crate::error::{Error, Result, bail, ensure};
use crate::exec::Compiler;
use crate::exec::kit::{Library, StatusCodes};
use crate::uop::Code;

const LOADER_NAME: &str = match () {
    _ if cfg!(target_os = "windows") => "OpenCL.dll",
    _ if cfg!(target_os = "macos") => "/System/Library/Frameworks/OpenCL.framework/OpenCL",
    _ => "libOpenCL.so.1",
};

/// The library that `opencl3` opens, for the addresses of the functions that command buffers call.
static LOADER: LazyLock<Result<Library>> = LazyLock::new(|| {
    let chosen = std::env::var("OPENCL_DYLIB_PATH").unwrap_or_default();
    let names = chosen.split(';').filter(|name| !name.is_empty()).chain([LOADER_NAME]);
    // SAFETY: it is the system's OpenCL loader, or the one that the user has named.
    unsafe {
        Library::open(names, "install an OpenCL loader and a driver, such as ocl-icd-libopencl1 and pocl-opencl-icd")
    }
});

pub(super) fn function(name: &str) -> Option<u64> {
    // SAFETY: only the address is taken, and the library is never closed.
    let symbol = unsafe { LOADER.as_ref().ok()?.symbol::<unsafe extern "C" fn()>(name) };
    symbol.ok().map(|function| function as usize as u64)
}

pub(super) struct Statuses;

impl StatusCodes for Statuses {
    const OUT_OF_MEMORY: &[i32] =
        &[CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_OUT_OF_RESOURCES, CL_INVALID_BUFFER_SIZE];

    fn explain(&self, status: i32) -> String {
        format!("{} ({status})", error_text(status))
    }
}

/// Makes an error of a failed call's status.
pub(super) fn failed<Status: Into<ClError>>(call: &str) -> impl Fn(Status) -> Error {
    move |status| Statuses.error(&format!("{call} failed"), status.into().0)
}

/// The devices of all platforms, GPUs first.
pub(super) fn devices() -> Result<Vec<Device>> {
    // Some drivers set themselves up in their first query, and do not survive two at once.
    static FOUND: LazyLock<Vec<Device>> = LazyLock::new(|| {
        let platforms = get_platforms().unwrap_or_default();
        let handles =
            platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
        let mut devices: Vec<Device> = handles.map(Device::new).collect();
        devices.sort_by_key(|device| !device.dev_type().is_ok_and(|kind| kind & CL_DEVICE_TYPE_GPU != 0));
        devices
    });
    LOADER.as_ref().map_err(Clone::clone)?;
    ensure!(
        !FOUND.is_empty(),
        Device,
        "there is no OpenCL device; install your GPU's driver, or pocl-opencl-icd to use the CPU"
    );
    Ok(FOUND.clone())
}

fn find(position: usize) -> Result<Device> {
    let devices = devices()?;
    let Some(&device) = devices.get(position) else {
        bail!(Device, "there is no OpenCL device {position}; they are numbered from 0 to {}", devices.len() - 1)
    };
    Ok(device)
}

pub(super) struct Context {
    pub raw: opencl3::context::Context,
    pub device: Device,
    pub limits: Limits,
    /// What suits the device.
    pub style: Style,
}

impl Context {
    pub fn open(position: usize) -> Result<Arc<Self>> {
        let device = find(position)?;
        let (limits, style) = Limits::of(&device)?;
        let raw = opencl3::context::Context::from_device(&device).map_err(failed("clCreateContext"))?;
        Ok(Arc::new(Self { raw, device, limits, style }))
    }

    fn options(&self) -> &str {
        if self.limits.rounds_division { "-w -cl-fp32-correctly-rounded-divide-sqrt" } else { "-w" }
    }

    pub fn build(&self, mut program: Program) -> Result<Program> {
        if let Err(ClError(status)) = program.build(&[self.device.id()], self.options()) {
            let log = program.get_build_log(self.device.id()).unwrap_or_default();
            bail!(Compile, "clBuildProgram failed: {}\n{}", Statuses.explain(status), log.trim_end());
        }
        Ok(program)
    }

    pub fn build_source(&self, source: &str) -> Result<Program> {
        self.build(Program::create_from_source(&self.raw, source).map_err(failed("clCreateProgramWithSource"))?)
    }
}

impl Compiler for Context {
    fn identity(&self) -> Result<String> {
        Ok(format!("{} {}", self.requirements(), self.options()))
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let binary = self.build_source(&code.source)?.get_binaries().map_err(failed("clGetProgramInfo"))?.pop();
        match binary.filter(|binary| !binary.is_empty()) {
            Some(binary) => Ok(binary),
            None => super::driver::KeepSource.compile(code),
        }
    }

    fn requirements(&self) -> String {
        self.limits.name.clone()
    }
}

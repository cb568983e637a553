//! An open OpenCL device: its memory and its programs.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use opencl3::command_queue::{enqueue_fill_buffer, enqueue_read_buffer, enqueue_write_buffer};
use opencl3::event::Event;
use opencl3::kernel::create_kernel;
use opencl3::memory::{CL_MEM_READ_WRITE, create_buffer, release_mem_object};
use opencl3::program::Program;
use opencl3::types::{CL_NON_BLOCKING, cl_event, cl_kernel, cl_mem};

use super::context::{Context, failed};
use super::queue::{OpenClQueue, RawQueue, status_of};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::{Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};
use crate::uop::Code;

/// Starts a binary that is really source.
const SOURCE_TAG: &[u8] = b"// uopc: OpenCL C\n";

/// Leaves compiling to whichever driver loads the kernel.
pub(super) struct KeepSource;

impl Compiler for KeepSource {
    fn identity(&self) -> Result<String> {
        Ok(String::new())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        Ok([SOURCE_TAG, code.source.as_bytes()].concat())
    }
}

pub(super) struct OpenClDriver {
    /// For the host's own reads and writes, which need not wait behind any replay.
    transfers: Arc<RawQueue>,
    context: Arc<Context>,
    description: Description,
}

impl OpenClDriver {
    pub fn new(context: Arc<Context>, description: Description) -> Result<Self> {
        Ok(Self { transfers: Arc::new(RawQueue::new(&context, false)?), context, description })
    }
}

impl Driver for OpenClDriver {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let zeros = &[0u8; 64][..1 << bytes.trailing_zeros().min(6)];
        let blame = |error: Error| error.context(format!("cannot allocate {bytes} bytes"));
        // SAFETY: the context is live, and no host pointer is passed.
        let buffer = unsafe { create_buffer(self.context.raw.get(), CL_MEM_READ_WRITE, bytes, null_mut()) };
        let object = MemObject(buffer.map_err(failed("clCreateBuffer")).map_err(blame)?);
        // Drivers find memory only at its first use. Filling it makes that now, where running out can be handled.
        // SAFETY: the range is the buffer's, and the pattern is copied before the call returns.
        let filled = unsafe {
            enqueue_fill_buffer(self.transfers.0, object.0, zeros.as_ptr().cast(), zeros.len(), 0, bytes, 0, null())
        };
        finish("clEnqueueFillBuffer", filled).map_err(blame)?;
        Ok(Box::new(DeviceMemory { object, bytes, transfers: self.transfers.clone() }))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(self.context.clone())
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        let own = self.context.requirements();
        ensure!(
            requirements.is_empty() || requirements == own,
            Unsupported,
            "the kernels were built for {requirements}, but this is {own}"
        );
        Ok(())
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let context = &self.context;
        let program = if binary.starts_with(SOURCE_TAG) {
            context.build_source(&String::from_utf8_lossy(binary))?
        } else {
            // SAFETY: the caller vouches for the binary.
            let program = unsafe { Program::create_from_binary(&context.raw, &[context.device.id()], &[binary]) };
            context.build(program.map_err(failed("clCreateProgramWithBinary"))?)?
        };
        let known = program.kernel_names().split(';').any(|known| known == name);
        let name = CString::new(name).ok().filter(|_| known);
        let name = name.ok_or_else(|| Error::new(ErrorKind::Compile, "its source has no `__kernel` of that name"))?;
        let kernel =
            create_kernel(program.get(), &name).map(opencl3::kernel::Kernel::new).map_err(failed("clCreateKernel"))?;
        let most_items =
            kernel.get_work_group_size(context.device.id()).map_err(failed("clGetKernelWorkGroupInfo"))? as u64;
        Ok(Box::new(LoadedProgram { program, name, most_items, _context: context.clone() }))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(OpenClQueue::new(&self.context, request)?))
    }
}

pub(super) struct LoadedProgram {
    program: Program,
    name: CString,
    most_items: u64,
    _context: Arc<Context>,
}

impl Kernel for LoadedProgram {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn most_items(&self) -> u64 {
        self.most_items
    }
}

/// The launch's number only keeps equal calls apart.
pub(super) extern "C" fn new_kernel(loaded: &LoadedProgram, _launch: u64, result: &mut cl_kernel) -> i32 {
    status_of(create_kernel(loaded.program.get(), &loaded.name).map(|kernel| *result = kernel))
}

/// A buffer or an image, released when it is dropped.
pub(super) struct MemObject(pub cl_mem);

// SAFETY: OpenCL's calls on memory objects may come from any thread.
unsafe impl Send for MemObject {}
// SAFETY: as above.
unsafe impl Sync for MemObject {}

impl Drop for MemObject {
    fn drop(&mut self) {
        // SAFETY: this is the one reference that was taken.
        _ = unsafe { release_mem_object(self.0) };
    }
}

struct DeviceMemory {
    object: MemObject,
    bytes: usize,
    transfers: Arc<RawQueue>,
}

fn finish(call: &str, enqueued: Result<cl_event, i32>) -> Result<()> {
    Event::new(enqueued.map_err(failed(call))?).wait().map_err(failed(call))
}

// SAFETY: it owns the buffer.
unsafe impl Memory for DeviceMemory {
    fn handle(&self) -> u64 {
        self.object.0 as u64
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn starts_zeroed(&self) -> bool {
        true
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        // SAFETY: the driver checks the range, and the copy is waited for while the data is borrowed.
        finish("clEnqueueWriteBuffer", unsafe {
            enqueue_write_buffer(
                self.transfers.0,
                self.object.0,
                CL_NON_BLOCKING,
                offset,
                data.len(),
                data.as_ptr().cast(),
                0,
                null(),
            )
        })
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        // SAFETY: as in `write`.
        finish("clEnqueueReadBuffer", unsafe {
            enqueue_read_buffer(
                self.transfers.0,
                self.object.0,
                CL_NON_BLOCKING,
                offset,
                data.len(),
                data.as_mut_ptr().cast(),
                0,
                null(),
            )
        })
    }
}

//! The driver over the shared library that a folder names.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::manifest::{Hardware, MemoryFunctions};
use super::renderer::InstructionSet;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::kit::{Library, ScratchDir, Tool};
use crate::exec::{Compiler, Description, Driver, HostMemory, HostQueue, Kernel, Memory, Queue, QueueRequest};
use crate::uop::Code;

const CC: Tool = Tool { variable: "UOPC_FOLDER_CC", names: &["cc"], package: "gcc or clang" };
const FLAGS: [&str; 5] = ["-O2", "-fPIC", "-shared", "-fno-strict-aliasing", "-ffp-contract=off"];
const ADVICE: &str = "see `[hardware]` in backend.toml";

/// The functions of `[hardware.memory]`.
#[derive(Clone, Copy)]
struct Allocator {
    allocate: unsafe extern "C" fn(u64, *mut u64) -> i32,
    free: unsafe extern "C" fn(u64),
    write: unsafe extern "C" fn(u64, *const u8, u64) -> i32,
    read: unsafe extern "C" fn(*mut u8, u64, u64) -> i32,
}

struct Api {
    library: Library,
    explain: Option<unsafe extern "C" fn(i32) -> *const c_char>,
    allocator: Option<Allocator>,
}

impl Api {
    fn explain(&self, status: i32) -> String {
        // SAFETY: the function takes a status, and gives null or a string that lasts.
        let text = self.explain.map(|explain| unsafe { explain(status) }).filter(|text| !text.is_null());
        // SAFETY: as above.
        text.map_or(format!("status {status}"), |text| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
    }

    fn check(&self, kind: ErrorKind, what: &str, status: i32) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(Error::new(kind, format!("cannot {what}: {}", self.explain(status)))) }
    }
}

/// A C file is built first. Any other name is looked for in the folder, and else where the system keeps libraries.
unsafe fn open_library(folder: &Path, name: &str) -> Result<Library> {
    let (scratch, mut path) = (ScratchDir::new()?, Path::new(".").join(folder).join(name));
    if name.ends_with(".c") {
        let source = std::mem::replace(&mut path, scratch.path().join("library.so"));
        CC.run(|cc| cc.args(FLAGS).arg(source).arg("-o").arg(&path).arg("-lm"))?;
    }
    // SAFETY: the caller vouches for it.
    unsafe { Library::open([if path.exists() { &path } else { Path::new(name) }], ADVICE) }
}

/// # Safety
///
/// The library must be sound to load, and its functions must be as `docs/backend-folders.md` says.
pub(super) unsafe fn open(
    folder: &Path,
    named: &Hardware,
    description: Description,
    set: Arc<InstructionSet>,
) -> Result<Arc<dyn Driver>> {
    // SAFETY: the caller vouches for the library and for these types, and `Api` keeps it open.
    let api = unsafe {
        let library = open_library(folder, &named.library)?;
        let allocator = |MemoryFunctions { allocate, free, write, read }: &MemoryFunctions| {
            let (allocate, free) = (library.symbol(allocate)?, library.symbol(free)?);
            Ok::<_, Error>(Allocator { allocate, free, write: library.symbol(write)?, read: library.symbol(read)? })
        };
        let allocator = named.memory.as_ref().map(allocator).transpose()?;
        Api { explain: named.explain.as_ref().map(|name| library.symbol(name)).transpose()?, allocator, library }
    };
    Ok(Arc::new(LibraryDriver { description, set, api: Arc::new(api) }))
}

impl Compiler for InstructionSet {
    /// Assembling takes less time than reading a cache would.
    fn identity(&self) -> Result<String> {
        Ok(String::new())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        self.binary(&code.source)
    }
}

struct LibraryDriver {
    description: Description,
    set: Arc<InstructionSet>,
    api: Arc<Api>,
}

impl Driver for LibraryDriver {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let Some(allocator) = self.api.allocator else { return Ok(Box::new(HostMemory::new(bytes)?)) };
        let mut address = 0;
        // SAFETY: it writes one address.
        let status = unsafe { (allocator.allocate)(bytes.max(1) as u64, &mut address) };
        self.api.check(ErrorKind::OutOfMemory, &format!("allocate {bytes} bytes"), status)?;
        Ok(Box::new(OwnMemory { address, bytes, allocator, api: self.api.clone() }))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(self.set.clone())
    }

    unsafe fn load(&self, _: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let word = |bytes: &[u8]| u64::from_ne_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)));
        Ok(Box::new(Counted([binary.len() as u64].into_iter().chain(binary.chunks(8).map(word)).chain([0]).collect())))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(LibraryQueue { host: HostQueue::new(request, (), &[]), api: self.api.clone() }))
    }
}

/// The number of a kernel's bytes, the bytes, and a zero.
struct Counted(Vec<u64>);

impl Kernel for Counted {
    fn handle(&self) -> u64 {
        self.0.as_ptr() as u64
    }
}

struct OwnMemory {
    address: u64,
    bytes: usize,
    allocator: Allocator,
    api: Arc<Api>,
}

// SAFETY: the library has given these bytes, and gets them back only in the drop.
unsafe impl Memory for OwnMemory {
    fn handle(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        // SAFETY: it reads that many bytes, and buffers stay inside their memory.
        let status = unsafe { (self.allocator.write)(self.address + offset as u64, data.as_ptr(), data.len() as u64) };
        self.api.check(ErrorKind::Device, "write to the device", status)
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        // SAFETY: it writes that many bytes, and buffers stay inside their memory.
        let status =
            unsafe { (self.allocator.read)(data.as_mut_ptr(), self.address + offset as u64, data.len() as u64) };
        self.api.check(ErrorKind::Device, "read from the device", status)
    }
}

impl Drop for OwnMemory {
    fn drop(&mut self) {
        // SAFETY: the address came from `allocate`, and no replay uses it any more.
        unsafe { (self.allocator.free)(self.address) }
    }
}

/// A host queue that also has the library's symbols.
struct LibraryQueue {
    host: HostQueue<()>,
    api: Arc<Api>,
}

impl Queue for LibraryQueue {
    fn handle(&self) -> u64 {
        self.host.handle()
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        // SAFETY: every symbol is an address, and the queue keeps the library open.
        self.host
            .symbol(name)
            .or_else(|| unsafe { self.api.library.symbol::<*mut c_void>(name) }.ok().map(|at| at as u64))
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        self.host.wait(value, timeout)
    }

    fn drain(&self, timeout: Duration) -> bool {
        self.host.drain(timeout)
    }

    fn explain(&self, status: i32) -> String {
        self.api.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        self.host.timestamps()
    }
}

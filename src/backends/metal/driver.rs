//! The backend, an open device, and its buffers and pipelines.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::api::{Api, Owned};
use super::queue::MetalQueue;
use super::render::target;
use super::rules::queue_model;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::{Backend, Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};
use crate::uop::Code;

pub(crate) struct Metal;

impl Metal {
    /// The driver over the framework, or over a stand-in.
    #[cfg_attr(not(any(target_os = "macos", feature = "models")), allow(dead_code))]
    pub(crate) fn open_on(api: Arc<dyn Api>) -> Result<Arc<dyn Driver>> {
        let mut description = Self.describe(None)?;
        description.summary = api.name();
        Ok(Arc::new(MetalDriver { description, api }))
    }
}

// SAFETY: the rules fit the functions of `MetalQueue` and `Recording`, and the lowering keeps kernels inside their buffers.
unsafe impl Backend for Metal {
    fn name(&self) -> &str {
        "metal"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        ensure!(variant.is_none(), Device, "there is only `metal`, which is the system's default GPU");
        Ok(Description::new("an Apple GPU", Some(target()?), queue_model()?))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        self.describe(variant)?;
        #[cfg(target_os = "macos")]
        return Self::open_on(Arc::new(super::framework::Framework::open()?));
        #[cfg(not(target_os = "macos"))]
        Err(Error::new(ErrorKind::Device, "Metal needs macOS 13 or later, on Apple silicon"))
    }

    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        self.describe(variant)?;
        Ok(Some(Arc::new(AsSource)))
    }
}

/// Metal compiles source when it loads it, and has a cache of its own.
struct AsSource;

impl Compiler for AsSource {
    fn identity(&self) -> Result<String> {
        Ok(String::new())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        Ok(code.source.as_bytes().into())
    }
}

struct MetalDriver {
    description: Description,
    api: Arc<dyn Api>,
}

impl Driver for MetalDriver {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Buffer::new(&self.api, bytes)?))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(AsSource))
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let made = self.api.new_pipeline(&String::from_utf8_lossy(binary), name)?;
        let pipeline = Owned::new(&self.api, "newComputePipelineState", Some(made.object))?;
        Ok(Box::new(Loaded { name: name.into(), pipeline, most_items: made.most_items, slots: made.slots }))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(MetalQueue::new(&self.api, request)?))
    }
}

/// Its handle is the `MTLBuffer`.
pub(super) struct Buffer {
    owned: Owned,
    contents: usize,
    bytes: usize,
}

impl Buffer {
    pub fn new(api: &Arc<dyn Api>, bytes: usize) -> Result<Self> {
        // An offset must be less than the length, also that of an empty view at the end.
        let owned = Owned::new(api, "newBuffer", api.new_buffer(bytes.saturating_add(1)));
        let owned = owned.map_err(|error| Error::new(ErrorKind::OutOfMemory, format!("{error} for {bytes} bytes")))?;
        // SAFETY: it is a live buffer.
        Ok(Self { contents: unsafe { api.contents(owned.object) }.as_ptr() as usize, owned, bytes })
    }
}

// SAFETY: it owns the buffer, whose storage the host shares.
unsafe impl Memory for Buffer {
    fn handle(&self) -> u64 {
        self.owned.object
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.contents as *mut u8)
    }

    fn starts_zeroed(&self) -> bool {
        true
    }
}

pub(super) struct Loaded {
    pub name: String,
    pub pipeline: Owned,
    pub most_items: u64,
    pub slots: Vec<u64>,
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

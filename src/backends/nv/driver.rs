//! The backend, and an open device.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::assembler::Assembler;
use super::gpu::{Family, Gpu};
use super::kernel::Loaded;
use super::memory::Memories;
use super::queue::NvQueue;
use super::rules::queue_model;
use super::shared::Shared;
use crate::backends::cuda::Limits;
use crate::error::{Result, bail, ensure};
use crate::exec::{Backend, Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};

const USUAL_ARCHITECTURE: u64 = 86;

/// The backend of device `nv`. `nv:sm_80`, `nv:sm_86` and `nv:sm_89` name an architecture to encode or build for.
#[derive(Clone, Default)]
pub struct Nv {
    gpu: Option<Arc<dyn Gpu>>,
}

impl Nv {
    /// The built-in one, which lowers, encodes and builds, but has no GPU to open.
    pub fn new() -> Self {
        Self::default()
    }

    /// Submits to this GPU's channels.
    #[must_use]
    pub fn with_gpu(self, gpu: Arc<dyn Gpu>) -> Self {
        Self { gpu: Some(gpu) }
    }

    /// Those of the GPU, unless the variant names another architecture.
    fn limits(&self, variant: Option<&str>) -> Result<Limits> {
        let own = self.gpu.as_ref().map(|gpu| gpu.properties());
        let architecture = match variant.map(|variant| variant.strip_prefix("sm_")?.parse().ok()) {
            None => own.map_or(USUAL_ARCHITECTURE, |own| own.architecture),
            Some(Some(architecture)) => architecture,
            Some(None) => {
                bail!(Device, "nv has no variant {:?}; name an architecture, as in nv:sm_86", variant.unwrap_or(""))
            }
        };
        Family::of(architecture)?;
        let (typical, own) = (Limits::typical(architecture), own.filter(|own| own.architecture == architecture));
        Ok(Limits { multiprocessors: own.map_or(typical.multiprocessors, |own| own.multiprocessors), ..typical })
    }
}

impl std::fmt::Debug for Nv {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Nv").field("gpu", &self.gpu.as_ref().map(|gpu| gpu.properties())).finish()
    }
}

// SAFETY: the rules fit the functions of `NvQueue`, and the lowering keeps kernels inside their buffers.
unsafe impl Backend for Nv {
    fn name(&self) -> &str {
        "nv"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let limits = self.limits(variant)?;
        let summary =
            format!("a channel of sm_{} with {} multiprocessors", limits.architecture, limits.multiprocessors);
        Ok(Description::new(summary, Some(limits.target()?), queue_model()?))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let wanted = self.limits(variant)?.architecture;
        let Some(gpu) = &self.gpu else {
            bail!(Device, "it submits only to a channel that an embedder gives to `Nv::with_gpu`; use device cuda")
        };
        let own = gpu.properties().architecture;
        ensure!(own == wanted, Unsupported, "the GPU is sm_{own}, and not sm_{wanted}");
        let (description, assembler) = (self.describe(variant)?, Arc::new(Assembler::new(own)));
        Ok(Arc::new(NvDriver { description, assembler, memories: Memories::new(gpu.clone())? }))
    }

    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        Ok(Some(Arc::new(Assembler::new(self.limits(variant)?.architecture))))
    }
}

struct NvDriver {
    description: Description,
    assembler: Arc<Assembler>,
    memories: Arc<Memories>,
}

impl Driver for NvDriver {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.memories.allocate(bytes)
    }

    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Shared::new(&*self.memories.gpu, bytes)?.0)
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(self.assembler.clone())
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        let own = self.assembler.requirements();
        ensure!(requirements == own, Unsupported, "the kernels are for {requirements}, and the GPU is {own}");
        Ok(())
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(Loaded::new(&self.memories, name, binary)?))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(NvQueue::new(&self.memories, request)?))
    }
}

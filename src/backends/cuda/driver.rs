//! The backend, and an open device.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Arc;

use super::api::checked;
use super::context::{Context, Stream};
use super::memory::{allocate, allocate_pinned, copier};
use super::module::{Assembler, Loaded};
use super::queue::CudaQueue;
use super::requirements::{Card, Requirements};
use super::rules::queue_model;
use super::target::{Limits, OLDEST};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::kit::{DriverMemory, StagedCopier, StagedMemory};
use crate::exec::{Backend, Communicator, Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};

/// The backend of devices `cuda` and `cuda:N`. `cuda:sm_80` is the first device, given only what every card from that
/// architecture on has, and `cuda:sm_90a` has all of an H100's instructions. Where there is no device to ask, `cuda` is described as an H100.
///
/// Register one that is set up otherwise in place of the built-in one.
#[derive(Clone, Debug, Default)]
pub struct Cuda {
    context: Option<u64>,
    stream: Option<u64>,
}

impl Cuda {
    /// The built-in one, which works in each device's primary context, on streams of its own. They keep in order with
    /// the legacy default stream.
    pub fn new() -> Self {
        Self::default()
    }

    /// Works in this `CUcontext`, whatever device's number is asked for.
    ///
    /// # Safety
    ///
    /// The context must outlive all that is made through this backend.
    #[must_use]
    pub unsafe fn with_context(self, context: *mut c_void) -> Self {
        Self { context: Some(context as u64), ..self }
    }

    /// Puts every replay and copy on this `CUstream`, in order with the caller's own work there.
    ///
    /// # Safety
    ///
    /// The stream must belong to the device's context, and outlive all that is made through this backend.
    #[must_use]
    pub unsafe fn with_stream(self, stream: *mut c_void) -> Self {
        Self { stream: Some(stream as u64), ..self }
    }

    /// The caller's memory at a `CUdeviceptr` on the device of this number, for [`crate::Device::wrap`].
    ///
    /// # Safety
    ///
    /// The bytes must belong to that device's context, be aligned for their elements, and outlive the result.
    pub unsafe fn borrow(&self, device: usize, address: u64, bytes: usize) -> Result<impl Memory + use<>> {
        let copier = copier(self.stream_in(&self.context(device)?)?);
        // SAFETY: the caller vouches for the bytes.
        Ok(unsafe { StagedMemory::new(Box::new(DriverMemory::new(address, bytes, || {})), &copier) })
    }

    /// The ranks of an `ncclComm_t`, which they all hand in together. Programs on its device then use it.
    ///
    /// # Safety
    ///
    /// It must be live and blocking, of the NCCL library that this process has loaded, and outlive all that uses the result.
    pub unsafe fn communicator(&self, nccl: *mut c_void) -> Result<Communicator> {
        // SAFETY: the caller vouches for it.
        unsafe { super::exchange::borrow(nccl as u64, |device| self.context(device)) }
    }

    fn context(&self, device: usize) -> Result<Arc<Context>> {
        // SAFETY: whoever gave the context has vouched for it.
        self.context.map_or_else(|| Context::primary(device), |raw| unsafe { Context::borrowed(raw) })
    }

    fn stream_in(&self, context: &Arc<Context>) -> Result<Stream> {
        // SAFETY: whoever gave the stream has vouched for it.
        self.stream.map_or_else(|| Stream::new(context), |raw| Ok(unsafe { Stream::borrowed(context, raw) }))
    }
}

#[derive(Clone, Copy)]
enum Variant {
    /// All that the card of this number has.
    Card(usize),
    /// What every card from this architecture on has.
    Onward(u64),
    /// All that sm_90 has.
    Hopper,
}

impl Variant {
    fn parse(variant: Option<&str>) -> Result<Self> {
        let Some(variant) = variant else { return Ok(Self::Card(0)) };
        let parsed = match variant.strip_prefix("sm_") {
            Some("90a") => Some(Self::Hopper),
            Some(number) => number.parse().ok().filter(|number| (OLDEST..1000).contains(number)).map(Self::Onward),
            None => variant.parse().ok().map(Self::Card),
        };
        let choices = format!("a device's number, sm_{OLDEST} or a later architecture, or sm_90a");
        parsed.ok_or_else(|| Error::new(ErrorKind::Device, format!("cuda has no variant {variant:?}; give {choices}")))
    }

    /// What it may use of a card.
    fn limits_on(self, Card { name, limits, .. }: &Card) -> Result<Limits> {
        let (own, oldest) = (limits.architecture, if let Self::Onward(oldest) = self { oldest } else { OLDEST });
        ensure!(own >= oldest, Unsupported, "{name} is sm_{own}, and sm_{oldest} or later is needed");
        match self {
            Self::Onward(architecture) => Ok(Limits { architecture, ..limits.portable() }),
            Self::Hopper if own != 90 => bail!(Unsupported, "{name} is sm_{own}, and only sm_90 runs sm_90a"),
            _ => Ok(*limits),
        }
    }
}

fn description(name: &str, limits: Limits) -> Result<Description> {
    let summary = format!("{name}, sm_{} with {} multiprocessors", limits.architecture, limits.multiprocessors);
    Ok(Description::new(summary, Some(limits.target()?), queue_model()?))
}

// SAFETY: the rules fit the functions of `CudaQueue` and `TaskGraph`, and the lowering keeps kernels inside their buffers.
unsafe impl Backend for Cuda {
    fn name(&self) -> &str {
        "cuda"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let variant = Variant::parse(variant)?;
        let limits = match variant {
            Variant::Card(device) if Context::count().is_ok_and(|count| count > 0) => {
                let card = if self.context.is_some() { self.context(device)?.card() } else { Context::card_at(device) };
                variant.limits_on(&card?)?
            }
            Variant::Onward(architecture) => Limits::typical(architecture).portable(),
            _ => Limits::typical(90),
        };
        description("an NVIDIA GPU", limits)
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let variant = Variant::parse(variant)?;
        let context = self.context(if let Variant::Card(device) = variant { device } else { 0 })?;
        let card = context.card()?;
        let identity = format!("cuda {} sm_{}, sm_90a as a whole program", card.driver, card.limits.architecture);
        let assembler = Assembler { context: Some(context.clone()), identity };
        Ok(Arc::new(CudaDriver {
            description: description(&card.name, variant.limits_on(&card)?)?,
            assembler: Arc::new(assembler),
            copier: copier(self.stream_in(&context)?),
            backend: self.clone(),
            context,
            card,
        }))
    }

    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        Variant::parse(variant)?;
        Ok(Some(Arc::new(Assembler { context: None, identity: String::new() })))
    }

    fn variants(&self) -> Vec<String> {
        (1..Context::count().unwrap_or(0)).map(|device| device.to_string()).collect()
    }
}

struct CudaDriver {
    backend: Cuda,
    description: Description,
    assembler: Arc<Assembler>,
    copier: Arc<StagedCopier>,
    context: Arc<Context>,
    card: Card,
}

impl Driver for CudaDriver {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let memory = Box::new(allocate(&self.context, bytes)?);
        // SAFETY: the memory and the copier are of one context.
        Ok(Box::new(unsafe { StagedMemory::new(memory, &self.copier) }))
    }

    unsafe fn reach(&self, memory: Box<dyn Memory>) -> Box<dyn Memory> {
        // SAFETY: the caller vouches that it is of the copier's context.
        Box::new(unsafe { StagedMemory::new(memory, &self.copier) })
    }

    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(allocate_pinned(&self.context, bytes)?))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(self.assembler.clone())
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        // Where a file states none, loading finds them in the PTX.
        if requirements.is_empty() { Ok(()) } else { Requirements::parse(requirements)?.check(&self.card) }
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        // SAFETY: the caller vouches for the binary.
        Ok(Box::new(unsafe { Loaded::new(&self.context, &self.card, name, binary) }?))
    }

    fn synchronise(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        self.context.attempt("cuCtxSynchronize", |api| checked(unsafe { (api.finish_context)() }))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(CudaQueue::new(self.backend.stream_in(&self.context)?, request)?))
    }
}

//! An open Vulkan device, as the executor sees it.

use std::sync::Arc;

use super::context::{Buffer, Context};
use super::limits::Limits;
use super::pipeline::{Assembler, Binary, Loaded};
use super::queue::VulkanQueue;
use super::recording::Command;
use super::spirv::probe;
use super::stream::{Stream, TIMEOUT};
use crate::error::{Result, bail};
use crate::exec::kit::{StagedCopier, StagedMemory, Staging};
use crate::exec::{Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};

const STAGING_BYTES: usize = 4 << 20;

struct VulkanDriver {
    copier: Arc<StagedCopier>,
    context: Arc<Context>,
    limits: Limits,
    description: Description,
}

pub(super) fn open(context: Arc<Context>) -> Result<Arc<dyn Driver>> {
    let (mut limits, own) = (context.adapter.limits.clone(), context.clone());
    let is_unknown = limits.has("matrices") && !(limits.has("halves") && has_known_matrices(&context)?);
    limits.features.retain(|&feature| feature != "matrices" || !is_unknown);
    // The host's own copies go on the transfer queue, where they need not wait behind any replay.
    let copier = StagedCopier::new(move || {
        let buffer = || Buffer::new(&own, STAGING_BYTES, true).map(Box::new);
        Staging::new(Box::new(Stream::new(&own, own.queues.len() - 1)?), [buffer()?, buffer()?])
    });
    Ok(Arc::new(VulkanDriver {
        description: super::describe(&context.adapter.name, &limits)?,
        copier,
        context,
        limits,
    }))
}

/// Vulkan does not say which item has which element of a cooperative matrix, so this has a kernel show it.
fn has_known_matrices(context: &Arc<Context>) -> Result<bool> {
    let ((source, given, wanted), mut stream) = (probe(&context.adapter.limits), Stream::new(context, 0)?);
    let buffer = Buffer::new(context, given.len() + wanted.len(), true)?;
    // SAFETY: the kernel stays inside the buffer, which the host touches only before it starts and after it has finished.
    unsafe {
        let kernel = Loaded::new(context, "probe", Binary::new("probe", &source, &Default::default())?)?;
        let launch = Command::Launch(kernel.pipeline(&[])?, buffer.handle(), 0, [1; 3]);
        (buffer.mapped as *mut u8).copy_from(given.as_ptr(), given.len());
        stream.once(|_, raw| launch.write(context, raw)).and_then(|()| stream.finish(TIMEOUT))?;
        Ok(std::slice::from_raw_parts((buffer.mapped + given.len()) as *const u8, wanted.len()) == wanted)
    }
}

impl Driver for VulkanDriver {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let buffer = Box::new(Buffer::new(&self.context, bytes, false)?);
        // SAFETY: the copier finds every buffer of the context by its address.
        Ok(Box::new(unsafe { StagedMemory::new(buffer, &self.copier) }))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(Assembler(self.limits.requirements(), Some(self.context.clone()))))
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        self.limits.check_requirements(requirements)
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let Ok(binary) = rmp_serde::from_slice(binary) else { bail!(Compile, "its binary is not one for Vulkan") };
        // SAFETY: the caller vouches for the binary.
        Ok(Box::new(unsafe { Loaded::new(&self.context, name, binary) }?))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(VulkanQueue::new(&self.context, self.copier.clone(), request)?))
    }
}

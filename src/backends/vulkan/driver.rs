//! An open Vulkan device, as the executor sees it.

use std::sync::Arc;

use super::context::{Buffer, Context};
use super::pipeline::{Assembler, Loaded};
use super::queue::VulkanQueue;
use super::stream::{Copies, Stream};
use crate::error::Result;
use crate::exec::kit::{StagedCopier, StagedMemory, Staging};
use crate::exec::{Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};

const STAGING_BYTES: usize = 4 << 20;

pub(super) struct VulkanDriver {
    copier: Arc<StagedCopier>,
    context: Arc<Context>,
    description: Description,
}

impl VulkanDriver {
    pub fn new(context: Arc<Context>, description: Description) -> Self {
        let own = context.clone();
        let copier = StagedCopier::new(move || {
            let copies = Copies { stream: Stream::new(&own, own.queues.len() - 1)?, last: [0; 2] };
            let buffer = || Buffer::new(&own, STAGING_BYTES, true).map(Box::new);
            Staging::new(Box::new(copies), [buffer()?, buffer()?])
        });
        Self { copier, context, description }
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
        Some(Arc::new(Assembler { limits: self.context.adapter.limits.clone(), context: Some(self.context.clone()) }))
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        self.context.adapter.limits.check_requirements(requirements)
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        // SAFETY: the caller vouches for the binary.
        Ok(Box::new(unsafe { Loaded::new(&self.context, name, binary) }?))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(VulkanQueue::new(&self.context, &self.copier, request)?))
    }
}

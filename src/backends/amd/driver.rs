//! What an open card is in all three backends.

use std::sync::Arc;

use super::code_object::CodeObject;
use super::compiler::Clang;
use super::memory::Allocator;
use super::services::Loaded;
use super::target;
use crate::encode::QueueModel;
use crate::error::{Result, ensure};
use crate::exec::kit::{CopyEngine, StagedCopier, StagedMemory, Staging};
use crate::exec::{Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};

const STAGING_BYTES: usize = 2 << 20;

/// What differs between the ways to reach a card.
pub(super) trait Card: Allocator {
    fn copy_engine(self: &Arc<Self>) -> Result<Box<dyn CopyEngine>>;

    fn load(self: &Arc<Self>, code: CodeObject, copier: &Arc<StagedCopier>) -> Result<Loaded>;

    fn open_queue(self: &Arc<Self>, request: &QueueRequest) -> Result<Arc<dyn Queue>>;
}

struct OpenCard<C> {
    card: Arc<C>,
    copier: Arc<StagedCopier>,
    compiler: Arc<Clang>,
    description: Description,
}

pub(super) fn driver(
    card: Arc<impl Card>,
    architecture: &str,
    through: &str,
    queues: QueueModel,
) -> Result<Arc<dyn Driver>> {
    let owner = card.clone();
    let copier = StagedCopier::new(move || {
        let buffers = [owner.allocate_shared(STAGING_BYTES)?, owner.allocate_shared(STAGING_BYTES)?];
        Staging::new(owner.copy_engine()?, buffers)
    });
    // A card has few copy queues, and instances could take them all.
    copier.prepare()?;
    Ok(Arc::new(OpenCard {
        copier,
        compiler: Arc::new(Clang::new(architecture)),
        description: Description::new(
            format!("{architecture}, through {through}"),
            Some(target::target(architecture)?),
            queues,
        ),
        card,
    }))
}

impl<C: Card> Driver for OpenCard<C> {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let block = self.card.allocate(bytes.max(1)).map_err(|error| error.context(format!("{bytes} bytes")))?;
        // SAFETY: the memory and the copier are of one card.
        Ok(Box::new(unsafe { StagedMemory::new(block, &self.copier) }))
    }

    unsafe fn reach(&self, memory: Box<dyn Memory>) -> Box<dyn Memory> {
        // SAFETY: the caller vouches that it is of the copier's card.
        Box::new(unsafe { StagedMemory::new(memory, &self.copier) })
    }

    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.card.allocate_shared(bytes.max(1))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(self.compiler.clone())
    }

    fn check_requirements(&self, wanted: &str) -> Result<()> {
        let own = self.compiler.requirements();
        ensure!(own == wanted, Unsupported, "the card is {own}, not {wanted}");
        Ok(())
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let code = CodeObject::read(binary, name, &self.compiler.requirements())?;
        Ok(Box::new(self.card.load(code, &self.copier)?))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        self.card.open_queue(request)
    }
}

//! Device `amd`: PM4 and SDMA packets in rings that the kernel's driver, KFD, has given. It needs no library.

mod gpu;
pub(super) mod ioctl;
pub(super) mod packets;
mod queue;
mod ring;
mod rules;

use std::sync::Arc;

pub(crate) use ioctl::Kfd;
#[cfg(feature = "models")]
pub(crate) use ioctl::Node;
pub(super) use rules::queue_model;

use super::code_object::{CodeObject, PROPERTIES, WANTS_ARGUMENTS, WAVE_32};
use super::driver::{Card, driver};
use super::memory::Allocator;
use super::services::Loaded;
use crate::error::{Result, bail, ensure};
use crate::exec::kit::{CopyEngine, StagedCopier, StagedMemory};
use crate::exec::{Driver, Memory, Queue, QueueRequest};
use gpu::Gpu;

const ARCHITECTURES: [&str; 3] = ["gfx1100", "gfx1101", "gfx1102"];
const RING_BYTES: usize = 256 << 10;

pub(super) fn check_architecture(architecture: &str) -> Result<()> {
    let (is_known, known) = (ARCHITECTURES.contains(&architecture), ARCHITECTURES.join(", "));
    ensure!(is_known, Unsupported, "its packets are those of {known}; use device hsa or hip for {architecture}");
    Ok(())
}

pub(super) fn count() -> usize {
    ioctl::system().map_or(0, |kfd| kfd.nodes().len())
}

pub(super) fn open(card: usize) -> Result<Arc<dyn Driver>> {
    open_on(ioctl::system()?, card, None)
}

/// A ring's size must be a power of two, and at least a page.
pub(crate) fn open_on(kfd: Arc<dyn Kfd>, card: usize, ring_bytes: Option<usize>) -> Result<Arc<dyn Driver>> {
    let nodes = kfd.nodes();
    let Some(node) = nodes.get(card).cloned() else {
        bail!(Device, "there is no card {card}; KFD has {}", nodes.len())
    };
    let version = ioctl::property(&node.properties, "gfx_target_version").unwrap_or(0);
    let architecture = format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100);
    check_architecture(&architecture)?;
    driver(Gpu::open(kfd, node, ring_bytes.unwrap_or(RING_BYTES))?, &architecture, "KFD", queue_model()?)
}

impl Card for Gpu {
    fn copy_engine(self: &Arc<Self>) -> Result<Box<dyn CopyEngine>> {
        Ok(Box::new(ring::SdmaEngine::new(self)?))
    }

    fn load(self: &Arc<Self>, code: CodeObject, copier: &Arc<StagedCopier>) -> Result<Loaded> {
        let needs = code.descriptor.word(PROPERTIES) & 0xffff;
        ensure!(
            needs | WANTS_ARGUMENTS == WANTS_ARGUMENTS | WAVE_32 && !code.has_relocations,
            Unsupported,
            "device amd runs waves of 32 that need only their arguments: no dispatch packet, stack or relocation"
        );
        // SAFETY: the memory and the copier are of one card.
        let memory = unsafe { StagedMemory::new(self.allocate(code.image.len())?, copier) };
        memory.write(0, &code.image)?;
        let entry = memory.handle() + code.entry;
        Ok(Loaded::new(code, entry, memory))
    }

    fn open_queue(self: &Arc<Self>, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(queue::KfdQueue::new(self, request)?))
    }
}

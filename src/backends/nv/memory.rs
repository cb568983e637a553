//! The GPU's memory, as the embedder gives it, and the copies that fill and read it.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::gpu::{Family, Gpu, Properties};
use super::one_shot::OneShot;
use super::packets::{LAUNCH_DMA, LINE_LENGTH, OFFSETS, ONE_LINE, SET_COPY_CLASS, header};
use super::shared::{Shared, checked};
use crate::encode::QueueKind;
use crate::error::Result;
use crate::exec::Memory;
use crate::exec::kit::{CopyEngine, StagedCopier, StagedMemory, Staging, Transfer, lock};

const STAGING_BYTES: usize = 2 << 20;
pub(super) const USUAL_TIMEOUT: Duration = Duration::from_secs(300);

/// The stacks of all threads that the GPU can hold at once.
pub(super) struct LocalMemory {
    pub address: u64,
    pub bytes_per_pair: u64,
    _memory: Box<dyn Memory>,
}

/// The allocations of one open device.
pub(super) struct Memories {
    /// These two are dropped before the GPU.
    copier: Arc<StagedCopier>,
    local: Mutex<Option<Arc<LocalMemory>>>,
    pub gpu: Arc<dyn Gpu>,
    pub properties: Properties,
    pub family: Family,
}

impl Memories {
    pub fn new(gpu: Arc<dyn Gpu>) -> Result<Arc<Self>> {
        let (properties, owner) = (gpu.properties(), gpu.clone());
        let family = Family::of(properties.architecture)?;
        let copier = StagedCopier::new(move || {
            let pushes = OneShot::new(&owner, QueueKind::Copy)?;
            let buffer = || Shared::new(&*owner, STAGING_BYTES).map(|shared| shared.0);
            Staging::new(Box::new(Dma { pushes, class: family.copy_class, last: [0; 2] }), [buffer()?, buffer()?])
        });
        Ok(Arc::new(Self { copier, local: Mutex::default(), gpu, properties, family }))
    }

    pub fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let memory = checked(self.gpu.allocate(bytes)?, bytes, 49)?;
        // SAFETY: the embedder has vouched that its handles are addresses for the copy channel.
        Ok(Box::new(unsafe { StagedMemory::new(memory, &self.copier) }))
    }

    /// Memory that starts with these bytes, and has `spare` more.
    pub fn allocate_with(&self, data: &[u8], spare: usize) -> Result<Box<dyn Memory>> {
        let memory = self.allocate(data.len() + spare)?;
        match memory.host() {
            // SAFETY: the memory is new, and has that many bytes.
            Some(start) => unsafe { start.as_ptr().copy_from_nonoverlapping(data.as_ptr(), data.len()) },
            None => memory.write(0, data)?,
        }
        Ok(memory)
    }

    /// Enough for every kernel that is loaded so far. A queue keeps the one that it was opened with.
    pub fn local(&self) -> Option<Arc<LocalMemory>> {
        lock(&self.local).clone()
    }

    pub fn reserve_local(&self, bytes_per_thread: u64) -> Result<()> {
        const ALIGNMENT: u64 = 128 << 10;
        let bytes_per_warp = (bytes_per_thread * 32).next_multiple_of(512);
        let bytes_per_pair = (bytes_per_warp * self.family.warps * 2).next_multiple_of(32 << 10);
        let mut local = lock(&self.local);
        if local.as_ref().is_none_or(|local| local.bytes_per_pair < bytes_per_pair) {
            let bytes = (bytes_per_pair * self.properties.pairs + ALIGNMENT) as usize;
            let memory = checked(self.gpu.allocate(bytes).map_err(|error| error.context("local memory"))?, bytes, 49)?;
            let address = memory.handle().next_multiple_of(ALIGNMENT);
            *local = Some(Arc::new(LocalMemory { address, bytes_per_pair, _memory: memory }));
        }
        Ok(())
    }
}

/// The copy channel, for the copies that the host waits for.
struct Dma {
    pushes: OneShot,
    class: u32,
    /// The number of each staging buffer's last push.
    last: [u64; 2],
}

// SAFETY: a push has finished only after its copy.
unsafe impl CopyEngine for Dma {
    unsafe fn start(&mut self, Transfer { stage, to, from, bytes, .. }: Transfer) -> Result<()> {
        let [a, b, c, d] = [from >> 32, from, to >> 32, to].map(|half| half as u32);
        let methods = [
            &[header(SET_COPY_CLASS, 1), self.class][..],
            &[header(OFFSETS, 4), a, b, c, d],
            &[header(LINE_LENGTH, 1), bytes as u32],
            &[header(LAUNCH_DMA, 1), ONE_LINE],
        ];
        // SAFETY: the caller vouches for the spans.
        self.last[stage] = unsafe { self.pushes.submit(&methods.concat(), USUAL_TIMEOUT) }?;
        Ok(())
    }

    fn wait(&mut self, stage: usize) -> Result<()> {
        self.pushes.wait(self.last[stage], USUAL_TIMEOUT)
    }
}

//! Memory on a card, and the copies to and from it that the host waits for.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::driver::Card;
use crate::error::{Result, ensure};
use crate::exec::{Memory, poll};

/// A copy goes through two pinned stages of this size, so that the host fills one while the card reads the other.
const STAGE_BYTES: usize = 2 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Memory that a driver has given, and what gives it back.
pub(super) struct Owned<F: FnMut()> {
    pub address: u64,
    pub bytes: usize,
    /// Whether the host reaches it at the same address. It must be zeroed then.
    pub is_shared: bool,
    pub release: F,
}

// SAFETY: whoever makes one has the bytes from a driver, until `release`.
unsafe impl<F: FnMut() + Send + Sync> Memory for Owned<F> {
    fn handle(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.address as *mut u8).filter(|_| self.is_shared)
    }
}

impl<F: FnMut()> Drop for Owned<F> {
    fn drop(&mut self) {
        (self.release)();
    }
}

/// A copy between a stage and the card's memory.
pub(super) struct Transfer {
    pub stage: usize,
    pub to: u64,
    pub from: u64,
    pub bytes: usize,
    pub is_upload: bool,
}

/// Has at most one copy under way for each of the two stages.
pub(super) trait CopyEngine: Send {
    /// Both spans must be valid until the stage is idle.
    unsafe fn start(&mut self, transfer: Transfer) -> Result<()>;

    fn is_idle(&mut self, stage: usize) -> Result<bool>;
}

pub(super) struct Copier {
    engine: Mutex<Box<dyn CopyEngine>>,
    stages: [Box<dyn Memory>; 2],
}

fn finish(engine: &mut dyn CopyEngine, stage: usize) -> Result<()> {
    ensure!(poll(TIMEOUT, || engine.is_idle(stage))?, Timeout, "timed out after {TIMEOUT:?}: a copy has not finished");
    Ok(())
}

impl Copier {
    pub fn new(card: &Arc<impl Card>) -> Result<Arc<Self>> {
        let stages = [card.allocate_shared(STAGE_BYTES)?, card.allocate_shared(STAGE_BYTES)?];
        Ok(Arc::new(Self { engine: Mutex::new(card.copy_engine()?), stages }))
    }

    /// Leaves no copy under way, unless the card has stopped.
    fn with_engine(&self, copy: impl FnOnce(&mut dyn CopyEngine) -> Result<()>) -> Result<()> {
        let mut engine = self.engine.lock().unwrap_or_else(PoisonError::into_inner);
        let settle = |engine: &mut dyn CopyEngine| (0..2).try_for_each(|stage| finish(engine, stage));
        settle(&mut **engine)?;
        copy(&mut **engine).and(settle(&mut **engine))
    }
}

pub(super) struct DeviceMemory {
    pub block: Box<dyn Memory>,
    pub copier: Arc<Copier>,
}

impl DeviceMemory {
    fn span(&self, offset: usize, bytes: usize) -> Result<u64> {
        ensure!(offset.saturating_add(bytes) <= self.bytes(), Binding, "a copy reaches past the end of an allocation");
        Ok(self.handle() + offset as u64)
    }

    fn stage(&self, position: usize) -> (usize, u64) {
        (position % 2, self.copier.stages[position % 2].handle())
    }
}

// SAFETY: it owns the block.
unsafe impl Memory for DeviceMemory {
    fn handle(&self) -> u64 {
        self.block.handle()
    }

    fn bytes(&self) -> usize {
        self.block.bytes()
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let start = self.span(offset, data.len())?;
        self.copier.with_engine(|engine| {
            data.chunks(STAGE_BYTES).enumerate().try_for_each(|(position, chunk)| {
                let ((stage, from), to) = (self.stage(position), start + (position * STAGE_BYTES) as u64);
                finish(engine, stage)?;
                // SAFETY: the stage is idle and has room for a chunk, and the span was checked.
                unsafe {
                    (from as *mut u8).copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                    engine.start(Transfer { stage, to, from, bytes: chunk.len(), is_upload: true })
                }
            })
        })
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let (start, total) = (self.span(offset, data.len())?, data.len());
        let fetch = |engine: &mut dyn CopyEngine, position: usize| {
            let ((stage, to), done) = (self.stage(position), position * STAGE_BYTES);
            let (from, bytes) = (start + done as u64, total.saturating_sub(done).min(STAGE_BYTES));
            if bytes == 0 {
                return Ok(());
            }
            // SAFETY: the stage is idle and has room for a chunk, and the span was checked.
            unsafe { engine.start(Transfer { stage, to, from, bytes, is_upload: false }) }
        };
        self.copier.with_engine(|engine| {
            fetch(engine, 0)?;
            data.chunks_mut(STAGE_BYTES).enumerate().try_for_each(|(position, chunk)| {
                let (stage, from) = self.stage(position);
                fetch(engine, position + 1).and_then(|()| finish(engine, stage))?;
                // SAFETY: the card has filled the stage with this chunk.
                unsafe { chunk.as_mut_ptr().copy_from_nonoverlapping(from as *const u8, chunk.len()) };
                Ok(())
            })
        })
    }
}

//! The GPU's memory, as the embedder gives it, and the copies that fill and read it.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::errand::Errands;
use super::gpu::{Family, Gpu, Properties};
use super::packets::{LAUNCH_DMA, LINE_LENGTH, OFFSETS, ONE_LINE, SET_COPY_CLASS, header};
use crate::encode::QueueKind;
use crate::error::{Result, ensure};
use crate::exec::Memory;

const STAGE_BYTES: usize = 4 << 20;
pub(super) const USUAL_TIMEOUT: Duration = Duration::from_secs(300);

fn checked(memory: Box<dyn Memory>, bytes: usize, address_bits: u32) -> Result<Box<dyn Memory>> {
    let (start, given) = (memory.handle(), memory.bytes());
    ensure!(
        given >= bytes && start.is_multiple_of(256) && start.saturating_add(given as u64) <= 1 << address_bits,
        Device,
        "the GPU gave {given} bytes at {start:#x}, for {bytes} at a multiple of 256 and below 2^{address_bits}"
    );
    Ok(memory)
}

/// Memory that the host and a channel's front end both reach.
pub(super) struct Shared(pub Box<dyn Memory>);

impl Shared {
    pub fn new(gpu: &dyn Gpu, bytes: usize) -> Result<Self> {
        let memory = checked(gpu.allocate_shared(bytes)?, bytes, 40)?;
        let is_reached = memory.host().is_some_and(|start| start.cast::<u64>().is_aligned());
        ensure!(is_reached, Device, "the GPU's shared memory has no aligned address on the host");
        Ok(Self(memory))
    }

    pub fn address(&self) -> u64 {
        self.0.handle()
    }

    fn pointer(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.0.bytes(), "an access lies within its memory");
        self.0.host().map_or(std::ptr::null_mut(), NonNull::as_ptr).wrapping_add(offset)
    }

    /// A word at a multiple of 8, which the GPU may be writing.
    pub fn load(&self, offset: usize) -> u64 {
        // SAFETY: the word is inside the memory, and aligned.
        unsafe { AtomicU64::from_ptr(self.pointer(offset, 8).cast()) }.load(Acquire)
    }

    pub fn write(&self, offset: usize, data: &[u8]) {
        // SAFETY: the bytes are inside the memory.
        unsafe { self.pointer(offset, data.len()).copy_from_nonoverlapping(data.as_ptr(), data.len()) }
    }

    fn read(&self, offset: usize, data: &mut [u8]) {
        // SAFETY: the bytes are inside the memory.
        unsafe { self.pointer(offset, data.len()).copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) }
    }
}

/// The stacks of all threads that the GPU can hold at once.
pub(super) struct LocalMemory {
    pub address: u64,
    pub bytes_per_pair: u64,
    _memory: Box<dyn Memory>,
}

/// The allocations of one open device.
pub(super) struct Memories {
    /// These two are dropped before the GPU.
    stage: Mutex<Option<Errands>>,
    local: Mutex<Option<Arc<LocalMemory>>>,
    pub gpu: Arc<dyn Gpu>,
    pub properties: Properties,
    pub family: Family,
}

impl Memories {
    pub fn new(gpu: Arc<dyn Gpu>) -> Result<Arc<Self>> {
        let (properties, (stage, local)) = (gpu.properties(), Default::default());
        Ok(Arc::new(Self { stage, local, gpu, properties, family: Family::of(properties.architecture)? }))
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        let memory = checked(self.gpu.allocate(bytes)?, bytes, 49)?;
        Ok(Box::new(DeviceMemory { memory, memories: self.clone() }))
    }

    /// Memory that starts with these bytes, and has `spare` more.
    pub fn allocate_with(self: &Arc<Self>, data: &[u8], spare: usize) -> Result<Box<dyn Memory>> {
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
        self.local.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn reserve_local(&self, bytes_per_thread: u64) -> Result<()> {
        const ALIGNMENT: u64 = 128 << 10;
        let bytes_per_warp = (bytes_per_thread * 32).next_multiple_of(512);
        let bytes_per_pair = (bytes_per_warp * self.family.warps * 2).next_multiple_of(32 << 10);
        let mut local = self.local.lock().unwrap_or_else(PoisonError::into_inner);
        if local.as_ref().is_none_or(|local| local.bytes_per_pair < bytes_per_pair) {
            let bytes = (bytes_per_pair * self.properties.pairs + ALIGNMENT) as usize;
            let memory = checked(self.gpu.allocate(bytes).map_err(|error| error.context("local memory"))?, bytes, 49)?;
            let address = memory.handle().next_multiple_of(ALIGNMENT);
            *local = Some(Arc::new(LocalMemory { address, bytes_per_pair, _memory: memory }));
        }
        Ok(())
    }

    fn with_stage(&self, work: impl FnOnce(&mut Errands) -> Result<()>) -> Result<()> {
        let mut stage = self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        let stage = match &mut *stage {
            Some(stage) => stage,
            none => none.insert(Errands::new(&self.gpu, QueueKind::Copy, STAGE_BYTES)?),
        };
        stage.finish(USUAL_TIMEOUT)?;
        work(stage)
    }

    /// Both spans must be mapped.
    unsafe fn copy(&self, stage: &mut Errands, to: u64, from: u64, bytes: usize) -> Result<()> {
        let [a, b, c, d] = [from >> 32, from, to >> 32, to].map(|half| half as u32);
        let methods = [
            &[header(SET_COPY_CLASS, 1), self.family.copy_class][..],
            &[header(OFFSETS, 4), a, b, c, d],
            &[header(LINE_LENGTH, 1), bytes as u32],
            &[header(LAUNCH_DMA, 1), ONE_LINE],
        ];
        // SAFETY: the caller vouches for the spans.
        unsafe { stage.run(&methods.concat(), USUAL_TIMEOUT) }.map(drop)
    }
}

struct DeviceMemory {
    memory: Box<dyn Memory>,
    memories: Arc<Memories>,
}

impl DeviceMemory {
    fn span(&self, offset: usize, bytes: usize) -> Result<u64> {
        ensure!(offset.saturating_add(bytes) <= self.bytes(), Binding, "a copy reaches past the end of its memory");
        Ok(self.handle() + offset as u64)
    }
}

// SAFETY: it owns the embedder's memory.
unsafe impl Memory for DeviceMemory {
    fn handle(&self) -> u64 {
        self.memory.handle()
    }

    fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    fn host(&self) -> Option<NonNull<u8>> {
        self.memory.host()
    }

    fn starts_zeroed(&self) -> bool {
        self.memory.starts_zeroed()
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let places = (self.span(offset, data.len())?..).step_by(STAGE_BYTES);
        self.memories.with_stage(|stage| {
            data.chunks(STAGE_BYTES).zip(places).try_for_each(|(chunk, to)| {
                let (memory, at) = stage.payload();
                let from = memory.address() + at as u64;
                memory.write(at, chunk);
                // SAFETY: the stage holds a chunk, and the span was checked.
                unsafe { self.memories.copy(stage, to, from, chunk.len()) }
            })
        })
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let places = (self.span(offset, data.len())?..).step_by(STAGE_BYTES);
        self.memories.with_stage(|stage| {
            data.chunks_mut(STAGE_BYTES).zip(places).try_for_each(|(chunk, from)| {
                let (to, at) = (stage.payload().0.address(), stage.payload().1);
                // SAFETY: the stage holds a chunk, and the span was checked.
                unsafe { self.memories.copy(stage, to + at as u64, from, chunk.len()) }?;
                stage.payload().0.read(at, chunk);
                Ok(())
            })
        })
    }
}

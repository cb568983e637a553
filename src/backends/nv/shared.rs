//! Memory that the embedder gives, and the part of it that the host reaches too.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use super::gpu::Gpu;
use crate::error::{Result, ensure};
use crate::exec::Memory;

/// The embedder's memory, if it is as large and lies as low as was asked.
pub(super) fn checked(memory: Box<dyn Memory>, bytes: usize, address_bits: u32) -> Result<Box<dyn Memory>> {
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
}

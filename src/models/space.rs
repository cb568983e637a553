//! A device's address space. Every access of a model goes through it, and must lie within one mapping.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use crate::error::{Result, bail, ensure};
use crate::exec::{HostMemory, Memory, lock};

/// Fresh addresses start here: past 32 bits, and far from the host's own.
const FIRST_ADDRESS: u64 = 0x12_0000_0000;
const PAGE: u64 = 4096;
/// What fresh memory holds, so that nothing can lean on zeros.
const JUNK: u8 = 0xA5;

struct Mapped {
    host: usize,
    bytes: u64,
    writable: bool,
}

#[derive(Default)]
pub(super) struct Space {
    mappings: Mutex<BTreeMap<u64, Mapped>>,
    reserved: AtomicU64,
}

impl Space {
    /// An address that was never given before, at the start of a page and a page away from all others.
    pub fn reserve(&self, bytes: u64) -> u64 {
        FIRST_ADDRESS + self.reserved.fetch_add(bytes.next_multiple_of(PAGE) + PAGE, Relaxed)
    }

    /// Lets the device reach the host's bytes at `address`.
    ///
    /// # Safety
    ///
    /// The bytes must be valid until they are unmapped, for writing too if they are `writable`.
    pub unsafe fn map(&self, address: u64, host: *mut u8, bytes: u64, writable: bool) -> Result<()> {
        let mut mappings = lock(&self.mappings);
        let before = mappings.range(..address.saturating_add(bytes.max(1))).next_back();
        let overlaps = before.is_some_and(|(&start, mapped)| start + mapped.bytes.max(1) > address);
        ensure!(!overlaps, Device, "{bytes} bytes at {address:#x} are mapped already");
        mappings.insert(address, Mapped { host: host as usize, bytes, writable });
        Ok(())
    }

    /// Ends the mapping that starts here. No access to it is under way afterwards.
    pub fn unmap(&self, address: u64) -> Result<()> {
        ensure!(lock(&self.mappings).remove(&address).is_some(), Device, "no mapping starts at {address:#x}");
        Ok(())
    }

    /// Fresh memory at a fresh address, which the host reaches at another.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        let (memory, address) = (HostMemory::new(bytes)?, self.reserve(bytes as u64));
        // SAFETY: the block owns the memory, and unmaps it first.
        unsafe {
            (memory.handle() as *mut u8).write_bytes(JUNK, bytes);
            self.map(address, memory.handle() as *mut u8, bytes as u64, true)?;
        }
        Ok(Block { space: self.clone(), address, memory })
    }

    /// Calls `access` with where the host has these bytes. They stay mapped meanwhile, so it must not use the space.
    pub fn with<T>(&self, address: u64, bytes: u64, writes: bool, access: impl FnOnce(*mut u8) -> T) -> Result<T> {
        let (mappings, verb) = (lock(&self.mappings), if writes { "write" } else { "read" });
        let found = mappings.range(..=address).next_back();
        let Some((start, mapped)) =
            found.filter(|(start, mapped)| (address - **start).saturating_add(bytes) <= mapped.bytes)
        else {
            bail!(Device, "page fault: a {verb} of {bytes} bytes at {address:#x} is not within one mapping")
        };
        ensure!(mapped.writable || !writes, Device, "page fault: a write at {address:#x}, which is read-only");
        Ok(access((mapped.host + (address - start) as usize) as *mut u8))
    }

    pub fn read(&self, address: u64, bytes: u64) -> Result<Vec<u8>> {
        // SAFETY: the bytes are mapped.
        self.with(address, bytes, false, |host| unsafe { std::slice::from_raw_parts(host, bytes as usize) }.to_vec())
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the bytes are mapped for writing.
        self.with(address, data.len() as u64, true, |host| unsafe { host.copy_from(data.as_ptr(), data.len()) })
    }

    /// Whether these very bytes are at the address.
    pub fn holds(&self, address: u64, data: &[u8]) -> bool {
        // SAFETY: the bytes are mapped.
        let is_same = |host: *mut u8| unsafe { std::slice::from_raw_parts(host, data.len()) } == data;
        self.with(address, data.len() as u64, false, is_same).unwrap_or(false)
    }

    /// What a copy engine does. The two ranges must be apart.
    pub fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        ensure!(
            to.abs_diff(from) >= bytes,
            Device,
            "a copy of {bytes} bytes from {from:#x} to {to:#x} overlaps itself"
        );
        self.write(to, &self.read(from, bytes)?)
    }

    fn word<T>(&self, address: u64, bytes: u64, writes: bool, access: impl FnOnce(*mut u8) -> T) -> Result<T> {
        let aligned = |host: *mut u8| (address | host as u64).is_multiple_of(bytes).then(|| access(host));
        let Some(value) = self.with(address, bytes, writes, aligned)? else {
            bail!(Device, "a word of {bytes} bytes at {address:#x} is not aligned")
        };
        Ok(value)
    }

    /// Reads a word that the host may be writing.
    pub fn load32(&self, address: u64) -> Result<u32> {
        // SAFETY: the word is mapped and aligned.
        self.word(address, 4, false, |host| unsafe { AtomicU32::from_ptr(host.cast()) }.load(SeqCst))
    }

    pub fn load64(&self, address: u64) -> Result<u64> {
        // SAFETY: the word is mapped and aligned.
        self.word(address, 8, false, |host| unsafe { AtomicU64::from_ptr(host.cast()) }.load(SeqCst))
    }

    /// Writes a word that the host may be reading, after all earlier writes.
    pub fn store32(&self, address: u64, value: u32) -> Result<()> {
        // SAFETY: the word is mapped for writing, and aligned.
        self.word(address, 4, true, |host| unsafe { AtomicU32::from_ptr(host.cast()) }.store(value, SeqCst))
    }

    pub fn store64(&self, address: u64, value: u64) -> Result<()> {
        // SAFETY: the word is mapped for writing, and aligned.
        self.word(address, 8, true, |host| unsafe { AtomicU64::from_ptr(host.cast()) }.store(value, SeqCst))
    }
}

/// Memory that is mapped for as long as it lasts. Its handle is its address on the device.
pub(super) struct Block {
    space: Arc<Space>,
    address: u64,
    memory: HostMemory,
}

impl Drop for Block {
    fn drop(&mut self) {
        _ = self.space.unmap(self.address);
    }
}

// SAFETY: it owns the host's bytes and their mapping.
unsafe impl Memory for Block {
    fn handle(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    fn host(&self) -> Option<NonNull<u8>> {
        self.memory.host()
    }
}

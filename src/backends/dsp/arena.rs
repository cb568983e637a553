//! The emulator's memory: one sparse file that both the host and the guest map.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use memmap2::MmapRaw;

use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::Memory;
use crate::exec::kit::lock;

const PAGE: usize = 4096;
/// Half of the guest's addresses. `c/runner.c` maps as much.
const BYTES: usize = 1 << 31;

pub(super) struct Arena {
    pub file: File,
    mapping: MmapRaw,
    /// The size of each free run, by its offset. Free pages are holes in the file.
    free: Mutex<BTreeMap<usize, usize>>,
}

/// Whole pages of the arena, zeros at first.
pub(super) struct Block {
    arena: Arc<Arena>,
    pub offset: usize,
    bytes: usize,
}

impl Arena {
    pub fn new() -> Result<Arc<Self>> {
        let make = || {
            // SAFETY: the name is a C string.
            let descriptor = unsafe { libc::memfd_create(c"uopc-dsp".as_ptr(), libc::MFD_CLOEXEC) };
            if descriptor < 0 {
                return Err(std::io::Error::last_os_error());
            }
            // SAFETY: the descriptor is new, so nothing else owns it.
            let file = unsafe { File::from_raw_fd(descriptor) };
            file.set_len(BYTES as u64)?;
            // The first and the last page are the margins that masked accesses need.
            let free = Mutex::new(BTreeMap::from([(PAGE, BYTES - 2 * PAGE)]));
            Ok(Arc::new(Self { mapping: MmapRaw::map_raw(&file)?, file, free }))
        };
        make().map_err(|error| Error::new(ErrorKind::Device, format!("cannot map the emulator's memory: {error}")))
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Block> {
        let mut free = lock(&self.free);
        let pages = bytes.clamp(1, BYTES).next_multiple_of(PAGE);
        let Some((&offset, &run)) = free.iter().find(|&(_, &run)| run >= pages) else {
            bail!(OutOfMemory, "out of memory: {bytes} more bytes do not fit the emulated DSP's 2 GiB")
        };
        free.remove(&offset);
        free.extend((run > pages).then_some((offset + pages, run - pages)));
        Ok(Block { arena: self.clone(), offset, bytes: pages })
    }

    /// Where an address of the host lies in the arena.
    pub fn offset_of(&self, address: u64) -> Result<u64> {
        let offset = address.wrapping_sub(self.mapping.as_ptr() as u64);
        ensure!(offset < BYTES as u64, Binding, "a buffer lies outside the emulator's memory");
        Ok(offset)
    }
}

impl Block {
    pub fn as_bytes(&mut self) -> &mut [u8] {
        // SAFETY: the block owns these bytes, and no guest is given them while it is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.handle() as *mut u8, self.bytes) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (mut offset, mut bytes) = (self.offset, self.bytes);
        let (file, mode) = (self.arena.file.as_raw_fd(), libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE);
        // SAFETY: it discards only this block's pages.
        if unsafe { libc::fallocate(file, mode, offset as _, bytes as _) } != 0 {
            self.as_bytes().fill(0);
        }
        let mut free = lock(&self.arena.free);
        bytes += free.remove(&(offset + bytes)).unwrap_or(0);
        if let Some((&before, &run)) = free.range(..offset).next_back().filter(|&(start, run)| start + run == offset) {
            (offset, bytes) = (before, run + bytes);
        }
        free.insert(offset, bytes);
    }
}

// SAFETY: the block's pages are its own, and it keeps the mapping alive.
unsafe impl Memory for Block {
    fn handle(&self) -> u64 {
        self.arena.mapping.as_ptr() as u64 + self.offset as u64
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.handle() as *mut u8)
    }

    fn starts_zeroed(&self) -> bool {
        true
    }
}

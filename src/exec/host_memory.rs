//! Plain memory of the host, and mapped files.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::fs::File;
use std::path::Path;
use std::ptr::NonNull;

use memmap2::{Mmap, MmapMut, MmapOptions};

use super::Memory;
use crate::error::{Error, ErrorKind, Result};

const ALIGNMENT: usize = 64;
/// From this size on, memory comes straight from the system: zeroed for free, and given back when it is dropped.
const MAPPED_FROM: usize = 128 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed host memory, aligned to a cache line. Large allocations ask for huge pages.
#[derive(Debug)]
pub struct HostMemory {
    start: NonNull<u8>,
    bytes: usize,
    owner: Owner,
}

#[derive(Debug)]
enum Owner {
    Heap(Layout),
    Mapping { _mapping: MmapMut },
}

// SAFETY: it owns its bytes, and only hands out raw pointers to them.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// This many bytes, or an error of kind `OutOfMemory`.
    pub fn new(bytes: usize) -> Result<Self> {
        let refused = || Error::new(ErrorKind::OutOfMemory, format!("out of memory: cannot allocate {bytes} bytes"));
        if bytes < MAPPED_FROM {
            let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).map_err(|_| refused())?;
            // SAFETY: the layout is not empty.
            let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(refused)?;
            return Ok(Self { start, bytes, owner: Owner::Heap(layout) });
        }
        let slack = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let mut mapping = MmapMut::map_anon(bytes.checked_add(slack).ok_or_else(refused)?).map_err(|_| refused())?;
        let skipped = if slack == 0 { 0 } else { mapping.as_ptr().align_offset(HUGE_PAGE) };
        #[cfg(target_os = "linux")]
        if slack != 0 {
            // Only whole huge pages, so that the tail costs no memory. A system without them refuses, which is fine.
            _ = mapping.advise_range(memmap2::Advice::HugePage, skipped, bytes - bytes % HUGE_PAGE);
        }
        let start = NonNull::from(&mut mapping[skipped..]).cast();
        Ok(Self { start, bytes, owner: Owner::Mapping { _mapping: mapping } })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Owner::Heap(layout) = self.owner {
            // SAFETY: it was allocated with this layout.
            unsafe { dealloc(self.start.as_ptr(), layout) }
        }
    }
}

// SAFETY: the bytes are owned until the drop.
unsafe impl Memory for HostMemory {
    fn handle(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn host(&self) -> Option<NonNull<u8>> {
        Some(self.start)
    }

    fn starts_zeroed(&self) -> bool {
        true
    }
}

/// Gives the system back what the process has freed, which glibc would keep. Compiling a model frees many megabytes.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it has no conditions, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A file or a part of one, which must never be written through.
pub(crate) struct MappedFile(Mmap);

impl MappedFile {
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: a file that changes under its mapping is the caller's to rule out, as `Device::map` says.
        let mapping = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        mapping.map(Self).map_err(|error| Error::new(ErrorKind::Io, format!("cannot map {}: {error}", path.display())))
    }

    pub fn part(file: &File, offset: u64, bytes: u64) -> Option<Self> {
        // A page past the file's end would fault when it is read.
        let is_inside = bytes > 0 && offset.checked_add(bytes)? <= file.metadata().ok()?.len();
        let length = usize::try_from(bytes).ok().filter(|_| is_inside)?;
        // SAFETY: as above.
        unsafe { MmapOptions::new().offset(offset).len(length).map(file) }.ok().map(Self)
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: the mapping lasts until the drop, and buffers over it are marked read-only.
unsafe impl Memory for MappedFile {
    fn handle(&self) -> u64 {
        self.0.as_ptr() as u64
    }

    fn bytes(&self) -> usize {
        self.0.len()
    }

    fn host(&self) -> Option<NonNull<u8>> {
        Some(NonNull::from(&self.0[..]).cast())
    }
}

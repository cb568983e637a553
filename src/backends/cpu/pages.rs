//! Loads position-independent machine code into pages of its own, which are never writable and executable at once.

use memmap2::{Mmap, MmapMut};

use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::Kernel;

const MAGIC: [u8; 8] = *b"uopcode1";

/// What such code starts with. `entry` is the offset of its entry point.
#[cfg(feature = "x86")]
pub fn header(entry: u32) -> Vec<u8> {
    [&MAGIC[..], &entry.to_le_bytes()].concat()
}

/// The offset of the entry point, if the binary is such code.
pub(super) fn entry(binary: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*binary.strip_prefix(&MAGIC)?.first_chunk()?) as usize)
}

struct Pages {
    code: Mmap,
    entry: usize,
}

impl Kernel for Pages {
    fn handle(&self) -> u64 {
        (self.code.as_ptr() as usize + self.entry) as u64
    }
}

pub(super) fn load(binary: &[u8], entry: usize) -> Result<Box<dyn Kernel>> {
    ensure!(entry < binary.len(), Compile, "its entry point is outside its code");
    let mapped = MmapMut::map_anon(binary.len()).and_then(|mut pages| {
        pages.copy_from_slice(binary);
        pages.make_exec()
    });
    let code = mapped.map_err(|error| Error::new(ErrorKind::Compile, format!("cannot map pages for code: {error}")))?;
    Ok(Box::new(Pages { code, entry }))
}

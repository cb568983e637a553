//! Loads position-independent machine code into pages of its own, which are never writable and executable at once.

use memmap2::{Mmap, MmapMut};

use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::Kernel;

const MAGIC: [u8; 8] = *b"uopcode1";

/// What such code starts with. `entry` is the offset of its entry point.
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    fn permissions(address: u64) -> Option<String> {
        std::fs::read_to_string("/proc/self/maps").unwrap().lines().find_map(|line| {
            let words: Vec<&str> = line.split([' ', '-']).take(2).collect();
            let [start, end] = [0, 1].map(|at| u64::from_str_radix(words[at], 16).unwrap());
            (start..end).contains(&address).then(|| line.split(' ').nth(1).unwrap().into())
        })
    }

    #[test]
    fn code_is_never_writable_and_goes_with_its_kernel() {
        // Code that other tests map meanwhile is far too short to cover both ends again.
        let length = 64 << 20;
        let kernel = super::load(&vec![0; length], 0).unwrap();
        let places = [0, length / 3, length - 1].map(|offset| kernel.handle() + offset as u64);
        let executable = || places.iter().filter(|&&place| permissions(place).as_deref() == Some("r-xp")).count();
        assert_eq!(executable(), 3);
        drop(kernel);
        assert!(executable() < 3);
    }
}

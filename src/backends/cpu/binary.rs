//! Loads a kernel by what its binary is, whichever route made it and whichever this host would take.
#![allow(unsafe_code)]

use super::pages;
use crate::backends::choice::link_object;
use crate::error::Result;
use crate::exec::Kernel;
use crate::exec::kit::load_shared_object;

/// The handle of what it gives is the entry point's address.
///
/// # Safety
///
/// The binary is code, and loading may run some of it.
pub(super) unsafe fn load(name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
    if let Some(entry) = pages::entry(binary) {
        return pages::load(binary, entry);
    }
    // SAFETY: the caller vouches for the binary.
    unsafe { if is_object(binary) { link_object(name, binary) } else { load_shared_object(name, binary) } }
}

/// Whether it is yet to be linked: `ET_REL` in ELF's `e_type`, or `MH_OBJECT` in Mach-O's `filetype`.
fn is_object(binary: &[u8]) -> bool {
    let has = |at: usize, bytes: &[u8]| binary.get(at..).is_some_and(|rest| rest.starts_with(bytes));
    (has(0, b"\x7fELF") && has(16, &1u16.to_ne_bytes()))
        || (has(0, &0xfeed_facf_u32.to_ne_bytes()) && has(12, &1u32.to_ne_bytes()))
}

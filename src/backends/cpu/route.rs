//! The ways from a lowered kernel to code in this process.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::{library, pages};
use crate::error::Result;
use crate::exec::{Compiler, Kernel};
use crate::lower::Target;

/// Makes kernels that are `void NAME(const uint64_t *args, int64_t begin, int64_t end)` and run those tasks. `args`
/// holds the buffers' addresses, then the variables' values.
pub(in crate::backends) trait Route: Send + Sync {
    /// What kernels go through, for people.
    fn summary(&self) -> String;

    /// What kernels are lowered for: a fixed processor, or else the host's. It must not need the compiler.
    fn target(&self, variant: Option<&str>) -> Result<Target>;

    /// Builds for a fixed processor, or else for the host's.
    fn compiler(&self, variant: Option<&str>) -> Result<Arc<dyn Compiler>>;

    /// The handle of what it gives is the entry point's address.
    ///
    /// # Safety
    ///
    /// The binary is code, and loading may run some of it.
    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        // SAFETY: the caller vouches for the binary.
        unsafe { load(name, binary) }
    }
}

/// Loads the binaries that need no compiler at hand.
pub(super) unsafe fn load(name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
    match pages::entry(binary) {
        Some(entry) => pages::load(binary, entry),
        // SAFETY: the caller vouches for the binary.
        None => unsafe { library::load(name, binary) },
    }
}

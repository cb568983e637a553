//! The ways from a lowered kernel to machine code.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::error::Result;
use crate::exec::Compiler;
use crate::lower::Target;

/// Makes kernels that are `void NAME(const uint64_t *args, int64_t begin, int64_t end)` and run those tasks. `args`
/// holds the buffers' addresses, then the variables' values.
///
/// A binary is a shared library, an object file for LLVM to link, or bare code after a [`super::pages::header`].
///
/// # Safety
///
/// The binaries are run. Each must be such a function, and do what its lowered kernel says.
pub unsafe trait Route: Send + Sync {
    /// What kernels go through, for people.
    fn summary(&self) -> String;

    /// What kernels are lowered for: a fixed processor, or else the host's. It must not need the compiler.
    fn target(&self, variant: Option<&str>) -> Result<Target>;

    /// Builds for a fixed processor, or else for the host's.
    fn compiler(&self, variant: Option<&str>) -> Result<Arc<dyn Compiler>>;
}

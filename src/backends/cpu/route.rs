//! The ways from a lowered kernel to machine code.

use std::sync::Arc;

use crate::error::Result;
use crate::exec::Compiler;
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
}

//! A card's memory, whichever way the card is reached.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::exec::Memory;
use crate::exec::kit::wait_until;

const COPY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) trait Allocator: Send + Sync + 'static {
    /// Memory on the card, which the host cannot reach.
    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Zeroed host memory that the card reaches.
    fn allocate_shared(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>>;
}

pub(super) fn wait_for_copy(is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_until(COPY_TIMEOUT, "a copy has not finished", is_done)
}

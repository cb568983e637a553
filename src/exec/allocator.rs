//! Keeps freed device memory for the next allocation of its size.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::{Driver, Memory, lock};
use crate::encode::QueueModel;
use crate::error::{ErrorKind, Result};

const MOST_BLOCKS: usize = 256;

pub(super) struct Allocator {
    /// The oldest first. It is declared before the driver, so that it is dropped before it.
    cache: Mutex<Cache>,
    limit: usize,
    driver: Arc<dyn Driver>,
}

#[derive(Default)]
struct Cache {
    blocks: VecDeque<Box<dyn Memory>>,
    bytes: usize,
}

/// Sizes are rounded up by at most a sixteenth, so that near ones share blocks.
fn size_class(bytes: usize) -> usize {
    let bytes = bytes.max(1);
    bytes.checked_next_multiple_of(((1 << bytes.ilog2()) / 16).clamp(64, 64 << 10)).unwrap_or(bytes)
}

impl Allocator {
    /// The host's own allocator is quick, and its memory is wanted by all else, so less of it is kept.
    pub fn new(driver: Arc<dyn Driver>, model: &QueueModel) -> Self {
        let limit = match model {
            QueueModel { pools_memory: false, .. } => 0,
            QueueModel { host_memory: true, .. } => 32 << 20,
            _ => 256 << 20,
        };
        Self { cache: Mutex::default(), limit, driver }
    }

    /// At least this many bytes, and whether they are known to be zeros.
    pub fn take(&self, bytes: usize) -> Result<(Box<dyn Memory>, bool)> {
        let class = if self.limit == 0 { bytes.max(1) } else { size_class(bytes) };
        {
            let mut cache = lock(&self.cache);
            let position =
                cache.blocks.iter().rposition(|block| size_class(block.bytes()) == class && block.bytes() >= bytes);
            if let Some(block) = position.and_then(|position| cache.blocks.remove(position)) {
                cache.bytes -= block.bytes();
                return Ok((block, false));
            }
        }
        let block = match self.driver.allocate(class) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.release();
                self.driver.allocate(bytes.max(1))?
            }
            outcome => outcome?,
        };
        let zeroed = block.starts_zeroed();
        Ok((block, zeroed))
    }

    pub fn give_back(&self, block: Box<dyn Memory>) {
        if block.bytes() > self.limit {
            return;
        }
        let mut cache = lock(&self.cache);
        cache.bytes += block.bytes();
        cache.blocks.push_back(block);
        while cache.bytes > self.limit || cache.blocks.len() > MOST_BLOCKS {
            cache.bytes -= cache.blocks.pop_front().map_or(0, |oldest| oldest.bytes());
        }
    }

    pub fn release(&self) {
        *lock(&self.cache) = Cache::default();
    }
}

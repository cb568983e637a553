//! Lets a copy engine reach the host's ordinary memory, for as long as a replay may use it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::memory::Allocator;
use crate::error::Result;
use crate::exec::kit::{LastError, lock};
use crate::exec::{Memory, QueueRequest};

/// A card that can map the host's memory.
pub(super) trait Pinning: Allocator {
    /// The result's handle is where the card has the first byte. The host's pages must be writable.
    unsafe fn pin(self: &Arc<Self>, address: u64, bytes: usize) -> Result<Box<dyn Memory>>;
}

/// Whether the system says that the page at this address cannot be written.
pub(crate) fn is_read_only(address: u64) -> bool {
    let holds_it = |line: &str| {
        let (start, rest) = line.split_once('-')?;
        let (end, access) = rest.split_once(' ')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| access.starts_with("r-"))
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().find_map(holds_it).unwrap_or(false)
}

pub(super) struct Pins<C> {
    card: Arc<C>,
    /// Where the queue's timeline was last seen, and how far past that a replay in flight can end.
    seen: AtomicU64,
    live_signals: u64,
    /// Pins that have been replaced, each with the value that ends its last use.
    retired: Mutex<Vec<(u64, Box<dyn Memory>)>>,
}

struct Pin<'a, C>(&'a Pins<C>, Box<dyn Memory>);

impl<C: Pinning> Pins<C> {
    pub fn new(card: &Arc<C>, request: &QueueRequest) -> Self {
        let QueueRequest { timeline_start, live_signals, .. } = *request;
        Self { card: card.clone(), seen: timeline_start.into(), live_signals, retired: Mutex::default() }
    }

    /// Lets go of what no replay uses once the timeline is here.
    pub fn reached(&self, value: u64) {
        self.seen.fetch_max(value, Relaxed);
        lock(&self.retired).retain(|&(last_use, _)| last_use > value);
    }

    /// The kernel's driver pins only pages that can be written. Others are a mapped file, so a copy of them stays true.
    unsafe fn reach(&self, address: u64, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: the caller vouches for the bytes, and the copy has room for them.
        unsafe {
            self.card.pin(address, bytes).or_else(|error| {
                let copy = if is_read_only(address) { self.card.allocate_shared(bytes)? } else { return Err(error) };
                (copy.handle() as *mut u8).copy_from_nonoverlapping(address as *const u8, bytes);
                Ok(copy)
            })
        }
    }

    unsafe extern "C" fn pin(&self, error: &LastError, address: u64, bytes: usize, pin: &mut u64) -> i32 {
        // SAFETY: the rules pass a region on the host.
        let memory = unsafe { self.reach(address, bytes) };
        error.output(memory.map(|memory| Box::into_raw(Box::new(Pin(self, memory))) as u64), pin)
    }

    extern "C" fn pinned_address(pin: &Pin<C>, address: &mut u64) -> i32 {
        *address = pin.1.handle();
        0
    }

    extern "C" fn unpin(pin: Box<Pin<C>>) {
        let Pin(pins, memory) = *pin;
        lock(&pins.retired).push((pins.seen.load(Relaxed) + pins.live_signals, memory));
    }

    pub fn symbol(&self, name: &str) -> Option<u64> {
        let address = match name {
            "pins" => std::ptr::from_ref(self).cast(),
            "pin" => Self::pin as *const (),
            "pinned_address" => Self::pinned_address as *const (),
            "unpin" => Self::unpin as *const (),
            _ => return None,
        };
        Some(address as u64)
    }
}

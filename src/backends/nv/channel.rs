//! A channel's GPFIFO: the ring of entries that point to push buffers.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use crate::error::{Result, ensure};
use crate::exec::device_fence;
use crate::exec::kit::{lock, wait_until};

/// Where `GPGet` and `GPPut` lie in a channel's USERD, in words.
const GET: usize = 0x88 / 4;
const PUT: usize = 0x8c / 4;

/// The host's view of one channel. Several instances, and the embedder's own work, can share it.
#[derive(Debug)]
pub struct Channel {
    ring: NonNull<u64>,
    entries: u32,
    control: NonNull<u32>,
    doorbell: NonNull<u32>,
    token: u32,
    writing: Mutex<()>,
}

// SAFETY: the pointers are to a device's memory, which is written only under the lock.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    /// From the ring and its number of entries, the channel's USERD, the register `NOTIFY_CHANNEL_PENDING`, and the
    /// work submit token.
    ///
    /// # Safety
    ///
    /// They must be mapped for as long as this lasts, and every entry must go through [`Channel::push`].
    pub unsafe fn new(
        ring: NonNull<u64>,
        entries: u32,
        control: NonNull<u32>,
        doorbell: NonNull<u32>,
        token: u32,
    ) -> Result<Self> {
        let is_fit = entries > 1 && entries.is_power_of_two();
        ensure!(is_fit, Invalid, "a GPFIFO has a power of two of entries, from 2 on, and not {entries}");
        Ok(Self { ring, entries, control, doorbell, token, writing: Mutex::new(()) })
    }

    /// Appends a GPFIFO entry and rings the doorbell. If the ring is full, it waits at most `timeout` for room.
    ///
    /// # Safety
    ///
    /// The GPU will do what the entry's push buffer says.
    pub unsafe fn push(&self, entry: u64, timeout: Duration) -> Result<()> {
        // SAFETY: the caller vouches for the entry.
        unsafe { self.push_while(entry, timeout, || Ok(())) }
    }

    /// Like `push`, but stops waiting once `check` fails.
    pub(super) unsafe fn push_while(
        &self,
        entry: u64,
        timeout: Duration,
        check: impl Fn() -> Result<()>,
    ) -> Result<()> {
        wait_until(timeout, format_args!("the GPFIFO of {} entries is full", self.entries), || {
            // SAFETY: the caller vouches for the entry.
            check().and_then(|()| unsafe { self.try_push(entry) })
        })
    }

    unsafe fn try_push(&self, entry: u64) -> Result<bool> {
        let _writing = lock(&self.writing);
        // SAFETY: whoever made the channel has vouched for its USERD.
        let [get, put] = [GET, PUT].map(|word| unsafe { self.control.add(word).read_volatile() });
        ensure!(get.max(put) < self.entries, Device, "GPGet is {get} and GPPut {put}, in a ring of {}", self.entries);
        // One entry stays free, or a full ring would look empty.
        let next = (put + 1) % self.entries;
        if next != get {
            // SAFETY: as above, and the GPU is done with this entry.
            unsafe {
                self.ring.add(put as usize).write_volatile(entry);
                device_fence();
                self.control.add(PUT).write_volatile(next);
                device_fence();
                self.doorbell.write_volatile(self.token);
            }
        }
        Ok(next != get)
    }
}

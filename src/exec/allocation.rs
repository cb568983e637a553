//! Device memory, and the replays that are using it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use smallvec::SmallVec;

use super::progress::Progress;
use super::{Device, Memory, element, lock};
use crate::error::{Result, ensure};

/// The last replay of one instance to use an allocation.
struct Use {
    instance: Weak<Progress>,
    read: u64,
    written: u64,
}

type Uses = SmallVec<[Use; 2]>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// It goes back to the device's allocator.
    Allocator,
    Foreign,
    ReadOnly,
}

pub(super) struct Allocation {
    /// Absent only while it is dropped.
    memory: Option<Box<dyn Memory>>,
    pub handle: u64,
    pub device: Device,
    pub origin: Origin,
    uses: Mutex<Uses>,
}

/// Leave for the host to touch an allocation. No replay can start on it meanwhile.
pub(super) struct HostAccess<'a> {
    memory: &'a dyn Memory,
    _uses: MutexGuard<'a, Uses>,
}

impl Allocation {
    pub fn new(device: &Device, memory: Box<dyn Memory>, origin: Origin) -> Arc<Self> {
        let (handle, device) = (memory.handle(), device.clone());
        Arc::new(Self { memory: Some(memory), handle, device, origin, uses: Mutex::default() })
    }

    /// Waits for the replays that conflict, but for those of `except`, whose own commands keep them in order.
    fn settle(&self, writes: bool, except: *const Progress) -> Result<MutexGuard<'_, Uses>> {
        let uses = lock(&self.uses);
        for other in uses.iter().filter(|other| other.instance.as_ptr() != except) {
            let ticket = if writes { other.read.max(other.written) } else { other.written };
            if let Some(instance) = (ticket > 0).then(|| other.instance.upgrade()).flatten() {
                instance.wait_until_quiet(ticket)?;
            }
        }
        Ok(uses)
    }

    /// Reserves it for a replay that is about to be submitted.
    pub fn claim(&self, instance: &Arc<Progress>, ticket: u64, writes: bool) -> Result<()> {
        let mut uses = self.settle(writes, Arc::as_ptr(instance))?;
        let position =
            uses.iter().position(|own| own.instance.as_ptr() == Arc::as_ptr(instance)).unwrap_or_else(|| {
                uses.retain(|other| other.instance.strong_count() > 0);
                uses.push(Use { instance: Arc::downgrade(instance), read: 0, written: 0 });
                uses.len() - 1
            });
        let own = &mut uses[position];
        *(if writes { &mut own.written } else { &mut own.read }) = ticket;
        Ok(())
    }

    /// Takes back the claim of a replay that was not submitted after all.
    pub fn withdraw(&self, instance: &Arc<Progress>, ticket: u64) {
        for own in lock(&self.uses).iter_mut().filter(|own| own.instance.as_ptr() == Arc::as_ptr(instance)) {
            (own.read, own.written) = (own.read.min(ticket - 1), own.written.min(ticket - 1));
        }
    }

    pub fn access(&self, writes: bool) -> Result<HostAccess<'_>> {
        ensure!(!writes || self.origin != Origin::ReadOnly, Binding, "the buffer is read-only");
        let _uses = self.settle(writes, std::ptr::null())?;
        Ok(HostAccess { memory: self.memory.as_deref().unwrap_or_else(|| unreachable!("it is not dropped")), _uses })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let (Some(memory), Origin::Allocator) = (self.memory.take(), self.origin) {
            self.device.allocator().give_back(memory);
        }
    }
}

impl HostAccess<'_> {
    fn pointer(&self, bytes: &Range<usize>) -> Option<*mut u8> {
        assert!(bytes.start <= bytes.end && bytes.end <= self.memory.bytes(), "a buffer lies within its memory");
        self.memory.host().map(|start| start.as_ptr().wrapping_add(bytes.start))
    }

    pub fn is_direct(&self) -> bool {
        self.memory.host().is_some()
    }

    pub fn read(&mut self, offset: usize, into: &mut [u8]) -> Result<()> {
        let Some(from) = self.pointer(&(offset..offset + into.len())) else { return self.memory.read(offset, into) };
        // SAFETY: the range is inside the memory, and nothing writes it while the lock is held.
        unsafe { into.as_mut_ptr().copy_from(from, into.len()) };
        Ok(())
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        let Some(to) = self.pointer(&(offset..offset + data.len())) else { return self.memory.write(offset, data) };
        // SAFETY: the range is inside the memory, and nothing else touches it while the lock is held.
        unsafe { to.copy_from(data.as_ptr(), data.len()) };
        Ok(())
    }

    /// Lets `fill` write the bytes in place, or in a copy on the host if the host cannot reach them.
    pub fn fill(&mut self, bytes: Range<usize>, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        match self.pointer(&bytes) {
            // SAFETY: the range is inside initialised memory, and nothing else touches it while the lock is held.
            Some(start) => fill(unsafe { std::slice::from_raw_parts_mut(start, bytes.len()) }),
            None => self.memory.write(bytes.start, &element::collect::<u8>(bytes.len(), fill)?),
        }
    }
}

/// The bytes of host memory that its owner alone can reach.
pub(super) fn host_bytes(memory: &mut dyn Memory) -> &mut [u8] {
    // SAFETY: `Memory` promises that many initialised bytes there, and the owner is borrowed exclusively.
    memory.host().map_or(&mut [], |start| unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), memory.bytes()) })
}

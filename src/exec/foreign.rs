//! Memory that someone else has allocated.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::allocation::Origin;
use super::{Buffer, Device, Memory};
use crate::error::{Result, ensure};
use crate::uop::DType;

/// A span of the caller's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Foreign {
    /// An address, or a driver's handle.
    pub handle: u64,
    /// Its size.
    pub bytes: usize,
    /// Whether the handle is an address of the host's.
    pub is_on_host: bool,
}

struct Owned<Owner> {
    span: Foreign,
    _owner: Owner,
}

// SAFETY: whoever wraps the memory promises that it lasts.
unsafe impl<Owner: Send + Sync> Memory for Owned<Owner> {
    fn handle(&self) -> u64 {
        self.span.handle
    }

    fn bytes(&self) -> usize {
        self.span.bytes
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.span.handle as *mut u8).filter(|_| self.span.is_on_host)
    }
}

impl Foreign {
    /// Whether a device works in this kind of memory.
    pub fn suits(self, device: &Device) -> bool {
        self.is_on_host == device.description().queues.host_memory
    }

    /// A buffer over it. The owner is dropped when no buffer or replay needs the memory any more.
    ///
    /// # Safety
    ///
    /// As for [`Device::wrap`]. The memory lasts while it is used.
    pub unsafe fn to_buffer(self, device: &Device, dtype: DType, owner: impl Send + Sync + 'static) -> Result<Buffer> {
        let place = if self.is_on_host { "host" } else { "device" };
        ensure!(self.suits(device), Unsupported, "device {} cannot use {place} memory in place", device.name());
        let memory = Box::new(Owned { span: self, _owner: owner });
        // SAFETY: the caller vouches for it.
        let memory = if self.is_on_host { memory } else { unsafe { device.driver().reach(memory) } };
        device.adopt(memory, Origin::Foreign).bitcast(dtype)
    }
}

//! Memory that a driver has allocated.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use crate::exec::Memory;

/// Memory at an address that a driver has given, with what gives it back.
pub struct DriverMemory {
    address: u64,
    bytes: usize,
    is_shared: bool,
    release: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl DriverMemory {
    /// Memory that only the device reaches. Dropping it calls `release`.
    ///
    /// # Safety
    ///
    /// The device must have these bytes at this address until `release` is called.
    pub unsafe fn new(address: u64, bytes: usize, release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { address, bytes, is_shared: false, release: Some(Box::new(release)) }
    }

    /// Fills it with zeros, and lets the host use it too.
    ///
    /// # Safety
    ///
    /// The host must be able to write the bytes at the same address.
    #[must_use]
    pub unsafe fn shared_with_host(mut self) -> Self {
        // SAFETY: the caller vouches for the bytes.
        unsafe { (self.address as *mut u8).write_bytes(0, self.bytes) };
        self.is_shared = true;
        self
    }
}

// SAFETY: whoever made it has vouched for the bytes.
unsafe impl Memory for DriverMemory {
    fn handle(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.address as *mut u8).filter(|_| self.is_shared)
    }

    fn starts_zeroed(&self) -> bool {
        self.is_shared
    }
}

impl Drop for DriverMemory {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            release();
        }
    }
}

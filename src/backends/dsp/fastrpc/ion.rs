//! Memory that the host and the DSP share.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use memmap2::{MmapOptions, MmapRaw};

use super::ioctl::{IonAllocate, IonFree, IonShare, Request};
use crate::exec::Memory;
use crate::exec::kit::lock;

const SYSTEM_HEAP: u32 = 25;
const CACHED: u32 = 1;

pub(super) struct Ion {
    device: File,
    /// The file and the size of each allocation, by its address on the host.
    mapped: Mutex<BTreeMap<u64, (i32, u32)>>,
}

/// Where the DSP finds an address of the host.
pub(super) struct Place {
    pub file: i32,
    pub file_bytes: u32,
    pub offset: u32,
}

struct Handle(Arc<Ion>, i32);

/// The fields are dropped in the order that the driver wants.
pub(super) struct IonBuffer {
    mapping: MmapRaw,
    _file: File,
    handle: Handle,
    margin: usize,
}

impl Ion {
    pub fn new(device: File) -> Arc<Self> {
        Arc::new(Self { device, mapped: Mutex::default() })
    }

    /// `bytes` bytes, with `margin` more on each side.
    pub fn allocate(self: &Arc<Self>, bytes: usize, margin: usize) -> io::Result<IonBuffer> {
        let total = i32::try_from(bytes.saturating_add(2 * margin)).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let request =
            IonAllocate { bytes: total as u64, alignment: 512, heaps: 1 << SYSTEM_HEAP, flags: CACHED, handle: 0 };
        // SAFETY: neither request holds an address, and the second gives a new descriptor.
        let (handle, file) = unsafe {
            let handle = Handle(self.clone(), request.send(&self.device)?.handle);
            let file = File::from_raw_fd(IonShare { handle: handle.1, file: -1 }.send(&self.device)?.file);
            (handle, file)
        };
        let mapping = MmapOptions::new().len(total as usize).map_raw(&file)?;
        let mut mapped = lock(&self.mapped);
        mapped.insert(mapping.as_ptr() as u64, (file.as_raw_fd(), total as u32));
        Ok(IonBuffer { mapping, _file: file, handle, margin })
    }

    pub fn place(&self, address: u64) -> Option<Place> {
        let mapped = lock(&self.mapped);
        let (start, &(file, file_bytes)) = mapped.range(..=address).next_back()?;
        let offset = u32::try_from(address - start).ok().filter(|&offset| offset < file_bytes)?;
        Some(Place { file, file_bytes, offset })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the request holds no address.
        if let Err(error) = unsafe { IonFree { handle: self.1 }.send(&self.0.device) } {
            tracing::warn!("cannot free an ION buffer: {error}");
        }
    }
}

impl Drop for IonBuffer {
    fn drop(&mut self) {
        lock(&self.handle.0.mapped).remove(&(self.mapping.as_ptr() as u64));
    }
}

// SAFETY: the mapping lasts until the drop.
unsafe impl Memory for IonBuffer {
    fn handle(&self) -> u64 {
        self.mapping.as_ptr() as u64 + self.margin as u64
    }

    fn bytes(&self) -> usize {
        self.mapping.len() - 2 * self.margin
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.handle() as *mut u8)
    }
}

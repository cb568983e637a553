//! A card under KFD: its memory, its faults and its clock.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::ioctl::*;
use crate::backends::amd::memory::Allocator;
use crate::backends::amd::pins::Pinning;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::kit::DriverMemory;
use crate::exec::{Memory, now};

pub(super) const PAGE: usize = 4096;
const NANOSECONDS_PER_TICK: u64 = 10;

pub(super) struct Gpu {
    kfd: Arc<dyn Kfd>,
    pub node: Node,
    pub ring_bytes: usize,
    /// The events for a page fault, and for a reset.
    events: Vec<u32>,
    fault: OnceLock<Error>,
}

/// Addresses that nothing else in the process will get. The card's are the host's.
pub(super) struct Reserved {
    pub address: u64,
    bytes: usize,
}

impl Reserved {
    fn new(bytes: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
        // SAFETY: it asks for a new mapping.
        match unsafe { libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0) } {
            libc::MAP_FAILED => Err(failed("mmap")(io::Error::last_os_error())),
            address => Ok(Self { address: address as u64, bytes }),
        }
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        // SAFETY: the mapping is its own.
        unsafe { libc::munmap(self.address as _, self.bytes) };
    }
}

fn failed(action: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        let kind = if error.kind() == io::ErrorKind::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Error::new(kind, format!("{action}: {error}"))
    }
}

impl Gpu {
    pub fn open(kfd: Arc<dyn Kfd>, node: Node, ring_bytes: usize) -> Result<Arc<Self>> {
        let (drm_fd, gpu_id) = (node.render_node as u32, node.gpu_id);
        let mut gpu = Self { kfd, node, ring_bytes, events: Vec::new(), fault: OnceLock::new() };
        // SAFETY: the arguments hold no pointers.
        unsafe {
            gpu.request(AMDKFD_IOC_ACQUIRE_VM, AcquireVm { drm_fd, gpu_id })?;
            for event_type in [KFD_IOC_EVENT_MEMORY, KFD_IOC_EVENT_HW_EXCEPTION] {
                let event = gpu.request(AMDKFD_IOC_CREATE_EVENT, CreateEvent { event_type, ..Default::default() })?;
                gpu.events.push(event.event_id);
            }
        }
        Ok(Arc::new(gpu))
    }

    /// The arguments must be the request's, and what they point to valid. Gives them as the driver has left them.
    pub unsafe fn request<T>(&self, request: u32, mut arguments: T) -> Result<T> {
        let name = CONSTANTS.iter().find(|constant| constant.2 == u64::from(request)).map_or("ioctl", |found| found.0);
        loop {
            // SAFETY: the caller vouches for the arguments.
            match unsafe { self.kfd.ioctl(request, (&raw mut arguments).cast()) } {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(|()| arguments).map_err(failed(name)),
            }
        }
    }

    /// A number from the topology.
    pub fn property(&self, name: &str) -> Result<u64> {
        let value = property(&self.node.properties, name).filter(|&value| value > 0);
        value.ok_or_else(|| Error::new(ErrorKind::Device, format!("the card's topology gives no {name}")))
    }

    pub fn compute_units(&self) -> Result<u64> {
        Ok(self.property("simd_count")? / self.property("simd_per_cu")?)
    }

    /// Memory of this kind. For `USERPTR` it is the host's bytes at `host`, which must be valid.
    unsafe fn memory(self: &Arc<Self>, kind: u32, host: u64, bytes: usize) -> Result<Box<dyn Memory>> {
        let skipped = host % PAGE as u64;
        let size = bytes.saturating_add(skipped as usize).checked_next_multiple_of(PAGE).unwrap_or(usize::MAX);
        let (reserved, gpu, gpu_id) = (Reserved::new(size)?, self.clone(), self.node.gpu_id);
        let flags = kind | WRITABLE | EXECUTABLE | NO_SUBSTITUTE | if kind == VRAM { 0 } else { COHERENT | UNCACHED };
        let (va_addr, mmap_offset) = (reserved.address, host - skipped);
        let wanted = Allocate { va_addr, size: size as u64, handle: 0, mmap_offset, gpu_id, flags };
        // SAFETY: the addresses are set aside until the memory is freed, and the caller vouches for the host's.
        unsafe {
            let Allocate { handle, mmap_offset, .. } = self.request(AMDKFD_IOC_ALLOC_MEMORY_OF_GPU, wanted)?;
            let release = move || {
                let _until_here = &reserved;
                _ = gpu.change_mapping(AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU, handle);
                _ = gpu.request(AMDKFD_IOC_FREE_MEMORY_OF_GPU, Free { handle });
            };
            let mut memory = DriverMemory::new(va_addr + skipped, bytes, release);
            if kind == GTT {
                self.kfd.map(Some(self.node.render_node), mmap_offset, va_addr, size).map_err(failed("mmap"))?;
                memory = memory.shared_with_host();
            }
            self.change_mapping(AMDKFD_IOC_MAP_MEMORY_TO_GPU, handle)?;
            Ok(Box::new(memory))
        }
    }

    unsafe fn change_mapping(&self, request: u32, handle: u64) -> Result<()> {
        let device_ids_array_ptr = &raw const self.node.gpu_id as u64;
        // SAFETY: the list has one card, and the caller vouches that the card does not use what is unmapped.
        unsafe { self.request(request, Map { handle, device_ids_array_ptr, n_devices: 1, n_success: 0 }) }.map(drop)
    }

    /// Maps the process's doorbells, and gives the address of the one at this offset.
    pub fn doorbell(&self, offset: u64) -> Result<(Reserved, u64)> {
        let reserved = Reserved::new(2 * PAGE)?;
        let (start, within) = (reserved.address, offset % reserved.bytes as u64);
        // SAFETY: the addresses are set aside.
        unsafe { self.kfd.map(None, offset - within, start, reserved.bytes) }
            .map_err(failed("mmap of the doorbells"))?;
        Ok((reserved, start + within))
    }

    /// Fails from the time that the driver has stopped the process's queues.
    pub fn check(&self) -> Result<()> {
        if let Some(fault) = self.fault.get() {
            return Err(fault.clone());
        }
        let mut events = [0, 1].map(|position| EventData { event_id: self.events[position], ..Default::default() });
        let wait = WaitEvents { events_ptr: events.as_mut_ptr() as u64, num_events: 2, ..Default::default() };
        // SAFETY: the list outlasts the call.
        if unsafe { self.request(AMDKFD_IOC_WAIT_EVENTS, wait) }?.wait_result != KFD_IOC_WAIT_RESULT_COMPLETE {
            return Ok(());
        }
        let MemoryFault { va, gpu_id, .. } = events[0].memory_exception_data;
        let cause = if gpu_id == 0 { "the card was reset".into() } else { format!("a page fault at {va:#x}") };
        Err(self.fault.get_or_init(|| Error::new(ErrorKind::Device, self.kfd.remark().unwrap_or(cause))).clone())
    }

    pub fn has_stopped(&self) -> bool {
        self.fault.get().is_some()
    }

    /// Turns the card's past times into the host's.
    pub fn clock(&self) -> Result<impl Fn(u64) -> Duration> {
        let wanted = Clocks { gpu_id: self.node.gpu_id, ..Default::default() };
        // SAFETY: the arguments hold no pointers.
        let (ticks, host) = (unsafe { self.request(AMDKFD_IOC_GET_CLOCK_COUNTERS, wanted) }?.gpu_clock_counter, now());
        let since =
            move |then: u64| Duration::from_nanos(ticks.saturating_sub(then).saturating_mul(NANOSECONDS_PER_TICK));
        Ok(move |then| host.saturating_sub(since(then)))
    }
}

impl Allocator for Gpu {
    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: it is new memory.
        unsafe { self.memory(VRAM, 0, bytes) }
    }

    fn allocate_shared(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: it is new memory.
        unsafe { self.memory(GTT, 0, bytes) }
    }
}

impl Pinning for Gpu {
    unsafe fn pin(self: &Arc<Self>, address: u64, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.memory(USERPTR, address, bytes) }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        for &event_id in &self.events {
            // SAFETY: the arguments hold no pointers.
            _ = unsafe { self.request(AMDKFD_IOC_DESTROY_EVENT, DestroyEvent { event_id, pad: 0 }) };
        }
    }
}

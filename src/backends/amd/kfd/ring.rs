//! A hardware queue, and the copy engine that the host drives through one.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::gpu::{Gpu, PAGE, Reserved};
use super::ioctl::*;
use super::packets::{SDMA_COPY, SDMA_FENCE};
use crate::backends::amd::memory::{Allocator, wait_for_copy};
use crate::encode::QueueKind;
use crate::error::Result;
use crate::exec::kit::{CopyEngine, Transfer};
use crate::exec::{Memory, device_fence};

const USUAL_PRIORITY: u32 = 7;

/// The 64-bit word at this position of shared memory.
pub(super) fn word(memory: &dyn Memory, position: usize) -> &AtomicU64 {
    let start = memory.host().filter(|_| position < memory.bytes() / 8).expect("the word is in shared memory");
    // SAFETY: it is inside memory that starts at a page, and both sides only load and store it.
    unsafe { AtomicU64::from_ptr(start.as_ptr().cast::<u64>().add(position)) }
}

struct Registration {
    gpu: Arc<Gpu>,
    queue_id: u32,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the arguments hold no pointers.
        _ = unsafe { self.gpu.request(AMDKFD_IOC_DESTROY_QUEUE, DestroyQueue { queue_id: self.queue_id, pad: 0 }) };
    }
}

/// Positions count dwords on a compute queue and bytes on a copy queue, and never wrap.
pub(super) struct Ring {
    /// Declared first, so that the queue is gone before its memory.
    _registration: Registration,
    pub packets: Box<dyn Memory>,
    pointers: Box<dyn Memory>,
    pub doorbell: u64,
    _doorbells: Reserved,
    _save_areas: Vec<Box<dyn Memory>>,
}

/// The sizes that the driver demands for saving preempted waves: the control stack, the area with it, and the whole.
fn save_area_bytes(gpu: &Gpu) -> Result<[usize; 3]> {
    let (units, stated) = (gpu.compute_units()? as usize, |name| gpu.property(name).ok().map(|bytes| bytes as usize));
    let vector_registers = if gpu.property("gfx_target_version")? <= 110_001 { 384 << 10 } else { 256 << 10 };
    let (waves, unit_bytes) = (32 * units, vector_registers + (16 << 10) + (64 << 10) + (4 << 10));
    let stack = stated("ctl_stack_size").unwrap_or((12 * waves + 48).next_multiple_of(PAGE));
    let area = stated("cwsr_size").unwrap_or(stack + units * unit_bytes);
    Ok([stack, area, area + 32 * waves])
}

impl Ring {
    pub fn new(gpu: &Arc<Gpu>, kind: QueueKind) -> Result<Self> {
        let (packets, pointers) = (gpu.allocate_shared(gpu.ring_bytes)?, gpu.allocate_shared(PAGE)?);
        let mut wanted = CreateQueue {
            ring_base_address: packets.handle(),
            ring_size: gpu.ring_bytes as u32,
            write_pointer_address: pointers.handle(),
            read_pointer_address: pointers.handle() + 64,
            gpu_id: gpu.node.gpu_id,
            queue_type: KFD_IOC_QUEUE_TYPE_SDMA,
            queue_percentage: KFD_MAX_QUEUE_PERCENTAGE,
            queue_priority: USUAL_PRIORITY,
            ..Default::default()
        };
        let mut save_areas = Vec::new();
        if kind == QueueKind::Compute {
            let [stack, area, whole] = save_area_bytes(gpu)?;
            save_areas = vec![gpu.allocate(PAGE)?, gpu.allocate(whole)?];
            wanted.queue_type = KFD_IOC_QUEUE_TYPE_COMPUTE;
            (wanted.eop_buffer_address, wanted.eop_buffer_size) = (save_areas[0].handle(), PAGE as u64);
            wanted.ctx_save_restore_address = save_areas[1].handle();
            (wanted.ctx_save_restore_size, wanted.ctl_stack_size) = (area as u32, stack as u32);
        }
        // SAFETY: the memory outlasts the queue.
        let made = unsafe { gpu.request(AMDKFD_IOC_CREATE_QUEUE, wanted) }
            .map_err(|error| error.context(format!("the card has no {} queue to give", kind.name())))?;
        let registration = Registration { gpu: gpu.clone(), queue_id: made.queue_id };
        let (doorbells, doorbell) = gpu.doorbell(made.doorbell_offset)?;
        Ok(Self {
            _registration: registration,
            packets,
            pointers,
            doorbell,
            _doorbells: doorbells,
            _save_areas: save_areas,
        })
    }

    pub fn write_pointer(&self) -> &AtomicU64 {
        word(&*self.pointers, 0)
    }

    /// Only a copy engine reports all 64 bits of it.
    pub fn read_pointer(&self) -> &AtomicU64 {
        word(&*self.pointers, 8)
    }

    /// Where packets say how far the queue has finished.
    pub fn finished(&self) -> &AtomicU64 {
        word(&*self.pointers, 16)
    }
}

/// Every copy takes one entry of this many dwords, so none crosses the ring's end and two never fill it.
const ENTRY: usize = 16;

pub(super) struct SdmaEngine {
    ring: Ring,
    gpu: Arc<Gpu>,
    /// The number of each stage's last copy.
    started: [u32; 2],
}

impl SdmaEngine {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { ring: Ring::new(gpu, QueueKind::Copy)?, gpu: gpu.clone(), started: [0; 2] })
    }
}

// SAFETY: each copy is followed by a fence that writes its number.
unsafe impl CopyEngine for SdmaEngine {
    unsafe fn start(&mut self, Transfer { stage, to, from, bytes, .. }: Transfer) -> Result<()> {
        let (ring, halves) = (&self.ring, |address: u64| [address as u32, (address >> 32) as u32]);
        let written = ring.write_pointer().load(SeqCst);
        let end = written + 4 * ENTRY as u64;
        self.started[stage] = (end / (4 * ENTRY as u64)) as u32;
        let ([from, from_high], [to, to_high]) = (halves(from), halves(to));
        let ([done, done_high], count) = (halves(ring.finished().as_ptr() as u64), bytes as u32 - 1);
        // Zeros do nothing.
        let entry: [u32; ENTRY] = [
            SDMA_COPY,
            count,
            0,
            from,
            from_high,
            to,
            to_high,
            SDMA_FENCE,
            done,
            done_high,
            self.started[stage],
            0,
            0,
            0,
            0,
            0,
        ];
        // SAFETY: the entry lies inside the ring, and the doorbell is mapped.
        unsafe {
            ((ring.packets.handle() + written % ring.packets.bytes() as u64) as *mut [u32; ENTRY]).write(entry);
            device_fence();
            ring.write_pointer().store(end, SeqCst);
            device_fence();
            (ring.doorbell as *mut u64).write_volatile(end);
        }
        Ok(())
    }

    fn wait(&mut self, stage: usize) -> Result<()> {
        wait_for_copy(|| {
            let is_done = (self.ring.finished().load(SeqCst) as u32).wrapping_sub(self.started[stage]) as i32 >= 0;
            if is_done { Ok(true) } else { self.gpu.check().map(|()| false) }
        })
    }
}

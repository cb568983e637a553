//! A ring with its timeline, its timestamps and the scratch memory of its kernels.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::gpu::Gpu;
use super::packets::{MOST_SCRATCH_WAVES, MOST_WAVESIZE, SDMA_NOP, WAVESIZE_SHIFT};
use super::ring::{Ring, word};
use super::rules::MOST_RUN_BYTES;
use crate::backends::amd::code_object::PRIVATE_BYTES;
use crate::backends::amd::memory::Allocator;
use crate::backends::amd::pins::Pins;
use crate::backends::amd::services::{self, Loaded};
use crate::encode::QueueKind;
use crate::error::{Result, ensure};
use crate::exec::kit::{LastError, lock};
use crate::exec::{Memory, Queue, QueueRequest, poll};

static NO_OPS: [u32; MOST_RUN_BYTES / 4] = [SDMA_NOP; MOST_RUN_BYTES / 4];
/// A copy engine writes a time only at a multiple of 32 bytes.
const WORDS_PER_TIMESTAMP: usize = 4;
/// Fewer waves run at once where their scratch memory would take more than this.
const USUAL_SCRATCH_BYTES: u64 = 256 << 20;

struct Scratch {
    wave_bytes: u64,
    /// The value of `TMPRING_SIZE`.
    layout: u64,
    memory: Box<dyn Memory>,
}

pub(super) struct KfdQueue {
    /// Declared first, so that the queue is gone before the memory that it uses.
    ring: Ring,
    kind: QueueKind,
    gpu: Arc<Gpu>,
    slots: Box<dyn Memory>,
    reached: AtomicU64,
    timestamps: Box<dyn Memory>,
    /// Launches that overlap can share scratch memory only if they divide it in the same way.
    scratch: Mutex<Vec<Scratch>>,
    pins: Pins<Gpu>,
    last_error: LastError,
}

impl KfdQueue {
    pub fn new(gpu: &Arc<Gpu>, request: &QueueRequest) -> Result<Self> {
        let count = request.live_signals.max(2).next_power_of_two();
        let slots = gpu.allocate_shared(8 * count as usize)?;
        for value in (0..count).map(|age| request.timeline_start.wrapping_sub(age)) {
            word(&*slots, (value % count) as usize).store(value, SeqCst);
        }
        Ok(Self {
            timestamps: gpu.allocate_shared(8 * WORDS_PER_TIMESTAMP * request.timestamps.max(1))?,
            ring: Ring::new(gpu, request.kind)?,
            kind: request.kind,
            gpu: gpu.clone(),
            slots,
            reached: request.timeline_start.into(),
            scratch: Mutex::default(),
            pins: Pins::new(gpu, request),
            last_error: LastError::default(),
        })
    }

    fn slot_mask(&self) -> u64 {
        self.slots.bytes() as u64 / 8 - 1
    }

    /// Follows the slots as far as they have been written. Only their low halves count.
    fn look(&self) -> u64 {
        let mut reached = self.reached.load(SeqCst);
        loop {
            let next = word(&*self.slots, ((reached + 1) & self.slot_mask()) as usize).load(SeqCst);
            match next.wrapping_sub(reached) as i32 {
                ahead @ 1.. => reached += ahead as u64,
                _ => return self.reached.fetch_max(reached, SeqCst).max(reached),
            }
        }
    }

    /// The address and the layout of scratch memory that is enough for a kernel. The answer never changes.
    fn scratch_for(&self, kernel: &Loaded) -> Result<[u64; 2]> {
        let (item_bytes, mut all) = (kernel.descriptor.word(PRIVATE_BYTES), lock(&self.scratch));
        if item_bytes == 0 {
            return Ok([0, 0]);
        }
        let wave_bytes = (32 * u64::from(item_bytes)).next_power_of_two().max(4096);
        if let Some(known) = all.iter().find(|scratch| scratch.wave_bytes >= wave_bytes) {
            return Ok([known.memory.handle(), known.layout]);
        }
        let wave_size = wave_bytes / 256;
        ensure!(wave_size <= MOST_WAVESIZE.into(), Unsupported, "an item needs {item_bytes} bytes of scratch memory");
        let engines = self.gpu.property("array_count")?.div_ceil(self.gpu.property("simd_arrays_per_engine")?);
        let resident = self.gpu.compute_units()? * self.gpu.property("max_slots_scratch_cu")?;
        // Each shader engine has room for the 32 waves of the largest work group.
        let waves = (resident.min(USUAL_SCRATCH_BYTES / wave_bytes) / engines).clamp(32, MOST_SCRATCH_WAVES.into());
        let memory = self.gpu.allocate((engines * waves * wave_bytes) as usize)?;
        let (address, layout) = (memory.handle(), waves | wave_size << WAVESIZE_SHIFT);
        all.push(Scratch { wave_bytes, layout, memory });
        Ok([address, layout])
    }

    extern "C" fn scratch<const PART: usize>(&self, kernel: &Loaded, value: &mut u64) -> i32 {
        self.last_error.output(self.scratch_for(kernel).map(|parts| parts[PART]), value)
    }
}

impl Queue for KfdQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        Some(match name {
            "ring" => self.ring.packets.handle(),
            "ring_bytes" => self.ring.packets.bytes() as u64,
            "write_pointer" => self.ring.write_pointer().as_ptr() as u64,
            "read_pointer" => self.ring.read_pointer().as_ptr() as u64,
            "finished" => self.ring.finished().as_ptr() as u64,
            "doorbell" => self.ring.doorbell,
            "no_ops" => NO_OPS.as_ptr() as u64,
            "slots" => self.slots.handle(),
            "slot_mask" => self.slot_mask(),
            "timestamps" => self.timestamps.handle(),
            "scratch_address" => Self::scratch::<0> as *const () as u64,
            "scratch_layout" => Self::scratch::<1> as *const () as u64,
            _ => return services::symbol(&self.last_error, name).or_else(|| self.pins.symbol(name)),
        })
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        // Asking for faults is a system call, which a short wait does without.
        if !poll(timeout, || Ok(self.look() >= value))? && !timeout.is_zero() {
            self.gpu.check()?;
        }
        let reached = self.look();
        self.pins.reached(reached);
        Ok(reached)
    }

    fn drain(&self, timeout: Duration) -> bool {
        let done = if self.kind == QueueKind::Compute { self.ring.finished() } else { self.ring.read_pointer() };
        let is_done = || done.load(SeqCst) == self.ring.write_pointer().load(SeqCst);
        poll(timeout, || if is_done() { Ok(true) } else { self.gpu.check().map(|()| false) })
            .unwrap_or_else(|_| self.gpu.has_stopped())
    }

    fn explain(&self, status: i32) -> String {
        self.last_error.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        let (on_host, positions) = (self.gpu.clock()?, (0..self.timestamps.bytes() / 8).step_by(WORDS_PER_TIMESTAMP));
        Ok(positions.map(|position| on_host(word(&*self.timestamps, position).load(SeqCst))).collect())
    }
}

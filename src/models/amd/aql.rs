//! The engines behind the HSA runtime: a packet processor for each queue, and one copy engine.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU16, AtomicU64};
use std::sync::{Arc, Mutex};

use super::code::{Descriptor, Dispatch};
use super::{Fault, number, ticks};
use crate::backends::amd::hsa::api::ErrorHandler;
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::{HostMemory, Memory, lock};
use crate::models::machine::{Engine, Machine};

const INVALID: u16 = 1;
const INVALID_PACKET_FORMAT: i32 = 0x1009;

#[derive(Default)]
pub(super) struct Signal {
    pub value: AtomicI64,
    /// The start and the end of the dispatch or barrier, or else of the copy, that last fired it while profiling.
    pub times: [Mutex<Option<[u64; 2]>>; 2],
}

impl Signal {
    fn fire(&self, is_copy: bool, started: Option<u64>) -> Result<()> {
        *lock(&self.times[usize::from(is_copy)]) = started.map(|started| [started, ticks()]);
        let before = self.value.fetch_sub(1, SeqCst);
        ensure!(before == 1, Device, "a completion signal was at {before}, so nothing can tell that it has fired");
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Signals(pub Mutex<HashMap<u64, Arc<Signal>>>);

impl Signals {
    pub fn get(&self, handle: u64) -> Result<Arc<Signal>> {
        let unknown = || Error::new(ErrorKind::Device, format!("{handle:#x} is no signal"));
        lock(&self.0).get(&handle).cloned().ok_or_else(unknown)
    }

    fn have_fired(&self, handles: &[u64]) -> Result<bool> {
        handles
            .iter()
            .filter(|&&handle| handle != 0)
            .try_fold(true, |all, &handle| Ok(all && self.get(handle)?.value.load(SeqCst) == 0))
    }
}

/// An `amd_queue_t`, and its ring.
pub(super) struct Queue {
    fields: HostMemory,
    ring: HostMemory,
    pub is_profiled: AtomicBool,
}

impl Queue {
    pub fn new(packets: usize, doorbell: u64) -> Result<Self> {
        let queue =
            Self { fields: HostMemory::new(256)?, ring: HostMemory::new(64 * packets)?, is_profiled: false.into() };
        for (offset, value) in [(8, queue.ring.handle()), (16, doorbell), (24, packets as u64)] {
            queue.field(offset).store(value, SeqCst);
        }
        (0..packets as u64).for_each(|index| queue.header(index).store(INVALID, SeqCst));
        Ok(queue)
    }

    pub fn handle(&self) -> u64 {
        self.fields.handle()
    }

    pub fn field(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: every offset is that of an aligned field.
        unsafe { AtomicU64::from_ptr((self.handle() + offset) as *mut u64) }
    }

    fn header(&self, index: u64) -> &AtomicU16 {
        // SAFETY: it is the start of one of the ring's packets.
        unsafe { AtomicU16::from_ptr((self.ring.handle() + 64 * index % self.ring.bytes() as u64) as *mut u16) }
    }
}

pub(super) struct PacketProcessor {
    pub queue: Arc<Queue>,
    pub signals: Arc<Signals>,
    /// The error handler, and what it is passed.
    pub handler: (ErrorHandler, usize),
    pub fault: Fault,
    /// Dispatches that have left the ring and not finished, with their completion signals.
    pub running: Vec<(Dispatch, u64)>,
}

impl PacketProcessor {
    fn complete(&self, signal: u64, started: u64) -> Result<()> {
        if signal == 0 {
            Ok(())
        } else {
            self.signals.get(signal)?.fire(false, self.queue.is_profiled.load(SeqCst).then_some(started))
        }
    }

    /// Says whether there were any.
    fn finish_launches(&mut self, machine: &Machine) -> Result<bool> {
        let mut running = std::mem::take(&mut self.running);
        machine.shuffle(&mut running);
        for (dispatch, signal) in &running {
            let started = ticks();
            dispatch.run(machine).and_then(|()| self.complete(*signal, started))?;
        }
        Ok(!running.is_empty())
    }

    fn dispatch(machine: &Machine, field: impl Fn(usize, usize) -> u64) -> Result<Dispatch> {
        let (items, grid) = ([4, 6, 8].map(|at| field(at, 2)), [12, 16, 20].map(|at| field(at, 4)));
        ensure!(
            (1..=3).contains(&field(2, 2)) && field(10, 2) | field(48, 8) == 0,
            Device,
            "a dispatch sets reserved bits"
        );
        let is_whole = (0..3).all(|axis| items[axis] > 0 && grid[axis] > 0 && grid[axis] % items[axis] == 0);
        ensure!(is_whole, Device, "a grid of {grid:?} is empty, or no multiple of its groups of {items:?}");
        let descriptor = Descriptor::new(&machine.space.read(field(32, 8), 64)?);
        let has_room =
            field(24, 4) >= descriptor.private_bytes && (descriptor.group_bytes..=65536).contains(&field(28, 4));
        ensure!(has_room, Device, "a dispatch has too little private or group memory");
        let kernel = machine.kernel_at(field(32, 8).wrapping_add(descriptor.entry_offset))?;
        let groups = [0, 1, 2].map(|axis| grid[axis] / items[axis]);
        Ok(Dispatch { kernel, arguments: field(40, 8), argument_bytes: descriptor.argument_bytes, groups, items })
    }

    /// It does not wait for the doorbell, as a processor that is awake would not.
    fn advance(&mut self, machine: &Machine) -> Result<bool> {
        let (queue, size) = (self.queue.clone(), self.queue.ring.bytes() as u64 / 64);
        let rung = self.signals.get(queue.field(16).load(SeqCst))?.value.load(SeqCst);
        let read = queue.field(128).load(SeqCst);
        let (header, written) = (queue.header(read).load(SeqCst), queue.field(56).load(SeqCst));
        ensure!(written - read <= size, Device, "the ring has been written over what is still to be read");
        if header == INVALID {
            ensure!(rung < read as i64, Device, "the doorbell has rung for a packet that is invalid");
            return self.finish_launches(machine);
        }
        ensure!(read < written, Device, "a packet lies past the write index");
        // One that is asleep needs the doorbell, and it is asleep for every other packet.
        if read % 2 == 0 && rung < read as i64 {
            return Ok(false);
        }
        if header & 0x100 != 0 && self.finish_launches(machine)? {
            return Ok(true);
        }
        // SAFETY: a packet is the processor's while its header is valid.
        let packet = unsafe { queue.header(read).as_ptr().cast::<[u8; 64]>().read() };
        let field = |at: usize, bytes: usize| number(&packet[at..at + bytes]);
        let (acquires, releases, signal) = (header >> 9 & 3, header >> 11 & 3, field(56, 8));
        ensure!(header >> 13 == 0 && acquires < 3 && releases < 3, Device, "header {header:#x} sets reserved bits");
        ensure!(signal == 0 || releases == 2, Device, "a signal fires before the system can see what it stands for");
        match header & 0xff {
            2 => {
                ensure!(acquires > 0 && releases > 0, Device, "a dispatch has no fences");
                self.running.push((Self::dispatch(machine, field)?, signal));
            }
            3 => {
                ensure!(field(2, 6) | field(48, 8) == 0, Device, "a barrier sets reserved bits");
                let awaited = [8, 16, 24, 32, 40].map(|at| field(at, 8));
                ensure!(awaited == [0; 5] || acquires == 2, Device, "a wait does not acquire what it has waited for");
                if !self.signals.have_fired(&awaited)? {
                    return Ok(false);
                }
                self.complete(signal, ticks())?;
            }
            kind => bail!(Device, "no packet has type {kind}"),
        }
        if read % size == size - 1 {
            machine.panel.count("compute ring wraps");
        }
        queue.header(read).store(INVALID, SeqCst);
        queue.field(128).store(read + 1, SeqCst);
        Ok(true)
    }
}

impl Engine for PacketProcessor {
    fn step(&mut self, machine: &Machine) -> Result<bool> {
        let outcome = self.fault.0.get().cloned().map_or_else(|| self.advance(machine), Err);
        outcome.inspect_err(|error| {
            _ = self.fault.0.set(error.clone());
            // SAFETY: whoever made the queue has vouched for the handler.
            unsafe { self.handler.0(INVALID_PACKET_FORMAT, self.queue.handle(), self.handler.1 as *mut c_void) }
        })
    }
}

pub(super) struct AsyncCopy {
    pub to: u64,
    pub from: u64,
    pub bytes: u64,
    pub after: Vec<u64>,
    pub done: u64,
    pub is_profiled: bool,
}

/// It takes any copy whose signals have fired.
pub(super) struct CopyEngine(pub Arc<Mutex<VecDeque<AsyncCopy>>>, pub Arc<Signals>);

impl Engine for CopyEngine {
    fn step(&mut self, machine: &Machine) -> Result<bool> {
        let (mut copies, mut ready) = (lock(&self.0), Vec::new());
        for (position, copy) in copies.iter().enumerate() {
            ready.extend(self.1.have_fired(&copy.after)?.then_some(position));
        }
        let chosen = (!ready.is_empty()).then(|| ready[machine.pick(ready.len())]);
        let Some(copy) = chosen.and_then(|position| copies.remove(position)) else { return Ok(false) };
        let (done, started) = (self.1.get(copy.done)?, copy.is_profiled.then(ticks));
        machine.space.copy(copy.to, copy.from, copy.bytes).inspect_err(|_| done.value.store(-1, SeqCst))?;
        done.fire(true, started).map(|()| true)
    }
}

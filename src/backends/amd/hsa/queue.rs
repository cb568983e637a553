//! A ring of AQL packets, with its timeline and the copies that wait for it.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::agent::{Agent, Object, call};
use super::api::*;
use super::signals::Signals;
use crate::backends::amd::pins::Pins;
use crate::backends::amd::services;
use crate::error::{Result, ensure};
use crate::exec::kit::{LastError, StatusCodes, lock};
use crate::exec::{Queue, QueueRequest, now, poll};

/// What the profile asks about a command's completion signal.
#[derive(Clone, Copy)]
enum Timed {
    Dispatch(Handle),
    Copy(Handle),
}

pub(super) struct HsaQueue {
    /// Declared first, so that the queue is gone before all that it uses.
    queue: Object,
    /// The status that the runtime has stopped the queue with.
    failure: Box<AtomicI32>,
    signals: Mutex<Signals>,
    /// The completion signal of the latest copy.
    last_copy: AtomicU64,
    drained: Object,
    /// By command.
    timed: Mutex<Vec<Option<Timed>>>,
    pins: Pins<Agent>,
    last_error: LastError,
    agent: Arc<Agent>,
}

unsafe extern "C" fn note_failure(status: Status, _: Handle, failure: *mut c_void) {
    // SAFETY: it is the `failure` of a live queue.
    unsafe { &*failure.cast::<AtomicI32>() }.store(status, SeqCst);
}

impl HsaQueue {
    pub fn new(agent: &Arc<Agent>, request: &QueueRequest) -> Result<Self> {
        let (Agent { api, gpu, ring_packets, .. }, failure) = (&**agent, Box::new(AtomicI32::new(0)));
        let (kind, data, any) = (HSA_QUEUE_TYPE_SINGLE, failure.as_ptr().cast(), u32::MAX);
        // SAFETY: what the handler writes outlasts the queue.
        let queue = unsafe {
            let made = call!(*api, hsa_queue_create(*gpu, *ring_packets, kind, note_failure, data, any, any; _))?;
            let queue = agent.own(made, Hsa::hsa_queue_destroy);
            if request.timestamps > 0 {
                call!(*api, hsa_amd_profiling_set_profiler_enabled(made, 1))?;
                call!(*api, hsa_amd_profiling_async_copy_enable(true))?;
            }
            queue
        };
        Ok(Self {
            drained: agent.new_signal(1)?,
            queue,
            failure,
            signals: Mutex::new(Signals::new(request)),
            last_copy: 0.into(),
            timed: Mutex::new(vec![None; request.timestamps / 2]),
            pins: Pins::new(agent, request),
            last_error: LastError::default(),
            agent: agent.clone(),
        })
    }

    /// One of the 64-bit fields of the runtime's queue.
    fn field(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: the offset is one of the header's, and the queue is live.
        unsafe { AtomicU64::from_ptr((self.queue.handle + offset) as *mut u64) }
    }

    fn packets(&self) -> u64 {
        (self.field(QUEUE_SIZE).load(SeqCst) as u32).into()
    }

    /// Equal calls would be one call, so `_tag` tells them apart.
    extern "C" fn take_signal(&self, replay_start: u64, _tag: u64, signal: &mut Handle) -> Status {
        self.last_error.output(lock(&self.signals).take(&self.agent, replay_start).map(|taken| taken.handle), signal)
    }

    extern "C" fn signal_for(&self, replay_start: u64, value: u64, signal: &mut Handle) -> Status {
        self.last_error.output(lock(&self.signals).take_for(&self.agent, replay_start, value), signal)
    }

    extern "C" fn signal_of(&self, value: u64) -> Handle {
        lock(&self.signals).signal_of(value)
    }

    extern "C" fn copy_started(&self, done: Handle) {
        self.last_copy.store(done, SeqCst);
    }

    extern "C" fn time<const IS_COPY: bool>(&self, stamp: usize, signal: Handle) {
        if let Some(timed) = lock(&self.timed).get_mut(stamp / 2) {
            *timed = Some(if IS_COPY { Timed::Copy(signal) } else { Timed::Dispatch(signal) });
        }
    }

    fn copy_is_running(&self) -> bool {
        let signal = self.last_copy.load(SeqCst);
        // SAFETY: the signal is one of the pool's.
        signal != 0 && unsafe { self.agent.api.hsa_signal_load_scacquire(signal) } > 0
    }

    fn check(&self) -> Result<()> {
        let status = self.failure.load(SeqCst);
        ensure!(status == 0, Device, "the runtime has stopped it: {}", self.agent.api.explain(status));
        lock(&self.signals).check_copies()
    }

    /// Appends a barrier that fires `drained`, if the ring has room.
    fn push_last_barrier(&self) -> bool {
        let written = self.field(QUEUE_WRITE_INDEX).load(SeqCst);
        let has_room = written - self.field(QUEUE_READ_INDEX).load(SeqCst) < self.packets();
        if has_room {
            let slot = (self.field(QUEUE_RING).load(SeqCst) as *mut BarrierPacket)
                .wrapping_add((written % self.packets()) as usize);
            // SAFETY: the slot is free, and its header goes in last.
            unsafe {
                let (header, completion_signal) = ((*slot).header, self.drained.handle);
                slot.write(BarrierPacket { header, completion_signal, ..Default::default() });
                self.field(QUEUE_WRITE_INDEX).store(written + 1, SeqCst);
                AtomicU32::from_ptr(slot.cast()).store(BARRIER_AND, SeqCst);
                self.agent.api.hsa_signal_store_screlease(self.field(QUEUE_DOORBELL).load(SeqCst), written as i64);
            }
        }
        has_room
    }
}

impl Queue for HsaQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        Some(match name {
            "runtime" => &raw const self.agent.api as u64,
            "gpu" => self.agent.gpu,
            "host" => self.agent.host,
            "ring" => self.field(QUEUE_RING).load(SeqCst),
            "ring_packets" => self.packets(),
            "ring_bytes" => self.packets() * size_of::<DispatchPacket>() as u64,
            "write_pointer" => self.queue.handle + QUEUE_WRITE_INDEX,
            "read_pointer" => self.queue.handle + QUEUE_READ_INDEX,
            "doorbell" => self.field(QUEUE_DOORBELL).load(SeqCst),
            "take_signal" => Self::take_signal as *const () as u64,
            "signal_for" => Self::signal_for as *const () as u64,
            "signal_of" => Self::signal_of as *const () as u64,
            "copy_started" => Self::copy_started as *const () as u64,
            "time_dispatch" => Self::time::<false> as *const () as u64,
            "time_copy" => Self::time::<true> as *const () as u64,
            _ => {
                return entry_point(name)
                    .or_else(|| services::symbol(&self.last_error, name))
                    .or_else(|| self.pins.symbol(name));
            }
        })
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        let look = || lock(&self.signals).look();
        if !poll(timeout, || Ok(look()? >= value))? && !timeout.is_zero() {
            self.check()?;
        }
        look().inspect(|&reached| self.pins.reached(reached))
    }

    /// A queue that the runtime has stopped runs nothing more, and neither does one that waits for a failed copy.
    fn drain(&self, timeout: Duration) -> bool {
        let mut is_pushed = false;
        let is_quiet = || {
            self.check()?;
            is_pushed = is_pushed || self.push_last_barrier();
            Ok(self.drained.has_fired()? && !self.copy_is_running())
        };
        poll(timeout, is_quiet).unwrap_or(true)
    }

    fn explain(&self, status: i32) -> String {
        self.last_error.take(status).unwrap_or_else(|| self.agent.api.explain(status))
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        let (api, mut times) = (&*self.agent.api, Vec::new());
        // SAFETY: each pointer is to what the call writes, and the signals are the pool's.
        unsafe {
            let frequency = call!(api, hsa_system_get_info[HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY])?.max(1);
            let (ticks, host) = (call!(api, hsa_system_get_info[HSA_SYSTEM_INFO_TIMESTAMP])?, now());
            let since = |then: u64| Duration::from_secs_f64(ticks.saturating_sub(then) as f64 / frequency as f64);
            for timed in lock(&self.timed).iter() {
                let span = match *timed {
                    Some(Timed::Dispatch(signal)) => {
                        call!(api, hsa_amd_profiling_get_dispatch_time(self.agent.gpu, signal; _))?
                    }
                    Some(Timed::Copy(signal)) => call!(api, hsa_amd_profiling_get_async_copy_time(signal; _))?,
                    None => [ticks; 2],
                };
                times.extend(span.map(|then| host.saturating_sub(since(then))));
            }
        }
        Ok(times)
    }
}

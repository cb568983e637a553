//! The queue of both devices. It reads the stream that `rules/queue.rules` writes.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::error::{Result, bail};
use crate::exec::kit::LastError;
use crate::exec::{HostTimeline, Kernel, Memory, Queue, QueueRequest, now};

const LAUNCH: u64 = 1;
const TRANSFER: u64 = 2;
const HOST_COPY: u64 = 3;
const SIGNAL: u64 = 4;
const TIMESTAMP: u64 = 5;

/// What runs on the DSP. Memory is named by its address on the host.
pub(super) enum Work<'a> {
    Launch { kernel: &'a Loaded, buffers: &'a [u64], variables: &'a [u64] },
    Copy { to: u64, from: u64, bytes: u64 },
}

/// A kernel's shared object.
pub(super) struct Loaded {
    pub name: String,
    pub library: Vec<u8>,
    /// Its segments in the machine's memory, and the entry point's address there, if the host does the loading.
    pub mapped: Option<(Box<dyn Memory>, u64)>,
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

/// The emulator, or the hardware.
pub(super) trait Machine: Send + Sync {
    /// Memory whose handle is its address on the host.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    fn load(&self, name: &str, library: &[u8]) -> Result<Loaded>;

    /// The name of what [`Machine::run`] counts.
    fn counter(&self) -> &'static str;

    /// Does the work in order, and returns its count.
    fn run(&self, work: &[Work<'_>]) -> Result<u64>;
}

pub(super) struct DspQueue {
    machine: Arc<dyn Machine>,
    timeline: HostTimeline,
    nanoseconds: Vec<AtomicU64>,
    count: AtomicU64,
    last_error: LastError,
}

impl DspQueue {
    pub fn new(machine: Arc<dyn Machine>, request: &QueueRequest) -> Self {
        Self {
            machine,
            timeline: HostTimeline::new(request.timeline_start),
            nanoseconds: (0..request.timestamps).map(|_| 0.into()).collect(),
            count: 0.into(),
            last_error: LastError::default(),
        }
    }

    fn flush(&self, work: &mut Vec<Work<'_>>) -> Result<()> {
        if !work.is_empty() {
            self.count.fetch_add(self.machine.run(work)?, Relaxed);
            work.clear();
        }
        Ok(())
    }

    /// Hands the machine all work up to the next command that is the host's.
    unsafe fn run(&self, mut stream: &[u64]) -> Result<()> {
        let mut work = Vec::new();
        while let Some(&code) = stream.first() {
            if !matches!(code, LAUNCH | TRANSFER) {
                self.flush(&mut work)?;
            }
            stream = match *stream {
                [LAUNCH, kernel, buffer_bytes, variable_bytes, ref rest @ ..] => {
                    let (buffers, rest) = rest.split_at(buffer_bytes as usize / 8);
                    let (variables, rest) = rest.split_at(variable_bytes as usize / 8);
                    // SAFETY: the rule passes the handle of a kernel that the instance keeps loaded.
                    work.push(Work::Launch { kernel: unsafe { &*(kernel as *const Loaded) }, buffers, variables });
                    rest
                }
                [TRANSFER, to, from, bytes, ref rest @ ..] => {
                    work.push(Work::Copy { to, from, bytes });
                    rest
                }
                [HOST_COPY, to, from, bytes, ref rest @ ..] => {
                    // SAFETY: the rule passes two regions of this size, and the host reaches both.
                    unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes as usize) };
                    rest
                }
                [SIGNAL, value, ref rest @ ..] => {
                    self.timeline.raise(value);
                    rest
                }
                [TIMESTAMP, index, ref rest @ ..] => {
                    self.nanoseconds[index as usize].store(now().as_nanos() as u64, Relaxed);
                    rest
                }
                _ => bail!(Device, "the command stream has the unknown code {code}"),
            };
        }
        self.flush(&mut work)
    }
}

unsafe extern "C" fn run_batch(queue: &DspQueue, stream: *const u64, bytes: usize) -> i32 {
    // SAFETY: the rule passes the batch's words, which are aligned.
    queue.last_error.status(unsafe { queue.run(std::slice::from_raw_parts(stream, bytes / 8)) })
}

impl Queue for DspQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        (name == "run_batch").then_some(run_batch as *const () as u64)
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        Ok(self.timeline.wait(value, timeout))
    }

    fn drain(&self, _timeout: Duration) -> bool {
        true
    }

    fn explain(&self, status: i32) -> String {
        self.last_error.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        Ok(self.nanoseconds.iter().map(|stamp| Duration::from_nanos(stamp.load(Relaxed))).collect())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![(self.machine.counter(), self.count.load(Relaxed))]
    }
}

//! A queue whose commands do their work in the thread that issues them.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::kit::LastError;
use super::{Queue, QueueRequest, lock};
use crate::error::Result;
use crate::rewrite::PatternMatcher;

/// The time on the clock that profiles are drawn against.
pub fn now() -> Duration {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
}

/// A timeline that host threads raise and wait on.
#[derive(Debug)]
pub struct HostTimeline {
    value: AtomicU64,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    raised: Condvar,
}

impl HostTimeline {
    /// A timeline at this value.
    pub fn new(start: u64) -> Self {
        Self { value: start.into(), sleepers: 0.into(), lock: Mutex::new(()), raised: Condvar::new() }
    }

    /// Raises it to `value`, unless it is higher already.
    pub fn raise(&self, value: u64) {
        self.value.fetch_max(value, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.lock));
            self.raised.notify_all();
        }
    }

    /// Sleeps at most `timeout` until it has reached `value`, and returns where it is then.
    pub fn wait(&self, value: u64, timeout: Duration) -> u64 {
        let below = |_: &mut ()| self.value.load(SeqCst) < value;
        if below(&mut ()) && !timeout.is_zero() {
            self.sleepers.fetch_add(1, SeqCst);
            drop(
                self.raised
                    .wait_timeout_while(lock(&self.lock), timeout, below)
                    .unwrap_or_else(PoisonError::into_inner),
            );
            self.sleepers.fetch_sub(1, SeqCst);
        }
        self.value.load(SeqCst)
    }
}

/// The queue of a device whose model is [`crate::encode::QueueModel::on_host`].
///
/// Its handle points to itself, and [`HostQueue::rules`] covers every command but `exec`. The backend's own functions
/// find their state in [`HostQueue::state`].
#[derive(Debug)]
pub struct HostQueue<State> {
    /// What the backend's functions need.
    pub state: State,
    symbols: Vec<(&'static str, u64)>,
    timeline: HostTimeline,
    nanoseconds: Vec<AtomicU64>,
    last_error: LastError,
}

impl HostQueue<()> {
    /// The queue rules for copies, signals and timestamps.
    pub fn rules() -> Result<PatternMatcher> {
        PatternMatcher::parse("exec/host_queue.rules", include_str!("host_queue.rules"))
    }
}

impl<State> HostQueue<State> {
    /// A queue that also supplies these symbols.
    pub fn new(request: &QueueRequest, state: State, symbols: &[(&'static str, u64)]) -> Self {
        let own = [
            ("host_copy", host_copy as *const () as u64),
            ("host_signal", Self::signal as *const () as u64),
            ("host_timestamp", Self::timestamp as *const () as u64),
        ];
        Self {
            state,
            symbols: [symbols, &own].concat(),
            timeline: HostTimeline::new(request.timeline_start),
            nanoseconds: (0..request.timestamps).map(|_| 0.into()).collect(),
            last_error: LastError::default(),
        }
    }

    /// The status for a backend's function to return: 0, or one that the executor reports with the error's message.
    pub fn status(&self, outcome: Result<()>) -> i32 {
        self.last_error.status(outcome)
    }

    extern "C" fn signal(&self, value: u64) {
        self.timeline.raise(value);
    }

    extern "C" fn timestamp(&self, index: usize) {
        if let Some(stamp) = self.nanoseconds.get(index) {
            stamp.store(now().as_nanos() as u64, Relaxed);
        }
    }
}

unsafe extern "C" fn host_copy(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the rule passes two regions of this size.
    unsafe { std::ptr::copy(from, to, bytes) }
}

impl<State: Send + Sync> Queue for HostQueue<State> {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.iter().find(|symbol| symbol.0 == name).map(|symbol| symbol.1)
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
}

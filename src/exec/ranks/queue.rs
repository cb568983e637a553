//! The queue that exchanges host memory with other ranks. MPI moves data only while it is called, so an exchange that
//! overlaps kernels has a thread.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{Communicator, Watchdog};
use crate::encode::{Message, NETWORK, network_queues};
use crate::error::{Error, Result, bail};
use crate::exec::{
    Description, Device, Driver, HostTimeline, Queue, QueueRequest, Registry, lock, now, with_standard_floats,
};
use crate::rewrite::PatternMatcher;

/// The pseudo-device that has such queues.
pub(super) fn network(registry: &Registry) -> Device {
    Device::new(NETWORK, Arc::new(Network), registry.clone())
}

struct Network;

impl Driver for Network {
    fn description(&self) -> Description {
        Description::new("the other ranks", None, network_queues(PatternMatcher::default()))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        let Some(communicator) = request.communicator.clone() else { bail!(Invalid, "the program has no ranks") };
        communicator.open_host_memory(request.timeout)?;
        let shared = Shared {
            communicator,
            timeline: HostTimeline::new(request.timeline_start),
            nanoseconds: (0..request.timestamps).map(|_| 0.into()).collect(),
            timeout_nanoseconds: 0.into(),
            exchanged: 0.into(),
            failure: OnceLock::new(),
            backlog: Mutex::default(),
            pending: 0.into(),
            filled: Condvar::new(),
            is_closed: false.into(),
            edges: 0.into(),
            is_watched: request.watchdog.is_some(),
        };
        let shared = Arc::new(shared);
        let watch = |watchdog| start(&shared, "uopc watchdog", move |shared| shared.watch(&watchdog));
        Ok(Arc::new(NetworkQueue {
            watcher: request.watchdog.clone().map(watch).transpose()?,
            shared,
            worker: OnceLock::new(),
        }))
    }
}

fn start(shared: &Arc<Shared>, name: &str, work: impl FnOnce(&Shared) + Send + 'static) -> Result<JoinHandle<()>> {
    let shared = shared.clone();
    crate::threads::spawn(std::thread::Builder::new().name(name.into()), move || with_standard_floats(|| work(&shared)))
}

#[derive(Clone, Copy)]
enum Job {
    /// Its number, and how many of the backlog's messages it has.
    Exchange(u64, usize),
    Signal(u64),
    Timestamp(usize),
}

#[derive(Default)]
struct Backlog {
    jobs: VecDeque<Job>,
    messages: VecDeque<Message>,
}

struct Shared {
    communicator: Communicator,
    timeline: HostTimeline,
    nanoseconds: Vec<AtomicU64>,
    timeout_nanoseconds: AtomicU64,
    exchanged: AtomicU64,
    failure: OnceLock<Error>,
    backlog: Mutex<Backlog>,
    /// The jobs that the worker has been given and has not finished.
    pending: AtomicUsize,
    filled: Condvar,
    is_closed: AtomicBool,
    /// Rises as an exchange starts and as it ends.
    edges: AtomicU64,
    is_watched: bool,
}

impl Shared {
    /// After a failure the timeline stands still, and whoever waits finds the error.
    fn run(&self, job: Job, messages: &[Message]) {
        match job {
            _ if self.failure.get().is_some() => {}
            Job::Signal(value) => self.timeline.raise(value),
            Job::Timestamp(index) => {
                self.nanoseconds.get(index).into_iter().for_each(|stamp| stamp.store(now().as_nanos() as u64, Relaxed))
            }
            Job::Exchange(number, _) => {
                let edges = self.edges.load(Relaxed);
                self.edges.store(edges + 1, Relaxed);
                // SAFETY: the rule passes regions of the right sizes, and after a failure `drain` keeps them from being freed.
                let outcome = unsafe { self.communicator.exchange(messages, self.timeout(), self.is_watched) };
                self.edges.store(edges + 2, Relaxed);
                match outcome {
                    Ok(()) => self.exchanged.store(number + 1, Relaxed),
                    Err(error) => _ = self.failure.set(error),
                }
            }
        }
    }

    fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_nanoseconds.load(Relaxed))
    }

    /// It lets a wait that can time out by itself do so first.
    fn watch(&self, watchdog: &Watchdog) {
        const PAUSE: Duration = Duration::from_millis(50);
        let (mut seen, mut since) = (0, Instant::now());
        while !self.is_closed.load(Relaxed) {
            std::thread::park_timeout(PAUSE);
            let edges = self.edges.load(Relaxed);
            if edges != seen || edges.is_multiple_of(2) {
                (seen, since) = (edges, Instant::now());
            } else if since.elapsed() > self.timeout().saturating_add(PAUSE) {
                watchdog.end_process(&self.communicator, self.exchanged.load(Relaxed), self.timeout());
            }
        }
    }

    fn work(&self) {
        let mut messages = Vec::new();
        loop {
            let is_idle = |backlog: &mut Backlog| backlog.jobs.is_empty() && !self.is_closed.load(Relaxed);
            let mut backlog =
                self.filled.wait_while(lock(&self.backlog), is_idle).unwrap_or_else(PoisonError::into_inner);
            let Some(job) = backlog.jobs.pop_front() else { return };
            messages.clear();
            messages.extend(backlog.messages.drain(..if let Job::Exchange(_, count) = job { count } else { 0 }));
            drop(backlog);
            self.run(job, &messages);
            self.pending.fetch_sub(1, Release);
        }
    }
}

struct NetworkQueue {
    shared: Arc<Shared>,
    worker: OnceLock<Option<JoinHandle<()>>>,
    watcher: Option<JoinHandle<()>>,
}

impl NetworkQueue {
    fn submit(&self, job: Job, messages: &[Message], is_aside: bool) {
        let shared = &self.shared;
        if !is_aside && shared.pending.load(Acquire) == 0 {
            return shared.run(job, messages);
        }
        self.worker.get_or_init(|| {
            start(shared, "uopc network", Shared::work).map_err(|error| shared.failure.set(error)).ok()
        });
        shared.pending.fetch_add(1, Relaxed);
        let mut backlog = lock(&shared.backlog);
        backlog.jobs.push_back(job);
        backlog.messages.extend(messages);
        drop(backlog);
        shared.filled.notify_one();
    }

    unsafe extern "C" fn exchange<const IS_ASIDE: bool>(&self, number: u64, messages: *const Message, bytes: usize) {
        // SAFETY: the rule passes the words of messages, which the race checker has read as such.
        let messages = unsafe { std::slice::from_raw_parts(messages, bytes / size_of::<Message>()) };
        self.submit(Job::Exchange(number, messages.len()), messages, IS_ASIDE);
    }

    extern "C" fn signal(&self, value: u64) {
        self.submit(Job::Signal(value), &[], false);
    }

    extern "C" fn timestamp(&self, index: usize) {
        self.submit(Job::Timestamp(index), &[], false);
    }
}

impl Queue for NetworkQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        let address = match name {
            "exchange" => Self::exchange::<false> as *const (),
            "start_exchange" => Self::exchange::<true> as *const (),
            "signal" => Self::signal as *const (),
            "timestamp" => Self::timestamp as *const (),
            _ => return None,
        };
        Some(address as u64)
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        let reached = self.shared.timeline.wait(value, timeout);
        self.shared.failure.get().filter(|_| reached < value).map_or(Ok(reached), |error| Err(error.clone()))
    }

    /// MPI cannot take a collective back.
    fn drain(&self, _timeout: Duration) -> bool {
        self.shared.pending.load(Acquire) == 0 && self.shared.failure.get().is_none()
    }

    fn set_timeout(&self, timeout: Duration) {
        self.shared.timeout_nanoseconds.store(timeout.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    fn exchanged(&self) -> u64 {
        self.shared.exchanged.load(Relaxed)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        Ok(self.shared.nanoseconds.iter().map(|stamp| Duration::from_nanos(stamp.load(Relaxed))).collect())
    }
}

impl Drop for NetworkQueue {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        drop(lock(&self.shared.backlog));
        self.shared.filled.notify_one();
        for thread in self.worker.take().flatten().into_iter().chain(self.watcher.take()) {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

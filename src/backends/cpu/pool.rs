//! Runs the tasks of a launch on several threads.
//!
//! Each thread starts on its own contiguous share, so that it meets the same data in one kernel after another, and
//! then steals from the far end of the others'. A launch waits only for tasks that were taken, never for a thread to
//! turn up, so a worker that has lost its processor to another program costs little.
#![allow(unsafe_code)]

use std::hint::spin_loop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::exec::kit::lock;
use crate::exec::{Process, with_standard_floats};

pub(super) type KernelFn = unsafe extern "C" fn(arguments: *const u64, begin: i64, end: i64);

/// Kernels may use 768 KiB.
const STACK_BYTES: usize = 2 << 20;
/// An idle worker spins this long, then offers its processor to others between looks, and then sleeps.
const WORKER_SPINS: Duration = Duration::from_micros(30);
const WORKER_STAYS_AWAKE: Duration = Duration::from_micros(500);
/// The caller sleeps rather than yields, as a thread that is woken gets its processor back sooner.
const CALLER_SPINS: Duration = Duration::from_micros(200);

/// What one thread owns, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    /// The units that nobody has taken: the first in the low half, and the one past the last in the high half.
    units: AtomicU64,
    /// Rises with each launch that has a share for this thread.
    launches: AtomicU64,
    asleep: AtomicBool,
}

/// The launch at hand. It stays the same for as long as any thread holds units of it.
#[derive(Default)]
#[repr(align(128))]
struct Launch {
    kernel: AtomicUsize,
    arguments: AtomicUsize,
    tasks: AtomicU64,
    /// A unit is 2 to this power of tasks, so that their count fits 32 bits.
    unit_shift: AtomicU64,
    threads: AtomicUsize,
}

#[derive(Default)]
#[repr(align(128))]
struct Completion {
    units_left: AtomicU64,
    caller_asleep: AtomicBool,
    lock: Mutex<()>,
    finished: Condvar,
}

struct Shared {
    shares: Box<[Share]>,
    launch: Launch,
    completion: Completion,
    closed: AtomicBool,
}

/// The running threads.
struct Crew {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    process: Process,
}

impl Crew {
    /// A thread that cannot be started is done without.
    fn start(threads: usize) -> Self {
        let shares = (0..threads).map(|_| Share::default()).collect();
        let (launch, completion) = Default::default();
        let shared = Arc::new(Shared { shares, launch, completion, closed: false.into() });
        let start = |own: usize| {
            let (shared, builder) = (shared.clone(), thread::Builder::new().name(format!("uopc cpu {own}")));
            builder.stack_size(STACK_BYTES).spawn(move || with_standard_floats(|| shared.serve(own))).ok()
        };
        Self { workers: (1..threads).map_while(start).collect(), shared, process: Process::current() }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        let workers = std::mem::take(&mut self.workers);
        if !self.process.is_current() {
            return std::mem::forget(workers);
        }
        self.shared.closed.store(true, SeqCst);
        for worker in workers {
            worker.thread().unpark();
            _ = worker.join();
        }
    }
}

pub(super) struct Pool {
    threads: usize,
    /// Started by the first launch in a process that has use for it. Whoever holds the lock has the pool.
    crew: Mutex<Option<Crew>>,
}

impl Pool {
    pub const MOST_THREADS: usize = 1024;

    /// The caller counts as one of the threads.
    pub fn new(threads: usize) -> Self {
        Self { threads, crew: Mutex::new(None) }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Runs tasks `0..tasks`, and returns when all have finished. If another launch has the pool, its threads are busy
    /// anyway, and this one runs in the caller alone.
    ///
    /// # Safety
    ///
    /// Any ranges of those tasks must be safe to run at once with these arguments.
    pub unsafe fn run(&self, kernel: KernelFn, arguments: *const u64, tasks: i64) {
        if tasks <= 0 {
            return;
        }
        let Some(mut crew) = (tasks > 1 && self.threads > 1).then(|| self.crew.try_lock().ok()).flatten() else {
            // SAFETY: the caller vouches for it.
            return unsafe { kernel(arguments, 0, tasks) };
        };
        crew.take_if(|crew| !crew.process.is_current());
        let Crew { shared, workers, .. } = crew.get_or_insert_with(|| Crew::start(self.threads));
        let Shared { shares, launch, completion, .. } = &**shared;
        let unit_shift = tasks.ilog2().saturating_sub(30);
        let units = (tasks as u64).div_ceil(1 << unit_shift);
        let threads = units.min(workers.len() as u64 + 1);
        launch.kernel.store(kernel as usize, Relaxed);
        launch.arguments.store(arguments as usize, Relaxed);
        launch.tasks.store(tasks as u64, Relaxed);
        launch.unit_shift.store(unit_shift.into(), Relaxed);
        launch.threads.store(threads as usize, Relaxed);
        completion.units_left.store(units, Relaxed);
        for (share, own) in shares.iter().zip(0..threads) {
            share.units.store((units * own / threads) | ((units * (own + 1) / threads) << 32), Release);
            share.launches.store(share.launches.load(Relaxed) + 1, Release);
        }
        std::sync::atomic::fence(SeqCst);
        for (share, worker) in shares[1..threads as usize].iter().zip(workers.iter()) {
            if share.asleep.load(SeqCst) && share.asleep.swap(false, SeqCst) {
                worker.thread().unpark();
            }
        }
        shared.work(0);
        completion.wait();
    }
}

impl Share {
    /// Takes a part of what is left, and so ever smaller parts, which evens out the threads' finishing times.
    fn take(&self, from_front: bool) -> Option<(u64, u64)> {
        let mut units = self.units.load(Relaxed);
        loop {
            let (first, end) = (units & u64::from(u32::MAX), units >> 32);
            let count = end.checked_sub(first).filter(|&left| left > 0)?.div_ceil(3);
            let (taken, left) = match from_front {
                true => ((first, first + count), units + count),
                false => ((end - count, end), units - (count << 32)),
            };
            match self.units.compare_exchange_weak(units, left, Acquire, Relaxed) {
                Ok(_) => return Some(taken),
                Err(current) => units = current,
            }
        }
    }
}

/// Spins until `done` or for this long, and says which.
fn spin_until(done: impl Fn() -> bool, limit: Duration) -> bool {
    let mut since = None;
    loop {
        for _ in 0..64 {
            if done() {
                return true;
            }
            spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() >= limit {
            return false;
        }
    }
}

impl Completion {
    fn wait(&self) {
        let done = || self.units_left.load(SeqCst) == 0;
        if !spin_until(done, CALLER_SPINS) {
            self.caller_asleep.store(true, SeqCst);
            drop(self.finished.wait_while(lock(&self.lock), |()| !done()));
            self.caller_asleep.store(false, Relaxed);
        }
    }

    fn report(&self, units: u64) {
        if units > 0 && self.units_left.fetch_sub(units, SeqCst) == units && self.caller_asleep.load(SeqCst) {
            drop(self.lock.lock());
            self.finished.notify_one();
        }
    }
}

impl Shared {
    fn work(&self, own: usize) {
        let (launch, mut done) = (&self.launch, 0);
        let others = (own + 1..launch.threads.load(Relaxed)).chain(0..own);
        for position in [own].into_iter().chain(others) {
            while let Some((first, end)) = self.shares[position].take(position == own) {
                // Read only now, as the units may belong to a later launch than the one that woke this thread.
                let (shift, tasks) = (launch.unit_shift.load(Relaxed), launch.tasks.load(Relaxed));
                // SAFETY: `run` stored a `KernelFn` before it offered these units, and waits until they are reported.
                unsafe {
                    let kernel = std::mem::transmute::<usize, KernelFn>(launch.kernel.load(Relaxed));
                    kernel(
                        launch.arguments.load(Relaxed) as *const u64,
                        (first << shift) as i64,
                        (end << shift).min(tasks) as i64,
                    );
                }
                done += end - first;
            }
        }
        self.completion.report(done);
    }

    fn serve(&self, own: usize) {
        let (share, mut seen) = (&self.shares[own], 0);
        while !self.closed.load(SeqCst) {
            let called = || share.launches.load(SeqCst) != seen;
            if !spin_until(called, WORKER_SPINS) {
                let since = Instant::now();
                while !called() && since.elapsed() < WORKER_STAYS_AWAKE {
                    thread::yield_now();
                }
                share.asleep.store(true, SeqCst);
                if !called() {
                    thread::park();
                }
                share.asleep.store(false, SeqCst);
            }
            seen = share.launches.load(Acquire);
            self.work(own);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    unsafe extern "C" fn count(counters: *const u64, begin: i64, end: i64) {
        for task in begin..end {
            // SAFETY: the test passes a counter for each task.
            unsafe { &*counters.cast::<AtomicU64>().add(task as usize) }.fetch_add(1, Relaxed);
        }
    }

    unsafe extern "C" fn measure(total: *const u64, begin: i64, end: i64) {
        // SAFETY: the test passes one counter.
        unsafe { &*total.cast::<AtomicU64>() }.fetch_add((end - begin) as u64, Relaxed);
    }

    #[test]
    fn every_task_runs_once_however_many_callers_there_are() {
        let pool = Pool::new(5);
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    for round in 0..3000 {
                        let counters: Vec<AtomicU64> = (0..40).map(|_| 0.into()).collect();
                        let tasks = round % 41 - 1;
                        // SAFETY: there are 40 counters.
                        unsafe { pool.run(count, counters.as_ptr().cast(), tasks) };
                        assert!(
                            counters.iter().zip(0..).all(|(runs, task)| runs.load(Relaxed) == u64::from(task < tasks))
                        );
                        if round % 500 == 0 {
                            thread::sleep(4 * WORKER_STAYS_AWAKE);
                        }
                    }
                });
            }
        });
    }

    #[test]
    fn a_count_past_32_bits_is_covered() {
        for tasks in [(1 << 32) + 5, i64::MAX] {
            let total = AtomicU64::new(0);
            // SAFETY: there is one counter.
            unsafe { Pool::new(3).run(measure, total.as_ptr(), tasks) };
            assert_eq!(total.into_inner(), tasks as u64);
        }
    }
}

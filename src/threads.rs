//! Threads that outlive a call. A child of `fork` has none of its parent's, so whoever keeps some notes the process.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::thread::{Builder, JoinHandle};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, ErrorKind, Result};

use crate::float_mode::with_standard_floats;

/// How many forks lie between the first process that asked and this one.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// The process that started some threads. Unlike a process id, it takes no system call to check.
#[derive(Clone, Copy, Debug)]
pub struct Process(u64);

impl Process {
    /// This one.
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn count() {
                FORKS.fetch_add(1, Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only changes an atomic, which a child may do at once.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
        }
        Self(FORKS.load(Relaxed))
    }

    /// False in a child of `fork`. The threads are gone there and their locks may stay held, so all that they shared must
    /// be forgotten, and neither used nor dropped.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// The threads that lower and compile, if they can be started. Rayon's global pool could not be started anew in a child.
fn pool() -> Option<&'static ThreadPool> {
    static POOL: Mutex<Option<(Process, &'static ThreadPool)>> = Mutex::new(None);
    let mut known = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    if !known.is_some_and(|(process, _)| process.is_current()) {
        let pool = ThreadPoolBuilder::new().thread_name(|number| format!("uopc compile {number}")).build().ok()?;
        *known = Some((Process::current(), Box::leak(Box::new(pool))));
    }
    known.map(|(_, pool)| pool)
}

/// The result of `work(position, item)` for each item. A caller that is on a rayon pool has the work done on that one.
pub(crate) fn side_by_side<T: Sync, R: Send>(items: &[T], work: impl Fn(usize, &T) -> R + Sync) -> Vec<R> {
    let results: Vec<Mutex<Option<R>>> = items.iter().map(|_| Mutex::new(None)).collect();
    spread(items.len(), &|position| {
        let result = with_standard_floats(|| work(position, &items[position]));
        *results[position].lock().unwrap_or_else(PoisonError::into_inner) = Some(result);
    });
    results.into_iter().filter_map(|result| result.into_inner().unwrap_or_else(PoisonError::into_inner)).collect()
}

/// Calls `work` with each number below `count`.
fn spread(count: usize, work: &(dyn Fn(usize) + Sync)) {
    let on_pool = || rayon_core::scope_fifo(|scope| (0..count).for_each(|at| scope.spawn_fifo(move |_| work(at))));
    if rayon_core::current_thread_index().is_some() {
        return on_pool();
    }
    pool().map_or_else(|| (0..count).for_each(work), |pool| pool.install(on_pool))
}

pub(crate) fn spawn(builder: Builder, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    builder.spawn(work).map_err(|error| Error::new(ErrorKind::Device, format!("cannot start a thread: {error}")))
}

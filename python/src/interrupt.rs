//! Working without the GIL, so that other threads run, and so that Ctrl-C is seen.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::errors::{Outcome, refuse};

/// Work that is known to be this short stays in the calling thread.
const QUICK: Duration = Duration::from_millis(100);
const STACK_BYTES: usize = 8 << 20;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Nothing stops a kernel, so the work runs in a thread of its own, which an interrupt leaves behind to finish.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> uopc::Result<T> + Send + 'static,
) -> Outcome<T> {
    let (send, mut receive) = channel();
    let thread = std::thread::Builder::new().name("uopc call".into()).stack_size(STACK_BYTES);
    thread.spawn(move || _ = send.send(work())).map_err(PyErr::from)?;
    loop {
        let receive = &mut receive;
        match py.detach(move || receive.recv_timeout(QUICK)) {
            Ok(outcome) => return Ok(outcome?),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => return refuse("uopc panicked"),
        }
    }
}

/// Which calls of a program are quick.
#[derive(Default)]
pub struct Pace {
    /// The greatest of each size in the quick calls since the last slow one; `None` if there was no such call.
    sizes: Mutex<Option<SmallVec<[u64; 4]>>>,
}

impl Pace {
    /// Runs work whose time depends on these sizes.
    pub fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        sizes: SmallVec<[u64; 4]>,
        work: impl FnOnce() -> uopc::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        let (known, started) = (lock(&self.sizes).take(), Instant::now());
        let is_near = |known: &SmallVec<_>| sizes.iter().zip(known).all(|(&size, &most)| size / 2 <= most);
        let result = if known.as_ref().is_some_and(is_near) { py.detach(work)? } else { interruptibly(py, work)? };
        if started.elapsed() < QUICK {
            let greatest =
                |known: SmallVec<[u64; 4]>| sizes.iter().zip(known).map(|(&size, most)| size.max(most)).collect();
            *lock(&self.sizes) = Some(known.map_or_else(|| sizes.clone(), greatest));
        }
        Ok(result)
    }
}

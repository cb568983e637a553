//! Between errors and the statuses of C functions, in both directions. A status of 0 is success.

use std::sync::Mutex;

use super::lock;
use crate::error::{Error, ErrorKind, Result};

/// What a driver's statuses mean.
pub trait StatusCodes {
    /// Those that say that memory has run out. The allocator then gives its cache back, and tries again.
    const OUT_OF_MEMORY: &'static [i32];

    /// A status, for people.
    fn explain(&self, status: i32) -> String;

    /// The error of a call that has failed with this status.
    fn error(&self, call: &str, status: i32) -> Error {
        let kind = if Self::OUT_OF_MEMORY.contains(&status) { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Error::new(kind, format!("{call}: {}", self.explain(status)))
    }

    /// Fails unless the status is 0.
    fn check(&self, call: &str, status: i32) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.error(call, status)) }
    }
}

/// Carries an error from a function that queue rules call, which can return only a status, to
/// [`Queue::explain`](crate::exec::Queue::explain). Success takes no lock.
#[derive(Debug, Default)]
pub struct LastError(Mutex<Option<Error>>);

impl LastError {
    /// The status of every error that is kept here.
    pub const STATUS: i32 = -1;

    /// The status to return. An error is kept until it is asked for.
    pub fn status(&self, outcome: Result<()>) -> i32 {
        let Err(error) = outcome else { return 0 };
        *lock(&self.0) = Some(error);
        Self::STATUS
    }

    /// The same for a function that gives its result through an argument.
    pub fn output<T>(&self, outcome: Result<T>, result: &mut T) -> i32 {
        self.status(outcome.map(|value| *result = value))
    }

    /// The message of the error that this status stands for; `None` if the status is the driver's own.
    pub fn take(&self, status: i32) -> Option<String> {
        lock(&self.0).take().filter(|_| status == Self::STATUS).map(|error| error.to_string())
    }

    /// The same message, for a queue that has no driver to ask about other statuses.
    pub fn explain(&self, status: i32) -> String {
        self.take(status).unwrap_or_else(|| format!("status {status}"))
    }
}

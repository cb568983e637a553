//! The parts that most drivers need, and that the built-in ones are made of.
//!
//! | To | Use |
//! |---|---|
//! | open a driver's library at run time, and call it | [`Library`], [`function_table!`] |
//! | turn its status codes into errors | [`StatusCodes`] |
//! | return an error from a function that queue rules call | [`LastError`] |
//! | wrap an allocation, and copy to and from it through pinned memory | [`DriverMemory`], [`StagedMemory`] |
//! | make a queue's timeline and timestamps of events | [`EventTimeline`], [`event_times`] |
//! | run a compiler, and load what it has built for the host | [`Tool`], [`ScratchDir`], [`load_shared_object`] |

mod library;
mod memory;
mod shared_object;
mod staging;
mod status;
mod timeline;
mod tool;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use library::{Library, function_table};
pub use memory::DriverMemory;
pub use shared_object::load_shared_object;
pub use staging::{CopyEngine, StagedCopier, StagedMemory, Staging, Transfer};
pub use status::{LastError, StatusCodes};
pub use timeline::{EventTimeline, event_times, wait_until};
pub use tool::{ScratchDir, Tool, failure_log, find_program};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/backends.md")]
struct Manual;

/// Takes a lock even if it is poisoned, for state that a panic cannot leave half-changed. A function that queue rules
/// call must not panic, since that ends the process.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Linking and replay, and the traits that a device fills in.
//!
//! A [`Registry`] opens a [`Device`], which turns a program into a [`Compiled`], which links into an [`Instance`].

mod allocation;
mod allocator;
mod backend;
mod buffer;
mod cache;
mod compile;
mod device;
mod element;
mod host_memory;
mod host_queue;
mod image;
mod instance;
mod interface;
mod kernels;
mod machine;
mod polling;
mod profile;
mod progress;
mod registry;
mod replayer;
pub(crate) mod scratch;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backend::{Backend, Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};
pub use buffer::Buffer;
pub use cache::{CacheUsage, KernelCache, cache_dir};
pub use compile::{CompileOptions, Compiled};
pub use device::Device;
pub use element::Element;
pub use host_memory::HostMemory;
pub use host_queue::{HostQueue, HostTimeline, now};
pub use image::Image;
pub use instance::Instance;
pub use polling::{device_fence, poll};
pub use profile::{Profile, ProfileEvent};
pub use registry::{DeviceStatus, Registry};

pub use crate::float_mode::with_standard_floats;
pub use crate::threads::Process;

/// Nothing here is left half-changed by a caller's panic, so a poisoned lock is as good as any.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

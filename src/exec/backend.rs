//! The traits that a device fills in.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::{Communicator, HostMemory};
use crate::encode::{QueueKind, QueueModel};
use crate::error::{Result, bail, ensure};
use crate::lower::Target;
use crate::uop::{Code, Graph, Id};

/// All that compiling for a device needs to know.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// What its kernels are lowered for; `None` if it takes them as they are.
    pub target: Option<Target>,
    /// Its queues and their rules.
    pub queues: QueueModel,
    /// One line for people.
    pub summary: String,
    /// It has a GPU's interface, but its driver runs kernels on the host's processor.
    pub runs_on_host: bool,
}

impl Description {
    /// A device with this target and these queues.
    pub fn new(summary: impl Into<String>, target: Option<Target>, queues: QueueModel) -> Self {
        Self { target, queues, summary: summary.into(), runs_on_host: false }
    }
}

/// A kind of device. The device `NAME:VARIANT` is a variant of the backend `NAME`.
///
/// # Safety
///
/// The executor does whatever the queue rules say. Each call that they make must fit the function behind its symbol,
/// and they and the kernels must touch only the regions of their commands, and only until the next signal.
pub unsafe trait Backend: Send + Sync {
    /// The name that it is registered under.
    fn name(&self) -> &str;

    /// Describes a device, which need not be present.
    fn describe(&self, variant: Option<&str>) -> Result<Description>;

    /// Opens a device. The error says what is missing, and how to get it.
    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>>;

    /// The compiler for an [`super::Image`]. A backend whose device may be absent gives one that does without it.
    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        Ok(self.open(variant)?.compiler())
    }

    /// The variants to list beside the plain name.
    fn variants(&self) -> Vec<String> {
        Vec::new()
    }
}

/// An open device.
pub trait Driver: Send + Sync {
    /// What this very device can do.
    fn description(&self) -> Description;

    /// Memory on the device. An error of kind `OutOfMemory` makes the allocator give its cache back and try again.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::new(bytes)?))
    }

    /// Host memory that the device can read, for uploads and staging.
    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostMemory::new(bytes)?))
    }

    /// The caller's memory on the device, with the [`Memory::read`] and [`Memory::write`] that the driver's own has.
    ///
    /// # Safety
    ///
    /// Its handle is valid on this device.
    unsafe fn reach(&self, memory: Box<dyn Memory>) -> Box<dyn Memory> {
        memory
    }

    /// What turns source into this device's binaries; `None` if it takes no source.
    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        None
    }

    /// Fails, with the reason, if the device cannot run binaries with these [`Compiler::requirements`].
    fn check_requirements(&self, requirements: &str) -> Result<()> {
        ensure!(requirements.is_empty(), Unsupported, "the kernels need {requirements}");
        Ok(())
    }

    /// Loads the entry point of this name from what a [`Compiler`] of its backend gave.
    ///
    /// # Safety
    ///
    /// The binary is code, and loading may run some of it.
    unsafe fn load(&self, name: &str, _binary: &[u8]) -> Result<Box<dyn Kernel>> {
        bail!(Unsupported, "the device cannot load kernel {name:?}")
    }

    /// Prepares a `kernel` node, for a device that has no target.
    fn load_unlowered(&self, graph: &Graph, kernel: Id) -> Result<Box<dyn Kernel>> {
        bail!(
            Unsupported,
            "the device runs only lowered kernels, and {:?} is not",
            graph.name(kernel).unwrap_or_default()
        )
    }

    /// Waits for the work that others have put on the device, as on streams of their own.
    fn synchronise(&self) -> Result<()> {
        Ok(())
    }

    /// A queue for one instance of a program.
    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>>;
}

/// Turns a kernel's source into a binary.
pub trait Compiler: Send + Sync {
    /// Text that changes whenever the same source could give another binary. It keys the disk cache, and nothing is
    /// cached while it is empty. An error says that the compiler is missing.
    fn identity(&self) -> Result<String>;

    /// The binary of a kernel. Several threads call it at once.
    fn compile(&self, code: &Code) -> Result<Vec<u8>>;

    /// What its binaries need of a device, for [`Driver::check_requirements`].
    fn requirements(&self) -> String {
        String::new()
    }

    /// The same for the kernels of one image, where it depends on their source.
    fn requirements_of(&self, _kernels: &[&Code]) -> String {
        self.requirements()
    }
}

/// A loaded kernel.
pub trait Kernel: Send + Sync {
    /// The value of its `entry` node.
    fn handle(&self) -> u64;

    /// The most items that a work group of it can have. If it was lowered for more, its program is lowered again for
    /// work groups that are no larger.
    fn most_items(&self) -> u64 {
        u64::MAX
    }
}

/// What an instance wants of a queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueRequest {
    /// Its job.
    pub kind: QueueKind,
    /// The first value of its timeline.
    pub timeline_start: u64,
    /// The most that the host submits ahead of any value that is still waited for. What stands for one value of the
    /// timeline can be used again for one that is this much greater.
    pub live_signals: u64,
    /// Every `timestamp` has an index below this.
    pub timestamps: usize,
    /// The most host threads that a kernel may use, if the user has said.
    pub threads: Option<usize>,
    /// The ranks that it exchanges with, if it has a `comm.exchange`. All of them open such a queue at the same time.
    pub communicator: Option<Communicator>,
    /// How long opening it may wait for them.
    pub timeout: Duration,
    pub(crate) watchdog: Option<super::ranks::Watchdog>,
}

/// A queue and its timeline: a 64-bit value that only its `signal` commands raise.
pub trait Queue: Send + Sync {
    /// The value of its `queue` node.
    fn handle(&self) -> u64;

    /// The address of the function, or the value, that the queue rules call by this name.
    fn symbol(&self, name: &str) -> Option<u64>;

    /// Waits at most `timeout` for the timeline to reach `value`, and returns where the timeline is then.
    fn wait(&self, value: u64, timeout: Duration) -> Result<u64>;

    /// Waits for all that was submitted, signalled or not, after a replay has failed half-way. Returns whether the
    /// device has let go of its memory. A queue whose commands block the host has nothing to wait for.
    fn drain(&self, timeout: Duration) -> bool;

    /// Tells it how long its functions may block, as for room in a ring: when it is opened, and after each change.
    fn set_timeout(&self, _timeout: Duration) {}

    /// Puts later commands on a stream of the caller's, and says whether the queue has such a thing.
    ///
    /// # Safety
    ///
    /// Nothing is in flight. The stream is one of the device's, and lasts while commands are put on it or wait there.
    unsafe fn use_stream(&self, _stream: u64) -> bool {
        false
    }

    /// 1 + the number of the last `comm.exchange` that has finished on it, or 0. With that an error names the one that has not.
    fn exchanged(&self) -> u64 {
        0
    }

    /// Says what a failed call's status means.
    fn explain(&self, status: i32) -> String {
        format!("status {status}")
    }

    /// What the device has counted on this queue so far, such as `instructions`. Each count only grows.
    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }

    /// The time of each `timestamp` in the last replay, which has finished, on the clock of [`super::now`].
    fn timestamps(&self) -> Result<Vec<Duration>> {
        bail!(Unsupported, "the queue records no times")
    }
}

/// An allocation. It is freed by dropping it, which happens only when no replay uses it.
///
/// # Safety
///
/// It must own `bytes()` bytes behind `handle()`, and behind `host()` if that is given, until it is dropped.
pub unsafe trait Memory: Send + Sync {
    /// What commands know it by: an address, or a driver's handle.
    fn handle(&self) -> u64;

    /// Its size.
    fn bytes(&self) -> usize;

    /// Where the host reaches it directly, if it can. The bytes there are initialised.
    fn host(&self) -> Option<NonNull<u8>> {
        None
    }

    /// Whether it was all zeros when it was allocated.
    fn starts_zeroed(&self) -> bool {
        false
    }

    /// Copies into it, and returns when that is done. Only memory that the host cannot reach needs this.
    fn write(&self, _offset: usize, data: &[u8]) -> Result<()> {
        ensure!(data.is_empty(), Unsupported, "the device's memory cannot be written");
        Ok(())
    }

    /// Copies out of it, and returns when that is done. Only memory that the host cannot reach needs this.
    fn read(&self, _offset: usize, data: &mut [u8]) -> Result<()> {
        ensure!(data.is_empty(), Unsupported, "the device's memory cannot be read");
        Ok(())
    }
}

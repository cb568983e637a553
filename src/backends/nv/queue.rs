//! One instance's timeline on a channel, and the functions that the queue rules call.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::kernel::{Loaded, Version, shared_config};
use super::memory::{LocalMemory, Memories, USUAL_TIMEOUT};
use super::one_shot::OneShot;
use super::shared::Shared;
use crate::encode::QueueKind;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::kit::{LastError, lock};
use crate::exec::{Memory, Queue, QueueRequest, now, poll};

/// A semaphore is its value, and the time of its release.
const SEMAPHORE_BYTES: usize = 16;

struct State {
    timeout: Duration,
    /// Mappings that the rules have let go of, each with the value of the timeline from which on no command uses it.
    /// That is not known until the next push.
    retired: Vec<(Option<u64>, Box<dyn Memory>)>,
}

pub(super) struct NvQueue {
    kind: QueueKind,
    /// That of the timeline, and then one for each timestamp.
    semaphores: Shared,
    timestamps: usize,
    local: Option<Arc<LocalMemory>>,
    state: Mutex<State>,
    last_error: LastError,
    memories: Arc<Memories>,
}

struct Mapping<'a> {
    queue: &'a NvQueue,
    memory: Box<dyn Memory>,
}

impl NvQueue {
    pub fn new(memories: &Arc<Memories>, request: &QueueRequest) -> Result<Self> {
        let bytes = SEMAPHORE_BYTES * (1 + request.timestamps);
        let semaphores = Shared::new(&*memories.gpu, bytes)?;
        semaphores.write(0, &vec![0; bytes]);
        semaphores.write(0, &request.timeline_start.to_le_bytes());
        Ok(Self {
            kind: request.kind,
            semaphores,
            timestamps: request.timestamps,
            local: memories.local().filter(|_| request.kind == QueueKind::Compute),
            state: Mutex::new(State { timeout: USUAL_TIMEOUT, retired: Vec::new() }),
            last_error: LastError::default(),
            memories: memories.clone(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The GPU's time once the channel has done all that it has.
    fn catch_up(&self, timeout: Duration) -> Result<Duration> {
        let mut pushes = OneShot::new(&self.memories.gpu, self.kind)?;
        // SAFETY: there are no methods.
        let push = unsafe { pushes.submit(&[], timeout) }?;
        pushes.wait(push, timeout).map(|()| pushes.time())
    }

    /// `earlier_end` is the timeline's value after the replays before this one.
    unsafe extern "C" fn push(&self, entry: u64, earlier_end: u64) -> i32 {
        let (gpu, mut state) = (&self.memories.gpu, self.state());
        state.retired.retain_mut(|(end, _)| self.semaphores.load(0) < *end.get_or_insert(earlier_end));
        let timeout = state.timeout;
        drop(state);
        // SAFETY: the rules have made the push buffer.
        let pushed = unsafe { gpu.channel(self.kind).push_while(entry, timeout, || gpu.check()) };
        self.last_error.status(pushed.map_err(|error| error.context(format!("the {} channel", self.kind.name()))))
    }

    extern "C" fn version(&self, kernel: &Loaded, arguments: u64, low_bits: u64, result: &mut u64) -> i32 {
        let version = kernel.version(arguments, low_bits != 0);
        self.last_error.output(version.map(|version| std::ptr::from_ref(version) as u64), result)
    }

    unsafe extern "C" fn map(&self, start: *mut u8, bytes: usize, writable: u64, result: &mut u64) -> i32 {
        let start = NonNull::new(start).ok_or_else(|| Error::new(ErrorKind::Binding, "a buffer has no address"));
        // SAFETY: the rules pass a region, which lasts while commands use it.
        let memory = start.and_then(|start| unsafe { self.memories.gpu.map(start, bytes, writable != 0) });
        self.last_error
            .status(memory.map(|memory| *result = Box::into_raw(Box::new(Mapping { queue: self, memory })) as u64))
    }
}

extern "C" fn mapped_address(mapping: &Mapping, address: &mut u64) -> i32 {
    *address = mapping.memory.handle();
    0
}

/// Earlier replays may still be using it.
extern "C" fn unmap(mapping: Box<Mapping>) {
    mapping.queue.state().retired.push((None, mapping.memory));
}

impl Queue for NvQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        let Memories { properties, family, .. } = &*self.memories;
        Some(match name {
            "push" => Self::push as *const () as u64,
            "version" => Self::version as *const () as u64,
            "map" => Self::map as *const () as u64,
            "mapped_address" => mapped_address as *const () as u64,
            "unmap" => unmap as *const () as u64,
            "semaphore" => self.semaphores.address(),
            "stamps" => self.semaphores.address() + SEMAPHORE_BYTES as u64,
            "class" if self.kind == QueueKind::Copy => family.copy_class.into(),
            "class" => family.compute_class.into(),
            "sass_version" => (properties.architecture / 10) << 4 | (properties.architecture % 10),
            "most_shared_config" => shared_config(*family.shared_sizes.last()?),
            "shared_window" => properties.shared_window,
            "local_window" => properties.local_window,
            "local_memory" => self.local.as_ref()?.address,
            "local_bytes_per_pair" => self.local.as_ref()?.bytes_per_pair,
            _ => Version::getter(name)?,
        })
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        poll(timeout, || Ok(self.semaphores.load(0) >= value || self.memories.gpu.check().map(|()| false)?))?;
        Ok(self.semaphores.load(0))
    }

    fn drain(&self, timeout: Duration) -> bool {
        self.catch_up(timeout).is_ok()
    }

    fn set_timeout(&self, timeout: Duration) {
        self.state().timeout = timeout;
    }

    fn explain(&self, status: i32) -> String {
        self.last_error.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        let timeout = self.state().timeout;
        let (on_gpu, on_host) = (self.catch_up(timeout)?, now());
        let stamp = |position: usize| Duration::from_nanos(self.semaphores.load(SEMAPHORE_BYTES * position + 8));
        Ok((1..=self.timestamps).map(|position| (stamp(position) + on_host).saturating_sub(on_gpu)).collect())
    }
}

//! A command queue, and the timeline that follows its command buffers.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::api::{Api, Object, Owned};
use super::recording::Recording;
use crate::error::{Error, Result, ensure};
use crate::exec::kit::{LastError, lock};
use crate::exec::{Queue, QueueRequest, now, poll};

/// With this many under way, Metal would block with no time-out.
const MOST_COMMAND_BUFFERS: usize = 64;

struct CommandBuffer {
    owned: Owned,
    /// The timestamps that it gives its start, and its end.
    stamps: [Vec<usize>; 2],
    signal: Option<u64>,
}

#[derive(Default)]
struct State {
    open: Option<CommandBuffer>,
    committed: VecDeque<CommandBuffer>,
    timeline: u64,
    stamps: Vec<Duration>,
    /// Timestamps that no work has followed yet.
    early_stamps: Vec<usize>,
    timeout: Duration,
    /// Why a command buffer has failed. The timeline stays where it was.
    fault: Option<Error>,
}

pub(super) struct MetalQueue {
    pub api: Arc<dyn Api>,
    pub family: u64,
    state: Mutex<State>,
    last_error: LastError,
    queue: Owned,
}

impl MetalQueue {
    pub fn new(api: &Arc<dyn Api>, request: &QueueRequest) -> Result<Self> {
        let (timeline, stamps) = (request.timeline_start, vec![Duration::ZERO; request.timestamps]);
        let queue = Owned::new(api, "newCommandQueue", api.new_queue(MOST_COMMAND_BUFFERS))?;
        let state = Mutex::new(State { timeline, stamps, ..State::default() });
        Ok(Self { api: api.clone(), family: api.family(), state, last_error: LastError::default(), queue })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn status(&self, outcome: Result<()>) -> i32 {
        self.last_error.status(outcome)
    }

    /// The state, without the command buffers that are over.
    fn refreshed(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        while let Some(first) = state.committed.pop_front() {
            // SAFETY: it is a live command buffer.
            match unsafe { self.api.has_completed(first.owned.object) } {
                Ok(false) => {
                    state.committed.push_front(first);
                    break;
                }
                Ok(true) if state.fault.is_none() => self.retire(&mut state, &first),
                Ok(true) => {}
                Err(error) => _ = state.fault.get_or_insert(error),
            }
        }
        state
    }

    fn retire(&self, state: &mut State, completed: &CommandBuffer) {
        state.timeline = completed.signal.unwrap_or(state.timeline);
        for (end, stamps) in completed.stamps.iter().enumerate().filter(|(_, stamps)| !stamps.is_empty()) {
            // SAFETY: it is a live command buffer.
            let time =
                (unsafe { self.api.times(completed.owned.object) }[end] + now()).saturating_sub(self.api.clock());
            stamps.iter().for_each(|&stamp| state.stamps[stamp] = time);
        }
    }

    fn poll(&self, timeout: Duration, is_done: impl Fn(&State) -> bool) -> Result<bool> {
        poll(timeout, || {
            let state = self.refreshed();
            state.fault.clone().map_or(Ok(is_done(&state)), Err)
        })
    }

    fn wait_until_fewer_than(&self, count: usize) -> Result<()> {
        let timeout = self.state().timeout;
        let is_done = self.poll(timeout, |state| state.committed.len() < count)?;
        let left = self.state().committed.len();
        ensure!(is_done, Timeout, "timed out after {timeout:?}, with {left} of its command buffers still under way");
        Ok(())
    }

    /// Waits for all that is committed.
    pub fn catch_up(&self) -> Result<()> {
        self.wait_until_fewer_than(1)
    }

    /// Lets `encode` add to the open command buffer.
    pub fn encode(&self, encode: impl FnOnce(Object) -> Result<()>) -> Result<()> {
        if let Some(open) = &self.state().open {
            return encode(open.owned.object);
        }
        self.wait_until_fewer_than(MOST_COMMAND_BUFFERS)?;
        // SAFETY: the queue is live.
        let owned = Owned::new(&self.api, "commandBuffer", unsafe { self.api.new_command_buffer(self.queue.object) })?;
        let mut state = self.state();
        let stamps = [std::mem::take(&mut state.early_stamps), Vec::new()];
        encode(state.open.insert(CommandBuffer { owned, stamps, signal: None }).owned.object)
    }

    fn commit(&self, state: &mut State) {
        if let Some(open) = state.open.take() {
            // SAFETY: it is a live command buffer, whose encoders have ended.
            unsafe { self.api.commit(open.owned.object) };
            state.committed.push_back(open);
        }
    }

    extern "C" fn signal(&self, value: u64) -> i32 {
        let state = &mut *self.state();
        self.commit(state);
        state.early_stamps.clear();
        match state.committed.back_mut() {
            Some(last) => last.signal = Some(value),
            None if state.fault.is_none() => state.timeline = value,
            None => {}
        }
        0
    }

    /// Only a whole command buffer has times. A stamp with no work before it gets the start of the work after it.
    extern "C" fn timestamp(&self, stamp: usize) -> i32 {
        let state = &mut *self.state();
        state.stamps[stamp] = now();
        state.open.as_mut().map_or(&mut state.early_stamps, |open| &mut open.stamps[1]).push(stamp);
        self.commit(state);
        0
    }

    /// Waits for all work so far, so that the host can make a copy.
    extern "C" fn finish(&self) -> i32 {
        self.commit(&mut self.state());
        let (outcome, mut state) = (self.catch_up(), self.state());
        std::mem::take(&mut state.early_stamps).into_iter().for_each(|stamp| state.stamps[stamp] = now());
        drop(state);
        self.status(outcome)
    }

    unsafe extern "C" fn copy(
        &self,
        to: Object,
        to_offset: usize,
        from: Object,
        from_offset: usize,
        bytes: usize,
    ) -> i32 {
        // SAFETY: the command buffer is live, and the rules pass two regions.
        self.status(self.encode(|command_buffer| unsafe {
            let encoder = Owned::new(&self.api, "blitCommandEncoder", self.api.new_blit_encoder(command_buffer))?;
            self.api.copy(encoder.object, (to, to_offset), (from, from_offset), bytes);
            self.api.end_encoding(encoder.object);
            Ok(())
        }))
    }

    unsafe extern "C" fn contents(&self, buffer: Object, address: &mut u64) -> i32 {
        // SAFETY: the rules pass a region's buffer.
        *address = unsafe { self.api.contents(buffer) }.as_ptr() as u64;
        0
    }
}

impl Queue for MetalQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        Some(match name {
            "signal" => Self::signal as *const (),
            "timestamp" => Self::timestamp as *const (),
            "finish" => Self::finish as *const (),
            "copy" => Self::copy as *const (),
            "contents" => Self::contents as *const (),
            _ => return Recording::symbol(name),
        } as u64)
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        let (outcome, reached) = (self.poll(timeout, |state| state.timeline >= value), self.state().timeline);
        if reached >= value { Ok(reached) } else { outcome.map(|_| reached) }
    }

    fn drain(&self, timeout: Duration) -> bool {
        poll(timeout, || Ok(self.refreshed().committed.is_empty())).unwrap_or(false)
    }

    fn set_timeout(&self, timeout: Duration) {
        self.state().timeout = timeout;
    }

    fn explain(&self, status: i32) -> String {
        self.last_error.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        Ok(self.state().stamps.clone())
    }
}

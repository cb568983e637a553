//! A stream, and a timeline that it writes to the host's memory.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::api::*;
use super::context::{Context, Object, call};
use super::graph::{Launcher, TaskGraph};
use crate::backends::amd::services;
use crate::error::Result;
use crate::exec::kit::{StatusCodes, event_times, wait_until};
use crate::exec::{Queue, QueueRequest, now, poll};

/// For an event on a stream that is idle.
const EVENT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct HipQueue {
    /// Declared first, so that the stream is gone before all that it uses.
    stream: Object,
    timeline: Object,
    timestamps: Vec<Object>,
    launcher: Launcher,
}

impl HipQueue {
    pub fn new(context: &Context, request: &QueueRequest) -> Result<Self> {
        // SAFETY: it only writes the address.
        let timeline = unsafe { call!(context, hipExtMallocWithFlags(_, 8, hipMallocSignalMemory)) }?;
        let (timeline, stream) = (context.own(timeline, Hip::hipFree), context.new_stream()?);
        let queue = Self {
            launcher: Launcher { context: context.clone(), stream: stream.handle, last_error: Default::default() },
            timeline,
            stream,
            timestamps: (0..request.timestamps).map(|_| context.new_event(hipEventDefault)).collect::<Result<_>>()?,
        };
        queue.timeline().store(request.timeline_start, SeqCst);
        Ok(queue)
    }

    fn timeline(&self) -> &AtomicU64 {
        // SAFETY: signal memory is one aligned word on the host.
        unsafe { AtomicU64::from_ptr(self.timeline.handle as *mut u64) }
    }

    extern "C" fn event(&self, stamp: usize, event: &mut Handle) -> Status {
        *event = self.timestamps.get(stamp).map_or(0, |event| event.handle);
        0
    }

    /// Whether the stream has nothing left to do.
    fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { self.launcher.context.enter()?.hipStreamQuery(self.stream.handle) } {
            status if status == hipErrorNotReady => Ok(false),
            status => self.launcher.context.api.check("a command failed", status).map(|()| true),
        }
    }
}

impl Queue for HipQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        Some(match name {
            "runtime" => &raw const self.launcher.context.api as u64,
            "card" => self.launcher.context.card as u64,
            "stream" => self.stream.handle,
            "timeline" => self.timeline.handle,
            "launcher" => &raw const self.launcher as u64,
            "create_graph" => TaskGraph::create as *const () as u64,
            "destroy_graph" => TaskGraph::destroy as *const () as u64,
            "set_task" => TaskGraph::set_task as *const () as u64,
            "instantiate_graph" => TaskGraph::instantiate as *const () as u64,
            "launch_graph" => TaskGraph::launch as *const () as u64,
            "event" => Self::event as *const () as u64,
            _ => return entry_point(name).or_else(|| services::symbol(&self.launcher.last_error, name)),
        })
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        if !poll(timeout, || Ok(self.timeline().load(SeqCst) >= value))? && !timeout.is_zero() {
            self.is_idle()?;
        }
        Ok(self.timeline().load(SeqCst))
    }

    /// A stream that has failed runs nothing more.
    fn drain(&self, timeout: Duration) -> bool {
        poll(timeout, || self.is_idle()).unwrap_or_else(|_| self.launcher.context.enter().is_ok())
    }

    fn explain(&self, status: i32) -> String {
        self.launcher.last_error.take(status).unwrap_or_else(|| self.launcher.context.api.explain(status))
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        let (context, latest) = (&self.launcher.context, self.launcher.context.new_event(hipEventDefault)?);
        // SAFETY: the event and the stream are live.
        unsafe { call!(context, hipEventRecord(latest.handle, self.stream.handle)) }?;
        wait_until(EVENT_TIMEOUT, "the card's clock cannot be read", || context.has_passed(&latest))?;
        Ok(event_times(&self.timestamps, (&latest, now()), |from, to| {
            // SAFETY: both are live; one that was never recorded gives an error.
            unsafe { call!(context, hipEventElapsedTime(_, from.handle, to.handle)) }.ok()
        }))
    }
}

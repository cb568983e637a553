//! An in-order OpenCL queue, and a timeline made of its events.

use std::ffi::c_void;
use std::ptr::null;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use opencl3::command_queue::{
    CL_QUEUE_PROFILING_ENABLE, create_command_queue, enqueue_barrier_with_wait_list, enqueue_marker_with_wait_list,
    flush, release_command_queue,
};
use opencl3::event::{CL_COMPLETE, Event};
use opencl3::types::{cl_command_queue, cl_event};

use super::context::{Context, Statuses, failed, function};
use super::target::Style;
use super::{driver, image};
use crate::error::{Result, ensure};
use crate::exec::kit::{EventTimeline, StatusCodes, lock};
use crate::exec::{HostTimeline, Queue, QueueRequest, now};

/// A GPU's driver may take milliseconds to call back, so a wait polls for this long and then between naps. On a CPU,
/// polling would take a core from the kernels.
const GPU_POLLS_FOR: Duration = Duration::from_millis(2);
const GPU_NAP: Duration = Duration::from_micros(200);

pub(super) fn status_of<T>(outcome: Result<T, i32>) -> i32 {
    outcome.err().unwrap_or(0)
}

pub(super) struct RawQueue(pub cl_command_queue);

// SAFETY: OpenCL's calls on queues may come from any thread.
unsafe impl Send for RawQueue {}
// SAFETY: as above.
unsafe impl Sync for RawQueue {}

impl RawQueue {
    pub fn new(context: &Context, timed: bool) -> Result<Self> {
        let properties = if timed { CL_QUEUE_PROFILING_ENABLE } else { 0 };
        // SAFETY: the device is the context's.
        let queue = unsafe { create_command_queue(context.raw.get(), context.device.id(), properties) };
        queue.map(Self).map_err(failed("clCreateCommandQueue"))
    }

    /// An event that completes when all that was enqueued before it has.
    fn marker(&self) -> Result<Event, i32> {
        // SAFETY: the queue is live, and the wait list is empty.
        unsafe { enqueue_marker_with_wait_list(self.0, 0, null()) }.map(Event::new)
    }
}

impl Drop for RawQueue {
    fn drop(&mut self) {
        // SAFETY: this is the one reference that was taken.
        _ = unsafe { release_command_queue(self.0) };
    }
}

struct Signal {
    event: Event,
    has_callback: bool,
}

struct Events {
    timeline: EventTimeline<Signal>,
    timestamps: Vec<Option<Event>>,
}

pub(super) struct OpenClQueue {
    events: Mutex<Events>,
    /// Rises whenever a signal is enqueued, or one that is waited for completes.
    news: Arc<HostTimeline>,
    /// One moment on the host's clock, and in nanoseconds on the device's.
    epoch: (Duration, u64),
    raw: RawQueue,
    pub context: Arc<Context>,
}

fn announce(news: &HostTimeline) {
    news.raise(news.wait(0, Duration::ZERO) + 1);
}

extern "C" fn on_completion(_: cl_event, _: i32, news: *mut c_void) {
    // SAFETY: it is the reference that was leaked for this one call.
    announce(&*unsafe { Arc::from_raw(news.cast::<HostTimeline>()) });
}

impl OpenClQueue {
    pub fn new(context: &Arc<Context>, request: &QueueRequest) -> Result<Self> {
        let (raw, mut epoch) = (RawQueue::new(context, request.timestamps > 0)?, (Duration::ZERO, 0));
        if request.timestamps > 0 {
            let marker = raw.marker().map_err(failed("clEnqueueMarkerWithWaitList"))?;
            marker.wait().map_err(failed("clWaitForEvents"))?;
            epoch = (now(), marker.profiling_command_end().map_err(failed("clGetEventProfilingInfo"))?);
        }
        let timestamps = (0..request.timestamps).map(|_| None).collect();
        let events = Events { timeline: EventTimeline::new(request.timeline_start), timestamps };
        Ok(Self {
            events: Mutex::new(events),
            news: Arc::new(HostTimeline::new(0)),
            epoch,
            raw,
            context: context.clone(),
        })
    }

    extern "C" fn signal(&self, value: u64) -> i32 {
        status_of(self.raw.marker().and_then(|event| {
            flush(self.raw.0)?;
            lock(&self.events).timeline.signal(value, Signal { event, has_callback: false });
            announce(&self.news);
            Ok(())
        }))
    }

    unsafe extern "C" fn wait_on(waiter: cl_command_queue, other: &Self, value: u64) -> i32 {
        let mut events = lock(&other.events);
        let Some(signal) = events.timeline.event_for(value) else { return 0 };
        // SAFETY: the queue and the event are live, and belong to one context.
        status_of(unsafe { enqueue_barrier_with_wait_list(waiter, 1, &signal.event.get()) }.map(Event::new))
    }

    extern "C" fn timestamp(&self, index: usize) -> i32 {
        status_of(
            self.raw
                .marker()
                .map(|event| lock(&self.events).timestamps.get_mut(index).map(|stamp| stamp.replace(event))),
        )
    }

    /// Where the timeline is. With `call_back`, the driver is asked to announce when it reaches `value`.
    fn look(&self, value: u64, call_back: bool) -> Result<u64> {
        let timeline = &mut lock(&self.events).timeline;
        let reached = timeline.advance(|signal| {
            let status = signal.event.command_execution_status().map_err(failed("clGetEventInfo"))?.0;
            ensure!(status >= CL_COMPLETE, Device, "a command failed: {}", Statuses.explain(status));
            Ok(status == CL_COMPLETE)
        })?;
        if let Some(signal) = timeline.event_for(value).filter(|signal| call_back && !signal.has_callback) {
            let news = Arc::into_raw(self.news.clone()).cast_mut().cast();
            signal.event.set_callback(CL_COMPLETE, on_completion, news).map_err(failed("clSetEventCallback"))?;
            signal.has_callback = true;
        }
        Ok(reached)
    }
}

impl Queue for OpenClQueue {
    fn handle(&self) -> u64 {
        self.raw.0 as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        let own = match name {
            "state" => std::ptr::from_ref(self).cast(),
            "signal" => Self::signal as *const (),
            "wait" => Self::wait_on as *const (),
            "timestamp" => Self::timestamp as *const (),
            "create_kernel" => driver::new_kernel as *const (),
            "create_image" => image::create as *const (),
            "release_image" => image::release as *const (),
            "image_handle" => image::handle as *const (),
            "fill_image" => image::fill as *const (),
            "store_image" => image::store as *const (),
            _ => return function(name),
        };
        Some(own as u64)
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        let (started, polls) = (Instant::now(), self.context.style == Style::Groups);
        loop {
            let seen = self.news.wait(0, Duration::ZERO);
            let (reached, waited) = (self.look(value, !polls && !timeout.is_zero())?, started.elapsed());
            if reached >= value || waited >= timeout {
                return Ok(reached);
            }
            match polls {
                true if waited < GPU_POLLS_FOR => std::thread::yield_now(),
                true => std::thread::sleep(GPU_NAP),
                false => _ = self.news.wait(seen + 1, timeout - waited),
            }
        }
    }

    fn drain(&self, timeout: Duration) -> bool {
        // A queue that refuses even a marker has lost its context, and runs nothing any more.
        let Ok(marker) = self.raw.marker().and_then(|marker| flush(self.raw.0).map(|()| marker)) else { return true };
        let started = Instant::now();
        while marker.command_execution_status().is_ok_and(|status| status.0 > CL_COMPLETE) {
            if started.elapsed() > timeout {
                return false;
            }
            std::thread::sleep(GPU_NAP);
        }
        true
    }

    fn explain(&self, status: i32) -> String {
        Statuses.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        let time = |stamp: &Option<Event>| {
            let end = stamp
                .as_ref()
                .map(Event::profiling_command_end)
                .transpose()
                .map_err(failed("clGetEventProfilingInfo"))?;
            Ok(self.epoch.0 + Duration::from_nanos(end.unwrap_or(0).saturating_sub(self.epoch.1)))
        };
        lock(&self.events).timestamps.iter().map(time).collect()
    }
}

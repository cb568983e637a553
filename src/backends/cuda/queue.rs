//! A stream, and a timeline made of its events.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::api::{NOT_READY, Status, checked, output};
use super::context::{Event, Stream};
use super::graph::TaskGraph;
use crate::error::Result;
use crate::exec::{Queue, QueueRequest, now};

/// A wait polls for this long, and then between naps.
const POLLS_FOR: Duration = Duration::from_millis(10);
const NAP: Duration = Duration::from_micros(100);

struct Timeline {
    reached: u64,
    pending: VecDeque<(u64, Event)>,
    spare: Vec<Event>,
}

pub(super) struct CudaQueue {
    timeline: Mutex<Timeline>,
    timestamps: Vec<Event>,
    stream: Arc<Stream>,
}

impl CudaQueue {
    pub fn new(stream: Stream, request: &QueueRequest) -> Result<Self> {
        let timestamps =
            (0..request.timestamps).map(|_| Event::new(&stream.context, true)).collect::<Result<_, Status>>();
        let timeline = Timeline {
            reached: request.timeline_start,
            pending: VecDeque::with_capacity(16),
            spare: Vec::with_capacity(16),
        };
        let timestamps = timestamps.map_err(stream.context.api.failed("cuEventCreate"))?;
        Ok(Self { timeline: Mutex::new(timeline), timestamps, stream: Arc::new(stream) })
    }

    fn timeline(&self) -> MutexGuard<'_, Timeline> {
        self.timeline.lock().unwrap_or_else(PoisonError::into_inner)
    }

    extern "C" fn signal(&self, value: u64) -> Status {
        let mut timeline = self.timeline();
        let event = timeline.spare.pop().map_or_else(|| Event::new(&self.stream.context, false), Ok);
        let recorded = event.and_then(|event| self.stream.record(&event).map(|()| event));
        recorded.map(|event| timeline.pending.push_back((value, event))).err().unwrap_or(0)
    }

    /// A signal that is no longer pending has completed, because every wait is submitted after its signal.
    extern "C" fn wait_on(&self, other: &Self, value: u64) -> Status {
        let timeline = other.timeline();
        let signal = timeline.pending.iter().find(|signal| signal.0 >= value).filter(|_| timeline.reached < value);
        let Some((_, event)) = signal else { return 0 };
        // SAFETY: the stream and the event are live.
        self.stream
            .context
            .within(|api| checked(unsafe { (api.wait_event)(self.stream.raw, event.raw, 0) }))
            .err()
            .unwrap_or(0)
    }

    extern "C" fn timestamp(&self, index: usize) -> Status {
        self.timestamps.get(index).and_then(|event| self.stream.record(event).err()).unwrap_or(0)
    }

    /// Where the timeline is, looking no further than `value`.
    fn look(&self, value: u64) -> Result<u64> {
        let mut timeline = self.timeline();
        while let Some((_, oldest)) = timeline.pending.front().filter(|_| timeline.reached < value || value == 0) {
            // SAFETY: the event is live.
            match self.stream.context.within(|api| checked(unsafe { (api.query_event)(oldest.raw) })) {
                Err(NOT_READY) => break,
                outcome => outcome.map_err(self.stream.context.api.failed("a command failed"))?,
            }
            if let Some((reached, event)) = timeline.pending.pop_front() {
                timeline.reached = reached;
                timeline.spare.push(event);
            }
        }
        Ok(timeline.reached)
    }
}

impl Queue for CudaQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        let address = match name {
            "stream" => std::ptr::from_ref(&self.stream).cast(),
            "signal" => Self::signal as *const (),
            "wait" => Self::wait_on as *const (),
            "timestamp" => Self::timestamp as *const (),
            "create_graph" => TaskGraph::create as *const (),
            "destroy_graph" => TaskGraph::destroy as *const (),
            "set_task" => TaskGraph::set_task as *const (),
            "instantiate_graph" => TaskGraph::instantiate as *const (),
            "launch_graph" => TaskGraph::launch as *const (),
            _ => return None,
        };
        Some(address as u64)
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        let started = Instant::now();
        loop {
            let (reached, waited) = (self.look(value)?, started.elapsed());
            if reached >= value || waited >= timeout {
                return Ok(reached);
            }
            if waited < POLLS_FOR { std::hint::spin_loop() } else { std::thread::sleep(NAP) }
        }
    }

    fn drain(&self, timeout: Duration) -> bool {
        let started = Instant::now();
        // SAFETY: the stream is live. Any other error means a lost context, which runs nothing any more.
        while self.stream.context.within(|api| checked(unsafe { (api.query_stream)(self.stream.raw) }))
            == Err(NOT_READY)
        {
            if started.elapsed() > timeout {
                return false;
            }
            std::thread::sleep(NAP);
        }
        true
    }

    fn explain(&self, status: i32) -> String {
        self.stream.context.api.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        let context = &self.stream.context;
        context.attempt("cuEventElapsedTime", |api| {
            // The driver gives only differences, which are precise only while they are short.
            let latest = Event::new(context, true)?;
            self.stream.record(&latest).and_then(|()| latest.finish())?;
            let (host, mut first) = (now(), None);
            let between = |from: &Event, to: &Event| {
                // SAFETY: both are live; one that was never recorded gives an error.
                let milliseconds = output(|time| unsafe { (api.elapsed)(time, from.raw, to.raw) }).ok()?;
                Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).ok()
            };
            let time = |event| {
                first = first.or_else(|| Some((event, host.saturating_sub(between(event, &latest)?))));
                first.and_then(|(first, start)| Some(start + between(first, event)?)).unwrap_or_default()
            };
            Ok(self.timestamps.iter().map(time).collect())
        })
    }
}

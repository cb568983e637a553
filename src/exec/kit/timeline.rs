//! Timelines and timestamps for a driver that has only events, each of which completes once.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::Duration;

use crate::error::{Result, ensure};
use crate::exec::poll;

/// A queue's timeline: the value that it has reached, and an event for each signal that has not been seen to complete.
#[derive(Debug)]
pub struct EventTimeline<Event> {
    reached: u64,
    pending: VecDeque<(u64, Event)>,
}

impl<Event> EventTimeline<Event> {
    /// A timeline at this value. It has room for the usual number of signals, so that replays do not allocate.
    pub fn new(start: u64) -> Self {
        Self { reached: start, pending: VecDeque::with_capacity(64) }
    }

    /// Where it was last seen.
    pub fn reached(&self) -> u64 {
        self.reached
    }

    /// Notes that it rises to `value` when this event completes. Values must be given in rising order.
    pub fn signal(&mut self, value: u64, event: Event) {
        self.pending.push_back((value, event));
    }

    /// The event to wait for until it is at `value`. Every wait is submitted after its signal, so `None` says that
    /// there is nothing to wait for.
    pub fn event_for(&mut self, value: u64) -> Option<&mut Event> {
        let position = self.pending.partition_point(|&(earlier, _)| earlier < value);
        self.pending.get_mut(position).filter(|_| self.reached < value).map(|(_, event)| event)
    }

    /// Moves past the oldest event if that has completed, and hands it back to be used again.
    pub fn retire(&mut self, has_completed: impl FnOnce(&Event) -> Result<bool>) -> Result<Option<Event>> {
        if !self.pending.front().map_or(Ok(false), |(_, oldest)| has_completed(oldest))? {
            return Ok(None);
        }
        Ok(self.pending.pop_front().map(|(value, event)| {
            self.reached = value;
            event
        }))
    }

    /// Moves past all events up to the first that has not completed, and returns where it is then.
    pub fn advance(&mut self, mut has_completed: impl FnMut(&Event) -> Result<bool>) -> Result<u64> {
        while self.retire(&mut has_completed)?.is_some() {}
        Ok(self.reached)
    }
}

/// The host's time of each event, for a driver that tells only the milliseconds from one event to a later one.
///
/// `latest` is an event that came after all of them, with its time on the clock of [`now`](crate::exec::now).
/// `elapsed` gives `None` for an event that was never recorded, whose time is then 0.
pub fn event_times<Event>(
    events: &[Event],
    (latest, on_host): (&Event, Duration),
    elapsed: impl Fn(&Event, &Event) -> Option<f32>,
) -> Vec<Duration> {
    let between = |from, to| Duration::try_from_secs_f64(f64::from(elapsed(from, to)?) / 1e3).ok();
    // A difference is precise only while it is short, so only the first event is measured against the latest.
    let first = events.iter().find_map(|event| Some((event, on_host.saturating_sub(between(event, latest)?))));
    let time = |event| first.and_then(|(first, start)| Some(start + between(first, event)?));
    events.iter().map(|event| time(event).unwrap_or_default()).collect()
}

/// Like [`poll`], but running out of time is an error that ends with `cause`.
pub fn wait_until(timeout: Duration, cause: impl Display, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    ensure!(poll(timeout, is_done)?, Timeout, "timed out after {timeout:?}: {cause}");
    Ok(())
}

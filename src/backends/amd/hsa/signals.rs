//! A timeline made of signals, each of which fires once and is then used again in a later replay.

use std::collections::VecDeque;
use std::sync::Arc;

use super::agent::{Agent, Object};
use super::api::Handle;
use crate::error::Result;
use crate::exec::QueueRequest;
use crate::exec::kit::EventTimeline;

pub(super) struct Signals {
    timeline: EventTimeline<Arc<Object>>,
    live_signals: u64,
    /// Every signal, the longest unused first, with the timeline's value at the start of the replay that took it.
    pool: VecDeque<(u64, Arc<Object>)>,
}

impl Signals {
    pub fn new(request: &QueueRequest) -> Self {
        let QueueRequest { timeline_start, live_signals, .. } = *request;
        Self { timeline: EventTimeline::new(timeline_start), live_signals, pool: VecDeque::new() }
    }

    /// A signal that has yet to fire, for the replay that starts at this value.
    pub fn take(&mut self, agent: &Agent, replay_start: u64) -> Result<Arc<Object>> {
        let is_free = self.pool.front().is_some_and(|&(taken, _)| taken + self.live_signals <= replay_start);
        let signal = match is_free.then(|| self.pool.pop_front()).flatten() {
            Some((_, signal)) => signal,
            None => Arc::new(agent.new_signal(1)?),
        };
        signal.set(1);
        self.pool.push_back((replay_start, signal.clone()));
        Ok(signal)
    }

    /// A signal whose firing raises the timeline to `value`.
    pub fn take_for(&mut self, agent: &Agent, replay_start: u64, value: u64) -> Result<Handle> {
        self.look()?;
        let signal = self.take(agent, replay_start)?;
        self.timeline.signal(value, signal.clone());
        Ok(signal.handle)
    }

    /// What to wait for until the timeline is at `value`; 0 if it is known to be.
    pub fn signal_of(&mut self, value: u64) -> Handle {
        self.timeline.event_for(value).map_or(0, |signal| signal.handle)
    }

    /// Fails if a copy has.
    pub fn check_copies(&self) -> Result<()> {
        self.pool.iter().try_for_each(|(_, signal)| signal.has_fired().map(drop))
    }

    /// Where the timeline is.
    pub fn look(&mut self) -> Result<u64> {
        self.timeline.advance(|signal| signal.has_fired())
    }
}

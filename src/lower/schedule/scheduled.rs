//! A kernel with the schedule that it got, from which others can be tried.

use std::sync::Arc;
use std::time::Duration;

use super::scheduler::Outcome;
use super::{Schedule, Scheduler};
use crate::error::Result;
use crate::lower::{Estimate, Target, Tuning};
use crate::uop::{Graph, Id, Role};

/// A point at which a heuristic had several options; see [`Scheduler::choose`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Choice {
    pub options: usize,
    pub pick: usize,
}

/// A kernel of a program after fusion, and its schedule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scheduled {
    /// The name that its entry points are made from.
    pub name: String,
    /// Stands for the kernel's structure, its sizes, and which of its buffers are weights.
    pub key: u64,
    /// Its steps.
    pub schedule: Schedule,
    /// The better schedules that did not fit, each with the reason.
    pub refusals: Vec<String>,
    /// The program's kernels that it is made of; at most 16 are listed.
    pub parts: Arc<[Arc<str>]>,
    /// How often the program calls it.
    pub calls: usize,
    /// What one call costs.
    pub estimate: Estimate,
    pub(crate) choices: Vec<Choice>,
    /// Present where the kernel is kept for trying other schedules.
    source: Option<Arc<(Graph, Id, Vec<Role>)>>,
}

/// Runs the target's heuristic with these picks at its first choices.
fn by_heuristic(mut scheduler: Scheduler<'_>, picks: Vec<usize>) -> Result<Outcome> {
    scheduler.picks = picks;
    match scheduler.target().heuristic() {
        // No analysis knows where such an op reads and writes, so the loops around it stay as they are.
        _ if scheduler.has_effects() => scheduler.refuse("an op in it takes memory or has no result"),
        Some(heuristic) => heuristic(&mut scheduler)?,
        // Every step keeps the kernel's meaning, so the steps before one that did not fit still stand.
        None => scheduler.by_default().unwrap_or_else(|error| scheduler.refuse(error)),
    }
    Ok(scheduler.finish())
}

fn by_steps(mut scheduler: Scheduler<'_>, schedule: &Schedule) -> Result<Outcome> {
    schedule.steps().iter().try_for_each(|step| scheduler.apply(step.clone()))?;
    Ok(scheduler.finish())
}

impl Scheduled {
    /// Schedules a kernel by the steps that are given, or as the tuning says, or else by the heuristic, and returns its new body too.
    pub(crate) fn new(
        name: &str,
        graph: &mut Graph,
        body: Id,
        roles: &[Role],
        target: &Target,
        tuning: &Tuning,
        given: Option<&Schedule>,
    ) -> Result<(Self, Id)> {
        let key = roles.iter().fold(graph.fingerprint(body), |key, &role| {
            key.wrapping_mul(3).wrapping_add((role == Role::Weight).into())
        });
        let tuned = tuning.get(target.name(), key).filter(|_| given.is_none()).and_then(|schedule| {
            let scheduled = by_steps(Scheduler::new(graph, body, target, roles), schedule);
            scheduled.inspect_err(|error| tracing::warn!(kernel = name, %error, "a tuned schedule does not fit")).ok()
        });
        let Outcome { body, schedule, choices, refusals } = match (given, tuned) {
            (Some(given), _) => by_steps(Scheduler::new(graph, body, target, roles), given)?,
            (_, Some(tuned)) => tuned,
            _ => by_heuristic(Scheduler::new(graph, body, target, roles), Vec::new())?,
        };
        let (parts, calls, estimate) = Default::default();
        Ok((Self { name: name.into(), key, schedule, refusals, parts, calls, estimate, choices, source: None }, body))
    }

    /// Keeps a copy of the unscheduled kernel.
    pub(crate) fn keep_source(&mut self, from: &Graph, body: Id, roles: &[Role]) {
        let mut graph = Graph::new();
        let body = graph.import(from, body);
        self.source = Some(Arc::new((graph, body, roles.to_vec())));
    }

    /// The time of those of some launches that are the kernel, or a stage that was hoisted out of it.
    pub(crate) fn time_in<'a>(&self, launches: impl Iterator<Item = (&'a str, Duration)>) -> Duration {
        let is_own = |(entry_point, _): &(&str, Duration)| {
            let rest = entry_point.strip_prefix("uop_").and_then(|name| name.strip_prefix(&self.name));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with("__"))
        };
        launches.filter(is_own).map(|(_, time)| time).sum()
    }

    fn again(&self, target: &Target, schedule: impl FnOnce(Scheduler<'_>) -> Result<Outcome>) -> Result<Self> {
        let Some((graph, body, roles)) = self.source.as_deref() else { return Ok(self.clone()) };
        let Outcome { schedule, choices, refusals, .. } =
            schedule(Scheduler::new(&mut graph.clone(), *body, target, roles))?;
        Ok(Self { schedule, choices, refusals, ..self.clone() })
    }

    /// What the heuristic gives with another pick at one of its choices.
    pub(crate) fn with_choice(&self, target: &Target, position: usize, pick: usize) -> Result<Self> {
        let picks = self.choices.iter().enumerate().map(|(at, choice)| if at == position { pick } else { choice.pick });
        self.again(target, |scheduler| by_heuristic(scheduler, picks.collect()))
    }

    /// The kernel under these steps, if they fit.
    pub(crate) fn with_steps(&self, target: &Target, schedule: Schedule) -> Result<Self> {
        self.again(target, |scheduler| by_steps(scheduler, &schedule))
    }
}

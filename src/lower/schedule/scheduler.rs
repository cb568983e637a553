//! A kernel while steps are applied to it.

use super::scheduled::Choice;
use super::{Dimension, Schedule, Site, Step, Tail};
use crate::error::{Error, ErrorKind, Result};
use crate::lower::analysis::{kind, number};
use crate::lower::loops::{self};
use crate::lower::{Target, symbolic};
use crate::uop::{AxisKind, Graph, Id, Op, Replacements, Role, Sources};

/// Applies schedule steps to one kernel and records them. A target's heuristic drives it.
pub struct Scheduler<'a> {
    pub(super) graph: &'a mut Graph,
    pub(super) body: Id,
    /// The nodes of `body`, each after its sources.
    pub(super) order: Vec<Id>,
    target: &'a Target,
    roles: &'a [Role],
    pub(super) next_axis: u32,
    pub(super) next_slot: u32,
    steps: Vec<Step>,
    /// What to take at each choice, where a search has a say.
    pub(super) picks: Vec<usize>,
    choices: Vec<Choice>,
    refusals: Vec<String>,
}

/// What a heuristic has made of a kernel.
pub(super) struct Outcome {
    pub body: Id,
    pub schedule: Schedule,
    pub choices: Vec<Choice>,
    pub refusals: Vec<String>,
}

/// A kernel's body, next axis, next slot and number of steps at some time.
pub(super) type Checkpoint = (Id, u32, u32, usize);

impl<'a> Scheduler<'a> {
    /// `roles` has the role of the buffer in each slot.
    pub(crate) fn new(graph: &'a mut Graph, body: Id, target: &'a Target, roles: &'a [Role]) -> Self {
        let order = graph.postorder(body);
        let next_axis = order.iter().filter_map(|&id| graph.axis(id)).map(|(id, _)| id + 1).max().unwrap_or(0);
        Self {
            graph,
            body,
            order,
            target,
            roles,
            next_axis,
            next_slot: roles.len() as u32,
            steps: Vec::new(),
            picks: Vec::new(),
            choices: Vec::new(),
            refusals: Vec::new(),
        }
    }

    /// The graph that holds the kernel.
    pub fn graph(&self) -> &Graph {
        self.graph
    }

    /// The kernel's statement, after the steps so far.
    pub fn body(&self) -> Id {
        self.body
    }

    /// The target that it is scheduled for.
    pub fn target(&self) -> &'a Target {
        self.target
    }

    /// The number that the next new axis gets.
    pub fn next_axis(&self) -> u32 {
        self.next_axis
    }

    /// The `range` node of an axis. Steps replace nodes, but an axis keeps its number.
    pub fn range(&self, axis: u32) -> Result<Id> {
        let found = self.order.iter().find(|&&id| self.graph.axis(id).is_some_and(|(id, _)| id == axis));
        found.copied().ok_or_else(|| Error::new(ErrorKind::Schedule, format!("the kernel has no axis r{axis}")))
    }

    /// The `reduce` or `end` that closes an axis.
    pub fn closer(&self, axis: u32) -> Result<Id> {
        let range = self.range(axis)?;
        self.closers(range).next().ok_or_else(|| Error::new(ErrorKind::Schedule, format!("nothing closes r{axis}")))
    }

    /// Whether a value is computed from weights and constants alone.
    pub fn is_fixed(&self, value: Id) -> bool {
        self.graph.postorder(value).into_iter().all(|id| match self.graph.op(id) {
            Op::Var => false,
            Op::Param => self.role(id).is_none_or(|role| matches!(role, Role::Weight | Role::Derived)),
            _ => true,
        })
    }

    /// Applies a step. After an error the kernel is as it was.
    pub fn apply(&mut self, step: Step) -> Result<()> {
        let before = (self.next_axis, self.next_slot);
        let body = match &step {
            _ if self.would_move_effects(&step) => {
                Err(Error::new(ErrorKind::Schedule, "an op that takes memory or has no result stands in these loops"))
            }
            Step::Split(axis, factor, tail) => self.split_axis(*axis, *factor, *tail),
            Step::Merge(outer, inner) => self.merge_axes(*outer, *inner),
            Step::Reorder(axes) => self.reorder_axes(axes),
            Step::Mark(axis, kind) => self.mark_axis(*axis, *kind),
            Step::Stage(site, dimensions) => self.stage_site(*site, dimensions, false),
            Step::Hoist(site, dimensions) => self.stage_site(*site, dimensions, true),
            Step::Peel(axis) => self.peel_axis(*axis),
            Step::Unmask(axis) => self.unmask_sum(*axis),
            Step::Narrow(site) => self.narrow_site(*site),
            Step::Offset(site, amount) => self.offset_site(*site, *amount),
            Step::Dot(axis) => self.dot_axis(*axis),
            Step::Lift(axis) => self.lift_axis(*axis),
            Step::Group(slot, plan) => self.group_nest(*slot, *plan),
            Step::Pipeline(slot, stages, ahead) => self.pipeline_loop(*slot, (*stages).into(), (*ahead).into()),
            Step::Unit(axis, name, panel) => self.sum_on_unit(*axis, name, (*panel).into()),
            Step::Atomic => self.fold_atomically(),
            Step::Partial(axis) => self.partial_reduce(*axis),
            Step::Ahead(axis) => match kind(self.graph, self.range(*axis)?) {
                AxisKind::Unroll => self.prefetch_tile(*axis),
                AxisKind::Vector => self.prefetch_streams(*axis),
                _ => self.prefetch_rows(*axis),
            },
            Step::Sink(axis) => self.sink_axis(*axis),
            Step::Spread(axis) => self.spread_axis(*axis),
            Step::Prefetch(site, axis) => self.prefetch_site(*site, *axis),
        };
        let adds_locals = matches!(step, Step::Group(..) | Step::Pipeline(..));
        let body = body.and_then(|body| if adds_locals { self.check_locals(body).map(|()| body) } else { Ok(body) });
        let reshapes = matches!(step, Step::Split(..) | Step::Merge(..) | Step::Stage(..) | Step::Hoist(..));
        let settle = |body: Id| {
            let order = self.graph.postorder(body);
            let folded = if reshapes { symbolic::fold_divisions(self.graph, body, &order) } else { body };
            self.graph
                .take_error()
                .map(|()| (folded, if folded == body { order } else { self.graph.postorder(folded) }))
        };
        match body.and_then(settle) {
            Ok(settled) => {
                (self.body, self.order) = settled;
                self.steps.push(step);
                Ok(())
            }
            Err(error) => {
                (self.next_axis, self.next_slot) = before;
                let error = self.graph.take_error().err().unwrap_or(error);
                Err(Error::new(ErrorKind::Schedule, format!("`{step}`: {}", error.message())).because(error))
            }
        }
    }

    /// `usual`, unless [`crate::tune`] is trying one of the `others`.
    pub fn choose<T: Copy>(&mut self, usual: T, others: &[T]) -> T {
        let pick = self.picks.get(self.choices.len()).copied().filter(|&pick| pick <= others.len()).unwrap_or(0);
        self.choices.push(Choice { options: others.len() + 1, pick });
        pick.checked_sub(1).map_or(usual, |position| others[position])
    }

    /// Notes why a better schedule was not taken, for `uopc explain`.
    pub fn refuse(&mut self, reason: impl ToString) {
        self.refusals.push(reason.to_string());
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        (self.body, self.next_axis, self.next_slot, self.steps.len())
    }

    pub(super) fn restore(&mut self, (body, next_axis, next_slot, steps): Checkpoint) {
        (self.body, self.order, self.next_axis, self.next_slot) =
            (body, self.graph.postorder(body), next_axis, next_slot);
        self.steps.truncate(steps);
    }

    /// Applies all of some steps, or none of them and notes why. Returns which.
    pub fn attempt(&mut self, steps: impl FnOnce(&mut Self) -> Result<()>) -> bool {
        let start = self.checkpoint();
        let Err(error) = steps(self) else { return true };
        self.restore(start);
        self.refuse(error);
        false
    }

    pub(super) fn finish(self) -> Outcome {
        Outcome { body: self.body, schedule: self.steps.into(), choices: self.choices, refusals: self.refusals }
    }

    /// `None` for a buffer that a `hoist` added.
    pub(super) fn role(&self, param: Id) -> Option<Role> {
        self.roles.get(self.graph.slot(param)? as usize).copied()
    }

    pub(super) fn closers(&self, range: Id) -> impl Iterator<Item = Id> {
        let closes = move |&id: &Id| self.graph.op(id).closes_ranges() && self.graph.sources(id)[1..].contains(&range);
        self.order.iter().copied().filter(closes)
    }

    pub(super) fn new_range(&mut self, count: Id) -> Id {
        self.next_axis += 1;
        loops::numbered_range(self.graph, self.next_axis - 1, AxisKind::Loop, count)
    }

    /// The body with `change` applied, sources first, to the nodes no older than `oldest`.
    pub(super) fn rebuild(&mut self, oldest: Id, mut change: impl FnMut(&mut Graph, Id, &[Id]) -> Option<Id>) -> Id {
        let mut new = Replacements::of(&self.order);
        for &id in self.order.iter().filter(|&&id| id >= oldest) {
            let sources: Sources = self.graph.sources(id).iter().map(|&source| new.get(source)).collect();
            match change(self.graph, id, &sources) {
                Some(changed) => new.set(id, changed),
                None if sources.as_slice() == self.graph.sources(id) => {}
                None => new.set(id, loops::rescoped(self.graph, id, &sources)),
            }
        }
        new.get(self.body)
    }
}

/// Short forms for heuristics.
impl Scheduler<'_> {
    /// The most points that an axis can have.
    pub fn extent(&self, axis: u32) -> u64 {
        self.range(axis).map_or(0, |range| crate::lower::analysis::extent(self.graph, range))
    }

    /// Splits an axis, and returns the new inner one.
    pub fn split(&mut self, axis: u32, factor: u64, tail: Tail) -> Result<u32> {
        self.apply(Step::Split(axis, factor.try_into().unwrap_or(u32::MAX), tail)).map(|()| self.next_axis - 1)
    }

    /// Splits off an inner axis of this kind, and returns it.
    pub fn split_as(&mut self, axis: u32, factor: u64, tail: Tail, kind: AxisKind) -> Result<u32> {
        let inner = self.split(axis, factor, tail)?;
        self.apply(Step::Mark(inner, kind)).map(|()| inner)
    }

    /// Stages or hoists a value, and returns the axes of the loops that compute it.
    pub(super) fn stage(&mut self, site: Site, dimensions: Vec<Dimension>, hoists: bool) -> Result<Vec<u32>> {
        let first = self.next_axis;
        self.apply(if hoists { Step::Hoist(site, dimensions) } else { Step::Stage(site, dimensions) })?;
        Ok((first..self.next_axis).collect())
    }

    /// Puts the axes in this order, unless they are in it already.
    pub(super) fn reorder(&mut self, axes: &[u32]) -> Result<()> {
        let Some(&first) = axes.first() else { return Ok(()) };
        let now = self.axes_of(self.closer(first)?);
        if now.iter().filter(|axis| axes.contains(axis)).eq(axes) {
            Ok(())
        } else {
            self.apply(Step::Reorder(axes.to_vec()))
        }
    }

    pub(super) fn axes_of(&self, closer: Id) -> Vec<u32> {
        self.graph.sources(closer)[1..].iter().map(|&range| number(self.graph, range)).collect()
    }
}

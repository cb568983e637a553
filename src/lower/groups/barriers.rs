//! Where the items of a work group must wait for each other.
//!
//! A barrier stands before a phase, a loop or a lone access only if that conflicts with what was touched since the last
//! one. It lists what came before it, and the accesses that follow are put `after` it, so no later rewrite can move it.

use std::ops::Range;

use super::phases;
use crate::error::Result;
use crate::lower::analysis::{extent, kind};
use crate::uop::{Access, Arg, AxisKind, Graph, Id, IdMap, IdSet, Nest, Op, Sources, Space, StepKind};

/// An access that another item could notice.
#[derive(Clone, Copy)]
struct Touch {
    step: usize,
    memory: Id,
    writes: bool,
}

#[derive(Default)]
struct Barrier {
    /// The range of its loop, and what it follows there.
    earlier: Sources,
    previous: Option<usize>,
    is_needed: bool,
}

/// A loop that all items run, or the kernel.
#[derive(Default)]
struct Scope {
    range: Option<Id>,
    /// The barrier that would part its points, and the last one so far.
    entry: usize,
    last: usize,
    /// What has run since the last barrier, and what that has touched.
    units: Sources,
    unsettled: Vec<Touch>,
    /// What was touched before the first barrier, once there is one.
    head: Option<Vec<Touch>>,
}

fn conflict(earlier: &[Touch], later: &[Touch]) -> bool {
    later.iter().any(|later| earlier.iter().any(|touch| touch.memory == later.memory && (touch.writes || later.writes)))
}

impl Scope {
    fn note(&mut self, touches: &[Touch], unit: Option<Id>) {
        self.unsettled.extend(touches);
        self.unsettled.sort_unstable_by_key(|touch| (touch.memory, !touch.writes));
        self.unsettled.dedup_by_key(|touch| touch.memory);
        self.units.extend(unit.filter(|_| !touches.is_empty()));
    }

    /// Whether what one point leaves unsettled can meet the start of the next.
    fn carries(&self, graph: &Graph, touches: &[Touch]) -> bool {
        let Some(range) = self.range.filter(|&range| extent(graph, range) > 1) else { return false };
        let is_read = |written: &&Touch| touches.iter().any(|touch| !touch.writes && touch.memory == written.memory);
        match (kind(graph, range), &self.head) {
            (AxisKind::Thread, _) => false,
            (_, Some(head)) => conflict(&self.unsettled, head),
            (AxisKind::Serial, None) => conflict(&self.unsettled, &self.unsettled),
            // Points that run in any order may also write in any order.
            _ => self.unsettled.iter().filter(|touch| touch.writes).any(|touch| is_read(&touch)),
        }
    }
}

/// The barriers, and the last one before each access.
fn plan(graph: &Graph, nest: &Nest, touches: &[Touch]) -> (Vec<Barrier>, IdMap<usize>) {
    let (steps, mut ends) = (nest.steps(), Vec::from_iter(0..nest.steps().len()));
    for (position, step) in steps.iter().enumerate() {
        if step.kind() == StepKind::Close || (step.kind() == StepKind::Compute && graph.enclosed(step.node()).is_some())
        {
            ends[step.inputs()[0] as usize] = position;
        }
    }
    let within = |steps: Range<usize>| {
        let [first, end] = [steps.start, steps.end].map(|edge| touches.partition_point(|touch| touch.step < edge));
        &touches[first..end]
    };
    let (mut barriers, mut follows) = (vec![Barrier::default()], IdMap::default());
    let (mut scope, mut outer, mut position) = (Scope::default(), Vec::new(), 0);
    while let Some(step) = steps.get(position) {
        let (node, own) = (step.node(), within(position..ends[position] + 1));
        if conflict(&scope.unsettled, own) {
            let earlier = scope.range.into_iter().chain(scope.units.drain(..)).collect();
            barriers.push(Barrier { earlier, previous: Some(scope.last), is_needed: true });
            scope.last = barriers.len() - 1;
            scope.head.get_or_insert(std::mem::take(&mut scope.unsettled));
        }
        match step.kind() {
            StepKind::Open if kind(graph, node) != AxisKind::Item => {
                barriers.push(Barrier { earlier: [node][..].into(), previous: Some(scope.last), is_needed: false });
                let entry = barriers.len() - 1;
                outer.push(std::mem::replace(
                    &mut scope,
                    Scope { range: Some(node), entry, last: entry, ..Scope::default() },
                ));
            }
            StepKind::Close => {
                let (open, inner) =
                    (step.inputs()[0] as usize, std::mem::replace(&mut scope, outer.pop().unwrap_or_default()));
                barriers[inner.entry].is_needed = inner.carries(graph, within(open..position));
                // What the loop touches first still counts for a loop around it.
                let head = inner.head.filter(|_| scope.head.is_none() && scope.range.is_some());
                scope.note(&[inner.unsettled, head.unwrap_or_default()].concat(), nest.closer(open));
            }
            kind => {
                own.iter().for_each(|touch| _ = follows.entry(steps[touch.step].node()).or_insert(scope.last));
                scope.note(own, if kind == StepKind::Open { nest.closer(position) } else { Some(node) });
                position = ends[position];
            }
        }
        position += 1;
    }
    (barriers, follows)
}

/// The body with its barriers, and with every local that the items share in [`Space::Shared`]. One that is there
/// already has its barriers. With more than `most_groups` groups, one group's turn can follow another's.
pub(crate) fn place_barriers(graph: &mut Graph, body: Id, params: &[(Id, Access)], most_groups: u64) -> Result<Id> {
    // Most kernels share nothing, or only what has its barriers, and need not be put in order to see that.
    let may_conflict = |id: Id| match graph.op(id) {
        Op::Local => graph.space(id).is_none(),
        Op::After => graph.op(graph.storage(id)) == Op::Param,
        Op::Range => {
            kind(graph, id) == AxisKind::Thread && extent(graph, id) > most_groups && graph.may_have(&[Op::Local])
        }
        _ => false,
    };
    if params.iter().all(|&(_, access)| access != Access::ReadWrite)
        && !graph.postorder(body).into_iter().any(may_conflict)
    {
        return Ok(body);
    }
    let nest = Nest::new(graph, body)?;
    let (steps, phases) = (nest.steps(), phases(graph, &nest));
    let is_groups = |&(step, phase): &(&crate::uop::NestStep, &Option<usize>)| {
        graph.op(step.node()) == Op::Local && phase.is_none() && graph.space(step.node()) != Some(Space::Registers)
    };
    let locals: IdSet = steps.iter().zip(&phases).filter(is_groups).map(|(step, _)| step.node()).collect();
    let is_watched = |graph: &Graph, view: Id| match params.iter().find(|&&(param, _)| param == graph.storage(view)) {
        Some(&(param, access)) => access == Access::ReadWrite || (access == Access::Write && view != param),
        None => locals.contains(&graph.storage(view)) && graph.space(view).is_none(),
    };
    let computed = || steps.iter().enumerate().filter(|(_, step)| step.kind() == StepKind::Compute);
    let views = |(step, own): (usize, &crate::uop::NestStep)| {
        let (sources, accesses) = (graph.sources(own.node()), graph.accesses(own.node()));
        accesses.into_iter().map(move |(at, access)| (step, sources[at], access != Access::Read))
    };
    let watched: IdSet =
        computed().flat_map(views).filter(|view| is_watched(graph, view.1)).map(|view| graph.storage(view.1)).collect();
    let touches =
        computed().flat_map(views).map(|(step, view, writes)| Touch { step, memory: graph.storage(view), writes });
    let touches: Vec<Touch> = touches.filter(|touch| watched.contains(&touch.memory)).collect();
    let (barriers, follows) = plan(graph, &nest, &touches);
    if locals.is_empty() && barriers.iter().all(|barrier| !barrier.is_needed) {
        return Ok(body);
    }
    let mut rebuilder = Rebuilder { graph, locals: &locals, watched, follows, made: Vec::new(), new: IdMap::default() };
    for Barrier { earlier, previous, is_needed } in barriers {
        let mut made = previous.and_then(|previous| rebuilder.made[previous]);
        if is_needed {
            let sources: Sources = earlier.into_iter().map(|id| rebuilder.rebuild(id)).chain(made).collect();
            made = Some(rebuilder.graph.apply(Op::Barrier, &sources));
        }
        rebuilder.made.push(made);
    }
    let mut body = rebuilder.rebuild(body);
    if let (Op::End, &[_, groups, ..]) = (graph.op(body), graph.sources(body))
        && kind(graph, groups) == AxisKind::Thread
        && extent(graph, groups) > most_groups
        && !locals.is_empty()
    {
        let turn = graph.end(graph.sources(body)[0], &Sources::from_slice(&graph.sources(body)[2..]));
        let turn = graph.apply(Op::Barrier, &[turn, groups]);
        body = graph.end(turn, &[groups]);
    }
    graph.take_error().map(|()| body)
}

struct Rebuilder<'a> {
    graph: &'a mut Graph,
    locals: &'a IdSet,
    watched: IdSet,
    follows: IdMap<usize>,
    /// For each planned barrier its node, or that of the last one before it that is needed.
    made: Vec<Option<Id>>,
    new: IdMap<Id>,
}

impl Rebuilder<'_> {
    fn rebuild(&mut self, root: Id) -> Id {
        let graph = &mut *self.graph;
        for id in graph.postorder_where(root, |id| !self.new.contains_key(&id)) {
            let mut sources: Sources = graph.sources(id).iter().map(|source| self.new[source]).collect();
            if let Some(barrier) = self.follows.get(&id).and_then(|&barrier| *self.made.get(barrier)?) {
                for (at, _) in graph.accesses(id) {
                    if self.watched.contains(&graph.storage(graph.sources(id)[at])) {
                        sources[at] = behind(graph, sources[at], barrier);
                    }
                }
            }
            let node = match graph.slot(id).filter(|_| self.locals.contains(&id)) {
                Some(slot) => graph.node(
                    Op::Local,
                    graph.dtype(id),
                    &sources,
                    Arg::local(slot, graph.size(id), Some(Space::Shared)),
                ),
                None => graph.with_sources(id, &sources),
            };
            self.new.insert(id, node);
        }
        self.new[&root]
    }
}

/// Memory, or a tile of it, once a barrier is passed.
fn behind(graph: &mut Graph, view: Id, barrier: Id) -> Id {
    if graph.op(view).is_memory() {
        return graph.apply(Op::After, &[view, barrier]);
    }
    let memory = graph.apply(Op::After, &[graph.sources(view)[0], barrier]);
    graph.with_source(view, 0, memory)
}

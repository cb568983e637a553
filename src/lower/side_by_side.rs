//! Independent kernels in one launch: the pieces of a concatenation, or the many small updates of an optimiser.

use super::analysis::{
    Contraction, Linear, LoopNest, closed, extent, fixed_count, is_unscheduled, kind, minimum, points,
};
use super::calls::{Call, Calls, Entry, move_slots, positions};
use super::kernel_name::KernelName;
use super::loops::{fresh_copy, substitute};
use super::pipeline::Devices;
use super::{Target, arguments, launch};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::{AxisKind, Bounds, Graph, Id, IdMap, Op, Sources};

/// Kernels in one launch. More would make it slow to compile.
const MOST_PARTS: usize = 48;
/// Points up to which a kernel's launch counts beside its work: on cores, and on work groups.
const SMALL: [u64; 2] = [1 << 16, 1 << 20];
/// Points that one task should have, so that finding its kernel costs little.
const TASK_POINTS: u64 = 1 << 12;
/// Terms from which a reduction may get locals, or a kernel of its own.
const LONG_REDUCTION: u64 = 16;

/// A plain nest with no long reduction, and its number of points.
fn simple(graph: &Graph, body: Id) -> Option<(Id, u64)> {
    let LoopNest { store, ranges, nodes, .. } = LoopNest::of(graph, body)?;
    let is_simple = |&id: &Id| match graph.op(id) {
        Op::Range => fixed_count(graph, id).is_some() && is_unscheduled(graph, id),
        Op::Reduce => points(graph, &closed(graph, id)) < LONG_REDUCTION && Contraction::proper(graph, id).is_none(),
        // A load that no loop holds would run in every task, also while another task writes its element.
        Op::Load if graph.sources(id)[0] == graph.sources(store)[0] => !graph.open_ranges(id).is_empty(),
        Op::Load | Op::Store => graph.op(graph.sources(id)[0]) == Op::Param,
        _ => is_unscheduled(graph, id),
    };
    (nodes.len() <= 128 && nodes.iter().chain(&ranges).all(is_simple)).then(|| (store, points(graph, &ranges)))
}

/// Whether two stores are seen to reach different elements: by their ends, or by those within each row of some length.
fn are_disjoint(graph: &Graph, stores: [Id; 2]) -> bool {
    let [Some(a), Some(b)] = stores.map(|store| Linear::exact(graph, graph.sources(store)[1])) else { return false };
    let are_apart = |[a, b]: [Bounds; 2]| a.max() < b.min() || b.max() < a.min();
    are_apart([&a, &b].map(|index| index.bounds(graph)))
        || a.terms.iter().filter(|term| term.1 > 1).any(|&(_, row)| {
            let within = [&a, &b].map(|index| index.split(row).1.bounds(graph));
            within.iter().all(|own| own.within(Bounds::new(0, (row - 1).into()))) && are_apart(within)
        })
}

/// Calls that can run in any order.
#[derive(Default)]
struct Run {
    calls: Vec<Call>,
    /// For each whole buffer that they use: whether they read it, and their stores with the buffers that those name.
    uses: IdMap<(bool, Vec<(Id, Id)>)>,
    shares_a_result: bool,
    has_large: bool,
}

impl Run {
    fn add(&mut self, graph: &Graph, call: &Call, store: Id, is_large: bool) -> bool {
        let written = graph.slot(graph.sources(store)[0]).map_or(call.body, |slot| call.args[slot as usize]);
        let updates = graph
            .postorder(store)
            .iter()
            .any(|&id| id != store && graph.sources(id).contains(&graph.sources(store)[0]));
        let reads =
            || call.args.iter().filter(|&&buffer| buffer != written || updates).map(|&buffer| graph.storage(buffer));
        let known = |buffer: Id| self.uses.get(&graph.storage(buffer));
        let is_apart = |&(other, buffer): &(Id, Id)| buffer == written && are_disjoint(graph, [store, other]);
        let is_free = reads().all(|buffer| known(buffer).is_none_or(|(_, stores)| stores.is_empty()))
            && known(written).is_none_or(|(is_read, stores)| !is_read && stores.iter().all(is_apart));
        let shares = known(written).is_some();
        // A large kernel gains only from its siblings, which would otherwise wait for it.
        if !is_free || (!self.calls.is_empty() && (is_large || self.has_large) && !shares) {
            return false;
        }
        reads().for_each(|buffer| self.uses.entry(buffer).or_default().0 = true);
        self.uses.entry(graph.storage(written)).or_default().1.push((store, written));
        (self.shares_a_result, self.has_large) = (self.shares_a_result || shares, self.has_large || is_large);
        self.calls.push(call.clone());
        true
    }

    fn finish(self, calls: &mut Calls) {
        if self.calls.len() < if self.shares_a_result { 2 } else { 3 } {
            return calls.entries.extend(self.calls.into_iter().map(Entry::Call));
        }
        let (graph, mut args) = (&mut calls.graph, Sources::new());
        let moved = |call: &Call| {
            let slots = positions(&mut args, &call.args);
            move_slots(graph, call.body, |slot| slots[slot as usize])
        };
        let parts: Vec<Id> = self.calls.iter().map(moved).collect();
        let (body, first) = (calls.graph.apply(Op::Group, &parts), self.calls[0].name.clone());
        let name = self.calls[1..].iter().fold(first, |name, call| KernelName::joined(&name, &call.name));
        calls.side_by_side.insert(body);
        calls.entries.push(Entry::Call(Call { name, body, args }));
    }
}

/// Makes one call of each run of small independent ones, whose body is a group of theirs.
pub(super) fn gather(calls: &mut Calls, devices: &Devices) {
    let (mut run, mut known, mut device) = (Run::default(), IdMap::default(), 0);
    for entry in std::mem::take(&mut calls.entries) {
        let graph = &calls.graph;
        let part = if let Entry::Call(call) = &entry { Some(call) } else { None }.and_then(|call| {
            let (store, points) = (*known.entry(call.body).or_insert_with(|| simple(graph, call.body)))?;
            let target = &devices.passes(graph, call).target;
            let is_once = calls.is_fixed(call.args[graph.slot(graph.sources(store)[0])? as usize]);
            let is_large = points > SMALL[usize::from(target.work_group_items() > 1)];
            let room = arguments::room(graph, call.body, target.most_arguments().min(256)) / 2;
            (target.has_threads() && target.heuristic().is_none() && !is_once).then_some((call, store, is_large, room))
        });
        let Some((call, store, is_large, room)) = part else {
            std::mem::take(&mut run).finish(calls);
            calls.entries.push(entry);
            continue;
        };
        let is_elsewhere = std::mem::replace(&mut device, devices.position(graph, call)) != device;
        let buffers = run.calls.iter().map(|call| call.args.len()).sum::<usize>() + call.args.len();
        if is_elsewhere || run.calls.len() == MOST_PARTS || buffers > room || !run.add(graph, call, store, is_large) {
            std::mem::take(&mut run).finish(calls);
            run.add(&calls.graph, call, store, is_large);
        }
    }
    run.finish(calls);
}

/// A scheduled kernel as tasks that are numbered from 0.
struct Part {
    /// What one point of `thread` runs, and how many of those a task takes.
    statement: Id,
    thread: Option<Id>,
    chunk: u64,
    tasks: u64,
}

impl Part {
    fn of(graph: &mut Graph, scheduled: Id, target: &Target) -> Result<Self> {
        let copy = fresh_copy(graph, scheduled);
        let flat = launch::flatten(graph, copy)?;
        let ranges = if graph.op(flat) == Op::End { closed(graph, flat) } else { Sources::new() };
        let Some(&thread) = ranges.first().filter(|&&range| kind(graph, range) == AxisKind::Thread) else {
            return Ok(Self { statement: flat, thread: None, chunk: 1, tasks: 1 });
        };
        let is_on_cores = target.work_group_items() == 1;
        let chunk = if is_on_cores { TASK_POINTS.div_ceil(points(graph, &ranges[1..]).max(1)) } else { 1 };
        let statement = graph.end(graph.sources(flat)[0], &ranges[1..]);
        Ok(Self { statement, thread: Some(thread), chunk, tasks: extent(graph, thread).div_ceil(chunk) })
    }

    /// Its task of this number.
    fn at(&self, graph: &mut Graph, task: Id) -> Option<Id> {
        let Some(thread) = self.thread else { return Some(self.statement) };
        let (task, last) = (graph.apply_int(Op::Max, task, 0), graph.index(self.tasks as i64 - 1));
        let (task, total) = (minimum(graph, task, last), graph.index(extent(graph, thread) as i64));
        let first = graph.apply_int(Op::Mul, task, self.chunk);
        if self.chunk == 1 {
            return substitute(graph, self.statement, &[(thread, task)]);
        }
        let (left, chunk) = (graph.apply(Op::Sub, &[total, first]), graph.index(self.chunk as i64));
        let count = minimum(graph, chunk, left);
        let within = graph.range(count, AxisKind::Loop);
        let (position, last) = (graph.apply(Op::Add, &[first, within]), graph.apply_int(Op::Add, total, -1));
        let position = minimum(graph, position, last);
        let statement = substitute(graph, self.statement, &[(thread, position)])?;
        Some(graph.end(statement, &[within]))
    }
}

/// Runs the part that a task belongs to, by halves. A loop of one point or none is a branch.
fn dispatch(graph: &mut Graph, parts: &[Part], task: Id, first: u64) -> Option<Id> {
    let (low, high) = parts.split_at(parts.len() / 2);
    let middle = first + low.iter().map(|part| part.tasks).sum::<u64>();
    let (is_low, [none, one]) = (graph.apply_int(Op::Lt, task, middle), [0, 1].map(|count| graph.index(count)));
    let mut branch = |parts: &[Part], first: u64, counts: [Id; 2]| {
        let count = graph.apply(Op::Where, &[is_low, counts[0], counts[1]]);
        let taken = graph.range(count, AxisKind::Loop);
        // A value that depends on the branch stays inside it.
        let task = graph.apply(Op::Add, &[task, taken]);
        let own = graph.apply_int(Op::Add, task, -i128::from(first));
        let statement = if let [only] = parts { only.at(graph, own)? } else { dispatch(graph, parts, task, first)? };
        Some(graph.end(statement, &[taken]))
    };
    let branches = [branch(low, first, [one, none])?, branch(high, middle, [none, one])?];
    Some(graph.apply(Op::Group, &branches))
}

/// One body for several that have their schedules.
pub(super) fn join(graph: &mut Graph, scheduled: &[Id], work: u64, target: &Target) -> Result<Id> {
    let parts: Vec<Part> = scheduled.iter().map(|&body| Part::of(graph, body, target)).collect::<Result<_>>()?;
    if target.work_group_items() == 1 && work < SMALL[0] && parts.iter().all(|part| part.thread.is_none()) {
        return Ok(graph.apply(Op::Group, &parts.iter().map(|part| part.statement).collect::<Vec<_>>()));
    }
    let tasks = graph.index(parts.iter().map(|part| part.tasks).sum::<u64>() as i64);
    let task = graph.range(tasks, AxisKind::Thread);
    let all = dispatch(graph, &parts, task, 0)
        .ok_or_else(|| Error::new(ErrorKind::Schedule, "a loop reuses a thread axis"))?;
    Ok(graph.end(all, &[task]))
}

//! Nests that memory bounds: wide coalesced accesses, transposes in registers, and long reductions that several items share.

use super::Launch;
use super::group::{Group, Point, Space, WARP};
use super::next_row::Run;
use super::plan::Sharing;
use crate::error::{Result, ensure};
use crate::lower::Target;
use crate::lower::analysis::{
    by_stride, closed, extent, fixed_count, kind, loads_under, nodes_under, outer_reductions, points, read_stride,
    stride,
};
use crate::lower::loops::row_major;
use crate::uop::{AxisKind, DType, Graph, Id, Op, Sources, scalar};

/// Vectors of a fused row that an item takes with no loop, so that they can stay in its registers.
const MOST_UNROLLED: u64 = 8;
/// Terms from which several items can share a reduction.
pub(super) const SHORTEST_FOLDING: u64 = 16;
/// Reductions of one nest that its items share.
pub(super) const MOST_FOLDS: usize = 8;
/// Points of a window that an item unrolls.
pub(super) const MOST_TAPS: u64 = 15;
/// Results that a transpose may make of each element, as it does the parts of an `f32`.
const MOST_COPIES: u64 = 4;
/// Results from which vectors are worth the items that they cost a nest with reductions.
const MANY_RESULTS: u64 = 1 << 18;
/// The same within a fused row.
const MANY_IN_ROW: u64 = 1024;
/// The stride from which a result of a fused row reads whole vectors of its own. Lanes of such results would only move
/// the loads of neighbouring items further apart.
const OWN_RUN: i64 = 8;

/// The lanes of a vector of the widest element that is loaded or stored consecutively along the range.
fn lanes_along(graph: &Graph, target: &Target, root: Id, range: Id) -> u64 {
    if nodes_under(graph, root)
        .iter()
        .any(|&id| matches!(graph.op(id), Op::Custom | Op::Range) && id != range && graph.depends_on(id, range))
    {
        return 1;
    }
    let accesses = loads_under(graph, root).chain((graph.op(root) == Op::Store).then_some(root));
    let consecutive = accesses.filter(|&access| stride(graph, access, range) == Some(1));
    let widest = consecutive.map(|access| graph.dtype(graph.sources(access)[0]).bytes() as u64).max();
    widest.map_or(1, |bytes| (target.vector_bytes().min(16) / bytes).max(1))
}

/// A reduction that is long enough for several items, and the way through it that reads memory in order.
pub(super) struct Folding {
    pub reduce: Id,
    pub depth: Space,
    /// Its other ranges, which each item unrolls.
    picking: Sources,
    pub results: Space,
    /// The other ranges of the results, which each item unrolls too.
    pub taps: Sources,
    /// Whether neighbours in memory belong to one result, rather than to neighbouring results.
    pub is_along: bool,
}

impl Folding {
    /// That of the longest reduction.
    pub fn of(graph: &Graph, target: &Target, store: Id, results: &[Id]) -> Option<Self> {
        Self::all(graph, target, store, results).into_iter().next()
    }

    /// The longest first.
    pub fn all(graph: &Graph, target: &Target, store: Id, results: &[Id]) -> Vec<Self> {
        let length = |reduce: &Id| points(graph, &graph.sources(*reduce)[1..]);
        let is_plain = |reduce: &Id| {
            let ranges = closed(graph, *reduce);
            let is_apart = |range: Id| ranges.iter().all(|&other| other == range || !graph.depends_on(range, other));
            length(reduce) >= SHORTEST_FOLDING
                && ranges.iter().all(|&range| kind(graph, range) == AxisKind::Loop && is_apart(range))
        };
        let mut all: Sources = outer_reductions(graph, store).into_iter().filter(is_plain).collect();
        all.sort_by_key(length);
        all.into_iter().rev().filter_map(|reduce| Self::at(graph, target, reduce, results)).collect()
    }

    /// Whether the items have the same roles in both.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.is_along, self.results.lanes, &self.taps) == (other.is_along, other.results.lanes, &other.taps)
    }

    fn at(graph: &Graph, target: &Target, reduce: Id, results: &[Id]) -> Option<Self> {
        let (value, mut ranges) = (graph.sources(reduce)[0], closed(graph, reduce));
        let heaviest =
            loads_under(graph, value).max_by_key(|&load| points(graph, graph.open_ranges(load))).unwrap_or(value);
        // What an item loads once serves all points of a short range that only picks a part of it.
        let picks =
            |range: Id| fixed_count(graph, range).is_some_and(|count| count <= 8) && !graph.depends_on(heaviest, range);
        let (picking, others): (Sources, Sources) = ranges.iter().copied().partition(|&range| picks(range));
        let picking = if others.is_empty() || points(graph, &picking) > 8 { Sources::new() } else { picking };
        ranges.retain(|range| !picking.contains(range));
        ranges.sort_by_key(|&range| std::cmp::Reverse(read_stride(graph, heaviest, range)));
        let taps = taps_of_results(graph, value, heaviest, &ranges, results);
        let mut results: Sources = results.iter().copied().filter(|range| !taps.contains(range)).collect();
        if !taps.is_empty() {
            results.sort_by_key(|&range| std::cmp::Reverse(read_stride(graph, heaviest, range)));
        }
        let (last, beside) = (*ranges.last()?, results.last().copied());
        let is_along =
            beside.is_none_or(|beside| read_stride(graph, heaviest, last) < read_stride(graph, heaviest, beside));
        let is_ragged = |range: &Id| ranges.iter().any(|&own| own != *range && graph.depends_on(own, *range));
        let lanes = |range: Option<Id>| {
            range.filter(|range| !is_ragged(range)).map_or(1, |range| lanes_along(graph, target, value, range))
        };
        let deep_lanes = match lanes(is_along.then_some(last)) {
            1 => 1,
            some => some.max(lanes_along(graph, target, heaviest, last)),
        };
        // Results that read the same lines, as those of a few rows do a matrix, are folded side by side.
        results.sort_by_key(|&range| is_along && !graph.depends_on(heaviest, range) && extent(graph, range) < 8);
        Some(Self {
            reduce,
            depth: Space::widest(graph, &ranges, deep_lanes),
            picking,
            results: Space::widest(graph, &results, lanes(beside.filter(|_| !is_along))),
            taps,
            is_along,
        })
    }

    /// The results that an item folds at once.
    fn width(&self, graph: &Graph) -> u64 {
        self.results.lanes * points(graph, &self.taps)
    }
}

/// The ranges of the results that slide a window along the depth, as a filter's do in its gradient, nearest first. The
/// results of those share all that they read.
fn taps_of_results(graph: &Graph, term: Id, heaviest: Id, depth: &[Id], results: &[Id]) -> Sources {
    let slides = |&tap: &Id| {
        let step = stride(graph, heaviest, tap).unwrap_or(0);
        let is_near = |&along: &Id| {
            extent(graph, along) > extent(graph, tap)
                && stride(graph, heaviest, along).is_some_and(|own| [step, 2 * step].contains(&own))
        };
        let is_shared = |load: Id| !graph.depends_on(load, tap) && depth.iter().all(|&own| graph.depends_on(load, own));
        let is_even = fixed_count(graph, tap).is_some() && depth.iter().all(|&own| !graph.depends_on(own, tap));
        is_even && step != 0 && depth.iter().any(is_near) && loads_under(graph, term).any(is_shared)
    };
    let mut taps: Sources = results.iter().copied().filter(slides).collect();
    taps.sort_by_key(|&tap| read_stride(graph, heaviest, tap));
    while points(graph, &taps) > MOST_TAPS {
        taps.pop();
    }
    taps
}

/// For a store along the last range, the position of another along which a large load is consecutive instead.
pub(super) fn transposed_axis(graph: &Graph, store: Id, ranges: &[Id]) -> Option<(usize, Id)> {
    let (&last, others) = ranges.split_last().filter(|&(&last, _)| extent(graph, last) >= 16)?;
    let is_far = |&load: &Id| {
        let unread: Sources =
            graph.open_ranges(store).iter().copied().filter(|&range| !graph.depends_on(load, range)).collect();
        stride(graph, load, last).is_some_and(|stride| stride.unsigned_abs() >= 8)
            && graph.open_ranges(load).iter().all(|&range| graph.depends_on(store, range))
            && unread.iter().all(|&range| ranges.contains(&range) && fixed_count(graph, range).is_some())
            && points(graph, &unread) <= MOST_COPIES
    };
    loads_under(graph, store).filter(is_far).find_map(|load| {
        let position =
            others.iter().position(|&range| stride(graph, load, range) == Some(1) && extent(graph, range) >= 8)?;
        Some((position, load))
    })
}

/// The results of a nest, in vectors where that pays.
pub(super) fn result_space(graph: &Graph, target: &Target, store: Id, ranges: &[Id]) -> Space {
    let varies = |reduce: Id| ranges.iter().any(|&range| graph.depends_on(reduce, range));
    let has_room = !outer_reductions(graph, store).into_iter().any(varies)
        || (points(graph, graph.open_ranges(store)) >= MANY_RESULTS && points(graph, ranges) >= MANY_IN_ROW);
    Space::widest(
        graph,
        ranges,
        ranges.last().filter(|_| has_room).map_or(1, |&last| lanes_along(graph, target, store, last)),
    )
}

impl Group<'_, '_> {
    pub fn share(&mut self, nest: &Launch, sharing: Sharing) -> Result<Id> {
        let Sharing { items, slices, unroll, persistent } = sharing;
        ensure!(unroll <= 32, Schedule, "at most 32 vectors can be under way");
        if !nest.stages.is_empty() {
            return self.share_stages(nest, unroll, persistent);
        }
        let are_powers = items.is_power_of_two() && slices.is_power_of_two() && slices <= items;
        ensure!(are_powers, Schedule, "the group and its slices must have a power of two of items");
        let (graph, target) = (self.read(), self.scheduler.target());
        let body = match (
            Folding::of(graph, target, nest.store, &nest.ranges),
            transposed_axis(graph, nest.store, &nest.ranges),
        ) {
            (Some(folding), _) if slices > 1 => {
                let runs = self.runs(&folding.results);
                let groups = self.rounded_up(runs, items / slices);
                let group = self.launch(groups);
                self.fold_cooperatively(nest.store, &folding, group, slices, unroll)?
            }
            (_, Some(across)) if slices >= 8 && items >= 4 * slices => self.transpose(nest, across, slices)?,
            _ => {
                let space = result_space(graph, target, nest.store, &nest.ranges);
                let runs = self.runs(&space);
                let groups = self.rounded_up(runs, items * unroll);
                let group = self.launch(groups);
                self.map(nest.store, &space, group, unroll)?
            }
        };
        Ok(self.finish(body))
    }

    /// A phase that stores block `block` of the results, `unroll` runs for each item.
    fn map(&mut self, store: Id, space: &Space, block: Id, unroll: u64) -> Result<Id> {
        let (item, copy, lane) =
            (self.item(), self.range(unroll, AxisKind::Unroll), self.range(space.lanes, AxisKind::Vector));
        let run = self.sum(&[(block, unroll * self.items), (copy, self.items), (item, 1)], 0);
        let point = self.locate(space, run, Some(lane));
        let store = self.store_at(store, &point, &[])?;
        let own_loop =
            (kind(self.read(), block) == AxisKind::Loop && self.read().op(block) == Op::Range).then_some(block);
        Ok(self.end(&[store], &[item].into_iter().chain(own_loop).chain([copy, lane]).collect::<Sources>()))
    }

    /// Each item moves a square of vectors where sizes allow, and a warp reads and writes whole sectors.
    fn transpose(&mut self, nest: &Launch, (position, load): (usize, Id), side: u64) -> Result<Id> {
        let (graph, mut rest) = (self.read(), nest.ranges.clone());
        let (read, written) = (rest.remove(position), rest.pop().unwrap_or(load));
        let along = Space::widest(graph, &[written], lanes_along(graph, self.scheduler.target(), nest.store, written));
        let is_square =
            graph.gate(load).is_none() && fixed_count(graph, read).is_some_and(|count| count % along.lanes as i64 == 0);
        let mut across = Space::new(&[read], if is_square { along.lanes } else { 1 });
        let (mut rest, copies): (Sources, Sources) = rest.into_iter().partition(|&range| graph.depends_on(load, range));
        // Short rows would leave items idle, on either side.
        let side = side.min(along.most_runs(graph).next_power_of_two().max(4));
        let sides = [side, self.items / side];
        if !across.most_runs(graph).is_multiple_of(sides[1]) && across.most_runs(graph) < 8 * sides[1] {
            across.ranges.insert_many(0, rest.drain(..));
        }
        let (rest, in_warp) =
            (Space::new(&rest, 1), if across.lanes * 4 >= along.lanes && along.lanes > 1 { side.min(8) } else { 4 });
        let [wide, high] = [(&along, sides[0]), (&across, sides[1])].map(|(space, side)| {
            let runs = self.runs(space);
            let blocks = self.rounded_up(runs, side);
            self.launch(blocks)
        });
        let others = self.runs(&rest);
        let other = self.launch(others);
        self.scope.reverse();
        let (item, copy, lane) =
            (self.item(), self.range(across.lanes, AxisKind::Unroll), self.range(along.lanes, AxisKind::Vector));
        let in_warp = in_warp.max(WARP / sides[1]);
        let (warp, slice) = self.divide(item, WARP);
        let ((warp_y, warp_x), (y, x)) = (self.divide(warp, side / in_warp), self.divide(slice, in_warp));
        let x = self.sum(&[(wide, sides[0]), (warp_x, in_warp), (x, 1)], 0);
        let y = self.sum(&[(high, sides[1]), (warp_y, WARP / in_warp), (y, 1)], 0);
        let mut point = self
            .locate(&along, x, Some(lane))
            .and(&self.locate(&across, y, Some(copy)))
            .and(&self.locate(&rest, other, None));
        let unrolled = self.unrolled(&copies, &mut point);
        let store = self.store_at(nest.store, &point, &[])?;
        Ok(self.end(&[store], &[&[item, copy], &unrolled[..], &[lane]].concat()))
    }

    /// Has a point run over some ranges in copies of the code. Returns the ranges of those.
    fn unrolled(&mut self, ranges: &[Id], point: &mut Point) -> Sources {
        let own: Sources =
            ranges.iter().map(|&range| self.range(extent(self.read(), range), AxisKind::Unroll)).collect();
        point.pairs.extend(ranges.iter().copied().zip(own.iter().copied()));
        own
    }

    /// The run of results that an item works on among those of its group, and its slice of their reduction.
    fn role(&mut self, folding: &Folding, item: Id, slices: u64) -> (Id, Id) {
        if folding.is_along {
            return self.divide(item, slices);
        }
        let (slice, run) = self.divide(item, self.items / slices);
        (run, slice)
    }

    /// A result in the run of an item, its place among the item's, and the ranges over those.
    fn own_results(&mut self, folding: &Folding, run: Id, lane: Id) -> (Point, Id, Sources) {
        let mut point = self.locate(&folding.results, run, Some(lane));
        let mut ranges = self.unrolled(&folding.taps, &mut point);
        ranges.push(lane);
        let digits: Vec<(Id, u64)> = ranges.iter().map(|&range| (range, extent(self.read(), range))).collect();
        (point, row_major(self.graph(), &digits), ranges)
    }

    /// Has the items fold the results of block `block`. Returns the memory of the partial results, and how many of them
    /// each result has left: if that is 1, every item has the whole in its registers.
    fn partial_results(&mut self, folding: &Folding, block: Id, slices: u64, most_unrolled: u64) -> Result<(Id, u64)> {
        let Folding { reduce, depth, picking, results, is_along, .. } = folding;
        let (width, most_unrolled) =
            (folding.width(self.read()), most_unrolled.div_ceil(points(self.read(), &folding.taps)));
        let (fold, dtype) = (self.read().fold_op(*reduce).unwrap_or(Op::Add), self.read().dtype(*reduce));
        let dtype = if dtype.is_float() && dtype.bytes() < 4 { DType::F32 } else { dtype };
        let (results_at_once, lanes, turns) =
            (self.items / slices, results.lanes, depth.most_runs(self.read()).div_ceil(slices));
        let unroll = if turns <= most_unrolled {
            turns
        } else {
            (most_unrolled.div_ceil(2)..=most_unrolled).rfind(|unroll| turns % unroll == 0).unwrap_or(most_unrolled)
        };
        let runs = self.runs(depth);
        let turns = self.rounded_up(runs, slices * unroll);
        let (item, turn, copy) =
            (self.item(), self.range_to(turns, AxisKind::Loop), self.range(unroll, AxisKind::Unroll));
        let [lane, deep_lane] = [lanes, depth.lanes].map(|lanes| self.range(lanes, AxisKind::Vector));
        let (run, slice) = self.role(folding, item, slices);
        let (run, position) = (
            self.sum(&[(block, results_at_once), (run, 1)], 0),
            self.sum(&[(turn, unroll * slices), (copy, slices), (slice, 1)], 0),
        );
        let mut deep = self.locate(depth, position, Some(deep_lane));
        let parts = self.unrolled(picking, &mut deep);
        let term = self.at(self.read().sources(*reduce)[0], &deep)?;
        let term = self.graph().cast(term, dtype);
        let term = self.or_else(term, &deep.inside, scalar::identity(fold, dtype.scalar()));
        let partial = if self.read().const_int(turns) == Some(1) {
            self.graph().reduce(fold, term, &[&[turn, copy], &parts[..], &[deep_lane]].concat())
        } else {
            // A turn folds its own copies: an accumulator for each would take the registers that the loads need.
            let of_turn = self.graph().reduce(fold, term, &[&[copy], &parts[..]].concat());
            self.graph().reduce(fold, of_turn, &[turn, deep_lane])
        };
        // The count of a ragged reduction depends on the result too.
        let (result, index, ranges) = self.own_results(folding, run, lane);
        let partial = self.at(partial, &result)?;
        let local = self.registers(dtype, width);
        let own = self.of_item(local, item);
        let store = self.store(own, index, partial, &[]);
        let fill = self.end(&[store], &[&[item], &ranges[..]].concat());
        let mut memory = self.after(local, &[fill]);
        let warp = if self.scheduler.target().warps().is_some() && self.items.is_multiple_of(WARP) { WARP } else { 1 };
        let (first, end) = if *is_along { (1, slices.min(warp)) } else { (results_at_once, warp.max(results_at_once)) };
        memory = self.butterfly(memory, fold, end - first);
        let parts = slices / (end / first);
        if parts == 1 {
            return Ok((memory, 1));
        }
        let (shared, item) = (self.shared(dtype, parts * results_at_once * width), self.item());
        let (run, slice) = self.role(folding, item, slices);
        let ((part, in_part), value) = (self.divide(slice, end / first), self.own(memory, item));
        let (index, is_first) =
            (self.sum(&[(part, results_at_once * width), (run, width)], 0), self.by(Op::Lt, in_part, 1));
        let store = self.store(shared, index, value, &[is_first]);
        let fill = self.end(&[store], &[item]);
        Ok((self.after(shared, &[fill]), parts))
    }

    /// One result from its parts in shared memory.
    fn total(&mut self, reduce: Id, shared: Id, parts: u64, index: Id) -> Id {
        let part = self.range(parts, if parts <= WARP { AxisKind::Unroll } else { AxisKind::Loop });
        let index = self.sum(&[(part, self.read().size(shared) / parts), (index, 1)], 0);
        let (value, graph) = (self.load(shared, index, 1), self.graph());
        let total = graph.reduce(graph.fold_op(reduce).unwrap_or(Op::Add), value, &[part]);
        graph.cast(total, graph.dtype(reduce))
    }

    fn fold_cooperatively(&mut self, store: Id, folding: &Folding, block: Id, slices: u64, unroll: u64) -> Result<Id> {
        let (lanes, results) = (folding.results.lanes, [&folding.results.ranges[..], &folding.taps].concat());
        let (width, mut all) =
            (folding.width(self.read()), Folding::all(self.read(), self.scheduler.target(), store, &results));
        all.retain(|other| other.is_like(folding));
        all.truncate(MOST_FOLDS);
        let partials: Vec<(Id, u64)> =
            all.iter().map(|own| self.partial_results(own, block, slices, unroll)).collect::<Result<_>>()?;
        let (item, lane) = (self.item(), self.range(lanes, AxisKind::Vector));
        let ((run, slice), mut totals) = (self.role(folding, item, slices), Vec::new());
        let whole = self.sum(&[(block, self.items / slices), (run, 1)], 0);
        let (mut point, index, ranges) = self.own_results(folding, whole, lane);
        for (own, (memory, parts)) in all.iter().zip(partials) {
            let (memory, index) = match parts {
                1 => (self.of_item(memory, item), index),
                _ => (memory, self.sum(&[(run, width), (index, 1)], 0)),
            };
            totals.push((own.reduce, self.total(own.reduce, memory, parts, index)));
        }
        point.inside.push(self.by(Op::Lt, slice, 1));
        let store = self.store_at(store, &point, &totals)?;
        Ok(self.end(&[store], &[&[item], &ranges[..]].concat()))
    }

    /// A fused kernel: a group takes one row at a time, and its items share every stage.
    fn share_stages(&mut self, nest: &Launch, unroll: u64, persistent: Option<u64>) -> Result<Id> {
        ensure!(
            self.items.is_power_of_two() || self.items.is_multiple_of(WARP),
            Schedule,
            "the group has a broken warp"
        );
        let rows = Space::new(&nest.rows, 1);
        let groups = self.runs(&rows);
        let row = match persistent {
            Some(each) => self.launch_persistent(groups, each),
            None => self.launch(groups),
        };
        // A group that is alone leaves memory idle while it goes over its row again.
        let mut wanted = if persistent == Some(1) { self.next_row(nest, row)? } else { Vec::new() };
        let row = self.locate(&rows, row, None);
        let body = self.graph().end(nest.store, &nest.ranges);
        let body = self.at(body, &row)?;
        let mut new = crate::uop::IdMap::<Id>::default();
        // The value of each stage of one element, which every item computes for itself.
        let mut scalars = crate::uop::IdMap::<Id>::default();
        let is_own = |graph: &Graph, id: Id| graph.op(id) != Op::After || graph.op(graph.storage(id)) == Op::Local;
        for id in self.read().postorder_where(body, |id| is_own(self.read(), id)) {
            let sources: Sources =
                self.read().sources(id).iter().map(|source| *new.get(source).unwrap_or(source)).collect();
            let node = match (self.read().op(id), &sources[..]) {
                (Op::End, &[store, ref ranges @ ..]) => {
                    let (graph, memory) = (self.read(), self.read().sources(store)[0]);
                    let is_scalar = ranges.is_empty()
                        && graph.size(memory) == 1
                        && graph.gate(store).is_none()
                        && graph.const_int(graph.sources(store)[1]) == Some(0);
                    if is_scalar && id != body {
                        scalars.insert(memory, self.fold_together(graph.sources(store)[2], unroll, &mut wanted)?);
                    }
                    self.share_stage(store, ranges, unroll)?
                }
                (Op::Load, &[memory, index])
                    if self.read().const_int(index) == Some(0)
                        && scalars.contains_key(&self.read().storage(memory)) =>
                {
                    scalars[&self.read().storage(memory)]
                }
                _ => self.graph().with_sources(id, &sources),
            };
            new.insert(id, node);
        }
        Ok(self.finish(new[&body]))
    }

    /// A value that is the same for all items, with each long reduction shared among them. Once the first has read its
    /// terms, they ask for the runs that are `wanted`.
    fn fold_together(&mut self, value: Id, unroll: u64, wanted: &mut Vec<Run>) -> Result<Id> {
        let mut totals = Vec::new();
        for folding in Folding::all(self.read(), self.scheduler.target(), value, &[]) {
            totals.push((folding.reduce, self.whole_fold(&folding, unroll, &std::mem::take(wanted))?));
        }
        Ok(self.graph().replace(value, &totals))
    }

    fn whole_fold(&mut self, folding: &Folding, unroll: u64, wanted: &[Run]) -> Result<Id> {
        let zero = self.number(0);
        let (mut memory, parts) = self.partial_results(folding, zero, self.items, unroll)?;
        if parts == 1 {
            let (shared, item) = (self.shared(self.read().dtype(memory), 1), self.item());
            let (own, is_first) = (self.own(memory, item), self.by(Op::Lt, item, 1));
            let store = self.store(shared, zero, own, &[is_first]);
            let fill = self.end(&[store], &[item]);
            memory = self.after(shared, &[fill]);
        }
        if !wanted.is_empty() {
            let filled = self.read().sources(memory)[1];
            let asked = self.ask_for(wanted, filled);
            memory = self.after(memory, &[filled, asked]);
        }
        Ok(self.total(folding.reduce, memory, parts, zero))
    }

    fn share_stage(&mut self, store: Id, ranges: &[Id], unroll: u64) -> Result<Id> {
        let (graph, target, ranges) = (self.read(), self.scheduler.target(), by_stride(self.read(), store, ranges));
        if let Some(folding) = Folding::of(graph, target, store, &ranges).filter(|_| self.items.is_power_of_two()) {
            let (results, depth) = (folding.results.most_runs(graph), folding.depth.most_runs(graph));
            let least = if folding.is_along { 4 } else { 1 };
            let slices =
                (self.items / results.next_power_of_two()).max(least).min(depth.next_power_of_two()).min(self.items);
            if slices > 1 {
                let runs = self.runs(&folding.results);
                let blocks = self.rounded_up(runs, self.items / slices);
                let block = self.range_to(blocks, AxisKind::Loop);
                self.scope.push(block);
                let phase = self.fold_cooperatively(store, &folding, block, slices, unroll);
                self.scope.pop();
                return Ok(self.end(&[phase?], &[block]));
            }
        }
        let reads_runs = ranges.last().is_some_and(|&last| {
            loads_under(graph, store).any(|load| stride(graph, load, last).is_some_and(|step| step >= OWN_RUN))
        });
        let space = if reads_runs { Space::new(&ranges, 1) } else { result_space(graph, target, store, &ranges) };
        let (turns, runs) = (space.most_runs(self.read()).div_ceil(self.items), self.runs(&space));
        let unroll = match self.read().const_int(runs) {
            Some(_) if turns <= MOST_UNROLLED => turns,
            Some(_) if outer_reductions(self.read(), store).is_empty() => MOST_UNROLLED / 2,
            _ => 1,
        };
        let blocks = self.rounded_up(runs, self.items * unroll);
        let block = self.range_to(blocks, AxisKind::Loop);
        self.map(store, &space, block, unroll)
    }
}

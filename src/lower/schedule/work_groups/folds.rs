//! Long reductions that several items share: by shuffles, and then through shared memory.

use super::group::{Group, Point, Space, WARP};
use super::next_row::Run;
use super::share::lanes_along;
use crate::error::Result;
use crate::lower::Target;
use crate::lower::analysis::{
    closed, extent, fixed_count, kind, loads_under, outer_reductions, points, read_stride, stride,
};
use crate::lower::loops::row_major;
use crate::uop::{AxisKind, DType, Graph, Id, Op, Sources, scalar};

/// Terms from which several items can share a reduction.
pub(super) const SHORTEST_FOLDING: u64 = 16;
/// Reductions of one nest that its items share.
pub(super) const MOST_FOLDS: usize = 8;
/// Points of a window that an item unrolls.
pub(super) const MOST_TAPS: u64 = 15;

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
    let is_read = graph.op(heaviest) == Op::Load;
    let mut taps: Sources = results.iter().copied().filter(|tap| is_read && slides(tap)).collect();
    taps.sort_by_key(|&tap| read_stride(graph, heaviest, tap));
    while points(graph, &taps) > MOST_TAPS {
        taps.pop();
    }
    taps
}

impl Group<'_, '_> {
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

    pub fn fold_cooperatively(
        &mut self,
        store: Id,
        folding: &Folding,
        block: Id,
        slices: u64,
        unroll: u64,
    ) -> Result<Id> {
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

    /// A value that is the same for all items, with each long reduction shared among them. Once the first has read its
    /// terms, they ask for the runs that are `wanted`.
    pub fn fold_together(&mut self, value: Id, unroll: u64, wanted: &mut Vec<Run>) -> Result<Id> {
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
}

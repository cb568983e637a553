//! The schedule for a kernel that is no plain nest: several stores, serial loops inside, updates that meet, or very many
//! reductions. The points of its outermost `end` are independent, so those get the threads, items and lanes.

use super::{Scheduler, Step, Tail};
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::{
    Linear, closed, contiguous_pair, count, extent, fixed_count, identity, is_marked, is_uniform, kind, number, points,
    stride,
};
use crate::lower::loops::{numbered_range, substitute};
use crate::uop::updates::updates;
use crate::uop::{Arg, AxisKind, Id, Op, Sources};

const GROUP_ITEMS: u64 = 256;
/// The fewest and the most points of a row that one task takes through a serial loop; more if other axes make tasks.
const STRIP: [u64; 2] = [64, 256];
/// Updates below which one item does them as fast as many.
const FEWEST_ATOMICS: u64 = 64;
/// An item that waits for an index, and then for a term, is idle. With this many groups, each takes several at once.
const MANY_GROUPS: u64 = 2048;
const ATOMICS_AT_ONCE: u64 = 4;

impl Scheduler<'_> {
    pub(super) fn for_any_loops(&mut self) -> Result<()> {
        let is_by_hand = |&id: &Id| {
            let graph = &*self.graph;
            is_marked(graph, id)
                || graph.dtype(id).is_vector()
                || graph.space(id).is_some()
                || graph.op(id).is_collective()
        };
        if self.order.iter().any(is_by_hand) {
            return Ok(());
        }
        let serial: Sources = self.order.iter().copied().filter(|&id| self.graph.is_serial(id)).collect();
        let has_groups = self.target().work_group_items() > 1;
        if has_groups && points(self.graph, &serial) >= FEWEST_ATOMICS {
            self.attempt(|scheduler| scheduler.apply(Step::Atomic));
        }
        let graph = &*self.graph;
        ensure!(graph.op(self.body) == Op::End, Schedule, "it is a sequence of loops that share memory");
        let mut ranges = closed(graph, self.body);
        ensure!(ranges.iter().all(|&range| !graph.is_serial(range)), Schedule, "its outermost loop is serial");
        ranges.retain(|range| is_uniform(graph, *range));
        let stores = graph.writers(self.body);
        let is_row = |range: Id| {
            stores.iter().any(|&store| graph.op(store).is_store() && stride(graph, store, range) == Some(1))
        };
        let is_near = |range: Id| {
            let mut plain = stores.iter().filter(|&&store| graph.op(store).is_store());
            plain.any(|&store| Linear::of(graph, graph.sources(store)[1]).coefficient(range) == 1)
        };
        ranges.sort_by_key(|&range| (is_row(range), is_near(range)));
        let (has_row, axes) = (ranges.last().is_some_and(|&last| is_row(last)), self.numbers(&ranges));
        let Some(&last) = axes.last() else { bail!(Schedule, "the counts of its loops are read from memory") };
        if has_groups {
            return self.over_items(&axes);
        }
        let widest = stores.iter().map(|&store| graph.dtype(graph.sources(store)[0]).bytes() as u64).fold(4, u64::max);
        let lanes = (self.target().vector_bytes() / widest).min(self.target().most_lanes());
        let lanes = lanes.min(self.extent(last).next_power_of_two());
        let (mut axes, mut last) = (axes, last);
        if let &[store] = &stores[..] {
            while let [.., outer, inner] = axes[..]
                && contiguous_pair(self.graph, store, &[self.range(outer)?, self.range(inner)?]).is_some()
                && self.attempt(|scheduler| scheduler.apply(Step::Merge(outer, inner)))
            {
                (_, last) = (axes.pop(), outer);
            }
        }
        let others: u64 = axes.iter().rev().skip(1).map(|&axis| self.extent(axis)).fold(1, u64::saturating_mul);
        let longest = STRIP[1] * others.clamp(1, 4);
        let mut along = last;
        // Each point of a serial loop then updates whole cache lines, which no other thread has.
        _ = !serial.is_empty()
            && self.attempt(|scheduler| {
                let length = scheduler.extent(last);
                let each = length.div_ceil(length.div_ceil(longest).next_multiple_of(2)).next_multiple_of(STRIP[0]);
                let strip = if length > each { scheduler.split(last, each, Tail::Shrink)? } else { last };
                scheduler.apply(Step::Sink(strip)).map(|()| along = strip)
            });
        if has_row && lanes > 2 {
            self.attempt(|scheduler| scheduler.split_as(along, lanes, Tail::Mask, AxisKind::Vector).map(drop));
        }
        self.spread_statement(self.body, self.body)
    }

    /// One item for each point of these axes.
    fn over_items(&mut self, axes: &[u32]) -> Result<()> {
        let graph = &*self.graph;
        let ranges: Sources = axes.iter().map(|&axis| self.range(axis)).collect::<Result<_>>()?;
        let is_own = |&id: &Id| graph.op(id) != Op::Local || ranges.iter().all(|&range| graph.depends_on(id, range));
        ensure!(self.order.iter().all(is_own), Schedule, "its points share a local");
        let joined = ranges.iter().rposition(|&range| fixed_count(graph, range).is_none()).unwrap_or(0);
        for &inner in &axes[joined + 1..] {
            self.apply(Step::Merge(axes[joined], inner))?;
        }
        // Few points with long loops inside are better spread over many multiprocessors.
        let items = (self.extent(axes[joined]) / 128).next_power_of_two().clamp(32, GROUP_ITEMS);
        let item = self.split(axes[joined], items.min(self.target().work_group_items()), Tail::Mask)?;
        let is_scatter = self.graph.op(self.graph.sources(self.body)[0]) == Op::Atomic;
        let copy = (is_scatter && self.extent(axes[joined]) >= MANY_GROUPS)
            .then(|| self.split(axes[joined], ATOMICS_AT_ONCE, Tail::Mask))
            .transpose()?;
        self.reorder(&[&axes[..=joined], &[item], copy.as_slice()].concat())?;
        copy.map_or(Ok(()), |copy| self.apply(Step::Mark(copy, AxisKind::Unroll)))?;
        axes[..=joined].iter().try_for_each(|&axis| self.apply(Step::Mark(axis, AxisKind::Thread)))?;
        self.apply(Step::Mark(item, AxisKind::Item))
    }

    /// The kernel with an axis of its outermost `end` as its innermost loop.
    pub(super) fn sink_axis(&mut self, axis: u32) -> Result<Id> {
        let (range, graph) = (self.range(axis)?, &*self.graph);
        let inside = |&end: &Id| Some(graph.sources(end)[0]).filter(|&inner| graph.op(inner) == Op::End);
        let ends: Sources = std::iter::successors(Some(self.body), inside).collect();
        let is_free = graph.op(self.body) == Op::End && closed(graph, self.body).contains(&range);
        ensure!(is_free && kind(graph, range) == AxisKind::Loop, Schedule, "it is no plain loop of the kernel's own");
        let store = graph.sources(ends[ends.len() - 1])[0];
        let is_scoped = |&id: &Id| {
            id != range && matches!(graph.op(id), Op::Range | Op::Local | Op::After) && graph.depends_on(id, range)
        };
        let is_alone = graph.op(store) == Op::Store && graph.writers(self.body).len() == 1;
        ensure!(
            is_alone && !self.order.iter().any(is_scoped),
            Schedule,
            "the loops inside it hold more than one store"
        );
        let mut statement = self.graph.end(store, &[range]);
        for &end in ends.iter().rev() {
            let kept: Sources = closed(self.graph, end).into_iter().filter(|&other| other != range).collect();
            statement = self.graph.end(statement, &kept);
        }
        Ok(statement)
    }

    /// The kernel's one update as `atomic.fold`, in loops that are no longer serial.
    pub(super) fn fold_atomically(&mut self) -> Result<Id> {
        let (target, graph) = (self.target(), &mut *self.graph);
        let found = updates(graph, self.body, |a, b| a == b);
        let ([update], [_]) = (&found[..], &graph.writers(self.body)[..]) else {
            bail!(Schedule, "the kernel is not one update")
        };
        let (sources, dtype) = (Sources::from_slice(graph.sources(update.store)), graph.dtype(update.load));
        let is_listed =
            (update.fold == Op::Add || (update.fold == Op::Max && dtype.is_int())) && target.has_atomics(dtype);
        ensure!(is_listed, Schedule, "the target has no atomic {} on {dtype}", update.fold);
        let zero = if dtype.is_float() { graph.float(dtype, -0.0) } else { identity(graph, update.fold, dtype) };
        let (param, term) = (graph.storage(sources[0]), graph.replace(sources[2], &[(update.load, zero)]));
        let mut atomic =
            graph.apply_with(Op::Atomic, &[&[param, sources[1], term], &sources[3..]].concat(), Arg::Fold(update.fold));
        graph.take_error()?;
        let reads = |&id: &Id| graph.op(id) == Op::After || (id != atomic && graph.sources(id).contains(&param));
        ensure!(!graph.postorder(atomic).iter().any(reads), Schedule, "the update reads other elements too");
        let (serial, free): (Sources, Sources) =
            update.ranges.iter().copied().partition(|&range| graph.is_serial(range));
        let is_box = update.ranges.iter().all(|&range| is_uniform(graph, range) && extent(graph, range) > 0);
        ensure!(
            is_box && free.iter().all(|&range| kind(graph, range) == AxisKind::Loop),
            Schedule,
            "its loops are no box"
        );
        let plain =
            |&range: &Id| (range, numbered_range(graph, number(graph, range), AxisKind::Loop, count(graph, range)));
        let pairs: Vec<(Id, Id)> = serial.iter().map(plain).collect();
        atomic = substitute(graph, atomic, &pairs).unwrap_or(atomic);
        Ok(graph.end(atomic, &pairs.iter().map(|pair| pair.1).chain(free).collect::<Sources>()))
    }
}

//! What heuristics see of a kernel: loop nests that each fill one buffer.

use super::staging::as_window;
use super::{Dimension, Scheduler, Step, Tail};
use crate::error::{Error, ErrorKind, Result};
use crate::lower::analysis::{LoopNest, NestKey, by_stride, contiguous_pair, is_unscheduled, read_stride, stride};
use crate::lower::analysis::{Uses, divided_by, divided_range, extent, kind, number};
use crate::uop::{AxisKind, Graph, Id, Op, Sources};

/// Each step rebuilds the kernel, so one with more reductions and stages than this gets only a few.
const MOST_LOOP_NESTS: usize = 64;

impl Scheduler<'_> {
    /// The kernel's nests, producers first and its own last; none if it was scheduled by hand, or has too many.
    pub fn unscheduled_nests(&self) -> Vec<NestKey> {
        self.nests_where(is_unscheduled)
    }

    pub(super) fn nests_where(&self, is_allowed: fn(&Graph, Id) -> bool) -> Vec<NestKey> {
        let graph = &*self.graph;
        let is_plain = |&id: &Id| is_allowed(graph, id) && (graph.op(id) != Op::Range || extent(graph, id) > 0);
        let loops = self.order.iter().filter(|&&id| graph.op(id).closes_ranges()).count();
        let is_plain =
            NestKey::of(graph, self.body).is_some() && loops <= MOST_LOOP_NESTS && self.order.iter().all(is_plain);
        let stores = self.order.iter().filter(|&&id| is_plain && graph.op(id) == Op::Store);
        stores.filter_map(|&store| NestKey::of(graph, store)).collect()
    }

    /// The nest that an axis of an `end` belongs to.
    pub fn nest_with(&self, axis: u32) -> Result<NestKey> {
        NestKey::of(self.graph, self.closer(axis)?)
            .ok_or_else(|| Error::new(ErrorKind::Schedule, "a nest has several stores"))
    }

    /// A nest as it stands after the steps so far.
    pub fn nest(&self, key: NestKey) -> Result<LoopNest> {
        let statement = self.order.iter().rfind(|&&id| NestKey::of(self.graph, id) == Some(key));
        let nest = statement.and_then(|&statement| LoopNest::of(self.graph, statement));
        nest.ok_or_else(|| Error::new(ErrorKind::Schedule, "a nest is gone"))
    }

    /// Whether some stage is redone for each point of the range.
    pub(super) fn scopes_a_stage(&self, range: Id) -> bool {
        self.order.iter().any(|&id| self.graph.op(id) == Op::After && self.graph.depends_on(id, range))
    }

    /// The nest's plain loops that no stage depends on, from the largest stride of its store to the smallest.
    pub(super) fn free_ranges(&self, nest: &LoopNest) -> Sources {
        let is_free = |&range: &Id| kind(self.graph, range) == AxisKind::Loop && !self.scopes_a_stage(range);
        let mut ranges: Sources = nest.ranges.iter().copied().filter(is_free).collect();
        // A loop whose count depends on another must stay inside that one.
        if ranges
            .iter()
            .all(|&range| ranges.iter().all(|&other| other == range || !self.graph.depends_on(range, other)))
        {
            ranges = by_stride(self.graph, nest.store, &ranges);
        }
        ranges
    }

    pub(super) fn numbers(&self, ranges: &[Id]) -> Vec<u32> {
        ranges.iter().map(|&range| number(self.graph, range)).collect()
    }

    /// Splits axes that are divided by a factor of their count, which leaves affine indices.
    pub(super) fn split_divided_axes(&mut self, key: NestKey) -> Result<()> {
        const SPLITS: usize = 6;
        for _ in 0..SPLITS {
            let (nest, graph) = (self.nest(key)?, &*self.graph);
            // A few rows that are interleaved repay a mask for the last of them.
            let interleaves = |range: Id, factor: u64| {
                factor <= 4 && extent(graph, range) >= 16 * factor && stride(graph, nest.store, range) == Some(1)
            };
            let is_map = nest.with_op(graph, Op::Reduce).next().is_none() && self.target().work_group_items() == 1;
            let found = divided_range(graph, &nest.nodes, |_| true)
                .or_else(|| divided_by(graph, &nest.nodes, interleaves).filter(|_| is_map));
            let Some((range, factor)) = found else { break };
            self.split(number(self.graph, range), factor, Tail::Mask)?;
        }
        Ok(())
    }

    /// Merges the nest's loops wherever every index treats two as one.
    pub fn merge_contiguous_axes(&mut self, key: NestKey) -> Result<()> {
        loop {
            let nest = self.nest(key)?;
            let Some((outer, inner)) = contiguous_pair(self.graph, nest.store, &self.free_ranges(&nest)) else {
                return Ok(());
            };
            self.apply(Step::Merge(number(self.graph, outer), number(self.graph, inner)))?;
        }
    }

    /// The dimensions that hold a factor of `reduce` with no element twice, in the order of the memory that it reads.
    pub(super) fn footprint(&mut self, reduce: Id, value: Id) -> Vec<Dimension> {
        let (has_cores, graph) = (self.target().work_group_items() == 1, &mut *self.graph);
        let mut open = Sources::from_slice(graph.open_ranges(value));
        open.sort_by_cached_key(|&range| (std::cmp::Reverse(read_stride(graph, value, range)), number(graph, range)));
        let (inners, mut outers): (Sources, Sources) =
            open.iter().copied().partition(|range| graph.sources(reduce)[1..].contains(range));
        let uses = Uses::of(graph, value, &open);
        let mut windows = Vec::new();
        for tap in inners {
            let mut window = |outer: Id, inner: Id| {
                let stride = uses
                    .as_ref()?
                    .ratio(graph, outer, inner)
                    .filter(|&stride| (stride as u64) < extent(graph, inner))?;
                as_window(graph, value, outer, stride, inner).map(|_| (outer, stride as u32, inner))
            };
            // The taps of a dilated window lie further apart than its places.
            let found = outers
                .iter()
                .rev()
                .find_map(|&place| window(place, tap))
                .or_else(|| outers.iter().rev().filter(|_| has_cores).find_map(|&place| window(tap, place)));
            if let Some((outer, stride, inner)) = found {
                outers.retain(|other| ![outer, inner].contains(other));
                windows.push((outer, stride, inner));
            }
        }
        let dimension = |&range: &Id| match windows.iter().find(|&&(outer, _, inner)| range == outer || range == inner)
        {
            Some(&(outer, stride, inner)) => {
                (range == inner).then(|| Dimension::Window(number(graph, outer), stride, number(graph, inner)))
            }
            None => Some(Dimension::Axis(number(graph, range))),
        };
        open.iter().filter_map(dimension).collect()
    }
}

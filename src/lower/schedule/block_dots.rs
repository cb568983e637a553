//! Integer sums over blocks inside a float sum, for few rows: each lane keeps its part of a block, and is scaled alone.

use super::{Dimension, Scheduler, Site, Step, Tail};
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::{BlockSum, closed, extent, fixed_count, number, points, read_stride};
use crate::uop::{AxisKind, Id, Op, Sources};

/// Results that are summed side by side, and share the loads of the other factor.
const COPIES: u64 = 4;
/// Dot products of one block that are written out.
const MOST_UNROLLED: u64 = 8;

pub(super) struct BlockDots {
    /// An axis of the larger factor's own.
    column: Option<u32>,
    /// The axis of a block that the larger factor lies along.
    depth: u32,
    smaller: Site,
    lanes: u64,
    terms: u64,
}

impl Scheduler<'_> {
    pub(super) fn lift_axis(&mut self, axis: u32) -> Result<Id> {
        let (range, found, graph) = (self.plain(axis)?, self.products_at(axis)?, &*self.graph);
        let is_around = |&reduce: &Id| BlockSum::integers(graph, reduce).any(|integer| integer == found.reduce);
        let Some(outer) = self.order.iter().copied().find(is_around) else {
            bail!(Schedule, "its sum is no factor of the terms of an f32 sum")
        };
        let (mut node, mut rest) = (found.reduce, found.depth(graph));
        while node != outer {
            let uses = |&user: &Id| graph.sources(user).iter().filter(move |&&own| own == node).map(move |_| user);
            let &[user] = &self.order.iter().flat_map(uses).collect::<Sources>()[..] else {
                bail!(Schedule, "its sum is used more than once")
            };
            node = user;
        }
        let [a, b] = found.factors.map(|factor| self.held_bounds(factor)).map(|own| own.max().max(-own.min()));
        let is_exact = rest.iter().all(|&own| fixed_count(graph, own).is_some())
            && (a * b).saturating_mul(points(graph, &rest).into()) <= 1 << f32::MANTISSA_DIGITS;
        ensure!(is_exact, Schedule, "f32 may not hold its sum");
        rest.retain(|own| *own != range);
        ensure!(!rest.is_empty(), Schedule, "the reduction has no axis that can stay inside it");
        let (ranges, graph) = ([&closed(graph, outer)[..], &[range]].concat(), &mut *self.graph);
        let part = graph.reduce(Op::Add, graph.sources(found.reduce)[0], &rest);
        let term = graph.replace(graph.sources(outer)[0], &[(found.reduce, part)]);
        let sum = graph.reduce(Op::Add, term, &ranges);
        Ok(self.rebuild(outer, |_, id, _| (id == outer).then_some(sum)))
    }

    /// `larger` is the side of the larger factor.
    pub(super) fn block_dots(&self, found: BlockSum, larger: usize, free: &[Id]) -> Option<BlockDots> {
        let (graph, block) = (&*self.graph, found.block);
        let depth = block.depth(graph).into_iter().find(|&own| read_stride(graph, block.factors[larger], own) == 1)?;
        let fills = |lanes: u64, terms: u64| extent(graph, depth).is_multiple_of(lanes * terms);
        let (dot, _) = self.dot_for(block, |dot| fills(dot.lanes(), dot.terms()), [0, 0])?;
        let column = block.own_ranges(graph, larger, free).into_iter().rfind(|&own| extent(graph, own) >= COPIES);
        Some(BlockDots {
            column: column.map(|column| number(graph, column)),
            depth: number(graph, depth),
            smaller: [Site::Right, Site::Left][larger](number(graph, depth)),
            lanes: dot.lanes(),
            terms: dot.terms(),
        })
    }

    pub(super) fn tile_blocks(&mut self, free: &[u32], tiling: &BlockDots) -> Result<()> {
        let &BlockDots { column, depth, smaller, .. } = tiling;
        let ((reduce, value), along) = (self.site(smaller)?, self.range(depth)?);
        let (mut inside, is_along) = (self.axes_of(reduce), read_stride(self.graph, value, along) == 1);
        if !is_along && !self.reads_a_local(value) {
            let mut axes = self.numbers(self.graph.open_ranges(value));
            axes.sort_by_key(|&axis| (inside.contains(&axis), axis == depth, !free.contains(&axis)));
            self.stage_if_room(smaller, axes.into_iter().map(Dimension::Axis).collect(), true)?;
        }
        let terms = self.split(depth, tiling.terms, Tail::Mask)?;
        let lanes = self.split(depth, tiling.lanes, Tail::Mask)?;
        self.attempt(|scheduler| scheduler.apply(Step::Lift(lanes)));
        self.apply(Step::Mark(lanes, AxisKind::Vector))?;
        self.sum_by_dots(Some(terms))?;
        inside.sort_by_key(|&axis| self.extent(axis));
        let mut copies = 1;
        for axis in inside {
            copies *= self.extent(axis);
            if copies <= MOST_UNROLLED {
                self.apply(Step::Mark(axis, AxisKind::Unroll))?;
            }
        }
        let Some(column) = column else { return Ok(()) };
        // A few columns stay in the cache while the rows pass.
        let mut order = free.to_vec();
        order.sort_by_key(|&axis| axis != column);
        self.reorder(&order)?;
        let copies = self.choose(COPIES, &[COPIES / 2, 2 * COPIES]);
        self.unroll_rows(column, copies, &[lanes])
    }
}

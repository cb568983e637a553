//! Sums of products whose factors are read where they lie, with lanes along the depth. That suits a matrix which too few
//! rows use to repay packing it, and weights that are unpacked in registers.

use super::{Scheduler, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{Contraction, LoopNest, by_stride, extent, loads_under, number, points, read_stride};
use crate::uop::{AxisKind, Id, Op, Sources};

/// Cycles that folding the lanes of one result takes.
const FOLD_CYCLES: f64 = 4.0;
/// How much slower than a register tile's the loop is, as it loads more.
const SLOWNESS: f64 = 1.3;

pub(super) struct DotTiling {
    /// The axes of the smaller factor and of the larger, the one of the lanes, and all that are summed, outermost first.
    row: u32,
    column: u32,
    depth: u32,
    summed: Vec<u32>,
    lanes: u64,
    /// Whether the larger factor takes arithmetic, which taller tiles share better.
    is_computed: bool,
    row_bytes: u64,
    /// For each result.
    pub cycles: f64,
}

impl Scheduler<'_> {
    pub(super) fn dot_tiling(&self, nest: &LoopNest, found: Contraction, free: &[Id], lanes: u64) -> Option<DotTiling> {
        let graph = &*self.graph;
        let sides = [0, 1].map(|side| by_stride(graph, nest.store, &found.own_ranges(graph, side, free)));
        let large = usize::from(points(graph, &sides[1]) >= points(graph, &sides[0]));
        let longest = |side: &Sources| side.iter().copied().max_by_key(|&range| extent(graph, range).min(64));
        let (row, column, mut summed) = (longest(&sides[1 - large])?, longest(&sides[large])?, found.depth(graph));
        let is_along = |&range: &Id| {
            2 * extent(graph, range) >= lanes
                && found.factors.iter().all(|&factor| read_stride(graph, factor, range) == 1)
        };
        let (depth, matrix) = (summed.iter().copied().rfind(is_along)?, found.factors[large]);
        // An axis that picks a part of each byte goes innermost, so that the byte is loaded once.
        let picks = |range: Id| !loads_under(graph, matrix).any(|load| graph.depends_on(load, range));
        summed.sort_by_key(|&range| (picks(range), range == depth));
        let (terms, length) = (points(graph, &summed), extent(graph, depth));
        let vectors = (terms / length * length.div_ceil(lanes)) as f64;
        Some(DotTiling {
            row: number(graph, row),
            column: number(graph, column),
            depth: number(graph, depth),
            summed: self.numbers(&summed),
            lanes: lanes.min(length.next_power_of_two()),
            is_computed: graph.op(matrix) != Op::Load,
            row_bytes: terms.saturating_mul(4),
            cycles: SLOWNESS * vectors / 2.0 + FOLD_CYCLES,
        })
    }

    pub(super) fn tile_dots(&mut self, free: &[u32], tiling: &DotTiling) -> Result<()> {
        let (registers, rows) = (self.target().vector_registers(), self.extent(tiling.row));
        let tallest = if tiling.is_computed { registers / 4 } else { registers / 8 + 2 };
        let height = rows.div_ceil(rows.div_ceil(tallest.max(1)));
        let spare = if tiling.is_computed { 4 } else { 1 };
        let width = (registers.saturating_sub(spare) / (height + 1)).clamp(1, 4).min(self.extent(tiling.column));
        self.reorder(&tiling.summed)?;
        self.split_as(tiling.depth, tiling.lanes, Tail::Mask, AxisKind::Vector)?;
        // A block of rows stays in the cache while the columns pass.
        let block = (self.target().cache_bytes() / 2 / tiling.row_bytes / height).max(1) * height;
        let mut order: Vec<u32> =
            free.iter().copied().filter(|axis| ![tiling.row, tiling.column].contains(axis)).collect();
        let in_block = if rows > block { self.split(tiling.row, block, Tail::Shrink)? } else { tiling.row };
        order.extend((in_block != tiling.row).then_some(tiling.row));
        order.extend([tiling.column, in_block]);
        self.reorder(&order)?;
        for (axis, copies) in [(tiling.column, width), (in_block, height)] {
            let inner = self.split(axis, copies, Tail::Clamp)?;
            self.apply(Step::Mark(inner, AxisKind::Unroll))?;
        }
        Ok(())
    }
}

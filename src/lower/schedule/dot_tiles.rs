//! Sums of products whose factors are read where they lie, with lanes along the depth. That suits a matrix which too few
//! rows use to repay packing it, and weights that are unpacked in registers.

use super::register_tiles::is_widened_load;
use super::{Dimension, Scheduler, Site, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{
    Contraction, LoopNest, by_stride, extent, loads_under, number, outer_reductions, points, read_stride,
};
use crate::uop::{AxisKind, Id, Op, Sources};

/// Cycles that folding the lanes of one result takes.
const FOLD_CYCLES: f64 = 4.0;
/// How much slower than a register tile's the loop is, as it loads more.
const SLOWNESS: f64 = 1.3;
/// The same for a filter's gradient over large images, whose masked rows each tap reads again from far away.
const WINDOW_SLOWNESS: f64 = 3.0;
const LARGE_IMAGES: u64 = 4096;

/// Columns that repay a copy of the rows in the order in which tiles read them.
const MANY_COLUMNS: u64 = 96;
/// Rows that repay unpacking a tile's columns into a local, which all of them then read.
const MANY_ROWS: u64 = 10;

/// One of the sums that share the tiles.
struct Dot {
    /// The axis of its lanes, and all of its axes, outermost first.
    depth: u32,
    summed: Vec<u32>,
    by_row: Site,
    by_column: Site,
}

pub(super) struct DotTiling {
    /// The axes of the smaller factor and of the larger.
    row: u32,
    column: u32,
    sums: Vec<Dot>,
    lanes: u64,
    /// Whether the larger factor takes arithmetic, which taller tiles share better.
    is_computed: bool,
    /// Whether that is more than a cast.
    is_unpacked: bool,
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
        let (row, column) = (longest(&sides[1 - large])?, longest(&sides[large])?);
        let dot = |found: Contraction| {
            let is_along = |&range: &Id| {
                2 * extent(graph, range) >= lanes
                    && found.factors.iter().all(|&factor| read_stride(graph, factor, range) == 1)
            };
            let (mut summed, large) = (found.depth(graph), usize::from(graph.depends_on(found.factors[1], column)));
            let depth = summed.iter().copied().rfind(is_along)?;
            // An axis that picks a part of each byte goes innermost, so that the byte is loaded once.
            let picks = |range: Id| !loads_under(graph, found.factors[large]).any(|load| graph.depends_on(load, range));
            summed.sort_by_key(|&range| (picks(range), range == depth));
            let depth = number(graph, depth);
            let [by_row, by_column] = [1 - large, large].map(|side| [Site::Left, Site::Right][side](depth));
            Some(Dot { depth, summed: self.numbers(&summed), by_row, by_column })
        };
        let (terms, length, matrix) =
            (points(graph, &found.depth(graph)), self.extent(dot(found)?.depth), found.factors[large]);
        let vectors = (terms / length * length.div_ceil(lanes)) as f64;
        let sum = |reduce: Id| dot(Contraction::proper(graph, reduce)?);
        let is_masked = |&factor: &Id| loads_under(graph, factor).any(|load| graph.gate(load).is_some());
        let is_slow = extent(graph, row).min(extent(graph, column)) >= MANY_ROWS
            && terms >= LARGE_IMAGES
            && found.factors.iter().any(is_masked);
        Some(DotTiling {
            row: number(graph, row),
            column: number(graph, column),
            sums: outer_reductions(graph, nest.store).into_iter().map(sum).collect::<Option<_>>()?,
            lanes: lanes.min(length.next_power_of_two()),
            is_computed: graph.op(matrix) != Op::Load,
            is_unpacked: graph.op(matrix) != Op::Load && !is_widened_load(graph, matrix),
            row_bytes: terms.saturating_mul(4),
            cycles: if is_slow { WINDOW_SLOWNESS } else { SLOWNESS } * vectors / 2.0 + FOLD_CYCLES,
        })
    }

    pub(super) fn tile_dots(&mut self, free: &[u32], tiling: &DotTiling) -> Result<()> {
        let (registers, rows) = (self.target().vector_registers(), self.extent(tiling.row));
        let fits = tiling.row_bytes.saturating_mul(4 * tiling.sums.len() as u64) <= self.local_room() / 2;
        let stages_columns = tiling.is_unpacked && rows >= MANY_ROWS && fits;
        let is_computed = tiling.is_computed && !stages_columns;
        let tallest = if is_computed { registers / 4 } else { registers / 8 + 2 };
        let height = rows.div_ceil(rows.div_ceil(tallest.max(1)));
        let spare = if is_computed { 4 } else { 1 };
        let width = (registers.saturating_sub(spare) / (height + 1)).clamp(1, 4).min(self.extent(tiling.column));
        let copies_rows = self.extent(tiling.column) >= MANY_COLUMNS && rows > 2;
        // A block of rows stays in the cache while the columns pass.
        let block = (self.target().cache_bytes() / 2 / tiling.row_bytes / height).max(1) * height;
        let mut order: Vec<u32> =
            free.iter().copied().filter(|axis| ![tiling.row, tiling.column].contains(axis)).collect();
        let in_block = if rows > block { self.split(tiling.row, block, Tail::Shrink)? } else { tiling.row };
        order.extend((in_block != tiling.row).then_some(tiling.row));
        order.extend([tiling.column, in_block]);
        self.reorder(&order)?;
        // With few rows the larger factor is read once, from far away.
        let streamed: Vec<u32> = tiling.sums.iter().filter(|_| rows <= height).map(|sum| sum.depth).collect();
        let (columns, hints) = self.split_rows(tiling.column, width, &streamed)?;
        let copies = [columns, self.split(in_block, height, Tail::Clamp)?];
        let mut vectors = Vec::new();
        for Dot { depth, summed, by_row, by_column } in &tiling.sums {
            self.reorder(summed)?;
            let terms = self.split_terms_along(*depth, tiling.lanes)?;
            let lanes = self.split(*depth, tiling.lanes, Tail::Mask)?;
            let (graph, value) = (&*self.graph, self.site(*by_row)?.1);
            if copies_rows && !self.reads_a_local(value) && !self.is_fixed(value) {
                let open = self.numbers(graph.open_ranges(value));
                let axes = order
                    .iter()
                    .chain(summed)
                    .chain([&copies[1], &lanes])
                    .chain(&terms)
                    .filter(|axis| open.contains(axis));
                let dimensions = axes.map(|&axis| Dimension::Axis(axis)).collect();
                self.attempt(|scheduler| scheduler.stage_if_room(*by_row, dimensions, true));
            }
            if stages_columns {
                let axes = [&copies[0]].into_iter().chain(summed).chain([&lanes]).chain(&terms);
                let dimensions = axes.map(|&axis| Dimension::Axis(axis)).collect();
                self.attempt(|scheduler| scheduler.stage_if_room(*by_column, dimensions, false));
            }
            self.apply(Step::Mark(lanes, AxisKind::Vector))?;
            vectors.push(lanes);
            self.sum_by_dots(terms)?;
        }
        copies.iter().try_for_each(|&axis| self.apply(Step::Mark(axis, AxisKind::Unroll)))?;
        self.hint_streams(if hints { &vectors } else { &[] });
        Ok(())
    }
}

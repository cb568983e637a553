//! Sums of products on cores with vectors: register tiles over packed panels.
//!
//! One factor is packed into panels and read as vectors, along the *columns*. The other is read an element at a time,
//! along the *rows*. A block of results gathers in a local, and the rest of the kernel runs over that block.

use super::dot_tiles::DotTiling;
use super::{Dimension, Scheduler, Site, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{
    Contraction, LoopNest, NestKey, closed, expands, extent, fixed_count, is_uniform, number, points, read_stride,
    stride,
};
use crate::uop::{AxisKind, Graph, Id, Op, Sources};

/// Products below which tiles do not repay their code.
const SMALLEST: u64 = 2048;
/// Terms beside which the cost of storing a result is small.
const DEEP: u64 = 128;
/// Each row of a tile holds an address register.
const MOST_TILE_ROWS: u64 = 8;
/// Rows of a block: enough to repay reading a panel from far away.
const BLOCK_ROWS: std::ops::RangeInclusive<u64> = 48..=192;
/// Blocks that are enough to share among threads.
const ENOUGH_BLOCKS: u64 = 16;
/// Elements that one staged factor may take.
const LARGEST_STAGE: u64 = 1 << 28;

/// A sum of products in a nest, and which way to tile it.
pub(super) struct RegisterTiling {
    /// Outermost first; each list can be merged into one axis.
    pub rows: Vec<u32>,
    columns: Vec<u32>,
    lanes: u64,
}

pub(super) enum Tiling {
    Panels(RegisterTiling),
    Dots(DotTiling),
}

/// The sites of a reduction's factors.
#[derive(Clone, Copy)]
struct Factors {
    by_row: Site,
    by_column: Site,
    result: Site,
}

/// The rows and the vectors of the few register tiles that take the fewest cycles, best first.
fn tile_shapes(rows: u64, columns: u64, lanes: u64, registers: u64) -> Vec<(u64, u64)> {
    let shapes = (1..=rows.clamp(1, MOST_TILE_ROWS)).flat_map(|height| (1..=8).map(move |width| (height, width)));
    let cycles = |&(height, width): &(u64, u64)| {
        // Two multiply-adds and two loads a cycle, ten sums to hide their latency, and panels from the second cache.
        let step = (8 * height * width).max(8 * (height + width)).max(80).max(24 * width) + height + 2 * width;
        u128::from(rows.div_ceil(height)) * u128::from(columns.div_ceil(width * lanes)) * u128::from(step)
    };
    let fits = |&(height, width): &(u64, u64)| height * width + if height > 1 { width + 1 } else { 2 } <= registers;
    let mut best: Vec<(u64, u64)> = shapes.filter(|shape| fits(shape) || *shape == (1, 1)).collect();
    best.sort_by_key(cycles);
    best.truncate(4);
    best
}

/// The sums of products in a nest that have the same terms for all results.
fn boxed_products<'a>(graph: &'a Graph, nest: &LoopNest) -> impl Iterator<Item = Contraction> + 'a {
    Contraction::under(graph, nest.store)
        .filter(|found| found.depth(graph).iter().all(|&range| is_uniform(graph, range)))
}

pub(super) fn is_widened_load(graph: &Graph, value: Id) -> bool {
    graph.op(value) == Op::Cast && graph.op(graph.sources(value)[0]) == Op::Load
}

impl Scheduler<'_> {
    /// The longest run of the ranges that the store treats as one axis.
    fn longest_run(&self, nest: &LoopNest, ranges: &[Id]) -> Sources {
        let graph = &*self.graph;
        let joins = |&outer: &Id, &inner: &Id| {
            let span = stride(graph, nest.store, inner)
                .zip(fixed_count(graph, inner))
                .and_then(|(stride, count)| stride.checked_mul(count));
            span.is_some() && span == stride(graph, nest.store, outer) && fixed_count(graph, outer).is_some()
        };
        Sources::from_slice(ranges.chunk_by(joins).max_by_key(|run| points(graph, run)).unwrap_or_default())
    }

    /// The nest's largest sum of products, if tiles over the `free` ranges suit it.
    pub(super) fn register_tiling(&self, nest: &LoopNest, free: &[Id]) -> Option<Tiling> {
        let graph = &*self.graph;
        let found = boxed_products(graph, nest).max_by_key(|found| found.size(graph))?;
        let (Contraction { reduce, factors, .. }, summed) = (found, found.depth(graph));
        let lanes = self.target().vector_bytes() / graph.dtype(reduce).bytes().max(4) as u64;
        let lanes = lanes.min(self.target().most_lanes());
        let depth = points(graph, &summed);
        let runs = [0, 1].map(|side| {
            let all = found.own_ranges(graph, side, free);
            let run = self.longest_run(nest, &all);
            // A deep sum gains more from full tiles than it loses by storing its results one by one.
            let is_short = points(graph, &run) < lanes
                && depth >= DEEP
                && all.iter().all(|&own| fixed_count(graph, own).is_some());
            if is_short { all } else { run }
        });
        // Per result: lanes that go unused, packing that no weight binding pays for, and a transposed epilogue.
        let cost = |&side: &usize| {
            let (columns, rows) = (points(graph, &runs[side]), points(graph, &runs[1 - side]));
            let is_fixed = self.is_fixed(factors[side]);
            let is_dot = summed.iter().any(|&range| read_stride(graph, factors[side], range) == 1);
            if columns < 2 || (rows < 4 && !is_fixed) || (rows == 1 && is_dot) {
                return None;
            }
            let products = depth as f64 / (2 * lanes) as f64 * columns.next_multiple_of(lanes) as f64 / columns as f64;
            let is_gathered = runs[side].len() > 1 && !is_fixed;
            let shared_by =
                graph.open_ranges(factors[1 - side]).iter().filter(|&&range| !graph.depends_on(factors[side], range));
            let uses = if self.reads_a_local(factors[side]) {
                rows
            } else {
                points(graph, &shared_by.copied().collect::<Sources>())
            };
            let packing = if is_fixed { 0.0 } else { depth as f64 / uses as f64 * if is_gathered { 4.0 } else { 0.5 } };
            let is_transposed = runs[side].last().is_none_or(|&range| stride(graph, nest.store, range) != Some(1));
            Some((products + packing + f64::from(is_transposed), side))
        };
        (lanes > 1 && found.size(graph) >= SMALLEST && depth > 2).then_some(())?;
        let panels = [1, 0].iter().filter_map(cost).min_by(|a, b| a.0.total_cmp(&b.0));
        // Panels of such a factor would take more memory than it does.
        let is_packed =
            |&factor: &Id| self.is_fixed(factor) && expands(graph, factor) && !is_widened_load(graph, factor);
        let staging = |side: usize| {
            let (rows, columns) = (factors[1 - side], points(graph, &runs[side]));
            let is_staged = !self.is_fixed(rows) && (graph.op(rows) != Op::Load || graph.gate(rows).is_some());
            f64::from(is_staged) * depth as f64 / columns as f64 / 2.0
        };
        let is_better = |dots: &DotTiling| {
            factors.iter().any(is_packed) || panels.is_none_or(|(cycles, side)| dots.cycles < cycles + staging(side))
        };
        if let Some(dots) = self.dot_tiling(nest, found, free, lanes).filter(is_better) {
            return Some(Tiling::Dots(dots));
        }
        // With few columns, plain lanes along the rows of the result waste less.
        let is_along = |&range: &Id| {
            let is_near = |&factor: &Id| !graph.depends_on(factor, range) || read_stride(graph, factor, range) == 1;
            stride(graph, nest.store, range) == Some(1) && extent(graph, range) >= lanes && factors.iter().all(is_near)
        };
        let plain = if free.iter().any(is_along) { 2.0 * depth as f64 / lanes as f64 + 1.0 } else { f64::INFINITY };
        let (_, side) = panels.filter(|&(cycles, _)| cycles < plain)?;
        Some(Tiling::Panels(RegisterTiling {
            rows: self.numbers(&runs[1 - side]),
            columns: self.numbers(&runs[side]),
            lanes,
        }))
    }

    /// The sums of products in the nest that have the contraction's rows in one factor and its columns in the other.
    fn tiled_reductions(&self, nest: &LoopNest, shape: &RegisterTiling) -> Vec<Factors> {
        let graph = &*self.graph;
        let mentions = |factor: Id, axes: &[u32]| {
            graph.open_ranges(factor).iter().filter(|&&range| axes.contains(&number(graph, range))).count()
        };
        let sites = |Contraction { reduce, factors, .. }| {
            let axis = number(graph, graph.sources(reduce)[1]);
            let counts = |side: usize| (mentions(factors[side], &shape.rows), mentions(factors[side], &shape.columns));
            let side = (0..2)
                .find(|&side| counts(side) == (0, shape.columns.len()) && counts(1 - side) == (shape.rows.len(), 0))?;
            let sites = [Site::Left(axis), Site::Right(axis)];
            Some(Factors { by_row: sites[1 - side], by_column: sites[side], result: Site::Result(axis) })
        };
        boxed_products(graph, nest).filter_map(sites).collect()
    }

    fn merged(&mut self, axes: &[u32]) -> Result<Option<u32>> {
        for &inner in axes.iter().skip(1) {
            self.apply(Step::Merge(axes[0], inner))?;
        }
        Ok(axes.first().copied())
    }

    pub(super) fn tile(&mut self, key: NestKey, shape: &RegisterTiling) -> Result<()> {
        let nest = self.nest(key)?;
        let (sums, free) = (self.tiled_reductions(&nest, shape), self.numbers(&self.free_ranges(&nest)));
        let columns = shape.columns.iter().fold(1, |columns: u64, &axis| columns.saturating_mul(self.extent(axis)));
        for sum in &sums {
            self.stage_rows(sum.by_row, &free, columns)?;
            self.order_summed_axes(sum.by_row)?;
        }
        let (row, Some(column)) = (self.merged(&shape.rows)?, self.merged(&shape.columns)?) else { return Ok(()) };
        let rows = row.map_or(1, |row| self.extent(row));
        let tiles = tile_shapes(rows, columns, shape.lanes, self.target().vector_registers());
        let (height, width) = self.choose(tiles[0], &tiles[1..]);
        let in_panel = self.split(column, width * shape.lanes, Tail::Mask)?;
        let mut order: Vec<u32> =
            free.into_iter().filter(|axis| !shape.rows.contains(axis) && !shape.columns.contains(axis)).collect();
        let blocks_beside =
            order.iter().chain([&column]).fold(1, |blocks: u64, &axis| blocks.saturating_mul(self.extent(axis)));
        let most_rows =
            (rows.saturating_mul(blocks_beside) / ENOUGH_BLOCKS).clamp(*BLOCK_ROWS.start(), *BLOCK_ROWS.end());
        let most_rows = self.choose(most_rows, &[most_rows / 2, most_rows * 2, most_rows / 4]);
        let (prefetches, is_by_columns) = (self.choose(true, &[false]), self.choose(false, &[true]));
        let in_block = match row {
            Some(row) if rows > most_rows => {
                order.push(row);
                let block = rows
                    .div_ceil(rows.div_ceil(most_rows))
                    .next_multiple_of(height * shape.lanes / gcd(height, shape.lanes));
                Some(self.split(row, block, Tail::Shrink)?)
            }
            row => row,
        };
        let block: Vec<u32> = in_block.into_iter().chain([in_panel]).collect();
        order.insert(order.len() - usize::from(is_by_columns && in_block != row), column);
        self.reorder(&[order, block.clone()].concat())?;
        for sum in sums {
            let is_far = self.pack_panels(sum.by_column, column, in_panel, rows)?;
            let tile = self.stage(sum.result, block.iter().map(|&axis| Dimension::Axis(axis)).collect(), false)?;
            let vectors = tile[tile.len() - 1];
            self.split_as(vectors, shape.lanes, Tail::Mask, AxisKind::Vector)?;
            self.apply(Step::Mark(vectors, AxisKind::Unroll))?;
            if let [row, _] = tile[..] {
                self.split_as(row, height, Tail::Clamp, AxisKind::Unroll)?;
                // The first tile would wait for each panel, unless the tiles before have shared the work of fetching it.
                if prefetches && is_far && self.extent(row) > 1 {
                    self.apply(Step::Prefetch(sum.by_column, row))?;
                }
            }
        }
        self.vectorise(key, &block)
    }

    /// Computes a factor that is more than a load once, ahead of the tiles: with its padding, say.
    /// A factor that is summed across its rows is turned, or each tile would use a sliver of a cache line for each term.
    fn stage_rows(&mut self, site: Site, free: &[u32], columns: u64) -> Result<()> {
        let (reduce, value) = self.site(site)?;
        let (graph, summed) = (&*self.graph, self.axes_of(reduce));
        let is_near = |&range: &Id| read_stride(graph, value, range) < 64;
        let is_long = points(graph, &closed(graph, reduce)) >= 128;
        let turns = is_long && columns >= 48 && !graph.sources(reduce)[1..].iter().any(is_near);
        if graph.op(value) == Op::Load && graph.gate(value).is_none() && !turns {
            return Ok(());
        }
        let mut dimensions = self.footprint(reduce, value);
        dimensions
            .sort_by_key(|dimension| turns && matches!(dimension, Dimension::Axis(axis) if summed.contains(axis)));
        let is_local = self.reads_a_local(value);
        if is_local {
            dimensions.retain(|&(Dimension::Axis(axis) | Dimension::Window(_, _, axis))| {
                free.contains(&axis) || summed.contains(&axis)
            });
        }
        self.stage_if_room(site, dimensions, !is_local)
    }

    pub(super) fn reads_a_local(&self, value: Id) -> bool {
        self.graph.postorder(value).into_iter().any(|id| self.graph.op(id) == Op::Local)
    }

    /// The number of elements in a stage with these dimensions.
    pub(super) fn stage_size(&self, dimensions: &[Dimension]) -> u64 {
        let length = |dimension: &Dimension| match *dimension {
            Dimension::Axis(axis) => self.extent(axis),
            Dimension::Window(outer, stride, inner) => {
                self.extent(outer).saturating_mul(stride.into()) + self.extent(inner)
            }
        };
        dimensions.iter().map(length).fold(1, u64::saturating_mul)
    }

    /// Stages a value and schedules its nest, unless it is too large.
    pub(super) fn stage_if_room(&mut self, site: Site, dimensions: Vec<Dimension>, hoists: bool) -> Result<()> {
        let element = self.graph.dtype(self.site(site)?.1).bytes() as u64;
        if dimensions.is_empty()
            || (hoists && !self.can_add_param(self.stage_size(&dimensions).saturating_mul(element)))
            || self.stage_size(&dimensions) > if hoists { LARGEST_STAGE } else { self.local_room() / 2 / element }
        {
            return Ok(());
        }
        let axes = self.stage(site, dimensions, hoists)?;
        let key = self.nest_with(axes[0])?;
        self.schedule_nest(key)?;
        if hoists { self.spread_over_threads(key) } else { Ok(()) }
    }

    /// Puts the summed axis along which the rows are contiguous innermost.
    fn order_summed_axes(&mut self, by_row: Site) -> Result<()> {
        let (reduce, value) = self.site(by_row)?;
        let mut summed = closed(self.graph, reduce);
        summed.sort_by_cached_key(|&range| std::cmp::Reverse(read_stride(self.graph, value, range)));
        self.reorder(&self.numbers(&summed))
    }

    /// Returns whether there are packed panels, and more of them than a core's cache keeps.
    fn pack_panels(&mut self, site: Site, panel: u32, in_panel: u32, rows: u64) -> Result<bool> {
        let (reduce, value) = self.site(site)?;
        let (graph, summed, is_local) = (&*self.graph, self.axes_of(reduce), self.reads_a_local(value));
        let is_contiguous = graph.op(value) == Op::Load
            && graph.gate(value).is_none()
            && stride(graph, value, self.range(in_panel)?) == Some(1);
        if is_contiguous && (is_local || (rows < 16 && !self.is_fixed(value))) {
            return Ok(false);
        }
        let mut outer = self.numbers(graph.open_ranges(value));
        outer.retain(|axis| !is_local && !summed.contains(axis) && *axis != in_panel);
        outer.sort_by_key(|&axis| (axis == panel, axis));
        let is_open = |&axis: &u32| {
            self.range(axis).is_ok_and(|range| graph.depends_on(value, range) && extent(graph, range) > 0)
        };
        let dimensions = outer.into_iter().chain(summed.into_iter().filter(is_open)).chain([in_panel]);
        let dimensions: Vec<Dimension> = dimensions.map(Dimension::Axis).collect();
        let is_large = self.stage_size(&dimensions).saturating_mul(4) > self.target().cache_bytes() / 4;
        let stays_narrow = self.is_fixed(value) && is_widened_load(graph, value);
        self.stage_if_room(site, dimensions, !is_local)?;
        let is_staged = self.site(site)?.1 != value;
        if is_staged && stays_narrow {
            self.apply(Step::Narrow(site))?;
        }
        Ok(is_large && !is_local && is_staged)
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    crate::lower::analysis::gcd(a as i64, b as i64) as u64
}

//! Sums of products on cores with vectors: register tiles over packed panels.
//!
//! One factor is packed into panels and read as vectors, along the *columns*. The other is read an element at a time,
//! along the *rows*. A block of results gathers in a local, and the rest of the kernel runs over that block.

use num_integer::{gcd, lcm};

use super::block_dots::BlockDots;
use super::dot_tiles::DotTiling;
use super::{Dimension, Scheduler, Site, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{
    BlockSum, Contraction, LoopNest, NestKey, closed, contiguous_pair, expands, extent, fixed_count, is_uniform,
    number, outer_reductions, points, read_stride, stride,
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
/// The same where all panels stay in the cache.
const NEAR_BLOCK_ROWS: u64 = 12;
/// Rows below which a panel is not worth a copy.
const FEW_ROWS: u64 = 16;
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
    /// Whether the rows are weights that get no copy, so that each block unpacks its own.
    is_in_place: bool,
    /// Whether the columns may need packing.
    packs: bool,
}

pub(super) enum Tiling {
    Panels(RegisterTiling),
    Dots(DotTiling),
    Blocks(BlockDots),
}

/// The sites of a reduction's factors.
#[derive(Clone, Copy)]
struct Factors {
    by_row: Site,
    by_column: Site,
    result: Site,
    /// An axis of the float sum that gives the result, if the factors are those of a sum within a block.
    blocks: Option<u32>,
    /// The axis that one lane of a dot product adds up.
    terms: Option<u32>,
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

/// The same for a sum over blocks. Each result has two accumulators, and integers add with no latency to hide.
fn block_tile_shapes(rows: u64, columns: u64, lanes: u64, registers: u64) -> Vec<(u64, u64)> {
    let shape = |width: u64| {
        let width = width.min(columns.div_ceil(lanes));
        ((registers.saturating_sub(width + 1) / (2 * width)).clamp(1, rows.clamp(1, MOST_TILE_ROWS)), width)
    };
    [2, 1, 3].map(shape).into()
}

/// The sums of products in a nest that have the same terms for all results.
fn boxed_products<'a>(graph: &'a Graph, nest: &LoopNest) -> impl Iterator<Item = Contraction> + 'a {
    Contraction::under(graph, nest.store)
        .filter(|found| found.depth(graph).iter().all(|&range| is_uniform(graph, range)))
}

fn only_block_sum(graph: &Graph, nest: &LoopNest) -> Option<BlockSum> {
    let &[reduce] = &outer_reductions(graph, nest.store)[..] else { return None };
    BlockSum::of(graph, reduce)
}

pub(super) fn is_widened_load(graph: &Graph, value: Id) -> bool {
    graph.op(value) == Op::Cast && graph.op(graph.sources(value)[0]) == Op::Load
}

/// Whether a factor is a plain load, or one of narrower floats, whose elements lie side by side along the ranges.
fn is_run(graph: &Graph, value: Id, ranges: &[Id]) -> bool {
    let is_widened = is_widened_load(graph, value) && graph.dtype(value).is_float();
    let load = if is_widened { graph.sources(value)[0] } else { value };
    let follows = |at: usize| stride(graph, load, ranges[at]) == i64::try_from(points(graph, &ranges[at + 1..])).ok();
    graph.op(load) == Op::Load && graph.gate(load).is_none() && (0..ranges.len()).all(follows)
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

    /// The rows of this many terms that stay in the cache, or in a local, while the panels pass.
    fn rows_held(&self, depth: u64) -> u64 {
        (self.target().cache_bytes().min(self.local_room()) * 3 / 8 / depth.saturating_mul(4).max(1)).max(1)
    }

    /// For quantised factors the larger stays where it is, and the other is packed if it fills enough lanes.
    fn block_tiling(&self, nest: &LoopNest, found: BlockSum, free: &[Id]) -> Option<Tiling> {
        let graph = &*self.graph;
        let own = [0, 1].map(|side| found.block.own_ranges(graph, side, free));
        let size = |side: usize| (self.is_fixed(found.block.factors[side]), points(graph, &own[side]));
        let (larger, runs) = (usize::from(size(1) >= size(0)), [0, 1].map(|side| self.longest_run(nest, &own[side])));
        let (dot, _) = self.dot_for(found.block, |_| true, [0, 0])?;
        let (lanes, columns) = (dot.lanes(), points(graph, &runs[1 - larger]));
        let dots = self.block_dots(found, larger, free).filter(|_| 2 * columns <= lanes);
        dots.map(Tiling::Blocks).or_else(|| {
            let [rows, columns] = [larger, 1 - larger].map(|side| self.numbers(&runs[side]));
            let tiling = RegisterTiling { rows, columns, lanes, is_in_place: true, packs: true };
            (!tiling.columns.is_empty()).then_some(Tiling::Panels(tiling))
        })
    }

    /// The nest's largest sum of products, if tiles over the `free` ranges suit it.
    pub(super) fn register_tiling(&self, nest: &LoopNest, free: &[Id]) -> Option<Tiling> {
        let graph = &*self.graph;
        if let Some(found) = only_block_sum(graph, nest) {
            return self.block_tiling(nest, found, free);
        }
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
        // Panels of a packed factor would take more memory than it does.
        let stays = factors.map(|factor| {
            let is_packed = expands(graph, factor) && !is_widened_load(graph, factor);
            self.is_fixed(factor) && (is_packed || self.target().keeps_weights_in_place())
        });
        let is_read_in_place = |side: usize| {
            is_run(graph, factors[side], &runs[side])
                && points(graph, &runs[1 - side]) < FEW_ROWS
                && !self.is_fixed(factors[side])
        };
        // Per result: lanes that go unused, packing that no weight binding pays for, and a transposed epilogue.
        let cost = |&side: &usize| {
            let (columns, rows) = (points(graph, &runs[side]), points(graph, &runs[1 - side]));
            let is_fixed = self.is_fixed(factors[side]);
            let is_dot = summed.iter().any(|&range| read_stride(graph, factors[side], range) == 1);
            let is_read_in_place = is_read_in_place(side);
            let fewest_rows = if is_read_in_place { 2 } else { 4 };
            if stays[side] || columns < 2 || (rows < fewest_rows && !is_fixed) || (rows == 1 && is_dot) {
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
            let packing = if is_fixed || is_read_in_place {
                0.0
            } else {
                depth as f64 / uses as f64 * if is_gathered { 4.0 } else { 0.5 }
            };
            let is_transposed = runs[side].last().is_none_or(|&range| stride(graph, nest.store, range) != Some(1));
            Some((products + packing + f64::from(is_transposed), side))
        };
        (lanes > 1 && found.size(graph) >= SMALLEST && depth > 2).then_some(())?;
        let panels = [1, 0].iter().filter_map(cost).min_by(|a, b| a.0.total_cmp(&b.0));
        let staging = |side: usize| {
            let (rows, columns) = (factors[1 - side], points(graph, &runs[side]));
            let is_staged =
                (!self.is_fixed(rows) || stays[1 - side]) && (graph.op(rows) != Op::Load || graph.gate(rows).is_some());
            f64::from(is_staged) * depth as f64 / columns as f64 / 2.0
        };
        let is_better = |dots: &DotTiling| {
            panels.is_none_or(|(cycles, side)| {
                dots.cycles < cycles + staging(side) || (stays[1 - side] && self.rows_held(depth) < 3)
            })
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
            is_in_place: stays[1 - side],
            packs: !is_read_in_place(side),
        }))
    }

    /// The sums of products in the nest that have the contraction's rows in one factor and its columns in the other.
    fn tiled_reductions(&self, nest: &LoopNest, shape: &RegisterTiling) -> Vec<Factors> {
        let graph = &*self.graph;
        let mentions = |factor: Id, axes: &[u32]| {
            graph.open_ranges(factor).iter().filter(|&&range| axes.contains(&number(graph, range))).count()
        };
        let sites = |Contraction { reduce, factors, .. }, blocks: Option<u32>| {
            let axis = number(graph, graph.sources(reduce)[1]);
            let counts = |side: usize| (mentions(factors[side], &shape.rows), mentions(factors[side], &shape.columns));
            let side = (0..2)
                .find(|&side| counts(side) == (0, shape.columns.len()) && counts(1 - side) == (shape.rows.len(), 0))?;
            let (sites, result) = ([Site::Left(axis), Site::Right(axis)], Site::Result(blocks.unwrap_or(axis)));
            Some(Factors { by_row: sites[1 - side], by_column: sites[side], result, blocks, terms: None })
        };
        match only_block_sum(graph, nest) {
            Some(found) => sites(found.block, self.axes_of(found.reduce).first().copied()).into_iter().collect(),
            None => boxed_products(graph, nest).filter_map(|found| sites(found, None)).collect(),
        }
    }

    /// The axes that a result sums over, outermost first.
    fn summed_axes(&self, sum: Factors) -> Result<Vec<u32>> {
        let blocks = sum.blocks.map(|axis| self.closer(axis)).transpose()?;
        Ok(blocks.into_iter().chain([self.site(sum.by_row)?.0]).flat_map(|reduce| self.axes_of(reduce)).collect())
    }

    fn merged(&mut self, axes: &[u32]) -> Result<Option<u32>> {
        for &inner in axes.iter().skip(1) {
            self.apply(Step::Merge(axes[0], inner))?;
        }
        Ok(axes.first().copied())
    }

    /// The axes of the rows, as one if a staged factor treats them so. A window can then slide along all of them.
    fn joined_rows(&mut self, sums: &[Factors], rows: &[u32]) -> Result<Vec<u32>> {
        let (&[sum], &[outer, inner]) = (sums, rows) else { return Ok(rows.to_vec()) };
        let (value, pair) = (self.site(sum.by_row)?.1, [self.range(outer)?, self.range(inner)?]);
        let is_plain = self.graph.op(value) == Op::Load && self.graph.gate(value).is_none();
        if is_plain || contiguous_pair(self.graph, value, &pair) != Some(pair.into()) {
            return Ok(rows.to_vec());
        }
        self.merged(rows).map(|_| vec![outer])
    }

    pub(super) fn tile(&mut self, key: NestKey, shape: &RegisterTiling) -> Result<()> {
        let nest = self.nest(key)?;
        let (mut sums, free) = (self.tiled_reductions(&nest, shape), self.numbers(&self.free_ranges(&nest)));
        let columns = shape.columns.iter().fold(1, |columns: u64, &axis| columns.saturating_mul(self.extent(axis)));
        let row_axes = self.joined_rows(&sums, &shape.rows)?;
        // What each block of a column has one of.
        let mut of_blocks = Vec::new();
        for sum in &mut sums {
            // The excess of a factor that stays in place would be a copy beside it, which for blocks is large.
            let moved = if shape.is_in_place && sum.blocks.is_none() { sum.by_column } else { sum.by_row };
            match (self.offset_for_dots(moved)?, sum.blocks) {
                (excess, Some(axis)) => {
                    of_blocks.extend(excess.into_iter().chain([Site::Left(axis), Site::Right(axis)]))
                }
                (Some(excess), None) => {
                    let open = self.numbers(self.graph.open_ranges(self.site(excess)?.1));
                    self.stage_if_room(excess, open.into_iter().map(Dimension::Axis).collect(), true)?;
                }
                (None, None) => {}
            }
            sum.terms = self.split_terms(sum.by_row, shape.lanes)?;
            if !shape.is_in_place {
                self.stage_rows(*sum, &free, columns)?;
            }
            self.order_summed_axes(sum.by_row)?;
        }
        let (row, Some(column)) = (self.merged(&row_axes)?, self.merged(&shape.columns)?) else { return Ok(()) };
        let rows = row.map_or(1, |row| self.extent(row));
        // A dot product may need a register before it is added.
        let registers = self.target().vector_registers() - u64::from(sums.iter().any(|sum| sum.terms.is_some()));
        let depth = |axes: Vec<u32>| axes.iter().fold(1, |depth: u64, &axis| depth.saturating_mul(self.extent(axis)));
        let depths = sums.iter().map(|&sum| self.summed_axes(sum).map(depth));
        let held = self.rows_held(depths.sum::<Result<u64>>()?);
        let tallest = if shape.is_in_place && held < MOST_TILE_ROWS { rows.min(held) } else { rows };
        let shapes = if of_blocks.is_empty() { tile_shapes } else { block_tile_shapes };
        let tiles = shapes(tallest, columns, shape.lanes, registers);
        let (height, width) = self.choose(tiles[0], &tiles[1..]);
        let weight_bytes = self.weight_bytes(&sums)?;
        let mut in_panel = self.split(column, width * shape.lanes, Tail::Mask)?;
        // Weights that are read once may come faster as several streams, so the parts of each panel are packed far apart.
        let is_streamed =
            rows <= height && shape.packs && weight_bytes.is_some_and(|bytes| bytes > self.target().cache_bytes());
        let usual = self.target().panel_streams();
        let streams = if is_streamed { gcd(width, self.choose(usual, &[if usual > 1 { 1 } else { 4 }])) } else { 1 };
        let part = (streams > 1).then_some(in_panel);
        if let Some(part) = part {
            in_panel = self.split(part, width / streams * shape.lanes, Tail::Mask)?;
        }
        let mut order: Vec<u32> =
            free.into_iter().filter(|axis| !shape.rows.contains(axis) && !shape.columns.contains(axis)).collect();
        let beside = order.iter().chain([&column]).filter(|_| !shape.is_in_place);
        let blocks_beside = beside.fold(1, |blocks: u64, &axis| blocks.saturating_mul(self.extent(axis)));
        // Weights that stay in the cache need no tall blocks, and short ones walk the results nearly in order.
        let stays_near = !shape.is_in_place
            && rows > *BLOCK_ROWS.end()
            && stride(self.graph, self.nest(key)?.store, self.range(in_panel)?) == Some(1)
            && weight_bytes.is_some_and(|bytes| bytes <= self.target().cache_bytes() / 2);
        let most_rows =
            (rows.saturating_mul(blocks_beside) / ENOUGH_BLOCKS).clamp(*BLOCK_ROWS.start(), *BLOCK_ROWS.end());
        let most_rows = if stays_near { NEAR_BLOCK_ROWS.next_multiple_of(height) } else { most_rows };
        let most_rows = self.choose(most_rows, &[most_rows / 2, most_rows * 2, most_rows / 4]);
        let mut multiple = if stays_near { height } else { lcm(height, shape.lanes) };
        let most_rows = if shape.is_in_place {
            multiple = if held < multiple { height.min(held) } else { multiple };
            most_rows.min(held) / multiple * multiple
        } else {
            most_rows
        };
        let (prefetches, is_by_columns) = (self.choose(!stays_near, &[stays_near]), self.choose(false, &[true]));
        let in_block = match row {
            Some(row) if rows > most_rows => {
                order.push(row);
                let block = rows.div_ceil(rows.div_ceil(most_rows.max(1))).next_multiple_of(multiple);
                Some(self.split(row, block, Tail::Shrink)?)
            }
            row => row,
        };
        let block: Vec<u32> = in_block.into_iter().chain(part).chain([in_panel]).collect();
        order.insert(order.len() - usize::from(is_by_columns && in_block != row), column);
        self.reorder(&[order, block.clone()].concat())?;
        for sum in sums {
            let is_far = shape.packs && self.pack_panels(sum, part, column, in_panel)?;
            for &site in &of_blocks {
                self.pack_beside_panels(site, in_block, column, in_panel)?;
            }
            if shape.is_in_place {
                self.unpack_rows(sum, in_block)?;
            }
            let tile = self.stage(sum.result, block.iter().map(|&axis| Dimension::Axis(axis)).collect(), false)?;
            let vectors = tile[tile.len() - 1];
            sum.terms.map_or(Ok(()), |terms| self.narrow_for_dots(terms))?;
            self.split_as(vectors, shape.lanes, Tail::Mask, AxisKind::Vector)?;
            self.apply(Step::Mark(vectors, AxisKind::Unroll))?;
            part.map_or(Ok(()), |_| self.apply(Step::Mark(tile[tile.len() - 2], AxisKind::Unroll)))?;
            if let Some(row) = in_block.map(|_| tile[0]) {
                self.split_as(row, height, Tail::Clamp, AxisKind::Unroll)?;
                // The first tile would wait for each panel, unless the tiles before have shared the work of fetching it.
                if prefetches && is_far && self.extent(row) > 1 {
                    self.apply(Step::Prefetch(sum.by_column, row))?;
                }
            }
            let kept = self.axes_of(self.site(sum.by_row)?.0).into_iter().find(|&axis| Some(axis) != sum.terms);
            sum.terms.map_or(Ok(()), |terms| self.apply(Step::Dot(terms)))?;
            if let Some(axis) = kept.filter(|_| shape.is_in_place) {
                self.merge_summed_axes(axis)?;
            }
        }
        self.vectorise(key, &block)
    }

    /// The size of the first sum's columns, if those are weights.
    fn weight_bytes(&self, sums: &[Factors]) -> Result<Option<u64>> {
        let Some(sum) = sums.first() else { return Ok(None) };
        let value = self.site(sum.by_column)?.1;
        Ok(self.is_fixed(value).then(|| points(self.graph, self.graph.open_ranges(value)).saturating_mul(4)))
    }

    /// Computes a factor that is more than a load once, ahead of the tiles: with its padding, say.
    /// A factor that is summed across its rows is turned, or each tile would use a sliver of a cache line for each term.
    fn stage_rows(&mut self, Factors { by_row: site, terms, .. }: Factors, free: &[u32], columns: u64) -> Result<()> {
        let (reduce, value) = self.site(site)?;
        let (graph, summed) = (&*self.graph, self.axes_of(reduce));
        let is_near = |&range: &Id| read_stride(graph, value, range) < 16;
        let is_long = points(graph, &closed(graph, reduce)) >= 128;
        let turns = is_long && columns >= 48 && !graph.sources(reduce)[1..].iter().any(is_near);
        let is_plain = |load: Id| graph.op(load) == Op::Load && graph.gate(load).is_none();
        let is_ready = match terms {
            None => is_plain(value),
            Some(terms) => {
                let load = graph.sources(value).first().copied().filter(|_| is_widened_load(graph, value));
                let (range, width) = (self.range(terms)?, 4 / self.extent(terms) as usize);
                load.is_some_and(|load| {
                    is_plain(load) && stride(graph, load, range) == Some(1) && graph.dtype(load).bytes() == width
                })
            }
        };
        if is_ready && !turns {
            return Ok(());
        }
        let mut dimensions = self.footprint(reduce, value);
        dimensions
            .sort_by_key(|dimension| turns && matches!(dimension, Dimension::Axis(axis) if summed.contains(axis)));
        dimensions.sort_by_key(|dimension| terms.is_some_and(|terms| *dimension == Dimension::Axis(terms)));
        let is_local = self.reads_a_local(value);
        if is_local {
            dimensions.retain(|&(Dimension::Axis(axis) | Dimension::Window(_, _, axis))| {
                free.contains(&axis) || summed.contains(&axis)
            });
        }
        self.stage_if_room(site, dimensions, !is_local)
    }

    /// Computes a block of rows into a local, unless they are read as they lie.
    fn unpack_rows(&mut self, sum: Factors, in_block: Option<u32>) -> Result<()> {
        let (value, mut summed) = (self.site(sum.by_row)?.1, self.summed_axes(sum)?);
        summed.sort_by_key(|&axis| Some(axis) == sum.terms);
        if self.graph.op(value) != Op::Load {
            let dimensions = in_block.into_iter().chain(summed).map(Dimension::Axis).collect();
            self.attempt(|scheduler| scheduler.stage_if_room(sum.by_row, dimensions, false));
        }
        Ok(())
    }

    /// Merges the axes of a sum wherever its factors treat two as one.
    fn merge_summed_axes(&mut self, mut axis: u32) -> Result<()> {
        loop {
            let reduce = self.closer(axis)?;
            let (term, summed) = (self.graph.sources(reduce)[0], closed(self.graph, reduce));
            let Some(pair) = contiguous_pair(self.graph, term, &summed) else { return Ok(()) };
            axis = number(self.graph, pair.0);
            self.apply(Step::Merge(axis, number(self.graph, pair.1)))?;
        }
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

    /// Packs a value that the rows share, such as the scales of the columns' blocks, in the order of the panels.
    fn pack_beside_panels(&mut self, site: Site, row: Option<u32>, panel: u32, in_panel: u32) -> Result<()> {
        let Ok((_, value)) = self.site(site) else { return Ok(()) };
        let mut open = self.numbers(self.graph.open_ranges(value));
        if !open.contains(&in_panel) || row.is_some_and(|row| open.contains(&row)) || self.reads_a_local(value) {
            return Ok(());
        }
        open.sort_by_key(|&axis| (axis == in_panel, axis != panel, axis));
        self.stage_if_room(site, open.into_iter().map(Dimension::Axis).collect(), true)
    }

    /// Returns whether there are packed panels, and more of them than a core's cache keeps.
    fn pack_panels(&mut self, sum: Factors, part: Option<u32>, panel: u32, in_panel: u32) -> Result<bool> {
        let site = sum.by_column;
        let value = self.site(site)?.1;
        let (graph, mut summed, is_local) = (&*self.graph, self.summed_axes(sum)?, self.reads_a_local(value));
        if is_local && graph.op(value) == Op::Load && is_run(graph, value, &[self.range(in_panel)?]) {
            return Ok(false);
        }
        let mut outer = self.numbers(graph.open_ranges(value));
        outer.retain(|axis| !is_local && !summed.contains(axis) && *axis != in_panel);
        outer.sort_by_key(|&axis| (Some(axis) != part, axis == panel, axis));
        let is_open = |&axis: &u32| {
            self.range(axis).is_ok_and(|range| graph.depends_on(value, range) && extent(graph, range) > 0)
        };
        summed.retain(|&axis| Some(axis) != sum.terms);
        let dimensions = outer.into_iter().chain(summed.into_iter().filter(is_open)).chain([in_panel]).chain(sum.terms);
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

//! The heuristic for cores with vectors and caches.

use super::register_tiles::Tiling;
use super::{Scheduler, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{Contraction, NestKey, closed, extent, is_uniform, kind, number, points, stride};
use crate::uop::{AxisKind, Id, Op, Sources};

/// Vector instructions below which waking other threads costs more than it saves.
const THREADED_WORK: u64 = 12_000;
/// Tasks that are enough to keep any number of threads evenly busy.
const ENOUGH_TASKS: u64 = 128;
/// Rows of a fused kernel that are worked on together; every common tile height divides it.
const ROW_BLOCK: u64 = 24;
const TILE_ROWS: u64 = 6;

impl Scheduler<'_> {
    pub(super) fn for_cores(&mut self, root: NestKey, stages: &[NestKey]) -> Result<()> {
        if stages.is_empty() {
            self.split_divided_axes(root)?;
            let nest = self.nest(root)?;
            if self.register_tiling(&nest, &self.free_ranges(&nest)).is_none() {
                self.split_long_reduction(root)?;
            }
        } else if !self.spread_short_rows(root)? {
            self.block_rows(root)?;
        }
        stages.iter().copied().chain([root]).try_for_each(|key| self.schedule_nest(key))?;
        self.spread_over_threads(root)
    }

    /// Moves a block of rows into the stages of a fused kernel, if one of them is a contraction over those rows.
    fn block_rows(&mut self, root: NestKey) -> Result<()> {
        let rows: Sources = self.nest(root)?.ranges.into_iter().filter(|&range| self.scopes_a_stage(range)).collect();
        let shares_a_factor = |&range: &Id| {
            let mut sums = self.order.iter().filter_map(|&id| Contraction::proper(self.graph, id));
            sums.any(|Contraction { factors, .. }| {
                let is_matrix =
                    |factor: Id| self.graph.open_ranges(factor).iter().filter(|open| !rows.contains(open)).count() > 1;
                factors.iter().any(|&factor| self.graph.depends_on(factor, range))
                    && factors.iter().any(|&factor| is_matrix(factor) && !self.graph.depends_on(factor, range))
            })
        };
        let Some(row) = rows.iter().rev().copied().find(shares_a_factor).map(|range| number(self.graph, range)) else {
            return self.overlap_passes(root, &rows);
        };
        let row_bytes = (self.target().local_bytes() - self.local_room()).max(1);
        let block = self
            .choose(ROW_BLOCK, &[2 * ROW_BLOCK, ROW_BLOCK / 2])
            .min(self.target().local_bytes() * 3 / 4 / row_bytes);
        // A block that room has cut short should still be whole tiles.
        let block = if block > TILE_ROWS { block - block % TILE_ROWS } else { block };
        if block < 2 {
            return Ok(());
        }
        let mut order = self.numbers(&rows);
        order.sort_by_key(|&axis| axis == row);
        self.reorder(&order)?;
        let in_block = if self.extent(row) > block { self.split(row, block, Tail::Shrink)? } else { row };
        self.apply(Step::Spread(in_block))
    }

    /// Passes over a row take turns at waiting for memory and at computing, unless they ask for memory ahead.
    fn overlap_passes(&mut self, root: NestKey, rows: &[Id]) -> Result<()> {
        const SHORTEST_ROW: u64 = 256;
        let (nest, graph) = (self.nest(root)?, &*self.graph);
        let (&[along], Some(&row)) = (self.free_ranges(&nest).as_slice(), rows.last()) else { return Ok(()) };
        let is_far = points(graph, &nest.ranges).saturating_mul(4) > self.target().cache_bytes();
        let is_row = stride(graph, nest.store, along) == Some(1)
            && stride(graph, nest.store, row).is_some()
            && extent(graph, along) >= SHORTEST_ROW;
        let axis = number(graph, row);
        if is_far && is_row && self.choose(true, &[false]) { self.apply(Step::Ahead(axis)) } else { Ok(()) }
    }

    /// Orders, tiles and vectorises the loops of one nest that no stage depends on.
    pub(super) fn schedule_nest(&mut self, key: NestKey) -> Result<()> {
        self.split_divided_axes(key)?;
        let nest = self.nest(key)?;
        let free = self.free_ranges(&nest);
        let scoping = nest.ranges.iter().copied().filter(|range| !free.contains(range));
        let (order, shape) = (
            self.numbers(&scoping.chain(free.iter().copied()).collect::<Sources>()),
            self.register_tiling(&nest, &free),
        );
        self.reorder(&order)?;
        match shape {
            Some(Tiling::Panels(shape)) => return self.tile(key, &shape),
            Some(Tiling::Dots(shape)) => return self.tile_dots(&self.numbers(&free), &shape),
            Some(Tiling::Blocks(shape)) => return self.tile_blocks(&self.numbers(&free), &shape),
            None => {}
        }
        self.merge_contiguous_axes(key)?;
        let axes = self.numbers(&self.free_ranges(&self.nest(key)?));
        self.vectorise(key, &axes)
    }

    /// Makes tasks of the outermost loops of a nest that is launched.
    pub(super) fn spread_over_threads(&mut self, key: NestKey) -> Result<()> {
        let nest = self.nest(key)?;
        self.spread_statement(nest.statement, nest.store)
    }

    /// The same for any `end`, whose work lies under `inner`.
    pub(super) fn spread_statement(&mut self, statement: Id, inner: Id) -> Result<()> {
        let graph = &*self.graph;
        let ranges = if graph.op(statement) == Op::End { closed(graph, statement) } else { Sources::new() };
        let is_own = |id: Id| graph.op(id) != Op::After || !self.is_hoisted(id);
        let runs = |id: Id| {
            points(
                graph,
                &graph
                    .open_ranges(id)
                    .iter()
                    .copied()
                    .filter(|&range| kind(graph, range) != AxisKind::Vector)
                    .collect::<Sources>(),
            )
        };
        let is_data = |&id: &Id| graph.dtype(id) != crate::uop::DType::INDEX;
        let work =
            graph.postorder_where(inner, is_own).into_iter().filter(is_data).map(runs).fold(0, u64::saturating_add);
        if !self.target().has_threads() || work < THREADED_WORK {
            return Ok(());
        }
        let loops: Sources = ranges.iter().copied().filter(|&range| kind(graph, range) == AxisKind::Loop).collect();
        // A loop inside any stage's scope would have each of its tasks compute that stage again.
        let stages = self.order.iter().filter(|&&id| graph.op(id) == Op::After);
        let depths = stages.filter_map(|&stage| loops.iter().rposition(|&range| graph.depends_on(stage, range)));
        let scoping = depths.min().map_or(loops.len(), |last| last + 1);
        let outermost: Sources =
            loops[..scoping].iter().copied().take_while(|&range| is_uniform(graph, range)).collect();
        let mut tasks = 1u64;
        for axis in self.numbers(&outermost) {
            let (each, length) = (work / tasks.saturating_mul(self.extent(axis)).max(1), self.extent(axis));
            if tasks >= ENOUGH_TASKS {
                break;
            }
            // Finding a task's place among several axes takes divisions, which a task of a few instructions would feel.
            if (tasks > 1 && each < 256) || length >= 1 << 30 {
                self.split(axis, (1024 / each.max(1)).max(length >> 20), Tail::Shrink)?;
                return self.apply(Step::Mark(axis, AxisKind::Thread));
            }
            self.apply(Step::Mark(axis, AxisKind::Thread))?;
            tasks = tasks.saturating_mul(length);
        }
        Ok(())
    }
}

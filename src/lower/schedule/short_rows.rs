//! Fused kernels whose rows are too short to fill a vector or a work group take a block of rows at a time. So do
//! those whose rows lie side by side in memory, as for a softmax over channels.

use super::{Scheduler, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{Contraction, NestKey, by_stride, fixed_count, number, points, stride};
use crate::uop::{Id, Op, Sources};

/// The points of a short row, and those that a block should have: on cores, and on work groups.
const SHORT_ROW: [u64; 2] = [32, 64];
const BLOCK: [u64; 2] = [1024, 2048];
/// The points of a row that lies across memory, up to which a block of such rows fits a local; and the rows of that block.
pub(crate) const LONGEST_ACROSS: u64 = 256;
const ROWS_ACROSS: u64 = 64;
/// The stages of a norm or a softmax.
const MOST_STAGES: usize = 4;
/// More rows than the groups that a multiprocessor holds.
const MANY_ROWS: u64 = 32;

impl Scheduler<'_> {
    /// Whether neighbours along one of these rows of a fused kernel lie side by side in some buffer that lanes could read.
    pub(super) fn lies_across(&self, rows: &[Id]) -> bool {
        let graph = &*self.graph;
        let is_beside = |&id: &Id| {
            matches!(graph.op(id), Op::Load | Op::Store)
                && graph.op(graph.storage(graph.sources(id)[0])) == Op::Param
                && graph.open_ranges(id).iter().any(|&range| !self.scopes_a_stage(range))
                && rows.iter().any(|&row| stride(graph, id, row) == Some(1))
        };
        let has_tiles = |&id: &Id| Contraction::proper(graph, id).is_some_and(|found| found.has_reuse(graph));
        let is_unfit = |id: &Id| has_tiles(id) || graph.dtype(*id).is_vector();
        self.target().work_group_items() == 1 && self.order.iter().any(is_beside) && !self.order.iter().any(is_unfit)
    }

    /// Returns whether it has.
    pub(super) fn spread_short_rows(&mut self, root: NestKey) -> Result<bool> {
        let (nest, graph) = (self.nest(root)?, &*self.graph);
        let mut rows = by_stride(graph, nest.store, &nest.ranges);
        rows.retain(|range| self.scopes_a_stage(*range));
        let own = |&id: &_| {
            points(
                graph,
                &graph.open_ranges(id).iter().copied().filter(|open| !rows.contains(open)).collect::<Sources>(),
            )
        };
        let (kind, mut length) =
            (usize::from(self.target().work_group_items() > 1), self.order.iter().map(own).max().unwrap_or(1));
        // Blocks must leave enough rows for threads.
        let wanted = BLOCK[kind].min(points(graph, &rows).saturating_mul(length) / [8, 256][kind]);
        // With a warp for each of many rows, too few bytes are under way. Odd rows have no vectors, and so smaller blocks.
        let is_for_warps = self
            .target()
            .warps()
            .is_some_and(|warps| points(graph, &rows) > MANY_ROWS * warps.multiprocessors)
            && self.order.iter().filter(|&&id| graph.op(id) == Op::Local).count() <= MOST_STAGES
            && !self.order.iter().any(|&id| Contraction::proper(graph, id).is_some_and(|found| found.has_reuse(graph)));
        let wanted = if is_for_warps && length % 2 == 1 { wanted.min(BLOCK[kind] / 2) } else { wanted };
        let is_across = length <= LONGEST_ACROSS && self.lies_across(&rows);
        let wanted = if is_across { wanted.max(ROWS_ACROSS * length) } else { wanted };
        if (length > SHORT_ROW[kind] && !is_across && !is_for_warps)
            || wanted < 4 * length
            || rows.iter().any(|&row| fixed_count(graph, row).is_none())
        {
            return Ok(false);
        }
        let axes: Vec<u32> = rows.iter().map(|&row| number(graph, row)).collect();
        Ok(self.attempt(|scheduler| {
            scheduler.reorder(&axes)?;
            for &axis in axes.iter().rev() {
                let (block, extent) = (1 << (wanted / length).max(1).ilog2(), scheduler.extent(axis));
                if block < 2 {
                    break;
                }
                let inner = if extent > block { scheduler.split(axis, block, Tail::Mask)? } else { axis };
                scheduler.apply(Step::Spread(inner))?;
                length *= block.min(extent);
            }
            Ok(())
        }))
    }
}

//! Fused kernels whose rows are too short to fill a vector or a work group take a block of rows at a time.

use super::{Scheduler, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{NestKey, by_stride, fixed_count, number, points};
use crate::uop::Sources;

/// The points of a short row, and those that a block should have: on cores, and on work groups.
const SHORT_ROW: [u64; 2] = [32, 64];
const BLOCK: [u64; 2] = [1024, 2048];

impl Scheduler<'_> {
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
        if length > SHORT_ROW[kind] || wanted < 4 * length || rows.iter().any(|&row| fixed_count(graph, row).is_none())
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

//! The heuristic for devices with work groups.

use super::nests::{NestKey, read_stride};
use super::{Dimension, Scheduler, Site, Step, Tail};
use crate::error::Result;
use crate::lower::loops::{closed, extent, number, points};
use crate::uop::{AxisKind, Sources};

const GROUP_ITEMS: u64 = 256;
/// Results below which one item for each would leave most of a device idle.
const FEW_RESULTS: u64 = 4096;

impl Scheduler<'_> {
    pub(super) fn for_work_groups(&mut self, root: NestKey) -> Result<()> {
        let stages = self.local_nests();
        self.split_divided_axes(root)?;
        let nest = self.nest(root)?;
        let (free, is_fused) = (self.free_ranges(&nest), !stages.is_empty());
        let rows =
            self.numbers(&nest.ranges.iter().copied().filter(|range| !free.contains(range)).collect::<Sources>());
        self.reorder(&[rows.clone(), self.numbers(&free)].concat())?;
        if is_fused {
            stages.into_iter().chain([root]).try_for_each(|key| self.share_among_items(key))?;
            return self.mark_all(&rows, AxisKind::Thread);
        }
        self.merge_contiguous_axes(root)?;
        let free = self.free_ranges(&self.nest(root)?);
        let (mut axes, results) = (self.numbers(&free), points(self.graph, &free));
        if self.group_reduction(root, results < FEW_RESULTS)? {
            return self.mark_all(&axes, AxisKind::Thread);
        }
        // Neighbouring items store neighbouring elements.
        let mut room = self.group_items();
        while let Some(&axis) = axes.last().filter(|_| room > 1) {
            if self.extent(axis) > room {
                self.split_as(axis, room, Tail::Mask, AxisKind::Item)?;
                break;
            }
            room /= self.extent(axis);
            self.apply(Step::Mark(axis, AxisKind::Item))?;
            axes.pop();
        }
        self.mark_all(&axes, AxisKind::Thread)
    }

    fn group_items(&self) -> u64 {
        GROUP_ITEMS.min(self.target().work_group_items())
    }

    fn mark_all(&mut self, axes: &[u32], kind: AxisKind) -> Result<()> {
        axes.iter().try_for_each(|&axis| self.apply(Step::Mark(axis, kind)))
    }

    /// Spreads one nest of a fused kernel over the items of its work group.
    fn share_among_items(&mut self, key: NestKey) -> Result<()> {
        let axes = self.numbers(&self.free_ranges(&self.nest(key)?));
        if axes.is_empty() { self.group_reduction(key, true).map(drop) } else { self.mark_all(&axes, AxisKind::Item) }
    }

    /// Has the items of a group each fold a share of one long reduction, if results are few or its loads contiguous.
    fn group_reduction(&mut self, key: NestKey, has_few_results: bool) -> Result<bool> {
        let nest = self.nest(key)?;
        let &[reduce] = self.outer_reductions(&nest).as_slice() else { return Ok(false) };
        let (graph, value) = (&*self.graph, self.graph.sources(reduce)[0]);
        let Some(range) = closed(graph, reduce).into_iter().max_by_key(|&range| extent(graph, range)) else {
            return Ok(false);
        };
        let is_reused = |factors: [_; 2]| {
            factors.iter().all(|&factor| graph.open_ranges(factor).len() < graph.open_ranges(value).len())
        };
        let is_contiguous = read_stride(graph, value, range) == 1 && !self.factors(reduce).is_some_and(is_reused);
        let length = extent(graph, range);
        if length < 128 || !(has_few_results || is_contiguous) || self.local_room() < 8 * GROUP_ITEMS {
            return Ok(false);
        }
        let (axis, items) = (number(graph, range), (length.isqrt().next_power_of_two() * 2).min(self.group_items()));
        let share = self.split(axis, items, Tail::Mask)?;
        self.apply(Step::Partial(share))?;
        let filled = self.stage(Site::Result(axis), vec![Dimension::Axis(share)], false)?;
        self.mark_all(&filled, AxisKind::Item).map(|()| true)
    }
}

//! Schedules for devices with work groups: the step that lays a nest over them, and the heuristic that plans it.

mod chains;
mod flash_attention;
mod folds;
mod group;
mod heuristic;
mod matrix;
mod next_row;
mod online_softmax;
mod panels;
mod persistent;
mod pipeline;
mod plan;
mod product_plans;
mod promotion;
mod runs;
mod share;
mod split;
mod sweep;
mod tiles;
mod unfuse;
mod unpacking;
mod warps;

pub use plan::GroupPlan;
pub use warps::{MatrixUnit, Warps};

use super::Scheduler;
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::{NestKey, by_stride, extent, is_uniform, is_unscheduled, kind, number, points};
use crate::uop::{AxisKind, Id, Op, Sources, Space};
use group::Group;
use plan::Plan;

/// Points of a nest up to which its indices cannot overflow.
const MOST_POINTS: u64 = 1 << 56;

/// A nest of plain loops that is a kernel of its own.
struct Launch {
    statement: Id,
    store: Id,
    /// The ranges that its stages are redone for, and the others from the largest stride of its store to the smallest.
    rows: Sources,
    ranges: Sources,
    /// The filled locals that it reads, producers first.
    stages: Vec<Id>,
}

impl Scheduler<'_> {
    /// The nest that fills the param of a slot.
    fn launch_of(&self, slot: u32) -> Result<Launch> {
        let graph = &*self.graph;
        let found = self.nest(NestKey { is_local: false, slot }).ok().filter(|nest| self.is_launched(nest.statement));
        let Some(nest) = found else { bail!(Schedule, "no nest of plain loops fills p{slot}") };
        let (statement, store) = (nest.statement, nest.store);
        self.check_unordered()?;
        let own = graph.postorder_where(statement, |id| graph.op(id) != Op::After || !self.is_hoisted(id));
        let is_plain = |&id: &Id| match (graph.op(id), graph.sources(id)) {
            (Op::Range, _) => matches!(kind(graph, id), AxisKind::Loop | AxisKind::Unroll) && extent(graph, id) > 0,
            (Op::After, &[_, fill]) => graph.op(fill) == Op::End && is_unscheduled(graph, id),
            (Op::End, sources) => {
                sources[1..].iter().all(|&range| kind(graph, range) == AxisKind::Loop && is_uniform(graph, range))
            }
            (op, _) => {
                !matches!(op, Op::After | Op::Group)
                    && !graph.dtype(id).is_vector()
                    && points(graph, graph.open_ranges(id)) < MOST_POINTS
            }
        };
        ensure!(own.iter().all(is_plain), Schedule, "the nest that fills p{slot} is not one of plain loops");
        let stages: Vec<Id> = own.into_iter().filter(|&id| graph.op(id) == Op::After).collect();
        let all = by_stride(graph, store, &nest.ranges);
        let (rows, ranges): (Sources, Sources) =
            all.into_iter().partition(|&range| stages.iter().any(|&stage| graph.depends_on(stage, range)));
        let is_by_rows = stages.iter().all(|&stage| graph.open_ranges(stage).iter().all(|range| rows.contains(range)));
        ensure!(is_by_rows, Schedule, "a stage of the nest that fills p{slot} lies inside a reduction");
        Ok(Launch { statement, store, rows, ranges, stages })
    }

    pub(super) fn group_nest(&mut self, slot: u32, GroupPlan(plan): GroupPlan) -> Result<Id> {
        let (nest, first_axis) = (self.launch_of(slot)?, self.next_axis());
        let statement = match plan {
            Plan::Share(sharing) => Group::new(self, sharing.items)?.share(&nest, sharing),
            Plan::Tile(tiling, thread_tile) => {
                let items =
                    tiling.rows / thread_tile.rows * (tiling.columns / thread_tile.columns) * thread_tile.slices;
                tiling.check().and_then(|()| Group::new(self, items))?.tile(&nest, tiling, thread_tile)
            }
            Plan::TensorCores(tiling, moves) if moves.splits => {
                Group::on_matrix_unit(self, tiling)?.tile_in_parts(&nest, tiling, moves)
            }
            Plan::TensorCores(tiling, moves) => {
                Group::on_matrix_unit(self, tiling)?.tile_on_matrix_units(&nest, tiling, moves)
            }
            Plan::FlashAttention(tiling, keys) if nest.stages.is_empty() => {
                Group::on_matrix_unit(self, tiling)?.chain(&nest, tiling, keys)
            }
            Plan::FlashAttention(tiling, keys) => {
                Group::on_matrix_unit(self, tiling)?.flash_attention(&nest, tiling, keys)
            }
            Plan::Unfuse => self.unfuse(&nest),
        }?;
        let body = self.rebuild(nest.statement, |_, id, _| (id == nest.statement).then_some(statement));
        let (Plan::Tile(tiling, _) | Plan::TensorCores(tiling, _) | Plan::FlashAttention(tiling, _)) = plan else {
            return Ok(body);
        };
        if tiling.stages == 0 {
            return Ok(body);
        }
        let order = self.graph.postorder(body);
        let is_new = |range: &Id| number(self.graph, *range) >= first_axis;
        // Stored tuning files name the axes of later steps by number, so a plan takes as many numbers as in version 1.
        // The pipeline takes the last of them itself.
        let has_boxes =
            order.iter().any(|&id| self.graph.op(id) == Op::TileCopy && self.graph.open_ranges(id).iter().any(is_new));
        let products = u64::from(!matches!(plan, Plan::Tile(..)));
        let softmaxes = u64::from(matches!(plan, Plan::FlashAttention(..)) && !nest.stages.is_empty());
        self.next_axis += (6 * (tiling.ahead + u64::from(has_boxes)) + 5 * products - 10 * softmaxes - 1) as u32;
        let slot =
            if matches!(plan, Plan::FlashAttention(_, keys) if keys.parts > 1) { self.next_slot - 1 } else { slot };
        let before = (std::mem::replace(&mut self.body, body), std::mem::replace(&mut self.order, order));
        let pipelined = self.pipeline_loop(slot, tiling.stages, tiling.ahead);
        (self.body, self.order) = before;
        pipelined
    }

    /// Fails unless the locals of every kernel that a body turns into fit the target.
    pub(super) fn check_locals(&self, body: Id) -> Result<()> {
        let (graph, target) = (&*self.graph, self.target());
        let is_hoisted = |id: Id| graph.op(id) == Op::After && self.is_hoisted(id);
        let hoisted = graph.postorder(body).into_iter().filter(|&id| is_hoisted(id)).map(|id| graph.sources(id)[1]);
        for own in hoisted.chain([body]).map(|kernel| graph.postorder_where(kernel, |id| !is_hoisted(id))) {
            let item_ranges = own.iter().filter(|&&id| graph.op(id) == Op::Range && kind(graph, id) == AxisKind::Item);
            let items = item_ranges.map(|&range| extent(graph, range)).max().unwrap_or(1);
            let [shared, registers] = [false, true].map(|in_registers| {
                let is_counted = |&&id: &&Id| {
                    graph.op(id) == Op::Local && (graph.space(id) == Some(Space::Registers)) == in_registers
                };
                own.iter().filter(is_counted).map(|&id| graph.size(id) * graph.dtype(id).bytes() as u64).sum::<u64>()
            });
            let all = shared + registers * items;
            let fits = target.holds(shared, registers * items)
                && target.warps().is_none_or(|warps| shared <= warps.shared_bytes);
            ensure!(fits, Schedule, "{all} bytes of local memory are too many");
        }
        Ok(())
    }
}

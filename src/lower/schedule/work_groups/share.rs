//! Nests that memory bounds: wide coalesced accesses, transposes in registers, and the stages of fused rows.

use super::Launch;
use super::folds::Folding;
use super::group::{Group, Point, Space, WARP};
use super::plan::Sharing;
use crate::error::{Result, ensure};
use crate::lower::Target;
use crate::lower::analysis::{
    by_stride, extent, fixed_count, kind, loads_under, nodes_under, outer_reductions, points, stride,
};
use crate::uop::{AxisKind, Graph, Id, Op, Sources};

/// Vectors of a fused row that an item takes with no loop, so that they can stay in its registers.
const MOST_UNROLLED: u64 = 8;
/// Results that a transpose may make of each element, as it does the parts of an `f32`.
const MOST_COPIES: u64 = 4;
/// Results from which vectors are worth the items that they cost a nest with reductions.
const MANY_RESULTS: u64 = 1 << 18;
/// The same within a fused row.
const MANY_IN_ROW: u64 = 1024;
/// The stride from which a result of a fused row reads whole vectors of its own. Lanes of such results would only move
/// the loads of neighbouring items further apart.
const OWN_RUN: i64 = 8;

/// The lanes of a vector of the widest element that is loaded or stored consecutively along the range.
pub(super) fn lanes_along(graph: &Graph, target: &Target, root: Id, range: Id) -> u64 {
    if nodes_under(graph, root)
        .iter()
        .any(|&id| matches!(graph.op(id), Op::Custom | Op::Range) && id != range && graph.depends_on(id, range))
    {
        return 1;
    }
    let accesses = loads_under(graph, root).chain((graph.op(root) == Op::Store).then_some(root));
    let consecutive = accesses.filter(|&access| stride(graph, access, range) == Some(1));
    let widest = consecutive.map(|access| graph.dtype(graph.sources(access)[0]).bytes() as u64).max();
    widest.map_or(1, |bytes| (target.vector_bytes().min(16) / bytes).max(1))
}

/// For a store along the last range, the position of another along which a large load is consecutive instead.
pub(super) fn transposed_axis(graph: &Graph, store: Id, ranges: &[Id]) -> Option<(usize, Id)> {
    let (&last, others) = ranges.split_last().filter(|&(&last, _)| extent(graph, last) >= 16)?;
    let is_far = |&load: &Id| {
        let unread: Sources =
            graph.open_ranges(store).iter().copied().filter(|&range| !graph.depends_on(load, range)).collect();
        stride(graph, load, last).is_some_and(|stride| stride.unsigned_abs() >= 8)
            && graph.open_ranges(load).iter().all(|&range| graph.depends_on(store, range))
            && unread.iter().all(|&range| ranges.contains(&range) && fixed_count(graph, range).is_some())
            && points(graph, &unread) <= MOST_COPIES
    };
    loads_under(graph, store).filter(is_far).find_map(|load| {
        let position =
            others.iter().position(|&range| stride(graph, load, range) == Some(1) && extent(graph, range) >= 8)?;
        Some((position, load))
    })
}

/// The results of a nest, in vectors where that pays.
pub(super) fn result_space(graph: &Graph, target: &Target, store: Id, ranges: &[Id]) -> Space {
    let varies = |reduce: Id| ranges.iter().any(|&range| graph.depends_on(reduce, range));
    let has_room = !outer_reductions(graph, store).into_iter().any(varies)
        || (points(graph, graph.open_ranges(store)) >= MANY_RESULTS && points(graph, ranges) >= MANY_IN_ROW);
    Space::widest(
        graph,
        ranges,
        ranges.last().filter(|_| has_room).map_or(1, |&last| lanes_along(graph, target, store, last)),
    )
}

impl Group<'_, '_> {
    pub fn share(&mut self, nest: &Launch, sharing: Sharing) -> Result<Id> {
        let Sharing { items, slices, unroll, persistent } = sharing;
        ensure!(unroll <= 32, Schedule, "at most 32 vectors can be under way");
        if !nest.stages.is_empty() {
            return self.share_stages(nest, unroll, persistent);
        }
        let are_powers = items.is_power_of_two() && slices.is_power_of_two() && slices <= items;
        ensure!(are_powers, Schedule, "the group and its slices must have a power of two of items");
        let (graph, target) = (self.read(), self.scheduler.target());
        let body = match (
            Folding::of(graph, target, nest.store, &nest.ranges),
            transposed_axis(graph, nest.store, &nest.ranges),
        ) {
            (Some(folding), _) if slices > 1 => {
                let runs = self.runs(&folding.results);
                let groups = self.rounded_up(runs, items / slices);
                let group = self.launch(groups);
                self.fold_cooperatively(nest.store, &folding, group, slices, unroll)?
            }
            (_, Some(across)) if slices >= 8 && items >= 4 * slices => self.transpose(nest, across, slices)?,
            _ => {
                let space = result_space(graph, target, nest.store, &nest.ranges);
                let runs = self.runs(&space);
                let groups = self.rounded_up(runs, items * unroll);
                let group = self.launch(groups);
                self.map(nest.store, &space, group, unroll)?
            }
        };
        Ok(self.finish(body))
    }

    /// A phase that stores block `block` of the results, `unroll` runs for each item.
    fn map(&mut self, store: Id, space: &Space, block: Id, unroll: u64) -> Result<Id> {
        let (item, copy, lane) =
            (self.item(), self.range(unroll, AxisKind::Unroll), self.range(space.lanes, AxisKind::Vector));
        let run = self.sum(&[(block, unroll * self.items), (copy, self.items), (item, 1)], 0);
        let point = self.locate(space, run, Some(lane));
        let store = self.store_at(store, &point, &[])?;
        let own_loop =
            (kind(self.read(), block) == AxisKind::Loop && self.read().op(block) == Op::Range).then_some(block);
        Ok(self.end(&[store], &[item].into_iter().chain(own_loop).chain([copy, lane]).collect::<Sources>()))
    }

    /// Each item moves a square of vectors where sizes allow, and a warp reads and writes whole sectors.
    fn transpose(&mut self, nest: &Launch, (position, load): (usize, Id), side: u64) -> Result<Id> {
        let (graph, mut rest) = (self.read(), nest.ranges.clone());
        let (read, written) = (rest.remove(position), rest.pop().unwrap_or(load));
        let along = Space::widest(graph, &[written], lanes_along(graph, self.scheduler.target(), nest.store, written));
        let is_square =
            graph.gate(load).is_none() && fixed_count(graph, read).is_some_and(|count| count % along.lanes as i64 == 0);
        let mut across = Space::new(&[read], if is_square { along.lanes } else { 1 });
        let (mut rest, copies): (Sources, Sources) = rest.into_iter().partition(|&range| graph.depends_on(load, range));
        // Short rows would leave items idle, on either side.
        let side = side.min(along.most_runs(graph).next_power_of_two().max(4));
        let sides = [side, self.items / side];
        if !across.most_runs(graph).is_multiple_of(sides[1]) && across.most_runs(graph) < 8 * sides[1] {
            across.ranges.insert_many(0, rest.drain(..));
        }
        let (rest, in_warp) =
            (Space::new(&rest, 1), if across.lanes * 4 >= along.lanes && along.lanes > 1 { side.min(8) } else { 4 });
        let [wide, high] = [(&along, sides[0]), (&across, sides[1])].map(|(space, side)| {
            let runs = self.runs(space);
            let blocks = self.rounded_up(runs, side);
            self.launch(blocks)
        });
        let others = self.runs(&rest);
        let other = self.launch(others);
        self.scope.reverse();
        let (item, copy, lane) =
            (self.item(), self.range(across.lanes, AxisKind::Unroll), self.range(along.lanes, AxisKind::Vector));
        let in_warp = in_warp.max(WARP / sides[1]);
        let (warp, slice) = self.divide(item, WARP);
        let ((warp_y, warp_x), (y, x)) = (self.divide(warp, side / in_warp), self.divide(slice, in_warp));
        let x = self.sum(&[(wide, sides[0]), (warp_x, in_warp), (x, 1)], 0);
        let y = self.sum(&[(high, sides[1]), (warp_y, WARP / in_warp), (y, 1)], 0);
        let mut point = self
            .locate(&along, x, Some(lane))
            .and(&self.locate(&across, y, Some(copy)))
            .and(&self.locate(&rest, other, None));
        let unrolled = self.unrolled(&copies, &mut point);
        let store = self.store_at(nest.store, &point, &[])?;
        Ok(self.end(&[store], &[&[item, copy], &unrolled[..], &[lane]].concat()))
    }

    /// Has a point run over some ranges in copies of the code. Returns the ranges of those.
    pub fn unrolled(&mut self, ranges: &[Id], point: &mut Point) -> Sources {
        let own: Sources =
            ranges.iter().map(|&range| self.range(extent(self.read(), range), AxisKind::Unroll)).collect();
        point.pairs.extend(ranges.iter().copied().zip(own.iter().copied()));
        own
    }

    /// A fused kernel: a group takes one row at a time, and its items share every stage.
    fn share_stages(&mut self, nest: &Launch, unroll: u64, persistent: Option<u64>) -> Result<Id> {
        ensure!(
            self.items.is_power_of_two() || self.items.is_multiple_of(WARP),
            Schedule,
            "the group has a broken warp"
        );
        let rows = Space::new(&nest.rows, 1);
        let groups = self.runs(&rows);
        let row = match persistent {
            Some(each) => self.launch_persistent(groups, each),
            None => self.launch(groups),
        };
        // A group that is alone leaves memory idle while it goes over its row again.
        let mut wanted = if persistent == Some(1) { self.next_row(nest, row)? } else { Vec::new() };
        let row = self.locate(&rows, row, None);
        let body = self.graph().end(nest.store, &nest.ranges);
        let body = self.at(body, &row)?;
        let mut new = crate::uop::IdMap::<Id>::default();
        // The value of each stage of one element, which every item computes for itself.
        let mut scalars = crate::uop::IdMap::<Id>::default();
        let is_own = |graph: &Graph, id: Id| graph.op(id) != Op::After || graph.op(graph.storage(id)) == Op::Local;
        for id in self.read().postorder_where(body, |id| is_own(self.read(), id)) {
            let sources: Sources =
                self.read().sources(id).iter().map(|source| *new.get(source).unwrap_or(source)).collect();
            let node = match (self.read().op(id), &sources[..]) {
                (Op::End, &[store, ref ranges @ ..]) => {
                    let (graph, memory) = (self.read(), self.read().sources(store)[0]);
                    let is_scalar = ranges.is_empty()
                        && graph.size(memory) == 1
                        && graph.gate(store).is_none()
                        && graph.const_int(graph.sources(store)[1]) == Some(0);
                    if is_scalar && id != body {
                        scalars.insert(memory, self.fold_together(graph.sources(store)[2], unroll, &mut wanted)?);
                    }
                    self.share_stage(store, ranges, unroll)?
                }
                (Op::Load, &[memory, index])
                    if self.read().const_int(index) == Some(0)
                        && scalars.contains_key(&self.read().storage(memory)) =>
                {
                    scalars[&self.read().storage(memory)]
                }
                _ => self.graph().with_sources(id, &sources),
            };
            new.insert(id, node);
        }
        Ok(self.finish(new[&body]))
    }

    fn share_stage(&mut self, store: Id, ranges: &[Id], unroll: u64) -> Result<Id> {
        let (graph, target, ranges) = (self.read(), self.scheduler.target(), by_stride(self.read(), store, ranges));
        if let Some(folding) = Folding::of(graph, target, store, &ranges).filter(|_| self.items.is_power_of_two()) {
            let (results, depth) = (folding.results.most_runs(graph), folding.depth.most_runs(graph));
            let least = if folding.is_along { 4 } else { 1 };
            let slices =
                (self.items / results.next_power_of_two()).max(least).min(depth.next_power_of_two()).min(self.items);
            if slices > 1 {
                let runs = self.runs(&folding.results);
                let blocks = self.rounded_up(runs, self.items / slices);
                let block = self.range_to(blocks, AxisKind::Loop);
                self.scope.push(block);
                let phase = self.fold_cooperatively(store, &folding, block, slices, unroll);
                self.scope.pop();
                return Ok(self.end(&[phase?], &[block]));
            }
        }
        let reads_runs = ranges.last().is_some_and(|&last| {
            loads_under(graph, store).any(|load| stride(graph, load, last).is_some_and(|step| step >= OWN_RUN))
        });
        let space = if reads_runs { Space::new(&ranges, 1) } else { result_space(graph, target, store, &ranges) };
        let (turns, runs) = (space.most_runs(self.read()).div_ceil(self.items), self.runs(&space));
        let unroll = match self.read().const_int(runs) {
            Some(_) if turns <= MOST_UNROLLED => turns,
            Some(_) if outer_reductions(self.read(), store).is_empty() => MOST_UNROLLED / 2,
            _ => 1,
        };
        let blocks = self.rounded_up(runs, self.items * unroll);
        let block = self.range_to(blocks, AxisKind::Loop);
        self.map(store, &space, block, unroll)
    }
}

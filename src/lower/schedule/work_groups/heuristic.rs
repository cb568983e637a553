//! Picks a plan for each nest of a kernel, from its structure and its sizes.

use super::super::{Dimension, Scheduler, Site, Step, Tail};
use super::Launch;
use super::flash_attention::{Attention, padded};
use super::group::WARP;
use super::panels::{CHUNK, LINE};
use super::plan::{GroupPlan, Moves, Plan, Sharing, ThreadTile, Tiling};
use super::share::{Folding, result_space, transposed_axis};
use super::tiles::{Matmul, narrow_source};
use crate::error::Result;
use crate::lower::analysis::{
    Contraction, NestKey, by_stride, closed, extent, fixed_count, is_uniform, number, outer_reductions, points,
};
use crate::uop::{AxisKind, Id, Op};

const GROUP_ITEMS: u64 = 256;
/// For a target that does not say.
const USUAL_MULTIPROCESSORS: u64 = 32;
/// Items that keep a multiprocessor's loads under way.
const BUSY_ITEMS: u64 = 1024;
/// Points up to which a reduction is unrolled.
const SHORT_REDUCTION: u64 = 32;
/// Products below which tiles do not repay their code.
const SMALLEST_CONTRACTION: u64 = 1 << 17;
/// Terms that one accumulator of a tile takes; deeper sums are split (split-K).
const DEEPEST_TILE: u64 = 1 << 14;
/// Cycles that a group takes to start and finish a tile, and that one more launch takes.
const TILE_CYCLES: u64 = 2000;
const LAUNCH_CYCLES: u64 = 4000;

/// Rows, columns, depth, an item's rows and columns, the slices of the depth, and multiply-adds a cycle of one multiprocessor.
const TILES: [[u64; 7]; 7] = [
    [128, 256, 32, 8, 16, 1, 100],
    [128, 128, 32, 8, 8, 1, 88],
    [64, 128, 32, 8, 8, 2, 80],
    [64, 64, 32, 8, 4, 2, 70],
    [32, 64, 32, 4, 4, 2, 52],
    [32, 32, 32, 4, 4, 4, 45],
    [16, 16, 64, 4, 4, 8, 20],
];
/// Those for targets that keep results in local memory.
const PLAIN_TILES: [[u64; 7]; 2] = [[64, 32, 16, 4, 4, 1, 40], [16, 16, 16, 4, 4, 4, 15]];
/// Rows, columns, stages, and multiply-adds of halves a cycle.
const MATRIX_TILES: [[u64; 4]; 5] =
    [[128, 256, 4, 3000], [128, 128, 3, 2500], [128, 64, 4, 1500], [64, 64, 4, 1100], [64, 16, 4, 400]];

/// An axis of a reduction, and the points of it that one partial result covers.
type Part = (u32, u64);

fn power_below(size: u64) -> u64 {
    1 << size.max(1).ilog2()
}

impl Scheduler<'_> {
    pub(in super::super) fn for_work_groups(&mut self, root: NestKey) -> Result<()> {
        self.spread_short_rows(root)?;
        let (root, first_hoisted) = (root.slot, self.next_slot);
        self.plan_nest(root, true)?;
        // Planning a nest can hoist further ones.
        let mut slot = first_hoisted;
        while slot < self.next_slot {
            self.plan_nest(slot, false)?;
            slot += 1;
        }
        Ok(())
    }

    fn multiprocessors(&self) -> u64 {
        self.target().warps().map_or(USUAL_MULTIPROCESSORS, |warps| warps.multiprocessors)
    }

    fn most_items(&self, wanted: u64) -> u64 {
        wanted.min(power_below(self.target().work_group_items()))
    }

    fn choose_items(&mut self, usual: u64) -> u64 {
        let others = [64, 128, 256, 512, 1024].map(|items| self.most_items(items));
        self.choose(usual, &others)
    }

    fn key(&self, nest: &Launch) -> Option<NestKey> {
        self.nest_with(number(self.graph, *nest.ranges.first()?)).ok()
    }

    fn try_plan(&mut self, slot: u32, plan: Plan) -> bool {
        self.apply(Step::Group(slot, GroupPlan(plan))).map_err(|error| self.refuse(error)).is_ok()
    }

    fn plan_nest(&mut self, slot: u32, may_split: bool) -> Result<()> {
        let nest = self.launch_of(slot)?;
        if !nest.stages.is_empty() {
            if self.plan_attention(slot, &nest) {
                return Ok(());
            }
            let is_apart = self.has_shared_factor(&nest) && self.try_plan(slot, Plan::Unfuse);
            if !is_apart && self.plan_stages(slot, &nest) {
                return Ok(());
            }
            if !is_apart {
                self.apply(Step::Group(slot, GroupPlan(Plan::Unfuse)))?;
            }
        }
        let nest = self.launch_of(slot)?;
        let key = self.key(&nest);
        key.map_or(Ok(()), |key| self.split_divided_axes(key))?;
        if self.plan_contraction(slot, may_split)? {
            return Ok(());
        }
        key.map_or(Ok(()), |key| self.merge_contiguous_axes(key))?;
        self.hoist_unlike_folds(slot)?;
        if may_split {
            self.split_long_fold(slot)?;
        }
        let usual = self.sharing(&self.launch_of(slot)?);
        let items = self.choose_items(usual.items);
        let slices = self.choose(usual.slices, &[usual.slices / 4, usual.slices / 2, 2 * usual.slices]).clamp(1, items);
        let sharing =
            Sharing { items, slices, unroll: self.choose(usual.unroll, &[usual.unroll.div_ceil(2), 2 * usual.unroll]) };
        if sharing.slices == 1 {
            self.unroll_short_reductions(slot)?;
        }
        self.apply(Step::Group(slot, GroupPlan(Plan::Share(sharing))))
    }

    fn unroll_short_reductions(&mut self, slot: u32) -> Result<()> {
        let graph = &*self.graph;
        let is_short = |&reduce: &Id| {
            let ranges = closed(graph, reduce);
            points(graph, &ranges) <= SHORT_REDUCTION
                && ranges.iter().all(|&range| fixed_count(graph, range).is_some())
                && graph.postorder_where(reduce, |id| !graph.op(id).is_memory()).len() < 64
        };
        let short = outer_reductions(graph, self.launch_of(slot)?.store).into_iter().filter(is_short);
        let axes: Vec<u32> = short.flat_map(|reduce| self.axes_of(reduce)).collect();
        axes.into_iter().try_for_each(|axis| self.apply(Step::Mark(axis, AxisKind::Unroll)))
    }

    fn sharing(&self, nest: &Launch) -> Sharing {
        let (graph, items, busy) = (&*self.graph, self.most_items(GROUP_ITEMS), self.multiprocessors() * BUSY_ITEMS);
        if let Some(folding) = Folding::of(graph, self.target(), nest.store, &nest.ranges) {
            let (results, depth) = (folding.results.most_runs(graph), folding.depth.most_runs(graph));
            let wanted = (busy / results).next_power_of_two();
            let (items, slices) = if folding.is_along {
                (items, wanted.max(WARP).max(power_below(depth / 16)).min(power_below(depth / 2)).min(items))
            } else {
                // The items of a group that stand side by side must read a whole sector.
                let items =
                    if results < 4 * self.multiprocessors() * 8 && depth >= 512 { self.most_items(512) } else { items };
                let side = (2 * CHUNK / (folding.results.lanes * graph.dtype(folding.reduce).bytes() as u64)).max(1);
                let side = side
                    .max(power_below(results / self.multiprocessors()).min(WARP / 4))
                    .min(results.next_power_of_two());
                (items, wanted.min(power_below(depth / 2)).min(items / side.min(items)))
            };
            if slices > 1 && (depth * folding.depth.lanes > SHORT_REDUCTION || results < busy / 16) {
                return Sharing { items, slices, unroll: 8 };
            }
        }
        if transposed_axis(graph, nest.store, &nest.ranges).is_some()
            && items >= 64
            && outer_reductions(graph, nest.store).is_empty()
        {
            let is_large = points(graph, &nest.ranges) >= 512 * busy && self.most_items(512) == 512;
            return if is_large {
                Sharing { items: 512, slices: 32, unroll: 1 }
            } else {
                Sharing { items, slices: 16, unroll: 1 }
            };
        }
        let runs = result_space(graph, self.target(), nest.store, &nest.ranges).most_runs(graph);
        let unroll = if runs >= 8 * busy && outer_reductions(graph, nest.store).is_empty() { 2 } else { 1 };
        Sharing {
            items: (runs / self.multiprocessors())
                .next_power_of_two()
                .max(runs.next_power_of_two().clamp(WARP, 128))
                .min(items),
            slices: 1,
            unroll,
        }
    }

    fn plan_attention(&mut self, slot: u32, nest: &Launch) -> bool {
        let Some(found) = self.target().matrix_unit().is_some().then(|| Attention::of(self.graph, nest)).flatten()
        else {
            return false;
        };
        let [queries, batch, depth] =
            [&found.queries, &found.batch, &found.depth].map(|ranges| points(self.graph, ranges));
        let rows = if queries > 64 && batch * queries >= 256 * self.multiprocessors() { 128 } else { 64 };
        let is_long = found.keys(self.graph) >= 1024 && depth.max(points(self.graph, &nest.ranges)) <= 64;
        let [usual, other] = if is_long { [(128, 2), (64, 3)] } else { [(64, 3), (128, 2)] };
        let (rows, (columns, stages)) = (self.choose(rows, &[192 - rows]), self.choose(usual, &[(64, 2), other]));
        self.try_plan(
            slot,
            Plan::FlashAttention(Tiling { rows, columns, depth: padded(depth), stages, ahead: stages - 1 }),
        )
    }

    /// Whether the rows of a large fused kernel all multiply by one matrix, which a group for each would read again.
    fn has_shared_factor(&self, nest: &Launch) -> bool {
        let graph = &*self.graph;
        let is_shared = |factors: [Id; 2]| {
            let is_matrix =
                |factor: Id| graph.open_ranges(factor).iter().filter(|range| !nest.rows.contains(range)).count() > 1;
            let is_same_along = |factor: Id, row: Id| extent(graph, row) >= 8 && !graph.depends_on(factor, row);
            factors
                .into_iter()
                .any(|factor| is_matrix(factor) && nest.rows.iter().any(|&row| is_same_along(factor, row)))
        };
        let mut sums = self.order.iter().filter_map(|&id| Contraction::proper(graph, id));
        sums.any(|found| found.size(graph) >= 64 * SMALLEST_CONTRACTION && is_shared(found.factors))
    }

    /// A fused kernel gets as many items as its longest stage can use, and fewer if it has many rows.
    fn plan_stages(&mut self, slot: u32, nest: &Launch) -> bool {
        let (graph, target) = (&*self.graph, self.target());
        let fills =
            nest.stages.iter().map(|&stage| graph.sources(graph.sources(stage)[1])).map(|fill| (fill[0], &fill[1..]));
        let (mut runs, mut folds_cooperatively) = (1, false);
        for (store, ranges) in fills.chain([(nest.store, &nest.ranges[..])]) {
            let ranges = by_stride(graph, store, ranges);
            let folding = Folding::of(graph, target, store, &ranges);
            folds_cooperatively |= folding.is_some() && !ranges.is_empty();
            runs = runs.max(match folding {
                Some(folding) => folding.depth.most_runs(graph).saturating_mul(folding.results.most_runs(graph)),
                None => result_space(graph, target, store, &ranges).most_runs(graph),
            });
        }
        let has_many_rows = points(graph, &nest.rows) > 2 * self.multiprocessors();
        let (each, most) = (
            if has_many_rows { if runs >= 1024 { 2 } else { 4 } } else { 1 },
            self.most_items(if has_many_rows { 512 } else { 1024 }),
        );
        let wanted = runs.div_ceil(each).next_multiple_of(WARP);
        let is_even = |&items: &u64| runs % items == 0 && !folds_cooperatively && target.warps().is_some();
        let even = (wanted..=(2 * wanted).min(most)).step_by(WARP as usize).find(is_even);
        let mut sharing = Sharing { items: even.unwrap_or(wanted.min(most).next_power_of_two()), slices: 1, unroll: 8 };
        sharing.items = self.choose_items(sharing.items);
        // Fewer items need less memory to fold in.
        while !self.try_plan(slot, Plan::Share(sharing)) {
            if sharing.items <= 2 {
                return false;
            }
            sharing.items = power_below(sharing.items / 4).max(2);
        }
        true
    }

    /// Has a kernel of its own compute a reduction. With `part`, that kernel leaves a result for each such part of an axis.
    fn hoist_reduction(&mut self, nest: &Launch, reduce: Id, part: Option<Part>) -> Result<()> {
        let mut axes = self.numbers(
            &nest.ranges.iter().copied().filter(|&range| self.graph.depends_on(reduce, range)).collect::<Vec<_>>(),
        );
        let mut inner = self.axes_of(reduce)[0];
        if let Some((axis, size)) = part {
            inner = self.split(axis, size, Tail::Mask)?;
            let is_masked = Contraction::of(self.graph, self.closer(axis)?).is_some_and(|found| found.mask.is_some());
            _ = is_masked && self.apply(Step::Unmask(axis)).is_ok();
            self.apply(Step::Partial(axis))?;
            axes.insert(0, axis);
        }
        self.apply(Step::Hoist(Site::Result(inner), axes.into_iter().map(Dimension::Axis).collect()))
    }

    /// Gives a kernel of its own to each long reduction that the items cannot share as they do the longest.
    fn hoist_unlike_folds(&mut self, slot: u32) -> Result<()> {
        loop {
            let (nest, graph, target) = (self.launch_of(slot)?, &*self.graph, self.target());
            let all = Folding::all(graph, target, nest.store, &nest.ranges);
            let is_long = |other: &&Folding| points(graph, &other.depth.ranges) > SHORT_REDUCTION;
            let Some(other) = all.iter().skip(1).filter(is_long).find(|other| !other.is_like(&all[0])) else {
                return Ok(());
            };
            if !self.attempt(|scheduler| scheduler.hoist_reduction(&nest, other.reduce, None)) {
                return Ok(());
            }
        }
    }

    /// A long reduction with too few results to occupy the device is done in two kernels (split-K).
    fn split_long_fold(&mut self, slot: u32) -> Result<()> {
        const LONG: u64 = 1 << 13;
        let (nest, graph) = (self.launch_of(slot)?, &*self.graph);
        let Some(folding) = Folding::of(graph, self.target(), nest.store, &nest.ranges) else { return Ok(()) };
        let (depth, side) = (folding.depth.most_runs(graph), if folding.is_along { 1 } else { WARP / 4 });
        let groups = folding.results.most_runs(graph).div_ceil(side);
        let longest = folding.depth.ranges.iter().copied().max_by_key(|&range| extent(graph, range));
        let longest = longest.filter(|_| folding.depth.ranges.iter().all(|&range| is_uniform(graph, range)));
        let Some(longest) = longest.filter(|_| groups < 4 * self.multiprocessors() && depth * side >= 4 * LONG) else {
            return Ok(());
        };
        let parts = (depth * side / LONG).min(64 * self.multiprocessors() / groups);
        let size = extent(graph, longest).div_ceil(parts).next_power_of_two();
        self.hoist_reduction(&nest, folding.reduce, Some((number(graph, longest), size)))
    }

    /// The plans that could tile a contraction, each with its cycles and the parts that the depth is cut into.
    fn tilings(&self, found: &Matmul, may_split: bool) -> Vec<(u64, Plan, Option<Part>)> {
        let (graph, warps) = (&*self.graph, self.target().warps());
        let [rows, columns, depth, batch] =
            [&found.sides[0], &found.sides[1], &found.depth, &found.batch].map(|ranges| points(graph, ranges));
        let room = warps.map_or(self.target().local_bytes(), |warps| warps.shared_bytes);
        let on_matrix_units =
            found.matrix_factors(graph, self.target()).map(|[factor, _]| graph.dtype(factor).bytes() as u64);
        // Each with its tiling, its speed, and the cycles that come before it.
        let mut plans: Vec<(Plan, Tiling, u64, u64)> = Vec::new();
        if let Some(bytes) = on_matrix_units {
            // TF32 runs at half the speed, from rounded copies of the factors.
            let copying =
                LAUNCH_CYCLES.saturating_add(batch.saturating_mul(depth).saturating_mul(rows + columns) / 256);
            let (slowness, before) = if bytes == 4 { (2, copying) } else { (1, 0) };
            plans.extend(MATRIX_TILES.map(|[rows, columns, stages, speed]| {
                let stages = stages.min(room / ((rows + columns) * LINE)).max(2);
                let ahead = if stages > 3 { stages - 2 } else { stages - 1 };
                let tiling = Tiling { rows, columns, depth: LINE / bytes, stages, ahead };
                (Plan::TensorCores(tiling, Moves::default()), tiling, speed / slowness, before)
            }));
        }
        if on_matrix_units.is_none_or(|bytes| bytes == 4) {
            let is_wide = graph.dtype(found.reduce).bytes() > 4;
            let tiles = if warps.is_some() { &TILES[if is_wide { 3 } else { 0 }..] } else { &PLAIN_TILES[..] };
            plans.extend(tiles.iter().map(|&[rows, columns, depth, own_rows, own_columns, slices, speed]| {
                let stages = if warps.is_some() { 3 } else { 2 };
                let tiling = Tiling { rows, columns, depth, stages, ahead: stages - 1 };
                (Plan::Tile(tiling, ThreadTile { rows: own_rows, columns: own_columns, slices }), tiling, speed, 0)
            }));
        }
        let mut costed = Vec::new();
        for (plan, tiling, speed, before) in plans {
            let tiles = batch.saturating_mul(rows.div_ceil(tiling.rows) * columns.div_ceil(tiling.columns));
            for parts in [1, 2, 3, 4, 6, 8, 9, 12, 16, 32, 64].into_iter().filter(|&parts| parts == 1 || may_split) {
                let divides = |&&range: &&Id| {
                    let whole = if found.depth.last() == Some(&range) { tiling.depth } else { 1 };
                    fixed_count(graph, range).is_some_and(|count| (count as u64).is_multiple_of(parts * whole))
                };
                let part = found
                    .depth
                    .iter()
                    .rev()
                    .find(divides)
                    .map(|&range| (number(graph, range), extent(graph, range) / parts));
                let (work, summing) = (
                    tiling.rows * tiling.columns * (depth / parts).next_multiple_of(tiling.depth),
                    (batch * rows * columns).saturating_mul(parts) / 256,
                );
                let cycles = (tiles.saturating_mul(parts))
                    .div_ceil(self.multiprocessors())
                    .saturating_mul(work / speed + TILE_CYCLES)
                    .saturating_add(before);
                match part {
                    _ if parts == 1 => costed.push((cycles, plan, None)),
                    Some(_) => costed.push((cycles.saturating_add(LAUNCH_CYCLES + summing), plan, part)),
                    None => {}
                }
            }
        }
        costed.sort_by_key(|&(cycles, ..)| cycles);
        costed
    }

    /// How to split a float sum that is too deep for a tile, whose accumulators no later pass can put in blocks.
    fn part_of_deep_sum(&self, found: &Matmul) -> Option<Part> {
        let (graph, mut room) = (&*self.graph, DEEPEST_TILE);
        let is_too_long = |&&range: &&Id| {
            room /= extent(graph, range).max(1);
            room == 0
        };
        let &range = found.depth.iter().rev().find(is_too_long).filter(|_| graph.dtype(found.reduce).is_float())?;
        let inside = found.depth.iter().rev().take_while(|&&other| other != range).copied().collect::<Vec<_>>();
        let (most, count) = (DEEPEST_TILE / points(graph, &inside), fixed_count(graph, range));
        let even =
            count.and_then(|count| (most.div_ceil(16)..=most).rfind(|&size| (count as u64).is_multiple_of(size)));
        // A tail that keeps its mask would take the product off its tiles.
        let is_load = |&factor: &Id| {
            graph.op(narrow_source(graph, factor).unwrap_or(factor)) == Op::Load && graph.depends_on(factor, range)
        };
        let size = even.or(found.factors.iter().all(is_load).then(|| power_below(most)))?;
        Some((number(graph, range), size))
    }

    /// Returns whether the nest has its plan.
    fn plan_contraction(&mut self, slot: u32, may_split: bool) -> Result<bool> {
        let (nest, graph) = (self.launch_of(slot)?, &*self.graph);
        let Some(found) = Matmul::of(graph, &nest) else { return Ok(false) };
        let [rows, columns, depth] =
            [&found.sides[0], &found.sides[1], &found.depth].map(|ranges| points(graph, ranges));
        let fewest =
            if found.matrix_factors(graph, self.target()).is_some() && rows.max(columns) >= 64 { 4 } else { 8 };
        if rows.min(columns) < fewest
            || depth < 8
            || points(graph, &nest.ranges).saturating_mul(depth) < SMALLEST_CONTRACTION
        {
            return Ok(false);
        }
        let is_long = |&other: &Id| other != found.reduce && points(graph, &closed(graph, other)) > SHORT_REDUCTION;
        if let Some(other) = outer_reductions(graph, nest.store).into_iter().find(is_long) {
            return self.hoist_reduction(&nest, other, None).and_then(|()| self.plan_contraction(slot, may_split));
        }
        let mut tilings = self.tilings(&found, may_split);
        let first = self.choose(0, &[1, 2, 3, 4, 5, 6, 7]).min(tilings.len() - 1);
        tilings.swap(0, first);
        if let Some(&(_, _, part @ Some(_))) = tilings.first() {
            return self.hoist_reduction(&nest, found.reduce, part).map(|()| false);
        }
        if let Some(part) = self.part_of_deep_sum(&found) {
            return self.hoist_reduction(&nest, found.reduce, Some(part)).map(|()| false);
        }
        Ok(tilings.into_iter().filter(|(.., part)| part.is_none()).any(|(_, plan, _)| self.try_plan(slot, plan)))
    }
}

//! Picks a plan for each nest of a kernel, from its structure and its sizes.

use super::super::{Dimension, Scheduler, Site, Step, Tail};
use super::Launch;
use super::chains::chain_of;
use super::flash_attention::attention_of_halves;
use super::folds::{Folding, MOST_FOLDS, MOST_TAPS, SHORTEST_FOLDING};
use super::group::WARP;
use super::panels::CHUNK;
use super::plan::{GroupPlan, Keys, Plan, Sharing, Tiling};
use super::product_plans::SMALLEST_CONTRACTION;
use super::share::{result_space, transposed_axis};
use super::sweep::padded;
use crate::error::Result;
use crate::lower::analysis::{
    Contraction, NestKey, by_stride, closed, divided_range, extent, fixed_count, is_uniform, kind, loads_under,
    nodes_under, number, outer_reductions, points, stride,
};
use crate::uop::{AxisKind, Engine, Graph, Id, Op};

const GROUP_ITEMS: u64 = 256;
/// For a target that does not say.
const USUAL_MULTIPROCESSORS: u64 = 32;
/// Items that keep a multiprocessor's loads under way.
const BUSY_ITEMS: u64 = 1024;
/// Points up to which a reduction is unrolled.
const SHORT_REDUCTION: u64 = 32;

/// Bytes of a fused row that are too many for registers, and that a multiprocessor's own cache holds.
const CACHED_ROWS: std::ops::RangeInclusive<u64> = 96 << 10..=224 << 10;

/// The bytes that a multiprocessor reads in the time that it takes to start a group, and the small groups that fill it.
const GROUP_BYTES: u64 = 2048;
const RESIDENT_GROUPS: u64 = 24;

/// An axis of a reduction, and the points of it that one partial result covers.
pub(super) type Part = (u32, u64);

pub(super) fn power_below(size: u64) -> u64 {
    1 << size.max(1).ilog2()
}

/// The most bytes of one buffer that a stage of a fused kernel reads for a row.
fn row_bytes(graph: &Graph, nest: &Launch) -> u64 {
    let loads = nest.stages.iter().flat_map(|&stage| loads_under(graph, graph.sources(stage)[1]));
    let bytes = |load: Id| {
        let all = points(graph, graph.open_ranges(load)).min(graph.size(graph.sources(load)[0]));
        all / points(graph, &nest.rows).max(1) * graph.dtype(load).bytes() as u64
    };
    loads.map(bytes).max().unwrap_or(0)
}

/// Whether a map or a stencil halves its last axis, as one that upsamples does. Split in two, the axis would be too
/// short for a vector.
fn interleaves(graph: &Graph, nest: &Launch) -> bool {
    let nodes = nodes_under(graph, nest.store);
    let is_long = |&id: &Id| graph.op(id) == Op::Reduce && points(graph, &closed(graph, id)) >= SHORTEST_FOLDING;
    let found = divided_range(graph, &nodes, |range| nest.ranges.last() == Some(&range));
    found.is_some_and(|(range, factor)| factor == 2 && extent(graph, range).is_multiple_of(4))
        && !nodes.iter().any(is_long)
}

impl Scheduler<'_> {
    pub(in super::super) fn for_work_groups(&mut self, root: NestKey) -> Result<()> {
        self.spread_short_rows(root)?;
        let (root, first_hoisted) = (root.slot, self.next_slot);
        self.plan_nest(root, true)?;
        // Planning a nest can hoist further ones.
        let mut slot = first_hoisted;
        while slot < self.next_slot {
            let is_planned = |&id: &Id| {
                let graph = &*self.graph;
                matches!((graph.op(id), graph.sources(id)), (Op::After, &[param, fill]) if graph.op(param) == Op::Param
                    && graph.slot(param) == Some(slot)
                    && closed(graph, fill).iter().any(|&range| kind(graph, range) == AxisKind::Thread))
            };
            if !self.order.iter().any(is_planned) {
                self.plan_nest(slot, false)?;
            }
            slot += 1;
        }
        Ok(())
    }

    pub(super) fn multiprocessors(&self) -> u64 {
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

    pub(super) fn try_plan(&mut self, slot: u32, plan: Plan) -> bool {
        self.apply(Step::Group(slot, GroupPlan(plan))).map_err(|error| self.refuse(error)).is_ok()
    }

    fn plan_nest(&mut self, slot: u32, may_split: bool) -> Result<()> {
        let nest = self.launch_of(slot)?;
        let parts = if nest.stages.is_empty() { None } else { self.plan_attention(slot, &nest) };
        if parts == Some(1) {
            return Ok(());
        }
        if !nest.stages.is_empty() && parts.is_none() {
            let is_apart = self.has_shared_factor(&nest) && self.try_plan(slot, Plan::Unfuse);
            if !is_apart && self.plan_stages(slot, &nest) {
                return Ok(());
            }
            if !is_apart {
                self.apply(Step::Group(slot, GroupPlan(Plan::Unfuse)))?;
            }
        }
        let nest = self.launch_of(slot)?;
        let (key, was_chain, whole) = (self.key(&nest), chain_of(self.graph, &nest).is_some(), self.checkpoint());
        key.filter(|_| !interleaves(self.graph, &nest)).map_or(Ok(()), |key| self.split_divided_axes(key))?;
        if was_chain && chain_of(self.graph, &self.launch_of(slot)?).is_none() {
            self.restore(whole);
        }
        if self.plan_chain(slot)? || self.plan_contraction(slot, may_split)? {
            return Ok(());
        }
        key.map_or(Ok(()), |key| self.merge_contiguous_axes(key))?;
        self.hoist_unlike_folds(slot)?;
        while self.split_long_fold(slot)? {}
        let usual = self.sharing(&self.launch_of(slot)?);
        let items = self.choose_items(usual.items);
        let slices = self.choose(usual.slices, &[usual.slices / 4, usual.slices / 2, 2 * usual.slices]).clamp(1, items);
        let sharing =
            Sharing::new(items, slices, self.choose(usual.unroll, &[usual.unroll.div_ceil(2), 2 * usual.unroll]));
        if sharing.slices == 1 {
            self.unroll_short_reductions(&[self.launch_of(slot)?.store], SHORT_REDUCTION)?;
            if let Some(taps) = self.taps(&self.launch_of(slot)?) {
                self.attempt(|scheduler| scheduler.apply(Step::Mark(taps, AxisKind::Unroll)));
            }
        }
        self.apply(Step::Group(slot, GroupPlan(Plan::Share(sharing))))
    }

    fn unroll_short_reductions(&mut self, stores: &[Id], most: u64) -> Result<()> {
        let graph = &*self.graph;
        let is_short = |&reduce: &Id| {
            let ranges = closed(graph, reduce);
            points(graph, &ranges) <= most
                && ranges.iter().all(|&range| fixed_count(graph, range).is_some())
                && graph.postorder_where(reduce, |id| !graph.op(id).is_memory()).len() < 64
        };
        let short = stores.iter().flat_map(|&store| outer_reductions(graph, store)).filter(is_short);
        let axes: Vec<u32> = short.flat_map(|reduce| self.axes_of(reduce)).collect();
        axes.into_iter().try_for_each(|axis| self.apply(Step::Mark(axis, AxisKind::Unroll)))
    }

    /// The taps along the rows of a nest's one window. Unrolled, they read the same vectors.
    fn taps(&self, nest: &Launch) -> Option<u32> {
        let (graph, &last) = (&*self.graph, self.target().warps().and(nest.ranges.last())?);
        let &[reduce] = &outer_reductions(graph, nest.store)[..] else { return None };
        let slides = |&tap: &Id| {
            let is_near = |load: Id, range: Id| matches!(stride(graph, load, range), Some(-1 | 1 | 2));
            (kind(graph, tap) == AxisKind::Loop && fixed_count(graph, tap).is_some() && extent(graph, tap) <= MOST_TAPS)
                && loads_under(graph, reduce).any(|load| is_near(load, tap) && is_near(load, last))
        };
        let window = closed(graph, reduce);
        let tap = window.iter().copied().find(slides).filter(|_| points(graph, &window) <= MOST_TAPS * MOST_TAPS)?;
        Some(number(graph, tap))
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
            let is_long = depth * folding.depth.lanes > SHORT_REDUCTION && self.taps(nest).is_none();
            if slices > 1 && (is_long || results < busy / 16) {
                return Sharing::new(items, slices, 8);
            }
        }
        // An item of a transpose has a whole square, which leaves too few of them for a small table of sines.
        let is_small_and_slow = points(graph, &nest.ranges) < 16 * busy
            && nodes_under(graph, nest.store).iter().any(|&id| matches!(graph.op(id), Op::Sin | Op::Pow));
        if transposed_axis(graph, nest.store, &nest.ranges).is_some()
            && items >= 64
            && outer_reductions(graph, nest.store).is_empty()
            && !is_small_and_slow
        {
            let is_large = points(graph, &nest.ranges) >= 512 * busy && self.most_items(512) == 512;
            return if is_large { Sharing::new(512, 32, 1) } else { Sharing::new(items, 16, 1) };
        }
        let space = result_space(graph, self.target(), nest.store, &nest.ranges);
        let (runs, stored) = (space.most_runs(graph), graph.dtype(graph.sources(nest.store)[2]).bytes() as u64);
        let terms: u64 =
            outer_reductions(graph, nest.store).iter().map(|&own| points(graph, &closed(graph, own))).sum();
        // Narrow accesses need more of them under way.
        let unroll = match terms {
            _ if runs < 8 * busy => 1,
            0..=8 if space.lanes * stored <= 4 => 4,
            0 => 2,
            _ => 1,
        };
        let wanted = (runs / self.multiprocessors()).next_power_of_two().max(runs.next_power_of_two().clamp(WARP, 128));
        Sharing::new(wanted.min(items), 1, unroll)
    }

    /// Whether a sweep is long enough for boxes, and whether it has the queries to occupy the device with large blocks.
    fn sweeps(&self, [batch, queries, keys]: [u64; 3]) -> (bool, bool) {
        let as_boxes = self.target().has_engine(Engine::Box) && keys >= 1024;
        (as_boxes, queries > 64 && batch * queries >= 256 * self.multiprocessors())
    }

    /// The queries of a group, the keys of a step and their stages, and how it meets those.
    fn attention_tile(&self, sizes @ [batch, queries, keys]: [u64; 3], heads: [u64; 2]) -> (u64, (u64, u64), Keys) {
        let ((is_long, has_many), head) = (self.sweeps(sizes), heads[0].max(heads[1]));
        let how = |as_boxes, lags| Keys { as_boxes, parts: 1, lags };
        let has_boxes = self.target().has_engine(Engine::Box);
        // Steps of 32 keys leave room for twice the groups, and may hold less padding.
        let is_crowded = batch * queries.div_ceil(64) > 2 * self.multiprocessors();
        let pads_less = is_crowded && 5 * keys.next_multiple_of(32) <= 4 * keys.next_multiple_of(64);
        // Boxes are slow where their rows start inside a sector.
        let suits_boxes = is_long && head.is_multiple_of(16);
        match head {
            // Few queries wait for memory.
            _ if queries < 64 => (64, (64, if keys > 128 { 3 } else { 2 }), how(is_long, false)),
            _ if pads_less => (64, (32, if head > 64 { 2 } else { 3 }), how(false, false)),
            // A group that is alone on its multiprocessor runs its softmax under its own products.
            129.. if has_boxes && queries > 64 && batch * queries >= 96 * self.multiprocessors() => {
                (128, (64, 2), how(true, keys >= 512))
            }
            97..=128 if is_long && has_many => (128, (128, 2), how(true, heads[0].min(heads[1]) > 96)),
            // Elsewhere several fit, and one's softmax runs under the others' products.
            ..=64 if suits_boxes => (if has_many { 128 } else { 64 }, (64, 3), how(true, false)),
            ..=96 if has_many && (is_long || (head > 64 && keys > 128)) => (128, (64, 2), how(false, false)),
            65..=128 if has_boxes && is_crowded && !is_long => (64, (32, 2), how(false, false)),
            65.. if has_many && queries.min(keys) > 512 => (128, (64, 2), how(false, false)),
            _ => (64, (64, 2), how(suits_boxes, false)),
        }
    }

    /// Returns the parts that the keys are in, if the nest has become flash attention.
    fn plan_attention(&mut self, slot: u32, nest: &Launch) -> Option<u64> {
        self.target().matrix_unit()?;
        let (mut found, start) = (attention_of_halves(self.graph, nest)?, self.checkpoint());
        // Heads that share their keys count as queries, where there are few others.
        let has_few = points(self.graph, &found.queries) < 64;
        for _ in 0..2 {
            let is_wanted = |range: Id| has_few && (found.batch.contains(&range) || found.depth.contains(&range));
            let Some((range, factor)) = divided_range(self.graph, &self.order, is_wanted) else { break };
            let before = self.checkpoint();
            let nest = self.split(number(self.graph, range), factor, Tail::Mask).and_then(|_| self.launch_of(slot));
            match nest.ok().and_then(|nest| attention_of_halves(self.graph, &nest)) {
                Some(split) => found = split,
                None => self.restore(before),
            }
        }
        let [queries, batch, depth, width] =
            [&found.queries, &found.batch, &found.depth, &nest.ranges].map(|ranges| points(self.graph, ranges));
        let (keys, cores) = (found.keys(self.graph), self.multiprocessors());
        let (rows, (columns, stages), Keys { as_boxes, lags, .. }) =
            self.attention_tile([batch, queries, keys], [depth, width]);
        let lags = self.choose(lags, &[!lags]);
        let (rows, usual) = (
            self.choose(rows, &[192 - rows]),
            self.choose((columns, stages), &[(64, 2), (64, 3), (128, 2), (128, 3), (32, 2)]),
        );
        // Two groups on each multiprocessor keep its loads under way.
        let wanted = 2 * cores / (batch * queries.div_ceil(rows));
        // Few keys do not repay a second kernel, least of all where most have one already.
        let few = if wanted == 2 { 2048 } else { 256 };
        let parts = if keys <= few { 1 } else { wanted.min(keys / (2 * columns)).max(1) };
        let parts = self.choose(parts, &[parts.div_ceil(2), 2 * parts]);
        for (columns, stages) in [usual, (64, 3), (64, 2), (32, 2), (16, 2)] {
            let tiling = Tiling::new([rows, columns, padded(depth)], stages);
            if self.try_plan(slot, Plan::FlashAttention(tiling, Keys { as_boxes, parts, lags })) {
                return Some(parts);
            }
        }
        self.restore(start);
        None
    }

    /// Returns whether the nest is a fold over short products, and has its plan.
    fn plan_chain(&mut self, slot: u32) -> Result<bool> {
        let (nest, graph) = (self.launch_of(slot)?, &*self.graph);
        let found = self.target().matrix_unit().and_then(|_| chain_of(graph, &nest));
        let Some(found) = found.filter(|found| found.is_large(graph, self.multiprocessors())) else { return Ok(false) };
        if let Some(&other) = self.other_long_reductions(&nest, found.reduce).first() {
            return self.hoist_reduction(&nest.ranges, other, None).and_then(|()| self.plan_chain(slot));
        }
        let depths = found.dots.iter().map(|dot| points(graph, &closed(graph, dot.reduce)));
        let (depth, queries) = (padded(depths.max().unwrap_or(0)), points(graph, &found.queries));
        let (as_boxes, has_many) = self.sweeps([points(graph, &found.batch), queries, points(graph, &found.keys)]);
        // Several products leave registers for two groups only if those are small.
        let is_shared = found.dots.len() > 1 && (depth <= 64 || points(graph, &found.keys) < 4096);
        let rows = if has_many && !is_shared { 128 } else { 64 };
        // The warp that starts boxes would take the registers of one more small group, and a third stage its memory.
        let (as_boxes, stages) = (as_boxes && depth > 64 && !is_shared, if is_shared && depth > 64 { 2 } else { 3 });
        let usual = (self.choose(rows, &[192 - rows]), 64, stages);
        Ok([usual, (64, 64, 2), (64, 32, 2), (64, 16, 2)].into_iter().any(|(rows, columns, stages)| {
            let tiling = Tiling::new([rows, columns, depth], stages);
            self.try_plan(slot, Plan::FlashAttention(tiling, Keys { as_boxes, parts: 1, lags: false }))
        }))
    }

    pub(super) fn other_long_reductions(&self, nest: &Launch, own: Id) -> Vec<Id> {
        let is_long = |&other: &Id| other != own && points(self.graph, &closed(self.graph, other)) > SHORT_REDUCTION;
        outer_reductions(self.graph, nest.store).into_iter().filter(is_long).collect()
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
        let (mut runs, mut folds_cooperatively, mut stores) = (1, false, Vec::new());
        let (mut lanes, mut has_block) = (u64::MAX, false);
        for (store, ranges) in fills.chain([(nest.store, &nest.ranges[..])]) {
            let ranges = by_stride(graph, store, ranges);
            let folding = Folding::of(graph, target, store, &ranges);
            stores.push(store);
            lanes = folding.as_ref().map_or(lanes, |folding| lanes.min(folding.depth.lanes));
            folds_cooperatively |= folding.is_some() && !ranges.is_empty();
            has_block |= folding.as_ref().is_some_and(|folding| folding.is_along) && !ranges.is_empty();
            runs = runs.max(match folding {
                Some(folding) => folding.depth.most_runs(graph).saturating_mul(folding.results.most_runs(graph)),
                None => result_space(graph, target, store, &ranges).most_runs(graph),
            });
        }
        let has_many_rows = points(graph, &nest.rows) > 2 * self.multiprocessors();
        // Where most items wait at many barriers, as in a scan, more and smaller groups hide that.
        let busiest = if nest.stages.len() >= 8 && runs <= 2048 { 256 } else { 512 };
        let (each, most) = (
            if has_many_rows { if runs >= 1024 { 2 } else { 4 } } else { 1 },
            self.most_items(if has_many_rows { busiest } else { 1024 }),
        );
        let wanted = runs.div_ceil(each).next_multiple_of(WARP);
        let is_even = |&items: &u64| runs % items == 0 && !folds_cooperatively && target.warps().is_some();
        let even = (wanted..=(2 * wanted).min(most)).step_by(WARP as usize).find(is_even);
        let (rows, bytes) = (points(graph, &nest.rows).div_ceil(self.multiprocessors()), row_bytes(graph, nest));
        let (has_warps, start) = (target.warps().is_some(), self.checkpoint());
        let mut sharing = if has_warps && rows > 1 && CACHED_ROWS.contains(&bytes) {
            // A group that is alone keeps its row in the cache, and needs as many bytes under way as several.
            Sharing { persistent: Some(1), ..Sharing::new(self.most_items(1024), 1, if lanes == 1 { 32 } else { 8 }) }
        } else if has_warps && has_block && has_many_rows && runs <= 1024 {
            // A block of short rows: few enough items share each that they fold by shuffles alone.
            Sharing::new(power_below(runs / 2).clamp(WARP, 128), 1, 8)
        } else {
            let groups = rows.div_ceil(GROUP_BYTES.div_ceil(bytes.max(1))).clamp(RESIDENT_GROUPS, 8 * RESIDENT_GROUPS);
            let persistent = Some(groups).filter(|_| has_warps && bytes < GROUP_BYTES && 2 * groups <= rows);
            let items = even.unwrap_or(wanted.min(most).next_power_of_two());
            // The largest groups have too few registers for a loop over eight vectors.
            Sharing {
                persistent,
                ..Sharing::new(items, 1, if items == 1024 && lanes > 1 && runs > 8 * items { 4 } else { 8 })
            }
        };
        sharing.items = self.choose_items(sharing.items);
        // Longer ones are shared among items.
        if self.unroll_short_reductions(&stores, SHORTEST_FOLDING - 1).is_err() {
            self.restore(start);
        }
        // Fewer items need less memory to fold in.
        while !self.try_plan(slot, Plan::Share(sharing)) {
            if sharing.items <= 2 {
                self.restore(start);
                return false;
            }
            sharing.items = power_below(sharing.items / 4).max(2);
        }
        true
    }

    /// Has a kernel of its own compute a reduction, in the order of these ranges. With `part`, that kernel leaves a result
    /// for each such part of an axis.
    pub(super) fn hoist_reduction(&mut self, ranges: &[Id], reduce: Id, part: Option<Part>) -> Result<()> {
        let mut axes = self
            .numbers(&ranges.iter().copied().filter(|&range| self.graph.depends_on(reduce, range)).collect::<Vec<_>>());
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
            let unlike = all.iter().skip(1).filter(is_long).find(|other| !other.is_like(&all[0]));
            let Some(other) = unlike.or(all.get(MOST_FOLDS).filter(is_long)) else {
                return Ok(());
            };
            if !self.attempt(|scheduler| scheduler.hoist_reduction(&nest.ranges, other.reduce, None)) {
                return Ok(());
            }
        }
    }

    /// A long reduction with too few results to occupy the device is done in two kernels (split-K). Returns whether
    /// the longest was one.
    fn split_long_fold(&mut self, slot: u32) -> Result<bool> {
        const LONG: u64 = 1 << 13;
        let (nest, graph) = (self.launch_of(slot)?, &*self.graph);
        let Some(folding) = Folding::of(graph, self.target(), nest.store, &nest.ranges) else { return Ok(false) };
        let depth = folding.depth.most_runs(graph).saturating_mul(points(graph, &folding.taps).div_ceil(2));
        let side = if folding.is_along { 1 } else { WARP / 4 };
        let groups = folding.results.most_runs(graph).div_ceil(side);
        // A part of the last range must leave each warp a row to read.
        let is_read_along = |range: Id| folding.is_along && folding.depth.ranges.last() == Some(&range);
        let room =
            |&range: &Id| extent(graph, range) / if is_read_along(range) { WARP * folding.depth.lanes } else { 1 };
        let longest = folding.depth.ranges.iter().copied().max_by_key(room);
        let longest = longest.filter(|_| folding.depth.ranges.iter().all(|&range| is_uniform(graph, range)));
        // Where most multiprocessors would be idle, shorter parts repay the second kernel.
        let (runs, cores) = (depth.saturating_mul(side), self.multiprocessors());
        let parts = (runs / LONG * 8).min(cores / groups.max(1)).max((runs / LONG).min(64 * cores / groups.max(1)));
        let Some(longest) = longest.filter(|_| groups < 4 * cores && parts >= 4) else { return Ok(false) };
        let size = extent(graph, longest).div_ceil(parts).next_power_of_two();
        let part = Some((number(graph, longest), size));
        Ok(self.attempt(|scheduler| scheduler.hoist_reduction(&nest.ranges, folding.reduce, part)))
    }
}

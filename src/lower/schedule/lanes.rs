//! Which axis of a loop nest becomes vector lanes, and what is unrolled around it.

use super::{Dimension, Scheduler, Site, Step, Tail};
use crate::error::Result;
use crate::lower::analysis::{
    Contraction, Linear, LoopNest, NestKey, closed, extent, fixed_count, is_uniform, kind, number, outer_reductions,
    points, read_stride, reads_memory, stride,
};
use crate::lower::target::STREAMED_RUN;
use crate::uop::{AxisKind, Graph, Id, Op, Scalar, Sources};

/// Independent accumulators that hide the latency of a fold.
const ACCUMULATORS: u64 = 4;
/// Copies of a long chain of arithmetic whose values fit the registers.
const CHAINS: u64 = 4;
/// Nodes above which copies of a nest cost more in code than they gain.
const SMALL_NEST: usize = 120;
/// The tiles of a block that is transposed: along the stores, and along the loads.
const TRANSPOSED_BLOCK: (u64, u64) = (16, 32);

/// An axis to split into lanes.
#[derive(Clone, Copy)]
struct Lanes {
    range: Id,
    count: u64,
}

/// Whether each point of a short range gives a comparison one result, whatever its other terms are.
fn is_settled_by(graph: &Graph, test: Id, range: Id) -> bool {
    let (Op::Lt, &[a, b]) = (graph.op(test), graph.sources(test)) else { return false };
    let Some(sum) = Linear::exact(graph, a).zip(Linear::exact(graph, b)).and_then(|(a, b)| a.plus(&b, -1)) else {
        return false;
    };
    let (step, rest) = (i128::from(sum.coefficient(range)), sum.without(range).bounds(graph));
    (0..i128::from(extent(graph, range))).all(|point| rest.max() + step * point < 0 || rest.min() + step * point >= 0)
}

impl Scheduler<'_> {
    /// The lanes of a vector of the widest data that varies with the range.
    fn full_lanes(&self, nest: &LoopNest, range: Id) -> Option<u64> {
        let graph = &*self.graph;
        let width = |&id: &Id| match graph.dtype(id).scalar() {
            // These are computed as f32, and index lanes are narrowed to 32 bits.
            scalar if scalar.is_narrow_float() => 4,
            Scalar::Index => 0,
            _ if graph.op(id).lanewise_arity().is_some()
                && graph.dtype(graph.sources(id)[0]).scalar() == Scalar::Index =>
            {
                4
            }
            scalar => scalar.bytes() as u64,
        };
        let widest = nest.nodes.iter().filter(|&&id| graph.depends_on(id, range)).map(width).max()?;
        Some((self.target().vector_bytes() / if widest == 0 { 4 } else { widest }).min(self.target().most_lanes()))
    }

    /// `None` if vectors cannot help.
    fn lanes_for(&self, nest: &LoopNest, range: Id) -> Option<Lanes> {
        let graph = &*self.graph;
        let count = self.full_lanes(nest, range)?.min(extent(graph, range).checked_next_power_of_two()?);
        let is_count = nest.with_op(graph, Op::Range).any(|other| other != range && graph.depends_on(other, range));
        let is_declared = nest.with_op(graph, Op::Custom).any(|op| graph.depends_on(op, range));
        (count > 1 && extent(graph, range) > 2 && !is_count && !is_declared && kind(graph, range) == AxisKind::Loop)
            .then_some(Lanes { range, count })
    }

    /// An axis among `candidates` along which a load is contiguous, where `lanes` makes it strided.
    fn transposed_by(&self, load: Id, lanes: Lanes, candidates: &[Id]) -> Option<Id> {
        let graph = &*self.graph;
        let far = (graph.op(load) == Op::Load).then(|| stride(graph, load, lanes.range))??.unsigned_abs();
        let is_contiguous = |&range: &Id| stride(graph, load, range) == Some(1) && extent(graph, range) >= lanes.count;
        candidates.iter().copied().find(is_contiguous).filter(|_| far >= lanes.count && lanes.count <= 16)
    }

    /// Whether one vector holds the whole axis, and a load takes its lanes in an order that indices alone decide.
    fn is_shuffle(&self, load: Id, Lanes { range, count }: Lanes) -> bool {
        let graph = &*self.graph;
        graph.op(load) == Op::Load
            && extent(graph, range) == count
            && stride(graph, load, range).is_none()
            && !reads_memory(graph, graph.sources(load)[1])
    }

    /// The instructions that the nest runs with these lanes, roughly.
    fn instructions(&self, nest: &LoopNest, choice: &[Lanes], candidates: &[Id]) -> f64 {
        let graph = &*self.graph;
        let summed: Sources = nest.with_op(graph, Op::Reduce).flat_map(|reduce| closed(graph, reduce)).collect();
        let has_factors = Contraction::under(graph, nest.store).any(|found| found.has_reuse(graph));
        let cost = |&id: &Id| {
            let runs = points(graph, graph.open_ranges(id)) as f64;
            let Some(&lanes) = choice.iter().find(|lanes| graph.depends_on(id, lanes.range)) else {
                let is_folded_across =
                    graph.op(id) == Op::Reduce && choice.iter().any(|lanes| graph.sources(id).contains(&lanes.range));
                let is_gated = graph.op(id) == Op::Load && graph.gate(id).is_some();
                return runs * if is_folded_across { 8.0 } else { 1.0 + 2.0 * f64::from(is_gated) };
            };
            let each = match matches!(graph.op(id), Op::Load | Op::Store).then(|| stride(graph, id, lanes.range)) {
                None | Some(Some(0 | 1)) => 1,
                Some(Some(-1)) => 3,
                Some(Some(2)) if graph.op(id) == Op::Load => 3,
                Some(Some(3 | 4)) if graph.op(id) == Op::Load && lanes.count >= 8 => 7,
                _ if self.is_shuffle(id, lanes) => 2,
                _ if self.transposed_by(id, lanes, candidates).is_some() => 5,
                _ => 2 * lanes.count,
            };
            // A gather inside a fold is done again for every result, unless it is a factor, which is turned first.
            let own = graph.open_ranges(id);
            let is_repeated = each >= 2 * lanes.count && !has_factors && own.iter().any(|own| summed.contains(own));
            let others = nest.ranges.iter().copied().filter(|range| is_repeated && !own.contains(range));
            let (runs, length) =
                (runs * points(graph, &others.collect::<Sources>()) as f64, extent(graph, lanes.range));
            runs * each as f64 * length.div_ceil(lanes.count) as f64 / length as f64
        };
        // One add for each term, which in a single chain also waits for the one before.
        let folding = |reduce: Id| {
            let ranges: Sources = graph.open_ranges(reduce).iter().chain(&closed(graph, reduce)).copied().collect();
            let lanes = choice.iter().find(|lanes| ranges.contains(&lanes.range));
            points(graph, &ranges) as f64 * lanes.map_or(2.0, |lanes| 1.0 / lanes.count as f64)
        };
        let others: f64 = nest.nodes.iter().filter(|&&id| graph.dtype(id).scalar() != Scalar::Index).map(cost).sum();
        others + nest.with_op(graph, Op::Reduce).map(folding).sum::<f64>()
    }

    fn cheapest(&self, nest: &LoopNest, ranges: &[Id], candidates: &[Id]) -> Option<(f64, Lanes)> {
        let costs = ranges.iter().rev().filter_map(|&range| self.lanes_for(nest, range));
        costs.map(|lanes| (self.instructions(nest, &[lanes], candidates), lanes)).min_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// Lanes for each innermost reduction that does not vary with `outer`.
    fn reduction_lanes(&self, nest: &LoopNest, outer: Option<Id>) -> Vec<Lanes> {
        let graph = &*self.graph;
        let reductions: Sources = nest.with_op(graph, Op::Reduce).collect();
        let holds_another = |reduce: Id| {
            reductions.iter().any(|&inner| closed(graph, reduce).iter().any(|&range| graph.depends_on(inner, range)))
        };
        let scalar = self.instructions(nest, &[], &[]);
        let own = reductions
            .iter()
            .filter(|&&reduce| !holds_another(reduce) && outer.is_none_or(|outer| !graph.depends_on(reduce, outer)));
        own.filter_map(|&reduce| self.cheapest(nest, &closed(graph, reduce), &[]))
            .filter(|&(cost, _)| cost < scalar)
            .map(|(_, lanes)| lanes)
            .collect()
    }

    /// Vectorises a nest along one of these axes, or along its reductions.
    pub(super) fn vectorise(&mut self, key: NestKey, axes: &[u32]) -> Result<()> {
        let nest = self.nest(key)?;
        let ranges: Sources = axes.iter().map(|&axis| self.range(axis)).collect::<Result<_>>()?;
        let inside = self.reduction_lanes(&nest, None);
        let beside = self
            .cheapest(&nest, &ranges, &ranges)
            .map(|(_, lanes)| (lanes, self.reduction_lanes(&nest, Some(lanes.range))));
        let cost = |choice: &[Lanes]| self.instructions(&nest, choice, &ranges);
        let beside = beside.filter(|(lanes, rest)| cost(&[&[*lanes], &rest[..]].concat()) < cost(&inside));
        let least =
            beside.as_ref().map_or_else(|| cost(&inside), |(lanes, rest)| cost(&[&[*lanes], &rest[..]].concat()));
        if let Some(&short) =
            ranges.last().filter(|&&last| self.when_unrolled(&nest, last).is_some_and(|own| own < least))
        {
            return self.apply(Step::Mark(number(self.graph, short), AxisKind::Unroll));
        }
        let packed = ranges.last().and_then(|&last| self.packed_lanes(&nest, &ranges, self.full_lanes(&nest, last)?));
        if let Some(packed) = packed.filter(|packed| packed.instructions < least) {
            let axis = self.pack_lanes(&packed)?;
            return self.unroll_folds(key, axis);
        }
        let numbered =
            |all: &[Lanes]| all.iter().map(|lanes| (number(self.graph, lanes.range), lanes.count)).collect::<Vec<_>>();
        let is_small = nest.nodes.len() <= SMALL_NEST;
        let Some((lanes, rest)) = beside else {
            let sharing = ranges.last().filter(|&&range| is_small && self.shares_loads(&nest, range, &inside));
            let sharing = sharing.map(|&range| number(self.graph, range));
            let chosen = numbered(&inside);
            let vectors =
                self.vectorise_reductions(&chosen, if sharing.is_some() || !is_small { 1 } else { ACCUMULATORS })?;
            // Each copy has an accumulator, so those of choices take the place of those of rows.
            let mut rows = ACCUMULATORS;
            for &(axis, _) in &chosen {
                let mut room = (self.target().vector_registers() / 4).max(ACCUMULATORS);
                for summed in self.axes_of(self.closer(axis)?) {
                    room /= self.unroll_choice(key, summed, room)?;
                }
                rows = rows.min(room);
            }
            let Some(axis) = sharing else { return Ok(()) };
            return self.unroll_rows(axis, rows.max(1), &vectors);
        };
        let (axis, rest) = (number(self.graph, lanes.range), numbered(&rest));
        let across = nest.nodes.iter().filter(|_| is_small).find_map(|&load| self.transposed_by(load, lanes, &ranges));
        let folds = nest.with_op(self.graph, Op::Reduce).any(|reduce| self.graph.depends_on(reduce, lanes.range));
        let is_long = |&id: &Id| {
            matches!(self.graph.op(id), Op::Exp2 | Op::Log2 | Op::Sin) && self.graph.depends_on(id, lanes.range)
        };
        let has_long_chain = nest.nodes.iter().any(is_long);
        match across.filter(|_| !folds) {
            Some(across)
                if self.target().streams(self.graph, nest.store, lanes.range) && self.choose(true, &[false]) =>
            {
                self.transpose_in_a_local(axis, number(self.graph, across), lanes.count)?;
            }
            Some(across) => self.transpose(axis, number(self.graph, across), lanes.count)?,
            None if folds => self.vectorise_folds(key, axes, axis, lanes.count, is_small)?,
            None => {
                self.split_as(axis, lanes.count, Tail::Mask, AxisKind::Vector)?;
                let mut copies = self.unroll_choice(key, axis, 16)?;
                if let &[.., outer, inner] = axes
                    && (inner, copies) == (axis, 1)
                    && self.extent(axis) <= 2
                {
                    copies = self.unroll_choice(key, outer, 2)?;
                }
                // Long chains of arithmetic hide each other's latency.
                if copies == 1 && is_small && has_long_chain && self.unroll_evenly(axis, CHAINS, 1)? == 1 {
                    self.unroll_evenly(axis, CHAINS / 2, 1)?;
                }
            }
        }
        self.vectorise_reductions(&rest, 1).map(drop)
    }

    /// Has copies of a sum with these lanes take several rows of a matrix at once.
    pub(super) fn unroll_rows(&mut self, axis: u32, copies: u64, vectors: &[u32]) -> Result<()> {
        let (copies, hints) = self.split_rows(axis, copies, vectors)?;
        self.apply(Step::Mark(copies, AxisKind::Unroll))?;
        self.hint_streams(if hints { vectors } else { &[] });
        Ok(())
    }

    /// The instructions of a nest that chooses among loads by a short axis, as a stack of arrays does, if that axis is
    /// unrolled. Each copy then has one arm.
    fn when_unrolled(&self, nest: &LoopNest, range: Id) -> Option<f64> {
        const LONGEST: i64 = 64;
        let graph = &*self.graph;
        fixed_count(graph, range)
            .filter(|&count| count <= LONGEST && nest.with_op(graph, Op::Reduce).next().is_none())?;
        let is_choice = |id: Id| graph.op(id).is_comparison() && graph.open_ranges(id) == [range];
        let arms = nest.nodes.iter().filter(|&&id| is_choice(id)).count();
        let is_work = |&&id: &&Id| {
            !matches!(graph.dtype(id).scalar(), Scalar::Index | Scalar::Bool)
                && !matches!(graph.op(id), Op::Load | Op::Where | Op::Const | Op::Add)
        };
        let each = 1 + nest.nodes.iter().filter(is_work).count();
        let shuffles = nest.with_op(graph, Op::Load).any(|load| stride(graph, load, range).is_none());
        (arms >= 2 && nest.with_op(graph, Op::Load).count() >= 2 && !shuffles)
            .then(|| points(graph, graph.open_ranges(nest.store)) as f64 * each as f64)
    }

    /// Unrolls a loop of at most this many points if it and the lanes alone make a choice, as between the halves of a byte.
    /// Returns the copies.
    fn unroll_choice(&mut self, key: NestKey, axis: u32, most: u64) -> Result<u64> {
        let (nest, range, graph) = (self.nest(key)?, self.range(axis)?, &*self.graph);
        let decides = |choice: Id| {
            let (test, open) = (graph.sources(choice)[0], graph.open_ranges(graph.sources(choice)[0]));
            let is_alone = open.iter().all(|&own| own == range || kind(graph, own) == AxisKind::Vector);
            open.contains(&range) && !reads_memory(graph, test) && (is_alone || is_settled_by(graph, test, range))
        };
        let is_short =
            kind(graph, range) == AxisKind::Loop && fixed_count(graph, range).is_some_and(|own| own as u64 <= most);
        let is_wanted = is_short && nest.nodes.len() <= SMALL_NEST && nest.with_op(graph, Op::Where).any(decides);
        let is_unrolled = is_wanted && self.attempt(|scheduler| scheduler.apply(Step::Mark(axis, AxisKind::Unroll)));
        Ok(if is_unrolled { self.extent(axis) } else { 1 })
    }

    /// Whether neighbouring points of the range read the same values in a long vectorised reduction.
    fn shares_loads(&self, nest: &LoopNest, range: Id, inside: &[Lanes]) -> bool {
        let graph = &*self.graph;
        let is_shared =
            |load: Id| !graph.depends_on(load, range) && inside.iter().any(|lanes| graph.depends_on(load, lanes.range));
        extent(graph, range) >= 4 * ACCUMULATORS && nest.with_op(graph, Op::Load).any(is_shared)
    }

    /// Unrolls short folds, whose tests of a term's position against the lanes' then become constants. Longer ones get
    /// several accumulators from the axis.
    fn unroll_folds(&mut self, key: NestKey, axis: u32) -> Result<()> {
        let (nest, graph) = (self.nest(key)?, &*self.graph);
        let folds = outer_reductions(graph, nest.store).into_iter().filter(|_| nest.nodes.len() <= SMALL_NEST);
        let is_short = |ranges: &Sources| {
            points(graph, ranges) <= 8 && ranges.iter().all(|&range| fixed_count(graph, range).is_some())
        };
        let (short, long): (Vec<Sources>, Vec<Sources>) = folds.map(|reduce| closed(graph, reduce)).partition(is_short);
        self.numbers(&short.concat()).into_iter().try_for_each(|own| self.apply(Step::Mark(own, AxisKind::Unroll)))?;
        if long.is_empty() { Ok(()) } else { self.unroll_evenly(axis, ACCUMULATORS, 1).map(drop) }
    }

    /// Returns the new vector axes.
    fn vectorise_reductions(&mut self, choice: &[(u32, u64)], accumulators: u64) -> Result<Vec<u32>> {
        let mut vectors = Vec::new();
        for &(axis, lanes) in choice {
            let mut order = self.axes_of(self.closer(axis)?);
            order.sort_by_key(|&other| other == axis);
            self.reorder(&order)?;
            let terms = self.split_terms_along(axis, lanes)?;
            vectors.push(self.split_as(axis, lanes, Tail::Mask, AxisKind::Vector)?);
            self.sum_by_dots(terms)?;
            self.unroll_evenly(axis, accumulators, 2)?;
        }
        Ok(vectors)
    }

    /// Unrolls an axis by up to `most`, without a tail if a factor allows that, and leaves `least` steps of the loop.
    fn unroll_evenly(&mut self, axis: u32, most: u64, least: u64) -> Result<u64> {
        let (length, is_fixed) = (self.extent(axis), fixed_count(self.graph, self.range(axis)?).is_some());
        let even =
            (2..=most).rev().find(|&factor| is_fixed && length.is_multiple_of(factor) && length >= least * factor);
        // The copies past a fixed end fold away.
        let is_long = length >= most * if is_fixed { 4 } else { 16 };
        let Some(factor) = even.or((most > 1 && is_long).then_some(most)) else { return Ok(1) };
        self.split_as(axis, factor, Tail::Mask, AxisKind::Unroll).map(|_| factor)
    }

    /// Lanes along an axis of the results, each lane folding its own reduction.
    fn vectorise_folds(&mut self, key: NestKey, axes: &[u32], axis: u32, lanes: u64, is_small: bool) -> Result<()> {
        self.pad_windows(key, axes, axis)?;
        self.turn_reused_factors(key, axis)?;
        let own = Lanes { range: self.range(axis)?, count: lanes };
        let are_shuffles = self.nest(key)?.nodes.iter().any(|&id| self.is_shuffle(id, own));
        self.split_as(axis, lanes, Tail::Mask, AxisKind::Vector)?;
        if are_shuffles {
            return self.unroll_folds(key, axis);
        }
        let mut room = 2 * ACCUMULATORS;
        for &other in axes.iter().filter(|&&other| other != axis) {
            room /= self.unroll_choice(key, other, room)?;
        }
        if !is_small || self.unroll_evenly(axis, room, 1)? > 1 || room < 2 * ACCUMULATORS {
            return Ok(());
        }
        let nest = self.nest(key)?;
        let others = self.numbers(&self.free_ranges(&nest));
        let is_count = |axis: u32| {
            self.range(axis).is_ok_and(|range| {
                nest.with_op(self.graph, Op::Range).any(|other| other != range && self.graph.depends_on(other, range))
            })
        };
        match others.into_iter().rfind(|&other| other != axis && axes.contains(&other) && !is_count(other)) {
            Some(other) => self.unroll_evenly(other, ACCUMULATORS, 1).map(drop),
            None => Ok(()),
        }
    }

    /// Copies a much-used factor that is strided along the lanes, such as a depthwise filter, with that axis innermost.
    fn turn_reused_factors(&mut self, key: NestKey, lanes_axis: u32) -> Result<()> {
        const REUSE: u64 = 8;
        for side in 0..2 {
            let (nest, lanes) = (self.nest(key)?, self.range(lanes_axis)?);
            let &[reduce] = outer_reductions(self.graph, nest.store).as_slice() else { return Ok(()) };
            let Some(Contraction { factors, .. }) = Contraction::proper(self.graph, reduce) else { return Ok(()) };
            let (graph, factor) = (&*self.graph, factors[side]);
            let [own, all] = [factor, graph.sources(reduce)[0]].map(|value| points(graph, graph.open_ranges(value)));
            let is_strided = graph.depends_on(factor, lanes) && read_stride(graph, factor, lanes) > 2;
            if is_strided && own.saturating_mul(REUSE) <= all && !self.reads_a_local(factor) {
                let mut axes = self.numbers(graph.open_ranges(factor));
                axes.sort_by_key(|&axis| (axis == lanes_axis, axis));
                let site = [Site::Left, Site::Right][side](self.axes_of(reduce)[0]);
                self.stage_if_room(site, axes.into_iter().map(Dimension::Axis).collect(), true)?;
            }
        }
        Ok(())
    }

    /// Copies a gated factor that slides along the lanes into a padded local, so that the inner loops need no masks.
    fn pad_windows(&mut self, key: NestKey, axes: &[u32], lanes_axis: u32) -> Result<()> {
        let nest = self.nest(key)?;
        let &[reduce] = outer_reductions(self.graph, nest.store).as_slice() else { return Ok(()) };
        let is_gated = |&factor: &Id| {
            let load = if self.graph.op(factor) == Op::Cast { self.graph.sources(factor)[0] } else { factor };
            // Quantised values are padded with their zero point.
            self.graph.op(load) == Op::Where || (self.graph.op(load) == Op::Load && self.graph.gate(load).is_some())
        };
        let Some((factors, side)) = Contraction::proper(self.graph, reduce)
            .and_then(|Contraction { factors, .. }| Some((factors, factors.iter().position(is_gated)?)))
        else {
            return Ok(());
        };
        let (summed, footprint) = (self.axes_of(reduce), self.footprint(reduce, factors[side]));
        let stays_outside =
            |dimension: &Dimension| matches!(dimension, Dimension::Axis(axis) if !summed.contains(axis));
        let (outside, dimensions): (Vec<Dimension>, Vec<Dimension>) = footprint.into_iter().partition(stays_outside);
        if !dimensions.iter().any(|&dimension| matches!(dimension, Dimension::Window(outer, _, inner) if [outer, inner].contains(&lanes_axis)))
        {
            return Ok(());
        }
        let mut order = axes.to_vec();
        order.sort_by_key(|&axis| !outside.contains(&Dimension::Axis(axis)));
        self.reorder(&order)?;
        self.stage_if_room([Site::Left, Site::Right][side](summed[0]), dimensions, false)
    }

    /// Square tiles that are read along `across` and written along `along`, in blocks that use whole cache lines.
    fn transpose(&mut self, along: u32, across: u32, lanes: u64) -> Result<()> {
        self.split_as(along, lanes, Tail::Mask, AxisKind::Vector)?;
        let copies = self.split_as(across, lanes, Tail::Mask, AxisKind::Unroll)?;
        // The processor does not follow this many rows by itself. A tile that is read from a local takes no hints.
        let bytes =
            self.extent(along).saturating_mul(self.extent(across)).saturating_mul(lanes * self.target().vector_bytes());
        if bytes > 4 * self.target().cache_bytes() && self.choose(true, &[false]) {
            _ = self.apply(Step::Ahead(copies));
        }
        let (wide, tall) = self.choose(TRANSPOSED_BLOCK, &[(2, 8), (8, 64), (4, 4)]);
        let tall = tall.min(self.extent(across) / 2);
        if self.extent(along) <= wide || tall < 2 {
            return Ok(());
        }
        let (along_block, across_block) =
            (self.split(along, wide, Tail::Shrink)?, self.split(across, tall, Tail::Shrink)?);
        self.reorder(&[across, along, across_block, along_block])
    }

    /// The same into a local, which leaves in runs that are long enough for streaming stores.
    fn transpose_in_a_local(&mut self, along: u32, across: u32, lanes: u64) -> Result<()> {
        let bytes = self.graph.dtype(self.site(Site::Stored(along))?.1).bytes() as u64;
        let wide = STREAMED_RUN / bytes;
        let tall = self.target().cache_bytes().min(self.local_room()) / 4 / (wide * bytes);
        let block = [self.split(across, tall, Tail::Shrink)?, self.split(along, wide, Tail::Shrink)?];
        // A few rows are read from end to end.
        self.reorder(&[along, across, block[0], block[1]])?;
        let own = self.stage(Site::Stored(along), block.map(Dimension::Axis).into(), false)?;
        self.reorder(&[own[1], own[0]])?;
        self.split_as(own[1], lanes, Tail::Mask, AxisKind::Vector)?;
        self.split_as(own[0], lanes, Tail::Mask, AxisKind::Unroll)?;
        self.split_as(block[1], self.target().vector_bytes() / bytes, Tail::Mask, AxisKind::Vector).map(drop)
    }

    /// Gives a long reduction whose results are few, or lie across its rows, partial results in a kernel of their own.
    pub(super) fn split_long_reduction(&mut self, key: NestKey) -> Result<()> {
        const ROWS_AT_ONCE: u64 = 16;
        const PARTS: u64 = 256;
        let nest = self.nest(key)?;
        let &[reduce] = outer_reductions(self.graph, nest.store).as_slice() else { return Ok(()) };
        let graph = &*self.graph;
        // The largest operand decides how memory is walked.
        let Some(value) = nest.with_op(graph, Op::Load).max_by_key(|&load| points(graph, graph.open_ranges(load)))
        else {
            return Ok(());
        };
        let (summed, results) = (closed(graph, reduce), self.free_ranges(&nest));
        let (depth, count) = (points(graph, &summed), points(graph, &results));
        if !summed.iter().all(|&range| is_uniform(graph, range)) {
            return Ok(());
        }
        let Some(&longest) =
            summed.iter().max_by_key(|&&range| read_stride(graph, value, range).saturating_mul(extent(graph, range)))
        else {
            return Ok(());
        };
        let is_across = summed.len() == 1
            && read_stride(graph, value, longest) >= 512
            && results.last().is_some_and(|&last| read_stride(graph, value, last) == 1);
        let is_large = depth.saturating_mul(count) > self.target().cache_bytes();
        let part = match extent(graph, longest) {
            length if is_across && is_large && length >= 4 * ROWS_AT_ONCE => ROWS_AT_ONCE,
            length if self.target().has_threads() && count < 16 && depth >= 1 << 16 && length >= 16 => {
                length.div_ceil(PARTS.min(depth >> 13)).next_power_of_two()
            }
            _ => return Ok(()),
        };
        let (axis, open) = (number(graph, longest), self.numbers(graph.open_ranges(reduce)));
        let mut dimensions: Vec<u32> = self.numbers(&results).into_iter().filter(|axis| open.contains(axis)).collect();
        if dimensions.len() != open.len() {
            return Ok(());
        }
        dimensions.insert(0, axis);
        let inner = self.split(axis, part, Tail::Shrink)?;
        self.apply(Step::Partial(axis))?;
        self.stage_if_room(Site::Result(inner), dimensions.into_iter().map(Dimension::Axis).collect(), true)
    }
}

//! Which loops become HVX lanes. What HVX cannot do stays as plain scalar loops.

mod lanes;
mod product;

use lanes::lanes_for;
use product::Product;

use crate::error::Result;
use crate::lower::analysis::{LoopNest, NestKey, extent, fixed_count, nodes_under, number, stride};
use crate::lower::{Dimension, Scheduler, Site, Step, Tail};
use crate::uop::{AxisKind, Graph, Id, Op, Scalar};

/// A shorter loop is no faster as a masked vector.
const FEWEST_LANES: u64 = 8;
/// Folding the lanes of a vector together costs about as much as this many scalar terms.
const FEWEST_SUMMED_LANES: u64 = 32;
/// A copy that has no vectors, such as a transposition, is unrolled this often, or its loop would cost as much again.
const COPIES: u64 = 64;

pub(super) fn heuristic(scheduler: &mut Scheduler<'_>) -> Result<()> {
    let mut planner = Planner { pending: scheduler.unscheduled_nests(), scheduler, tails: Vec::new() };
    // Every step keeps the kernel's meaning, so the steps before one that does not fit still stand.
    let note = |outcome: Result<()>| outcome.unwrap_or_else(|error| tracing::debug!(%error, "a step is left out"));
    while let Some(key) = planner.pending.pop() {
        note(planner.plan(key));
    }
    planner.tails.iter().rev().for_each(|&axis| note(planner.scheduler.apply(Step::Peel(axis))));
    Ok(())
}

struct Planner<'s, 'g> {
    scheduler: &'s mut Scheduler<'g>,
    /// The nests that have no schedule yet.
    pending: Vec<NestKey>,
    /// The axes whose last point is masked. Those that can be are peeled at the end.
    tails: Vec<u32>,
}

/// Whether whole vectors, and at most a shuffle, read what a load reads along the range.
fn is_dense(graph: &Graph, load: Id, range: Id) -> bool {
    matches!(stride(graph, load, range), Some(-1..=2))
}

/// Whether a nest only moves integers, and has no other loop inside.
fn is_copy(graph: &Graph, nest: &LoopNest) -> bool {
    let moves = |&id: &Id| match graph.dtype(id).scalar() {
        Scalar::Index | Scalar::Bool => !matches!(graph.op(id), Op::Reduce | Op::FloorDiv | Op::FloorMod),
        lane => !lane.is_float() && matches!(graph.op(id), Op::Load | Op::Store | Op::Cast),
    };
    nest.ranges.iter().all(|&range| fixed_count(graph, range).is_some()) && nest.nodes.iter().all(moves)
}

impl Planner<'_, '_> {
    fn plan(&mut self, key: NestKey) -> Result<()> {
        self.scheduler.merge_contiguous_axes(key)?;
        let (nest, graph) = (self.scheduler.nest(key)?, self.scheduler.graph());
        let is_along =
            |&range: &Id| stride(graph, nest.store, range) == Some(1) && extent(graph, range) >= FEWEST_LANES;
        if let Some(along) = nest.ranges.iter().copied().find(is_along) {
            let product = Product::find(self.scheduler, &nest, along);
            let reads = |load| is_dense(graph, load, along) || product.as_ref().is_some_and(|own| own.repacks(load));
            match (lanes_for(graph, &nest.nodes, along, reads), product) {
                (Some(lanes), Some(product)) => return self.product(product, lanes),
                (Some(lanes), None) => return self.lanes(number(graph, along), lanes).map(drop),
                (None, _) if is_copy(graph, &nest) => {
                    let inner = self.split(number(graph, along), COPIES.min(extent(graph, along)))?;
                    return self.scheduler.apply(Step::Mark(inner, AxisKind::Unroll));
                }
                (None, _) => {}
            }
        }
        self.reductions_alone(&nest)
    }

    /// Splits an axis, with the new inner one still a plain loop.
    fn split(&mut self, axis: u32, factor: u64) -> Result<u32> {
        let count = fixed_count(self.scheduler.graph(), self.scheduler.range(axis)?).map(i64::unsigned_abs);
        self.tails.extend(count.is_some_and(|count| count > factor && count % factor != 0).then_some(axis));
        self.scheduler.split(axis, factor, Tail::Mask)
    }

    fn lanes(&mut self, axis: u32, lanes: u64) -> Result<u32> {
        let inner = self.split(axis, lanes)?;
        self.scheduler.apply(Step::Mark(inner, AxisKind::Vector)).map(|()| inner)
    }

    /// Stages or hoists a value over these axes, and returns the axes of its nest, which is left to be planned.
    fn stage(&mut self, site: Site, axes: &[u32], hoists: bool) -> Result<Vec<u32>> {
        let (first, dimensions) = (self.scheduler.next_axis(), axes.iter().copied().map(Dimension::Axis).collect());
        self.scheduler.apply(if hoists { Step::Hoist(site, dimensions) } else { Step::Stage(site, dimensions) })?;
        self.pending.push(self.scheduler.nest_with(first)?);
        Ok((first..self.scheduler.next_axis()).collect())
    }

    /// Finds vectors for the reductions of a nest that has none as a whole, such as one that rescales with floats.
    fn reductions_alone(&mut self, nest: &LoopNest) -> Result<()> {
        let graph = self.scheduler.graph();
        let is_whole = |reduce: Id| graph.open_ranges(reduce).iter().all(|range| nest.ranges.contains(range));
        let mut steps = Vec::new();
        for &reduce in nest.nodes.iter().filter(|&&id| graph.op(id) == Op::Reduce && graph.sources(id).len() > 1) {
            let (nodes, summed) = (nodes_under(graph, reduce), &graph.sources(reduce)[1..]);
            let lanes = |range: Id, fewest: u64| {
                lanes_for(graph, &nodes, range, |load| is_dense(graph, load, range))
                    .filter(|_| extent(graph, range) >= fewest)
            };
            let open = graph.open_ranges(reduce);
            let is_result = graph.sources(nest.store)[2] == reduce;
            let across = open.iter().copied().filter(|_| is_whole(reduce) && !is_result);
            let across = across.filter(|&range| lanes(range, FEWEST_LANES).is_some());
            if let Some(last) = across.max_by_key(|&range| extent(graph, range)) {
                let axes = open.iter().filter(|&&range| range != last).chain([&last]);
                steps.push(Alone::Hoisted(number(graph, summed[0]), axes.map(|&range| number(graph, range)).collect()));
            } else if let Some((range, lanes)) =
                summed.iter().find_map(|&range| Some((range, lanes(range, FEWEST_SUMMED_LANES)?)))
            {
                steps.push(Alone::Summed(number(graph, range), lanes));
            }
        }
        steps.into_iter().try_for_each(|step| match step {
            Alone::Hoisted(summed, axes) => self.stage(Site::Result(summed), &axes, true).map(drop),
            Alone::Summed(axis, lanes) => self.scheduler.split_as(axis, lanes, Tail::Mask, AxisKind::Vector).map(drop),
        })
    }
}

enum Alone {
    /// The reduction with this axis gets a kernel of its own, over these axes.
    Hoisted(u32, Vec<u32>),
    /// This axis of the reduction becomes this many lanes.
    Summed(u32, u64),
}

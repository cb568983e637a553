//! Sums of products, shaped so that the rules find four byte products in a row, which is what `vrmpy` does.

use super::Planner;
use crate::error::Result;
use crate::lower::analysis::{Contraction, LoopNest, extent, fixed_count, loads_under, number, stride};
use crate::lower::{Scheduler, Site, Step};
use crate::uop::{AxisKind, Bounds, Graph, Id, Op, Scalar};

/// The products that `vrmpy` adds to each word.
const QUAD: u64 = 4;
/// Rows that share each vector that is loaded. Their sums take half of the registers.
const ROWS: u64 = 4;
/// A factor that is used this often is worth a copy in a better form.
const REUSE: u64 = 8;
/// A window with no more terms than this is unrolled, which keeps its weights in registers.
const WINDOW: u64 = 25;

/// An integer sum of products that varies along the lanes.
pub(super) struct Product {
    along: u32,
    /// The nest's other axes.
    others: Vec<u32>,
    /// The reduction's axes. The last is the one to take four steps of at once.
    summed: Vec<u32>,
    /// The side of the factor that varies along the lanes; `None` if both do.
    vector_side: Option<usize>,
    has_byte_factors: bool,
    /// The axis whose points share the vector factor.
    rows: Option<u32>,
    /// Whether a copy of the vector factor pays.
    is_reused: bool,
    /// The loads of the vector factor that run across the lanes, if it is to be transposed.
    transposed: Vec<Id>,
}

/// One side of the product that the reduction over an axis sums.
#[derive(Clone, Copy)]
struct Factor {
    side: usize,
    axis: u32,
}

impl Factor {
    fn site(self) -> Site {
        if self.side == 0 { Site::Left(self.axis) } else { Site::Right(self.axis) }
    }
}

/// Whether a factor is bytes as they lie in memory.
fn is_bare(graph: &Graph, factor: Id) -> bool {
    matches!((graph.op(factor), graph.sources(factor)),
        (Op::Cast, &[load]) if graph.op(load) == Op::Load && graph.gate(load).is_none() && graph.dtype(load).bytes() == 1)
}

impl Product {
    pub fn find(scheduler: &Scheduler, nest: &LoopNest, along: Id) -> Option<Self> {
        let graph = scheduler.graph();
        let is_along = |found: &Contraction| found.mask.is_none() && graph.depends_on(found.reduce, along);
        let Contraction { reduce, factors, .. } = Contraction::under(graph, nest.store).find(is_along)?;
        let vector_side = factors.iter().position(|&factor| !graph.depends_on(factor, along)).map(|side| 1 - side);
        let (vector, scalar) = vector_side.map_or((factors[0], factors[1]), |side| (factors[side], factors[1 - side]));
        let mut summed = graph.sources(reduce)[1..].to_vec();
        let is_contiguous = |range: Id| loads_under(graph, scalar).all(|load| stride(graph, load, range) == Some(1));
        summed.sort_by_key(|&range| (extent(graph, range) > 2 && is_contiguous(range), extent(graph, range)));
        let others: Vec<Id> = nest.ranges.iter().copied().filter(|&range| range != along).collect();
        let sharing = || others.iter().copied().filter(|&range| !graph.depends_on(vector, range));
        let uses = sharing().map(|range| extent(graph, range)).fold(1, u64::saturating_mul);
        let is_reused = vector_side.is_some() && (uses >= REUSE || scheduler.is_fixed(vector));
        let rows = sharing().filter(|&range| graph.depends_on(scalar, range) && extent(graph, range) > 1);
        let is_byte =
            |&factor: &Id| [Scalar::U8, Scalar::I8].iter().any(|&byte| graph.bounds(factor).within(Bounds::of(byte)));
        let is_across = |&load: &Id| is_reused && !matches!(stride(graph, load, along), Some(0 | 1));
        Some(Self {
            along: number(graph, along),
            others: others.iter().map(|&range| number(graph, range)).collect(),
            summed: summed.iter().map(|&range| number(graph, range)).collect(),
            vector_side,
            has_byte_factors: graph.dtype(reduce).scalar() == Scalar::I32 && factors.iter().all(is_byte),
            rows: rows.max_by_key(|&range| extent(graph, range)).map(|range| number(graph, range)),
            is_reused,
            transposed: loads_under(graph, vector).filter(is_across).collect(),
        })
    }

    /// Whether a load will be replaced by one that runs along the lanes.
    pub fn repacks(&self, load: Id) -> bool {
        self.transposed.contains(&load)
    }
}

impl Planner<'_, '_> {
    pub(super) fn product(&mut self, product: Product, lanes: u64) -> Result<()> {
        match product.vector_side {
            Some(side) => self.matrix_product(product, side, lanes),
            None => self.lanewise_product(&product, lanes),
        }
    }

    /// Each lane has factors of its own, as in a depthwise convolution.
    fn lanewise_product(&mut self, product: &Product, lanes: u64) -> Result<()> {
        self.scheduler.apply(Step::Reorder([&[product.along], &product.others[..]].concat()))?;
        self.lanes(product.along, lanes)?;
        let count = |&axis: &u32| fixed_count(self.scheduler.graph(), self.scheduler.range(axis).ok()?);
        let terms = product.summed.iter().try_fold(1u64, |terms, axis| terms.checked_mul(count(axis)? as u64));
        if terms.is_some_and(|terms| terms <= WINDOW) {
            return product
                .summed
                .iter()
                .try_for_each(|&axis| self.scheduler.apply(Step::Mark(axis, AxisKind::Unroll)));
        }
        let (quad, _) = self.split_quads(&product.summed)?;
        self.unroll_quads(&product.summed, quad)
    }

    /// One factor is a vector that several rows share, and the other is one number for all lanes.
    fn matrix_product(&mut self, product: Product, side: usize, lanes: u64) -> Result<()> {
        let (along, others, summed) = (product.along, &product.others[..], &product.summed[..]);
        let (vector, scalar) = (Factor { side, axis: summed[0] }, Factor { side: 1 - side, axis: summed[0] });
        if !product.transposed.is_empty() {
            self.pack(vector, &[others, summed, &[along]].concat(), true)?;
        }
        self.scheduler.apply(Step::Reorder([others, &[along]].concat()))?;
        let lane = self.split(along, lanes)?;
        let row = product.rows.map(|rows| self.split(rows, ROWS.min(self.scheduler.extent(rows)))).transpose()?;
        let mut quad = None;
        if product.has_byte_factors {
            let (inner, is_unmasked) = self.split_quads(summed)?;
            quad = Some(inner);
            if is_unmasked && product.is_reused && !is_bare(self.scheduler.graph(), self.factor(vector)?) {
                self.pack(vector, &[others, &[along], summed, &[inner, lane]].concat(), true)?;
            }
            // A local is aligned, so four of its bytes are one load. Without room for it they are four.
            if let Ok([.., outer, inner]) =
                self.pack(scalar, &[row.as_slice(), summed, &[inner]].concat(), false).as_deref()
            {
                _ = self.scheduler.apply(Step::Merge(*outer, *inner));
            }
        }
        self.scheduler.apply(Step::Mark(lane, AxisKind::Vector))?;
        quad.map(|quad| self.unroll_quads(summed, quad)).transpose()?;
        row.map(|row| self.scheduler.apply(Step::Mark(row, AxisKind::Unroll))).transpose().map(drop)
    }

    /// Splits the last axis into quads. Also says whether the terms are still bare products.
    fn split_quads(&mut self, summed: &[u32]) -> Result<(u32, bool)> {
        self.scheduler.apply(Step::Reorder(summed.to_vec()))?;
        let quad = self.split(summed[summed.len() - 1], QUAD)?;
        Ok((quad, self.scheduler.apply(Step::Unmask(quad)).is_ok()))
    }

    /// Makes each term of the sum the four products of a quad.
    fn unroll_quads(&mut self, summed: &[u32], quad: u32) -> Result<()> {
        let mut loops = vec![summed[0]];
        for &axis in &summed[1..] {
            let merged = self.scheduler.apply(Step::Merge(loops[loops.len() - 1], axis));
            loops.extend(merged.is_err().then_some(axis));
        }
        loops.into_iter().try_for_each(|axis| self.scheduler.apply(Step::Partial(axis)))?;
        self.scheduler.apply(Step::Mark(quad, AxisKind::Unroll))
    }

    fn factor(&self, factor: Factor) -> Result<Id> {
        Ok(self.scheduler.site(factor.site())?.1)
    }

    /// Copies a factor, as narrow as it can be, over those of the axes that it depends on.
    fn pack(&mut self, factor: Factor, axes: &[u32], hoists: bool) -> Result<Vec<u32>> {
        let site = factor.site();
        let (graph, factor) = (self.scheduler.graph(), self.factor(factor)?);
        let open: Vec<u32> = graph.open_ranges(factor).iter().map(|&range| number(graph, range)).collect();
        let axes: Vec<u32> = axes.iter().copied().filter(|axis| open.contains(axis)).collect();
        let filled = self.stage(site, &axes, hoists)?;
        let uneven = axes.iter().zip(&filled).filter(|(axis, _)| hoists && self.tails.contains(axis));
        self.tails.extend(uneven.map(|(_, &own)| own).collect::<Vec<_>>());
        self.scheduler.apply(Step::Narrow(site)).map(|()| filled)
    }
}

//! Sums of products.

use super::{closed, outer_reductions, points};
use crate::uop::{Graph, Id, Op, Sources};

/// A sum of products: a dot product, a matrix product, a convolution, or a batch of them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Contraction {
    /// The reduction.
    pub reduce: Id,
    /// The multiplication.
    pub product: Id,
    /// Its sources, left and right.
    pub factors: [Id; 2],
    /// The condition of a `where` that makes some terms zero, as in the tail of a split.
    pub mask: Option<Id>,
}

impl Contraction {
    /// The node as a sum of products, whatever its factors depend on.
    pub fn of(graph: &Graph, reduce: Id) -> Option<Self> {
        let term = *graph.sources(reduce).first().filter(|_| graph.is_sum(reduce))?;
        let (product, mask) = match (graph.op(term), graph.sources(term)) {
            (Op::Where, &[mask, product, zero]) if graph.const_bits(zero) == Some(0) => (product, Some(mask)),
            _ => (term, None),
        };
        let factors = graph.sources(product).try_into().ok().filter(|_| graph.op(product) == Op::Mul)?;
        Some(Self { reduce, product, factors, mask })
    }

    /// Like [`Contraction::of`], but only if both factors change from term to term. Any other is a scaled sum.
    pub fn proper(graph: &Graph, reduce: Id) -> Option<Self> {
        let varies = |&factor: &Id| graph.sources(reduce)[1..].iter().any(|&range| graph.depends_on(factor, range));
        Self::of(graph, reduce).filter(|found| found.factors.iter().all(varies))
    }

    /// The proper ones among the [`outer_reductions`] of a node.
    pub fn under(graph: &Graph, root: Id) -> impl Iterator<Item = Self> {
        outer_reductions(graph, root).into_iter().filter_map(|reduce| Self::proper(graph, reduce))
    }

    /// The ranges that it sums over.
    pub fn depth(&self, graph: &Graph) -> Sources {
        closed(graph, self.reduce)
    }

    /// The term with another value in place of the product, under the same mask.
    pub(crate) fn term_with(&self, graph: &mut Graph, product: Id) -> Id {
        self.mask.map_or(product, |_| graph.with_source(graph.sources(self.reduce)[0], 1, product))
    }

    /// The sum with another value for factor 0 or 1.
    pub(crate) fn with_factor(&self, graph: &mut Graph, side: usize, factor: Id) -> Id {
        let product = graph.with_source(self.product, side, factor);
        let term = self.term_with(graph, product);
        graph.with_source(self.reduce, 0, term)
    }

    /// The number of products, for all of its results.
    pub fn size(&self, graph: &Graph) -> u64 {
        points(graph, graph.open_ranges(graph.sources(self.reduce)[0]))
    }

    /// Those of the ranges that factor 0 or 1 varies with and the other does not: its rows, or its columns.
    pub fn own_ranges(&self, graph: &Graph, side: usize, ranges: &[Id]) -> Sources {
        let [own, other] = [side, 1 - side].map(|side| self.factors[side]);
        ranges
            .iter()
            .copied()
            .filter(|&range| graph.depends_on(own, range) && !graph.depends_on(other, range))
            .collect()
    }

    /// Whether an element of some factor serves several products, so that tiles can save loads.
    pub fn has_reuse(&self, graph: &Graph) -> bool {
        self.factors.iter().any(|&factor| graph.open_ranges(factor).len() < graph.open_ranges(self.product).len())
    }
}

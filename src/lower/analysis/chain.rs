//! Finds folds over the results of short products, such as the passes of attention's gradient.

use super::attention::{Edge, batch_and_queries, mask, without_casts};
use super::{Contraction, Masked, closed, count, is_uniform, kind, outer_reductions, points};
use crate::uop::{AxisKind, DType, Graph, Id, Op, Sources};

/// A product of halves inside a chain.
pub(crate) struct Dot {
    pub reduce: Id,
    /// The query and the key.
    pub operands: [Id; 2],
}

/// A fold over keys of a function of their dot products with a query, or the product of such a function with values.
pub(crate) struct Chain {
    pub reduce: Id,
    pub fold: Op,
    pub dots: Vec<Dot>,
    /// The function. It is a half if there are values.
    pub term: Id,
    pub value: Option<Id>,
    pub keys: Sources,
    pub queries: Sources,
    pub batch: Sources,
    /// The ranges along a value.
    pub width: Sources,
}

/// The halves of one dtype that a sum multiplies in `f32`. Only the second varies with the ranges.
fn halves_along(graph: &Graph, reduce: Id, ranges: &[Id]) -> Option<[Id; 2]> {
    let found = Contraction::proper(graph, reduce).filter(|found| found.mask.is_none())?;
    let varies = |value: Id| ranges.iter().any(|&range| graph.depends_on(value, range));
    let [a, b] = found.factors.map(|factor| (graph.op(factor) == Op::Cast).then(|| graph.sources(factor)[0]));
    let mut halves = [a?, b?];
    halves.sort_by_key(|&half| varies(half));
    let [first, second] = halves.map(|half| graph.dtype(half));
    let are_halves = first == second && matches!(first, DType::F16 | DType::BF16) && graph.dtype(reduce) == DType::F32;
    let is_plain = outer_reductions(graph, halves[1]).is_empty();
    (are_halves && is_plain && !varies(halves[0]) && varies(halves[1])).then_some(halves)
}

/// The conditions without which a term of a sum is zero, because one of its factors is.
fn nonzero(graph: &mut Graph, term: Id, depth: u32) -> Sources {
    let Masked { mut conditions, value } = Masked::of(graph, term, Op::Add);
    let value = without_casts(graph, value);
    match (graph.op(value), Sources::from_slice(graph.sources(value))) {
        (Op::Exp2, sources) => conditions.extend(mask(graph, sources[0], depth)),
        (Op::Mul | Op::Neg, sources) if depth > 0 => {
            conditions.extend(sources.into_iter().flat_map(|factor| nonzero(graph, factor, depth - 1)));
        }
        _ => {}
    }
    conditions
}

impl Chain {
    /// The most terms of an inner product, and the most results of a query.
    pub const WIDEST: u64 = 128;
    pub const MOST_DOTS: usize = 3;

    /// `ranges` are those of the nest around the reduction.
    pub fn of(graph: &Graph, reduce: Id, ranges: &[Id]) -> Option<Self> {
        let (keys, whole) = (closed(graph, reduce), graph.sources(reduce)[0]);
        let are_plain =
            |own: &[Id]| own.iter().all(|&range| kind(graph, range) == AxisKind::Loop && is_uniform(graph, range));
        let dot = |reduce: Id| {
            let (operands, depth) = (halves_along(graph, reduce, &keys)?, closed(graph, reduce));
            let fits = are_plain(&depth) && points(graph, &depth) <= Self::WIDEST;
            (fits && outer_reductions(graph, operands[0]).is_empty()).then_some(Dot { reduce, operands })
        };
        let dots: Vec<Dot> = outer_reductions(graph, whole).into_iter().map(dot).collect::<Option<_>>()?;
        (1..=Self::MOST_DOTS).contains(&dots.len()).then_some(())?;
        let (rows, width): (Sources, Sources) =
            ranges.iter().copied().partition(|&range| dots.iter().any(|dot| graph.depends_on(dot.reduce, range)));
        let (term, value) = match width[..] {
            [] => (whole, None),
            _ => halves_along(graph, reduce, &width).map(|[weight, value]| (weight, Some(value)))?,
        };
        let of_keys: Sources = dots.iter().map(|dot| dot.operands[1]).chain(value).collect();
        let (batch, queries) = batch_and_queries(graph, &rows, &of_keys, term, &keys);
        let fold = graph.fold_op(reduce).filter(|fold| matches!(fold, Op::Add | Op::Max))?;
        let is_single = graph.dtype(reduce).is_float() && graph.dtype(reduce).bytes() <= 4;
        (is_single && are_plain(&keys) && !queries.is_empty() && points(graph, &width) <= Self::WIDEST)
            .then_some(Self { reduce, fold, dots, term, value, keys, queries, batch, width })
    }

    /// Whether it has enough of each to fill the tiles of a device with this many multiprocessors.
    pub fn is_large(&self, graph: &Graph, multiprocessors: u64) -> bool {
        let [keys, queries, batch] = [&self.keys, &self.queries, &self.batch].map(|ranges| points(graph, ranges));
        keys >= 64 && queries >= 32 && batch.saturating_mul(queries) >= 32 * multiprocessors
    }

    /// The dot product whose key is the value too, as for the gradients of attention's queries and keys.
    pub fn key_that_is_value(&self, graph: &mut Graph) -> Option<usize> {
        let value = self.value?;
        self.dots.iter().position(|dot| {
            let (&[width], &[depth]) = (&self.width[..], &closed(graph, dot.reduce)[..]) else { return false };
            count(graph, width) == count(graph, depth) && graph.replace(value, &[(width, depth)]) == dot.operands[1]
        })
    }

    /// The first few floats that the function reads for each key, whatever the query is.
    pub fn loads_along_keys(&self, graph: &Graph) -> Sources {
        const MOST: usize = 3;
        let varies = |id: Id, ranges: &[Id]| ranges.iter().any(|&range| graph.depends_on(id, range));
        let is_wanted = |&id: &Id| {
            graph.op(id) == Op::Load
                && graph.dtype(id).is_float()
                && varies(id, &self.keys)
                && !varies(id, &self.queries)
        };
        let own = graph.postorder_where(self.term, |id| graph.op(id) != Op::Reduce && !graph.op(id).is_memory());
        own.into_iter().filter(is_wanted).take(MOST).collect()
    }

    /// Those of a causal or a window mask.
    pub fn edges(&self, graph: &mut Graph) -> Vec<Edge> {
        const DEPTH: u32 = 10;
        let tests = if self.fold == Op::Max { mask(graph, self.term, DEPTH) } else { nonzero(graph, self.term, DEPTH) };
        Edge::all(graph, &tests, &self.queries, &self.keys)
    }
}

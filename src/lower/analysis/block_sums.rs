//! Products of quantised factors: a float sum over blocks, each an exact sum of integer products times some scales.

use super::{Contraction, fixed_count, is_uniform, points};
use crate::uop::{DType, Graph, Id, Op, Sources};

/// The terms of a block. A longer one repays a kernel of its own.
const TERMS: std::ops::RangeInclusive<u64> = 8..=256;
/// The factors of a term that are looked through.
const MOST_FACTORS: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct BlockSum {
    /// The sum over the blocks.
    pub reduce: Id,
    /// The sum within one.
    pub block: Contraction,
}

impl BlockSum {
    pub fn of(graph: &Graph, reduce: Id) -> Option<Self> {
        let block = Self::integers(graph, reduce).find_map(|integer| Self::block(graph, integer))?;
        let is_over_blocks = |&range: &Id| is_uniform(graph, range) && graph.depends_on(block.reduce, range);
        graph.sources(reduce)[1..].iter().all(is_over_blocks).then_some(Self { reduce, block })
    }

    /// The node as the sum within a block.
    pub fn block(graph: &Graph, reduce: Id) -> Option<Contraction> {
        Contraction::proper(graph, reduce).filter(|found| {
            let depth = found.depth(graph);
            depth.iter().all(|&range| fixed_count(graph, range).is_some()) && TERMS.contains(&points(graph, &depth))
        })
    }

    /// The `i32` values that the terms of an `f32` sum have as factors.
    pub fn integers(graph: &Graph, reduce: Id) -> impl Iterator<Item = Id> + '_ {
        let is_float_sum = graph.is_sum(reduce) && graph.dtype(reduce) == DType::F32;
        let mut factors: Sources = graph.sources(reduce).iter().copied().take(is_float_sum.into()).collect();
        while factors.len() < MOST_FACTORS
            && let Some(at) = factors.iter().position(|&factor| graph.op(factor) == Op::Mul)
        {
            let product = factors.remove(at);
            factors.extend_from_slice(graph.sources(product));
        }
        let casts = factors.into_iter().filter(|&factor| graph.op(factor) == Op::Cast);
        casts.map(|cast| graph.sources(cast)[0]).filter(|&integer| graph.dtype(integer) == DType::I32)
    }
}

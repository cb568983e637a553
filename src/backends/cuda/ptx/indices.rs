//! What can be told of an index without running the kernel.

use crate::uop::{Bounds, Graph, Id, IdMap, Op};

/// Whether an integer node is known not to have wrapped around.
pub(super) fn is_exact(graph: &Graph, id: Id) -> bool {
    let dtype = graph.dtype(id);
    dtype.is_int() && !dtype.is_vector() && graph.bounds(id) != Bounds::of(dtype.scalar())
}

/// How many low bits of an integer are known to be zeros, given that for its sources.
pub(super) fn trailing_zeros(graph: &Graph, id: Id, known: &IdMap<u32>) -> u32 {
    let sources = graph.sources(id);
    let of = |at: usize| known.get(&sources[at]).copied().unwrap_or(0);
    let count = || graph.const_bits(sources[1]).map(|count| count.min(64) as u32);
    match graph.op(id) {
        Op::Const if graph.dtype(id).is_int() => graph.const_bits(id).map_or(0, u64::trailing_zeros),
        Op::Add | Op::Sub | Op::Max | Op::Or | Op::Xor | Op::CMod => of(0).min(of(1)),
        Op::Neg | Op::Cast => of(0),
        Op::Mul => (of(0) + of(1)).min(64),
        Op::And => of(0).max(of(1)),
        Op::Shl => (of(0) + count().unwrap_or(0)).min(64),
        Op::Shr => count().map_or(0, |count| of(0).saturating_sub(count)),
        Op::Where => of(1).min(of(2)),
        _ => 0,
    }
}

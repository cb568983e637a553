//! What an index is a multiple of, and which constant can be taken off it.

use super::Linear;
use crate::uop::{Bounds, Graph, Id, IdMap, Op, Scalar};

/// For each integer under a node, the power of two that it is known to be a multiple of.
#[derive(Clone, Debug, Default)]
pub struct Alignments(IdMap<u32>);

impl Alignments {
    /// Those of the nodes under `root`.
    pub fn under(graph: &Graph, root: Id) -> Self {
        let mut zeros = IdMap::<u32>::default();
        for id in graph.postorder(root).into_iter().filter(|&id| graph.dtype(id).is_int()) {
            let sources = graph.sources(id);
            let of = |at: usize| zeros.get(&sources[at]).copied().unwrap_or(0);
            let count = || graph.const_bits(sources[1]).map(|count| count.min(64) as u32);
            let own = match graph.op(id) {
                Op::Const => graph.const_bits(id).map_or(0, u64::trailing_zeros),
                Op::Add | Op::Sub | Op::Max | Op::Or | Op::Xor | Op::CMod | Op::FloorMod => of(0).min(of(1)),
                Op::Neg | Op::Cast => of(0),
                Op::Mul => of(0) + of(1),
                Op::And => of(0).max(of(1)),
                Op::Shl => of(0) + count().unwrap_or(0),
                Op::Shr => count().map_or(0, |count| of(0).saturating_sub(count)),
                Op::Where => of(1).min(of(2)),
                _ => 0,
            };
            zeros.extend((own > 0).then_some((id, own.min(63))));
        }
        Self(zeros)
    }

    /// 1 where nothing is known.
    pub fn of(&self, id: Id) -> u64 {
        1 << self.0.get(&id).copied().unwrap_or(0)
    }
}

/// An index as a node and a constant below `limit` in size that is added to it. The node is an `i32` where the index
/// was widened from one.
pub fn displaced(graph: &Graph, mut index: Id, limit: u64) -> (Id, i64) {
    let mut offset = 0;
    loop {
        let is_exact =
            !graph.dtype(index).is_vector() && graph.bounds(index) != Bounds::of(graph.dtype(index).scalar());
        let added =
            (graph.op(index) == Op::Add && is_exact).then(|| graph.const_int(graph.sources(index)[1])).flatten();
        match added.filter(|added| (added + offset).unsigned_abs() < limit.into()) {
            Some(added) => offset += added,
            None if Linear::keeps_value(graph, index)
                && graph.dtype(graph.sources(index)[0]).scalar() == Scalar::I32 => {}
            None => return (index, offset as i64),
        }
        index = graph.sources(index)[0];
    }
}

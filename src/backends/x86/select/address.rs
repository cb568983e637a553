//! Indices as sums, from which address modes are made.

use smallvec::{SmallVec, smallvec};

use super::{ADDRESS, asm};
use crate::uop::{DType, Graph, Id, Op, Sources};

/// A longer sum keeps the rest of its parts whole.
const MOST_NODES: usize = 64;

/// The address node of `index + offset`. Like an index, it wraps at 64 bits.
pub(super) fn address(graph: &mut Graph, index: Id, mut offset: i64) -> Id {
    let constant = |id: Id| graph.const_bits(id).map(|bits| bits as i64);
    let mut pending: SmallVec<[(Id, i64); 8]> = smallvec![(index, 1)];
    let (mut terms, mut seen) = (SmallVec::<[(Id, i64); 8]>::new(), 0);
    while let Some((node, factor)) = pending.pop() {
        seen += 1;
        let scaled = |value: Id, by: Id| constant(by).map(|by| (value, factor.wrapping_mul(by)));
        let parts: Option<SmallVec<[(Id, i64); 2]>> = match (graph.op(node), graph.sources(node)) {
            (Op::Const, _) => {
                offset = offset.wrapping_add(factor.wrapping_mul(constant(node).unwrap_or(0)));
                continue;
            }
            _ if seen > MOST_NODES => None,
            (Op::Add, &[a, b]) => Some(smallvec![(a, factor), (b, factor)]),
            (Op::Sub, &[a, b]) => Some(smallvec![(a, factor), (b, factor.wrapping_neg())]),
            (Op::Mul, &[a, b]) => scaled(a, b).or(scaled(b, a)).map(|part| smallvec![part]),
            _ => None,
        };
        match (parts, terms.iter_mut().find(|(term, _)| *term == node)) {
            (Some(parts), _) => pending.extend(parts),
            (None, Some((_, sum))) => *sum = sum.wrapping_add(factor),
            (None, None) => terms.push((node, factor)),
        }
    }
    let mut sources: Sources = smallvec![graph.index(offset)];
    for (term, factor) in terms {
        sources.extend([term, graph.index(factor)]);
    }
    asm(graph, DType::INDEX, ADDRESS, &sources)
}

//! Indices as sums, from which address modes are made.

use smallvec::smallvec;

use super::instruction;
use crate::lower::analysis::Linear;
use crate::uop::{DType, Graph, Id, Sources};

/// By their number of terms. A longer sum is a chain of them.
const SUMS: [&str; 8] =
    ["address0", "address1", "address2", "address3", "address4", "address5", "address6", "address7"];

/// The address node of `index + offset`. Like an index, it wraps at 64 bits.
pub(super) fn address(graph: &mut Graph, index: Id, offset: i64) -> Id {
    let sum = Linear::of(graph, index);
    let start = graph.index(offset.wrapping_add(sum.constant));
    let add = |start: Id, terms: &[(Id, i64)]| {
        let mut sources: Sources = smallvec![start];
        for &(term, factor) in terms {
            sources.extend([term, graph.index(factor)]);
        }
        instruction(graph, SUMS[terms.len()], DType::INDEX, &sources)
    };
    sum.terms.chunks(SUMS.len() - 1).chain(sum.terms.is_empty().then_some(&[][..])).fold(start, add)
}

//! Indices as sums, from which address modes are made.

use smallvec::smallvec;

use super::{ADDRESS, asm};
use crate::lower::analysis::Linear;
use crate::uop::{DType, Graph, Id, Sources};

/// The address node of `index + offset`. Like an index, it wraps at 64 bits.
pub(super) fn address(graph: &mut Graph, index: Id, offset: i64) -> Id {
    let sum = Linear::of(graph, index);
    let mut sources: Sources = smallvec![graph.index(offset.wrapping_add(sum.constant))];
    for (term, factor) in sum.terms {
        sources.extend([term, graph.index(factor)]);
    }
    asm(graph, DType::INDEX, ADDRESS, &sources)
}

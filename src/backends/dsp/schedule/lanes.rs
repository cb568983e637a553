//! Which loops HVX can run as lanes.

use super::super::target::VECTOR_BYTES;
use crate::lower::analysis::stride;
use crate::uop::{Bounds, Graph, Id, Op, Scalar};

/// The lanes that fill a register with the narrowest data, if HVX can do all that varies with the range.
/// It has no floats, no 64-bit lanes and no division. `reads` says which loads may be made into vectors.
pub(super) fn lanes_for(graph: &Graph, nodes: &[Id], range: Id, reads: impl Fn(Id) -> bool) -> Option<u64> {
    let mut narrowest = 4;
    for &id in nodes.iter().filter(|&&id| graph.depends_on(id, range)) {
        let (op, sources) = (graph.op(id), graph.sources(id));
        let lane = graph.dtype(if op == Op::Store { sources[2] } else { id }).scalar();
        let is_cheap = match op {
            _ if lane.is_float() || matches!(lane, Scalar::I64 | Scalar::U64) => false,
            Op::Load => lane != Scalar::Index && !graph.depends_on(sources[0], range) && reads(id),
            Op::Store => lane != Scalar::Index && stride(graph, id, range) == Some(1),
            Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod => graph.const_int(sources[1]).is_some_and(|by| by > 0),
            Op::Shl | Op::Shr => graph.bounds(sources[1]).within(Bounds::new(0, i128::from(lane.bits()) - 1)),
            _ => true,
        };
        if !is_cheap {
            return None;
        }
        narrowest = if matches!(op, Op::Load | Op::Store) { narrowest.min(lane.bytes() as u64) } else { narrowest };
    }
    Some(VECTOR_BYTES / narrowest)
}

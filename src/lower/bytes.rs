//! A target that cannot hold fp8 gets its bits as `u8`. By then nothing is left of it but moves and choices.

use super::Target;
use crate::uop::{DType, Graph, Id, Op, Scalar};

pub(super) fn for_fp8(graph: &mut Graph, body: Id, target: &Target) -> Id {
    let is_lacking = |dtype: DType| dtype.scalar().is_fp8() && !target.ops().has(Op::Load, dtype, dtype);
    let Some(oldest) = (0..graph.len()).map(Id::from_index).find(|&id| is_lacking(graph.dtype(id))) else {
        return body;
    };
    graph.transform(
        body,
        |_, id| id >= oldest,
        |graph, id, sources| {
            let (op, own) = (graph.op(id), graph.dtype(id));
            let dtype = if is_lacking(own) { own.with_scalar(Scalar::U8) } else { own };
            match (op, sources) {
                (Op::Bitcast | Op::Cast, &[value]) if graph.dtype(value) == dtype => value,
                _ if dtype == own => graph.with_sources(id, sources),
                _ => graph.node(op, dtype, sources, graph.arg(id).clone()),
            }
        },
    )
}

//! Index arithmetic in 32 bits, where value ranges show that this is the same.

use crate::uop::{Arg, Bounds, DType, Graph, Id, Op, Scalar, Sources};

/// Narrows vectors, whose lanes would otherwise be twice as wide as most data, and scalars too if asked.
pub(super) fn narrow_indices(graph: &mut Graph, root: Id, scalars_too: bool) -> Id {
    graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| {
            let (op, dtype) = (graph.op(id), graph.dtype(id));
            let is_index = |id: &Id| graph.dtype(*id).scalar() == Scalar::Index;
            // The old nodes have the tighter bounds.
            let fits = |id: &Id| graph.bounds(*id).within(Bounds::of(Scalar::I32));
            let is_lanewise = op.lanewise_arity().is_some() || matches!(op, Op::Splat | Op::Iota);
            let is_wanted =
                (scalars_too || dtype.is_vector()) && is_lanewise && (is_index(&id) || sources.iter().any(is_index));
            // A 32-bit shift by 32 or more differs from a 64-bit one only in results that do not fit.
            if !is_wanted || !graph.sources(id).iter().chain([&id]).filter(|id| is_index(id)).all(fits) {
                return graph.with_sources(id, sources);
            }
            let narrow_dtype = if is_index(&id) { dtype.with_scalar(Scalar::I32) } else { dtype };
            let sources: Sources = sources.iter().map(|&source| narrowed(graph, source)).collect();
            let narrow = if op == Op::Cast {
                graph.cast(sources[0], narrow_dtype)
            } else {
                graph.node(op, narrow_dtype, &sources, Arg::None)
            };
            graph.cast(narrow, dtype)
        },
    )
}

fn narrowed(graph: &mut Graph, value: Id) -> Id {
    let narrow = graph.dtype(value).with_scalar(Scalar::I32);
    match (graph.op(value), graph.sources(value)) {
        _ if graph.dtype(value).scalar() != Scalar::Index => value,
        (Op::Cast, &[inner]) if graph.dtype(inner) == narrow => inner,
        _ => match graph.const_int(value) {
            Some(constant) => graph.int(narrow, constant),
            None => graph.cast(value, DType::I32),
        },
    }
}

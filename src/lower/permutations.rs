//! Arithmetic on vectors whose lanes are all permuted, as arithmetic first and one permutation afterwards. Terms that
//! differ only in the order of their lanes are then computed once, so a fold over the lanes of a block takes log steps.

use crate::uop::{Arg, Graph, Id, Op, Sources};

pub(super) fn delay(graph: &mut Graph, body: Id) -> Id {
    if !graph.may_have(&[Op::Pick]) {
        return body;
    }
    let order = graph.postorder(body);
    let Some(oldest) = order.into_iter().filter(|&id| permuted(graph, id).is_some()).min() else { return body };
    graph.transform(
        body,
        |_, id| id >= oldest,
        |graph, id, sources| delayed(graph, id, sources).unwrap_or_else(|| graph.with_sources(id, sources)),
    )
}

/// The vector that a node takes every lane of once, and their order.
fn permuted(graph: &Graph, id: Id) -> Option<(Id, Vec<u16>)> {
    let (Op::Pick, &[source], Arg::Lanes(lanes)) = (graph.op(id), graph.sources(id), graph.arg(id)) else {
        return None;
    };
    let is_whole = graph.dtype(source) == graph.dtype(id) && lanes.len() <= 64;
    (is_whole && (0..lanes.len() as u16).all(|lane| lanes.contains(&lane))).then(|| (source, lanes.to_vec()))
}

fn picked(graph: &mut Graph, vector: Id, lanes: Vec<u16>) -> Id {
    if lanes.iter().copied().eq(0..lanes.len() as u16) { vector } else { graph.pick(vector, lanes) }
}

fn delayed(graph: &mut Graph, id: Id, sources: &[Id]) -> Option<Id> {
    if let Some((_, lanes)) = permuted(graph, id) {
        return Some(picked(graph, sources[0], lanes));
    }
    graph.op(id).lanewise_arity()?;
    let is_even = |source: Id| matches!(graph.op(source), Op::Const | Op::Splat);
    let found = |&source: &Id| if is_even(source) { Some(None) } else { permuted(graph, source).map(Some) };
    let parts: Vec<Option<(Id, Vec<u16>)>> = sources.iter().map(found).collect::<Option<_>>()?;
    let outer = parts.iter().flatten().next()?.1.clone();
    let mut inner = Sources::from_slice(sources);
    for (source, (vector, lanes)) in inner.iter_mut().zip(parts).filter_map(|(source, part)| Some((source, part?))) {
        let mut before = lanes.clone();
        outer.iter().zip(lanes).for_each(|(&place, lane)| before[usize::from(place)] = lane);
        *source = picked(graph, vector, before);
    }
    let whole = graph.with_sources(id, &inner);
    Some(picked(graph, whole, outer))
}

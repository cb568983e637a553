//! A fold whose terms each count for the one result that an index names: a scatter, which visits each term once.

use super::{Draft, own_reductions};
use crate::lower::accumulate::order_updates;
use crate::lower::analysis::{
    LoopNest, Masked, by_stride, closed, conjunction, count, distinct_ranges, extent, identity, loads_under, points,
    solved,
};
use crate::lower::loops::substitute;
use crate::uop::{DType, Id, Op, Sources};

/// What a term costs where it is scattered, in terms that are only tested: along a row, one by one, and on one thread.
const TERM_COST: [u64; 3] = [8, 16, 64];

pub(super) fn scatter(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    own_reductions(draft.graph, nest).into_iter().find_map(|reduce| scattered(draft, nest, reduce))
}

fn scattered(draft: &mut Draft<'_>, nest: &LoopNest, reduce: Id) -> Option<Vec<Id>> {
    let graph = &mut *draft.graph;
    let (fold, dtype, summed) = (graph.fold_op(reduce)?, graph.dtype(reduce), closed(graph, reduce));
    let results = by_stride(graph, nest.store, graph.open_ranges(reduce));
    let Masked { conditions, value } = Masked::of(graph, graph.sources(reduce)[0], fold);
    let (equation, (range, point)) = conditions.iter().find_map(|&equation| {
        let (range, point) = solved(graph, equation, &results).filter(|(_, point)| point.fits(graph, DType::INDEX))?;
        let point = point.index(graph);
        summed.iter().any(|&own| graph.depends_on(point, own)).then_some((equation, (range, point)))
    })?;
    let rest: Sources = results.iter().copied().filter(|&other| other != range).collect();
    let is_row = rest.last().is_some_and(|&last| extent(graph, last) >= 8 && !graph.depends_on(point, last));
    // A half would be rounded at every term.
    let is_wide = !dtype.is_float() || dtype.bytes() >= 4 || fold == Op::Max;
    let is_free = summed.iter().all(|&own| !graph.depends_on(own, range));
    let saved = points(graph, &results).saturating_mul(points(graph, &summed));
    if !is_wide
        || dtype.is_bool()
        || !is_free
        || extent(graph, range) < TERM_COST[usize::from(!is_row) + usize::from(rest.is_empty())]
    {
        return None;
    }
    (saved > 4 * draft.launch_cost()).then_some(())?;
    let graph = &mut *draft.graph;
    let nothing = identity(graph, fold, dtype);
    let (written, stored) = (graph.sources(nest.store)[0], graph.sources(nest.store)[2]);
    let is_distinct = distinct_ranges(graph, graph.sources(nest.store)[1], None, &nest.ranges);
    let is_direct = stored == reduce
        && graph.gate(nest.store).is_none()
        && is_distinct.len() == nest.ranges.len()
        && results.len() == nest.ranges.len()
        && loads_under(graph, nest.store).all(|load| graph.sources(load)[0] != written);
    let (place, mut parts) = if is_direct {
        let place = graph.apply(Op::Load, &[written, graph.sources(nest.store)[1]]);
        (place, vec![draft.with(nest, reduce, nothing)])
    } else {
        let (table, fill) = draft.tabulate(nothing, &results)?;
        let place = table.at(draft.graph, &results);
        (place, vec![fill, draft.with(nest, reduce, place)])
    };
    let graph = &mut *draft.graph;
    let before = graph.index(-1);
    let inside = [graph.apply(Op::Lt, &[before, point]), graph.apply(Op::Lt, &[point, count(graph, range)])];
    let gate = conjunction(graph, conditions.into_iter().filter(|&other| other != equation).chain(inside))?;
    let updated = graph.apply(fold, &[place, value]);
    let store = graph.apply(Op::Store, &[graph.sources(place)[0], graph.sources(place)[1], updated, gate]);
    let store = substitute(graph, store, &[(range, point)])?;
    let (outer, inner): (Sources, Sources) = rest
        .into_iter()
        .partition(|&other| graph.depends_on(point, other) || summed.iter().any(|&own| graph.depends_on(own, other)));
    let update = graph.end(store, &[&outer[..], &summed, &inner].concat());
    parts.insert(1, order_updates(graph, update, &draft.passes.target).ok()?);
    Some(parts)
}

//! A fold whose terms each count for the one result that an index names: a scatter, which visits each term once.

use super::{Draft, own_reductions};
use crate::lower::accumulate::order_updates;
use crate::lower::analysis::{
    Linear, LoopNest, Masked, by_stride, closed, conjunction, count, distinct_ranges, extent, identity, loads_under,
    points, solved,
};
use crate::lower::loops::substitute;
use crate::uop::{DType, Graph, Id, Op, Sources};

/// What a term costs where it is scattered, in terms that are only tested: along a row, one by one, and on one thread.
const TERM_COST: [u64; 3] = [8, 16, 64];

pub(super) fn scatter(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    own_reductions(draft.graph, nest).into_iter().find_map(|reduce| scattered(draft, nest, reduce))
}

/// The results that an equation names, innermost first, and its position among them. A reshape makes several of one.
fn position(graph: &mut Graph, equation: Id, results: &[Id]) -> Option<(Sources, Linear)> {
    let (mut last, mut point) = solved(graph, equation, results)?;
    let (mut named, mut span) = (Sources::from_iter([last]), 1i64);
    while let Some(wider) = graph.const_int(count(graph, last)).and_then(|size| span.checked_mul(size as i64))
        && let Some(&next) =
            results.iter().find(|&&own| !named.contains(&own) && point.stride(graph, own) == Some(-wider))
        && wider > 0
    {
        (last, point, span) = (next, point.without(next), wider);
        named.push(next);
    }
    Some((named, point))
}

fn scattered(draft: &mut Draft<'_>, nest: &LoopNest, reduce: Id) -> Option<Vec<Id>> {
    let graph = &mut *draft.graph;
    let (fold, dtype, summed) = (graph.fold_op(reduce)?, graph.dtype(reduce), closed(graph, reduce));
    let results = by_stride(graph, nest.store, graph.open_ranges(reduce));
    let Masked { conditions, value } = Masked::of(graph, graph.sources(reduce)[0], fold);
    let (equation, (named, point)) = conditions.iter().find_map(|&equation| {
        let (named, point) =
            position(graph, equation, &results).filter(|(_, point)| point.fits(graph, DType::INDEX))?;
        let point = point.index(graph);
        summed.iter().any(|&own| graph.depends_on(point, own)).then_some((equation, (named, point)))
    })?;
    let rest: Sources = results.iter().copied().filter(|other| !named.contains(other)).collect();
    let is_row = rest.last().is_some_and(|&last| extent(graph, last) >= 8 && !graph.depends_on(point, last));
    // A half would be rounded at every term.
    let is_wide = !dtype.is_float() || dtype.bytes() >= 4 || fold == Op::Max;
    let is_free = summed.iter().all(|&own| named.iter().all(|&range| !graph.depends_on(own, range)));
    let saved = points(graph, &results).saturating_mul(points(graph, &summed));
    if !is_wide
        || dtype.is_bool()
        || !is_free
        || points(graph, &named) < TERM_COST[usize::from(!is_row) + usize::from(rest.is_empty())]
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
    let (outermost, lower) = named.split_last()?;
    let (mut high, mut digits) = (point, Vec::new());
    for &range in lower {
        let size = count(graph, range);
        digits.push((range, graph.apply(Op::FloorMod, &[high, size])));
        high = graph.apply(Op::FloorDiv, &[high, size]);
    }
    digits.push((*outermost, high));
    let inside = [graph.apply(Op::Lt, &[before, point]), graph.apply(Op::Lt, &[high, count(graph, *outermost)])];
    let gate = conjunction(graph, conditions.into_iter().filter(|&other| other != equation).chain(inside))?;
    let updated = graph.apply(fold, &[place, value]);
    let store = graph.apply(Op::Store, &[graph.sources(place)[0], graph.sources(place)[1], updated, gate]);
    let store = substitute(graph, store, &digits)?;
    let (outer, inner): (Sources, Sources) = rest
        .into_iter()
        .partition(|&other| graph.depends_on(point, other) || summed.iter().any(|&own| graph.depends_on(own, other)));
    let update = graph.end(store, &[&outer[..], &summed, &inner].concat());
    parts.insert(1, order_updates(graph, update, &draft.passes.target).ok()?);
    Some(parts)
}

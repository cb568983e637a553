//! Stores that accumulate where points meet, in a form that every later pass keeps right: as a reduction where the index
//! does not mention a loop, and otherwise with the loops that could meet made serial.

use super::Target;
use super::analysis::{closed, count, distinct_ranges, extent, is_marked, is_unscheduled, kind, number};
use super::loops::{numbered_range, rescoped};
use super::symbolic::{also_gated, simplifiers};
use crate::error::Result;
use crate::uop::conflicts::is_seen_to_meet;
use crate::uop::updates::{Update, tied, updates};
use crate::uop::{AxisKind, Graph, Id, IdMap, IdSet, Op, Sources, Space, scalar};

/// The body with its atomics as plain updates, unless it has a schedule and the target has them all.
fn without_atomics(graph: &mut Graph, body: Id, target: &Target) -> Id {
    let order = if graph.may_have(&[Op::Atomic]) { graph.postorder(body) } else { Vec::new() };
    let mut atomics = order.iter().filter(|&&id| graph.op(id) == Op::Atomic);
    let is_scheduled = order.iter().any(|&id| is_marked(graph, id));
    if atomics.all(|&id| is_scheduled && target.has_atomics(graph.dtype(graph.sources(id)[2]))) {
        return body;
    }
    graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| {
            if graph.op(id) != Op::Atomic {
                return graph.with_sources(id, sources);
            }
            let (old, mut sources) = (graph.apply(Op::Load, &sources[..2]), Sources::from_slice(sources));
            sources[2] = graph.apply(graph.fold_op(id).unwrap_or(Op::Add), &[old, sources[2]]);
            graph.apply(Op::Store, &sources)
        },
    )
}

pub(super) fn order_updates(graph: &mut Graph, given: Id, target: &Target) -> Result<Id> {
    let mut body = without_atomics(graph, given, target);
    let had_atomics = body != given;
    let mut found = updates(graph, body, |a, b| a == b);
    if found.is_empty() {
        return Ok(body);
    }
    if let Some(reduced) = as_reduction(graph, body, &found[0]) {
        (body, found) = (reduced, updates(graph, reduced, |a, b| a == b));
    }
    let is_scheduled = !had_atomics && graph.postorder(body).iter().any(|&id| is_marked(graph, id));
    let mut meeting = IdSet::default();
    let mut indices = IdMap::<Id>::default();
    for Update { store, ranges, .. } in &found {
        let (memory, index) = (graph.storage(graph.sources(*store)[0]), graph.sources(*store)[1]);
        // Each point of a local's own ranges has another local, and each item has other registers.
        let is_own = |range: Id| kind(graph, range) == AxisKind::Item && graph.space(memory) == Some(Space::Registers);
        let ranges: Sources =
            ranges.iter().copied().filter(|&range| !graph.depends_on(memory, range) && !is_own(range)).collect();
        // A schedule's indices are past proving, and it would be lost for nothing.
        let is_gathered = graph.postorder(index).iter().any(|&id| graph.op(id) == Op::Load);
        if is_scheduled && !is_gathered && !is_seen_to_meet(graph, *store, &ranges) {
            continue;
        }
        let is_alone = *indices.entry(memory).or_insert(index) == index;
        let apart = if is_alone { kept_apart(graph, *store, &ranges)? } else { Sources::new() };
        meeting.extend(ranges.into_iter().filter(|range| extent(graph, *range) > 1 && !apart.contains(range)));
    }
    let body = tied(graph, body, &found);
    Ok(if meeting.is_empty() { body } else { serialised(graph, body, meeting) })
}

/// `p[i] = p[i] + reduce(v)` for a plain nest around one store, if its index and gate leave some loops out.
fn as_reduction(graph: &mut Graph, body: Id, update: &Update) -> Option<Id> {
    let Update { store, load, fold, ranges } = update;
    let is_nest = graph.postorder(body).into_iter().all(|id| match graph.op(id) {
        Op::Range => is_unscheduled(graph, id),
        op => !matches!(op, Op::Group | Op::After | Op::Local),
    });
    let (value, gate) = (graph.sources(*store)[2], graph.gate(*store));
    let is_placed =
        |range: &Id| graph.depends_on(*load, *range) || gate.is_some_and(|gate| graph.depends_on(gate, *range));
    let (kept, folded): (Sources, Sources) = ranges.iter().copied().partition(is_placed);
    if !is_nest || folded.iter().all(|&range| extent(graph, range) <= 1) {
        return None;
    }
    let dtype = graph.dtype(value);
    // Unlike 0.0, a zero with a sign leaves every term as it is, so the simplifier drops it.
    let identity = match fold {
        Op::Add if dtype.is_float() => graph.float(dtype, -0.0),
        _ => graph.constant(dtype, scalar::identity(*fold, dtype.scalar())),
    };
    let term = graph.replace(value, &[(*load, identity)]);
    let total = graph.reduce(*fold, term, &folded);
    let value = graph.apply(*fold, &[*load, total]);
    let mut store = graph.with_source(*store, 2, value);
    for range in folded {
        if graph.bounds(count(graph, range)).min() <= 0 {
            let zero = graph.index(0);
            let has_points = graph.apply(Op::Lt, &[zero, count(graph, range)]);
            store = also_gated(graph, store, has_points);
        }
    }
    // The load may have the store's old gate, and must go on accumulating.
    let open = graph.with_sources(*load, &Sources::from_slice(&graph.sources(*load)[..2]));
    let store = graph.replace(store, &[(*load, open)]);
    Some(graph.end(store, &kept))
}

fn kept_apart(graph: &mut Graph, store: Id, ranges: &[Id]) -> Result<Sources> {
    let (index, gate) = (graph.sources(store)[1], graph.gate(store));
    let mut simplified = |id: Id| simplifiers()?.values.bottom_up(graph, id, &mut (), &mut ());
    let (index, gate) = (simplified(index)?, gate.map(simplified).transpose()?);
    Ok(distinct_ranges(graph, index, gate, ranges))
}

/// The statement with these ranges serial, each in an `end` inside that of the ranges which stay free.
fn serialised(graph: &mut Graph, body: Id, meeting: IdSet) -> Id {
    let is_ordered = |graph: &Graph, range: Id| graph.open_ranges(range).iter().any(|open| meeting.contains(open));
    graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| match graph.op(id) {
            Op::Range if meeting.contains(&id) => {
                numbered_range(graph, number(graph, id), AxisKind::Serial, sources[0])
            }
            Op::End if closed(graph, id).iter().all(|&range| !graph.is_serial(range)) => {
                let listed = closed(graph, id).into_iter().zip(sources[1..].iter().copied());
                let (inner, outer): (Vec<_>, Vec<_>) = listed.partition(|&(old, _)| is_ordered(graph, old));
                [inner, outer].into_iter().filter(|ranges| !ranges.is_empty()).fold(sources[0], |statement, ranges| {
                    graph.end(statement, &ranges.into_iter().map(|(_, new)| new).collect::<Sources>())
                })
            }
            _ => rescoped(graph, id, sources),
        },
    )
}

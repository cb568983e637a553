//! Stores that accumulate where points meet, in a form that every later pass keeps right: as a reduction where the index
//! does not mention a loop, and otherwise with the loops that could meet made serial.

use super::loops::{closed, count, extent, kind, number, numbered_range, rescoped};
use super::symbolic::{Facts, Linear, also_gated, gcd, simplifiers};
use crate::error::Result;
use crate::uop::conflicts::is_seen_to_meet;
use crate::uop::updates::{Update, tied, updates};
use crate::uop::{AxisKind, Graph, Id, IdMap, IdSet, Op, Sources, scalar};

pub(super) fn order_updates(graph: &mut Graph, mut body: Id) -> Result<Id> {
    let mut found = updates(graph, body, |a, b| a == b);
    if found.is_empty() {
        return Ok(body);
    }
    if let Some(reduced) = as_reduction(graph, body, &found[0]) {
        (body, found) = (reduced, updates(graph, reduced, |a, b| a == b));
    }
    let is_marked =
        |&id: &Id| graph.op(id) == Op::Range && !matches!(kind(graph, id), AxisKind::Loop | AxisKind::Serial);
    let (is_scheduled, mut meeting) = (graph.postorder(body).iter().any(is_marked), IdSet::default());
    let mut indices = IdMap::<Id>::default();
    for Update { store, ranges, .. } in &found {
        let (memory, index) = (graph.storage(graph.sources(*store)[0]), graph.sources(*store)[1]);
        // Each point of a local's own ranges has another local.
        let ranges: Sources = ranges.iter().copied().filter(|&range| !graph.depends_on(memory, range)).collect();
        // A schedule's indices are past proving, and it would be lost for nothing.
        let is_gathered = graph.postorder(index).iter().any(|&id| graph.op(id) == Op::Load);
        if is_scheduled && !is_gathered && !is_seen_to_meet(graph, *store, &ranges) {
            continue;
        }
        let is_alone = *indices.entry(memory).or_insert(index) == index;
        let apart = if is_alone { told_by_index(graph, *store, &ranges)? } else { IdSet::default() };
        meeting.extend(ranges.into_iter().filter(|range| extent(graph, *range) > 1 && !apart.contains(range)));
    }
    let body = tied(graph, body, &found);
    Ok(if meeting.is_empty() { body } else { serialised(graph, body, meeting) })
}

/// `p[i] = p[i] + reduce(v)` for a plain nest around one store, if its index and gate leave some loops out.
fn as_reduction(graph: &mut Graph, body: Id, update: &Update) -> Option<Id> {
    let Update { store, load, fold, ranges } = update;
    let is_plain =
        |graph: &Graph, range: Id| kind(graph, range) == AxisKind::Loop && graph.open_ranges(range).len() == 1;
    let is_nest = graph.postorder(body).into_iter().all(|id| match graph.op(id) {
        Op::Range => is_plain(graph, id),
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

/// The ranges whose point follows from the element that a store writes. Two points that differ in one never meet.
fn told_by_index(graph: &mut Graph, store: Id, ranges: &[Id]) -> Result<IdSet> {
    let (index, gate) = (graph.sources(store)[1], graph.gate(store));
    let mut simplified = |id: Id| simplifiers()?.values.bottom_up(graph, id, &mut (), &mut ());
    let (index, gate) = (simplified(index)?, gate.map(simplified).transpose()?);
    let (graph, mut told) = (&*graph, IdSet::default());
    let (facts, varies) = (Facts::under(graph, gate), |id: Id| ranges.iter().any(|&range| graph.depends_on(id, range)));
    let (mut stack, mut divisions) = (Vec::from_iter(Linear::exact(graph, index)), hashbrown::HashSet::new());
    while let Some(mut sum) = stack.pop() {
        sum.terms.retain(|(term, _)| varies(*term) && graph.bounds(*term).value().is_none());
        sum.sort(graph);
        let part = |terms: &[(Id, i64)]| Linear { terms: terms.into(), constant: 0 };
        // Where the low terms span less than the step of the high ones, the sum tells both.
        let carries_nothing = |&at: &usize| {
            let (high, low) = sum.terms.split_at(at);
            let (step, low) =
                (high.iter().fold(0, |step, &(_, scale)| gcd(step, scale)), facts.bounds(graph, &part(low)));
            low.max() - low.min() < step.into()
        };
        if let Some(at) = (1..sum.terms.len()).find(carries_nothing) {
            stack.extend([part(&sum.terms[..at]), part(&sum.terms[at..])]);
            continue;
        }
        match sum.terms[..] {
            [(term, _)] if told.insert(term) => match (graph.op(term), graph.sources(term)) {
                (op @ (Op::FloorDiv | Op::FloorMod), &[x, by]) if !varies(by) => {
                    divisions.insert((op, x, by));
                    let has_both = [Op::FloorDiv, Op::FloorMod].iter().all(|&op| divisions.contains(&(op, x, by)));
                    stack.extend(Linear::exact(graph, x).filter(|_| has_both));
                }
                _ => {}
            },
            // Rows whose length is a variable: `row * n + column`, with `n` columns.
            [(a, scale), (b, other)] if scale == other => {
                for (product, column) in
                    [(a, b), (b, a)].into_iter().filter(|&(_, column)| graph.op(column) == Op::Range)
                {
                    if let (Op::Mul, &[x, y]) = (graph.op(product), graph.sources(product))
                        && let Some((row, _)) =
                            [(x, y), (y, x)].into_iter().find(|&(_, n)| n == count(graph, column) && !varies(n))
                        && !crate::uop::Bounds::might_wrap(
                            Op::Mul,
                            graph.dtype(x).scalar(),
                            &[graph.bounds(x), graph.bounds(y)],
                        )
                    {
                        stack.extend(Linear::exact(graph, row).into_iter().chain([Linear::term(column)]));
                    }
                }
            }
            _ => {}
        }
    }
    Ok(told)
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
            Op::End if closed(graph, id).iter().all(|&range| kind(graph, range) != AxisKind::Serial) => {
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

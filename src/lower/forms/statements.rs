//! Several statements as several kernels, and loops as a box of few axes.

use super::Draft;
use crate::lower::analysis::{LoopNest, closed, count, extent, is_marked, is_uniform, kind, points};
use crate::lower::loops::{join_contiguous, substitute};
use crate::lower::symbolic::also_gated;
use crate::uop::{AxisKind, Graph, Id, IdMap, Op, Sources};

/// Axes up to which a nest keeps them, so that fusion can line them up with its neighbours'.
const MOST_AXES: usize = 7;

/// A nest of many axes with those joined that every index treats as one.
pub(in crate::lower) fn with_fewer_axes(graph: &mut Graph, body: Id) -> Id {
    let is_large = graph.op(body) == Op::End && graph.sources(body).len() > MOST_AXES + 1;
    let Some(LoopNest { mut store, mut ranges, .. }) = is_large.then(|| LoopNest::of(graph, body)).flatten() else {
        return body;
    };
    if ranges.iter().any(|&range| kind(graph, range) != AxisKind::Loop) {
        return body;
    }
    while let Some((outer, inner, joined, rest)) = join_contiguous(graph, store, &ranges) {
        ranges =
            ranges.iter().filter(|&&own| own != outer).map(|&own| if own == inner { joined } else { own }).collect();
        store = rest;
    }
    graph.end(store, &ranges)
}

/// The statements of a group, each in the loops around the group, if every load still sees what it saw. Stores that share
/// a loop and fold nothing stay together, as they read their inputs once.
pub(super) fn apart(graph: &mut Graph, body: Id) -> Option<Vec<Id>> {
    let (group, ranges) = match graph.op(body) {
        Op::End => (graph.sources(body)[0], closed(graph, body)),
        _ => (body, Sources::new()),
    };
    let statements = Sources::from_slice(graph.sources(Some(group).filter(|&id| graph.op(id) == Op::Group)?));
    let order = graph.postorder(body);
    let is_special = |&id: &Id| {
        is_marked(graph, id)
            || graph.op(id).is_collective()
            || matches!(graph.op(id), Op::Local | Op::Effect | Op::Order)
    };
    let has_loops = |&id: &Id| id != body && graph.op(id).closes_ranges();
    let is_large = order.iter().any(|&id| points(graph, graph.open_ranges(id)) >= super::SMALLEST);
    if order.iter().any(is_special)
        || ranges.iter().any(|&range| graph.is_serial(range))
        || !order.iter().any(has_loops)
        || !is_large
    {
        return None;
    }
    // For each param, the last statement so far that writes it.
    let (mut written, mut parts) = (IdMap::<Id>::default(), Vec::new());
    for (position, &statement) in statements.iter().enumerate() {
        let earlier = &statements[..position];
        let own = graph.postorder_where(statement, |id| !earlier.contains(&id));
        let sees_all = |&load: &Id| {
            let memory = graph.sources(load)[0];
            let views = std::iter::successors(Some(memory), |&view| graph.sources(view).first().copied());
            let follows = |last: &Id| views.flat_map(|view| graph.sources(view)).any(|source| source == last);
            written.get(&graph.storage(memory)).is_none_or(follows)
        };
        let is_sound = own.iter().filter(|&&id| graph.op(id) == Op::Load).all(sees_all);
        if !is_sound || own.iter().any(|id| statements[position + 1..].contains(id)) {
            return None;
        }
        let alone = graph.transform(
            statement,
            |_, id| !earlier.contains(&id),
            |graph, id, sources| {
                let kept: Sources = sources.iter().copied().filter(|source| !earlier.contains(source)).collect();
                if graph.op(id) == Op::After && kept.len() == 1 { kept[0] } else { graph.with_sources(id, &kept) }
            },
        );
        // A statement that only an `after` runs must not run once in each kernel.
        let writers = graph.writers(statement);
        if own.iter().any(|id| graph.op(*id).is_store() && !writers.contains(id)) {
            return None;
        }
        written.extend(writers.iter().flat_map(|&writer| graph.written(writer)).map(|param| (param, statement)));
        let is_nest = graph.op(alone) == Op::End && closed(graph, alone).iter().all(|&range| !graph.is_serial(range));
        parts.push(match is_nest {
            true => graph.end(graph.sources(alone)[0], &[&ranges[..], &closed(graph, alone)].concat()),
            false if ranges.is_empty() => alone,
            false => graph.end(alone, &ranges),
        });
    }
    Some(parts)
}

/// A nest whose own loops are triangular or ragged, as the box around them with a gate.
pub(super) fn rectangular(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    /// How many times larger than the buffer that it fills the box may be.
    const SLACK: u64 = 16;
    let graph = &mut *draft.graph;
    let at = nest.ranges.iter().rposition(|&range| !is_uniform(graph, range))?;
    let is_tight = points(graph, &nest.ranges) <= graph.size(graph.sources(nest.store)[0]).saturating_mul(SLACK);
    let are_plain = nest.ranges.iter().all(|&range| kind(graph, range) == AxisKind::Loop);
    let (range, mut ranges) = (nest.ranges[at], nest.ranges.clone());
    (is_tight && are_plain && draft.target().has_threads()).then_some(())?;
    ranges[at] = draft.range(extent(draft.graph, range));
    let graph = &mut *draft.graph;
    let inside = graph.apply(Op::Lt, &[ranges[at], count(graph, range)]);
    let store = substitute(graph, nest.store, &[(range, ranges[at])])?;
    // Points outside must not read what others write.
    let written = graph.sources(store)[0];
    let store = graph.transform(
        store,
        |_, _| true,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            if sources.first() == Some(&written) { also_gated(graph, node, inside) } else { node }
        },
    );
    Some(vec![graph.end(store, &ranges)])
}

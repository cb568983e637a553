//! One flat index for a launch's threads, and one for the items of each loop nest.

use super::Target;
use super::analysis::{closed, count, extent, kind, number, points};
use super::loops::{numbered_range, substitute};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::uop::{AxisKind, Graph, Id, Op, Sources, Space};

/// The body with at most one thread axis, outermost, and at most one item axis in each `end`.
pub(super) fn flatten(graph: &mut Graph, body: Id) -> Result<Id> {
    let flat = graph.transform(
        body,
        |_, _| true,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            let node = with_matrix_rows_as_items(graph, node).unwrap_or(node);
            let has = |wanted: AxisKind| {
                graph.op(node).closes_ranges() && closed(graph, node).iter().any(|&range| kind(graph, range) == wanted)
            };
            let (threads, items) = (has(AxisKind::Thread), has(AxisKind::Item));
            if (threads && id != body) || (items && graph.op(node) == Op::Reduce) {
                let cause =
                    "only the kernel's outermost `end` can have thread axes, and no reduction can have item axes";
                return graph.fail(Error::new(ErrorKind::Schedule, cause));
            }
            let node = if items { join(graph, node, AxisKind::Item) } else { node };
            if threads { join(graph, node, AxisKind::Thread) } else { node }
        },
    );
    graph.take_error().map(|()| flat)
}

fn with_matrix_rows_as_items(graph: &mut Graph, end: Id) -> Option<Id> {
    let rows = *graph
        .sources(end)
        .get(1)
        .filter(|&&rows| graph.op(end) == Op::End && kind(graph, rows) == AxisKind::Matrix)?;
    let items = numbered_range(graph, number(graph, rows), AxisKind::Item, count(graph, rows));
    Some(graph.replace(end, &[(rows, items)]))
}

fn join(graph: &mut Graph, end: Id, joined_kind: AxisKind) -> Id {
    let ranges = closed(graph, end);
    let members: Sources = ranges.iter().copied().filter(|&range| kind(graph, range) == joined_kind).collect();
    let is_free = |&range: &Id| kind(graph, range) != AxisKind::Serial;
    let is_apart =
        members.iter().all(|&range| members.iter().all(|&other| other == range || !graph.depends_on(range, other)));
    if !ranges.iter().all(is_free) || !is_apart || points(graph, &members) >= 1 << 62 {
        let cause = format!("the {} axes of a loop nest do not form one grid", joined_kind.name());
        return graph.fail(Error::new(ErrorKind::Schedule, cause));
    }
    let counts: Sources = members.iter().map(|&range| not_negative(graph, count(graph, range))).collect();
    let total = counts[1..].iter().fold(counts[0], |total, &count| product(graph, total, count));
    let flat = numbered_range(graph, number(graph, members[0]), joined_kind, total);
    let (mut rest, mut pairs) = (flat, Vec::new());
    for (&range, &count) in members.iter().zip(&counts).skip(1).rev() {
        pairs.push((range, graph.apply(Op::FloorMod, &[rest, count])));
        rest = graph.apply(Op::FloorDiv, &[rest, count]);
    }
    pairs.push((members[0], rest));
    // Thread axes go outermost; item axes stand where the last of them stood, inside whatever their counts need.
    let place = if joined_kind == AxisKind::Thread {
        0
    } else {
        ranges.iter().rposition(|range| members.contains(range)).unwrap_or(0)
    };
    let mut sources = Sources::from_slice(&[graph.sources(end)[0]]);
    for (position, &range) in ranges.iter().enumerate() {
        sources.extend((position == place).then_some(flat));
        sources.extend((!members.contains(&range)).then_some(range));
    }
    let moved = |source: Id| if source == flat { Some(flat) } else { substitute(graph, source, &pairs) };
    match sources.into_iter().map(moved).collect::<Option<Sources>>() {
        Some(sources) => graph.apply(Op::End, &sources),
        None => graph.fail(Error::new(ErrorKind::Schedule, "an inner loop reuses a parallel axis")),
    }
}

fn not_negative(graph: &mut Graph, count: Id) -> Id {
    if graph.bounds(count).min() >= 0 { count } else { graph.apply_int(Op::Max, count, 0) }
}

fn product(graph: &mut Graph, a: Id, b: Id) -> Id {
    let product = graph.apply(Op::Mul, &[a, b]);
    graph.bounds(product).value().map_or(product, |value| graph.index(value as i64))
}

/// The number of threads or work groups, and of items in each, for the nodes of a flattened body.
pub(super) fn sizes(graph: &mut Graph, order: &[Id], target: &Target) -> Result<(Id, u64)> {
    let of_kind = |wanted: AxisKind| {
        order.iter().copied().filter(|&id| graph.axis(id).is_some_and(|(_, kind)| kind == wanted)).collect::<Sources>()
    };
    let items = of_kind(AxisKind::Item).iter().map(|&range| extent(graph, range)).max().unwrap_or(1);
    let groups = of_kind(AxisKind::Thread).first().map(|&range| count(graph, range)).unwrap_or_else(|| graph.index(1));
    let [others, registers] = [false, true].map(|in_registers| {
        let is_counted =
            |&&id: &&Id| graph.op(id) == Op::Local && (graph.space(id) == Some(Space::Registers)) == in_registers;
        order.iter().filter(is_counted).map(|&id| graph.size(id) * graph.dtype(id).bytes() as u64).sum::<u64>()
    });
    let bytes = others + registers * items;
    ensure!(
        target.holds(others, registers * items),
        Unsupported,
        "its locals take {bytes} bytes, and the target has {}",
        target.local_bytes()
    );
    Ok((groups, items.clamp(1, target.work_group_items())))
}

//! The size and the kind of a loop.

use crate::uop::{AxisKind, Graph, Id, Op, Sources};

/// The node that says how many points a range has.
pub fn count(graph: &Graph, range: Id) -> Id {
    graph.sources(range)[0]
}

/// The most points that a range can have.
pub fn extent(graph: &Graph, range: Id) -> u64 {
    graph.bounds(count(graph, range)).max().max(0) as u64
}

/// The count, if it is constant and positive.
pub fn fixed_count(graph: &Graph, range: Id) -> Option<i64> {
    graph.const_int(count(graph, range)).filter(|&count| count > 0).map(|count| count as i64)
}

/// The most points that the ranges can have together.
pub fn points(graph: &Graph, ranges: &[Id]) -> u64 {
    ranges.iter().fold(1, |points, &range| points.saturating_mul(extent(graph, range)))
}

/// How a range's loop is run.
pub fn kind(graph: &Graph, range: Id) -> AxisKind {
    graph.axis(range).map_or(AxisKind::Loop, |(_, kind)| kind)
}

/// The number by which schedule steps name a range.
pub fn number(graph: &Graph, range: Id) -> u32 {
    graph.axis(range).map_or(0, |(id, _)| id)
}

/// The ranges that a `reduce` or an `end` closes.
pub fn closed(graph: &Graph, closer: Id) -> Sources {
    Sources::from_slice(&graph.sources(closer)[1..])
}

/// Whether a range has the same count wherever the kernel runs it: one that follows from constants and variables.
pub fn is_uniform(graph: &Graph, range: Id) -> bool {
    let count = count(graph, range);
    graph.op(count) == Op::Const || (graph.open_ranges(count).is_empty() && !reads_memory(graph, count))
}

/// Whether a value depends on what memory holds, other than through the count of a range.
pub fn reads_memory(graph: &Graph, value: Id) -> bool {
    graph.postorder_where(value, |id| graph.op(id) != Op::Range).iter().any(|&id| graph.op(id).is_memory())
}

/// Whether a node is a range that a schedule has marked.
pub(crate) fn is_marked(graph: &Graph, id: Id) -> bool {
    !matches!(kind(graph, id), AxisKind::Loop | AxisKind::Serial)
}

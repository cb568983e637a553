//! The size and the kind of a loop.

use crate::uop::{AxisKind, Graph, Id, Sources};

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

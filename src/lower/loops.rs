//! Changing the ranges under a node.

use super::analysis::{Linear, LoopNest, closed, contiguous_pair, count, fixed_count, kind, number, points};
use super::symbolic::also_gated;
use crate::uop::{Arg, AxisKind, Bounds, DType, Graph, Id, IdMap, IdSet, Op, Sources};

pub(crate) fn numbered_range(graph: &mut Graph, id: u32, kind: AxisKind, count: Id) -> Id {
    graph.node(Op::Range, DType::INDEX, &[count], Arg::Axis { id, kind })
}

/// The row-major position of a point of the ranges.
pub(crate) fn row_major(graph: &mut Graph, coordinates: &[(Id, u64)]) -> Id {
    let zero = graph.index(0);
    let position = coordinates.iter().fold(zero, |position, &(coordinate, extent)| {
        let scaled = graph.apply_int(Op::Mul, position, extent);
        graph.apply(Op::Add, &[scaled, coordinate])
    });
    Linear::of(graph, position).index(graph)
}

/// `Σ term * scale`.
pub(crate) fn weighted_sum(graph: &mut Graph, terms: impl IntoIterator<Item = (Id, u64)>) -> Id {
    let zero = graph.index(0);
    let sum = terms.into_iter().fold(zero, |sum, (term, scale)| {
        let term = graph.apply_int(Op::Mul, term, scale);
        graph.apply(Op::Add, &[sum, term])
    });
    Linear::of(graph, sum).index(graph)
}

/// Memory once some statements have run, anew at each point of the ranges among them.
pub(crate) fn after(graph: &mut Graph, memory: Id, earlier: &[Id]) -> Id {
    if earlier.is_empty() { memory } else { graph.apply(Op::After, &[&[memory], earlier].concat()) }
}

/// A load or a store over new sources, whose memory holds the old one's from element `first` on. It stays in that part.
pub(crate) fn moved_access(graph: &mut Graph, access: Id, sources: &[Id], first: Id) -> Id {
    let (size, index) = (graph.size(graph.sources(access)[0]), sources[1]);
    let lanes = graph.dtype(if graph.op(access).is_store() { sources[2] } else { access }).lanes();
    let first = graph.splat(first, graph.dtype(index).lanes());
    let position = graph.apply(Op::Add, &[first, index]);
    let position = Linear::of(graph, position).build(graph, graph.dtype(position));
    let moved = graph.with_sources(access, &[&[sources[0], position], &sources[2..]].concat());
    let elements = super::guard::elements(graph, index, lanes);
    if graph.bounds(elements).within(Bounds::new(0, i128::from(size) - 1)) {
        return moved;
    }
    let [before, past] = [-1, size.into()].map(|edge: i128| graph.int(graph.dtype(elements), edge));
    [[before, elements], [elements, past]].iter().fold(moved, |moved, sides| {
        let inside = graph.apply(Op::Lt, sides);
        also_gated(graph, moved, inside)
    })
}

/// The node over new sources, where a range that scoped a `local` or ordered an `after` or a barrier may have become any
/// expression. That expression's ranges take its place.
pub(crate) fn rescoped(graph: &mut Graph, id: Id, sources: &[Id]) -> Id {
    if !graph.op(id).lists_ranges() {
        return graph.with_sources(id, sources);
    }
    let mut kept = Sources::new();
    for (&old, &new) in graph.sources(id).iter().zip(sources) {
        let mut parts = Sources::from_slice(if graph.op(old) == Op::Range {
            graph.open_ranges(new)
        } else {
            std::slice::from_ref(&new)
        });
        parts.sort_unstable_by_key(|&part| number(graph, part));
        parts.retain(|part| !kept.contains(part));
        kept.extend(parts);
    }
    graph.with_sources(id, &kept)
}

/// `root` with open ranges replaced by expressions; `None` if a loop inside would capture one of either.
pub(crate) fn substitute(graph: &mut Graph, root: Id, pairs: &[(Id, Id)]) -> Option<Id> {
    let mut captured = false;
    let enter =
        |graph: &Graph, id: Id| graph.open_ranges(id).iter().any(|open| pairs.iter().any(|(range, _)| range == open));
    let result = graph.transform(root, enter, |graph, id, sources| {
        if let Some(&(_, value)) = pairs.iter().find(|&&(range, _)| range == id) {
            return value;
        }
        if graph.op(id).closes_ranges() {
            let binds =
                |&bound: &Id| pairs.iter().any(|&(range, value)| range == bound || graph.depends_on(value, bound));
            captured |= graph.sources(id)[1..].iter().any(binds);
        }
        let node = if captured { id } else { rescoped(graph, id, sources) };
        // A local for one fixed point of a range must differ from those for its other points.
        if graph.op(node) == Op::Local && sources.iter().any(|&source| graph.open_ranges(source).is_empty()) {
            return graph.local_in(
                graph.space(node),
                graph.dtype(node),
                graph.size(node),
                &Sources::from_slice(graph.sources(node)),
            );
        }
        node
    });
    (!captured).then_some(result)
}

/// Finds a contiguous pair among the ranges, and returns it, the range that replaces it, and `root` over that range.
pub(crate) fn join_contiguous(graph: &mut Graph, root: Id, ranges: &[Id]) -> Option<(Id, Id, Id, Id)> {
    if ranges.len() < 2 || ranges.iter().any(|&range| fixed_count(graph, range).is_none()) {
        return None;
    }
    let (outer, inner) = contiguous_pair(graph, root, ranges)?;
    let total = graph.index(points(graph, &[outer, inner]) as i64);
    let (joined, zero) = (graph.range(total, AxisKind::Loop), graph.index(0));
    Some((outer, inner, joined, substitute(graph, root, &[(outer, zero), (inner, joined)])?))
}

/// The ranges with others in place of one.
pub(crate) fn renamed(all: &[Id], old: Id, new: &[Id]) -> Sources {
    all.iter().flat_map(|id| if *id == old { new } else { std::slice::from_ref(id) }).copied().collect()
}

/// A nest with two loops in place of one, of which the inner has `factor` points. That divides the one's count.
pub(crate) fn split_loop(graph: &mut Graph, nest: &LoopNest, (range, factor): (Id, u64)) -> Option<Id> {
    let [outer, inner] = [points(graph, &[range]) / factor, factor].map(|count| {
        let count = graph.index(count as i64);
        graph.range(count, AxisKind::Loop)
    });
    let position = row_major(graph, &[(outer, 1), (inner, factor)]);
    let store = substitute(graph, nest.store, &[(range, position)])?;
    Some(graph.end(store, &renamed(&nest.ranges, range, &[outer, inner])))
}

/// Numbers ranges and locals from 0 in the order of their use, so that kernels which differ only in those numbers are
/// equal, and gives each `reduce` and `end` ranges of its own.
pub(crate) fn renumbered(graph: &mut Graph, root: Id) -> Id {
    let mut seen = IdSet::default();
    let root = graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            let closes_again = graph.op(node).closes_ranges()
                && closed(graph, node).iter().filter(|&&range| !seen.insert(range)).count() > 0;
            if closes_again { with_fresh_ranges(graph, node).unwrap_or(node) } else { node }
        },
    );
    renumbered_from(graph, root, 0, 0)
}

/// A copy that shares no range and no local with anything else in the graph.
pub(crate) fn fresh_copy(graph: &mut Graph, root: Id) -> Id {
    renumbered_from(graph, root, graph.unused_axis(), graph.unused_local())
}

fn renumbered_from(graph: &mut Graph, root: Id, first_axis: u32, first_local: u32) -> Id {
    let order = graph.postorder(root);
    let closers = order.iter().rev().filter(|&&id| graph.op(id).closes_ranges());
    let mut numbers: IdMap<u32> = IdMap::default();
    for &range in closers.flat_map(|&closer| &graph.sources(closer)[1..]) {
        let next = first_axis.wrapping_add(numbers.len() as u32);
        numbers.entry(range).or_insert(next);
    }
    let mut next_local = first_local;
    graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| {
            let arg = match (graph.op(id), graph.arg(id), numbers.get(&id)) {
                (_, &Arg::Axis { kind, .. }, Some(&id)) => Arg::Axis { id, kind },
                (Op::Local, ..) => {
                    next_local = next_local.wrapping_add(1);
                    Arg::local(next_local.wrapping_sub(1), graph.size(id), graph.space(id))
                }
                _ => return graph.with_sources(id, sources),
            };
            graph.node(graph.op(id), graph.dtype(id), sources, arg)
        },
    )
}

/// The `reduce` or `end` over new ranges.
pub(crate) fn with_fresh_ranges(graph: &mut Graph, closer: Id) -> Option<Id> {
    let mut pairs = Vec::new();
    for range in closed(graph, closer) {
        let count = substitute(graph, count(graph, range), &pairs)?;
        pairs.push((range, graph.range(count, kind(graph, range))));
    }
    let body = substitute(graph, graph.sources(closer)[0], &pairs)?;
    let sources: Sources = [body].into_iter().chain(pairs.into_iter().map(|(_, fresh)| fresh)).collect();
    Some(graph.with_sources(closer, &sources))
}

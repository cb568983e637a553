//! Loop partitioning. Masks for tails and padding are full at all but the first and last points of a loop, so that loop
//! becomes a head, a steady state with no such masks, and a tail. Masks that are then constant become shorter accesses.

use super::analysis::{Linear, closed, conjunction, conjuncts, count, extent, kind, minimum, points, reads_memory};
use super::loops::substitute;
use super::symbolic::{also_gated, with_gate};
use crate::uop::{Arg, AxisKind, Bounds, DType, Graph, Id, Op, Sources, eval};

/// Nodes, with all their unrolled copies, past which a loop is not worth writing three times.
const LARGEST_BODY: u64 = 800;
/// The points, and the share of its kernel's points, below which a loop is quick anyway.
const FEWEST_POINTS: u64 = 1 << 13;
const LEAST_SHARE: u64 = 64;
/// Bounds within which no arithmetic on counts wraps.
const SAFE: Bounds = Bounds::new(-(1 << 50), 1 << 50);

pub(super) fn loops(graph: &mut Graph, body: Id) -> Id {
    let order = graph.postorder(body);
    let Some(oldest) = order.iter().copied().filter(|&id| is_lane_test(graph, id)).min() else { return body };
    let most = order.iter().map(|&id| points(graph, graph.open_ranges(id))).max().unwrap_or(0);
    let fewest = FEWEST_POINTS.max(most / LEAST_SHARE);
    graph.transform(
        body,
        |_, id| id >= oldest,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            let changed = match graph.op(node) {
                Op::Where => gated_by_choice(graph, node),
                op => op.closes_ranges().then(|| partitioned(graph, node, fewest)).flatten(),
            };
            changed.unwrap_or(node)
        },
    )
}

/// A load that may leave its buffer where it is not chosen, gated by that choice. Its guard would test every lane.
fn gated_by_choice(graph: &mut Graph, choice: Id) -> Option<Id> {
    let &[condition, load, _] = graph.sources(choice) else { return None };
    let (Op::Load, &[memory, index, ..]) = (graph.op(load), graph.sources(load)) else { return None };
    let is_inside = graph.bounds(index).within(Bounds::new(0, i128::from(graph.size(memory)) - 1));
    (!is_inside && !graph.dtype(load).is_vector() && !reads_memory(graph, condition)).then(|| {
        let gated = also_gated(graph, load, condition);
        graph.with_source(choice, 1, gated)
    })
}

fn is_expanded(graph: &Graph, range: Id) -> bool {
    matches!(kind(graph, range), AxisKind::Vector | AxisKind::Unroll)
}

fn is_lane_test(graph: &Graph, id: Id) -> bool {
    graph.op(id) == Op::Lt
        && graph.dtype(graph.sources(id)[0]) == DType::INDEX
        && graph.open_ranges(id).iter().any(|&range| kind(graph, range) == AxisKind::Vector)
}

/// A test that holds in every lane from some point of a loop on, or up to it.
struct Edge {
    test: Id,
    is_start: bool,
    point: Id,
}

impl Edge {
    /// `outside` has the loops that the point may vary with.
    fn of(graph: &mut Graph, test: Id, range: Id, outside: &[Id]) -> Option<Self> {
        let &[a, b] = graph.sources(test) else { return None };
        // The test holds where this is not negative.
        let mut slack = Linear::exact(graph, b)?.plus(&Linear::exact(graph, a)?, -1)?.offset(-1)?;
        let step = slack.stride(graph, range).filter(|_| slack.bounds(graph).within(SAFE))?;
        let is_outside = |&mut (term, _): &mut (Id, i64)| {
            graph.open_ranges(term).iter().all(|open| outside.contains(open)) && !reads_memory(graph, term)
        };
        slack = slack.without(range);
        let mut inside = Linear { terms: slack.terms.clone(), constant: 0 };
        inside.terms.retain(|term| !is_outside(term));
        slack.terms.retain(is_outside);
        let (spread, length) = (inside.bounds(graph), i128::from(extent(graph, range)));
        // Each point must take the test past the lanes of the one before, or few points would be steady.
        (step != 0 && spread.within(SAFE) && spread.max() - spread.min() < 2 * i128::from(step).abs()).then_some(())?;
        let least = slack.offset(spread.min() as i64)?.index(graph);
        let steps = graph.apply_int(Op::FloorDiv, least, step.abs());
        let point = if step > 0 { graph.apply_int(Op::Mul, steps, -1) } else { graph.apply_int(Op::Add, steps, 1) };
        let lost = if step > 0 { graph.bounds(point).min() } else { length - graph.bounds(point).max() };
        (lost <= 1).then_some(Self { test, is_start: step > 0, point })
    }
}

fn folded(graph: &mut Graph, value: Id) -> Id {
    graph.bounds(value).value().map_or(value, |value| graph.index(value as i64))
}

fn partitioned(graph: &mut Graph, closer: Id, fewest: u64) -> Option<Id> {
    let (body, ranges) = (graph.sources(closer)[0], closed(graph, closer));
    let at = ranges.iter().rposition(|&range| !is_expanded(graph, range))?;
    let (range, total) = (ranges[at], count(graph, ranges[at]));
    let is_plain = kind(graph, range) == AxisKind::Loop && ranges.iter().all(|&other| !graph.is_serial(other));
    (is_plain && extent(graph, range) > 1 && graph.bounds(total).within(SAFE)).then_some(())?;
    let mut nodes = graph.postorder_where(body, |id| graph.depends_on(id, range));
    nodes.retain(|&id| graph.depends_on(id, range) && id != range);
    let copies = |&id: &Id| {
        let unrolled = graph.open_ranges(id).iter().copied().filter(|&open| kind(graph, open) == AxisKind::Unroll);
        if graph.dtype(id) == DType::INDEX { 0 } else { points(graph, &unrolled.collect::<Sources>()) }
    };
    let lanes = nodes.iter().map(|&id| points(graph, graph.open_ranges(id))).max()?;
    let is_staged = nodes.iter().any(|&id| graph.op(id).is_memory());
    (!is_staged && lanes >= fewest && nodes.iter().map(copies).sum::<u64>() <= LARGEST_BODY).then_some(())?;
    let around = graph.open_ranges(closer).iter().chain(&ranges[..at]);
    let outside: Sources = around.copied().filter(|&open| !is_expanded(graph, open)).collect();
    nodes.retain(|&id| is_lane_test(graph, id));
    let edges: Vec<Edge> = nodes.into_iter().filter_map(|test| Edge::of(graph, test, range, &outside)).collect();
    edges.first()?;

    let (zero, truth) = (graph.index(0), graph.boolean(true));
    let total = graph.apply(Op::Max, &[total, zero]);
    let [starts, ends] = [true, false].map(|is_start| edges.iter().filter(move |edge| edge.is_start == is_start));
    let start = starts.fold(zero, |start, edge| graph.apply(Op::Max, &[start, edge.point]));
    let start = minimum(graph, start, total);
    let end = ends.fold(total, |end, edge| minimum(graph, end, edge.point));
    let end = graph.apply(Op::Max, &[end, start]);
    let [start, end, total] = [start, end, total].map(|point| folded(graph, point));
    (graph.bounds(end).max() > graph.bounds(start).min()).then_some(())?;
    let steady = graph.replace(body, &edges.iter().map(|edge| (edge.test, truth)).collect::<Vec<_>>());

    // The copies of a reduction keep their lanes apart until all parts are done.
    let fold = graph.fold_op(closer);
    let (own, rest): (Sources, Sources) =
        ranges.iter().copied().partition(|&other| other == range || (fold.is_none() && is_expanded(graph, other)));
    let mut parts = Sources::new();
    for (body, first, past) in [(body, zero, start), (steady, start, end), (body, end, total)] {
        let length = graph.apply(Op::Sub, &[past, first]);
        let length = Linear::of(graph, length).index(graph);
        let (mut loops, mut position): (Sources, Id) =
            (own.iter().copied().filter(|&own| own != range).collect(), first);
        match graph.bounds(length).value() {
            Some(0) => continue,
            Some(1) => {}
            _ => {
                loops.insert(0, graph.range(length, AxisKind::Loop));
                position = graph.apply(Op::Add, &[first, loops[0]]);
            }
        }
        let part = substitute(graph, body, &[(range, position)])?;
        parts.push(match fold {
            Some(_) if loops.is_empty() => part,
            Some(fold) => graph.reduce(fold, part, &loops),
            None if loops.is_empty() => part,
            None => graph.end(part, &loops),
        });
    }
    Some(match fold {
        Some(fold) => {
            let all = parts.into_iter().reduce(|all, part| graph.apply(fold, &[all, part]))?;
            graph.reduce(fold, all, &rest)
        }
        None => {
            let all = graph.apply(Op::Group, &parts);
            graph.end(all, &rest)
        }
    })
}

/// Accesses whose masks keep one fixed run of lanes, as accesses of that run in powers of two. A mask that is the
/// same in every lane becomes a scalar gate.
pub(super) fn constant_masks(graph: &mut Graph, body: Id) -> Id {
    if !graph.may_have(&[Op::Iota]) {
        return body;
    }
    let is_masked = |graph: &Graph, id: Id| {
        matches!(graph.op(id), Op::Load | Op::Store)
            && graph.gate(id).is_some_and(|gate| graph.dtype(gate).is_vector())
            && !graph.dtype(graph.sources(id)[1]).is_vector()
    };
    let order = graph.postorder(body);
    let Some(oldest) = order.into_iter().filter(|&id| is_masked(graph, id)).min() else { return body };
    graph.transform(
        body,
        |_, id| id >= oldest,
        |graph, id, sources| {
            let node = graph.with_sources(id, sources);
            is_masked(graph, node).then(|| in_pieces(graph, node)).flatten().unwrap_or(node)
        },
    )
}

fn in_pieces(graph: &mut Graph, access: Id) -> Option<Id> {
    let (sources, is_load) = (Sources::from_slice(graph.sources(access)), graph.op(access) == Op::Load);
    let dtype = graph.dtype(if is_load { access } else { sources[2] });
    let is_fixed =
        |&test: &Id| graph.dtype(test).is_vector() && graph.open_ranges(test).is_empty() && !reads_memory(graph, test);
    let unsplat = |test: Id| if graph.op(test) == Op::Splat { graph.sources(test)[0] } else { test };
    let (fixed, others): (Sources, Sources) =
        conjuncts(graph, graph.gate(access)?).into_iter().map(unsplat).partition(is_fixed);
    let gate = conjunction(graph, others);
    let Some(mask) = conjunction(graph, fixed) else { return Some(with_gate(graph, access, gate)) };
    let is_on = eval::value(graph, mask, |_| None).ok().filter(|lanes| lanes.len() == usize::from(dtype.lanes()))?;
    let first = is_on.iter().take_while(|&&bit| bit == 0).count() as u16;
    let past = first + is_on[first.into()..].iter().take_while(|&&bit| bit != 0).count() as u16;
    is_on[past.into()..].iter().all(|&bit| bit == 0).then_some(())?;
    // Vector units mask a load of words for nothing.
    if is_load && dtype.scalar().bytes() >= 4 && (1..dtype.lanes()).contains(&(past - first)) {
        return None;
    }
    let (mut pieces, mut lane) = (Sources::new(), first);
    while lane < past {
        let lanes = lane..lane + (1 << (past - lane).ilog2());
        let index = graph.apply_int(Op::Add, sources[1], lane);
        let data = sources[2..sources.len() - 1].iter().copied().chain(gate);
        let part = |whole: Id| if graph.dtype(whole).is_vector() { graph.pick(whole, lanes.clone()) } else { whole };
        let own: Sources = [sources[0], index].into_iter().chain(data.map(part)).collect();
        let result = if is_load { dtype.with_lanes(lanes.len() as u16) } else { DType::VOID };
        pieces.push(graph.node(graph.op(access), result, &own, Arg::None));
        lane = lanes.end;
    }
    if !is_load {
        return Some(if let [only] = pieces[..] { only } else { graph.apply(Op::Group, &pieces) });
    }
    let zero = graph.constant(dtype.with_lanes(1), 0);
    pieces.push(zero);
    let all = if pieces.len() > 1 { graph.apply(Op::Concat, &pieces) } else { return Some(graph.constant(dtype, 0)) };
    let place = |lane: u16| if (first..past).contains(&lane) { lane - first } else { past - first };
    Some(graph.pick(all, (0..dtype.lanes()).map(place)))
}

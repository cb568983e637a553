//! Choices on an index, as in a concatenation: the range is split where they change, so each piece computes one arm.

use super::Draft;
use crate::lower::analysis::{Linear, LoopNest, by_stride, conjuncts, extent, fixed_count, points, stride};
use crate::lower::loops::substitute;
use crate::uop::{Graph, Id, Op, Pointwise, Sources};

/// Consecutive elements below which a store gets no vectors.
const SHORT_ROW: u64 = 8;
/// A split must save one part in this many.
const LEAST_SAVING: u64 = 6;

/// 1 if an integer never falls as the range rises, and -1 if it never rises.
fn direction(graph: &Graph, value: Id, range: Id, depth: u32) -> Option<i64> {
    let of_term = |&(term, scale): &(Id, i64)| {
        let own = match (graph.op(term), graph.sources(term)) {
            _ if term == range => 1,
            (Op::FloorDiv, &[x, by]) if graph.const_int(by) > Some(0) => {
                direction(graph, x, range, depth.checked_sub(1)?)?
            }
            (Op::Cast, &[x]) if Linear::keeps_value(graph, term) => direction(graph, x, range, depth.checked_sub(1)?)?,
            _ => return None,
        };
        Some(own * scale.signum())
    };
    Linear::exact(graph, value)?.terms.iter().map(of_term).reduce(|a, b| a.filter(|_| a == b))?
}

/// The points of the range at which a comparison of it with a constant may change.
fn edges(graph: &Graph, test: Id, range: Id) -> Option<[i64; 2]> {
    let &[a, b] = graph.sources(test) else { return None };
    let (value, limit) = graph.const_int(b).map(|limit| (a, limit)).or_else(|| Some((b, graph.const_int(a)?)))?;
    let (sign, total) = (direction(graph, value, range, 4)?, fixed_count(graph, range)?);
    let mut at = Pointwise::of(graph, value)?;
    let mut first_past = |least: i128| {
        let (mut low, mut high) = (0, total);
        while low < high {
            let middle = low + (high - low) / 2;
            let is_past = (i128::from(at.at(|_| middle)) - limit) * i128::from(sign) >= least;
            (low, high) = if is_past { (low, middle) } else { (middle + 1, high) };
        }
        low
    };
    Some(match graph.op(test) {
        Op::Lt => [first_past(((value == a) != (sign > 0)).into()); 2],
        _ => [first_past(0), first_past(1)],
    })
}

/// The loads and costly ops of a nest, counted at every point since a schedule may not hoist them.
fn cost(graph: &Graph, nest: &LoopNest) -> u64 {
    let runs = |id: Id| {
        let own = graph.open_ranges(id).iter().filter(|range| !nest.ranges.contains(range));
        points(graph, &own.chain(&nest.ranges).copied().collect::<Sources>())
    };
    let longer = |row: u64, &range: &Id| {
        if stride(graph, nest.store, range) == Some(row as i64) {
            row.saturating_mul(extent(graph, range))
        } else {
            row
        }
    };
    let each =
        if by_stride(graph, nest.store, &nest.ranges).iter().rfold(1, longer) >= SHORT_ROW { 1 } else { 2 * SHORT_ROW };
    let weight = |id: Id| match graph.op(id) {
        Op::Load => 1,
        Op::Store => each,
        Op::Exp2 | Op::Log2 | Op::Sin | Op::Pow => 8,
        _ => 0,
    };
    nest.nodes.iter().fold(0, |sum, &id| sum.saturating_add(runs(id).saturating_mul(weight(id))))
}

/// The nest over the points of a range from `first` up to `end`.
fn piece(draft: &mut Draft<'_>, nest: &LoopNest, range: Id, [first, end]: [i64; 2]) -> Option<Id> {
    let own = draft.range((end - first) as u64);
    let position = draft.graph.apply_int(Op::Add, own, first);
    let store = substitute(draft.graph, nest.store, &[(range, position)])?;
    let ranges: Sources = nest.ranges.iter().map(|&other| if other == range { own } else { other }).collect();
    let body = draft.graph.end(store, &ranges);
    draft.simplified(body)
}

/// Halves the nest at the middle one of its edges, so that many pieces take n log n steps.
pub(super) fn split(draft: &mut Draft<'_>, nest: &LoopNest) -> Option<Vec<Id>> {
    let graph = &*draft.graph;
    let gated = || nest.with_op(graph, Op::Load).filter_map(|load| graph.gate(load));
    // Padding alone leaves nothing to choose between.
    let gates = gated().filter(|&gate| gated().any(|other| other != gate));
    let conditions = nest.with_op(graph, Op::Where).map(|choice| graph.sources(choice)[0]).chain(gates);
    let tests: Vec<Id> = conditions.flat_map(|condition| conjuncts(graph, condition)).collect();
    let middle = |&range: &Id| {
        let own = tests.iter().filter(|&&test| graph.op(test).is_comparison() && graph.open_ranges(test) == [range]);
        let (total, mut all) = (
            fixed_count(graph, range)?,
            own.filter_map(|&test| edges(graph, test, range)).flatten().collect::<Vec<_>>(),
        );
        all.retain(|edge| (1..total).contains(edge));
        all.sort_unstable();
        all.dedup();
        Some((range, *all.get(all.len() / 2)?, total))
    };
    let candidates: Vec<(Id, i64, i64)> = nest.ranges.iter().filter_map(middle).collect();
    let whole = (!candidates.is_empty()).then(|| cost(graph, nest))?;
    let least = draft.launch_cost().max(whole / LEAST_SAVING);
    let has_many = tests.len() > 2;
    // Halves of a long chain go on to be halved, and their launches merge.
    let least = if has_many { least.min(whole / 3).max(super::SMALLEST) } else { least };
    candidates.into_iter().filter(|_| whole > least).find_map(|(range, edge, total)| {
        let halves = [piece(draft, nest, range, [0, edge])?, piece(draft, nest, range, [edge, total])?];
        let costs = halves.map(|half| LoopNest::of(draft.graph, half).map_or(whole, |half| cost(draft.graph, &half)));
        (costs[0].saturating_add(costs[1]).saturating_add(least) <= whole).then(|| halves.into())
    })
}

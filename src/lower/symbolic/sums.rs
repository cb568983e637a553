//! Reductions that need fewer loops, or none.

use super::arithmetic;
use crate::lower::analysis::{Facts, Linear, Masked, conjunction, conjuncts, count, kind, minimum, solved};
use crate::lower::loops::substitute;
use crate::uop::{AxisKind, DType, Graph, Id, Op, Sources, scalar};

/// Factors that one product is taken apart into.
const FACTORS: usize = 8;

fn parts(graph: &Graph, reduce: Id) -> (Op, Id, Sources) {
    let sources = graph.sources(reduce);
    (graph.fold_op(reduce).unwrap_or(Op::Add), sources[0], Sources::from_slice(&sources[1..]))
}

/// The ranges but one, provided that no count needs that one.
fn others(graph: &Graph, ranges: &[Id], range: Id) -> Option<Sources> {
    let rest: Sources = ranges.iter().copied().filter(|&other| other != range).collect();
    rest.iter().all(|&other| !graph.depends_on(other, range)).then_some(rest)
}

/// A reduction over an empty range is its identity, and one over no range folds once.
pub(super) fn trivial(graph: &mut Graph, reduce: Id) -> Option<Id> {
    let (fold, value, ranges) = parts(graph, reduce);
    let is_empty = ranges.iter().any(|&range| graph.bounds(count(graph, range)).max() <= 0);
    if !is_empty && !ranges.is_empty() {
        return None;
    }
    let dtype = graph.dtype(reduce);
    let identity = graph.constant(dtype, scalar::identity(fold, dtype.scalar()));
    Some(if is_empty { identity } else { graph.apply(fold, &[value, identity]) })
}

/// Drops a loop of one point from a `reduce` or an `end`.
pub(super) fn single_point(graph: &mut Graph, closer: Id) -> Option<Id> {
    let (body, ranges) = (graph.sources(closer)[0], &graph.sources(closer)[1..]);
    let range = *ranges.iter().find(|&&range| graph.const_int(count(graph, range)) == Some(1))?;
    let mut sources = others(graph, ranges, range)?;
    let zero = graph.index(0);
    sources.insert(0, substitute(graph, body, &[(range, zero)])?);
    Some(graph.with_sources(closer, &sources))
}

/// One reduction for two that nest directly (reorder).
pub(super) fn flatten(graph: &mut Graph, reduce: Id) -> Option<Id> {
    let (fold, inner, mut ranges) = parts(graph, reduce);
    if graph.op(inner) != Op::Reduce
        || graph.fold_op(inner) != Some(fold)
        || !ranges.iter().all(|&r| graph.depends_on(inner, r))
    {
        return None;
    }
    let (_, value, inner_ranges) = parts(graph, inner);
    if inner_ranges.iter().any(|&range| ranges.contains(&range) || graph.depends_on(reduce, range)) {
        return None;
    }
    ranges.extend(inner_ranges);
    Some(graph.reduce(fold, value, &ranges))
}

/// Moves factors that do not depend on a sum's ranges out of it (factor).
pub(super) fn hoist_factors(graph: &mut Graph, reduce: Id) -> Option<Id> {
    let (Op::Add, value, ranges) = parts(graph, reduce) else { return None };
    let varies = |graph: &Graph, id: Id| ranges.iter().any(|&range| graph.depends_on(id, range));
    // A sum of nothing is 0, whatever its factors are.
    let is_never_empty = ranges.iter().all(|&range| graph.bounds(count(graph, range)).min() > 0);
    if !is_never_empty || !varies(graph, value) {
        return None;
    }
    let (mut fixed, mut reach) = (Sources::new(), 0..FACTORS);
    let enter = |graph: &Graph, id: Id| graph.op(id) == Op::Mul && varies(graph, id) && reach.next().is_some();
    let mut shared = false;
    let mut seen = Sources::new();
    let kept = graph.transform(value, enter, |graph, id, sources| {
        // A product that is used twice would owe its factor twice.
        for &source in graph.sources(id).iter().filter(|&&source| graph.op(source) == Op::Mul) {
            shared |= seen.contains(&source);
            seen.push(source);
        }
        match sources.iter().position(|&source| !varies(graph, source)) {
            Some(at) => {
                fixed.push(sources[at]);
                sources[1 - at]
            }
            None => graph.with_sources(id, sources),
        }
    });
    let sum = (!fixed.is_empty() && !shared).then(|| graph.with_source(reduce, 0, kept))?;
    Some(fixed.into_iter().fold(sum, |product, factor| graph.apply(Op::Mul, &[product, factor])))
}

/// `(condition, value, is_negated)` for a term that is zero unless the condition holds.
fn masked(graph: &mut Graph, term: Id) -> Option<(Id, Id, bool)> {
    let is_zero = |graph: &Graph, id: Id| graph.const_bits(id) == Some(0);
    let is_flag = |graph: &Graph, id: Id| graph.op(id) == Op::Cast && graph.dtype(graph.sources(id)[0]).is_bool();
    match (graph.op(term), graph.sources(term)) {
        (Op::Where, &[condition, value, zero]) if is_zero(graph, zero) => Some((condition, value, false)),
        (Op::Where, &[condition, zero, value]) if is_zero(graph, zero) => Some((condition, value, true)),
        (Op::Load, &[_, _, gate]) => Some((gate, super::with_gate(graph, term, None), false)),
        (Op::Cast, &[flag]) if is_flag(graph, term) => Some((flag, graph.int(graph.dtype(term), 1), false)),
        // A float times zero is not always zero, so this holds for integers alone.
        (Op::Mul, &[a, b]) if graph.dtype(term).is_int() => [(a, b), (b, a)]
            .into_iter()
            .find(|&(flag, _)| is_flag(graph, flag))
            .map(|(flag, value)| (graph.sources(flag)[0], value, false)),
        _ => None,
    }
}

fn negation(graph: &mut Graph, condition: Id) -> Id {
    let truth = graph.constant(graph.dtype(condition), 1);
    graph.apply(Op::Ne, &[condition, truth])
}

/// The range of which a test such as `r < 1` leaves only the first point, and that point.
fn first_only(graph: &Graph, test: Id, ranges: &[Id]) -> Option<(Id, Linear)> {
    let (Op::Lt, &[range, end]) = (graph.op(test), graph.sources(test)) else { return None };
    let is_plain = ranges.contains(&range) && kind(graph, range) == AxisKind::Loop;
    (is_plain && graph.const_int(end) == Some(1)).then(|| (range, Linear::default()))
}

/// A sum whose terms are zero but for one point of a range is that term: a gather.
pub(super) fn one_hot(graph: &mut Graph, reduce: Id) -> Option<Id> {
    let (Op::Add, term, ranges) = parts(graph, reduce) else { return None };
    let Masked { conditions, value } = Masked::of(graph, term, Op::Add);
    conditions.iter().find_map(|&equation| {
        let (range, point) = solved(graph, equation, &ranges).or_else(|| first_only(graph, equation, &ranges))?;
        let rest = others(graph, &ranges, range)?;
        let past = point.plus(&Linear::exact(graph, count(graph, range))?, -1)?;
        let mut inside = Sources::new();
        inside.push(arithmetic::negative(graph, &Facts::default(), point.times(-1)?.offset(-1)?)?);
        inside.push(arithmetic::negative(graph, &Facts::default(), past)?);
        let point = point.index(graph);
        for &other in conditions.iter().filter(|&&other| other != equation) {
            inside.push(substitute(graph, other, &[(range, point)])?);
        }
        let inside = conjunction(graph, inside).unwrap_or_else(|| graph.boolean(true));
        let (value, zero) = (substitute(graph, value, &[(range, point)])?, graph.constant(graph.dtype(term), 0));
        let picked = graph.apply(Op::Where, &[inside, value, zero]);
        Some(graph.reduce(Op::Add, picked, &rest))
    })
}

/// A sum of a constant, or of an integer line, over an interval of a range, without the loop (reorder, for floats).
pub(super) fn closed_form(graph: &mut Graph, reduce: Id) -> Option<Id> {
    let (Op::Add, term, ranges) = parts(graph, reduce) else { return None };
    if graph.dtype(term).is_vector() || graph.dtype(term).is_bool() {
        return None;
    }
    ranges.iter().rev().find_map(|&range| {
        let rest = others(graph, &ranges, range)?;
        let mask = masked(graph, term).filter(|&(condition, ..)| graph.depends_on(condition, range));
        let value = mask.map_or(term, |(_, value, _)| value);
        let slope = slope(graph, value, range)?;
        let condition =
            mask.map(|(condition, _, is_negated)| if is_negated { negation(graph, condition) } else { condition });
        let (first, points) = interval(graph, range, condition)?;
        let start = substitute(graph, value, &[(range, first)])?;
        let total = series(graph, start, slope, points)?;
        Some(graph.reduce(Op::Add, total, &rest))
    })
}

/// How much `value` grows with each step of `range`, modulo its width.
fn slope(graph: &Graph, value: Id, range: Id) -> Option<i64> {
    if !graph.depends_on(value, range) {
        return Some(0);
    }
    let sum = graph.dtype(value).is_int().then(|| Linear::of(graph, value))?;
    sum.terms.iter().filter(|&&(term, _)| graph.depends_on(term, range)).try_fold(0i64, |slope, &(term, scale)| {
        let index = if graph.op(term) == Op::Cast { graph.sources(term)[0] } else { term };
        let stride = (graph.dtype(index) == DType::INDEX).then(|| Linear::of(graph, index))?.stride(graph, range)?;
        Some(slope.wrapping_add(stride.wrapping_mul(scale)))
    })
}

/// The first point of `range` where the condition holds, and the number of such points.
fn interval(graph: &mut Graph, range: Id, condition: Option<Id>) -> Option<(Id, Id)> {
    const SAFE: crate::uop::Bounds = crate::uop::Bounds::new(-(1 << 40), 1 << 40);
    let (mut first, mut end) = (graph.index(0), count(graph, range));
    let mut fixed = Sources::new();
    for condition in condition.map(|condition| conjuncts(graph, condition)).unwrap_or_default() {
        if !graph.depends_on(condition, range) {
            fixed.push(condition);
            continue;
        }
        let (test, holds) = match (graph.op(condition), graph.sources(condition)) {
            (Op::Ne, &[test, truth]) if graph.dtype(truth).is_bool() && graph.const_bits(truth) == Some(1) => {
                (test, false)
            }
            _ => (condition, true),
        };
        let (Op::Lt, &[a, b]) = (graph.op(test), graph.sources(test)) else { return None };
        let (a, b) = (Linear::widened(graph, a)?, Linear::widened(graph, b)?);
        let negative = if holds { a.plus(&b, -1)? } else { b.plus(&a, -1)?.offset(-1)? };
        let (stride, rest) = (negative.stride(graph, range)?, negative.without(range));
        if stride == 0 || !negative.bounds(graph).within(SAFE) {
            return None;
        }
        // stride * r + rest < 0
        let edge = if stride > 0 { rest.times(-1)?.offset(stride - 1)? } else { rest.offset(-stride)? }.index(graph);
        let edge = graph.apply_int(Op::FloorDiv, edge, stride.abs());
        if stride > 0 { end = minimum(graph, end, edge) } else { first = graph.apply(Op::Max, &[first, edge]) }
    }
    if !graph.bounds(count(graph, range)).within(SAFE) {
        return None;
    }
    let points = graph.apply(Op::Sub, &[end, first]);
    let (points, none) = (graph.apply_int(Op::Max, points, 0), graph.index(0));
    Some((first, conjunction(graph, fixed).map_or(points, |fixed| graph.apply(Op::Where, &[fixed, points, none]))))
}

/// The sum of `points` terms from `start` on.
fn series(graph: &mut Graph, start: Id, slope: i64, points: Id) -> Option<Id> {
    let (dtype, most) = (graph.dtype(start), graph.bounds(points).max());
    let times = graph.cast(points, dtype);
    let flat = graph.apply(Op::Mul, &[start, times]);
    if dtype.is_float() {
        let digits = if dtype.bytes() < 4 { 8 } else { 24 };
        let (none, zero) = (graph.index(0), graph.constant(dtype, 0));
        let (some, signed) = (graph.apply(Op::Lt, &[none, points]), graph.apply(Op::Add, &[flat, zero]));
        return (most <= 1 << digits).then(|| graph.apply(Op::Where, &[some, signed, zero]));
    }
    if slope == 0 {
        return Some(flat);
    }
    let less = (most < 1 << 31).then(|| graph.apply_int(Op::Add, points, -1))?;
    let pairs = graph.apply(Op::Mul, &[points, less]);
    let steps = graph.apply_int(Op::FloorDiv, pairs, 2);
    let steps = graph.cast(steps, dtype);
    let rise = graph.apply_int(Op::Mul, steps, slope);
    Some(graph.apply(Op::Add, &[flat, rise]))
}

/// One range for two of a reduction that only ever appear as `outer * count + inner`.
pub(super) fn join_ranges(graph: &mut Graph, reduce: Id) -> Option<Id> {
    let (fold, value, ranges) = parts(graph, reduce);
    let (outer, inner, joined, value) = crate::lower::loops::join_contiguous(graph, value, &ranges)?;
    let ranges: Sources = ranges
        .into_iter()
        .filter(|&range| range != outer)
        .map(|range| if range == inner { joined } else { range })
        .collect();
    Some(graph.reduce(fold, value, &ranges))
}

//! Constants, canonical sums and comparisons.

use super::Divider;
use crate::lower::analysis::{Facts, Linear, gcd};
use crate::uop::{DType, Graph, Id, Op, scalar};

/// The constant that a lanewise node always equals, by its sources or by its bounds.
pub(super) fn constant(graph: &mut Graph, id: Id) -> Option<Id> {
    match graph.bounds(id).value().filter(|_| !graph.dtype(id).is_float()) {
        Some(value) => Some(graph.int(graph.dtype(id), value)),
        None => evaluate(graph, id),
    }
}

/// The value of a lanewise node whose sources are constants.
pub(crate) fn evaluate(graph: &mut Graph, id: Id) -> Option<Id> {
    let (op, dtype, sources) = (graph.op(id), graph.dtype(id), graph.sources(id));
    let mut lanes = [0; 3];
    for (lane, &source) in lanes.iter_mut().zip(sources) {
        *lane = graph.const_bits(source)?;
    }
    let operand = graph.dtype(*sources.last()?);
    let bits = match op {
        Op::Splat | Op::Pick => lanes[0],
        Op::Bitcast if operand.lanes() == dtype.lanes() => scalar::wrap(dtype.scalar(), lanes[0]),
        _ => scalar::apply(op, dtype.scalar(), operand.scalar(), lanes)?,
    };
    Some(graph.constant(dtype, bits))
}

/// The canonical form of a sum. Data, unlike indices, is only rearranged where that saves work.
pub(super) fn canonical_sum(graph: &mut Graph, id: Id) -> Option<Id> {
    let dtype = graph.dtype(id);
    if !dtype.is_int() || dtype.is_vector() {
        return None;
    }
    let (mut sum, cost) = Linear::with_cost(graph, id);
    if let Some(joined) = (Divider { graph, facts: &Facts::default(), dtype }).recombine(&sum) {
        return Some(joined.build(graph, dtype));
    }
    let is_wanted = cost > 0 && if dtype == DType::INDEX { !is_built(graph, id, &mut sum) } else { sum.cost() < cost };
    is_wanted.then(|| sum.build(graph, dtype))
}

/// Whether an index is what [`Linear::build`] would make of its sum. Most are, and to look is cheaper than to build.
fn is_built(graph: &Graph, id: Id, sum: &mut Linear) -> bool {
    // The first source, if the second is this constant, or the node itself if the op would change nothing.
    let without = |id: Id, op: Op, number: i64, identity: i64| match *graph.sources(id) {
        _ if number == identity => Some(id),
        [a, b] if graph.op(id) == op && graph.const_bits(b) == Some(number as u64) => Some(a),
        _ => None,
    };
    sum.sort(graph);
    let Some((&(first, scale), later)) = sum.terms.split_first() else { return false };
    let Some(terms) = without(id, Op::Add, sum.constant, 0) else { return false };
    let head = later.iter().rev().try_fold(terms, |chain, &(term, scale)| {
        let (Op::Add, &[earlier, last]) = (graph.op(chain), graph.sources(chain)) else { return None };
        (without(last, Op::Mul, scale, 1)? == term).then_some(earlier)
    });
    head.and_then(|head| without(head, Op::Mul, scale, 1)) == Some(first)
}

/// `sum < 0` in its canonical form: `terms < c` or `c < terms`, with a positive leading coefficient.
pub(super) fn negative(graph: &mut Graph, facts: &Facts, mut sum: Linear) -> Option<Id> {
    let bounds = facts.bounds(graph, &sum);
    if bounds.max() < 0 || bounds.min() >= 0 {
        return Some(graph.boolean(bounds.max() < 0));
    }
    // Dividing keeps the sign, and drops terms that are too small to matter.
    sum.sort(graph);
    let mut factor = 0;
    for position in 0..sum.terms.len() {
        factor = gcd(factor, sum.terms[position].1);
        if factor < 2 {
            break;
        }
        let (high, low) = sum.split(factor);
        let [least, most] = [low.bounds(graph).min(), low.bounds(graph).max()].map(|end| end.div_euclid(factor.into()));
        if least == most {
            sum = high.offset(least.try_into().ok()?)?;
            break;
        }
    }
    // x // d + c < 0 is x + c * d < 0.
    let rises = sum.terms.first()?.1 > 0;
    if let &[(term, 1 | -1)] = sum.terms.as_slice()
        && let (Op::FloorDiv, &[x, divisor]) = (graph.op(term), graph.sources(term))
        && let Some(Ok(divisor @ 1..)) = graph.const_int(divisor).map(i64::try_from)
        && let Some(x) = Linear::exact(graph, x)
    {
        let (sign, edge) = if rises { (1, 0) } else { (-1, divisor - 1) };
        sum = x.times(sign)?.offset(sum.constant.checked_mul(divisor)?.checked_add(edge)?)?;
        sum.sort(graph);
    }
    let rises = sum.terms.first()?.1 > 0;
    let limit = if rises { sum.constant.checked_neg()? } else { sum.constant };
    let mut terms = Linear { terms: sum.terms, constant: 0 }.times(if rises { 1 } else { -1 })?;
    // Whether all terms are zero does not depend on their scales. Those of loops stay, as the strides of an index.
    let is_count =
        |&(term, scale): &(Id, i64)| scale > 0 && graph.bounds(term).min() == 0 && graph.open_ranges(term).is_empty();
    if limit == i64::from(rises) && terms.terms.iter().all(is_count) {
        terms.terms.iter_mut().for_each(|(_, scale)| *scale = 1);
    }
    let terms = terms.fits(graph, DType::INDEX).then(|| terms.index(graph))?;
    let limit = graph.index(limit);
    Some(graph.apply(Op::Lt, &if rises { [terms, limit] } else { [limit, terms] }))
}

/// `a - b`, exactly, where both are indices or are narrowed from indices alone.
fn difference(graph: &mut Graph, a: Id, b: Id) -> Option<Linear> {
    let narrowed = |graph: &Graph, side: Id| {
        let from_index = |term: Id| graph.op(term) == Op::Cast && graph.dtype(graph.sources(term)[0]) == DType::INDEX;
        Linear::of(graph, side).terms.iter().all(|&(term, _)| from_index(term))
    };
    let dtype = graph.dtype(a);
    if dtype != DType::INDEX && !(dtype.is_int() && !dtype.is_vector() && narrowed(graph, a) && narrowed(graph, b)) {
        return None;
    }
    let (a, b) = (Linear::widened(graph, a)?, Linear::widened(graph, b)?);
    a.plus(&b, -1)
}

pub(super) fn less(graph: &mut Graph, facts: &Facts, a: Id, b: Id) -> Option<Id> {
    let sum = difference(graph, a, b)?;
    negative(graph, facts, sum)
}

pub(super) fn not_less(graph: &mut Graph, a: Id, b: Id) -> Option<Id> {
    let sum = difference(graph, b, a)?.offset(-1)?;
    negative(graph, &Facts::default(), sum)
}

/// Decides `eq` or `ne` where the sides cancel, or can never meet.
pub(super) fn equality(graph: &mut Graph, id: Id, a: Id, b: Id) -> Option<Id> {
    let sum = difference(graph, a, b)?;
    let step = sum.terms.iter().fold(0, |step, &(_, coefficient)| gcd(step, coefficient));
    let never = !sum.bounds(graph).contains(0) || (step != 0 && sum.constant % step != 0);
    (never || sum.terms.is_empty()).then(|| graph.boolean(never == (graph.op(id) == Op::Ne)))
}

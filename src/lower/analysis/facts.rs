//! What a gate lets one assume, and the bounds that follow.

use smallvec::SmallVec;

use super::Linear;
use crate::uop::{Bounds, DType, Graph, Id, Op, Sources};

/// Conditions of one gate that are looked at.
const CONJUNCTS: usize = 32;
/// Sums that one question may try, which bounds its time.
const EFFORT: u32 = 200;

/// The conditions that are all true when `gate` is.
pub(crate) fn conjuncts(graph: &Graph, gate: Id) -> Sources {
    let (mut found, mut stack, mut opened) = (Sources::new(), Sources::from_slice(&[gate]), 0);
    while let Some(id) = stack.pop() {
        if graph.op(id) == Op::And && opened < CONJUNCTS {
            opened += 1;
            stack.extend(graph.sources(id).iter().rev().copied());
        } else if !found.contains(&id) && graph.const_bits(id) != Some(1) {
            found.push(id);
        }
    }
    found
}

/// The `and` of the conditions, in an order that depends on structure alone; `None` for no condition.
pub(crate) fn conjunction(graph: &mut Graph, conditions: impl IntoIterator<Item = Id>) -> Option<Id> {
    let mut all: Sources = conditions.into_iter().flat_map(|condition| conjuncts(graph, condition)).collect();
    all.sort_unstable_by_key(|&id| (graph.open_ranges(id).len(), graph.fingerprint(id)));
    all.dedup();
    let lanes = all.iter().map(|&id| graph.dtype(id).lanes()).max()?;
    all.into_iter().reduce(|a, b| {
        let (a, b) = (graph.splat(a, lanes), graph.splat(b, lanes));
        graph.apply(Op::And, &[a, b])
    })
}

/// The lesser of two integers.
pub(crate) fn minimum(graph: &mut Graph, a: Id, b: Id) -> Id {
    let (a, b) = (graph.apply_int(Op::Mul, a, -1), graph.apply_int(Op::Mul, b, -1));
    let greater = graph.apply(Op::Max, &[a, b]);
    graph.apply_int(Op::Mul, greater, -1)
}

/// Sums that are known not to be negative.
#[derive(Clone, Debug, Default)]
pub(crate) struct Facts(SmallVec<[Linear; 4]>);

impl Facts {
    /// What holds where a scalar gate is true.
    pub fn under(graph: &Graph, gate: Option<Id>) -> Self {
        let fact = |condition: Id| match (graph.op(condition), graph.sources(condition)) {
            (Op::Lt, &[a, b]) => Linear::exact(graph, b)?.plus(&Linear::exact(graph, a)?, -1)?.offset(-1),
            _ => None,
        };
        Self(gate.iter().flat_map(|&gate| conjuncts(graph, gate)).filter_map(fact).collect())
    }

    /// The same, with what each fact about a remainder says of its dividend; `None` if there is no such fact.
    pub fn of_dividends(&self, graph: &Graph) -> Option<Self> {
        let derive = |fact: &Linear| {
            let &(term, coefficient) = fact.terms.iter().find(|&&(term, _)| graph.op(term) == Op::FloorMod)?;
            let (dividend, divisor) = (graph.sources(term)[0], graph.const_int(graph.sources(term)[1])?);
            let dividend = Linear::exact(graph, dividend).filter(|_| divisor > 0)?;
            // x % c is x less a multiple of c, and the fact holds all the more with the most favourable one.
            let bounds = self.bounds(graph, &dividend);
            let edge = if coefficient > 0 { bounds.min() } else { bounds.max() };
            let remainder = dividend.offset((edge.rem_euclid(divisor) - edge).try_into().ok()?)?;
            fact.without(term).plus(&remainder, coefficient)
        };
        let derived: SmallVec<[Linear; 4]> = self.0.iter().filter_map(derive).collect();
        (!derived.is_empty()).then(|| Self(derived.into_iter().chain(self.0.iter().cloned()).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Bounds from the terms' own, and from up to two of the facts at a time.
    pub fn bounds(&self, graph: &Graph, sum: &Linear) -> Bounds {
        let plain = sum.bounds(graph);
        if self.is_empty() {
            return plain;
        }
        let least =
            |sum: &Linear| Search { graph, facts: self, effort: EFFORT, expands: false }.least(sum, i128::MAX, 2);
        let (min, max) = (least(sum), sum.times(-1).map_or(plain.max(), |negated| -least(&negated)));
        // Crossed bounds mean a gate that is never true.
        if min <= max { Bounds::new(min, max) } else { plain }
    }

    /// Whether the sum is never negative. This also uses the counts of ranges, and looks inside terms.
    pub fn proves(&self, graph: &Graph, sum: &Linear) -> bool {
        Search { graph, facts: self, effort: EFFORT, expands: true }.least(sum, 0, 7) >= 0
    }

    /// Whether the sum is never above `limit`.
    pub fn proves_at_most(&self, graph: &Graph, sum: &Linear, limit: i64) -> bool {
        Linear::constant(limit).plus(sum, -1).is_some_and(|slack| self.proves(graph, &slack))
    }
}

struct Search<'a> {
    graph: &'a Graph,
    facts: &'a Facts,
    effort: u32,
    expands: bool,
}

impl Search<'_> {
    /// A lower bound, improved until it reaches `goal` or nothing is left to try.
    fn least(&mut self, sum: &Linear, goal: i128, depth: u32) -> i128 {
        let mut best = sum.bounds(self.graph).min();
        if best >= goal || depth == 0 || self.effort == 0 {
            return best;
        }
        self.effort -= 1;
        for fact in &self.facts.0 {
            let mut scales: SmallVec<[i64; 4]> = (fact.terms.iter())
                .filter_map(|&(term, coefficient)| sum.coefficient(term).checked_div(coefficient))
                .filter(|&scale| scale > 0)
                .collect();
            scales.dedup();
            for rest in scales.into_iter().filter_map(|scale| sum.plus(fact, -scale)) {
                best = best.max(self.least(&rest, goal, depth - 1));
                if best >= goal {
                    return best;
                }
            }
        }
        for &(term, coefficient) in sum.terms.iter().filter(|_| self.expands).collect::<SmallVec<[_; 6]>>() {
            best = best.max(self.expand(sum, term, coefficient, goal, depth - 1).unwrap_or(best));
            if best >= goal {
                break;
            }
        }
        best
    }

    /// A lower bound found by replacing one term with something that is no better for the sum.
    fn expand(&mut self, sum: &Linear, term: Id, coefficient: i64, goal: i128, depth: u32) -> Option<i128> {
        let graph = self.graph;
        let rest = sum.without(term);
        let mut with = |value: &Linear| Some(self.least(&rest.plus(value, coefficient)?, goal, depth));
        match (graph.op(term), graph.sources(term)) {
            (Op::Range, &[count]) if coefficient < 0 && graph.const_bits(count).is_none() => {
                with(&Linear::exact(graph, count)?.offset(-1)?)
            }
            (Op::Max, &[a, b]) => {
                let first = with(&Linear::exact(graph, a)?)?;
                if (coefficient > 0) == (first >= goal) {
                    return (coefficient > 0).then_some(first);
                }
                let second = with(&Linear::exact(graph, b)?)?;
                Some(if coefficient > 0 { first.max(second) } else { first.min(second) })
            }
            (Op::FloorDiv, &[x, divisor]) if graph.dtype(x) == DType::INDEX => {
                let divisor = i64::try_from(graph.const_int(divisor)?).ok().filter(|&divisor| divisor > 0)?;
                let x = Linear::exact(graph, x)?;
                // divisor * (x // divisor) lies between x - divisor + 1 and x.
                let worst = if coefficient > 0 { x.offset(1 - divisor)? } else { x };
                let tight = Linear::default().plus(&worst, coefficient.signum())?;
                let scaled = rest.times(divisor)?.plus(&tight, coefficient.checked_abs()?)?;
                // Terms that are whole multiples of the quotient's own are rounded together with it.
                let (whole, others) = rest.split(coefficient.checked_abs()?);
                let (tight, others) = (tight.plus(&whole, divisor)?, others.bounds(graph).min());
                let (divisor, weight) = (i128::from(divisor), i128::from(coefficient.unsigned_abs()));
                let mut least_quotient = |sum: &Linear, goal: i128| {
                    let least = self.least(sum, (goal - 1).saturating_mul(divisor).saturating_add(1), depth);
                    -(-least).div_euclid(divisor)
                };
                // The quotient may reach the goal alone, or only with what it has in common with the other terms.

                let alone = least_quotient(&tight, -(others - goal).div_euclid(weight))
                    .checked_mul(weight)?
                    .checked_add(others)?;
                Some(if alone >= goal { alone } else { alone.max(least_quotient(&scaled, goal)) })
            }
            _ => None,
        }
    }
}

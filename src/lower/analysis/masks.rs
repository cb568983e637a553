//! Terms that count only where a condition holds.

use super::{Linear, conjunction, conjuncts};
use crate::uop::{DType, Graph, Id, Op, Sources, scalar};

/// Choices that are looked through.
const DEPTH: usize = 8;

/// What a reduction with this fold gives for no terms.
pub(crate) fn identity(graph: &mut Graph, fold: Op, dtype: DType) -> Id {
    graph.constant(dtype, scalar::identity(fold, dtype.scalar()))
}

/// A term as a value, and the conditions without which it is its fold's identity, however those were spelt.
#[derive(Clone)]
pub(crate) struct Masked {
    /// Outermost first.
    pub conditions: Sources,
    pub value: Id,
}

pub(crate) fn negation(graph: &mut Graph, condition: Id) -> Id {
    match (graph.op(condition), graph.sources(condition)) {
        (Op::Ne, &[inner, truth]) if graph.dtype(inner).is_bool() && graph.const_bits(truth) == Some(1) => inner,
        (Op::Or, &[a, b]) if [a, b].iter().all(|&side| graph.op(side) != Op::Or) => {
            let both = [a, b].map(|side| negation(graph, side));
            graph.apply(Op::And, &both)
        }
        (Op::Ne, &[a, b]) => graph.apply(Op::Eq, &[a, b]),
        (Op::Lt, &[a, b]) if graph.dtype(a).is_int() && graph.bounds(b).min() > graph.bounds(a).min() => {
            let last = graph.apply_int(Op::Add, b, -1);
            graph.apply(Op::Lt, &[last, a])
        }
        (Op::Lt, &[a, b]) if graph.dtype(a).is_int() && graph.bounds(a).max() < graph.bounds(b).max() => {
            let next = graph.apply_int(Op::Add, a, 1);
            graph.apply(Op::Lt, &[b, next])
        }
        _ => {
            let truth = graph.boolean(true);
            graph.apply(Op::Ne, &[condition, truth])
        }
    }
}

impl Masked {
    pub fn of(graph: &mut Graph, term: Id, fold: Op) -> Self {
        let (mut this, mut casts) = (Self { conditions: Sources::new(), value: term }, Vec::new());
        let mut value = term;
        for _ in 0..DEPTH {
            let (dtype, is_sum) = (graph.dtype(value), fold == Op::Add);
            let nothing = identity(graph, fold, dtype);
            let (condition, inner) = match (graph.op(value), graph.sources(value)) {
                _ if dtype.is_vector() => break,
                (Op::Where, &[condition, inner, other]) if other == nothing => (condition, inner),
                (Op::Where, &[condition, other, inner]) if other == nothing => (negation(graph, condition), inner),
                (Op::Load, &[memory, index, gate]) if is_sum => (gate, graph.apply(Op::Load, &[memory, index])),
                (Op::Cast, &[flag]) if is_sum && graph.dtype(flag).is_bool() => (flag, graph.int(dtype, 1)),
                // A float times zero is not always zero.
                (Op::Mul, &[a, b]) if is_sum && dtype.is_int() => {
                    let is_flag = |id: Id| graph.op(id) == Op::Cast && graph.dtype(graph.sources(id)[0]).is_bool();
                    let Some((flag, inner)) = [(a, b), (b, a)].into_iter().find(|pair| is_flag(pair.0)) else { break };
                    (graph.sources(flag)[0], inner)
                }
                (Op::Cast, &[inner]) if is_sum => {
                    casts.push(dtype);
                    value = inner;
                    continue;
                }
                _ => break,
            };
            let mut conditions = conjuncts(graph, condition);
            // A flag that is loaded under a gate is false without it.
            if let (Op::Load, &[memory, index, gate]) = (graph.op(condition), graph.sources(condition)) {
                conditions = conjuncts(graph, gate);
                conditions.push(graph.apply(Op::Load, &[memory, index]));
            }
            for mut condition in conditions {
                if let (Op::Ne, &[inner, truth]) = (graph.op(condition), graph.sources(condition))
                    && graph.dtype(inner).is_bool()
                    && graph.const_bits(truth) == Some(1)
                {
                    condition = negation(graph, inner);
                }
                this.conditions.extend((!this.conditions.contains(&condition)).then_some(condition));
            }
            (value, this.value) = (inner, casts.iter().rfold(inner, |value, &dtype| graph.cast(value, dtype)));
        }
        this
    }

    /// The term again. A choice goes inside a cast that widens, where matrix units can see that a factor is a half.
    pub fn build(&self, graph: &mut Graph, fold: Op) -> Id {
        let Some(condition) = conjunction(graph, self.conditions.iter().copied()) else { return self.value };
        let (dtype, first) = (graph.dtype(self.value), graph.sources(self.value).first().copied());
        let is_widened = |&inner: &Id| {
            let narrow = graph.dtype(inner);
            fold == Op::Add && graph.op(self.value) == Op::Cast && !narrow.is_bool() && narrow.bytes() < dtype.bytes()
        };
        let value = first.filter(is_widened).unwrap_or(self.value);
        let nothing = identity(graph, fold, graph.dtype(value));
        let chosen = graph.apply(Op::Where, &[condition, value, nothing]);
        graph.cast(chosen, dtype)
    }
}

/// The first of `ranges` that an equation between integers can be solved for, and its value there.
pub(crate) fn solved(graph: &mut Graph, equation: Id, ranges: &[Id]) -> Option<(Id, Linear)> {
    let (Op::Eq, &[a, b]) = (graph.op(equation), graph.sources(equation)) else { return None };
    let difference = Linear::widened(graph, a)?.plus(&Linear::widened(graph, b)?, -1)?;
    let range = *ranges.iter().find(|&&range| matches!(difference.stride(graph, range), Some(1 | -1)))?;
    Some((range, difference.without(range).times(-difference.coefficient(range))?))
}

//! Floor division and remainder of indices by a product of variables.

use crate::lower::analysis::{Linear, gcd};
use crate::uop::{Bounds, DType, Graph, Id, Op, Sources};

/// Products that one term is taken apart at.
const PRODUCTS: usize = 8;

/// `scale` times the factors, with no wrap-around.
#[derive(Clone)]
struct Monomial {
    scale: i64,
    factors: Sources,
}

impl Monomial {
    fn of(graph: &Graph, term: Id, scale: i64) -> Option<Self> {
        let (mut own, mut pending, mut reach) = (Self { scale, factors: Sources::new() }, vec![term], 0..PRODUCTS);
        let is_exact = |a, b| !Bounds::might_wrap(Op::Mul, DType::INDEX.scalar(), &[graph.bounds(a), graph.bounds(b)]);
        while let Some(id) = pending.pop() {
            match (graph.op(id), graph.sources(id), graph.const_int(id)) {
                (.., Some(number)) => own.scale = own.scale.checked_mul(number.try_into().ok()?)?,
                (Op::Mul, &[a, b], _) if is_exact(a, b) && reach.next().is_some() => pending.extend([b, a]),
                _ => own.factors.push(id),
            }
        }
        Some(own)
    }

    /// The quotient, if it is whole.
    fn over(&self, divisor: &Self) -> Option<Self> {
        let mut factors = self.factors.clone();
        for factor in &divisor.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        (self.scale.checked_rem(divisor.scale)? == 0).then(|| Self { scale: self.scale / divisor.scale, factors })
    }

    fn common(mut self, other: &Self) -> Self {
        let mut left = other.factors.clone();
        self.factors.retain(|own| left.iter().position(|factor| factor == own).map(|at| left.remove(at)).is_some());
        Self { scale: gcd(self.scale, other.scale), factors: self.factors }
    }
}

/// The sum of the terms, each divided by what it is a multiple of.
fn sum_over(graph: &mut Graph, terms: &[Monomial], divisor: &Monomial) -> Option<Linear> {
    terms.iter().try_fold(Linear::default(), |sum, term| {
        let Monomial { scale, factors } = term.over(divisor)?;
        let product = factors.into_iter().reduce(|product, factor| graph.apply(Op::Mul, &[product, factor]));
        sum.plus(&product.map_or(Linear::constant(1), Linear::term), scale)
    })
}

/// Takes out the terms that the divisor divides, and cancels what it has in common with all others.
pub(super) fn divided(graph: &mut Graph, op: Op, sum: &Linear, divisor: Id) -> Option<Linear> {
    (graph.dtype(divisor) == DType::INDEX && !graph.bounds(divisor).contains(0)).then_some(())?;
    let by = Monomial::of(graph, divisor, 1)?;
    let constant = (sum.constant != 0).then(|| Some(Monomial { scale: sum.constant, factors: Sources::new() }));
    let terms = sum.terms.iter().map(|&(term, scale)| Monomial::of(graph, term, scale)).chain(constant);
    let (whole, rest): (Vec<_>, Vec<_>) =
        terms.collect::<Option<Vec<_>>>()?.into_iter().partition(|term| term.over(&by).is_some());
    let one = Monomial { scale: 1, factors: Sources::new() };
    let common = if op == Op::FloorDiv { rest.iter().fold(by.clone(), Monomial::common) } else { one };
    if whole.is_empty() && common.scale == 1 && common.factors.is_empty() {
        return None;
    }
    let whole = if op == Op::FloorDiv { sum_over(graph, &whole, &by)? } else { Linear::default() };
    // Neither part of the new division may wrap, as the least index over -1 does.
    let is_safe =
        |graph: &Graph, sum: &Linear| sum.bounds(graph).within(Bounds::new(-i128::from(i64::MAX), i64::MAX.into()));
    let parts = [sum_over(graph, &rest, &common)?, sum_over(graph, &[by], &common)?];
    (parts.iter().all(|part| is_safe(graph, part))).then_some(())?;
    let parts = parts.map(|part| part.index(graph));
    whole.plus(&Linear::term(graph.apply(op, &parts)), 1)
}

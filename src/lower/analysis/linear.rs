//! Integer expressions as sums of scaled terms.

use smallvec::SmallVec;

use crate::uop::{Bounds, DType, Graph, Id, Op, scalar};

/// Nodes that one sum may span. A longer sum stays one opaque term, which keeps simplification linear in time.
const SPAN: usize = 64;

/// `constant + sum(coefficient * term)`. It equals the node that it was read from modulo the dtype's width, and
/// outright where [`Linear::fits`] holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Linear {
    /// Each term once, with a coefficient that is not 0.
    pub terms: SmallVec<[(Id, i64); 6]>,
    /// What is added to them.
    pub constant: i64,
}

impl Linear {
    /// A sum with no terms.
    pub fn constant(constant: i64) -> Self {
        Self { terms: SmallVec::new(), constant }
    }

    /// The node alone.
    pub fn term(id: Id) -> Self {
        Self { terms: smallvec::smallvec![(id, 1)], constant: 0 }
    }

    /// An integer node, through its additions and its multiplications by constants.
    pub fn of(graph: &Graph, id: Id) -> Self {
        Self::with_cost(graph, id).0
    }

    /// An integer node's exact value, through what cannot wrap and through casts that lose nothing. This reads the
    /// indices that lowering has narrowed.
    pub fn through_casts(graph: &Graph, id: Id) -> Self {
        let (mut sum, mut stack, mut reach) = (Self::default(), vec![(id, 1)], 0..SPAN);
        while let Some((node, scale)) = stack.pop() {
            let inner = match (graph.op(node), graph.sources(node)) {
                _ if reach.next().is_none() => None,
                (Op::Cast, &[source]) => Self::keeps_value(graph, node).then(|| Self::term(source)),
                _ => Self::exact(graph, node).filter(|inner| *inner != Self::term(node)),
            };
            match inner
                .and_then(|inner| inner.times(scale))
                .filter(|inner| inner.constant.checked_add(sum.constant).is_some())
            {
                Some(inner) => {
                    sum.constant += inner.constant;
                    stack.extend(inner.terms.into_iter().rev());
                }
                None => sum.add_term(node, scale),
            }
        }
        sum
    }

    /// Whether a node is a cast between integers that changes no value.
    pub fn keeps_value(graph: &Graph, id: Id) -> bool {
        let to = graph.dtype(id);
        let fits = |source: Id| graph.dtype(source).is_int() && graph.bounds(source).within(Bounds::of(to.scalar()));
        graph.op(id) == Op::Cast && to.is_int() && fits(graph.sources(id)[0])
    }

    /// The constant of a sum that is `term + constant`.
    pub fn shift_of(&self, term: Id) -> Option<i64> {
        (self.terms[..] == [(term, 1)]).then_some(self.constant)
    }

    /// Also counts the ops that were looked through.
    pub(crate) fn with_cost(graph: &Graph, id: Id) -> (Self, usize) {
        let (mut sum, mut ops) = (Self::default(), 0);
        let mut stack: SmallVec<[(Id, i64); 16]> = smallvec::smallvec![(id, 1)];
        let constant = |id: Id| graph.const_bits(id).map(|bits| bits as i64);
        while let Some((node, scale)) = stack.pop() {
            match (graph.op(node), graph.sources(node)) {
                (Op::Add, &[a, b]) => stack.extend([(a, scale), (b, scale)]),
                (Op::Sub, &[a, b]) => stack.extend([(a, scale), (b, scale.wrapping_neg())]),
                (Op::Neg, &[a]) => stack.push((a, scale.wrapping_neg())),
                (Op::Mul, &[a, b]) if constant(a).or(constant(b)).is_some() => {
                    let (term, factor) = if constant(b).is_some() { (a, b) } else { (b, a) };
                    stack.push((term, scale.wrapping_mul(constant(factor).unwrap_or(1))));
                }
                _ => {
                    match constant(node) {
                        Some(value) => sum.constant = sum.constant.wrapping_add(value.wrapping_mul(scale)),
                        None => sum.add_term(node, scale),
                    }
                    continue;
                }
            }
            ops += 1;
            if ops > SPAN {
                return (Self::term(id), 0);
            }
        }
        (sum, ops)
    }

    /// The sum, if no wrap-around separates it from the node.
    pub fn exact(graph: &Graph, id: Id) -> Option<Self> {
        let dtype = graph.dtype(id);
        (dtype.is_int() && !dtype.is_vector()).then(|| Self::of(graph, id)).filter(|sum| sum.fits(graph, dtype))
    }

    /// The exact value of any integer node as a sum of `index` terms, looking through casts that lose nothing.
    pub(crate) fn widened(graph: &mut Graph, id: Id) -> Option<Self> {
        let narrow = Self::exact(graph, id).filter(|sum| sum.fits(graph, DType::INDEX))?;
        if graph.dtype(id) == DType::INDEX {
            return Some(narrow);
        }
        let mut wide = Self::constant(narrow.constant);
        for (mut term, scale) in narrow.terms {
            if !graph.bounds(term).within(Bounds::of(DType::INDEX.scalar())) {
                return None;
            }
            while let (Op::Cast, &[inner]) = (graph.op(term), graph.sources(term))
                && graph.dtype(inner).is_int()
                && graph.bounds(inner) == graph.bounds(term)
                && graph.bounds(inner).within(Bounds::of(graph.dtype(term).scalar()))
            {
                term = inner;
            }
            let term = graph.cast(term, DType::INDEX);
            wide = wide.plus(&Self::exact(graph, term).unwrap_or_else(|| Self::term(term)), scale)?;
        }
        wide.fits(graph, DType::INDEX).then_some(wide)
    }

    fn add_term(&mut self, id: Id, scale: i64) {
        match self.terms.iter().position(|&(term, _)| term == id) {
            Some(at) if self.terms[at].1.wrapping_add(scale) == 0 => drop(self.terms.remove(at)),
            Some(at) => self.terms[at].1 = self.terms[at].1.wrapping_add(scale),
            None if scale != 0 => self.terms.push((id, scale)),
            None => {}
        }
    }

    /// `self + scale * other`; `None` if a coefficient overflows.
    pub fn plus(&self, other: &Linear, scale: i64) -> Option<Self> {
        let mut sum = self.clone();
        sum.constant = sum.constant.checked_add(other.constant.checked_mul(scale)?)?;
        for &(term, coefficient) in &other.terms {
            let added = coefficient.checked_mul(scale)?;
            sum.coefficient(term).checked_add(added)?;
            sum.add_term(term, added);
        }
        Some(sum)
    }

    /// `None` if a coefficient overflows.
    pub fn times(&self, scale: i64) -> Option<Self> {
        Self::default().plus(self, scale)
    }

    /// The sum plus a constant; `None` if that overflows.
    pub fn offset(mut self, by: i64) -> Option<Self> {
        self.constant = self.constant.checked_add(by)?;
        Some(self)
    }

    /// The coefficient of a term; 0 if it is none.
    pub fn coefficient(&self, id: Id) -> i64 {
        self.terms.iter().find(|&&(term, _)| term == id).map_or(0, |&(_, coefficient)| coefficient)
    }

    /// The sum less one of its terms.
    pub fn without(&self, id: Id) -> Self {
        Self { terms: self.terms.iter().copied().filter(|&(term, _)| term != id).collect(), constant: self.constant }
    }

    /// `(q, r)` with `self = divisor * q + r`: `q` takes the terms that divide, and `r`'s constant is below `divisor`.
    pub(crate) fn split(&self, divisor: i64) -> (Self, Self) {
        let mut quotient = Self::constant(self.constant.div_euclid(divisor));
        let mut rest = Self::constant(self.constant.rem_euclid(divisor));
        for &(term, coefficient) in &self.terms {
            match coefficient % divisor {
                0 => quotient.terms.push((term, coefficient / divisor)),
                _ => rest.terms.push((term, coefficient)),
            }
        }
        (quotient, rest)
    }

    /// How far the sum moves for each step of `range`; `None` if that is not constant.
    pub fn stride(&self, graph: &Graph, range: Id) -> Option<i64> {
        let hidden = self.terms.iter().any(|&(term, _)| term != range && graph.depends_on(term, range));
        (!hidden).then(|| self.coefficient(range))
    }

    /// What it lies within, given the bounds of its terms.
    pub fn bounds(&self, graph: &Graph) -> Bounds {
        let (mut min, mut max) = (i128::from(self.constant), i128::from(self.constant));
        for &(term, coefficient) in &self.terms {
            let bounds = graph.bounds(term);
            // Clamped far outside every dtype, yet far from overflowing a sum of terms.
            let [low, high] = [bounds.min(), bounds.max()].map(|end| end.saturating_mul(coefficient.into()));
            if low.unsigned_abs().max(high.unsigned_abs()) > 1 << 100 {
                return Bounds::new(-(1 << 110), 1 << 110);
            }
            min += low.min(high);
            max += low.max(high);
        }
        Bounds::new(min, max)
    }

    /// Whether it never leaves a dtype.
    pub fn fits(&self, graph: &Graph, dtype: DType) -> bool {
        self.bounds(graph).within(Bounds::of(dtype.scalar()))
    }

    /// Largest coefficient first, which is mostly outermost loop first. Node order plays no part.
    pub(crate) fn sort(&mut self, graph: &Graph) {
        self.terms.sort_unstable_by_key(|&(term, coefficient)| {
            (std::cmp::Reverse(coefficient.unsigned_abs()), graph.axis(term).map(|(id, _)| id), graph.fingerprint(term))
        });
    }

    /// The number of ops that [`Linear::build`] makes.
    pub(crate) fn cost(&self) -> usize {
        let parts = self.terms.len() + usize::from(self.constant != 0);
        parts.saturating_sub(1) + self.terms.iter().filter(|&&(_, coefficient)| coefficient != 1).count()
    }

    /// The canonical node: `a * 4 + b + 1`.
    pub fn build(mut self, graph: &mut Graph, dtype: DType) -> Id {
        self.sort(graph);
        let wrapped = |value: i64| scalar::wrap(dtype.scalar(), value as u64);
        let mut sum = None;
        for (term, coefficient) in self.terms {
            let part = match wrapped(coefficient) {
                0 => continue,
                1 => term,
                _ => graph.apply_int(Op::Mul, term, coefficient),
            };
            sum = Some(sum.map_or(part, |sum| graph.apply(Op::Add, &[sum, part])));
        }
        match sum {
            None => graph.int(dtype, self.constant),
            Some(sum) if wrapped(self.constant) == 0 => sum,
            Some(sum) => graph.apply_int(Op::Add, sum, self.constant),
        }
    }

    /// [`Linear::build`] as an `index`.
    pub fn index(self, graph: &mut Graph) -> Id {
        self.build(graph, DType::INDEX)
    }
}

pub(crate) fn gcd(a: i64, b: i64) -> i64 {
    num_integer::gcd(a.unsigned_abs(), b.unsigned_abs()).try_into().unwrap_or(1)
}

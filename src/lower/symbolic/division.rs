//! Floor division and remainder of sums.

use smallvec::SmallVec;

use super::products;
use crate::lower::analysis::{Facts, Linear, gcd};
use crate::uop::{Bounds, DType, Graph, Id, Op};

/// How often one fold may build on another.
const DEPTH: u32 = 8;

/// Folds divisions. Every sum that it is given or returns is exact.
pub(crate) struct Divider<'a> {
    pub graph: &'a mut Graph,
    pub facts: &'a Facts,
    pub dtype: DType,
}

impl Divider<'_> {
    /// A simpler form of a `floordiv` or `floormod` of these sources.
    pub fn fold(&mut self, op: Op, x: Id, divisor: Id) -> Option<Id> {
        let sum = Linear::exact(self.graph, x)?;
        let folded = match self.graph.const_int(divisor).map(i64::try_from) {
            Some(Ok(divisor @ 1..)) if op == Op::FloorDiv => self.quotient(&sum, divisor)?,
            Some(Ok(divisor @ 1..)) => self.remainder(&sum, divisor)?,
            Some(Ok(divisor @ ..-1)) if self.dtype == DType::INDEX => {
                let (sum, divisor) = (sum.times(-1)?, divisor.checked_neg()?);
                if op == Op::FloorDiv {
                    self.quotient(&sum, divisor)?
                } else {
                    self.remainder(&sum, divisor)?.times(-1)?
                }
            }
            Some(_) => return None,
            None => (self.by_variable(op, &sum, divisor))
                .or_else(|| self.by_bounds(op, &sum, [x, divisor]))
                .or_else(|| products::divided(self.graph, op, &sum, divisor))?,
        };
        Some(folded.build(self.graph, self.dtype))
    }

    pub fn quotient(&mut self, sum: &Linear, divisor: i64) -> Option<Linear> {
        self.quotient_at(sum, divisor, DEPTH)
    }

    pub fn remainder(&mut self, sum: &Linear, divisor: i64) -> Option<Linear> {
        self.remainder_at(sum, divisor, DEPTH)
    }

    /// The quotient, if it is the same for every value of the sum.
    fn fixed_quotient(&self, sum: &Linear, divisor: i64) -> Option<i64> {
        let bounds = self.facts.bounds(self.graph, sum);
        let [low, high] = [bounds.min(), bounds.max()].map(|end| end.div_euclid(divisor.into()));
        low.try_into().ok().filter(|_| low == high)
    }

    /// The remainder as a sum over the same terms, if it never wraps once multiples of the divisor are taken out.
    fn affine_remainder(&self, sum: &Linear, divisor: i64) -> Option<Linear> {
        let settle = |rest: Linear| rest.clone().offset(self.fixed_quotient(&rest, divisor)?.checked_mul(-divisor)?);
        let reduced = |residue: &dyn Fn(i64) -> i64| {
            let terms = sum.terms.iter().map(|&(term, coefficient)| (term, residue(coefficient)));
            Linear { terms: terms.filter(|&(_, coefficient)| coefficient != 0).collect(), constant: sum.constant }
        };
        let above = |coefficient: i64| coefficient.rem_euclid(divisor);
        let nearest =
            |coefficient: i64| above(coefficient) - if above(coefficient) > divisor / 2 { divisor } else { 0 };
        let mut tried: SmallVec<[Linear; 4]> = SmallVec::new();
        for rest in [sum.clone(), reduced(&|coefficient| coefficient % divisor), reduced(&above), reduced(&nearest)] {
            if !tried.contains(&rest) {
                if let Some(settled) = settle(rest.clone()) {
                    return Some(settled);
                }
                tried.push(rest);
            }
        }
        // Half the divisor is as near from below.
        let is_half = |coefficient: i64| divisor % 2 == 0 && above(coefficient) == divisor / 2;
        let lowest = |coefficient: i64| if is_half(coefficient) { -divisor / 2 } else { nearest(coefficient) };
        let has_half = || sum.terms.iter().any(|&(_, coefficient)| is_half(coefficient));
        self.through_two_points(&sum.split(divisor).1, divisor)
            .or_else(|| has_half().then(|| settle(reduced(&lowest)))?)
    }

    /// A term with two values makes any function of it a line.
    fn through_two_points(&self, rest: &Linear, divisor: i64) -> Option<Linear> {
        let &[(term, coefficient)] = rest.terms.as_slice() else { return None };
        let bounds = self.graph.bounds(term);
        let low = i64::try_from(bounds.min()).ok().filter(|_| bounds.max() == bounds.min() + 1)?;
        let at = |value: i128| {
            (value * i128::from(coefficient) + i128::from(rest.constant)).rem_euclid(divisor.into()) as i64
        };
        Linear::constant(at(bounds.min()))
            .plus(&Linear::term(term).offset(low.checked_neg()?)?, at(bounds.max()) - at(bounds.min()))
    }

    /// The proper factors that the divisor shares with coefficients, from the greatest down.
    fn shared_factors(sum: &Linear, divisor: i64) -> impl Iterator<Item = i64> + use<> {
        let mut factors: SmallVec<[i64; 8]> =
            sum.terms.iter().map(|&(_, coefficient)| gcd(coefficient, divisor)).collect();
        factors.push(factors.iter().copied().filter(|&factor| factor > 1).fold(divisor, gcd));
        factors.sort_unstable_by(|a, b| b.cmp(a));
        factors.dedup();
        factors.into_iter().filter(move |&factor| 1 < factor && factor < divisor)
    }

    /// `(factor, high, low)` with `sum = factor * high + low`, `0 <= low < factor` and `factor` dividing the divisor.
    fn common_factor(&self, sum: &Linear, divisor: i64) -> Option<(i64, Linear, Linear)> {
        Self::shared_factors(sum, divisor).find_map(|factor| {
            let (high, low) = sum.split(factor);
            let carry = self.fixed_quotient(&low, factor)?;
            Some((factor, high.offset(carry)?, low.offset(carry.checked_mul(-factor)?)?))
        })
    }

    /// The dividend and the positive constant divisor of a term with this op.
    fn parts(&self, term: Id, op: Op) -> Option<(Linear, i64)> {
        let &[x, divisor] = self.graph.sources(term) else { return None };
        let divisor = self.graph.const_int(divisor).filter(|_| self.graph.op(term) == op)?;
        Some((Linear::exact(self.graph, x)?, i64::try_from(divisor).ok().filter(|&divisor| divisor > 0)?))
    }

    fn opaque(&mut self, op: Op, sum: Linear, divisor: i64) -> Option<Linear> {
        let fits = sum.fits(self.graph, self.dtype) && Linear::constant(divisor).fits(self.graph, self.dtype);
        let x = fits.then(|| sum.build(self.graph, self.dtype))?;
        Some(Linear::term(self.graph.apply_int(op, x, divisor)))
    }

    fn quotient_at(&mut self, sum: &Linear, divisor: i64, depth: u32) -> Option<Linear> {
        if let Some(rest) = self.affine_remainder(sum, divisor) {
            return Some(sum.plus(&rest, -1)?.split(divisor).0);
        }
        let (whole, rest) = sum.split(divisor);
        let depth = depth.checked_sub(1)?;
        if let Some((factor, high, _)) = self.common_factor(&rest, divisor) {
            return whole.plus(&self.quotient_at(&high, divisor / factor, depth)?, 1);
        }
        // (x // a + y) // b = (x + y * a) // (a * b)
        for &(term, _) in rest.terms.iter().filter(|&&(_, coefficient)| coefficient == 1) {
            let Some((x, inner)) = self.parts(term, Op::FloorDiv) else { continue };
            let merged = x.plus(&rest.without(term), inner).zip(inner.checked_mul(divisor));
            if let Some(quotient) = merged.and_then(|(x, divisor)| self.quotient_at(&x, divisor, depth)) {
                return whole.plus(&quotient, 1);
            }
        }
        // x // (a * b) = (x // a) // b, where x // a is a sum.
        let step = Self::shared_factors(&rest, divisor)
            .find_map(|factor| Some((factor, self.affine_remainder(&rest, factor)?)));
        if let Some((factor, low)) = step {
            return whole.plus(&self.quotient_at(&rest.plus(&low, -1)?.split(factor).0, divisor / factor, depth)?, 1);
        }
        whole.plus(&self.opaque(Op::FloorDiv, rest, divisor)?, 1)
    }

    fn remainder_at(&mut self, sum: &Linear, divisor: i64, depth: u32) -> Option<Linear> {
        if let Some(rest) = self.affine_remainder(sum, divisor) {
            return Some(rest);
        }
        let mut rest = sum.split(divisor).1;
        rest.terms.iter_mut().for_each(|(_, coefficient)| *coefficient %= divisor);
        let depth = depth.checked_sub(1)?;
        // An inner remainder that only takes away multiples of the divisor changes nothing.
        for &(term, coefficient) in &rest.terms {
            let Some((x, inner)) = self.parts(term, Op::FloorMod) else { continue };
            if (i128::from(inner) * i128::from(coefficient)) % i128::from(divisor) == 0
                && let Some(folded) =
                    rest.without(term).plus(&x, coefficient).and_then(|x| self.remainder_at(&x, divisor, depth))
            {
                return Some(folded);
            }
        }
        match self.common_factor(&rest, divisor) {
            Some((factor, high, low)) => low.plus(&self.remainder_at(&high, divisor / factor, depth)?, factor),
            None => self.opaque(Op::FloorMod, rest, divisor),
        }
    }

    /// Divides `divisor * q + r` where `0 <= r < divisor` can be shown.
    fn by_variable(&mut self, op: Op, sum: &Linear, divisor: Id) -> Option<Linear> {
        let graph = &*self.graph;
        let divisor = Linear::exact(graph, divisor)?;
        let &(lead, lead_scale) = divisor.terms.first()?;
        let multiple = |x: Id| {
            let x = Linear::exact(graph, x)?;
            let times = x.coefficient(lead).checked_div(lead_scale)?;
            (x.plus(&divisor, times.checked_neg()?)? == Linear::default()).then_some(times)
        };
        let (mut quotient, mut rest) = (Linear::default(), sum.clone());
        for &(term, coefficient) in &sum.terms {
            let (Op::Mul, &[a, b]) = (graph.op(term), graph.sources(term)) else { continue };
            let wraps = Bounds::might_wrap(Op::Mul, self.dtype.scalar(), &[graph.bounds(a), graph.bounds(b)]);
            let factored = [(a, b), (b, a)].into_iter().find_map(|(x, other)| Some((multiple(x)?, other)));
            if let Some((times, other)) = factored.filter(|_| !wraps) {
                quotient = quotient.plus(&Linear::exact(graph, other)?, coefficient.checked_mul(times)?)?;
                rest = rest.without(term);
            }
        }
        let times = rest.coefficient(lead).checked_div(lead_scale)?;
        (quotient, rest) = (quotient.offset(times)?, rest.plus(&divisor, times.checked_neg()?)?);
        let below = self.facts.proves(graph, &rest) && self.facts.proves(graph, &divisor.plus(&rest, -1)?.offset(-1)?);
        below.then_some(if op == Op::FloorDiv { quotient } else { rest })
    }

    /// The remainder, where bounds leave the quotient one value.
    fn by_bounds(&self, op: Op, sum: &Linear, sources: [Id; 2]) -> Option<Linear> {
        let bounds = sources.map(|source| self.graph.bounds(source));
        let quotient =
            Bounds::of_op(Op::FloorDiv, self.dtype.scalar(), &bounds).value().filter(|_| op == Op::FloorMod)?;
        sum.plus(&Linear::exact(self.graph, sources[1])?, i64::try_from(-quotient).ok()?)
    }

    /// Joins `x % c` with a matching multiple of `x // c`, or of `x // c % d`, in a sum.
    pub fn recombine(&mut self, sum: &Linear) -> Option<Linear> {
        let is_division = |graph: &Graph, term: Id| matches!(graph.op(term), Op::FloorDiv | Op::FloorMod);
        let divisions =
            |graph: &Graph, sum: &Linear| sum.terms.iter().filter(|&&(term, _)| is_division(graph, term)).count();
        let before = divisions(self.graph, sum);
        if before < 2 {
            return None;
        }
        sum.terms.iter().find_map(|&(term, scale)| {
            let (x, divisor) = self.parts(term, Op::FloorMod)?;
            let (quotient, carried) = (self.quotient(&x, divisor)?, scale.checked_mul(-divisor)?);
            let joined = sum.without(term).plus(&x, scale)?.plus(&quotient, carried)?;
            if divisions(self.graph, &joined) + 2 <= before + divisions(self.graph, &x)
                && divisions(self.graph, &joined) < before
            {
                return Some(joined);
            }
            sum.terms.iter().filter(|&&(_, outer)| outer.checked_neg() == Some(carried)).find_map(|&(high, _)| {
                // A remainder may have lost the multiples of its divisor that the quotient still has.
                if let Some((whole, by)) = self.parts(high, Op::FloorDiv).filter(|(_, by)| by % divisor == 0) {
                    let whole = if by == divisor { whole } else { self.quotient(&whole, by / divisor)? };
                    (self.remainder(&whole, divisor)? == Linear::term(term)).then_some(())?;
                    let joined = sum.without(term).without(high).plus(&whole, scale)?;
                    return (by == divisor || divisions(self.graph, &joined) < before).then_some(joined);
                }
                let (dividend, count) = self.parts(high, Op::FloorMod)?;
                let mut x = x.clone();
                if self.remainder(&quotient, count)? != Linear::term(high) {
                    // What is added to the quotient can be added, as multiples of the divisor, to its dividend.
                    let added = dividend.plus(&quotient, -1).filter(|added| divisions(self.graph, added) == 0)?;
                    x = x.plus(&added, divisor)?;
                }
                let joined =
                    sum.without(term).without(high).plus(&self.remainder(&x, divisor.checked_mul(count)?)?, scale)?;
                (divisions(self.graph, &joined) < before).then_some(joined)
            })
        })
    }
}

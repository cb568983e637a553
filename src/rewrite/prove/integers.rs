//! Integer ops as SMT integers. Sums and products are wrapped only when something looks at their value.

use super::problem::{Lane, Problem};
use crate::uop::{Bounds, Op, Scalar};

pub(super) fn constant(value: i128) -> String {
    if value < 0 { format!("(- {})", value.unsigned_abs()) } else { value.to_string() }
}

pub(super) fn in_range(kind: Scalar, term: &str) -> String {
    format!("(<= {} {term} {})", constant(Bounds::of(kind).min()), constant(Bounds::of(kind).max()))
}

impl Problem {
    /// The lane's value within its type.
    pub(super) fn settled(&mut self, lane: &Lane, kind: Scalar) -> String {
        if !lane.may_wrap {
            return lane.term.clone();
        }
        let (term, fits) = (&lane.term, in_range(kind, &lane.term));
        self.once(format!("wrap {fits}"), |problem| {
            let (wrapped, turns) = (problem.unknown(kind).term, problem.declare("Int"));
            problem.assume(&format!("(= {wrapped} (- {term} (* {} {turns})))", 1u128 << kind.bits()));
            problem.assume(&format!("(=> {fits} (= {wrapped} {term}))"));
            wrapped
        })
    }

    /// The quotient, rounded down, and 0 for a divisor of 0. z3 does better with this than with its own `div`.
    fn floor_quotient(&mut self, a: &str, b: &str) -> String {
        self.once(format!("floor {a} {b}"), |problem| {
            let quotient = problem.declare("Int");
            let rest = format!("(- {a} (* {b} {quotient}))");
            let by_sign = format!("(ite (> {b} 0) (and (<= 0 {rest}) (< {rest} {b})) (and (< {b} {rest}) (<= {rest} 0)))");
            problem.assume(&format!("(ite (= {b} 0) (= {quotient} 0) {by_sign})"));
            quotient
        })
    }

    /// An op over unbounded integers.
    pub(super) fn exact_op(&mut self, op: Op, a: &str, b: &str) -> Option<String> {
        let plain = |name: &str| format!("({name} {a} {b})");
        Some(match op {
            Op::Add => plain("+"),
            Op::Sub => plain("-"),
            Op::Mul => plain("*"),
            Op::Lt => plain("<"),
            Op::Eq => plain("="),
            Op::Ne => plain("distinct"),
            Op::Neg => format!("(- {a})"),
            Op::Max => format!("(ite (< {a} {b}) {b} {a})"),
            Op::FloorDiv => self.floor_quotient(a, b),
            Op::CDiv => {
                let floor = self.floor_quotient(a, b);
                format!("(ite (and (< {floor} 0) (distinct {a} (* {b} {floor}))) (+ {floor} 1) {floor})")
            }
            Op::FloorMod => format!("(- {a} (* {b} {}))", self.exact_op(Op::FloorDiv, a, b)?),
            Op::CMod => format!("(- {a} (* {b} {}))", self.exact_op(Op::CDiv, a, b)?),
            _ => return None,
        })
    }

    pub(super) fn integer_op(&mut self, op: Op, operand: Scalar, sources: &[&Lane]) -> Option<Lane> {
        let is_modular = matches!(op, Op::Add | Op::Sub | Op::Mul | Op::Neg);
        let mut value = |lane: &Lane| if is_modular { lane.term.clone() } else { self.settled(lane, operand) };
        let (a, b) = (value(sources[0]), value(sources[sources.len() - 1]));
        let power = || b.parse::<u32>().ok().filter(|&count| count < operand.bits()).map(|count| constant(1 << count));
        let term = match op {
            Op::Cast => a,
            Op::Shl => self.exact_op(Op::Mul, &a, &power()?)?,
            Op::Shr => self.exact_op(Op::FloorDiv, &a, &power()?)?,
            _ => self.exact_op(op, &a, &b)?,
        };
        let may_wrap = is_modular || matches!(op, Op::Cast | Op::Shl) || operand.is_signed() && matches!(op, Op::CDiv | Op::FloorDiv);
        Some(Lane { term, bits: None, may_wrap })
    }
}

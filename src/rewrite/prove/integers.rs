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
            let by_sign =
                format!("(ite (> {b} 0) (and (<= 0 {rest}) (< {rest} {b})) (and (< {b} {rest}) (<= {rest} 0)))");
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

    /// A count outside the width acts as the width does.
    fn power_of_two(&mut self, count: &str, width: u32) -> String {
        if let Ok(count) = count.parse::<u32>() {
            return constant(1 << count.min(width));
        }
        let case = |rest, at: u32| format!("(ite (= {count} {at}) {} {rest})", constant(1 << at));
        self.define("Int", (0..width).fold(constant(1 << width), case))
    }

    /// Integers have no bits, so only this is known of the result: its sign, and that a low mask is a remainder.
    fn bitwise(&mut self, op: Op, kind: Scalar, a: &str, b: &str) -> String {
        self.once(format!("{op} {kind} {a} {b}"), |problem| {
            let result = problem.unknown(kind).term;
            problem.assume(&format!("(= (< {result} 0) ({op} (< {a} 0) (< {b} 0)))"));
            if op == Op::And {
                let masks: String = (0..kind.bits()).map(|at| format!(" (= {b} {})", (1u64 << at) - 1)).collect();
                let quotient = problem.floor_quotient(a, &format!("(+ {b} 1)"));
                problem.assume(&format!("(=> (or{masks}) (= {result} (- {a} (* (+ {b} 1) {quotient}))))"));
            }
            result
        })
    }

    pub(super) fn integer_op(&mut self, op: Op, operand: Scalar, sources: &[&Lane]) -> Option<Lane> {
        let is_modular = matches!(op, Op::Add | Op::Sub | Op::Mul | Op::Neg);
        let mut value = |lane: &Lane| if is_modular { lane.term.clone() } else { self.settled(lane, operand) };
        let (a, b) = (value(sources[0]), value(sources[sources.len() - 1]));
        let term = match op {
            Op::Cast => a,
            Op::Shl | Op::Shr => {
                let power = self.power_of_two(&b, operand.bits());
                self.exact_op(if op == Op::Shl { Op::Mul } else { Op::FloorDiv }, &a, &power)?
            }
            Op::And | Op::Or | Op::Xor => self.bitwise(op, operand, &a, &b),
            _ => self.exact_op(op, &a, &b)?,
        };
        let may_wrap = is_modular
            || matches!(op, Op::Cast | Op::Shl)
            || operand.is_signed() && matches!(op, Op::CDiv | Op::FloorDiv);
        Some(Lane { term, bits: None, may_wrap })
    }
}

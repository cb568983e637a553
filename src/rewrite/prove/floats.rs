//! Float ops as SMT's IEEE floats, and as reals for fast math.

use std::fmt::Write;

use super::bit_vectors;
use super::problem::{Floats, Lane, Problem, Theory};
use crate::uop::{Bounds, Op, Scalar};

/// The widths of the exponent and of the significand.
pub(super) fn format(kind: Scalar) -> &'static str {
    match kind {
        Scalar::F16 => "5 11",
        Scalar::BF16 => "8 8",
        Scalar::F32 => "8 24",
        _ => "11 53",
    }
}

pub(super) fn from_bits(kind: Scalar, bits: String) -> Lane {
    Lane { term: format!("((_ to_fp {}) {bits})", format(kind)), bits: Some(bits), may_wrap: false }
}

/// The exact value of a finite float.
pub(super) fn real(value: f64) -> Option<String> {
    let digits = format!("{:.1074}", value.abs());
    let magnitude = format!("{}0", digits.trim_end_matches('0'));
    value.is_finite().then(|| if value < 0.0 { format!("(- {magnitude})") } else { magnitude })
}

/// When an op on these reals has a value.
pub(super) fn domain(op: Op, a: &str, b: &str) -> String {
    match op {
        Op::Div => format!("(distinct {b} 0.0)"),
        Op::Recip => format!("(distinct {a} 0.0)"),
        Op::Sqrt => format!("(>= {a} 0.0)"),
        Op::Log2 => format!("(> {a} 0.0)"),
        Op::Pow => format!("(or (> {a} 0.0) (ite (= {a} 0.0) (>= {b} 0.0) (is_int {b})))"),
        _ => "true".into(),
    }
}

impl Problem {
    /// A function of which only this is known: equal arguments give equal results.
    fn opaque(&mut self, op: Op, kind: Scalar, arguments: &[&str]) -> String {
        self.opaque_over(op, kind, &vec![self.sort(kind); arguments.len()].join(" "), arguments)
    }

    fn opaque_over(&mut self, op: Op, kind: Scalar, sorts: &str, arguments: &[&str]) -> String {
        let sort = self.sort(kind);
        let signature: String = format!("{sorts}_{sort}_{}", kind.is_signed()).replace([' ', '(', ')'], "_");
        let name = format!("opaque_{op}_{signature}");
        self.once(name.clone(), |problem| {
            let _ = writeln!(problem.script, "(declare-fun {name} ({sorts}) {sort})");
            String::new()
        });
        format!("({name} {})", arguments.join(" "))
    }

    pub(super) fn float_op(&mut self, op: Op, kind: Scalar, operand: Scalar, sources: &[&Lane]) -> Option<Lane> {
        let terms: Vec<&str> = sources.iter().map(|lane| lane.term.as_str()).collect();
        let (a, b, all) = (terms[0], terms[terms.len() - 1], terms.join(" "));
        let one = self.constant(operand, crate::uop::scalar::from_int(operand, 1))?.term;
        let term = match op {
            _ if self.theory != Theory::BitVectors => return None,
            // Rounding to nearest treats both signs alike.
            Op::Mul | Op::Div if self.floats == Floats::Sketched => {
                let size = self.opaque(op, kind, &[&format!("(fp.abs {a})"), &format!("(fp.abs {b})")]);
                let size =
                    if op == Op::Div { format!("(ite (= (fp.abs {b}) {one}) (fp.abs {a}) {size})") } else { size };
                let signed = format!("(ite (xor (fp.isNegative {a}) (fp.isNegative {b})) (fp.neg {size}) {size})");
                format!("(ite (fp.isNaN {a}) {a} (ite (fp.isNaN {b}) {b} {signed}))")
            }
            // What a cast gives depends on the value of its source, and not on its type.
            Op::Cast if self.floats == Floats::Sketched && operand.is_int() => {
                let value = bit_vectors::resize(a, operand.bits(), 65, operand.is_signed());
                self.opaque_over(op, kind, "(_ BitVec 65)", &[&value])
            }
            Op::Cast if self.floats == Floats::Sketched && kind.is_int() => {
                let value = if operand == Scalar::F64 { a.into() } else { format!("((_ to_fp 11 53) RNE {a})") };
                self.opaque_over(op, kind, &self.sort(Scalar::F64), &[&value])
            }
            Op::Add | Op::Sub | Op::Mul | Op::Div | Op::Fma | Op::Sqrt => format!("(fp.{op} RNE {all})"),
            Op::Recip => format!("(fp.div RNE {one} {a})"),
            Op::Trunc => format!("(fp.roundToIntegral RTZ {a})"),
            Op::Lt | Op::Eq => format!("(fp.{op} {all})"),
            Op::Ne => format!("(not (fp.eq {all}))"),
            Op::Neg => {
                let sign = bit_vectors::constant(1 << (kind.bits() - 1), kind.bits());
                let bits = sources[0].bits.as_ref().map(|bits| format!("(bvxor {bits} {sign})"));
                return Some(Lane { term: format!("(fp.neg {a})"), bits, may_wrap: false });
            }
            Op::Max => {
                self.ties.push(format!("(and (fp.isZero {a}) (fp.isZero {b}))"));
                format!("(ite (or (fp.gt {a} {b}) (fp.isNaN {a})) {a} {b})")
            }
            Op::Cast if kind.is_float() => {
                format!("((_ to_fp{} {}) RNE {a})", if operand.is_unsigned() { "_unsigned" } else { "" }, format(kind))
            }
            Op::Cast => saturate(kind, a),
            // C fixes these results exactly.
            Op::Pow => format!("(ite (or (fp.isZero {b}) (= {a} {one})) {one} {})", self.opaque(op, kind, &terms)),
            _ => self.opaque(op, kind, &terms),
        };
        Some(term.into())
    }

    /// Outside its [`domain`], an op gives any value.
    pub(super) fn real_op(&mut self, op: Op, kind: Scalar, operand: Scalar, sources: &[&Lane]) -> Option<String> {
        let (a, b) = (sources[0].term.as_str(), sources[sources.len() - 1].term.as_str());
        Some(match op {
            Op::Cast if kind.is_float() && operand.is_float() => a.into(),
            Op::Cast if kind.is_float() && self.theory == Theory::Integers => {
                format!("(to_real {})", self.settled(sources[0], operand))
            }
            Op::Cast => return None,
            Op::Fma => format!("(+ (* {a} {}) {b})", sources[1].term),
            Op::Div => format!("(/ {a} {b})"),
            Op::Recip => format!("(/ 1.0 {a})"),
            Op::Trunc => format!("(to_real (ite (< {a} 0.0) (- (to_int (- {a}))) (to_int {a})))"),
            Op::Sqrt => self.root(a),
            Op::Pow if b == "0.50" => self.root(a),
            Op::Exp2 | Op::Log2 => {
                let (value, inverse) = (self.opaque(op, kind, &[a]), if op == Op::Exp2 { Op::Log2 } else { Op::Exp2 });
                let back = self.opaque(inverse, kind, &[&value]);
                let power = if op == Op::Exp2 { &value } else { a };
                self.assume(&format!("(=> {} (and (= {back} {a}) (> {power} 0.0)))", domain(op, a, b)));
                value
            }
            Op::Sin => self.opaque(op, kind, &[a]),
            Op::Pow => self.opaque(op, kind, &[a, b]),
            _ => self.exact_op(op, a, b)?,
        })
    }

    fn root(&mut self, square: &str) -> String {
        self.once(format!("root {square}"), |problem| {
            let root = problem.declare("Real");
            problem.assume(&format!("(=> (>= {square} 0.0) (and (>= {root} 0.0) (= (* {root} {root}) {square})))"));
            root
        })
    }
}

/// A float as an integer. Both limits are compared as `f64`, which holds every float and each power of two exactly.
fn saturate(kind: Scalar, float: &str) -> String {
    let (limits, width) = (Bounds::of(kind), kind.bits());
    let [least, past] = [limits.min(), limits.max() + 1]
        .map(|end| from_bits(Scalar::F64, bit_vectors::constant((end as f64).to_bits().into(), 64)).term);
    let [min, max, zero] = [limits.min(), limits.max(), 0].map(|value| bit_vectors::constant(value, width));
    let wide = format!("((_ to_fp 11 53) RNE {float})");
    let truncated = format!("((_ fp.to_{}bv {width}) RTZ {float})", if kind.is_signed() { 's' } else { 'u' });
    format!(
        "(ite (fp.isNaN {float}) {zero} (ite (fp.leq {wide} {least}) {min} (ite (fp.geq {wide} {past}) {max} {truncated})))"
    )
}

//! Integer ops as SMT bit-vectors.

use super::problem::{Lane, Problem, Theory};
use crate::uop::{Op, Scalar};

pub(super) fn constant(value: i128, width: u32) -> String {
    match width {
        ..128 => format!("(_ bv{} {width})", value as u128 & ((1 << width) - 1)),
        _ => resize(&format!("(_ bv{} 128)", value as u128), 128, width, true),
    }
}

pub(super) fn resize(term: &str, from: u32, to: u32, is_signed: bool) -> String {
    match to.checked_sub(from) {
        Some(0) => term.into(),
        Some(more) => format!("((_ {}_extend {more}) {term})", if is_signed { "sign" } else { "zero" }),
        None => format!("((_ extract {} 0) {term})", to - 1),
    }
}

pub(super) fn op(op: Op, result: Scalar, operand: Scalar, a: &str, b: &str) -> Option<String> {
    if op == Op::Cast {
        return Some(resize(a, operand.bits(), result.bits(), operand.is_signed()));
    }
    same_width_op(op, operand.bits(), operand.is_signed(), a, b)
}

pub(super) fn same_width_op(op: Op, width: u32, is_signed: bool, a: &str, b: &str) -> Option<String> {
    let zero = constant(0, width);
    let by_sign = |signed: &str, unsigned: &str| format!("({} {a} {b})", if is_signed { signed } else { unsigned });
    let plain = |name: &str| by_sign(name, name);
    Some(match op {
        Op::Add => plain("bvadd"),
        Op::Sub => plain("bvsub"),
        Op::Mul => plain("bvmul"),
        Op::And => plain("bvand"),
        Op::Or => plain("bvor"),
        Op::Xor => plain("bvxor"),
        Op::Eq => plain("="),
        Op::Ne => plain("distinct"),
        Op::Neg => format!("(bvneg {a})"),
        // SMT reads a count as unsigned, so a negative one shifts everything out, as it must.
        Op::Shl => plain("bvshl"),
        Op::Shr => by_sign("bvashr", "bvlshr"),
        Op::Lt => by_sign("bvslt", "bvult"),
        Op::Max => format!("(ite {} {b} {a})", by_sign("bvslt", "bvult")),
        Op::CMod => format!("(ite (= {b} {zero}) {a} {})", by_sign("bvsrem", "bvurem")),
        Op::FloorMod => format!("(ite (= {b} {zero}) {a} {})", by_sign("bvsmod", "bvurem")),
        Op::FloorDiv if is_signed => {
            let rounded_up =
                format!("(and (distinct (bvsrem {a} {b}) {zero}) (xor (bvslt {a} {zero}) (bvslt {b} {zero})))");
            format!(
                "(ite (= {b} {zero}) {zero} (bvsub (bvsdiv {a} {b}) (ite {rounded_up} {} {zero})))",
                constant(1, width)
            )
        }
        Op::CDiv | Op::FloorDiv => format!("(ite (= {b} {zero}) {zero} {})", by_sign("bvsdiv", "bvudiv")),
        _ => return None,
    })
}

impl Problem {
    pub(super) fn bitcast(&mut self, from: Scalar, to: Scalar, lanes: &[Lane]) -> Option<Vec<Lane>> {
        if from == to {
            return Some(lanes.to_vec());
        }
        if self.theory != Theory::BitVectors || self.over_reals() && (from.is_float() || to.is_float()) {
            return None;
        }
        let bits = |lane: &Lane| match &lane.bits {
            Some(bits) => bits.clone(),
            None if from.is_float() => format!("(fp.to_ieee_bv {})", lane.term),
            None if from == Scalar::Bool => format!("(ite {} #x01 #x00)", lane.term),
            None => lane.term.clone(),
        };
        let width = from.bits() * lanes.len() as u32;
        let whole = lanes.iter().map(bits).reduce(|low, high| format!("(concat {high} {low})"))?;
        let whole = self.define(&format!("(_ BitVec {width})"), whole);
        let lane = |low: u32| {
            let bits = format!("((_ extract {} {low}) {whole})", low + to.bits() - 1);
            if to.is_float() { super::floats::from_bits(to, bits) } else { bits.into() }
        };
        Some((0..width).step_by(to.bits() as usize).map(lane).collect())
    }
}

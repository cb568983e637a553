//! What each op computes on one lane.
//!
//! A lane is a `u64`. A signed integer is sign-extended, an unsigned one zero-extended, a `bool` is 0 or 1, and a
//! float is its own bits, zero-extended.

use half::{bf16, f16};

use super::{Op, Scalar, fp8};
use crate::float_mode::with_standard_floats;

/// The bits of an `f32` that TF32 keeps.
pub const TF32_BITS: u32 = 0xffff_e000;

/// The lane whose low bits these are.
pub fn wrap(scalar: Scalar, bits: u64) -> u64 {
    let unused = 64 - scalar.bits();
    match scalar {
        Scalar::Void => 0,
        Scalar::Bool => u64::from(bits as u8 != 0),
        _ if scalar.is_signed() => ((bits << unused) as i64 >> unused) as u64,
        _ => bits << unused >> unused,
    }
}

/// The value of an integer or `bool` lane.
#[inline]
pub fn to_int(scalar: Scalar, lane: u64) -> i128 {
    if scalar.is_signed() { (lane as i64).into() } else { lane.into() }
}

/// The value of a lane; exact for floats.
pub fn to_float(scalar: Scalar, lane: u64) -> f64 {
    match scalar {
        Scalar::F16 => f16::from_bits(lane as u16).to_f64(),
        Scalar::BF16 => bf16::from_bits(lane as u16).to_f64(),
        Scalar::F8E4M3 => fp8::from_e4m3(lane as u8),
        Scalar::F8E5M2 => fp8::from_e5m2(lane as u8),
        Scalar::F32 => f32::from_bits(lane as u32).into(),
        Scalar::F64 => f64::from_bits(lane),
        _ => to_int(scalar, lane) as f64,
    }
}

/// An integer cast to `scalar`.
pub fn from_int(scalar: Scalar, value: i128) -> u64 {
    match scalar {
        Scalar::Bool => u64::from(value != 0),
        Scalar::F64 => (value as f64).to_bits(),
        Scalar::F32 => (value as f32).to_bits().into(),
        _ if scalar.is_narrow_float() => {
            let nearest = value as f32;
            narrow(scalar, round_to_odd(nearest, (nearest as i128).unsigned_abs().cmp(&value.unsigned_abs())))
        }
        _ => wrap(scalar, value as u64),
    }
}

/// A float cast to `scalar`.
pub fn from_float(scalar: Scalar, value: f64) -> u64 {
    match scalar {
        Scalar::Void => 0,
        Scalar::Bool => u64::from(value != 0.0),
        Scalar::F64 => value.to_bits(),
        Scalar::F32 => (value as f32).to_bits().into(),
        _ if scalar.is_narrow_float() => {
            let nearest = value as f32;
            let order = f64::from(nearest).abs().partial_cmp(&value.abs());
            narrow(scalar, order.map_or(nearest, |order| round_to_odd(nearest, order)))
        }
        _ => {
            let limits = super::Bounds::of(scalar);
            (value as i128).clamp(limits.min(), limits.max()) as u64
        }
    }
}

/// Marks an inexact `f32` in its last bit, so that rounding it again gives what rounding the exact value once would.
fn round_to_odd(nearest: f32, magnitude_to_exact: std::cmp::Ordering) -> f32 {
    match magnitude_to_exact {
        std::cmp::Ordering::Equal => nearest,
        std::cmp::Ordering::Less => f32::from_bits(nearest.to_bits() | 1),
        std::cmp::Ordering::Greater => f32::from_bits((nearest.to_bits() - 1) | 1),
    }
}

fn narrow(scalar: Scalar, value: f32) -> u64 {
    match scalar {
        Scalar::F16 => f16::from_f32(value).to_bits().into(),
        Scalar::BF16 => bf16::from_f32(value).to_bits().into(),
        Scalar::F8E4M3 => fp8::to_e4m3(value).into(),
        _ => fp8::to_e5m2(value).into(),
    }
}

/// A lane cast from one type to another.
pub fn cast(from: Scalar, to: Scalar, lane: u64) -> u64 {
    match from {
        // It keeps even the bits of a NaN, as on every device.
        _ if from == to && from.is_float() => lane,
        _ if from.is_float() => from_float(to, to_float(from, lane)),
        _ => from_int(to, to_int(from, lane)),
    }
}

/// What a fold with `add`, `mul` or `max` starts from.
pub fn identity(fold: Op, scalar: Scalar) -> u64 {
    match fold {
        Op::Mul => from_int(scalar, 1),
        Op::Max => from_float(scalar, if scalar == Scalar::Bool { 0.0 } else { f64::NEG_INFINITY }),
        _ => 0,
    }
}

/// One lane of a lanewise op. `operand` is the type of its last source, and lanes past its arity are ignored.
/// `None` for an op that is not lanewise, or not defined on that type.
pub fn apply(op: Op, result: Scalar, operand: Scalar, lanes: [u64; 3]) -> Option<u64> {
    let apply = || apply_in_mode(op, result, operand, lanes);
    if result.is_float() || operand.is_float() { with_standard_floats(apply) } else { apply() }
}

/// [`apply`] for a caller that has set the floating-point mode, which takes about as long to check as an op takes.
pub(super) fn apply_in_mode(op: Op, result: Scalar, operand: Scalar, [a, b, c]: [u64; 3]) -> Option<u64> {
    match op {
        Op::Where => Some(if a != 0 { b } else { c }),
        Op::Cast => Some(cast(operand, result, a)),
        _ if operand.is_float() => apply_float(op, operand, [a, b, c]),
        _ => apply_int(op, operand, to_int(operand, a), to_int(operand, b)).map(|value| from_int(result, value)),
    }
}

fn apply_int(op: Op, scalar: Scalar, a: i128, b: i128) -> Option<i128> {
    let shift = if (0..scalar.bits().into()).contains(&b) { b as u32 } else { 64 };
    let floor_div = || a / b - i128::from(a % b != 0 && (a < 0) != (b < 0));
    Some(match op {
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a.wrapping_mul(b),
        Op::Neg => -a,
        Op::Max => a.max(b),
        Op::CDiv | Op::FloorDiv if b == 0 => 0,
        Op::CMod | Op::FloorMod if b == 0 => a,
        Op::CDiv => a / b,
        Op::CMod => a % b,
        Op::FloorDiv => floor_div(),
        Op::FloorMod => a - floor_div() * b,
        Op::And => a & b,
        Op::Or => a | b,
        Op::Xor => a ^ b,
        Op::Shl => a << shift,
        Op::Shr => a >> shift,
        Op::Lt => (a < b).into(),
        Op::Ne => (a != b).into(),
        Op::Eq => (a == b).into(),
        _ => return None,
    })
}

// `f64` has over twice the digits of each narrower type, so rounding its basic ops again changes nothing.
fn apply_float(op: Op, scalar: Scalar, lanes: [u64; 3]) -> Option<u64> {
    let (a, b) = (to_float(scalar, lanes[0]), to_float(scalar, lanes[1]));
    let value = match op {
        Op::Neg => return Some(lanes[0] ^ 1 << (scalar.bits() - 1)),
        Op::Lt => return Some((a < b).into()),
        Op::Ne => return Some((a != b).into()),
        Op::Eq => return Some((a == b).into()),
        Op::Max => return Some(if a > b || a.is_nan() { lanes[0] } else { lanes[1] }),
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::Recip => 1.0 / a,
        Op::Sqrt => a.sqrt(),
        Op::Trunc => a.trunc(),
        Op::Fma if scalar == Scalar::F64 => a.mul_add(b, to_float(scalar, lanes[2])),
        Op::Fma => sum_to_odd(a * b, to_float(scalar, lanes[2])),
        Op::Exp2 => a.exp2(),
        Op::Log2 => a.log2(),
        // Some builds of glibc are 9 ulp off for huge arguments.
        Op::Sin => libm::sin(a),
        // A C library may give NaN here for a signalling NaN.
        Op::Pow if a == 1.0 || b == 0.0 => 1.0,
        Op::Pow => a.powf(b),
        _ => return None,
    };
    Some(from_float(scalar, value))
}

/// `a + b` rounded to odd, which a narrower type can round again without error.
fn sum_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let from_b = sum - a;
    let lost = (a - (sum - from_b)) + (b - from_b);
    if !sum.is_finite() || lost == 0.0 {
        return sum;
    }
    f64::from_bits((sum.to_bits() - u64::from((lost < 0.0) != (sum < 0.0))) | 1)
}

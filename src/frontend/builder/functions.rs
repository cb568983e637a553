//! Functions of floats, written in the ops. `docs/builder.md` has their errors.
//!
//! Halves are computed in `f32` and rounded once. No formula needs a wider type than that, a fused multiply-add, or
//! the absence of one.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use super::{Tensor, Value};
use crate::error::ensure;
use crate::uop::DType;

/// `1 / (1 + x)` from 0 to 1, within 1e-5.
const INVERSE: [f64; 7] = [0.07440425, -0.3315192, 0.67891939, -0.90981433, 0.98739839, -0.99938354, 1.0];
/// Below this, `tanh(x)` is `x` in a half.
const TANH_LINEAR: f64 = 1.0 / 128.0;

/// What the formulas know of the type that they compute in.
pub(super) struct Format {
    /// The unsigned integer of its width.
    pub bits: DType,
    pub sign_mask: u64,
    pub exponent_mask: u64,
    pub epsilon: f64,
    pub least_normal: f64,
    pub greatest: f64,
    /// A few ulp under log2(e).
    under_log2_e: f64,
    /// ln 2 as a short part and the rest, and how many low bits a factor must lack to multiply the first exactly.
    ln_2: (f64, f64, u32),
    /// `(x - tanh(x)) / x^3` below [`TANH_SPLIT`] as a ratio of polynomials in `x * x`, from Lambert's continued fraction.
    tanh: [&'static [f64]; 2],
    /// A number of the highest binade that is all but a multiple of pi, with its cosine and sine.
    half_turns: [f64; 3],
}

const TANH_SPLIT: f64 = 0.75;
/// GELU is `x / (1 + 2^(x * p))`, where `p` is this polynomial in `x * x`.
const GELU: [f64; 2] = {
    let scale = -LOG2_E * SQRT_2 * FRAC_2_SQRT_PI;
    [0.044715 * scale, scale]
};

const SINGLE: Format = Format {
    bits: DType::U32,
    sign_mask: 1 << 31,
    exponent_mask: 0xff << 23,
    epsilon: f32::EPSILON as f64,
    least_normal: f32::MIN_POSITIVE as f64,
    greatest: f32::MAX as f64,
    under_log2_e: LOG2_E - 4.0 * f32::EPSILON as f64,
    ln_2: (355.0 / 512.0, LN_2 - 355.0 / 512.0, 9),
    tanh: [&[14.0, 315.0], &[15.0, 420.0, 945.0]],
    half_turns: [2.5229175724488532e38, -1.0, 4.624949951738393e-8],
};

const DOUBLE: Format = Format {
    bits: DType::U64,
    sign_mask: 1 << 63,
    exponent_mask: 0x7ff << 52,
    epsilon: f64::EPSILON,
    least_normal: f64::MIN_POSITIVE,
    greatest: f64::MAX,
    under_log2_e: LOG2_E - 4.0 * f64::EPSILON,
    ln_2: (1453635.0 / 2097152.0, (LN_2 - 1453635.0 / 2097152.0) + 2.3190468138462996e-17, 21),
    tanh: [&[44.0, 12870.0, 810810.0, 11486475.0], &[45.0, 13860.0, 945945.0, 16216200.0, 34459425.0]],
    half_turns: [1.241672507613542e308, 1.0, -2.586287505210448e-17],
};

impl Format {
    pub fn of(dtype: DType) -> &'static Self {
        if dtype == DType::F64 { &DOUBLE } else { &SINGLE }
    }
}

/// What a dtype is computed in: `f32` for a narrower float, and itself for any other.
pub(crate) fn working(dtype: DType) -> DType {
    if dtype.scalar().is_narrow_float() { DType::F32 } else { dtype }
}

/// What a sum over axes of at most these sizes is computed in, and the dtype of its result.
pub(super) fn sum_dtypes(dtype: DType, sizes: impl Iterator<Item = u64>) -> [DType; 2] {
    match dtype {
        DType::BOOL if sizes.fold(1, u64::saturating_mul) <= i32::MAX as u64 => [DType::I32; 2],
        DType::BOOL => [DType::I64; 2],
        _ => [working(dtype), dtype],
    }
}

macro_rules! functions {
    ($type:ident) => {
        impl $type<'_> {
            /// e to this power.
            #[track_caller]
            pub fn exp(self) -> Self {
                let (x, format) = self.widened("exp");
                let (high, low, spare_bits) = format.ln_2;
                // e^x is 2^t * e^r for any t. This one is short enough to give r exactly, and errs away from overflow.
                let t = (x * format.under_log2_e).bitcast(format.bits);
                let t = (t & (format.sign_mask | (format.sign_mask - (1 << spare_bits)))).bitcast(x.dtype());
                let r = x - t * high - t * low;
                let correction = (r * 0.5 + 1) * r + 1;
                // It is far from 1, or NaN, only where the power is 0, infinite or NaN anyway.
                (t.exp2() * correction.lt(2).select(correction, 1)).cast(self.dtype())
            }

            /// The natural logarithm.
            #[track_caller]
            pub fn ln(self) -> Self {
                (self.widened("ln").0.log2() * LN_2).cast(self.dtype())
            }

            /// The cosine.
            #[track_caller]
            pub fn cos(self) -> Self {
                // A shift by pi / 2 would round. sin(2x) / 2 sin(x) does not, but 2x must not overflow.
                let (x, format) = self.widened("cos");
                let ([shift, shift_cos, shift_sin], size) = (format.half_turns, x.magnitude());
                let is_huge = size.gt(format.greatest / 2.0);
                let x = is_huge.select(size - shift, size);
                let sin = x.sin();
                let cos = x.magnitude().lt(format.epsilon).select(1, (x + x).sin() / (sin + sin));
                is_huge.select(cos * shift_cos - sin * shift_sin, cos).maximum(-1).minimum(1).cast(self.dtype())
            }

            /// `1 / (1 + exp(-x))`.
            #[track_caller]
            pub fn sigmoid(self) -> Self {
                self.widened("sigmoid").0.logistic(self.dtype()).cast(self.dtype())
            }

            /// The sigmoid, as exactly as a result of this dtype needs it.
            #[track_caller]
            pub(super) fn logistic(self, result: DType) -> Self {
                let small =
                    if result.bytes() < 4 { (self.magnitude() * -LOG2_E).exp2() } else { (-self.magnitude()).exp() };
                self.lt(0).select(small, 1).over_one_plus(small, result)
            }

            /// `self / (1 + small)` for `small` from 0 to 1. A half needs no division, which a GPU takes long over.
            #[track_caller]
            fn over_one_plus(self, small: Self, result: DType) -> Self {
                if result.bytes() < 4 { self * small.polynomial(&INVERSE) } else { self / (small + 1) }
            }

            /// The hyperbolic tangent.
            #[track_caller]
            pub fn tanh(self) -> Self {
                let (x, format) = self.widened("tanh");
                let (size, [above, below]) = (x.magnitude(), format.tanh);
                let (is_near_zero, square, small) = (size.lt(TANH_SPLIT), x * x, (size * (-2.0 * LOG2_E)).exp2());
                if self.dtype().bytes() < 4 {
                    let ratio = (-small + 1).over_one_plus(small, self.dtype());
                    return size.lt(TANH_LINEAR).select(size, ratio).with_sign_of(x).cast(self.dtype());
                }
                // It is x, or 1, less a small ratio, whose errors then count for little.
                let above = is_near_zero.select(size * square * square.polynomial(above), small + small);
                let below = is_near_zero.select(square.polynomial(below), small + 1);
                let result = is_near_zero.select(size, 1) - above / below;
                result.with_sign_of(x).cast(self.dtype())
            }

            /// GELU, in the approximation by `tanh` that GPT-2 uses.
            #[track_caller]
            pub fn gelu(self) -> Self {
                // Below this limit the result is zero in every dtype.
                let x = self.widened("gelu").0.maximum(-32);
                let small = (x.magnitude() * (x * x).polynomial(&GELU)).exp2();
                x.lt(0).select(x * small, x).over_one_plus(small, self.dtype()).cast(self.dtype())
            }

            /// It in the type that a function of floats computes in.
            #[track_caller]
            pub(super) fn widened(self, function: &str) -> (Self, &'static Format) {
                let dtype = self.dtype();
                self.builder.make(function, |_| {
                    ensure!(dtype.is_float(), Invalid, "it takes floats, not {dtype}");
                    Ok(self.id)
                });
                (self.cast(working(dtype)), Format::of(dtype))
            }

            /// `abs` of an `f32` or `f64`, in one op.
            #[track_caller]
            pub(super) fn magnitude(self) -> Self {
                let format = Format::of(self.dtype());
                (self.bitcast(format.bits) & (format.sign_mask - 1)).bitcast(self.dtype())
            }

            /// The coefficients, two or more, start with the highest power's.
            #[track_caller]
            pub(super) fn polynomial(self, coefficients: &[f64]) -> Self {
                let mut sum = self * coefficients[0] + coefficients[1];
                for &coefficient in &coefficients[2..] {
                    sum = sum * self + coefficient;
                }
                sum
            }
        }
    };
}

functions!(Value);
functions!(Tensor);

//! The functions of floats that are built on those of `functions.rs`. `docs/builder.md` has their errors.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, PI};

use super::{Tensor, Value};
use crate::uop::DType;

/// `erf(x) / x` in `f32` up to [`ERF_END`], as the ratio of polynomials in `x * x` with the least relative error.
#[expect(clippy::approx_constant, reason = "the coefficients were fitted together")]
const ERF: [&[f64]; 2] = [
    &[2.0500859e-6, 0.00028488343, 0.0037656398, 0.052748796, 0.19040698, 1.1283791],
    &[3.8091737e-5, 0.0011625414, 0.014969262, 0.11410932, 0.5020765, 1.0],
];
/// Here that ratio has passed 1.
const ERF_END: f64 = 4.5;
/// `log2` of the normal distribution's share above `x`, for `f32`. It errs least where that share is large.
const NORMAL_TAIL: [f64; 9] = [
    -1.1511953e-6,
    1.9277837e-5,
    -9.299277e-5,
    -0.0003508096,
    0.0073203454,
    -0.052652985,
    -0.45916522,
    -1.151109,
    -1.0,
];
/// Past this, 1 is nothing beside a square, and the lesser of `exp(x)` and `exp(-x)` nothing beside the greater.
const FAR: [f64; 2] = [1e9, 20.0];

/// The first coefficients of a power series, the highest power's first: as many as `f32` or `f64` needs.
fn series(dtype: DType, [single, double]: [u32; 2], coefficient: impl Fn(u32) -> f64) -> Vec<f64> {
    (0..if dtype == DType::F64 { double } else { single }).rev().map(coefficient).collect()
}

macro_rules! special {
    ($type:ident) => {
        impl $type<'_> {
            /// `exp(x) - 1`, also near 0.
            #[track_caller]
            pub fn exp_m1(self) -> Self {
                let x = self.widened("exp_m1").0;
                let taylor =
                    series(x.dtype(), [11, 19], |power| (1..=power + 1).map(f64::from).product::<f64>().recip());
                x.magnitude().lt(1).select(x * x.polynomial(&taylor), x.exp() - 1).cast(self.dtype())
            }

            /// `ln(1 + x)`, also near 0.
            #[track_caller]
            pub fn ln_1p(self) -> Self {
                let x = self.widened("ln_1p").0;
                // The ratio undoes the rounding of the sum.
                let sum = x + 1;
                let is_plain = sum.eq(1) | x.eq(f64::INFINITY);
                is_plain.select(x, sum.ln() * (x / (sum - 1))).cast(self.dtype())
            }

            /// The error function.
            #[track_caller]
            pub fn erf(self) -> Self {
                let x = self.widened("erf").0;
                let at_most = |number: Self, end: f64| number.lt(end).select(number, end);
                let ratio = if x.dtype() == DType::F64 {
                    // All terms of this series are positive, so nothing cancels.
                    let square = at_most(x * x, 36.0);
                    let mut sum = square * 0.0;
                    for term in (1..100).rev() {
                        sum = (sum + 1) * square / (f64::from(term) + 0.5);
                    }
                    (sum + 1) * (-square).exp() * FRAC_2_SQRT_PI
                } else {
                    let square = at_most(x * x, ERF_END * ERF_END);
                    square.polynomial(ERF[0]) / square.polynomial(ERF[1])
                };
                (x * ratio).clamp(-1, 1).cast(self.dtype())
            }

            /// GELU as it is defined, by `erf`.
            #[track_caller]
            pub fn gelu_erf(self) -> Self {
                let x = self.widened("gelu_erf").0;
                if x.dtype() == DType::F64 {
                    return x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1);
                }
                // `1 + erf` would cancel below zero. Past 16 the tail is 0.
                let size = x.magnitude().lt(16).select(x.magnitude(), 16);
                (x.lt(0).select(0, x) - size * size.polynomial(&NORMAL_TAIL).exp2()).cast(self.dtype())
            }

            /// `x * sigmoid(x)`.
            #[track_caller]
            pub fn silu(self) -> Self {
                let x = self.widened("silu").0;
                (x * x.logistic(self.dtype())).cast(self.dtype())
            }

            /// `ln(1 + exp(x))`.
            #[track_caller]
            pub fn softplus(self) -> Self {
                let x = self.widened("softplus").0;
                (x.relu() + (-x.magnitude()).exp().ln_1p()).cast(self.dtype())
            }

            /// The tangent.
            #[track_caller]
            pub fn tan(self) -> Self {
                let x = self.widened("tan").0;
                (x.sin() / x.cos()).cast(self.dtype())
            }

            /// The inverse of `tan`.
            #[track_caller]
            pub fn atan(self) -> Self {
                let x = self.widened("atan").0;
                let is_steep = x.magnitude().gt(1);
                let slope = is_steep.select(x.magnitude().recip(), x.magnitude());
                // Twice the tangent of half the angle, for which the series is short.
                let twice = slope * (2.0 / ((slope * slope + 1).sqrt() + 1));
                let taylor = series(x.dtype(), [10, 21], |term| (-0.25f64).powi(term as i32) / f64::from(2 * term + 1));
                let angle = twice * (twice * twice).polynomial(&taylor);
                is_steep.select(FRAC_PI_2 - angle, angle).with_sign_of(x).cast(self.dtype())
            }

            /// The inverse of `sin`.
            #[track_caller]
            pub fn asin(self) -> Self {
                let x = self.widened("asin").0;
                (x / ((1.0 - x) * (x + 1)).sqrt()).atan().cast(self.dtype())
            }

            /// The inverse of `cos`.
            #[track_caller]
            pub fn acos(self) -> Self {
                let x = self.widened("acos").0;
                let angle = (((1.0 - x) * (x + 1)).sqrt() / x.magnitude()).atan();
                x.lt(0).select(PI - angle, angle).cast(self.dtype())
            }

            /// The hyperbolic sine.
            #[track_caller]
            pub fn sinh(self) -> Self {
                let x = self.widened("sinh").0;
                let less = x.magnitude().exp_m1();
                x.magnitude().unless_far((less + less / (less + 1)) * 0.5).with_sign_of(x).cast(self.dtype())
            }

            /// The hyperbolic cosine.
            #[track_caller]
            pub fn cosh(self) -> Self {
                let size = self.widened("cosh").0.magnitude();
                size.unless_far((size.exp() + size.exp().recip()) * 0.5).cast(self.dtype())
            }

            /// The inverse of `sinh`.
            #[track_caller]
            pub fn asinh(self) -> Self {
                let x = self.widened("asinh").0;
                let (size, square) = (x.magnitude(), x * x);
                let near = (size + square / ((square + 1).sqrt() + 1)).ln_1p();
                size.gt(FAR[0]).select(size.ln() + LN_2, near).with_sign_of(x).cast(self.dtype())
            }

            /// The inverse of `cosh`.
            #[track_caller]
            pub fn acosh(self) -> Self {
                let x = self.widened("acosh").0;
                let near = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).ln_1p();
                x.gt(FAR[0]).select(x.ln() + LN_2, near).cast(self.dtype())
            }

            /// The inverse of `tanh`.
            #[track_caller]
            pub fn atanh(self) -> Self {
                let x = self.widened("atanh").0;
                let size = x.magnitude();
                let result = ((size + size) / (1.0 - size)).ln_1p() * 0.5;
                size.gt(1).select(f64::NAN, result).with_sign_of(x).cast(self.dtype())
            }

            /// `near`, or for a large number half its `exp`, which is finite a little longer than the whole.
            #[track_caller]
            fn unless_far(self, near: Self) -> Self {
                let root = (self * 0.5).exp();
                self.gt(FAR[1]).select(root * 0.5 * root, near)
            }
        }
    };
}

special!(Value);
special!(Tensor);

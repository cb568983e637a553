//! Exact functions of numbers: roundings, signs, limits and remainders.

use super::{Operand, Tensor, Value};
use crate::uop::{DType, Op};

macro_rules! rounding {
    ($type:ident) => {
        impl<'b> $type<'b> {
            /// Rounded toward minus infinity.
            #[track_caller]
            pub fn floor(self) -> Self {
                let x = self.widened("floor").0;
                x.lt(x.trunc()).select(x.trunc() - 1, x.trunc()).cast(self.dtype())
            }

            /// Rounded toward infinity.
            #[track_caller]
            pub fn ceil(self) -> Self {
                let x = self.widened("ceil").0;
                x.gt(x.trunc()).select(x.trunc() + 1, x.trunc()).cast(self.dtype())
            }

            /// Rounded to the nearest integer, ties to even.
            #[track_caller]
            pub fn round(self) -> Self {
                let (x, format) = self.widened("round");
                // From this number on there are no fractions, so adding it rounds.
                let (size, whole) = (x.magnitude(), format.epsilon.recip());
                size.lt(whole).select(size + whole - whole, size).with_sign_of(x).cast(self.dtype())
            }

            /// Kept between two limits, of which `high` wins. NaN stays NaN.
            #[track_caller]
            pub fn clamp(self, low: impl Into<Operand<'b>>, high: impl Into<Operand<'b>>) -> Self {
                let (low, high) = (low.into(), high.into());
                let raised = if self.dtype().is_float() { self.lt(low).select(low, self) } else { self.maximum(low) };
                raised.gt(high).select(high, raised)
            }

            /// -1 or 1. Zeros and NaN stay as they are.
            #[track_caller]
            pub fn sign(self) -> Self {
                let positive = self.gt(0).select(1, self);
                if self.dtype().scalar().is_unsigned() { positive } else { self.lt(0).select(-1, positive) }
            }

            /// Whether it is NaN.
            #[track_caller]
            pub fn is_nan(self) -> Self {
                self.ne(self)
            }

            /// The exact remainder of floats, with this one's sign, as C's `fmod`.
            #[track_caller]
            pub fn fmod(self, divisor: Self) -> Self {
                let ((x, format), y) = (self.widened("fmod"), divisor.widened("fmod").0.magnitude());
                let (digits, binades) = (-format.epsilon.log2(), format.greatest.log2().floor());
                let span = if self.dtype() == DType::F16 { 40.0 } else { 2.0 * binades + digits };
                // A fused multiply-add leaves the exact remainder of a rounded quotient, which has that many digits less.
                let mut rest = x.magnitude();
                for _ in 0..(span / digits) as u32 + 2 {
                    let mut multiple = y;
                    for _ in 0..2 {
                        let is_far = rest.magnitude().gt(multiple * (binades - 8.0).exp2());
                        multiple = is_far.select(multiple * (binades - 8.0).exp2(), multiple);
                    }
                    let count = (rest / multiple).trunc();
                    let less = count.apply(Op::Fma, None, &[(-count).into(), multiple.into(), rest.into()]);
                    rest = count.eq(0).select(rest, less);
                }
                rest.lt(0).select(rest + y, rest).magnitude().with_sign_of(x).cast(self.dtype())
            }

            /// An `f32` or `f64` that is not negative, with the sign of another.
            #[track_caller]
            pub(crate) fn with_sign_of(self, other: Self) -> Self {
                let format = super::functions::Format::of(self.dtype());
                (self.bitcast(format.bits) | (other.bitcast(format.bits) & format.sign_mask)).bitcast(self.dtype())
            }
        }
    };
}

rounding!(Value);
rounding!(Tensor);

//! Means, softmax and norms, written in the other operations on tensors. Halves are computed in `f32`.

use std::f64::consts::LOG2_E;

use super::Tensor;
use super::functions::{Format, working};
use crate::uop::DType;

/// A norm scales each row so that its greatest magnitude is about this. Squares then neither overflow nor vanish.
const SCALED_TO: f64 = (1u64 << 32) as f64;

/// What [`Tensor::normalised`] gives, with halves as `f32`. The statistics keep their axes, of size 1.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Normalised<'b> {
    /// The tensor, less its mean if it is centred, times the scale.
    pub result: Tensor<'b>,
    /// The mean.
    pub mean: Tensor<'b>,
    /// The mean square, after centring.
    pub variance: Tensor<'b>,
    /// One over the root of the variance and epsilon.
    pub scale: Tensor<'b>,
}

impl<'b> Tensor<'b> {
    /// Normalised along any axes by the plain formula, as the layers of frameworks are, with the statistics. Squares can
    /// overflow here, unlike in [`Tensor::layer_norm`].
    #[track_caller]
    pub fn normalised(self, axes: &[isize], epsilon: f64, is_centred: bool) -> Normalised<'b> {
        let x = self.cast(working(self.dtype()));
        let mean = x.mean(axes).with_axes_of(x, axes);
        let centred = if is_centred { x - mean } else { x };
        let variance = (centred * centred).mean(axes).with_axes_of(x, axes);
        let scale = (variance + epsilon).sqrt().recip();
        Normalised { result: centred * scale, mean, variance, scale }
    }

    /// The mean along these axes, which are dropped. That of integers is rounded toward zero, and that of `bool` is the
    /// share of `true`, as `f32`.
    #[track_caller]
    pub fn mean(self, axes: &[isize]) -> Self {
        let [summed, result] = match self.dtype() {
            DType::BOOL => [DType::BOOL, DType::F32],
            dtype if dtype.is_int() && dtype.bytes() < 8 => [DType::I64, dtype],
            dtype => [working(dtype), dtype],
        };
        let mut count = self.builder.constant(DType::INDEX, 1);
        for &axis in axes {
            count = count * self.size(axis);
        }
        let divided = if summed.is_bool() { result } else { summed };
        (self.cast(summed).sum(axes).cast(divided) / count.cast(divided)).cast(result)
    }

    /// The first position of the greatest element along an axis, which is dropped, as `i32`. NaN counts as greatest.
    #[track_caller]
    pub fn argmax(self, axis: isize) -> Self {
        let size = self.size(axis).cast(DType::I32);
        let positions = self.builder.arange(self.size(axis)).cast(DType::I32).along(axis, self.rank());
        let is_greatest = self.eq(self.max(&[axis]).unsqueeze(axis)) | self.ne(self);
        -is_greatest.select(-positions, -size).max(&[axis])
    }

    /// The least element along these axes, which are dropped.
    #[track_caller]
    pub fn min(self, axes: &[isize]) -> Self {
        self.reversed_order().max(axes).reversed_order()
    }

    /// Like [`Tensor::argmax`], for the least element. NaN counts as least.
    #[track_caller]
    pub fn argmin(self, axis: isize) -> Self {
        self.reversed_order().argmax(axis)
    }

    /// Elements that compare the other way round. Doing it twice changes nothing.
    #[track_caller]
    pub fn reversed_order(self) -> Self {
        if self.dtype().is_float() { -self } else { !self }
    }

    /// The logarithm of the sum of `exp(x)` along these axes, which are dropped. It cannot overflow.
    #[track_caller]
    pub fn log_sum_exp(self, axes: &[isize]) -> Self {
        let (x, format) = self.widened("log_sum_exp");
        let greatest = x.max(axes).clamp(-format.greatest, format.greatest);
        ((x - greatest.with_axes_of(x, axes)).log_sum_exp_shifted(axes) + greatest).cast(self.dtype())
    }

    /// The same where no element is above 0. The terms that are 1 are counted apart, so that small ones are not lost.
    #[track_caller]
    fn log_sum_exp_shifted(self, axes: &[isize]) -> Self {
        let is_one = self.eq(0);
        let others = is_one.select(0, (self * LOG2_E).exp2()).sum(axes);
        (others + (is_one.cast(self.dtype()).sum(axes) - 1)).ln_1p()
    }

    /// A fold of `whole`, with the axes that it dropped as axes of size 1.
    #[track_caller]
    pub fn with_axes_of(self, whole: Self, axes: &[isize]) -> Self {
        let mut sizes = whole.shape();
        for at in axes.iter().filter_map(|&axis| whole.position("fold", axis)) {
            sizes[at] = self.builder.constant(DType::INDEX, 1);
        }
        self.reshape(sizes)
    }

    /// The logarithm of [`Tensor::softmax`], which stays finite where that is 0.
    #[track_caller]
    pub fn log_softmax(self, axis: isize) -> Self {
        let x = self.widened("log_softmax").0;
        let shifted = x - x.max(&[axis]).unsqueeze(axis);
        (shifted - shifted.log_sum_exp_shifted(&[axis]).unsqueeze(axis)).cast(self.dtype())
    }

    /// `exp(x)` over its sum along an axis, computed so that it cannot overflow.
    #[track_caller]
    pub fn softmax(self, axis: isize) -> Self {
        let x = self.widened("softmax").0;
        // The subtraction rounds as much as the product does, so `exp` would cost more and gain little.
        let powers = ((x - x.max(&[axis]).unsqueeze(axis)) * LOG2_E).exp2();
        (powers * powers.sum(&[axis]).unsqueeze(axis).recip()).cast(self.dtype())
    }

    /// Shifted and scaled to mean 0 and variance 1 along the last axis.
    #[track_caller]
    pub fn layer_norm(self, epsilon: f64) -> Self {
        let (mut x, epsilon) = self.in_range("layer_norm", epsilon);
        // Once its first element is subtracted, a row's mean is no greater than its spread, and rounds as finely.
        if self.max_shape().last() != Some(&0) {
            x = x - x.slice(-1, 0, 1);
        }
        (x - x.mean(&[-1]).unsqueeze(-1)).over_root_mean_square(epsilon).cast(self.dtype())
    }

    /// Scaled to a mean square of 1 along the last axis.
    #[track_caller]
    pub fn rms_norm(self, epsilon: f64) -> Self {
        let (x, epsilon) = self.in_range("rms_norm", epsilon);
        x.over_root_mean_square(epsilon).cast(self.dtype())
    }

    #[track_caller]
    fn over_root_mean_square(self, epsilon: Self) -> Self {
        self * ((self * self).mean(&[-1]) + epsilon).sqrt().recip().unsqueeze(-1)
    }

    /// Each row times a power of two that keeps its squares in range, and `epsilon` times the square of that.
    #[track_caller]
    fn in_range(self, norm: &str, epsilon: f64) -> (Self, Self) {
        let (x, format) = self.widened(norm);
        let unscaled = self.builder.full(x.dtype(), (), epsilon);
        if self.dtype() == DType::F16 {
            return (x, unscaled);
        }
        let Format { bits, exponent_mask, least_normal, greatest, .. } = *format;
        // Integers compare faster, as they have no NaN.
        let size = (x.bitcast(bits) & exponent_mask).max(&[-1]).bitcast(x.dtype());
        let size = size.maximum(epsilon.sqrt().max(least_normal * SCALED_TO)).minimum(greatest);
        // Inverting the exponent's bits gives about the reciprocal.
        let scale = (!size.bitcast(bits) & exponent_mask).bitcast(x.dtype()) * SCALED_TO;
        // A constant row needs some of it to be left.
        let least = if epsilon > 0.0 { least_normal } else { f64::NEG_INFINITY };
        (x * scale.unsqueeze(-1), (unscaled * scale * scale).maximum(least))
    }
}

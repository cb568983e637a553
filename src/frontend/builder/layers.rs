//! Products, convolutions and pooling, written in the other operations on tensors.

use super::functions::working;
use super::tensor::common_shape;
use super::{Operand, Operands, Tensor, Value};
use crate::error::ensure;
use crate::uop::tensor::{Shape, factors, shape};
use crate::uop::{Bounds, DType, Op};

/// How the window of a convolution or a pooling moves along each spatial axis. The default is a step of 1, and no
/// padding, dilation or groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window {
    stride: u32,
    padding: u32,
    dilation: u32,
    groups: u32,
}

impl Default for Window {
    fn default() -> Self {
        Self { stride: 1, padding: 0, dilation: 1, groups: 1 }
    }
}

impl Window {
    /// With windows this far apart.
    pub fn with_stride(self, stride: u32) -> Self {
        Self { stride, ..self }
    }

    /// With this many elements added on both sides.
    pub fn with_padding(self, padding: u32) -> Self {
        Self { padding, ..self }
    }

    /// With a window's elements this far apart.
    pub fn with_dilation(self, dilation: u32) -> Self {
        Self { dilation, ..self }
    }

    /// With a convolution's channels in this many groups that do not mix.
    pub fn with_groups(self, groups: u32) -> Self {
        Self { groups, ..self }
    }
}

impl<'b> Tensor<'b> {
    /// The matrix product, as NumPy's `@`: leading axes broadcast, and a vector counts as a row or a column.
    #[track_caller]
    pub fn matmul(self, other: Tensor<'b>) -> Self {
        let left = self.derive("matmul", |graph, left| {
            let other = Operand::from(other).node(self.builder, graph, DType::F32)?;
            let right = shape(graph, other);
            let [left_batch, right_batch] = [left, right].map(|shape| shape.len().saturating_sub(2));
            let fits = !left.is_empty()
                && left.last() == right.get(right_batch)
                && common_shape(graph, &left[..left_batch], &right[..right_batch]).is_ok();
            ensure!(fits, Invalid, "shapes {} and {} do not multiply", Shape(graph, left), Shape(graph, right));
            Ok(self.id)
        });
        match (left.rank(), other.rank()) {
            (_, 1) => left.contract(other, &[-1]),
            (1, _) => left.unsqueeze(-1).contract(other, &[-2]),
            _ => left.unsqueeze(-1).contract(other.unsqueeze(-3), &[-2]),
        }
    }

    /// Like [`Tensor::matmul`], with the factors converted to this dtype, which the sum and the result have too: `i32` for
    /// bytes, say, or `f32` for halves. The factors' own dtypes may differ.
    #[track_caller]
    pub fn matmul_as(self, other: Tensor<'b>, dtype: DType) -> Self {
        self.cast(dtype).matmul(other.cast(dtype))
    }

    /// The convolution of `[batch, channels, spatial...]` with `[outputs, channels / groups, window...]`, over any
    /// number of spatial axes.
    #[track_caller]
    pub fn conv(self, weight: Tensor<'b>, window: Window) -> Self {
        let input = self.derive("conv", |graph, input| {
            let weight = Operand::from(weight).node(self.builder, graph, DType::F32)?;
            let (filter, groups) = (shape(graph, weight), i128::from(window.groups));
            let fits = input.len() >= 3
                && input.len() == filter.len()
                && factors(graph, filter).1.is_empty()
                && graph.const_int(filter[0]).and_then(|outputs| outputs.checked_rem(groups)) == Some(0)
                && graph.const_int(filter[1]).map(|channels| channels * groups) == graph.const_int(input[1]);
            let (input, filter) = (Shape(graph, input), Shape(graph, filter));
            ensure!(fits, Invalid, "shapes {input} and {filter} do not convolve in {groups} groups");
            Ok(self.id)
        });
        let ([outputs, channels, sides @ ..], 3..) = (&weight.max_shape()[..], input.rank()) else { return input };
        let (groups, spatial) = (u64::from(window.groups), sides.len());
        let patches = input.windows(sides, window, self.builder.constant(self.dtype(), 0));
        let [batch, _, places @ ..] = &patches.shape().into_operands()[..] else { return patches };
        // The product has the axes: batch, group, output, channel, places..., window...
        let patches = patches.reshape([&[*batch, groups.into(), 1.into(), (*channels).into()], places].concat());
        let filter = weight.reshape([&[groups, outputs / groups, *channels], &vec![1; spatial][..], sides].concat());
        let summed: Vec<isize> = [3].into_iter().chain(-(spatial as isize)..0).collect();
        patches.contract(filter, &summed).reshape([&[*batch, (*outputs).into()], &places[..spatial]].concat())
    }

    /// The greatest element of each window of these sides, over the last axes.
    #[track_caller]
    pub fn max_pool(self, sides: &[u64], window: Window) -> Self {
        let dtype = self.dtype();
        let lowest: Operand<'b> =
            if dtype.is_float() { f64::NEG_INFINITY.into() } else { (Bounds::of(dtype.scalar()).min() as i64).into() };
        let within: Vec<isize> = (-(sides.len() as isize)..0).collect();
        self.windows(sides, window, self.builder.constant(dtype, lowest)).max(&within)
    }

    /// The sum of the products along these axes. Halves multiply and add in `f32`, and `bool` stays `bool`.
    #[track_caller]
    fn contract(self, other: Self, axes: &[isize]) -> Self {
        // Factors of two dtypes are left for the product to refuse.
        let wide = if self.dtype() == other.dtype() { working(self.dtype()) } else { return self * other };
        (self.cast(wide) * other.cast(wide)).fold("sum", Op::Add, axes).cast(self.dtype())
    }

    /// Each window over the last axes, with new last axes that run within one.
    #[track_caller]
    fn windows(mut self, sides: &[u64], window: Window, outside: Value<'b>) -> Self {
        // Each step adds an axis, so the next one to do is always as far from the end.
        let axis = -(sides.len() as isize);
        for &side in sides {
            self = self.pad(axis, window.padding, window.padding, outside).unfold(
                axis,
                side,
                window.stride,
                window.dilation,
            );
        }
        self
    }
}

//! Convolutions and pooling, written in the other operations on tensors.

use super::functions::working;
use super::{Operand, Operands, Tensor, Value};
use crate::error::ensure;
use crate::uop::tensor::{Shape, factors, shape};
use crate::uop::{DType, Op};

/// How the window of a convolution or a pooling moves along each spatial axis. The default is a step of 1, and no
/// padding, dilation or groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window {
    /// Any further axes move as the last does.
    axes: [Motion; Self::AXES],
    groups: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Motion {
    stride: u32,
    padding: [u32; 2],
    dilation: u32,
}

impl Default for Window {
    fn default() -> Self {
        Self { axes: [Motion { stride: 1, padding: [0; 2], dilation: 1 }; Self::AXES], groups: 1 }
    }
}

impl Window {
    /// The spatial axes that can each move in their own way.
    pub const AXES: usize = 6;

    /// With windows this far apart.
    pub fn with_stride(self, stride: u32) -> Self {
        self.with_strides(&[stride; Self::AXES])
    }

    /// With this many elements added on both sides.
    pub fn with_padding(self, padding: u32) -> Self {
        self.with_paddings(&[[padding; 2]; Self::AXES])
    }

    /// With a window's elements this far apart.
    pub fn with_dilation(self, dilation: u32) -> Self {
        self.with_dilations(&[dilation; Self::AXES])
    }

    /// With a stride for each spatial axis.
    pub fn with_strides(mut self, strides: &[u32]) -> Self {
        self.axes.iter_mut().zip(strides).for_each(|(axis, &stride)| axis.stride = stride);
        self
    }

    /// With this many elements added before and after each spatial axis.
    pub fn with_paddings(mut self, paddings: &[[u32; 2]]) -> Self {
        self.axes.iter_mut().zip(paddings).for_each(|(axis, &padding)| axis.padding = padding);
        self
    }

    /// With a dilation for each spatial axis.
    pub fn with_dilations(mut self, dilations: &[u32]) -> Self {
        self.axes.iter_mut().zip(dilations).for_each(|(axis, &dilation)| axis.dilation = dilation);
        self
    }

    /// With a convolution's channels in this many groups that do not mix.
    pub fn with_groups(self, groups: u32) -> Self {
        Self { groups, ..self }
    }

    /// The elements before and after each spatial axis.
    pub fn paddings(self) -> impl Iterator<Item = [u32; 2]> {
        self.axes.into_iter().map(|axis| axis.padding)
    }

    fn along(self, axis: usize) -> Motion {
        self.axes[axis.min(Self::AXES - 1)]
    }
}

impl<'b> Tensor<'b> {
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
        let patches = input.windows(sides, window, 0);
        let [batch, _, places @ ..] = &patches.shape().into_operands()[..] else { return patches };
        // The product has the axes: batch, group, output, channel, places..., window...
        let patches = patches.reshape([&[*batch, groups.into(), 1.into(), (*channels).into()], places].concat());
        let filter = weight.reshape([&[groups, outputs / groups, *channels], &vec![1; spatial][..], sides].concat());
        let summed: Vec<isize> = [3].into_iter().chain(-(spatial as isize)..0).collect();
        patches.contract(filter, &summed).reshape([&[*batch, (*outputs).into()], &places[..spatial]].concat())
    }

    /// The transposed convolution of `[batch, channels, spatial...]` with `[channels, outputs / groups, window...]`. The
    /// window's padding is cut off the result, and `extra` more elements are kept at the end of each spatial axis.
    #[track_caller]
    pub fn conv_transpose(self, weight: Tensor<'b>, window: Window, extra: &[u32]) -> Self {
        let rank = weight.rank();
        self.builder.make("conv_transpose", |_| {
            let most = Window::AXES;
            ensure!(rank <= most + 2, Limit, "it takes at most {most} spatial axes");
            Ok(self.id)
        });
        let filter = weight.unflatten(0, [i64::from(window.groups), -1]).transpose(1, 2).flatten(0, 1);
        let mut result = self.by_phases(filter, window, 0, Window::default().with_groups(window.groups));
        for (spatial, side) in weight.max_shape().into_iter().skip(2).enumerate() {
            let (Motion { stride, padding: [before, after], dilation }, axis) =
                (window.along(spatial), spatial as isize + 2);
            let end = (self.size(axis) - 1) * stride + span(side, dilation) + extra.get(spatial).copied().unwrap_or(0)
                - after;
            let before = self.builder.constant(DType::INDEX, -i64::from(before));
            result = result.pad_or_cut(axis, before, end - result.size(axis), 0);
        }
        result
    }

    /// All of a transposed convolution, from one spatial axis on. Results that are a stride apart have the same taps, so
    /// each such phase is a channel of a plain convolution, which `plain` describes up to that axis.
    #[track_caller]
    fn by_phases(mut self, filter: Self, window: Window, spatial: usize, mut plain: Window) -> Self {
        let (axis, Motion { mut stride, dilation, .. }) = (spatial as isize + 2, window.along(spatial));
        let Some(&side) =
            filter.max_shape().get(spatial + 2).filter(|&&side| side > 0 && stride > 0 && spatial < Window::AXES)
        else {
            return self.conv(filter, plain);
        };
        if dilation > 1 && stride > 1 {
            self = self.unsqueeze(axis + 1).pad(axis + 1, 0, stride - 1, 0).flatten(axis, axis + 1);
            stride = 1;
        }
        let (stride, most) = (u64::from(stride), side.div_ceil(stride.into()));
        let (taps, full) =
            (filter.pad(axis, 0, most * stride - side, 0).unflatten(axis, [most, stride]), side - (most - 1) * stride);
        let mut parts = Vec::new();
        // The later phases have a tap less, or none.
        for (first, phases, count) in [(0, full, most), (full, stride - full, most - 1)] {
            if phases > 0 && count > 0 {
                let own = taps
                    .slice(axis + 1, first, phases)
                    .slice(axis, 0, count)
                    .flip(axis)
                    .move_axis(axis + 1, 1)
                    .flatten(0, 1);
                let padding = [count, most].map(|taps| u32::try_from(span(taps, dilation) - 1).unwrap_or(u32::MAX));
                plain.axes[spatial] = Motion { stride: 1, padding, dilation };
                parts.push(self.by_phases(own, window, spatial + 1, plain).unflatten(1, (filter.size(0), phases)));
            }
        }
        let all = self.builder.concat(&parts, 2).pad(2, 0, if most == 1 { stride - full } else { 0 }, 0);
        all.move_axis(2, axis + 1).flatten(axis, axis + 1)
    }

    /// The greatest element of each window of these sides, over the last axes.
    #[track_caller]
    pub fn max_pool(self, sides: &[u64], window: Window) -> Self {
        let passes = passes(sides, window).into_iter();
        passes.fold(self, |x, (sides, window)| x.windows(&sides, window, x.identity(Op::Max)).max(&last_axes(&sides)))
    }

    /// For each window of [`Tensor::max_pool`], the least label of its greatest elements. Labels are integers that
    /// broadcast to this tensor, such as positions.
    #[track_caller]
    pub fn max_pool_labels(self, sides: &[u64], window: Window, labels: Self) -> Self {
        let (values, axes) = (self.windows(sides, window, self.identity(Op::Max)), last_axes(sides));
        let is_greatest = values.eq(self.max_pool(sides, window).with_axes_of(values, &axes)) | values.is_nan();
        let (labels, none) = (labels.reversed_order(), labels.identity(Op::Max));
        is_greatest.select(labels.windows(sides, window, none), none).max(&axes).reversed_order()
    }

    /// The sum of each window of these sides, over the last axes.
    #[track_caller]
    pub fn sum_pool(self, sides: &[u64], window: Window) -> Self {
        // Halves would be rounded between passes.
        let is_whole = self.dtype().scalar().is_narrow_float();
        let passes = if is_whole { vec![(sides.to_vec(), window)] } else { passes(sides, window) }.into_iter();
        passes.fold(self, |x, (sides, window)| x.windows(&sides, window, 0).sum(&last_axes(&sides)))
    }

    /// The mean of each window of these sides, over the last axes. Padding does not count.
    #[track_caller]
    pub fn average_pool(self, sides: &[u64], window: Window) -> Self {
        let (x, mut counts) = (self.cast(working(self.dtype())), self.builder.full(working(self.dtype()), (), 1));
        for (spatial, (axis, side)) in last_axes(sides).into_iter().zip(sides).enumerate() {
            let (motion, ones) = (window.along(spatial), self.builder.full(x.dtype(), [self.size(axis)], 1));
            counts = match motion.padding {
                [0, 0] => counts * *side,
                _ => counts * ones.sum_pool(&[*side], Window { axes: [motion; Window::AXES], ..window }).along(axis, 0),
            };
        }
        (x.sum_pool(sides, window) / counts).cast(self.dtype())
    }

    /// Each window over the last axes, with new last axes that run within one. Its padding has the value `outside`.
    #[track_caller]
    pub fn windows(mut self, sides: &[u64], window: Window, outside: impl Into<Operand<'b>>) -> Self {
        // Each step adds an axis, so the next one to do is always as far from the end.
        let (axis, outside) = (-(sides.len() as isize), outside.into());
        for (spatial, &side) in sides.iter().enumerate() {
            let Motion { stride, padding: [before, after], dilation } = window.along(spatial);
            self = self
                .pad(axis, before, after, outside)
                .at_least(axis, span(side, dilation))
                .unfold(axis, side, stride, dilation);
        }
        self
    }

    /// Like [`Tensor::pad`], but a margin that is negative for the examples takes elements away.
    #[track_caller]
    pub fn pad_or_cut(self, axis: isize, before: Value<'b>, after: Value<'b>, value: impl Into<Operand<'b>>) -> Self {
        let [added, taken] = [1, -1].map(|sign| [before, after].map(|margin| (margin * sign).maximum(0).to_size()));
        let padded = self.pad(axis, added[0], added[1], value);
        match taken.map(Value::known) {
            [Some(0), Some(0)] => padded,
            _ => padded.slice(axis, taken[0], (padded.size(axis) - taken[0] - taken[1]).to_size()),
        }
    }
}

/// The poolings that add up to one. Large windows that overlap take far fewer terms along one axis at a time.
fn passes(sides: &[u64], window: Window) -> Vec<(Vec<u64>, Window)> {
    const LARGE: u64 = 25;
    let overlaps = |(spatial, &side): (usize, &u64)| side > 2 * u64::from(window.along(spatial).stride);
    let is_large = sides.iter().fold(1u64, |terms, &side| terms.saturating_mul(side)) >= LARGE;
    if !(is_large && (2..=Window::AXES).contains(&sides.len()) && sides.iter().enumerate().all(overlaps)) {
        return vec![(sides.to_vec(), window)];
    }
    let along = |spatial: usize| {
        let (mut own, mut plain) = (vec![1; sides.len()], Window { groups: window.groups, ..Window::default() });
        (own[spatial], plain.axes[spatial]) = (sides[spatial], window.along(spatial));
        (own, plain)
    };
    (0..sides.len()).map(along).collect()
}

fn span(side: u64, dilation: u32) -> u64 {
    side.saturating_sub(1).saturating_mul(dilation.into()).saturating_add(1)
}

fn last_axes(sides: &[u64]) -> Vec<isize> {
    (-(sides.len() as isize)..0).collect()
}

//! Convolutions and pooling.

use super::Run::{Many, One};
use super::call::{axes_from, every_axis, plus, spread, wide};
use super::quantised::integer_conv_of;
use super::{Call, Operator, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::onnx::graph::required;

use crate::frontend::{Tensor, Window};
use crate::uop::DType;

pub(super) const CONV: &str = "auto_pad dilations group kernel_shape pads strides";
/// A batch, channels, and spatial axes.
pub(super) const RANKS: std::ops::RangeInclusive<usize> = 3..=2 + Window::AXES;

pub(super) static OPERATORS: &[Operator] = &[
    op("Conv", 3, CONV, One(conv)),
    op(
        "ConvTranspose",
        3,
        "auto_pad dilations group kernel_shape pads strides output_padding output_shape",
        One(conv_transpose),
    ),
    op("CausalConvWithState", 4, "activation dilation", Many(causal_conv)),
    op("MaxPool", 1, "auto_pad ceil_mode dilations kernel_shape pads strides storage_order", Many(max_pool)),
    op(
        "AveragePool",
        1,
        "auto_pad ceil_mode dilations kernel_shape pads strides count_include_pad",
        One(|call| average_pool(call, call.ranked(0, RANKS)?)),
    ),
    op("LpPool", 1, "auto_pad ceil_mode dilations kernel_shape pads strides p", One(lp_pool)),
    op("GlobalAveragePool", 1, "", One(|call| Ok(global(call.input(0)?, Tensor::mean)))),
    op("GlobalMaxPool", 1, "", One(|call| Ok(global(call.input(0)?, Tensor::max)))),
    op("GlobalLpPool", 1, "p", One(|call| norm(call, |powers| Ok(global(powers, Tensor::sum))))),
    op("MaxUnpool", 3, "kernel_shape pads strides", One(max_unpool)),
    op("Col2Im", 3, "dilations pads strides", One(columns_to_image)),
];

/// A window along each spatial axis.
pub(super) struct Geometry {
    pub sides: Vec<u64>,
    pub strides: Vec<u32>,
    pub dilations: Vec<u32>,
    pub pads: Vec<[u32; 2]>,
    pub groups: u32,
}

fn counts(call: &Call<'_, '_>, name: &str, length: usize, least: u32) -> Result<Vec<u32>> {
    let Some(given) = call.given_ints(name)?.filter(|given| !given.is_empty()) else { return Ok(vec![least; length]) };
    let count =
        |&number: &i64| i32::try_from(number).ok().filter(|&count| count >= least as i32).map(|count| count as u32);
    match given.iter().map(count).collect::<Option<Vec<u32>>>() {
        Some(counts) if counts.len() == length => Ok(counts),
        _ => bail!(Invalid, "attribute {name:?} must be {length} numbers from {least} to 2^31"),
    }
}

impl Geometry {
    /// As the attributes state it, for a window of these sides.
    pub fn stated(call: &Call<'_, '_>, sides: Vec<u64>) -> Result<Self> {
        let (rank, is_sound) = (sides.len(), sides.iter().all(|side| (1..1 << 31).contains(side)));
        ensure!(is_sound && (1..=Window::AXES).contains(&rank), Invalid, "a window cannot have the shape {sides:?}");
        let (strides, dilations) = (counts(call, "strides", rank, 1)?, counts(call, "dilations", rank, 1)?);
        let pads = counts(call, "pads", 2 * rank, 0)?;
        let pads = (0..rank).map(|axis| [pads[axis], pads[rank + axis]]).collect();
        Ok(Self { sides, strides, dilations, pads, groups: call.count("group", Some(1))? as u32 })
    }

    /// With the padding that `auto_pad` gives for this input.
    pub fn over(call: &Call<'_, '_>, x: Tensor<'_>, sides: Vec<u64>) -> Result<Self> {
        ensure!(
            sides.len() + 2 == x.rank(),
            Invalid,
            "a window of {sides:?} does not fit shape {:?}",
            x.example_shape()
        );
        let mut geometry = Self::stated(call, sides)?;
        let rule = auto_pad(call)?;
        for axis in (0..geometry.sides.len()).filter(|_| rule != "NOTSET") {
            let (stride, size) = (i64::from(geometry.strides[axis]), x.size(axis as isize + 2));
            let total =
                if rule == "VALID" { 0 } else { geometry.span(axis) - 1 - (size - 1).floor_mod(stride).fixed() };
            geometry.pads[axis] = halves(total.max(0), rule == "SAME_UPPER")?;
        }
        Ok(geometry)
    }

    fn of_pool(call: &Call<'_, '_>, x: Tensor<'_>) -> Result<Self> {
        let sides = required("kernel_shape", call.given_ints("kernel_shape")?)?;
        Self::over(call, x, sides.iter().map(|&side| side as u64).collect())
    }

    fn span(&self, axis: usize) -> i64 {
        (self.sides[axis] as i64 - 1) * i64::from(self.dilations[axis]) + 1
    }

    /// With more padding where `ceil_mode` keeps a last window that starts in time but ends too late.
    fn rounded_up(&self, call: &Call<'_, '_>, x: Tensor<'_>) -> Result<Window> {
        let mut pads = self.pads.clone();
        let rounds_up = call.flag("ceil_mode", false)? && auto_pad(call)? == "NOTSET";
        for (axis, [before, after]) in pads.iter_mut().enumerate().filter(|_| rounds_up) {
            let (size, stride) = (x.size(axis as isize + 2) + *before, i64::from(self.strides[axis]));
            let more = (self.span(axis) - (size + *after)).floor_mod(stride).fixed();
            // It would start `span` before the new end.
            *after += if i64::from(*after) + more < self.span(axis) { more as u32 } else { 0 };
        }
        Ok(self.window().with_paddings(&pads))
    }

    pub fn window(&self) -> Window {
        let window = Window::default().with_strides(&self.strides).with_dilations(&self.dilations);
        window.with_paddings(&self.pads).with_groups(self.groups)
    }
}

fn auto_pad(call: &Call<'_, '_>) -> Result<&'static str> {
    call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])
        .map(|rule| if rule.is_empty() { "NOTSET" } else { rule })
}

fn halves(total: i64, is_more_after: bool) -> Result<[u32; 2]> {
    let Ok(total) = u32::try_from(total) else { bail!(Limit, "a padding of {total} is past the limit of 2^32") };
    Ok(if is_more_after { [total / 2, total - total / 2] } else { [total - total / 2, total / 2] })
}

/// An input and its filter, with the sizes that a convolution needs as constants.
pub(super) fn operands<'b>(
    call: &Call<'_, 'b>,
    input: usize,
    filter: usize,
) -> Result<(Tensor<'b>, Tensor<'b>, Vec<u64>)> {
    let constant = |tensor: Tensor<'b>, axis: isize| tensor.fitted(axis, call.index(tensor.size(axis).fixed()));
    let (x, filter) = (constant(call.ranked(input, RANKS)?, 1), call.ranked(filter, RANKS)?);
    let filter = every_axis(filter).into_iter().fold(filter, constant);
    Ok((x, filter, filter.max_shape().into_iter().skip(2).collect()))
}

pub(super) fn with_bias<'b>(sums: Tensor<'b>, bias: Option<Tensor<'b>>) -> Tensor<'b> {
    plus(sums, bias.map(|bias| bias.along(1, sums.rank())))
}

fn conv<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, filter, sides) = operands(call, 0, 1)?;
    let geometry = Geometry::over(call, x, sides)?;
    let sums = integer_conv_of(call, &geometry).unwrap_or_else(|| wide(x).conv(wide(filter), geometry.window()));
    Ok(with_bias(sums, call.optional(2)).cast(x.dtype()))
}

fn conv_transpose<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, filter, sides) = operands(call, 0, 1)?;
    ensure!(
        x.rank() == filter.rank(),
        Invalid,
        "shapes {:?} and {:?} do not convolve",
        x.example_shape(),
        filter.example_shape()
    );
    let (rank, rule, mut geometry) = (sides.len(), auto_pad(call)?, Geometry::stated(call, sides)?);
    let (mut extra, wanted) =
        (counts(call, "output_padding", rank, 0)?, call.given_ints("output_shape")?.unwrap_or_default());
    for (axis, extra) in extra.iter_mut().enumerate() {
        let stride = i64::from(geometry.strides[axis]);
        let beyond = geometry.span(axis) + i64::from(*extra) - stride;
        let total = match (wanted.len() + axis).checked_sub(rank).filter(|_| wanted.len() >= rank) {
            Some(at) => (x.size(axis as isize + 2) * stride + beyond - wanted[at]).fixed(),
            None if rule.starts_with("SAME") => beyond.max(0),
            None => continue,
        };
        *extra = extra.saturating_add(halves(total.saturating_neg().max(0), true)?.iter().sum());
        geometry.pads[axis] = halves(total.max(0), rule == "SAME_UPPER")?;
    }
    Ok(with_bias(wide(x).conv_transpose(wide(filter), geometry.window(), &extra), call.optional(2)).cast(x.dtype()))
}

fn causal_conv<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let ((x, filter, sides), dilation) = (operands(call, 0, 1)?, call.count("dilation", Some(1))?);
    let &[side @ 1..0x8000_0000] = &sides[..] else {
        bail!(Invalid, "a filter cannot have the shape {:?}", filter.example_shape())
    };
    let history = (side - 1) * dilation as u64;
    let all = call
        .optional(3)
        .map_or_else(|| x.pad(2, history, 0, 0), |past| past.fitted(2, call.index(history)).concat(x, 2));
    let window = Window::default().with_dilation(dilation as u32).with_groups(x.size(1).fixed() as u32);
    let sums =
        if x.size(2).is(0) { wide(x) } else { with_bias(wide(all).conv(wide(filter), window), call.optional(2)) };
    let result = if call.choice("activation", &["none", "silu", "swish"])? == "none" { sums } else { sums.silu() };
    Ok(vec![result.cast(x.dtype()), all.slice(2, x.size(2), history)])
}

fn max_pool<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let x = call.ranked(0, RANKS)?;
    let geometry = Geometry::of_pool(call, x)?;
    let (sides, window) = (&geometry.sides, geometry.rounded_up(call, x)?);
    let mut results = vec![x.max_pool(sides, window)];
    if call.wants(1) {
        let zero = call.builder.full(DType::INDEX, (), 0);
        let flat = |axes: Vec<isize>| axes.into_iter().fold(zero, |flat, axis| flat * x.size(axis) + x.positions(axis));
        let mut places = x.max_pool_labels(sides, window, flat(every_axis(x)));
        if call.flag("storage_order", false)? {
            let by_columns = [0, 1].into_iter().chain(axes_from(2, x).into_iter().rev());
            places = flat(by_columns.collect()).flatten(0, -1).gather(0, places);
        }
        results.push(places.cast(DType::I64));
    }
    Ok(results)
}

pub(super) fn average_pool<'b>(call: &Call<'_, 'b>, mut x: Tensor<'b>) -> Result<Tensor<'b>> {
    let mut geometry = Geometry::of_pool(call, x)?;
    let mut window = geometry.rounded_up(call, x)?;
    // What `ceil_mode` adds does not count in ONNX Runtime and PyTorch, whose models need that. It does in ONNX's own
    // runner, which so decides for the dilated windows that PyTorch lacks.
    if geometry.dilations.iter().any(|&dilation| dilation > 1) {
        geometry.pads = window.paddings().take(geometry.sides.len()).collect();
    }
    if call.flag("count_include_pad", false)? {
        let more: Vec<[u32; 2]> =
            window.paddings().zip(&geometry.pads).map(|(all, stated)| [0, all[1] - stated[1]]).collect();
        for (axis, [before, after]) in (2..).zip(std::mem::take(&mut geometry.pads)) {
            x = x.pad(axis, before, after, 0);
        }
        window = window.with_paddings(&more);
    }
    Ok(x.average_pool(&geometry.sides, window))
}

/// The norm of order `p`, where `sum` adds the powers.
fn norm<'b>(call: &Call<'_, 'b>, sum: impl FnOnce(Tensor<'b>) -> Result<Tensor<'b>>) -> Result<Tensor<'b>> {
    let (input, order) = (call.input(0)?, call.count("p", Some(2))? as f64);
    let sums = sum(wide(input).abs().pow(order))?;
    Ok(if order == 2.0 { sums.sqrt() } else { sums.pow(order.recip()) }.cast(input.dtype()))
}

fn lp_pool<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    norm(call, |x| {
        Geometry::of_pool(call, x).and_then(|geometry| Ok(x.sum_pool(&geometry.sides, geometry.rounded_up(call, x)?)))
    })
}

pub(super) fn global<'b>(x: Tensor<'b>, fold: fn(Tensor<'b>, &[isize]) -> Tensor<'b>) -> Tensor<'b> {
    fold(x, &axes_from(2, x)).with_axes_of(x, &axes_from(2, x))
}

fn max_unpool<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, indices) = (call.ranked(0, RANKS)?, call.input(1)?);
    let (geometry, mut sizes) = (Geometry::of_pool(call, x)?, x.shape());
    for (axis, size) in sizes[2..].iter_mut().enumerate() {
        let [before, after] = geometry.pads[axis];
        *size = call.size((*size - 1) * geometry.strides[axis] + geometry.span(axis) - before - after)?;
    }
    if call.has(2) {
        sizes = call.sizes(2)?;
    }
    let (count, flat) = (call.builder.product(&sizes), |tensor: Tensor<'b>| spread(tensor, &x.shape()).flatten(0, -1));
    Ok(call.builder.full(x.dtype(), [count], 0).scatter(0, call.wrapped(flat(indices), count)?, flat(x)).reshape(sizes))
}

fn columns_to_image<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, image) = (call.ranked(0, 3..=3)?, call.sizes(1)?);
    let geometry = Geometry::stated(call, call.ints(2)?.into_iter().map(|side| side as u64).collect())?;
    let (rank, count) = (geometry.sides.len() as isize, call.builder.product(&image));
    ensure!(image.len() == geometry.sides.len(), Invalid, "its image and its blocks differ in rank");
    let places = call.builder.arange(count).reshape(&image[..]).windows(&geometry.sides, geometry.window(), -1);
    let places = places.flatten(rank, -1).flatten(0, rank - 1).transpose(0, 1);
    let columns = x.unflatten(1, [call.index(-1), places.size(0)]).fitted(3, places.size(1)).flatten(2, 3);
    let zeros = call.builder.full(x.dtype(), [columns.size(0), columns.size(1), count], 0);
    Ok(zeros.scatter_add(2, places.reshape([1, 1, -1]), columns).unflatten(2, image))
}

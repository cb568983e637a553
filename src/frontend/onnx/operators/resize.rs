//! Resizing, and sampling at points that tensors name.

use super::Run::One;
use super::call::{every_axis, wide};
use super::windows::{Geometry, RANKS, operands, with_bias};
use super::{Call, Operator, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::builder::Grid;
use crate::frontend::onnx::trace::Number;
use crate::frontend::{Interpolation, Outside, Tensor};
use crate::sort::Sort;
use crate::uop::DType;

const RESIZE: &str = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
    keep_aspect_ratio_policy mode nearest_mode";

pub(super) static OPERATORS: &[Operator] = &[
    op("Resize", 4, RESIZE, One(resize)),
    op("Upsample", 2, "mode scales", One(resize)),
    op("GridSample", 2, "align_corners mode padding_mode", One(grid_sample)),
    op("AffineGrid", 2, "align_corners", One(affine_grid)),
    op("DeformConv", 5, "dilations group kernel_shape offset_group pads strides", One(deformable_conv)),
    op(
        "RoiAlign",
        3,
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
        One(roi_align),
    ),
];

/// The denominator of positions that floats state.
const FINE: i64 = 1 << 30;
const TRANSFORMS: [&str; 7] = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

/// An axis' new size, and its scale as the ratio of two integers.
#[derive(Clone, Copy)]
struct Stretch<'b> {
    size: Number<'b>,
    scale: [Number<'b>; 2],
}

fn by_scale<'b>(call: &Call<'_, 'b>, old: Number<'b>, scale: f64) -> Result<Stretch<'b>> {
    ensure!(scale > 0.0 && scale < 1e9, Invalid, "a scale is {scale}");
    let below = (0..30).map(|power| 1i64 << power).find(|&below| (scale * below as f64).fract() == 0.0).unwrap_or(FINE);
    let above = ((scale * below as f64).round() as i64).max(1);
    // The product of two `f32` is rounded, so that 10 times 0.7 is 7.
    let size = if below <= 64 {
        (old * above).floor_div(below)
    } else {
        call.index((old.fixed() as f32 * scale as f32) as i64)
    };
    Ok(Stretch { size: call.size(size)?, scale: [call.index(above), call.index(below)] })
}

fn stretches<'b>(call: &Call<'_, 'b>, old: &[Number<'b>]) -> Result<Vec<Stretch<'b>>> {
    let is_given = |input| call.optional(input).is_some_and(|tensor| !tensor.example_shape().contains(&0));
    let scales = match call.given_floats("scales")? {
        Some(scales) => scales.iter().map(|&scale| scale.into()).collect(),
        None if is_given(3) => Vec::new(),
        None => call.floats(if call.opset < 11 { 1 } else { 2 })?,
    };
    let sizes = if is_given(3) { call.sizes(3)? } else { Vec::new() };
    ensure!(
        scales.len() + sizes.len() == old.len(),
        Invalid,
        "it needs a scale or a size for each of {} axes",
        old.len()
    );
    if sizes.is_empty() {
        return old.iter().zip(scales).map(|(&old, scale)| by_scale(call, old, scale)).collect();
    }
    let own: Vec<Stretch<'b>> =
        sizes.iter().zip(old).map(|(&size, &old)| Stretch { size, scale: [size, old] }).collect();
    let policy = call.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    if policy == "stretch" {
        return Ok(own);
    }
    let pick = |a: [Number<'b>; 2], b: [Number<'b>; 2]| {
        if (a[0] * b[1]).lt(b[0] * a[1]).holds() == (policy == "not_larger") { a } else { b }
    };
    let scale @ [above, below] = own.iter().map(|stretch| stretch.scale).fold(own[0].scale, pick);
    old.iter()
        .map(|&old| Ok(Stretch { size: call.size((old * above * 2 + below).floor_div(below * 2))?, scale }))
        .collect()
}

/// `[start, step, unit]` of a [`Grid`].
fn grid<'b>(
    call: &Call<'_, 'b>,
    transform: &str,
    old: Number<'b>,
    stretch: Stretch<'b>,
    [from, to]: [f64; 2],
) -> [Number<'b>; 3] {
    let (Stretch { size, scale: [above, below] }, zero) = (stretch, call.index(0));
    match transform {
        "pytorch_half_pixel" | "align_corners" if size.le(1).holds() => [zero, zero, call.index(1)],
        "align_corners" => [zero, old - 1, size - 1],
        "asymmetric" => [zero, below, above],
        "tf_half_pixel_for_nn" => [below, below * 2, above * 2],
        "half_pixel_symmetric" => [below - above + old * above - size * below, below * 2, above * 2],
        "tf_crop_and_resize" => {
            let [from, to] = [from, to].map(|share| (old - 1) * (share * FINE as f64) as i64);
            let steps = (size - 1).maximum(1);
            let start = if size.le(1).holds() { (from + to) / 2 } else { from * steps };
            [start, to - from, steps * FINE]
        }
        _ => [below - above, below * 2, above * 2],
    }
    .map(Number::folded)
}

fn resize<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let input = call.input(0)?;
    let axes = call.axes(usize::MAX, input.rank())?.unwrap_or_else(|| every_axis(input));
    let stretches = stretches(call, &axes.iter().map(|&axis| input.size(axis)).collect::<Vec<_>>())?;
    let transform =
        if call.opset < 11 { "asymmetric" } else { call.choice("coordinate_transformation_mode", &TRANSFORMS)? };
    let is_cropped = transform == "tf_crop_and_resize";
    let region = if is_cropped && call.has(1) { call.floats(1)? } else { Vec::new() };
    let interpolation = match call.choice("mode", &["nearest", "linear", "bilinear", "cubic"])? {
        "nearest" => Interpolation::Nearest,
        "cubic" => Interpolation::Cubic(call.float("cubic_coeff_a", -0.75)?),
        _ => Interpolation::Linear,
    };
    let is_nearest = interpolation == Interpolation::Nearest;
    let mut x = if is_nearest {
        input
    } else if input.dtype().is_float() {
        wide(input)
    } else {
        input.cast(DType::F32)
    };
    let mut is_outside = None;
    // The last axis takes the most work for each element, so it is done while the others are at their shortest.
    let mut order: Vec<_> = axes.iter().zip(&stretches).enumerate().collect();
    order.order_by_key(
        |&(_, (&axis, stretch))| {
            if stretch.size.example() < input.size(axis).example() { (0, axis) } else { (1, -axis) }
        },
    );
    for (position, (&axis, &stretch)) in order {
        let (old, Stretch { size, scale: [above, below] }) = (x.size(axis), stretch);
        if !is_cropped && above.is(below) && size.is(old) {
            continue;
        }
        ensure!(old.gt(0).holds() || size.is(0), Invalid, "an empty axis cannot be resized");
        let ends =
            [(0, 0.0), (axes.len(), 1.0)].map(|(half, whole)| region.get(half + position).copied().unwrap_or(whole));
        let [mut start, mut step, mut unit] = grid(call, transform, old, stretch, ends);
        if is_cropped {
            let places = call.builder.arange(size).along(axis, x.rank()) * step + start;
            let own = places.lt(0) | places.gt((old - 1) * unit);
            is_outside = Some(is_outside.map_or(own, |others| own | others));
        }
        if is_nearest {
            let rounding = match call.opset < 11 {
                true => ["floor", "ceil"][usize::from(above.lt(below).holds())],
                false => call.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?,
            };
            // In halves of a unit, so that the nearest element is the one that this rounding gives.
            let shift = match rounding {
                "round_prefer_floor" => call.index(-1),
                "floor" => -unit,
                "ceil" => unit - 1,
                _ => call.index(0),
            };
            [start, step, unit] = [start * 2 + shift, step * 2, unit * 2].map(Number::folded);
        }
        let blurs = call.flag("antialias", false)? && above.lt(below).holds();
        let blur = if blurs { below.fixed() as f64 / above.fixed().max(1) as f64 } else { 1.0 };
        x = x.resample(
            axis,
            size,
            Grid { start, step, unit, blur, drops_outside: call.flag("exclude_outside", false)? },
            interpolation,
        );
    }
    if let Some(is_outside) = is_outside {
        x = is_outside
            .select(call.builder.constant(DType::F32, call.float("extrapolation_value", 0.0)?).cast(x.dtype()), x);
    }
    Ok(if x.dtype().is_float() && !input.dtype().is_float() { x.round() } else { x }.cast(input.dtype()))
}

fn grid_sample<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.ranked(0, 3..=5)?;
    let (grid, is_aligned) = (wide(call.ranked(1, x.rank()..=x.rank())?), call.flag("align_corners", false)?);
    let interpolation = match call.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])? {
        "nearest" => Interpolation::Nearest,
        "cubic" | "bicubic" => Interpolation::Cubic(-0.75),
        _ => Interpolation::Linear,
    };
    let outside = match call.choice("padding_mode", &["zeros", "border", "reflection"])? {
        "border" => Outside::Edge,
        "reflection" => Outside::Reflected,
        _ => Outside::Zero,
    };
    Ok(x.grid_sample(grid, interpolation, outside, is_aligned))
}

fn affine_grid<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (theta, sizes, is_aligned) = (call.ranked(0, 3..=3)?, call.sizes(1)?, call.flag("align_corners", false)?);
    let ([_, _, sides @ ..], 4..=5) = (&sizes[..], sizes.len()) else {
        bail!(Invalid, "its size must have 4 or 5 elements")
    };
    let (matrix, rank) = (wide(theta).fitted(2, call.index(sides.len() + 1)), sides.len() + 2);
    let column = |at: usize| (0..sides.len()).fold(matrix.index(2, at), |column, _| column.unsqueeze(1));
    let mut result = column(sides.len());
    for (axis, &side) in sides.iter().enumerate() {
        let [offsets, count] = [call.builder.arange(side) * 2 + 1 - side, call.builder.full(DType::INDEX, (), side)];
        let shares = offsets.cast(matrix.dtype()) / (count - i64::from(is_aligned)).maximum(1).cast(matrix.dtype());
        let shares = if is_aligned && side.is(1) { shares - 1 } else { shares };
        result = result + column(sides.len() - 1 - axis) * shares.along(axis as isize + 1, rank);
    }
    Ok(result.cast(theta.dtype()))
}

fn deformable_conv<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let ((x, filter, sides), offsets) = (operands(call, 0, 1)?, wide(call.ranked(2, RANKS)?));
    let (geometry, sets) = (Geometry::over(call, x, sides)?, call.count("offset_group", Some(1))?);
    let (spatial, taps) =
        (geometry.sides.len(), geometry.sides.iter().fold(1, |taps: u64, &side| taps.saturating_mul(side)));
    // The samples have the axes: batch and set, channel, tap, places...
    let by_set = |tensor: Tensor<'b>| tensor.unflatten(1, [sets, -1]).flatten(0, 1);
    let offsets = by_set(offsets).unflatten(1, [taps, spatial as u64]);
    let coordinate = |axis: usize| {
        let (moved, later) = (
            offsets.index(2, axis),
            geometry.sides[axis + 1..].iter().fold(1, |taps: u64, &side| taps.saturating_mul(side)),
        );
        let within = moved.positions(1).floor_div(later).floor_mod(geometry.sides[axis]) * geometry.dilations[axis];
        moved
            + (moved.positions(axis as isize + 2) * geometry.strides[axis] + within - geometry.pads[axis][0])
                .cast(moved.dtype())
    };
    let samples = by_set(wide(x)).sample(
        &(0..spatial).map(coordinate).collect::<Vec<_>>(),
        Interpolation::Linear,
        &|place, _| place,
    );
    let samples = call.optional(4).map_or(samples, |mask| samples * by_set(wide(mask)).unsqueeze(1));
    let (groups, places) = (i64::from(geometry.groups), samples.shape().into_iter().skip(3).collect::<Vec<_>>());
    let columns =
        samples.flatten(3, -1).unflatten(0, [x.size(0), call.index(sets)]).flatten(1, 3).unflatten(1, [groups, -1]);
    let sums =
        wide(filter).flatten(1, -1).unflatten(0, [groups, -1]).matmul(columns).flatten(1, 2).unflatten(2, places);
    Ok(with_bias(sums, call.optional(3)).cast(x.dtype()))
}

/// Bilinear weights are products of one for each axis.
fn roi_align<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, regions, batches) = (call.ranked(0, 4..=4)?, wide(call.ranked(1, 2..=2)?), call.ranked(2, 1..=1)?);
    let is_shifted = call.opset >= 16
        && call.choice("coordinate_transformation_mode", &["half_pixel", "output_half_pixel"])? == "half_pixel";
    let regions = regions * call.float("spatial_scale", 1.0)? - if is_shifted { 0.5 } else { 0.0 };
    let (ratio, dtype) = (call.int("sampling_ratio", 0)?, regions.dtype());
    // For each axis, the elements and weights of both neighbours: `[region, bin, sample * 2]`.
    let mut sides = Vec::new();
    for (axis, name) in [(2, "output_height"), (3, "output_width")] {
        let (bins, size, start) = (call.count(name, Some(1))?, x.size(axis), regions.index(1, 3 - axis));
        let length = regions.index(1, 5 - axis) - start;
        let bin = if is_shifted { length } else { length.maximum(1) } / bins;
        let (counts, most) = match ratio {
            1.. => (call.builder.full(dtype, bin.shape(), ratio), call.index(ratio)),
            _ => (bin.ceil(), call.size((size * 2).floor_div(bins) + 1)?),
        };
        call.fail_if(counts.gt(most.cast(dtype)), "a region is over twice as large as the image");
        let [start, bin, counts] = [start, bin, counts].map(|vector| vector.along(0, 3));
        let samples = call.builder.arange(most).cast(dtype);
        let place =
            start + call.builder.arange(bins).cast(dtype).along(1, 3) * bin + (samples + 0.5) * bin / counts.maximum(1);
        let (is_inside, kept) = (place.ge(-1) & place.le(size.cast(dtype)), place.clamp(0, (size - 1).cast(dtype)));
        let (share, low) = (kept - kept.floor(), kept.floor().cast(DType::INDEX));
        let pair = |both: [Tensor<'b>; 2]| call.builder.stack(&both, 3).flatten(2, 3).contiguous();
        let is_taken = samples.lt(counts) & place.eq(place);
        let weights = pair([1.0 - share, share].map(|weight| (is_inside & is_taken).select(weight, 0)));
        sides.push((pair([low, (low + 1).minimum(size - 1)]), weights, pair([is_taken; 2]), counts.maximum(1)));
    }
    // The terms have the axes: region, row of bins, its samples, column of bins, their samples, channel.
    let (rows, columns) =
        (|side: Tensor<'b>| side.unsqueeze(3).unsqueeze(3), |side: Tensor<'b>| side.unsqueeze(1).unsqueeze(1));
    let places = (call.wrapped(batches, x.size(0))?.along(0, 5) * x.size(2) + rows(sides[0].0)) * x.size(3)
        + columns(sides[1].0);
    let terms = wide(x).move_axis(1, 3).flatten(0, 2).contiguous().gather(0, places)
        * (rows(sides[0].1) * columns(sides[1].1)).unsqueeze(5);
    let pooled = match call.choice("mode", &["avg", "max"])? {
        "avg" => terms.sum(&[2, 4]) / (sides[0].3 * sides[1].3).unsqueeze(3),
        _ => {
            let greatest =
                (rows(sides[0].2) & columns(sides[1].2)).unsqueeze(5).select(terms, f64::NEG_INFINITY).max(&[2, 4]);
            greatest.eq(f64::NEG_INFINITY).select(0, greatest)
        }
    };
    Ok(pooled.move_axis(3, 1).cast(x.dtype()))
}

//! Shapes, and the operators that make tensors of them or move elements about.

use super::Run::{Many, One, Retypes};
use super::call::{every_axis, spread};
use super::{ANY, Call, Operator, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::builder::working;
use crate::frontend::onnx::graph::{axis_among, required};
use crate::frontend::onnx::trace::{Number, Typed};
use crate::frontend::{Border, Tensor};
use crate::sort::Sort;
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("Shape", 1, "start end", One(shape)).reading_shape_of(0),
    op("Size", 1, "", One(|call| Ok(call.builder.full(DType::I64, (), call.builder.product(&call.input(0)?.shape())))))
        .reading_shape_of(0),
    op("ConstantOfShape", 1, "value", Retypes(constant_of_shape)),
    op("EyeLike", 1, "dtype k", One(eye)).reading_shape_of(0),
    op("Range", 3, "stash_type", One(range)),
    op("Reshape", 2, "allowzero", One(reshape)),
    op("Flatten", 1, "axis", One(flatten)),
    op("Squeeze", 2, "axes", One(squeeze)),
    op("Unsqueeze", 2, "axes", One(unsqueeze)),
    op("Transpose", 1, "perm", One(transpose)),
    op("Expand", 2, "", One(expand)),
    op("Tile", 2, "", One(tile)),
    op("Concat", ANY, "axis", One(concat)),
    op("Split", 2, "axis split num_outputs", Many(split)),
    op("Slice", 5, "starts ends axes", One(slice)),
    op("Pad", 4, "mode pads value", One(pad)),
    op("CenterCropPad", 2, "axes", One(center_crop_pad)),
    op("Trilu", 2, "upper", One(triangle)),
    op("DepthToSpace", 1, "blocksize mode", One(depth_to_space)),
    op("SpaceToDepth", 1, "blocksize mode", One(space_to_depth)),
];

fn shape<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let sizes = call.input(0)?.shape();
    let rank = sizes.len() as i64;
    let clamped = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let wanted = sizes.get(clamped(call.int("start", 0)?)..clamped(call.int("end", rank)?)).unwrap_or_default();
    Ok(call.builder.vector(DType::I64, wanted))
}

fn constant_of_shape<'b>(call: &Call<'_, 'b>) -> Result<Typed<'b>> {
    let (element, lane) = match call.given_tensor("value")? {
        Some(value) => (value.element, required("value", value.uniform())?),
        None => (DType::F32.into(), 0),
    };
    Ok(Typed::of(
        call.builder.full(element.dtype(), call.sizes(0)?, call.builder.of_lane(element.dtype(), lane)),
        element,
    ))
}

fn eye<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let like = call.ranked(0, 2..=2)?;
    let dtype = call.element_of("dtype")?.map_or(like.dtype(), |element| element.dtype());
    Ok((like.positions(1) - like.positions(0)).eq(call.int("k", 0)?).cast(dtype))
}

fn range<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (numbers, dtype) = ([call.number(0)?, call.number(1)?, call.number(2)?], call.input(0)?.dtype());
    ensure!(numbers[2].ne(0).holds(), Invalid, "the step is 0");
    let is_whole = |number: &Number<'b>| (number.trunc().eq(*number) & number.abs().lt(1e15)).holds();
    let count = if dtype.is_float() && !numbers.iter().all(is_whole) {
        let [start, limit, step] = numbers.map(|number| number.cast(working(dtype)));
        ((limit - start) / step).ceil().cast(DType::INDEX)
    } else {
        let [start, limit, step] = numbers.map(|number| number.cast(DType::INDEX));
        let (direction, step) = (step.fixed().signum(), step.fixed().saturating_abs());
        ((limit - start) * direction + (step - 1)).floor_div(step)
    };
    let [start, _, step] = numbers.map(|number| number.cast(working(dtype)));
    Ok((call.builder.arange(call.size(count.maximum(0))?).cast(working(dtype)) * step + start).cast(dtype))
}

fn reshape<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, mut sizes, mut open) = (call.input(0)?, call.indices(1)?, None);
    let asked: Vec<i64> = sizes.iter().map(|size| size.example()).collect();
    for (axis, size) in sizes.iter_mut().enumerate() {
        *size = match *size {
            given if given.gt(0).holds() => call.size(given)?,
            given if given.is(-1) && open.replace(axis).is_none() => call.index(1),
            given if given.is(0) && call.flag("allowzero", false)? => call.index(0),
            given if given.is(0) && axis < x.rank() => x.size(axis as isize),
            _ => bail!(Invalid, "shape {:?} cannot become {asked:?}", x.example_shape()),
        };
    }
    let total = call.builder.product(&x.shape());
    if let Some(open) = open {
        sizes[open] = call.size(total.floor_div(call.builder.product(&sizes)))?;
    }
    let count = sizes.iter().try_fold(1i64, |count, size| count.checked_mul(size.example()));
    ensure!(count == Some(total.example()), Invalid, "shape {:?} cannot become {asked:?}", x.example_shape());
    Ok(x.reshape_like(&sizes))
}

/// As a matrix, whose rows start at an axis.
pub(super) fn as_matrix<'b>(call: &Call<'_, 'b>, x: Tensor<'b>, axis: isize) -> Tensor<'b> {
    let sizes = x.shape();
    let (outer, inner) = sizes.split_at(sizes.len().min(axis as usize));
    x.reshape([call.builder.product(outer), call.builder.product(inner)])
}

fn flatten<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, axis) = (call.input(0)?, call.int("axis", 1)?);
    Ok(as_matrix(call, x, axis_among(axis, x.rank() + usize::from(axis >= 0))?))
}

fn squeeze<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.input(0)?;
    let single = || every_axis(x).into_iter().filter(|&axis| x.size(axis).is(1)).collect();
    let mut axes: Vec<isize> = call.axes(1, x.rank())?.filter(|axes| !axes.is_empty()).unwrap_or_else(single);
    axes.order();
    Ok(axes.into_iter().rfold(x, |x, axis| x.fitted(axis, call.index(1)).squeeze(axis)))
}

fn unsqueeze<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, added) = (call.input(0)?, required("axes", call.listed("axes", 1)?)?.len());
    let mut axes = required("axes", call.axes(1, x.rank() + added)?)?;
    axes.order();
    Ok(axes.into_iter().fold(x, Tensor::unsqueeze))
}

fn transpose<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.input(0)?;
    let order: Vec<isize> = match call.given_ints("perm")? {
        Some(order) => order.iter().map(|&axis| axis as isize).collect(),
        None => every_axis(x).into_iter().rev().collect(),
    };
    Ok(x.permute(&order))
}

fn expand<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.input(0)?;
    Ok(spread(x, &call.builder.full(DType::BOOL, call.sizes(1)?, true).select(x, x).shape()))
}

fn tile<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, repeats) = (call.input(0)?, call.sizes(1)?);
    ensure!(repeats.len() == x.rank(), Invalid, "it has {} repeats for {} axes", repeats.len(), x.rank());
    Ok((0..).zip(repeats).fold(x, |x, (axis, times)| x.tile(axis, times)))
}

fn concat<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let mut parts = call.all()?;
    // Exporters join an empty vector to anything.
    if parts.iter().any(|part| part.rank() > 1) {
        parts.retain(|part| part.shape().len() != 1 || part.size(0).known() != Some(0));
    }
    let axis = call.axis(required("axis", call.given_int("axis")?)?, parts[0])?;
    Ok(match parts[..] {
        [old, new] => call.tracer.append(old, new, axis),
        _ => call.builder.concat(&parts, axis),
    })
}

fn split<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let (x, count) = (call.input(0)?, call.outputs.len().max(1));
    let (axis, given) = (call.axis(0, x)?, call.listed("split", 1)?.filter(|sizes| !sizes.is_empty()));
    let (whole, each) = (x.size(axis), (x.size(axis) + (count - 1)).floor_div(count));
    let sizes = given.unwrap_or_else(|| (0..count).map(|part| (whole - each * part).clamp(0, each)).collect());
    Ok(x.split(axis, sizes.into_iter().map(|size| call.size(size)).collect::<Result<Vec<_>>>()?))
}

fn slice<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let mut x = call.input(0)?;
    let (starts, ends) = (required("starts", call.listed("starts", 1)?)?, required("ends", call.listed("ends", 2)?)?);
    let axes = call.axes(3, x.rank())?.unwrap_or_else(|| (0..starts.len() as isize).collect());
    let steps = if call.has(4) { call.ints(4)? } else { vec![1; starts.len()] };
    let counts = [ends.len(), axes.len(), steps.len()];
    ensure!(counts == [starts.len(); 3], Invalid, "its starts, ends, axes and steps differ in number");
    for (((start, end), axis), step) in starts.into_iter().zip(ends).zip(axes).zip(steps) {
        ensure!(step != 0, Invalid, "a step is 0");
        let size = x.size(axis);
        let [start, end] = [start, end].map(|at| at.lt(0).select(at + size, at));
        let [start, end] = match step > 0 {
            true => [start, end].map(|at| at.clamp(0, size)),
            false => [start.clamp(0, size - 1), end.clamp(-1, size - 1)].map(|at| size - 1 - at),
        };
        let stride = u32::try_from(step.unsigned_abs()).unwrap_or(u32::MAX);
        let (start, length) = (start.folded(), call.size((end - start + (stride - 1)).floor_div(stride).maximum(0))?);
        x = if step < 0 { x.flip(axis) } else { x };
        if start.known() != Some(0) || !length.is_same(size) || stride != 1 {
            x = x.slice_by(axis, start, length, stride);
        }
    }
    Ok(x)
}

fn pad<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (mut x, margins) = (call.input(0)?, required("pads", call.listed("pads", 1)?)?);
    let axes = call.axes(3, x.rank())?.unwrap_or_else(|| every_axis(x));
    ensure!(margins.len() == 2 * axes.len(), Invalid, "it has {} pads for {} axes", margins.len(), axes.len());
    let border = match call.choice("mode", &["constant", "edge", "reflect", "wrap"])? {
        "edge" => Some(Border::Edge),
        "reflect" => Some(Border::Reflect),
        "wrap" => Some(Border::Wrap),
        _ => None,
    };
    let value = match call.optional(2).filter(|value| !value.example_shape().contains(&0)) {
        Some(value) => value.reshape(()),
        None => call.builder.full(x.dtype(), (), call.builder.constant(DType::F32, call.float("value", 0.0)?)),
    };
    for (position, &axis) in axes.iter().enumerate() {
        let margins = [margins[position], margins[position + axes.len()]];
        _ = call.size(x.size(axis) + margins[0] + margins[1])?;
        x = match border {
            _ if margins.iter().all(|margin| margin.known() == Some(0)) => x,
            Some(border) => {
                let [taken, added] =
                    [Number::minimum, Number::maximum].map(|pick| margins.map(|margin| pick(margin, 0).folded()));
                x.pad_or_cut(axis, taken[0], taken[1], 0).pad_with(axis, added[0], added[1], border)
            }
            None => filled(x, axis, margins, value),
        };
    }
    Ok(x)
}

/// Padded with a scalar tensor, which need not be known.
pub(super) fn filled<'b>(
    x: Tensor<'b>,
    axis: isize,
    [before, after]: [Number<'b>; 2],
    value: Tensor<'b>,
) -> Tensor<'b> {
    if let Some(number) = value.uniform() {
        return x.pad_or_cut(axis, before, after, number);
    }
    let padded = x.pad_or_cut(axis, before, after, 0);
    let own = padded.positions(axis) - before;
    (own.ge(0) & own.lt(x.size(axis))).select(padded, value)
}

fn center_crop_pad<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, sizes) = (call.input(0)?, call.sizes(1)?);
    let axes = call.axes(usize::MAX, x.rank())?.unwrap_or_else(|| every_axis(x));
    ensure!(sizes.len() == axes.len(), Invalid, "it has {} sizes for {} axes", sizes.len(), axes.len());
    Ok(axes.into_iter().zip(sizes).fold(x, |x, (axis, size)| {
        let added = size - x.size(axis);
        x.pad_or_cut(axis, added / 2, added - added / 2, 0)
    }))
}

fn triangle<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.ranked(0, 2..=ANY)?;
    let diagonal =
        call.optional(1).map_or(call.builder.full(DType::INDEX, (), 0), |k| k.reshape(()).cast(DType::INDEX));
    let (columns, limit) = (x.positions(-1), x.positions(-2) + diagonal);
    Ok(if call.flag("upper", true)? { columns.ge(limit) } else { columns.le(limit) }.select(x, 0))
}

/// A block's side, and whether a channel's blocks are neighbours.
fn blocks<'b>(call: &Call<'_, 'b>) -> Result<(Number<'b>, bool)> {
    Ok((call.index(call.count("blocksize", None)?), call.choice("mode", &["DCR", "CRD"])? == "CRD"))
}

fn depth_to_space<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, (side, is_by_channel), open) = (call.ranked(0, 4..=4)?, blocks(call)?, call.index(-1));
    let cells = if is_by_channel {
        x.unflatten(1, [open, side, side])
    } else {
        x.unflatten(1, [side, side, open]).move_axis(3, 1)
    };
    Ok(cells.permute(&[0, 1, 4, 2, 5, 3]).flatten(4, 5).flatten(2, 3))
}

fn space_to_depth<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, (side, is_by_channel), open) = (call.ranked(0, 4..=4)?, blocks(call)?, call.index(-1));
    let cells = x.unflatten(3, [open, side]).unflatten(2, [open, side]).permute(&[0, 1, 3, 5, 2, 4]);
    Ok(if is_by_channel { cells } else { cells.move_axis(1, 3) }.flatten(1, 3))
}

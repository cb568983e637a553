//! Reading and writing at positions that tensors name, and selecting by order.

use super::Run::{Many, One};
use super::call::{every_axis, spread};
use super::{ANY, Call, Operator, op};
use crate::error::{Result, ensure};
use crate::frontend::Tensor;
use crate::frontend::onnx::graph::axis_among;
use crate::frontend::onnx::trace::Number;
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("Gather", 2, "axis", One(gather)),
    op("GatherElements", 2, "axis", One(gather_elements)),
    op("GatherND", 2, "batch_dims", One(gather_nd)),
    op("Scatter", 3, "axis", One(scatter_elements)),
    op("ScatterElements", 3, "axis reduction", One(scatter_elements)),
    op("ScatterND", 3, "reduction", One(scatter_nd)),
    op("TensorScatter", 3, "axis mode", One(tensor_scatter)),
    op("OneHot", 3, "axis", One(one_hot)),
    op("ReverseSequence", 2, "batch_axis time_axis", One(reverse_sequence)),
    op("TopK", 2, "axis k largest sorted", Many(top_k)),
];

fn gather<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [x, indices] = call.first()?;
    let (axis, is_single) = (call.axis(0, x)?, indices.shape().iter().all(|size| size.known() == Some(1)));
    let Some(only) = indices.uniform().filter(|only| is_single && only.dtype().is_int()) else {
        return Ok(x.gather(axis, call.wrapped(indices, x.size(axis))?));
    };
    let (given, size) = (only.cast(DType::INDEX), x.size(axis));
    let is_inside = (given.ge(-size) & given.lt(size)).holds();
    ensure!(is_inside, Binding, "index {} is outside an axis of size {}", given.example(), size.example());
    Ok(x.slice(axis, given.lt(0).select(given + size, given).folded(), 1).unflatten(axis, indices.shape()))
}

/// Indices may cover only the start of their other axes.
fn check_covered<'b>(x: Tensor<'b>, indices: Tensor<'b>, axis: isize) -> Result<()> {
    let is_covered = |&other: &isize| other == axis || indices.size(other).le(x.size(other)).holds();
    let fits = indices.rank() == x.rank() && every_axis(x).iter().all(is_covered);
    ensure!(fits, Invalid, "indices of shape {:?} do not fit shape {:?}", indices.example_shape(), x.example_shape());
    Ok(())
}

fn gather_elements<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [mut x, indices] = call.first()?;
    let axis = call.axis(0, x)?;
    check_covered(x, indices, axis)?;
    for other in every_axis(x).into_iter().filter(|&other| other != axis) {
        x = x.slice(other, 0, indices.size(other));
    }
    Ok(x.take_along(axis, call.wrapped(indices, x.size(axis))?))
}

/// `x` with the axes up to the last that the tuples in `indices` name as one, and each tuple's position along that.
fn flat_positions<'b>(
    call: &Call<'_, 'b>,
    x: Tensor<'b>,
    indices: Tensor<'b>,
    batch: usize,
) -> Result<[Tensor<'b>; 2]> {
    let (sizes, mut outer) = (x.shape(), indices.shape());
    let depth = outer
        .pop()
        .map(|depth| depth.fixed() as usize)
        .filter(|depth| batch <= outer.len() && batch + depth <= sizes.len());
    ensure!(
        depth.is_some(),
        Invalid,
        "indices of shape {:?} do not fit shape {:?}",
        indices.example_shape(),
        x.example_shape()
    );
    let (named, rest) = sizes.split_at(batch + depth.unwrap_or(0));
    let mut flat = call.builder.full(DType::INDEX, outer, 0);
    for (axis, &size) in named.iter().enumerate() {
        let coordinate = match axis.checked_sub(batch) {
            None => flat.fitted(axis as isize, size).positions(axis as isize),
            Some(member) => call.wrapped(indices.index(-1, member), size)?,
        };
        flat = flat * size + coordinate;
    }
    Ok([x.reshape([&[call.builder.product(named)], rest].concat()), flat])
}

fn gather_nd<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let batch = call.int("batch_dims", 0)?.clamp(0, 1 << 16) as usize;
    flat_positions(call, call.input(0)?, call.input(1)?, batch).map(|[rows, flat]| rows.gather(0, flat))
}

fn scattered<'b>(
    call: &Call<'_, 'b>,
    x: Tensor<'b>,
    axis: isize,
    indices: Tensor<'b>,
    updates: Tensor<'b>,
) -> Result<Tensor<'b>> {
    Ok(match call.choice("reduction", &["none", "add", "mul", "max", "min", "mean"])? {
        "add" => x.scatter_add(axis, indices, updates),
        "mul" => x.scatter_mul(axis, indices, updates),
        "max" => x.scatter_max(axis, indices, updates),
        "min" => x.reversed_order().scatter_max(axis, indices, updates.reversed_order()).reversed_order(),
        "mean" => {
            let dtype = if x.dtype().is_float() { super::call::wide(x).dtype() } else { DType::I64 };
            let [ones, more] = [x, updates].map(|like| call.builder.full(dtype, like.shape(), 1));
            let (sums, counts) =
                (x.cast(dtype).scatter_add(axis, indices, updates.cast(dtype)), ones.scatter_add(axis, indices, more));
            if dtype.is_float() { sums / counts } else { sums.floor_div(counts) }.cast(x.dtype())
        }
        _ => x.scatter(axis, indices, updates),
    })
}

fn scatter_elements<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [x, indices, updates] = call.first()?;
    let axis = call.axis(0, x)?;
    check_covered(x, indices, axis)?;
    let (mut updates, mut indices) = (spread(updates, &indices.shape()), call.wrapped(indices, x.size(axis))?);
    for other in every_axis(x).into_iter().filter(|&other| other != axis) {
        let missing = call.size(x.size(other) - indices.size(other))?;
        [indices, updates] = [(indices, -1), (updates, 0)]
            .map(|(part, value)| part.pad(other, 0, missing, value).fitted(other, x.size(other)));
    }
    scattered(call, x, axis, indices, updates)
}

fn scatter_nd<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [x, indices, updates] = call.first()?;
    let [rows, flat] = flat_positions(call, x, indices, 0)?;
    let (flat, mut sizes) = (flat.reshape([call.builder.product(&flat.shape())]), rows.shape());
    sizes.splice(..sizes.len().min(1), flat.shape());
    Ok(scattered(call, rows, 0, flat.along(0, rows.rank()), updates.reshape_like(&sizes))?.reshape(x.shape()))
}

/// `cache` with `new` from each batch's start on, along an axis that may wrap around.
pub(super) fn overwritten<'b>([cache, new, starts]: [Tensor<'b>; 3], axis: isize, wraps: bool) -> Tensor<'b> {
    let from = cache.positions(axis) - starts.cast(DType::INDEX).along(0, cache.rank());
    let from = if wraps { from.floor_mod(cache.size(axis)) } else { from };
    (from.ge(0) & from.lt(new.size(axis))).select(new.take_along(axis, from), cache)
}

fn tensor_scatter<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (cache, new) = (call.ranked(0, 2..=ANY)?, call.input(1)?);
    let (axis, wraps) = (call.axis(-2, cache)?, call.choice("mode", &["linear", "circular"])? == "circular");
    let starts = call.optional(2).unwrap_or(call.builder.full(DType::I64, [1], 0)).cast(DType::INDEX);
    if !wraps {
        call.fail_if(starts.lt(0) | (starts + new.size(axis)).gt(cache.size(axis)), "the update is outside the cache");
    }
    Ok(overwritten([cache, new, starts], axis, wraps))
}

fn one_hot<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (indices, depth, values) =
        (call.input(0)?.cast(DType::INDEX), call.size(call.number(1)?)?, call.input(2)?.reshape([2]));
    let axis = axis_among(call.int("axis", -1)?, indices.rank() + 1)?;
    let named = indices.lt(0).select(indices + depth, indices).unsqueeze(axis);
    Ok(call.builder.arange(depth).along(axis, named.rank()).eq(named).select(values.index(0, 1), values.index(0, 0)))
}

fn reverse_sequence<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, lengths) = (call.ranked(0, 2..=ANY)?, call.ranked(1, 1..=1)?.cast(DType::INDEX));
    let (batch, time) = (axis_among(call.int("batch_axis", 1)?, 2)?, axis_among(call.int("time_axis", 0)?, 2)?);
    call.fail_if(lengths.lt(0) | lengths.gt(x.size(time)), "a length is outside its axis");
    let (steps, lengths) = (x.positions(time), lengths.along(batch, x.rank()));
    Ok(x.take_along(time, steps.lt(lengths).select(lengths - 1 - steps, steps)))
}

fn top_k<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let x = call.input(0)?;
    let (axis, count) = (call.axis(-1, x)?, call.given_int("k")?.map_or_else(|| call.fixed(1), Ok)?);
    let size = Number::fixed(x.size(axis));
    ensure!((0..=size).contains(&count), Invalid, "k is {count}, but its axis has {size} elements");
    let x = x.fitted(axis, call.index(size));
    let (_, positions) = if call.flag("largest", true)? { x } else { x.reversed_order() }.topk(axis, count as u64);
    Ok(vec![x.take_along(axis, positions), positions.cast(DType::I64)])
}

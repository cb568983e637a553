//! Folds and scans along axes, softmax, and losses.

use super::Run::{Many, One};
use super::call::{every_axis, wide};
use super::movement::as_matrix;
use super::{ANY, Call, Operator, op};
use crate::error::{Result, ensure};
use crate::frontend::Tensor;
use crate::frontend::onnx::graph::axis_among;
use crate::uop::{DType, Op};

const REDUCE: &str = "axes keepdims noop_with_empty_axes";

pub(super) static OPERATORS: &[Operator] = &[
    op("ReduceL1", 2, REDUCE, One(|call| reduce(call, |x, axes| x.abs().sum(axes)))),
    op("ReduceL2", 2, REDUCE, One(|call| reduce(call, |x, axes| (real(x) * real(x)).sum(axes).sqrt()))),
    op("ReduceLogSum", 2, REDUCE, One(|call| reduce(call, |x, axes| real(x).sum(axes).ln()))),
    op("ReduceLogSumExp", 2, REDUCE, One(|call| reduce(call, |x, axes| real(x).log_sum_exp(axes)))),
    op("ReduceMax", 2, REDUCE, One(|call| reduce(call, Tensor::max))),
    op("ReduceMean", 2, REDUCE, One(|call| reduce(call, Tensor::mean))),
    op("ReduceMin", 2, REDUCE, One(|call| reduce(call, Tensor::min))),
    op("ReduceProd", 2, REDUCE, One(|call| reduce(call, Tensor::product))),
    op("ReduceSum", 2, REDUCE, One(|call| reduce(call, Tensor::sum))),
    op("ReduceSumSquare", 2, REDUCE, One(|call| reduce(call, |x, axes| (wide(x) * wide(x)).sum(axes)))),
    op("ArgMax", 1, "axis keepdims select_last_index", One(|call| position(call, Tensor::argmax))),
    op("ArgMin", 1, "axis keepdims select_last_index", One(|call| position(call, Tensor::argmin))),
    op("CumSum", 2, "exclusive reverse", One(|call| scan(call, Op::Add, Tensor::cumsum))),
    op("CumProd", 2, "exclusive reverse", One(|call| scan(call, Op::Mul, Tensor::cumprod))),
    op("LogCumSumExp", 1, "axis", One(log_cum_sum_exp)),
    op("Softmax", 1, "axis", One(|call| by_rows(call, call.input(0)?, |x, axis| x.softmax(axis)))),
    op("LogSoftmax", 1, "axis", One(|call| by_rows(call, call.input(0)?, |x, axis| x.log_softmax(axis)))),
    op("Hardmax", 1, "axis", One(hardmax)),
    op("NegativeLogLikelihoodLoss", 3, "ignore_index reduction", One(|call| loss(call, call.ranked(0, 2..=ANY)?))),
    op("SoftmaxCrossEntropyLoss", 3, "ignore_index reduction", Many(cross_entropy)),
];

/// As floats to compute in.
fn real(x: Tensor<'_>) -> Tensor<'_> {
    if x.dtype().is_float() { wide(x) } else { x.cast(DType::F64) }
}

fn reduce<'b>(call: &Call<'_, 'b>, fold: fn(Tensor<'b>, &[isize]) -> Tensor<'b>) -> Result<Tensor<'b>> {
    let x = call.input(0)?;
    let mut axes = call.axes(1, x.rank())?.unwrap_or_default();
    if axes.is_empty() && !call.flag("noop_with_empty_axes", false)? {
        axes = every_axis(x);
    }
    let folded = fold(x, &axes).cast(x.dtype());
    Ok(if call.flag("keepdims", true)? { folded.with_axes_of(x, &axes) } else { folded })
}

fn position<'b>(call: &Call<'_, 'b>, find: fn(Tensor<'b>, isize) -> Tensor<'b>) -> Result<Tensor<'b>> {
    let x = call.input(0)?;
    let axis = call.axis(0, x)?;
    ensure!(x.size(axis).gt(0).holds(), Invalid, "its axis is empty");
    let found = match call.flag("select_last_index", false)? {
        true => -find(x.flip(axis), axis).cast(DType::INDEX) + (x.size(axis) - 1),
        false => find(x, axis),
    };
    Ok(if call.flag("keepdims", true)? { found.unsqueeze(axis) } else { found }.cast(DType::I64))
}

fn scan<'b>(call: &Call<'_, 'b>, fold: Op, run: fn(Tensor<'b>, isize) -> Tensor<'b>) -> Result<Tensor<'b>> {
    let (x, is_reversed) = (call.input(0)?, call.flag("reverse", false)?);
    let axis = axis_among(call.fixed(1)?, x.rank())?;
    let turn = |x: Tensor<'b>| if is_reversed { x.flip(axis) } else { x };
    let shifted = || turn(x).pad(axis, 1, 0, x.identity(fold)).slice(axis, 0, x.size(axis));
    Ok(turn(run(if call.flag("exclusive", false)? { shifted() } else { turn(x) }, axis)))
}

/// Each prefix has a maximum of its own, so this is no plain scan. It doubles the prefixes' length in each pass.
fn log_cum_sum_exp<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let input = call.input(0)?;
    let (mut x, axis) = (wide(input), call.axis(0, input)?);
    for distance in (0..input.size(axis).most().next_power_of_two().ilog2()).map(|power| 1u64 << power) {
        let earlier = x.pad(axis, distance, 0, f64::NEG_INFINITY).slice(axis, 0, x.size(axis));
        let gap = x.eq(earlier).select(0, (x - earlier).abs());
        x = (x.maximum(earlier) + (-gap).exp().ln_1p()).contiguous();
    }
    Ok(x.cast(input.dtype()))
}

/// Before opset 13 a row is all axes from `axis` on.
fn by_rows<'b>(
    call: &Call<'_, 'b>,
    x: Tensor<'b>,
    run: impl Fn(Tensor<'b>, isize) -> Tensor<'b>,
) -> Result<Tensor<'b>> {
    let axis = call.axis(if call.opset < 13 { 1 } else { -1 }, x)?;
    let is_merged = call.opset < 13 && axis + 1 < x.rank() as isize;
    Ok(if is_merged { run(as_matrix(call, x, axis), 1).reshape(x.shape()) } else { run(x, axis) })
}

fn hardmax<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    by_rows(call, call.input(0)?, |x, axis| {
        x.positions(axis).eq(x.argmax(axis).unsqueeze(axis).cast(DType::INDEX)).cast(x.dtype())
    })
}

fn cross_entropy<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let logarithms = call.ranked(0, 2..=ANY)?.log_softmax(1);
    Ok(vec![loss(call, logarithms)?, logarithms])
}

fn loss<'b>(call: &Call<'_, 'b>, logarithms: Tensor<'b>) -> Result<Tensor<'b>> {
    let (x, labels) = (wide(logarithms), call.input(1)?.cast(DType::INDEX));
    let counts = call.given_int("ignore_index")?.map_or(labels.eq(labels), |ignored| labels.ne(ignored));
    let labels = call.wrapped(counts.select(labels, 0), x.size(1))?;
    let weights = match call.optional(2) {
        Some(weights) => counts.select(wide(weights).gather(0, labels), 0),
        None => counts.cast(x.dtype()),
    };
    let losses = counts.select(-x.take_along(1, labels.unsqueeze(1)).squeeze(1) * weights, 0);
    let result = match call.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.sum(&every_axis(losses)) / weights.sum(&every_axis(weights)),
        "sum" => losses.sum(&every_axis(losses)),
        _ => losses,
    };
    Ok(result.cast(logarithms.dtype()))
}

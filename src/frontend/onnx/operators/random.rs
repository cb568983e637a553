//! Random numbers. Each run draws new ones; nodes with a `seed` draw the same runs in every session.

use super::Run::{Many, One};
use super::call::wide;
use super::{Call, Operator, op};
use crate::error::Result;
use crate::frontend::Tensor;
use crate::frontend::onnx::graph::required;
use crate::frontend::onnx::trace::Number;
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("RandomNormal", 0, "dtype mean scale seed shape", One(normal)).random(),
    op("RandomNormalLike", 1, "dtype mean scale seed", One(normal)).random().reading_shape_of(0),
    op("RandomUniform", 0, "dtype high low seed shape", One(uniform)).random(),
    op("RandomUniformLike", 1, "dtype high low seed", One(uniform)).random().reading_shape_of(0),
    op("Bernoulli", 1, "dtype seed", One(bernoulli)).random(),
    op("Multinomial", 1, "dtype sample_size seed", One(multinomial)).random(),
    op("Dropout", 3, "is_test ratio seed", Many(dropout)).random(),
];

/// An odd number with no pattern in its bits, which sets the draws of one run apart.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The state holds a session's entropy, and the count of its runs.
fn key<'b>(call: &Call<'_, 'b>) -> Number<'b> {
    let mut seed = call.tracer.seed.borrow_mut();
    let (state, ..) = *seed.get_or_insert_with(|| {
        let name = call.tracer.buffer_name("random_state", None);
        (call.builder.state(&name, DType::U64, &[2]), name, call.node.to_string())
    });
    let stated = call.given_float("seed").ok().flatten().map(f64::to_bits).or(call
        .given_int("seed")
        .ok()
        .flatten()
        .map(|seed| seed as u64));
    let base = stated.map_or(state.at([0]), |seed| call.builder.constant(DType::U64, seed));
    base + state.at([1]) + SCATTER.wrapping_mul(call.tracer.traced.get() as u64)
}

/// The shape and the dtype of the result.
fn like<'b>(call: &Call<'_, 'b>, default: Option<DType>) -> Result<(Vec<Number<'b>>, DType)> {
    let sizes = match call.optional(0) {
        Some(like) => like.shape(),
        None => required("shape", call.given_ints("shape")?)?.iter().map(|&size| call.index(size)).collect(),
    };
    let dtype =
        call.element_of("dtype")?.map(|element| element.dtype()).or(default).or(call.optional(0).map(Tensor::dtype));
    Ok((sizes, dtype.unwrap_or(DType::F32)))
}

fn normal<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (sizes, dtype) = like(call, None)?;
    Ok((call.builder.random_normal(sizes, key(call)) * call.float("scale", 1.0)? + call.float("mean", 0.0)?)
        .cast(dtype))
}

fn uniform<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let ((sizes, dtype), low) = (like(call, None)?, call.float("low", 0.0)?);
    Ok((call.builder.random_uniform(sizes, key(call)) * (call.float("high", 1.0)? - low) + low).cast(dtype))
}

fn bernoulli<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (sizes, dtype) = like(call, None)?;
    Ok(call.builder.random_uniform(sizes, key(call)).lt(call.input(0)?.cast(DType::F32)).cast(dtype))
}

/// Each draw is the count of classes whose cumulative share it passes.
fn multinomial<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (shares, (_, dtype)) =
        (call.ranked(0, 2..=2)?.cast(DType::F32).softmax(1).cumsum(1), like(call, Some(DType::I32))?);
    let draws = call.builder.random_uniform((shares.size(0), call.count("sample_size", Some(1))?, 1), key(call));
    Ok(shares.unsqueeze(1).le(draws * shares.max(&[1]).along(0, 3)).sum(&[2]).cast(dtype))
}

fn dropout<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let (x, is_training) = (call.input(0)?, call.has(2) && call.fixed(2)? != 0);
    let share = if is_training && call.has(1) { call.number(1)?.fixed_float() } else { 0.5 };
    if !is_training || share == 0.0 {
        return Ok(vec![x, call.builder.full(if call.opset < 10 { x.dtype() } else { DType::BOOL }, x.shape(), 1)]);
    }
    let is_kept = call.builder.random_uniform(x.shape(), key(call)).ge(share);
    Ok(vec![is_kept.select(wide(x) / (1.0 - share), 0).cast(x.dtype()), is_kept])
}

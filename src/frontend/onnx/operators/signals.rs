//! Fourier transforms, and their windows and filters.

use std::f64::consts::TAU;

use super::Run::One;
use super::call::wide;
use super::{ANY, Call, Operator, op};
use crate::error::{Result, ensure};
use crate::frontend::Tensor;
use crate::frontend::builder::working;
use crate::frontend::onnx::graph::axis_among;
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("DFT", 3, "axis inverse onesided", One(dft)),
    op("STFT", 4, "onesided", One(stft)),
    op("HannWindow", 1, "output_datatype periodic", One(|call| window(call, [0.5, 0.5, 0.0]))),
    op("BlackmanWindow", 1, "output_datatype periodic", One(|call| window(call, [0.42, 0.5, 0.08]))),
    op("HammingWindow", 1, "alpha beta output_datatype periodic", One(hamming)),
    op("MelWeightMatrix", 5, "output_datatype", One(mel_weights)),
];

/// Transforms up to this length are one matrix product.
const DIRECT: i64 = 64;

/// Real and imaginary parts.
type Complex<'b> = [Tensor<'b>; 2];

/// `exp(-2 pi i * turns / length)`. Whole quarters are taken off first, so that those are exact.
fn roots<'b>(turns: Tensor<'b>, length: i64, dtype: DType) -> Complex<'b> {
    let quarters = turns.floor_mod(length) * 4;
    let (quadrant, rest, unit) = (quarters.floor_div(length), quarters.floor_mod(length), TAU / 4.0 / length as f64);
    let [sin, cos] = [rest, length - rest].map(|part| (part.cast(dtype) * unit).sin());
    let (is_odd, is_far) = ((quadrant & 1).eq(1), quadrant.ge(2));
    [is_odd.select(-sin, cos), is_odd.select(-cos, -sin)].map(|part| is_far.select(-part, part).contiguous())
}

fn product<'b>(
    [a, b]: Complex<'b>,
    [c, d]: Complex<'b>,
    times: fn(Tensor<'b>, Tensor<'b>) -> Tensor<'b>,
) -> Complex<'b> {
    [times(a, c) - times(b, d), times(a, d) + times(b, c)]
}

/// Along the last axis, by Cooley and Tukey's split into two shorter transforms. A prime length stays whole.
fn transform<'b>(call: &Call<'_, 'b>, x: Complex<'b>, length: i64) -> Complex<'b> {
    let table = |rows: i64, columns: i64| {
        roots(call.builder.arange(rows).unsqueeze(1) * call.builder.arange(columns), length, x[0].dtype())
    };
    let Some(short) = (2..=length.isqrt()).rfind(|factor| length > DIRECT && length % factor == 0) else {
        return product(x, table(length, length), Tensor::matmul);
    };
    let (long, turned) = (length / short, |x: Complex<'b>| x.map(|part| part.transpose(-1, -2)));
    let first = transform(call, turned(x.map(|part| part.unflatten(-1, [long, short]))), long);
    let second = transform(call, turned(product(first, table(short, long), |a, b| a * b)), short);
    turned(second).map(|part| part.flatten(-2, -1))
}

/// The parts of a tensor whose last axis has one or both.
fn parts<'b>(call: &Call<'_, 'b>, x: Tensor<'b>) -> Result<Complex<'b>> {
    let (count, real) = (x.size(-1).fixed(), wide(x).index(-1, 0));
    ensure!(count == 1 || count == 2, Invalid, "the last axis has {count} elements, but must have 1 or 2");
    Ok([real, if count == 2 { wide(x).index(-1, 1) } else { call.builder.full(real.dtype(), real.shape(), 0) }])
}

fn spectrum<'b>(call: &Call<'_, 'b>, x: Complex<'b>, length: i64, is_halved: bool) -> Result<Complex<'b>> {
    ensure!((1..1 << 30).contains(&length), Invalid, "the length of the transform is {length}");
    let x = x.map(|part| part.pad_or_cut(-1, call.index(0), length - part.size(-1), 0).fitted(-1, call.index(length)));
    Ok(transform(call, x, length).map(|part| part.slice(-1, 0, if is_halved { length / 2 + 1 } else { length })))
}

fn dft<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, is_inverse, is_halved) =
        (call.ranked(0, 2..=ANY)?, call.flag("inverse", false)?, call.flag("onesided", false)?);
    let axis = if call.has(2) { call.fixed(2)? } else { call.int("axis", if call.opset < 20 { 1 } else { -2 })? };
    let axis = axis_among(axis, x.rank())?;
    let ([real, imaginary], size) = (parts(call, x)?.map(|part| part.move_axis(axis, -1)), x.size(axis));
    let length = if call.has(1) {
        call.fixed(1)?
    } else if is_inverse && is_halved {
        2 * (size.fixed() - 1)
    } else {
        size.fixed()
    };
    let result = if is_inverse {
        // It is the transform with the parts swapped. A half that is left out mirrors the other, which so counts twice.
        let twice = real.positions(-1) * 2;
        let counts =
            (twice.le(length).cast(real.dtype()) + (twice.gt(0) & twice.lt(length)).cast(real.dtype())).contiguous();
        let swapped = [imaginary, real].map(|part| if is_halved { part * counts } else { part });
        let [imaginary, real] = spectrum(call, swapped, length, false)?.map(|part| part / length);
        if is_halved { vec![real] } else { vec![real, imaginary] }
    } else {
        spectrum(call, [real, imaginary], length, is_halved)?.to_vec()
    };
    Ok(call.builder.stack(&result, -1).move_axis(-2, axis).cast(x.dtype()))
}

fn stft<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, step, window) = (call.ranked(0, 2..=3)?, call.fixed(1)?, call.optional(2));
    let length = if call.has(3) { call.fixed(3)? } else { window.map_or(x.size(1), |window| window.size(0)).fixed() };
    ensure!((1..1 << 30).contains(&step) && length > 0, Invalid, "frames of {length} cannot be {step} apart");
    let frames = parts(call, if x.rank() == 2 { x.unsqueeze(2) } else { x })?
        .map(|part| part.at_least(1, length as u64).unfold(1, length as u64, step as u32, 1));
    let frames = frames.map(|part| window.map_or(part, |window| part * wide(window)));
    Ok(call.builder.stack(&spectrum(call, frames, length, call.flag("onesided", true)?)?, -1).cast(x.dtype()))
}

/// The type of the result, and the one to compute in.
fn dtypes(call: &Call<'_, '_>) -> Result<[DType; 2]> {
    let dtype = call.element_of("output_datatype")?.map_or(DType::F32, |element| element.dtype());
    Ok([dtype, if dtype.is_float() { working(dtype) } else { DType::F32 }])
}

/// A sum of cosines, with signs that alternate.
fn window<'b>(call: &Call<'_, 'b>, [constant, first, second]: [f64; 3]) -> Result<Tensor<'b>> {
    let (size, [dtype, float]) = (call.size(call.number(0)?)?.fixed(), dtypes(call)?);
    let period = if call.flag("periodic", true)? { size } else { size - 1 }.max(1);
    let cos = |multiple: i64| roots(call.builder.arange(size) * multiple, period, float)[0];
    Ok((constant - cos(1) * first + cos(2) * second).cast(dtype))
}

fn hamming<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [alpha, beta] = if call.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    window(call, [call.float("alpha", alpha)?, call.float("beta", beta)?, 0.0])
}

fn mel_weights<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (filters, length, rate) = (call.fixed(0)?, call.fixed(1)?, call.fixed(2)?);
    ensure!(
        (1..=1 << 12).contains(&filters) && length > 0 && rate > 0,
        Invalid,
        "it cannot have {filters} filters of {length} at {rate} Hz"
    );
    let [low, high] = [call.number(3)?, call.number(4)?].map(|edge| (edge.fixed_float() / 700.0).ln_1p());
    let bin = |at: i64| {
        ((length as f64 + 1.0) * 700.0 * (low + (high - low) * at as f64 / (filters + 2) as f64).exp_m1() / rate as f64)
            .floor()
    };
    let [dtype, float] = dtypes(call)?;
    let edges = call.builder.vector(float, (0..filters + 2).map(bin).collect::<Vec<_>>()).contiguous();
    let ([left, centre, right], bins) = (
        [0, 1, 2].map(|start| edges.slice(0, start, filters)),
        call.builder.arange(length / 2 + 1).cast(float).unsqueeze(1),
    );
    let slope = bins.lt(centre).select((bins - left) / (centre - left), (right - bins) / (right - centre));
    Ok(bins.eq(centre).select(1, slope.relu()).cast(dtype))
}

//! Linear quantisation, and products of quantised bytes.
//!
//! A product of two dequantised tensors takes their bytes too, where its scales can be applied to the sums.

use super::Run::{Many, One, Retypes};
use super::call::{axes_from, every_axis, plus, spread, times, wide};
use super::casts::converted;
use super::elementwise::activation;
use super::linear::turned;
use super::movement::filled;
use super::windows::{CONV, Geometry, RANKS, average_pool, global, operands, with_bias};
use super::{ANY, Call, Operator, op};
use crate::error::{Result, ensure};
use crate::frontend::Tensor;
use crate::frontend::data::element_count;
use crate::frontend::onnx::element::Element;
use crate::frontend::onnx::graph::required;
use crate::frontend::onnx::trace::Typed;
use crate::uop::DType;

const QUANTISE: &str = "axis block_size output_dtype precision saturate";

pub(super) static OPERATORS: &[Operator] = &[
    op("QuantizeLinear", 3, QUANTISE, Retypes(quantise)),
    op("DequantizeLinear", 3, "axis block_size output_dtype", Retypes(dequantise)),
    op("DynamicQuantizeLinear", 1, "", Many(|call| Ok(dynamic(call.input(0)?).to_vec()))),
    op("MatMulInteger", 4, "", One(|call| Ok(matmul(factor(call, 0, 2, -2)?, factor(call, 1, 3, -1)?)))),
    op("ConvInteger", 4, CONV, One(|call| conv(call, [0, 2], [1, 3]))),
    op("QLinearMatMul", 8, "", One(linear_matmul)),
    op("QLinearConv", 9, CONV, One(linear_conv)),
    op("com.microsoft.QuantizeLinear", 3, QUANTISE, Retypes(quantise)),
    op("com.microsoft.DequantizeLinear", 3, "axis", Retypes(dequantise)),
    op("com.microsoft.DynamicQuantizeMatMul", 5, "", One(dynamic_matmul)),
    op("com.microsoft.MatMulIntegerToFloat", 7, "", One(matmul_to_float)),
    op("com.microsoft.QGemm", 9, "alpha transA transB", One(gemm)),
    op("com.microsoft.QLinearAdd", 8, "", One(|call| stored(call, real(call, 0)? + real(call, 3)?, 6))),
    op("com.microsoft.QLinearMul", 8, "", One(|call| stored(call, real(call, 0)? * real(call, 3)?, 6))),
    op("com.microsoft.QLinearSigmoid", 5, "", One(|call| stored(call, real(call, 0)?.sigmoid(), 3))),
    op(
        "com.microsoft.QLinearLeakyRelu",
        5,
        "alpha",
        One(|call| stored(call, activation("leakyrelu", real(call, 0)?, call.given_float("alpha")?, None)?, 3)),
    ),
    op("com.microsoft.QLinearSoftmax", 5, "axis opset", One(softmax)),
    op("com.microsoft.QLinearConcat", ANY, "axis", One(concat)),
    op(
        "com.microsoft.QLinearGlobalAveragePool",
        5,
        "channels_last",
        One(|call| pooled(call, |x| Ok(global(x, Tensor::mean)))),
    ),
    op(
        "com.microsoft.QLinearAveragePool",
        5,
        "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides",
        One(|call| pooled(call, |x| average_pool(call, x))),
    ),
];

/// Integers, and the zero point that broadcasts with them. That is absent where it is known to be 0.
#[derive(Clone, Copy)]
pub(super) struct Factor<'b> {
    integers: Tensor<'b>,
    zero: Option<Tensor<'b>>,
}

/// Bytes with one scale, or with one for each position along an axis.
#[derive(Clone, Copy)]
pub(in crate::frontend::onnx) struct Quantised<'b> {
    factor: Factor<'b>,
    scale: Tensor<'b>,
    axis: Option<isize>,
}

fn is_single(tensor: Tensor<'_>) -> bool {
    tensor.shape().iter().all(|size| size.known() == Some(1))
}

/// A scale or a zero point that broadcasts with a tensor of this rank: a vector lies along an axis.
fn placed(part: Tensor<'_>, axis: isize, rank: usize) -> Tensor<'_> {
    match part.rank() {
        _ if is_single(part) => part.reshape(()),
        1 => part.along(axis, rank),
        _ => part,
    }
}

fn nonzero(zero: Option<Tensor<'_>>) -> Option<Tensor<'_>> {
    zero.filter(|zero| !zero.uniform().is_some_and(|number| number.is_constant() && number.fixed_float() == 0.0))
}

fn factor<'b>(call: &Call<'_, 'b>, integers: usize, zero: usize, axis: isize) -> Result<Factor<'b>> {
    let integers = call.input(integers)?;
    ensure!(integers.dtype().bytes() == 1, Invalid, "a factor must have 8 bits, but is {}", integers.dtype());
    Ok(Factor { integers, zero: nonzero(call.optional(zero)).map(|zero| placed(zero, axis, integers.rank())) })
}

impl<'b> Factor<'b> {
    fn centred(self, dtype: DType) -> Tensor<'b> {
        self.zero.map_or(self.integers.cast(dtype), |zero| self.integers.cast(dtype) - zero.cast(dtype))
    }

    fn map(self, change: impl Fn(Tensor<'b>) -> Result<Tensor<'b>>) -> Result<Self> {
        Ok(Self { integers: change(self.integers)?, zero: self.zero.map(change).transpose()? })
    }
}

/// `change` of a tensor, its scale and its zero point, each of which has an element for each of the tensor's.
fn by_blocks<'b>(
    call: &Call<'_, 'b>,
    change: impl Fn(Tensor<'b>, Tensor<'b>, Option<Tensor<'b>>) -> Result<Tensor<'b>>,
) -> Result<Tensor<'b>> {
    let ([x, scale], zero, block) = (call.first()?, nonzero(call.optional(2)), call.int("block_size", 0)?);
    let axis = if is_single(scale) { 0 } else { call.axis(1, x)? };
    if block <= 0 || is_single(scale) {
        let place = |part| spread(placed(part, axis, x.rank()), &x.shape());
        return change(x, place(scale), zero.map(place));
    }
    let (size, count) = (x.size(axis), scale.size(axis));
    let blocks = x
        .pad(axis, 0, call.size(count * block - size)?, 0)
        .fitted(axis, call.size(count * block)?)
        .unflatten(axis, (count, block));
    let place = |part: Tensor<'b>| spread(part.unsqueeze(axis + 1), &blocks.shape());
    Ok(change(blocks, place(scale), zero.map(place))?.flatten(axis, axis + 1).slice(axis, 0, size))
}

/// A ratio to its scale, rounded and shifted into integers.
fn to_integers<'b>(ratio: Tensor<'b>, zero: Option<Tensor<'b>>, to: Element) -> Tensor<'b> {
    plus(wide(ratio).round(), zero).clamp(to.least(), to.greatest()).cast(DType::I32).cast(to.dtype())
}

fn quantise<'b>(call: &Call<'_, 'b>) -> Result<Typed<'b>> {
    let to = call.typed(2).map(Typed::element).or(call.element_of("output_dtype")?).unwrap_or(DType::U8.into());
    let precision = call.element_of("precision")?.unwrap_or(call.element(1)?).dtype();
    let float = if precision.is_float() { precision } else { DType::F32 };
    let result = by_blocks(call, |x, scale, zero| {
        let ratio = x.cast(float) / scale.cast(float);
        if to.held.is_float() { converted(call, plus(wide(ratio), zero), to) } else { Ok(to_integers(ratio, zero, to)) }
    });
    Ok(Typed::of(result?, to))
}

fn dequantise<'b>(call: &Call<'_, 'b>) -> Result<Typed<'b>> {
    let [x, scale] = call.first()?;
    let dtype = call.element_of("output_dtype")?.map_or(scale.dtype(), Element::dtype);
    let tensor = by_blocks(call, |integers, scale, zero| {
        Ok((Factor { integers, zero }.centred(DType::F32) * scale.cast(DType::F32)).cast(dtype))
    })?;
    let is_bytes = x.dtype().is_int() && call.element(0)?.bits() == 8 && call.int("block_size", 0)? <= 0;
    let axis = if is_single(scale) { None } else { Some(call.axis(1, x)?) };
    let (factor, scale) = (|| factor(call, 0, 2, axis.unwrap_or(0)), placed(scale, 0, 1).cast(DType::F32));
    Ok(Typed {
        quantised: is_bytes.then(factor).transpose()?.map(|factor| Quantised { factor, scale, axis }),
        ..tensor.into()
    })
}

/// The bytes, the scale and the zero point that cover a tensor's range, and 0.
fn dynamic(x: Tensor<'_>) -> [Tensor<'_>; 3] {
    let [above, below] = [x, -x].map(|side| side.max(&every_axis(x)).relu());
    let scale = (above + below).eq(0).select(1, (above + below) / 255);
    let zero = (below / scale).clamp(0, 255).round();
    [to_integers(x / scale, Some(zero), DType::U8.into()), scale, zero.cast(DType::U8)]
}

/// The zero points are taken off the sums, so that the product is one of bytes.
fn matmul<'b>(a: Factor<'b>, b: Factor<'b>) -> Tensor<'b> {
    let [left, right] = [a, b].map(|factor| factor.integers.cast(DType::I32));
    if left.rank() < 2 || right.rank() < 2 {
        return a.centred(DType::I32).matmul(b.centred(DType::I32));
    }
    let mut sums = left.matmul(right);
    if let Some(zero) = a.zero {
        sums = sums - zero.cast(DType::I32) * b.centred(DType::I32).sum(&[-2]).unsqueeze(-2);
    }
    b.zero.map_or(sums, |zero| sums - left.sum(&[-1]).unsqueeze(-1) * zero.cast(DType::I32))
}

/// Like [`matmul`]. The input has one zero point, which is also its padding.
fn convolved<'b>(call: &Call<'_, 'b>, x: Factor<'b>, filter: Factor<'b>, geometry: &Geometry) -> Tensor<'b> {
    let (mut input, mut window) = (x.integers, geometry.window());
    if let Some(zero) = x.zero {
        for (axis, margins) in (2..).zip(&geometry.pads) {
            input = filled(input, axis, margins.map(|margin| call.index(margin)), zero);
        }
        window = window.with_padding(0);
    }
    let weights = if filter.zero.is_some() { filter.centred(DType::I16) } else { filter.integers }.cast(DType::I32);
    let sums = input.cast(DType::I32).conv(weights, window);
    x.zero
        .map_or(sums, |zero| sums - (zero.cast(DType::I32) * weights.sum(&axes_from(1, weights))).along(1, sums.rank()))
}

fn conv<'b>(
    call: &Call<'_, 'b>,
    [input, input_zero]: [usize; 2],
    [filter, filter_zero]: [usize; 2],
) -> Result<Tensor<'b>> {
    let (integers, weights, sides) = operands(call, input, filter)?;
    ensure!(call.optional(input_zero).is_none_or(is_single), Invalid, "its input must have one zero point");
    let x = Factor { integers, ..factor(call, input, input_zero, 0)? };
    Ok(convolved(
        call,
        x,
        Factor { integers: weights, ..factor(call, filter, filter_zero, 0)? },
        &Geometry::over(call, integers, sides)?,
    ))
}

/// The first two inputs as bytes, if the first has one scale, and the second one or else one along this axis. Sums of
/// this many terms must not overflow.
fn both<'b>(call: &Call<'_, 'b>, axis: isize, terms: u64) -> Option<[Quantised<'b>; 2]> {
    let [a, b] = [call.typed(0)?.quantised?, call.typed(1)?.quantised?];
    (a.axis.is_none() && b.axis.is_none_or(|own| own == axis) && terms <= 1 << 15).then_some([a, b])
}

pub(super) fn integer_matmul_of<'b>(call: &Call<'_, 'b>) -> Result<Option<Tensor<'b>>> {
    let (right, turn) = (call.input(1)?, isize::from(call.flag("transB", false)?));
    let bytes = || both(call, right.rank() as isize - 1 - turn, right.size(turn - 2).most());
    let Some([a, b]) = (right.rank() >= 2).then(bytes).flatten() else { return Ok(None) };
    let sums =
        matmul(a.factor.map(|part| turned(call, "transA", part))?, b.factor.map(|part| turned(call, "transB", part))?);
    Ok(Some(sums.cast(DType::F32) * (a.scale * b.scale)))
}

pub(super) fn integer_conv_of<'b>(call: &Call<'_, 'b>, geometry: &Geometry) -> Option<Tensor<'b>> {
    let [x, filter] = both(call, 0, element_count(call.optional(1)?.max_shape().get(1..)?))?;
    let sums = convolved(call, x.factor, filter.factor, geometry);
    Some(sums.cast(DType::F32) * placed(x.scale * filter.scale, 1, sums.rank()))
}

/// The input before a scale and a zero point, as floats.
fn real<'b>(call: &Call<'_, 'b>, input: usize) -> Result<Tensor<'b>> {
    Ok(factor(call, input, input + 2, 0)?.centred(DType::F32) * call.input(input + 1)?.reshape(()))
}

/// Floats as integers, by the input `scale` and the zero point after that.
fn stored<'b>(call: &Call<'_, 'b>, x: Tensor<'b>, scale: usize) -> Result<Tensor<'b>> {
    rescaled(call, x / call.input(scale)?.reshape(()).cast(DType::F32), scale + 1)
}

fn rescaled<'b>(call: &Call<'_, 'b>, ratio: Tensor<'b>, zero: usize) -> Result<Tensor<'b>> {
    let (to, zero) = (
        call.element(if call.has(zero) { zero } else { 0 })?,
        nonzero(call.optional(zero)).map(|zero| zero.reshape(())),
    );
    if to.held.is_float() { converted(call, plus(ratio, zero), to) } else { Ok(to_integers(ratio, zero, to)) }
}

fn scale_of<'b>(call: &Call<'_, 'b>, input: usize, axis: isize, rank: usize) -> Result<Tensor<'b>> {
    Ok(placed(call.input(input)?, axis, rank).cast(DType::F32))
}

fn linear_matmul<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (a, b) = (factor(call, 0, 2, -2)?, factor(call, 3, 5, -1)?);
    let sums =
        if a.integers.dtype().is_float() { a.centred(DType::F32).matmul(b.centred(DType::F32)) } else { matmul(a, b) };
    let scale = scale_of(call, 1, -2, 2)? * scale_of(call, 4, -1, 2)? / scale_of(call, 6, -2, 2)?;
    rescaled(call, sums.cast(DType::F32) * scale, 7)
}

fn linear_conv<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let sums = with_bias(conv(call, [0, 2], [3, 5])?, call.optional(8));
    let scale = |input| scale_of(call, input, 1, sums.rank());
    rescaled(call, sums.cast(DType::F32) * (scale(1)? * scale(4)? / scale(6)?), 7)
}

fn dynamic_matmul<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [integers, scale, zero] = dynamic(call.input(0)?);
    let sums = matmul(Factor { integers, zero: Some(zero) }, factor(call, 1, 3, -1)?);
    Ok(plus(sums.cast(DType::F32) * (scale * scale_of(call, 2, -1, 2)?), call.optional(4)))
}

fn matmul_to_float<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let sums = matmul(factor(call, 0, 4, -2)?, factor(call, 1, 5, -1)?).cast(DType::F32);
    Ok(plus(sums * (scale_of(call, 2, -1, 2)? * scale_of(call, 3, -1, 2)?), call.optional(6))
        .cast(call.input(2)?.dtype()))
}

fn gemm<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let a = factor(call, 0, 2, -2)?.map(|part| turned(call, "transA", part))?;
    let b = Factor { integers: turned(call, "transB", call.input(3)?)?, ..factor(call, 3, 5, -1)? };
    let sums = plus(matmul(a, b), call.optional(6)).cast(DType::F32);
    let scale = times(scale_of(call, 1, -2, 2)? * scale_of(call, 4, -1, 2)?, call.float("alpha", 1.0)?);
    if call.has(7) { rescaled(call, sums * (scale / scale_of(call, 7, -1, 2)?), 8) } else { Ok(sums * scale) }
}

fn softmax<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = real(call, 0)?;
    let axis = call.axis(-1, x)?;
    let rows = if call.int("opset", 13)? < 13 { x.flatten(axis, -1) } else { x };
    stored(call, rows.softmax(axis).reshape(x.shape()), 3)
}

fn concat<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let parts = (2..call.inputs.len().max(3)).step_by(3).map(|input| real(call, input)).collect::<Result<Vec<_>>>()?;
    stored(call, call.builder.concat(&parts, call.axis(required("axis", call.given_int("axis")?)?, parts[0])?), 0)
}

fn pooled<'b>(call: &Call<'_, 'b>, pool: impl FnOnce(Tensor<'b>) -> Result<Tensor<'b>>) -> Result<Tensor<'b>> {
    let channels = if call.flag("channels_last", false)? { -1 } else { 1 };
    _ = call.ranked(0, RANKS)?;
    stored(call, pool(real(call, 0)?.move_axis(channels, 1))?.move_axis(1, channels), 3)
}

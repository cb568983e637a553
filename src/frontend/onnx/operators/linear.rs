//! Matrix products.

use super::Run::One;
use super::call::{plus, times, wide};
use super::quantised::integer_matmul_of;
use super::{ANY, Call, Operator, op};
use crate::error::{Result, ensure};
use crate::frontend::Tensor;
use crate::frontend::onnx::graph::required;
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("MatMul", 2, "", One(|call| Ok(product(call)?.cast(call.input(0)?.dtype())))),
    op("Gemm", 3, "alpha beta transA transB", One(gemm)),
    op("Einsum", ANY, "equation", One(einsum)),
    op("GroupedMatMul", 4, "transB", One(grouped)),
    op("Det", 1, "", One(determinant)),
    op("com.microsoft.FusedMatMul", 2, "alpha transA transB transBatchA transBatchB", One(fused)),
];

/// The largest matrix whose determinant is taken, as each row takes kernels of its own.
const MOST_ROWS: i64 = 256;

/// A factor as the attribute `transA` or `transB` says.
pub(super) fn turned<'b>(call: &Call<'_, 'b>, name: &str, factor: Tensor<'b>) -> Result<Tensor<'b>> {
    Ok(if call.flag(name, false)? && factor.rank() > 1 { factor.transpose(-1, -2) } else { factor })
}

/// Of the first two inputs, in the type that it is summed in.
fn product<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [a, b] = call.first()?;
    ensure!(a.dtype() == b.dtype(), Invalid, "the factors are {} and {}", a.dtype(), b.dtype());
    let plain = wide(turned(call, "transA", a)?).matmul(wide(turned(call, "transB", b)?));
    Ok(integer_matmul_of(call)?.map_or(plain, |product| product.cast(plain.dtype())))
}

fn gemm<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (scaled, beta) = (times(product(call)?, call.float("alpha", 1.0)?), call.float("beta", 1.0)?);
    let added = call.optional(2).filter(|_| beta != 0.0).map(|c| times(wide(c), beta));
    Ok(plus(scaled, added).cast(call.input(0)?.dtype()))
}

fn fused<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let is_batch_turned = call.flag("transBatchA", false)? || call.flag("transBatchB", false)?;
    ensure!(!is_batch_turned, Unsupported, "transBatchA and transBatchB are not supported");
    gemm(call)
}

fn einsum<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    Ok(call.builder.einsum(required("equation", call.given_text("equation")?)?, &call.all()?))
}

fn grouped<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (rows, matrices) = (call.ranked(0, 2..=2)?, turned(call, "transB", call.ranked(1, 3..=3)?)?);
    let groups = call.wrapped(call.ranked(2, 2..=2)?, matrices.size(0))?;
    let products = wide(rows).unsqueeze(1).unsqueeze(1).matmul(wide(matrices.gather(0, groups))).squeeze(2);
    Ok(plus(products, call.optional(3).map(|bias| bias.gather(0, groups))).cast(rows.dtype()))
}

/// Gaussian elimination, with the greatest pivot of each column.
fn determinant<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let input = call.ranked(0, 2..=ANY)?;
    let (side, sizes) = (input.size(-1).fixed(), input.shape());
    ensure!(side <= MOST_ROWS, Limit, "a matrix of {side} rows is past the limit of {MOST_ROWS}");
    let mut x = wide(input).fitted(-1, call.index(side)).fitted(-2, call.index(side));
    let mut result = call.builder.full(x.dtype(), &sizes[..sizes.len() - 2], 1);
    for left in (0..side).rev() {
        let best = x.index(-1, 0).abs().argmax(-1).cast(DType::INDEX);
        let (chosen, rows) = (best.unsqueeze(-1).unsqueeze(-1), (call.builder.arange(left) + 1).unsqueeze(-1));
        let (top, others) = (x.take_along(-2, chosen), x.take_along(-2, rows.ne(chosen).select(rows, 0)));
        let pivot = top.slice(-1, 0, 1);
        result = (result * best.eq(0).select(pivot.reshape(best.shape()), -pivot.reshape(best.shape()))).contiguous();
        x = (others - pivot.eq(0).select(0, others.slice(-1, 0, 1) / pivot) * top).slice(-1, 1, left).contiguous();
    }
    Ok(result.cast(input.dtype()))
}

//! Normalising layers. Halves are computed in `f32`.

use super::Run::{Many, One};
use super::call::{axes_from, every_axis, plus, wide};
use super::{ANY, Call, Operator, op};
use crate::error::{Result, ensure};
use crate::frontend::onnx::graph::axis_among;
use crate::frontend::{Tensor, Window};
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("BatchNormalization", 5, "epsilon momentum spatial training_mode is_test", Many(batch)),
    op("InstanceNormalization", 3, "epsilon", One(instance)),
    op("GroupNormalization", 3, "epsilon num_groups stash_type", One(group)),
    op("LayerNormalization", 3, "axis epsilon stash_type", Many(|call| layer(call, true))),
    op("RMSNormalization", 2, "axis epsilon stash_type", Many(|call| layer(call, false))),
    op("SimplifiedLayerNormalization", 2, "axis epsilon stash_type", Many(|call| layer(call, false))),
    op("MeanVarianceNormalization", 1, "axes epsilon", One(mean_variance)),
    op("LpNormalization", 1, "axis p", One(unit_length)),
    op("LRN", 1, "alpha beta bias size", One(local_response)),
    op("com.microsoft.EmbedLayerNormalization", 9, "epsilon mask_index_type", Many(embed)),
    op("com.microsoft.SkipLayerNormalization", 5, "epsilon", Many(|call| skip(call, true))),
    op("com.microsoft.SkipSimplifiedLayerNormalization", 4, "epsilon", Many(|call| skip(call, false))),
];

/// Times input 1 and plus input 2, which have an element for each channel.
fn by_channel<'b>(call: &Call<'_, 'b>, x: Tensor<'b>) -> Result<Tensor<'b>> {
    let [input, gain, bias] = call.first()?;
    let [gain, bias] = [gain, bias].map(|vector| vector.cast(x.dtype()).along(1, x.rank()));
    Ok((x * gain + bias).cast(input.dtype()))
}

fn batch<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let (input, epsilon) = (call.ranked(0, 2..=ANY)?, call.float("epsilon", 1e-5)?);
    let (x, [_, gain, bias, mean, variance]) = (wide(input), call.first()?);
    if call.flag("training_mode", false)? {
        let axes: Vec<isize> = every_axis(x).into_iter().filter(|&axis| axis != 1).collect();
        let (own, kept) = (x.normalised(&axes, epsilon, true), call.float("momentum", 0.9)?);
        let running = [(mean, own.mean), (variance, own.variance)]
            .map(|(old, new)| (old.cast(x.dtype()) * kept + new.reshape([-1]) * (1.0 - kept)).cast(old.dtype()));
        return Ok([by_channel(call, own.result)?].into_iter().chain(running).collect());
    }
    // Without `spatial` they have the shape of a whole sample.
    let place = |part: Tensor<'b>| if part.rank() == 1 { part.along(1, x.rank()) } else { part }.cast(x.dtype());
    let [gain, bias, mean, variance] = [gain, bias, mean, variance].map(place);
    Ok(vec![((x - mean) * (gain / (variance + epsilon).sqrt()) + bias).cast(input.dtype())])
}

fn instance<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.ranked(0, 3..=ANY)?;
    by_channel(call, x.normalised(&axes_from(2, x), call.float("epsilon", 1e-5)?, true).result)
}

fn group<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.ranked(0, 2..=ANY)?.unflatten(1, [call.count("num_groups", None)?, -1]);
    let result = x.normalised(&axes_from(2, x), call.float("epsilon", 1e-5)?, true).result;
    // Opset 18 has a gain for each group.
    Ok(if call.opset < 21 { by_channel(call, result)?.flatten(1, 2) } else { by_channel(call, result.flatten(1, 2))? })
}

fn layer<'b>(call: &Call<'_, 'b>, is_centred: bool) -> Result<Vec<Tensor<'b>>> {
    let [x, gain] = call.first()?;
    let own = x.normalised(&axes_from(call.axis(-1, x)?, x), call.float("epsilon", 1e-5)?, is_centred);
    let stash = call.element_of("stash_type")?.map_or(DType::F32, |element| element.dtype());
    let result = plus(own.result * gain.cast(own.result.dtype()), call.optional(2)).cast(gain.dtype());
    let statistics = is_centred.then_some(own.mean).into_iter().chain([own.scale]);
    Ok([result].into_iter().chain(statistics.map(|part| part.cast(stash))).collect())
}

fn skip<'b>(call: &Call<'_, 'b>, is_centred: bool) -> Result<Vec<Tensor<'b>>> {
    let [x, skipped, gain] = call.first()?;
    let (shift, bias) = if is_centred { (call.optional(3), call.optional(4)) } else { (None, call.optional(3)) };
    let sum = plus(wide(x) + wide(skipped), bias);
    let own = sum.normalised(&[-1], call.float("epsilon", 1e-12)?, is_centred);
    Ok(vec![plus(own.result * wide(gain), shift).cast(x.dtype()), own.mean, own.scale, sum.cast(x.dtype())])
}

/// The embeddings of words, positions and segments, normalised; each sequence's length by its mask; and their sum.
fn embed<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let (words, dtype) = (call.ranked(0, 2..=2)?, call.input(2)?.dtype());
    let rows = |table: usize, indices| {
        call.input(table).and_then(|table| Ok(wide(table.gather(0, call.wrapped(indices, table.size(0))?))))
    };
    let segments = call.optional(1).map(|segments| rows(4, segments)).transpose()?;
    let sum = plus(rows(2, words)? + rows(3, call.optional(8).unwrap_or(words.positions(1)))?, segments);
    let result =
        sum.normalised(&[-1], call.float("epsilon", 1e-12)?, true).result * wide(call.input(5)?) + wide(call.input(6)?);
    let lengths = call.optional(7).unwrap_or(call.builder.full(DType::I32, words.shape(), 0)).eq(1).sum(&[1]);
    Ok(vec![result.cast(dtype), lengths, sum.cast(dtype)])
}

fn mean_variance<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = call.input(0)?;
    let axes = call.given_ints("axes")?.unwrap_or(&[0, 2, 3]).iter().map(|&axis| axis_among(axis, x.rank()));
    let axes = Some(axes.collect::<Result<Vec<_>>>()?).filter(|axes| !axes.is_empty()).unwrap_or_else(|| every_axis(x));
    let own = x.normalised(&axes, 0.0, true);
    Ok(((wide(x) - own.mean) / (own.variance.sqrt() + call.float("epsilon", 1e-9)?)).cast(x.dtype()))
}

fn unit_length<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (input, order) = (call.input(0)?, call.int("p", 2)?);
    ensure!(order == 1 || order == 2, Invalid, "p is {order}, but must be 1 or 2");
    let (x, axis) = (wide(input), call.axis(-1, input)?);
    let length = if order == 1 { x.abs().sum(&[axis]) } else { (x * x).sum(&[axis]).sqrt() }.unsqueeze(axis);
    Ok(length.eq(0).select(0, x / length).cast(input.dtype()))
}

fn local_response<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (input, size) = (call.ranked(0, 3..=ANY)?, call.count("size", None)? as u32);
    let (x, window) = (wide(input), Window::default().with_paddings(&[[(size - 1) / 2, size / 2]]));
    let sums = (x * x).move_axis(1, -1).sum_pool(&[size.into()], window).move_axis(-1, 1);
    let base = sums * (call.float("alpha", 1e-4)? / f64::from(size)) + call.float("bias", 1.0)?;
    Ok((x * (base.log2() * -call.float("beta", 0.75)?).exp2()).cast(input.dtype()))
}

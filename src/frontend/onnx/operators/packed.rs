//! Integers of a few bits, packed into bytes.

use super::Run::{One, Retypes};
use super::call::{plus, spread, wide};
use super::{ANY, Call, Operator, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::onnx::graph::{axis_among, required};
use crate::frontend::onnx::trace::Typed;
use crate::frontend::{BlockFormat, Tensor};
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("Pack", 1, "axis bits group_size output_type radix", One(pack)),
    op("Unpack", 2, "axis bits group_size radix", One(unpack)),
    op("DequantizePacked", 1, "format output_dtype shape", One(dequantise_blocks)),
    op("com.microsoft.MatMulNBits", 6, "K N accuracy_level bits block_size weight_prepacked", One(matmul)),
    op("com.microsoft.GatherBlockQuantized", 4, "bits block_size gather_axis quantize_axis", Retypes(gather)),
];

/// The fields of each byte along a new last axis, the lowest first, as `u8` or `i8`.
pub(in crate::frontend::onnx) fn unpacked(bytes: Tensor<'_>, bits: u32, dtype: DType) -> Tensor<'_> {
    fields(bytes.unsqueeze(-1), -1, bits, dtype)
}

/// The same, along an axis of size 1. The bytes are broadcast first, as arithmetic before that would be stored.
fn fields(bytes: Tensor<'_>, axis: isize, bits: u32, dtype: DType) -> Tensor<'_> {
    let bytes = bytes.tile(axis, 8 / bits);
    let field = |at: u32| match dtype.scalar().is_signed() {
        true => (bytes.bitcast(dtype) << (8 - bits - at * bits)) >> (8 - bits),
        false => (bytes >> (at * bits)) & (u8::MAX >> (8 - bits)),
    };
    (1..8 / bits).fold(field(0), |earlier, at| bytes.positions(axis).lt(at).select(earlier, field(at)))
}

fn field_bits(call: &Call<'_, '_>) -> Result<u32> {
    let bits = call.int("bits", 4)?;
    ensure!([2, 4, 8].contains(&bits), Unsupported, "fields of {bits} bits are not supported");
    Ok(bits as u32)
}

fn matmul<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let ([a, bytes, scales], bits) = (call.first()?, field_bits(call)?);
    ensure!(
        !call.has(4) && call.int("weight_prepacked", 0)? == 0,
        Unsupported,
        "g_idx and weight_prepacked are not supported"
    );
    let (terms, outputs, block) = (call.count("K", None)?, call.count("N", None)?, call.count("block_size", None)?);
    let (blocks, each) = ((terms + block - 1) / block, i64::from(8 / bits));
    let x = a
        .fitted(-1, call.index(terms))
        .pad(-1, 0, blocks * block - terms, 0)
        .unflatten(-1, [blocks, block / each, each]);
    // A block's terms go field by field, so that neighbouring terms are neighbouring bytes.
    let (x, mut bytes) =
        (x.transpose(-1, -2).contiguous().flatten(-3, -1), bytes.reshape([outputs, blocks, 1, block / each]));
    let zeros = call.optional(3).map(|zeros| match zeros.dtype() {
        DType::U8 => unpacked(zeros.reshape([outputs, -1]), bits, DType::U8).flatten(1, 2).slice(1, 0, blocks),
        _ => zeros,
    });
    // At this level the model allows its activations to be rounded to bytes.
    let is_rounded =
        call.int("accuracy_level", 0)? == 4 && bits < 8 && zeros.is_none_or(|zeros| zeros.dtype().is_int());
    if is_rounded {
        bytes = bytes.expand([&x.shape()[..x.rank().saturating_sub(1)], &bytes.shape()].concat());
    }
    let digits = fields(bytes, -2, bits, DType::U8).cast(if is_rounded { DType::I32 } else { wide(a).dtype() });
    let whole = |part: Tensor<'b>| spread(part.reshape([outputs, blocks, 1, 1]), &digits.shape()).cast(digits.dtype());
    let centred = zeros.map_or(digits - (1 << (bits - 1)), |zeros| digits - whole(zeros));
    let sums = match is_rounded {
        true => {
            x.matmul_scaled(centred, spread(scales.reshape([outputs, blocks]), &bytes.index(-1, 0).squeeze(-1).shape()))
        }
        false => wide(x).matmul(wide((centred * whole(scales)).cast(a.dtype())).flatten(1, 3).transpose(0, 1)),
    };
    Ok(plus(sums, call.optional(5)).cast(a.dtype()))
}

fn gather<'b>(call: &Call<'_, 'b>) -> Result<Typed<'b>> {
    let ([data, indices, scales], block) = (call.first()?, call.count("block_size", Some(128))?);
    let (rows, along) = (
        axis_among(call.int("gather_axis", 0)?, data.rank())?,
        axis_among(call.int("quantize_axis", 1)?, data.rank())?,
    );
    ensure!(data.dtype().is_int(), Unsupported, "a table of {} is not supported", call.element(0)?.name());
    ensure!(rows != along, Unsupported, "gathering along the quantised axis is not supported");
    let (bits, is_packed, indices) = (field_bits(call)?, call.element(0)?.bits() == 8, indices.cast(DType::INDEX));
    let pick = |table: Tensor<'b>| table.gather(rows, indices.lt(0).select(indices + data.size(rows), indices));
    let open = |picked: Tensor<'b>| {
        if is_packed { unpacked(picked, bits, DType::U8).flatten(-2, -1) } else { picked }.cast(DType::F32)
    };
    let (digits, axis) = (open(pick(data)), if along < rows { along } else { along + indices.rank() as isize - 1 });
    let whole = |part: Tensor<'b>| part.repeat(axis, block).slice(axis, 0, digits.size(axis));
    let centred = match call.optional(3) {
        Some(zeros) => digits - whole(open(pick(zeros))),
        None => digits - if is_packed { 1 << (bits - 1) } else { 0 },
    };
    Ok((centred * whole(pick(scales)).cast(DType::F32)).cast(scales.dtype()).into())
}

fn dequantise_blocks<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    use BlockFormat as B;
    let name = required("format", call.given_text("format")?)?;
    let known = [B::Q4_0, B::Q4_1, B::Q5_0, B::Q5_1, B::Q8_0, B::Q4_K, B::Q5_K, B::Q6_K];
    let Some(format) = known.into_iter().find(|format| format!("gguf:{format}").to_lowercase() == name) else {
        bail!(Unsupported, "the format {:?} is not supported", crate::frontend::files::excerpt(name))
    };
    let (mut sizes, dtype) = (required("shape", call.given_ints("shape")?)?.to_vec(), call.element_of("output_dtype")?);
    let row = sizes.pop().filter(|&row| row >= 0 && (row as u64).is_multiple_of(format.elements()));
    sizes.push((required("shape", row)? / format.elements() as i64).saturating_mul(format.bytes() as i64));
    Ok(call.input(0)?.reshape(sizes).unpack(format).cast(dtype.map_or(DType::F32, |element| element.dtype())))
}

/// The radix, the codes in a group, and a group's bits.
fn grouping(call: &Call<'_, '_>) -> Result<[i64; 3]> {
    let (radix, size) = match call.given_int("bits")? {
        Some(bits) => (1 << bits.clamp(0, 9), 1),
        None => (call.count("radix", None)?, call.count("group_size", None)?),
    };
    let count = radix.checked_pow(size as u32).filter(|_| (2..=256).contains(&radix));
    let Some(count) = count else { bail!(Invalid, "groups of {size} codes in radix {radix} cannot be packed") };
    Ok([radix, size, i64::from((count - 1).ilog2()) + 1])
}

/// The first digits of each number in a radix, along its last axis.
fn digits<'b>(call: &Call<'_, 'b>, numbers: Tensor<'b>, radix: i64, count: i64) -> Tensor<'b> {
    (numbers.cast(DType::U64).unsqueeze(-1) / powers(call, radix, count) % radix).flatten(-2, -1)
}

/// The numbers that each run of digits along the last axis makes. Zeros fill the last.
fn numbers<'b>(call: &Call<'_, 'b>, digits: Tensor<'b>, radix: i64, count: i64) -> Result<Tensor<'b>> {
    let runs = call.size((digits.size(-1) + (count - 1)).floor_div(count))?;
    let whole = digits
        .cast(DType::U64)
        .pad(-1, 0, call.size(runs * count - digits.size(-1))?, 0)
        .fitted(-1, call.size(runs * count)?);
    Ok((whole.unflatten(-1, (runs, count)) * powers(call, radix, count)).sum(&[-1]))
}

fn powers<'b>(call: &Call<'_, 'b>, radix: i64, count: i64) -> Tensor<'b> {
    call.builder.vector(DType::U64, (0..count as u32).map(|power| (radix as u64).pow(power)).collect::<Vec<_>>())
}

fn pack<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, [radix, size, width]) = (call.ranked(0, 1..=ANY)?, grouping(call)?);
    let (axis, word) =
        (call.axis(-1, x)?, call.element_of("output_type")?.map_or(DType::U8, |element| element.dtype()));
    call.fail_if(x.cast(DType::I32).ge(radix), "a code is not below the radix");
    let bits = digits(call, numbers(call, x.move_axis(axis, -1), radix, size)?, 2, width);
    Ok(numbers(call, bits, 2, 8 * word.bytes() as i64)?.cast(word).move_axis(-1, axis))
}

fn unpack<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (x, count, [radix, size, width]) = (call.ranked(0, 1..=ANY)?, call.size(call.number(1)?)?, grouping(call)?);
    let axis = call.axis(-1, x)?;
    let bits = digits(call, x.move_axis(axis, -1), 2, 8 * x.dtype().bytes() as i64);
    Ok(digits(call, numbers(call, bits, 2, width)?, radix, size)
        .slice(-1, 0, count)
        .cast(DType::U8)
        .move_axis(-1, axis))
}

//! Conversions between types.

use super::Run::Retypes;
use super::call::wide;
use super::{Call, Operator, op};
use crate::error::{Result, ensure};
use crate::frontend::Tensor;
use crate::frontend::onnx::element::{Element, Narrow};
use crate::frontend::onnx::graph::required;
use crate::frontend::onnx::trace::Typed;
use crate::uop::{DType, Scalar};

pub(super) static OPERATORS: &[Operator] = &[
    op("Cast", 1, "to saturate round_mode", Retypes(|call| cast(call, required("to", call.element_of("to")?)?))),
    op("CastLike", 2, "saturate round_mode", Retypes(|call| cast(call, call.element(1)?))).reading_shape_of(1),
    op("BitCast", 1, "to", Retypes(bitcast)),
];

/// The bits of an `f32` that hold its exponent.
const EXPONENT: u32 = 0xff << 23;

fn cast<'b>(call: &Call<'_, 'b>, to: Element) -> Result<Typed<'b>> {
    let x = call.input(0)?;
    Ok(Typed::of(if call.element(0)? == to { x } else { converted(call, x, to)? }, to))
}

/// Rounded to a type, as the attributes `saturate` and `round_mode` say.
pub(super) fn converted<'b>(call: &Call<'_, 'b>, x: Tensor<'b>, to: Element) -> Result<Tensor<'b>> {
    let (saturates, single) = (call.flag("saturate", true)?, x.cast(DType::F32));
    Ok(match (to.narrow, to.held) {
        // A float outside the range has no stated result. ONNX's own runner gives 0.
        (Some(Narrow::Int(_)), _) if x.dtype().is_float() => {
            (single.gt(to.least() - 1.0) & single.lt(to.greatest() + 1.0)).select(single, 0).cast(to.dtype())
        }
        (Some(Narrow::Int(bits)), _) => (x.cast(DType::I32).cast(to.dtype()) << (8 - bits)) >> (8 - bits),
        (Some(Narrow::Float { mantissa, bias, .. }), _) => {
            let has_nan = to.bits() == 8;
            let x = if saturates || !has_nan { single.clamp(-to.greatest(), to.greatest()) } else { single };
            let binade = (x.bitcast(DType::U32) & EXPONENT).bitcast(DType::F32).maximum(2f64.powi(1 - bias));
            let step = binade * 0.5f64.powi(mantissa as i32);
            let rounded = (x / step).round() * step;
            match has_nan {
                true => rounded.abs().gt(to.greatest()).select(f64::NAN, rounded + 0.0),
                false => x.is_nan().select(-0.0, rounded),
            }
        }
        (Some(Narrow::Power), _) => {
            let (least, greatest) = (2f64.powi(-127), 2f64.powi(127));
            let carry = match call.choice("round_mode", &["up", "down", "nearest"])? {
                "up" => (1u32 << 23) - 1,
                "nearest" => 1 << 22,
                _ => 0,
            };
            let (size, is_outside) = (single.abs(), single.abs().lt(least) | single.abs().gt(greatest));
            let power = ((size.clamp(0, greatest).bitcast(DType::U32) + carry) & EXPONENT).bitcast(DType::F32);
            (size.is_nan() | (is_outside & !saturates))
                .select(f64::NAN, size.gt(least).select(power.maximum(least), least))
        }
        // The cast to one saturates, and that to the other does not.
        (None, Scalar::F8E4M3) if !saturates => single.abs().gt(464).select(f64::NAN, single).cast(to.dtype()),
        (None, Scalar::F8E5M2) if saturates => single.clamp(-to.greatest(), to.greatest()).cast(to.dtype()),
        (None, held) if x.dtype().scalar().is_fp8() || held.is_fp8() => wide(x).cast(to.dtype()),
        (None, _) => x.cast(to.dtype()),
    })
}

fn bitcast<'b>(call: &Call<'_, 'b>) -> Result<Typed<'b>> {
    let (x, from, to) = (call.input(0)?, call.element(0)?, required("to", call.element_of("to")?)?);
    ensure!(from.bits() == to.bits(), Invalid, "{} and {} differ in width", from.name(), to.name());
    ensure!(
        from.narrow.or(to.narrow).is_none(),
        Unsupported,
        "BitCast from {} to {} is not supported",
        from.name(),
        to.name()
    );
    let bits = if x.dtype().is_bool() { x.cast(DType::U8) } else { x };
    let result = if to.dtype().is_bool() { bits.bitcast(DType::U8).ne(0) } else { bits.bitcast(to.dtype()) };
    Ok(result.into())
}

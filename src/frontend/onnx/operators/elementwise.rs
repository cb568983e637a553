//! Arithmetic, logic and activations.

use super::Run::{Map, One, Zip};
use super::call::{plus, wide};
use super::{ANY, Call, Operator, op};
use crate::error::{Result, bail};
use crate::frontend::Tensor;
use crate::frontend::files::excerpt;
use crate::uop::DType;

pub(super) static OPERATORS: &[Operator] = &[
    op("Abs", 1, "", Map(|x| x.abs())),
    op("Acos", 1, "", Map(|x| x.acos())),
    op("Acosh", 1, "", Map(|x| x.acosh())),
    op("Asin", 1, "", Map(|x| x.asin())),
    op("Asinh", 1, "", Map(|x| x.asinh())),
    op("Atan", 1, "", Map(|x| x.atan())),
    op("Atanh", 1, "", Map(|x| x.atanh())),
    op("BitwiseNot", 1, "", Map(|x| !x)),
    op("Ceil", 1, "", Map(|x| x.ceil())),
    op("Cos", 1, "", Map(|x| x.cos())),
    op("Cosh", 1, "", Map(|x| x.cosh())),
    op("Erf", 1, "", Map(|x| x.erf())),
    op("Exp", 1, "", Map(|x| x.exp())),
    op("Expm1", 1, "", Map(|x| x.exp_m1())),
    op("Floor", 1, "", Map(|x| x.floor())),
    op("IsNaN", 1, "", Map(|x| wide(x).is_nan())),
    op("Log", 1, "", Map(|x| x.ln())),
    op("Log1p", 1, "", Map(|x| x.ln_1p())),
    op("Neg", 1, "", Map(|x| -x)),
    op("Not", 1, "", Map(|x| !x)),
    op("Reciprocal", 1, "", Map(|x| x.recip())),
    op("Round", 1, "", Map(|x| x.round())),
    op("Sign", 1, "", Map(|x| x.sign())),
    op("Sin", 1, "", Map(|x| x.sin())),
    op("Sinh", 1, "", Map(|x| x.sinh())),
    op("Sqrt", 1, "", Map(|x| x.sqrt())),
    op("Tan", 1, "", Map(|x| x.tan())),
    op("IsInf", 1, "detect_negative detect_positive", One(is_infinite)),
    op("Add", 2, "", Zip(|a, b| a + b)),
    op("And", 2, "", Zip(|a, b| a & b)),
    op("BitwiseAnd", 2, "", Zip(|a, b| a & b)),
    op("BitwiseOr", 2, "", Zip(|a, b| a | b)),
    op("BitwiseXor", 2, "", Zip(|a, b| a ^ b)),
    op("Div", 2, "", Zip(|a, b| a / b)),
    op("Equal", 2, "", Zip(|a, b| a.eq(b))),
    op("Greater", 2, "", Zip(|a, b| a.gt(b))),
    op("GreaterOrEqual", 2, "", Zip(|a, b| a.ge(b))),
    op("Less", 2, "", Zip(|a, b| a.lt(b))),
    op("LessOrEqual", 2, "", Zip(|a, b| a.le(b))),
    op("Mul", 2, "", Zip(|a, b| a * b)),
    op("Or", 2, "", Zip(|a, b| a | b)),
    op("PRelu", 2, "", Zip(|x, slope| x.lt(0).select(x * slope, x))),
    op("Sub", 2, "", Zip(|a, b| a - b)),
    op("Xor", 2, "", Zip(|a, b| a ^ b)),
    op("BitShift", 2, "direction", One(shift)),
    op("Mod", 2, "fmod", One(remainder)),
    op("Pow", 2, "", One(power)),
    op("Clip", 3, "min max", One(clip)),
    op("Where", 3, "", One(|call| call.first().map(|[test, a, b]| test.select(a, b)))),
    op("Max", ANY, "", One(|call| combined(call, Tensor::maximum))),
    op("Min", ANY, "", One(|call| combined(call, Tensor::minimum))),
    op("Sum", ANY, "", One(|call| combined(call, |a, b| a + b))),
    op("Mean", ANY, "", One(|call| Ok(combined(call, |a, b| a + b)? / call.inputs.len()))),
    op("Celu", 1, "alpha", One(activate)),
    op("Elu", 1, "alpha", One(activate)),
    op("HardSigmoid", 1, "alpha beta", One(activate)),
    op("HardSwish", 1, "", One(activate)),
    op("LeakyRelu", 1, "alpha", One(activate)),
    op("Mish", 1, "", One(activate)),
    op("Relu", 1, "", Map(|x| x.relu())),
    op("Selu", 1, "alpha gamma", One(activate)),
    op("Sigmoid", 1, "", Map(|x| x.sigmoid())),
    op("Softplus", 1, "", Map(|x| x.softplus())),
    op("Softsign", 1, "", One(activate)),
    op("Swish", 1, "alpha", One(activate)),
    op("Tanh", 1, "", Map(|x| x.tanh())),
    op("ThresholdedRelu", 1, "alpha", One(activate)),
    op("Shrink", 1, "bias lambd", One(shrink)),
    op("Gelu", 1, "approximate", One(|call| gelu(call, call.input(0)?))),
    op("GeGLU", 2, "approximate", One(|call| gated(call, gelu(call, wide(call.input(0)?))?))),
    op("SwiGLU", 2, "alpha", One(swiglu)),
    op("com.microsoft.Gelu", 1, "", Map(|x| x.gelu_erf())),
    op("com.microsoft.BiasGelu", 2, "", Zip(|x, bias| (x + bias).gelu_erf())),
    op("com.microsoft.FastGelu", 2, "", One(|call| Ok(plus(call.input(0)?, call.optional(1)).gelu()))),
    op("com.microsoft.QuickGelu", 1, "alpha", One(activate)),
];

/// An activation by its name in any case, with its parameters or their defaults.
pub(super) fn activation<'b>(
    name: &str,
    input: Tensor<'b>,
    alpha: Option<f64>,
    beta: Option<f64>,
) -> Result<Tensor<'b>> {
    let (x, or) = (wide(input), |given: Option<f64>, default: f32| given.unwrap_or(default.into()));
    let result = match &*name.to_ascii_lowercase() {
        "affine" => x * or(alpha, 1.0) + or(beta, 0.0),
        "celu" => x.lt(0).select((x / or(alpha, 1.0)).exp_m1() * or(alpha, 1.0), x),
        "elu" => x.lt(0).select(x.exp_m1() * or(alpha, 1.0), x),
        "hardsigmoid" => (x * or(alpha, 0.2) + or(beta, 0.5)).clamp(0, 1),
        "hardswish" => x * (x * (1.0 / 6.0) + 0.5).clamp(0, 1),
        "leakyrelu" => x.lt(0).select(x * or(alpha, 0.01), x),
        "mish" => x * x.softplus().tanh(),
        "quickgelu" => x * (x * or(alpha, 1.702)).sigmoid(),
        "relu" => x.relu(),
        "scaledtanh" => (x * or(beta, 1.0)).tanh() * or(alpha, 1.0),
        "selu" => x.lt(0).select(x.exp_m1() * or(alpha, 1.673_263_2), x) * or(beta, 1.050_701),
        "sigmoid" => x.sigmoid(),
        "softplus" => x.softplus(),
        "softsign" => x / (x.abs() + 1),
        "swish" => x * (x * or(alpha, 1.0)).sigmoid(),
        "tanh" => x.tanh(),
        "thresholdedrelu" => x.gt(or(alpha, 1.0)).select(x, 0),
        _ => bail!(Unsupported, "the activation {:?} is not supported", excerpt(name)),
    };
    Ok(result.cast(input.dtype()))
}

fn activate<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let second = call.given_float("beta")?.or(call.given_float("gamma")?);
    activation(call.operator.qualified().1, call.input(0)?, call.given_float("alpha")?, second)
}

fn gelu<'b>(call: &Call<'_, 'b>, x: Tensor<'b>) -> Result<Tensor<'b>> {
    Ok(if call.choice("approximate", &["none", "tanh"])? == "tanh" { x.gelu() } else { x.gelu_erf() })
}

fn swiglu<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    gated(call, activation("swish", wide(call.input(0)?), call.given_float("alpha")?, None)?)
}

fn gated<'b>(call: &Call<'_, 'b>, gate: Tensor<'b>) -> Result<Tensor<'b>> {
    call.input(1).map(|value| (gate * wide(value)).cast(value.dtype()))
}

fn shrink<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let (input, bias, limit) = (call.input(0)?, call.float("bias", 0.0)?, call.float("lambd", 0.5)?);
    let x = if input.dtype().is_float() { input } else { input.cast(DType::F64) };
    Ok(x.lt(-limit).select(x + bias, x.gt(limit).select(x - bias, 0)).cast(input.dtype()))
}

fn is_infinite<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let x = wide(call.input(0)?);
    let (above, below) = (call.flag("detect_positive", true)?, call.flag("detect_negative", true)?);
    Ok((x.eq(f64::INFINITY) & above) | (x.eq(f64::NEG_INFINITY) & below))
}

fn combined<'b>(call: &Call<'_, 'b>, combine: fn(Tensor<'b>, Tensor<'b>) -> Tensor<'b>) -> Result<Tensor<'b>> {
    let all = call.all()?;
    Ok(all[1..].iter().copied().fold(all[0], combine))
}

fn shift<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [x, count] = call.first()?;
    Ok(if call.choice("direction", &["LEFT", "RIGHT"])? == "LEFT" { x << count } else { x >> count })
}

fn remainder<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [a, b] = call.first()?;
    Ok(match (a.dtype().is_float(), call.flag("fmod", false)?) {
        (false, false) => a.floor_mod(b),
        (false, true) => a % b,
        (true, true) => a.fmod(b),
        (true, false) => {
            let (rest, b) = (wide(a.fmod(b)), wide(b));
            (rest.ne(0) & (rest.lt(0) ^ b.lt(0))).select(rest + b, rest).abs().with_sign_of(b).cast(a.dtype())
        }
    })
}

fn clip<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let mut x = call.input(0)?;
    for (input, name) in [(1, "min"), (2, "max")] {
        let stated = call.given_float(name)?.map(|limit| call.builder.full(x.dtype(), (), limit));
        if let Some(limit) = stated.or(call.optional(input).map(|limit| limit.reshape(()))) {
            x = if input == 1 { x.lt(limit) } else { x.gt(limit) }.select(limit, x);
        }
    }
    Ok(x)
}

fn power<'b>(call: &Call<'_, 'b>) -> Result<Tensor<'b>> {
    let [base, exponent] = call.first()?;
    let (x, shaped) =
        (wide(base), |result: Tensor<'b>| exponent.eq(exponent).select(result, result).cast(base.dtype()));
    let constant = exponent.uniform().filter(|number| number.is_constant()).map(|number| number.fixed_float());
    // The general power of `f32` is computed in `f64`.
    let fast = constant.filter(|_| x.dtype().is_float()).and_then(|number| match number.abs() {
        0.5 => Some((number, x.eq(f64::NEG_INFINITY).select(f64::INFINITY, (x + 0.0).sqrt()))),
        size @ (1.0 | 2.0 | 3.0 | 4.0) => Some((number, (1..size as u32).fold(x, |product, _| product * x))),
        _ => None,
    });
    Ok(match fast {
        Some((number, result)) if number >= -1.0 => {
            let result = if number < 0.0 { result.recip() } else { result };
            if exponent.rank() == 0 { result.cast(base.dtype()) } else { shaped(result) }
        }
        _ if x.dtype().is_float() => x.pow(exponent.cast(x.dtype())).cast(base.dtype()),
        _ if exponent.dtype().is_float() => {
            // A power that is whole must not be truncated from just under it.
            let result = x.cast(DType::F64).pow(exponent.cast(DType::F64));
            (result - result.round()).abs().lt(result.abs() * 1e-14).select(result.round(), result).cast(base.dtype())
        }
        _ => integer_power(base, exponent.cast(DType::I64)),
    })
}

/// By squaring. Past 64 steps all but 0, 1 and -1 have overflowed, and those only need the exponent's parity.
fn integer_power<'b>(base: Tensor<'b>, exponent: Tensor<'b>) -> Tensor<'b> {
    let steps = (exponent.lt(0) | exponent.gt(63)).select((exponent & 1) + 62, exponent);
    let (mut result, mut square) = (base.eq(base).cast(base.dtype()), base);
    for bit in 0..6 {
        result = ((steps >> bit) & 1).eq(1).select(result * square, result);
        square = square * square;
    }
    (exponent.lt(0) & base.abs().ne(1)).select(0, result)
}

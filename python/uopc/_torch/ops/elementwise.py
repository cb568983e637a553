"""Operators on each element."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..._native import Tensor, Unsupported
from ..layouts import DTYPES
from .table import Call, Number, Operand, is_float, lowers, working

INFINITY = math.inf
#: `exp(x * x / 2)` times the normal distribution's share above `x`, up to 5: the coefficients down to that of `x`.
_SCALED_TAIL = (
    *(1.6782718e-06, -3.6040718e-05, 0.00034598872, -0.002000314, 0.008002681),
    *(-0.024410145, 0.06124439, -0.1325626, 0.24993102, -0.39893836),
)


def _each(function: Callable[..., Tensor], call: Call, *operands: Operand) -> Tensor:
    return function(*map(call.tensor, operands))


def _in_own_dtype(function: Callable[[Tensor], Tensor], call: Call, x: Operand) -> Tensor:
    """For the functions that have shorter formulas for halves."""
    return function(call.tensor(x, call.dtype))


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if is_float(x.dtype) else x


def _sign(x: Tensor) -> Tensor:
    return x if x.dtype == "bool" else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _is_negative(x: Tensor) -> Tensor:
    return (x.bitcast(f"i{x.dtype[1:]}") if is_float(x.dtype) else x) < 0


def _with_sign(x: Tensor, other: Tensor) -> Tensor:
    bits, sign = f"i{x.dtype[1:]}", -1 << int(x.dtype[1:]) - 1
    return (x.bitcast(bits) & ~sign | other.bitcast(bits) & sign).bitcast(x.dtype)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    up, across = y.abs(), x.abs()
    # Two zeros or two infinities have no ratio.
    angle = up.eq(across).select(up.eq(0).select(up, math.pi / 4), (up / across).atan())
    return _with_sign(_is_negative(x).select(math.pi - angle, angle), y)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = a.abs().maximum(b.abs()), a.abs().minimum(b.abs())
    length = large.eq(0).select(large, large * (1 + (small / large) * (small / large)).sqrt())
    return (a.abs().eq(INFINITY) | b.abs().eq(INFINITY)).select(INFINITY, length)


def _shift(x: Tensor, by: Tensor, is_left: bool) -> Tensor:
    is_inside = (by >= 0) & (by < int(x.dtype[1:]))
    return is_inside.select(x << by, 0) if is_left else is_inside.select(x >> by, -(x < 0).cast(x.dtype))


_SAME_NAME = "acos acosh asin asinh atan atanh cos cosh erf exp exp2 log2 relu sin sinh sqrt tan"
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(Tensor, name) for name in _SAME_NAME.split()},
    **{name: _on_floats(getattr(Tensor, name)) for name in ("ceil", "floor", "trunc")},
    "round.default": _on_floats(Tensor.round),
    "abs": lambda x: x if x.dtype == "bool" else x.abs(),
    "atan2": _atan2,
    "bitwise_and __and__": operator.and_,
    "bitwise_left_shift __lshift__": lambda x, by: _shift(x, by, True),
    "bitwise_not": operator.invert,
    "bitwise_or __or__": operator.or_,
    "bitwise_right_shift __rshift__": lambda x, by: _shift(x, by, False),
    "bitwise_xor __xor__": operator.xor,
    "copysign": _with_sign,
    "expm1": Tensor.exp_m1,
    "fmax": lambda a, b: (a.ne(a) | (b > a)).select(b, a),
    "fmin": lambda a, b: (a.ne(a) | (b < a)).select(b, a),
    "hardsigmoid": lambda x: (x + 3).relu().minimum(6) / 6,
    "hardswish": lambda x: x * (x + 3).relu().minimum(6) / 6,
    "hypot": _hypot,
    "log": Tensor.ln,
    "log10": lambda x: x.log2() * math.log10(2),
    "log1p": Tensor.ln_1p,
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "maximum clamp_min": Tensor.maximum,
    "minimum clamp_max": Tensor.minimum,
    "mul": operator.mul,
    "neg": operator.neg,
    "prims::fma": lambda a, b, c: a * b + c,
    "lerp": lambda a, b, share: (share.abs() < 0.5).select(a + share * (b - a), b - (b - a) * (1 - share)),
    "reciprocal": Tensor.recip,
    "rsqrt": lambda x: x.sqrt().recip(),
    "sign sgn": _sign,
    "hardsigmoid_backward": lambda grad, x: ((x > -3) & (x < 3)).select(grad / 6, 0),
    "hardtanh_backward": lambda grad, x, low, high: ((x <= low) | (x >= high)).select(0, grad),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "silu_backward": lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold": lambda x, threshold, value: (x <= threshold).select(value, x),
    "threshold_backward": lambda grad, x, threshold: (x <= threshold).select(0, grad),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
}
for _names, _function in _FUNCTIONS.items():
    lowers(_names)(functools.partial(_each, _function))
for _name in ("sigmoid", "silu", "tanh"):
    lowers(_name)(functools.partial(_in_own_dtype, getattr(Tensor, _name)))


def _compare(function: Callable[[Tensor, Tensor], Tensor], call: Call, a: Operand, b: Operand) -> Tensor:
    examples = [call.example(position) for position in (0, 1)]
    stand_ins = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    dtype = DTYPES[torch.result_type(*(stand_ins.get(type(example), example) for example in examples))]
    return function(*(call.tensor(call.tensor(operand, dtype), working(dtype)) for operand in (a, b)))


for _name, _test in (
    ("eq", Tensor.eq),
    ("ne", Tensor.ne),
    *((name, getattr(operator, name)) for name in ("lt", "le", "gt", "ge")),
):
    lowers(_name)(functools.partial(_compare, _test))


@lowers("isnan")
def _is_nan(_: Call, x: Tensor) -> Tensor:
    return x.ne(x)


@lowers("isinf")
def _is_infinite(call: Call, x: Tensor) -> Tensor:
    return x.cast(working(x.dtype)).abs().eq(INFINITY) if is_float(x.dtype) else call.full(x.shape, False)


@lowers("signbit")
def _sign_bit(_: Call, x: Tensor) -> Tensor:
    return _is_negative(x.cast(working(x.dtype)))


def _scaled(call: Call, x: Operand, alpha: Number) -> Tensor:
    return call.tensor(x) if isinstance(alpha, int | float) and alpha == 1 else call.tensor(x) * alpha


@lowers("add")
def _add(call: Call, a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    return call.tensor(a) + _scaled(call, b, alpha)


@lowers("sub")
def _subtract(call: Call, a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    return call.tensor(a) - _scaled(call, b, alpha)


@lowers("addcmul")
def _add_product(call: Call, x: Tensor, a: Tensor, b: Tensor, value: Number = 1) -> Tensor:
    return call.tensor(x) + _scaled(call, a, value) * call.tensor(b)


@lowers("addcdiv")
def _add_quotient(call: Call, x: Tensor, a: Tensor, b: Tensor, value: Number = 1) -> Tensor:
    return call.tensor(x) + _scaled(call, a, value) / call.tensor(b)


def _divisor(call: Call, divisor: Operand) -> Tensor:
    """On the host, PyTorch refuses to divide integers by zero."""
    b = call.tensor(divisor)
    if not is_float(b.dtype) and call.result.device.type == "cpu" and not (isinstance(divisor, int) and divisor):
        call.trace.require(b.ne(0), RuntimeError, "ZeroDivisionError")
    return b


@lowers("div true_divide")
def _divide(call: Call, dividend: Operand, divisor: Operand, rounding_mode: str | None = None) -> Tensor:
    a, b = call.tensor(dividend), _divisor(call, divisor)
    if not is_float(a.dtype):
        return a // b if rounding_mode == "floor" else a / b
    if rounding_mode != "floor":
        return (a / b).cast(call.dtype).cast(a.dtype).trunc() if rounding_mode else a / b
    # As in Python, the exact remainder decides, so that the rounding of the quotient does not.
    rest = a.fmod(b)
    quotient = (a - rest) / b - (rest.ne(0) & (b < 0).ne(rest < 0)).cast(a.dtype)
    whole = quotient.floor() + (quotient - quotient.floor() > 0.5).cast(a.dtype)
    return b.eq(0).select(a / b, quotient.eq(0).select(_with_sign(quotient, a / b), whole))


@lowers("fmod")
def _fmod(call: Call, a: Operand, b: Operand) -> Tensor:
    return call.tensor(a).fmod(call.tensor(_divisor(call, b).cast(call.dtype), working(call.dtype)))


@lowers("remainder")
def _remainder(call: Call, dividend: Operand, divisor: Operand) -> Tensor:
    if not is_float(call.dtype):
        return call.tensor(dividend) % _divisor(call, divisor)
    rest, b = _fmod(call, dividend, divisor), call.tensor(divisor, call.dtype).cast(working(call.dtype))
    return (rest.ne(0) & (rest < 0).ne(b < 0)).select(rest + b, rest)


@lowers("pow")
def _power(call: Call, base: Operand, exponent: Operand) -> Tensor:
    x = call.tensor(base)
    if isinstance(exponent, int | float) and is_float(x.dtype) and abs(exponent) in (0.5, 1, 2, 3):
        power = x.sqrt() if abs(exponent) == 0.5 else functools.reduce(Tensor.__mul__, [x] * int(abs(exponent)))
        return power if exponent > 0 else power.recip()
    y = call.tensor(exponent)
    if is_float(x.dtype):
        return x.pow(y)
    if x.dtype == "bool":
        return x | ~y
    power, square = (x * y * 0) + 1, x
    for bit in range(exponent.bit_length() if isinstance(exponent, int) else int(x.dtype[1:])):
        power, square = ((y >> bit) & 1).ne(0).select(power * square, power), square * square
    return ((y < 0) & x.abs().ne(1)).select(0, power)


@lowers("clamp")
def _clamp(call: Call, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = call.tensor(x) if min is None else call.tensor(x).maximum(call.tensor(min))
    return x if max is None else x.minimum(call.tensor(max))


@lowers("hardtanh")
def _hard_tanh(call: Call, x: Tensor, min_val: Number = -1, max_val: Number = 1) -> Tensor:
    return _clamp(call, x, min_val, max_val)


@lowers("leaky_relu")
def _leaky_relu(call: Call, x: Tensor, negative_slope: Number = 0.01) -> Tensor:
    return (x > 0).select(call.tensor(x), call.tensor(x) * negative_slope)


@lowers("elu")
def _elu(call: Call, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    x = call.tensor(x)
    return (x > 0).select(x * scale, (x * input_scale).exp_m1() * (alpha * scale))


@lowers("gelu")
def _gelu(call: Call, x: Tensor, approximate: str = "none") -> Tensor:
    return call.tensor(x, call.dtype).gelu() if approximate == "tanh" else call.tensor(x).gelu_erf()


def _gelu_slope(x: Tensor) -> Tensor:
    peak = 1 / math.sqrt(2 * math.pi)
    if x.dtype == "f64":
        return 0.5 + 0.5 * (x * math.sqrt(0.5)).erf() + x * (x * x * -0.5).exp() * peak
    # It ends a product's kernel, where `erf` and its division would take longer than the product.
    size = (x.abs() < 5).select(x.abs(), 5)
    tail = functools.reduce(lambda total, term: (total + term) * size, _SCALED_TAIL[1:], size * _SCALED_TAIL[0]) + 0.5
    below = (x * x * (-0.5 * math.log2(math.e))).exp2() * (tail - x.abs() * peak)
    return (x < 0).select(below, 1 - below)


@lowers("gelu_backward")
def _gelu_gradient(call: Call, grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    grad, x = call.tensor(grad), call.tensor(x)
    if approximate != "tanh":
        return grad * _gelu_slope(x)
    root, cubic = math.sqrt(8 / math.pi), 0.044715
    gate = (x * root * (1 + x * x * cubic)).sigmoid()
    return grad * gate * (1 + x * (1 - gate) * root * (1 + x * x * (3 * cubic)))


@lowers("where.self")
def _where(call: Call, condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    return condition.cast("bool").select(call.tensor(then, call.dtype), call.tensor(otherwise, call.dtype))


@lowers("masked_fill")
def _masked_fill(call: Call, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return _where(call, mask, value, x)


@lowers("_to_copy clone lift_fresh_copy prims::convert_element_type")
def _convert(call: Call, x: Tensor, *_args: Any, pin_memory: bool | None = None, **_kwargs: Any) -> Tensor:
    if pin_memory:
        raise Unsupported("it pins memory")
    # The builder saturates, where processors wrap a float that fits a wider integer.
    return x.cast("i64") if is_float(x.dtype) and call.dtype in ("i8", "u8", "i16", "u16", "u32") else x


@lowers("copy")
def _copy(call: Call, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    source = source.reshape(source.shape[max(source.rank - x.rank, 0) :])
    return _convert(call, source).cast(x.dtype).expand(x.shape)


@lowers("copy_.default", view=True)
def _overwrite(call: Call, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    value, target = _copy(call, x, source), call.node.args[0]
    if 0 not in x.shape and isinstance(target, torch.fx.Node):
        call.trace.overwrite(target, value)
    return value

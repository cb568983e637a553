"""Operators that make tensors, of constants or of random numbers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..._native import Tensor, Unsupported
from ..layouts import Index, hint, is_dense
from .table import Call, Number, Operand, is_float, lowers, wide


@lowers("full")
def _full(call: Call, size: Sequence[Index], fill_value: Number, pin_memory: bool | None = None, **_: Any) -> Tensor:
    if pin_memory:
        raise Unsupported("it pins memory")
    return call.full(size, fill_value)


@lowers("full_like fill")
def _fill(call: Call, x: Tensor, value: Operand, **_: Any) -> Tensor:
    return call.tensor(value, call.dtype).expand(x.shape)


@lowers("scalar_tensor")
def _scalar(call: Call, value: Number, **_: Any) -> Tensor:
    return call.full([], value)


def _constant(value: int, call: Call, first: Any, size: Any = None, *_args: Any, **options: Any) -> Tensor:
    """Of the shape that is given, before or after a tensor, or else of that tensor's."""
    if not is_dense([hint(side) for side in call.result.shape], [hint(stride) for stride in call.result.stride()]):
        raise Unsupported("its strides leave gaps")
    shape = first if not isinstance(first, Tensor) else first.shape if size is None else size
    return _full(call, shape, value, **options)


lowers("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")(functools.partial(_constant, 0))
lowers("zero zeros zeros_like new_zeros _efficientzerotensor")(functools.partial(_constant, 0))
lowers("ones ones_like new_ones")(functools.partial(_constant, 1))


@lowers("arange")
def _arange(call: Call, *limits: Any, **_: Any) -> Tensor:
    start, end, step = [0, *limits, 1] if len(limits) == 1 else [*limits, 1][:3]
    if any(isinstance(limit, float) for limit in limits) and call.dtype == "i64":
        start, end, step = (int(limit) for limit in (start, end, step))
    if not any(isinstance(limit, float) for limit in (start, end, step)):
        return (
            call.builder.arange(((end - start if step > 0 else start - end) - 1) // max(step, -step) + 1) * step + start
        )
    steps = call.builder.arange(math.ceil((float(end) - float(start)) / step))
    return steps.cast("f64") * step + start if is_float(call.dtype) else steps * int(step) + int(start)


@lowers("prims::iota")
def _iota(call: Call, length: Index, start: Index, step: Index, **_: Any) -> Tensor:
    return call.builder.arange(length) * step + start


def _draw(call: Call, kind: str, shape: Any, options: dict[str, Any]) -> Tensor:
    if options.get("generator") is not None:
        raise Unsupported("it has a generator of its own")
    return call.trace.random(kind, shape.shape if isinstance(shape, Tensor) else list(shape))


@lowers("rand rand_like")
def _rand(call: Call, size: Any, **options: Any) -> Tensor:
    numbers = _draw(call, "uniform", size, options)
    if call.dtype == "f64":
        return numbers.cast("f64") + _draw(call, "uniform", size, options).cast("f64") * 2.0**-24
    # Rounding to a narrow float could reach 1.
    steps = {"f16": 2.0**11, "bf16": 2.0**8}.get(call.dtype)
    return (numbers * steps).trunc() / steps if steps else numbers


@lowers("uniform")
def _uniform(call: Call, x: Tensor, low: float = 0, high: float = 1, **options: Any) -> Tensor:
    return wide(_rand(call, x, **options)) * (high - low) + low


@lowers("randn randn_like")
def _randn(call: Call, size: Any, **options: Any) -> Tensor:
    return _draw(call, "normal", size, options)


@lowers("randint.default randint.low")
def _randint(call: Call, *arguments: Any, **options: Any) -> Tensor:
    low, high, size = (0, *arguments)[-3:]
    first, second = (_draw(call, "bits", size, options).cast("i64") for _ in range(2))
    return (((first >> 1) << 32) | second) % (high - low) + low


@lowers("randint_like.default randint_like.low_dtype")
def _randint_like(call: Call, x: Tensor, *limits: Index, **options: Any) -> Tensor:
    return _randint(call, *limits, x, **options)


@lowers("bernoulli.default bernoulli.p bernoulli.Tensor")
def _bernoulli(call: Call, x: Tensor, p: Operand | None = None, **options: Any) -> Tensor:
    return _draw(call, "uniform", x, options) < call.tensor(x if p is None else p, "f32")


@lowers("randperm.default")
def _permutation(call: Call, n: Index, **options: Any) -> Tensor:
    first, second = (_draw(call, "bits", [int(n)], options).cast("i64") for _ in range(2))
    return ((first << 32) | second).argsort(0, False)


@lowers("native_dropout")
def _dropout(call: Call, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, call.builder.full("bool", x.shape, True)
    is_kept = _draw(call, "uniform", x, {}) >= p
    return wide(x) * is_kept.cast(wide(x).dtype) * (0.0 if p == 1 else 1 / (1 - p)), is_kept

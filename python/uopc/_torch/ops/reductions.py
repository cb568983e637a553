"""Folds, scans, sorting and products."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..._native import Tensor
from ..layouts import Index, count, most
from .table import Call, Number, axes_of, is_float, kept, lowers, vector, wide

Dims = int | Sequence[int] | None


def _fold(
    fold: Callable[[Tensor, list[int]], Tensor],
    call: Call,
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    axes, x = axes_of(x, dim), wide(x.cast(call.dtype))
    return kept(fold(x, axes), x, axes, keepdim)


def _test(
    fold: Callable[[Tensor, list[int]], Tensor], _: Call, x: Tensor, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    axes = [] if isinstance(dim, Sequence) and not dim else axes_of(x, dim)
    return kept(fold(x.cast("bool"), axes), x, axes, keepdim)


for _names, _method in (
    ("sum", Tensor.sum),
    ("mean", Tensor.mean),
    ("prod", Tensor.product),
    ("amax max.default", Tensor.max),
    ("amin min.default", Tensor.min),
):
    lowers(_names)(functools.partial(_fold, _method))
lowers("any")(functools.partial(_test, Tensor.max))
lowers("all")(functools.partial(_test, Tensor.min))


def _position(
    find: Callable[[Tensor, int], Tensor], _: Call, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    found = find(wide(x).reshape([count(x.shape)]), 0) if dim is None or not x.rank else find(wide(x), dim)
    return kept(found, x, axes_of(x, dim), keepdim)


def _extreme(is_greatest: bool, call: Call, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    fold, find = (Tensor.max, Tensor.argmax) if is_greatest else (Tensor.min, Tensor.argmin)
    return _fold(fold, call, x, dim, keepdim), _position(find, call, x, dim, keepdim)


lowers("argmax")(functools.partial(_position, Tensor.argmax))
lowers("argmin")(functools.partial(_position, Tensor.argmin))
lowers("max.dim")(functools.partial(_extreme, True))
lowers("min.dim")(functools.partial(_extreme, False))


@lowers("var_mean.correction")
def _variance_and_mean(
    call: Call, x: Tensor, dim: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> list[Tensor]:
    axes, x = axes_of(x, dim), wide(x)
    mean = kept(x.mean(axes), x, axes)
    freedom = (call.tensor(count([x.shape[axis] for axis in axes])) - (1 if correction is None else correction)).relu()
    return [kept(part, x, axes, keepdim) for part in (((x - mean) * (x - mean)).sum(axes) / freedom, x.mean(axes))]


@lowers("var.correction")
def _variance(call: Call, *args: Any, **kwargs: Any) -> Tensor:
    return _variance_and_mean(call, *args, **kwargs)[0]


def _norm(x: Tensor, order: float, axes: list[int]) -> Tensor:
    x = x.abs()
    if order in (0, 1):
        return (x if order else x.ne(0).cast(x.dtype)).sum(axes)
    if math.isinf(order):
        return x.max(axes) if order > 0 else x.min(axes)
    return (x * x).sum(axes).sqrt() if order == 2 else x.pow(order).sum(axes).pow(1 / order)


@lowers("linalg_vector_norm")
def _vector_norm(
    call: Call, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    return _fold(lambda x, axes: _norm(x, ord, axes), call, x, dim, keepdim)


@lowers("_cdist_forward")
def _distances(_: Call, x1: Tensor, x2: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return _norm(wide(x1).unsqueeze(-2) - wide(x2).unsqueeze(-3), p, [-1])


@lowers("_pdist_forward")
def _distances_within(call: Call, x: Tensor, p: float = 2) -> Tensor:
    rows, every = x.shape[0], _distances(call, x, x, p)
    first, second = every.positions(0), every.positions(1)
    place = (first < second).select(first * rows - first * (first + 1) // 2 + second - first - 1, -1)
    return call.builder.full(every.dtype, [rows * (rows - 1) // 2], 0).scatter_add(
        0, *(part.reshape([rows * rows]) for part in (place, every))
    )


def _scan(scan: Callable[[Tensor, int], Tensor], call: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return scan(vector(x).cast(call.dtype), dim)


lowers("cumsum")(functools.partial(_scan, Tensor.cumsum))
lowers("cumprod")(functools.partial(_scan, Tensor.cumprod))
lowers("_softmax")(functools.partial(_scan, Tensor.softmax))
lowers("_log_softmax")(functools.partial(_scan, Tensor.log_softmax))


@lowers("_safe_softmax")
def _safe_softmax(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = wide(vector(x).cast(call.dtype))
    return x.max([dim]).unsqueeze(dim).eq(-math.inf).select(0, x.softmax(dim))


@lowers("_softmax_backward_data")
def _softmax_gradient(_: Call, grad: Tensor, y: Tensor, dim: int, input_dtype: Any) -> Tensor:
    grad, y = wide(vector(grad)), wide(vector(y))
    return y * (grad - (grad * y).sum([dim]).unsqueeze(dim))


@lowers("_log_softmax_backward_data")
def _log_softmax_gradient(_: Call, grad: Tensor, y: Tensor, dim: int, input_dtype: Any) -> Tensor:
    grad, y = wide(vector(grad)), wide(vector(y))
    return grad - y.exp() * grad.sum([dim]).unsqueeze(dim)


def _padded(x: Tensor, dim: int, descending: bool) -> Tensor:
    """With a constant size along the axis. What is added sorts last, since equal elements keep their order."""
    x = x.cast("u8") if x.dtype == "bool" else x
    if is_float(x.dtype):
        last: float = -math.inf if descending else math.nan
    elif x.dtype[0] == "u":
        last = 0 if descending else -1
    else:
        last = -1 << int(x.dtype[1:]) - 1 if descending else (1 << int(x.dtype[1:]) - 1) - 1
    return x.pad(dim, 0, most(x.shape[dim]) - x.shape[dim], last).fitted(dim, most(x.shape[dim]))


@lowers("sort.default sort.stable")
def _sort(_: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Tensor]:
    x = vector(x)
    order = _padded(x, dim, descending).argsort(dim, descending).slice(dim, 0, x.shape[dim])
    return [x.take_along(dim, order), order]


@lowers("topk")
def _top(_: Call, x: Tensor, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    x, keys = vector(x), _padded(vector(x), dim, largest)
    # NaN is greatest, so it is not among the least.
    order = keys.topk(dim, min(most(k), most(x.shape[dim]))) if largest else keys.argsort(dim, False)
    return [x.take_along(dim, order.slice(dim, 0, k)), order.slice(dim, 0, k)]


@lowers("mm bmm mv dot _int_mm")
def _product(call: Call, a: Tensor, b: Tensor, out_dtype: Any = None) -> Tensor:
    return wide(a.cast(call.dtype)) @ wide(b.cast(call.dtype))


@lowers("addmm.default baddbmm.default")
def _product_plus(call: Call, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _product(call, a, b) if alpha == 1 else _product(call, a, b) * alpha
    return product if beta == 0 else product + (call.tensor(bias) if beta == 1 else call.tensor(bias) * beta)

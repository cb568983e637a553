"""Views, and the other operators that only move elements."""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from ..._native import Tensor, Unsupported
from ..layouts import Index, count, extent, hint, is_dense, order_of, strided
from .table import Call, Number, axes_of, lowers, replaced, vector


@lowers("alias detach lift_fresh", view=True)
def _same(_: Call, x: Tensor) -> Tensor:
    return x


@lowers("view.default _unsafe_view", view=True)
def _view(_: Call, x: Tensor, size: Sequence[Index]) -> Tensor:
    is_open = [isinstance(side, int) and side == -1 for side in size]
    rest = (
        count(x.shape) // count([side for side, is_it in zip(size, is_open, strict=True) if not is_it])
        if any(is_open)
        else 0
    )
    return x.reshape([rest if is_it else side for side, is_it in zip(size, is_open, strict=True)])


@lowers("view.dtype", view=True)
def _bitcast(call: Call, x: Tensor, dtype: Any) -> Tensor:
    return x.bitcast(call.dtype)


@lowers("permute", view=True)
def _permute(_: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


@lowers("t transpose.int", view=True)
def _transpose(_: Call, x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    return x.transpose(dim0, dim1) if x.rank else x


@lowers("unsqueeze", view=True)
def _unsqueeze(_: Call, x: Tensor, dim: int) -> Tensor:
    return x.unsqueeze(dim)


@lowers("squeeze", view=True)
def _squeeze(_: Call, x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    axes = [] if dim is not None and not isinstance(dim, int) and not dim else axes_of(x, dim)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes or size != 1])


@lowers("expand", view=True)
def _expand(_: Call, x: Tensor, size: Sequence[Index], implicit: bool = False) -> Tensor:
    own = [1] * (len(size) - x.rank) + x.shape
    return x.expand([old if isinstance(new, int) and new == -1 else new for old, new in zip(own, size, strict=True)])


def _span(size: Index, start: Index | None, end: Index | None, step: Index) -> tuple[Index, Index]:
    """The first position and the length of a slice."""

    def place(position: Index) -> Index:
        return max(position + size, 0) if position < 0 else min(position, size)

    first = 0 if start is None else place(start)
    last = size if end is None or (isinstance(end, int) and end >= sys.maxsize) else place(end)
    return first, (max(last - first, 0) + step - 1) // step


def _part(call: Call, x: Tensor, dim: int, start: Index, length: Index, step: int = 1) -> Tensor:
    return (
        call.builder.full(x.dtype, replaced(x.shape, dim, 0), 0) if length == 0 else x.slice(dim, start, length, step)
    )


@lowers("slice.Tensor", view=True)
def _slice(
    call: Call, x: Tensor, dim: int = 0, start: Index | None = None, end: Index | None = None, step: Index = 1
) -> Tensor:
    return _part(call, x, dim, *_span(x.shape[dim], start, end, step), int(step))


@lowers("select.int", view=True)
def _select(_: Call, x: Tensor, dim: int, index: Index) -> Tensor:
    return x.slice(dim, index + x.shape[dim] if index < 0 else index, 1).reshape(replaced(x.shape, dim))


@lowers("split_with_sizes", view=True)
def _split(call: Call, x: Tensor, split_sizes: Sequence[Index], dim: int = 0) -> list[Tensor]:
    starts = itertools.accumulate(split_sizes, initial=0)
    return [_part(call, x, dim, start, size) for start, size in zip(starts, split_sizes, strict=False)]


@lowers("split.Tensor", view=True)
def _split_evenly(call: Call, x: Tensor, split_size: Index, dim: int = 0) -> list[Tensor]:
    whole = len(call.result) - 1
    return _split(call, x, [*[split_size] * whole, x.shape[dim] - whole * split_size], dim)


@lowers("unbind.int", view=True)
def _unbind(call: Call, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(call, x, dim, index) for index in range(len(call.result))]


@lowers("unfold", view=True)
def _unfold(_: Call, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    return vector(x).unfold(dimension, size, step) if x.rank else x.expand([size])


@lowers("diagonal.default", view=True)
def _diagonal(call: Call, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    last = [dim1 % x.rank, dim2 % x.rank]
    x = x.permute([axis for axis in range(x.rank) if axis not in last] + last)
    *outer, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - row, columns - column), 0)
    flat, start = x.reshape([*outer, rows * columns]), row * columns + column
    if isinstance(columns, int):
        return _part(call, flat, -1, start, length, columns + 1)
    return flat.gather(-1, call.builder.arange(length) * (columns + 1) + start)


@lowers("as_strided", view=True)
def _as_strided(
    call: Call, x: Tensor, size: Sequence[Index], stride: Sequence[Index], storage_offset: Index | None = None
) -> Tensor:
    example, shape, strides = call.example(0), [int(side) for side in size], [int(step) for step in stride]
    own, start = [int(side) for side in x.shape], 0 if storage_offset is None else int(storage_offset)
    # An offset counts from the start of the storage, which only the whole of it shows.
    is_whole = storage_offset is None or (example._base is None and call.node.args[0].op != "placeholder")  # type: ignore[union-attr]
    is_known = is_whole and is_dense([hint(side) for side in example.shape], [hint(step) for step in example.stride()])
    if 0 in shape:
        return call.full(shape, 0)
    if not is_known or start + extent(shape, strides) > count(own):
        raise Unsupported("it reads memory that its argument may not show")
    flat = x.permute(order_of(example.stride())).reshape([count(own)])
    return strided(flat.slice(0, start, extent(shape, strides)), shape, strides)


@lowers("cat")
def _concatenate(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # An empty vector may join tensors of any rank.
    parts = [part.cast(call.dtype) for part in tensors if part.rank == call.result.dim()]
    return call.builder.concat(parts, dim)


@lowers("stack")
def _stack(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _concatenate(call, [part.unsqueeze(dim) for part in tensors], dim)


@lowers("flip")
def _flip(_: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return functools.reduce(Tensor.flip, dims, x) if x.rank else x


@lowers("repeat")
def _repeat(_: Call, x: Tensor, repeats: Sequence[Index]) -> Tensor:
    x = x.reshape([1] * (len(repeats) - x.rank) + x.shape)
    for axis, times in enumerate(repeats):
        x = x if times == 1 else x.tile(axis, times)
    return x


def _margins(pad: Sequence[Index]) -> list[tuple[int, Index, Index]]:
    return [(-1 - back, pad[2 * back], pad[2 * back + 1]) for back in range(len(pad) // 2)]


@lowers("constant_pad_nd")
def _pad(_: Call, x: Tensor, pad: Sequence[Index], value: Number = 0) -> Tensor:
    for axis, before, after in _margins(pad):
        x = x.pad(axis, before, after, value)
    return x


def _pad_with(reflects: bool, _: Call, x: Tensor, padding: Sequence[Index]) -> Tensor:
    for axis, before, after in _margins(padding):
        x = x.pad_with(axis, max(before, 0), max(after, 0), reflects).pad(axis, min(before, 0), min(after, 0), 0)
    return x


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(functools.partial(_pad_with, True))
lowers("replication_pad1d replication_pad2d replication_pad3d")(functools.partial(_pad_with, False))


@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_gradient(call: Call, grad: Tensor, x: Tensor, padding: Sequence[Index]) -> Tensor:
    for axis, before, _ in _margins(padding):
        places = (call.builder.arange(grad.shape[axis]) - before).maximum(0).minimum(x.shape[axis] - 1)
        zeros = call.full(replaced(grad.shape, axis, x.shape[axis]), 0)
        grad = zeros.scatter_add(axis, places.reshape(replaced([1] * x.rank, axis, grad.shape[axis])), grad)
    return grad


def _spread(part: Tensor, size: Index, dim: int, start: Index, step: int) -> Tensor:
    """A slice in its place along an axis of this size, between zeros."""
    dim %= part.rank
    if step > 1:
        part = (
            part.unsqueeze(dim + 1)
            .pad(dim + 1, 0, step - 1, 0)
            .reshape(replaced(part.shape, dim, part.shape[dim] * step))
        )
    return part.pad(dim, start, size - start - part.shape[dim], 0).fitted(dim, size)


@lowers("slice_backward")
def _slice_gradient(
    call: Call, grad: Tensor, input_sizes: Sequence[Index], dim: int, start: Index, end: Index, step: Index
) -> Tensor:
    return _spread(grad, input_sizes[dim], dim, _span(input_sizes[dim], start, end, step)[0], int(step))


@lowers("select_backward")
def _select_gradient(call: Call, grad: Tensor, input_sizes: Sequence[Index], dim: int, index: Index) -> Tensor:
    return _spread(grad.unsqueeze(dim), input_sizes[dim], dim, index + input_sizes[dim] if index < 0 else index, 1)


@lowers("slice_scatter")
def _slice_scatter(
    call: Call,
    x: Tensor,
    src: Tensor,
    dim: int = 0,
    start: Index | None = None,
    end: Index | None = None,
    step: Index = 1,
) -> Tensor:
    first, length = _span(x.shape[dim], start, end, step)
    src, offsets = src.cast(x.dtype).expand(replaced(x.shape, dim, length)), x.positions(dim) - first
    is_inside = (offsets >= 0) & (offsets < length * step)
    return (is_inside & (offsets % step).eq(0) if step != 1 else is_inside).select(
        _spread(src, x.shape[dim], dim, first, int(step)), x
    )


@lowers("select_scatter")
def _select_scatter(_: Call, x: Tensor, src: Tensor, dim: int, index: Index) -> Tensor:
    return x.positions(dim).eq(index + x.shape[dim] if index < 0 else index).select(src.cast(x.dtype).unsqueeze(dim), x)


@lowers("diagonal_scatter")
def _diagonal_scatter(_: Call, x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    first, second = sorted(dim % x.rank for dim in (dim1, dim2))
    before = abs(offset) * ((offset > 0) == (second == dim2 % x.rank))
    along = src.cast(x.dtype).pad(-1, before, x.shape[second] - before - src.shape[-1], 0)
    return (
        (x.positions(dim2) - x.positions(dim1)).eq(offset).select(along.move_axis(-1, second - 1).unsqueeze(first), x)
    )


def _triangle(is_lower: bool, _: Call, x: Tensor, diagonal: Index = 0) -> Tensor:
    offsets = x.positions(-1) - x.positions(-2)
    return (offsets <= diagonal if is_lower else offsets >= diagonal).select(x, 0)


lowers("tril")(functools.partial(_triangle, True))
lowers("triu")(functools.partial(_triangle, False))

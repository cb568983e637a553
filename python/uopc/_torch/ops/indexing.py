"""Reading and writing at positions that tensors name."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._native import Tensor, Unsupported
from ..layouts import DTYPES, Index, count, most
from .table import Call, Operand, is_float, lowers, replaced, vector, wide


@lowers("embedding")
def _embedding(call: Call, weight: Tensor, indices: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return weight.gather(0, call.checked(indices, weight.shape[0], False))


@lowers("embedding_dense_backward")
def _embedding_gradient(
    call: Call, grad: Tensor, indices: Tensor, num_weights: Index, padding_idx: Index, scale_grad_by_freq: bool
) -> Tensor:
    rows, width = indices.cast("index").reshape([count(indices.shape), 1]), grad.shape[-1]
    rows, grad = rows.eq(padding_idx).select(-1, rows), wide(grad).reshape([rows.shape[0], width])
    sums = call.builder.full(grad.dtype, [num_weights, width], 0).scatter_add(0, rows, grad)
    if not scale_grad_by_freq:
        return sums
    ones = call.builder.full(grad.dtype, rows.shape, 1)
    return sums / call.builder.full(grad.dtype, [num_weights, 1], 0).scatter_add(0, rows, ones).maximum(1)


@lowers("index_select.default")
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return vector(x).gather(dim, call.checked(vector(index), vector(x).shape[dim], False))


@lowers("take")
def _take(call: Call, x: Tensor, index: Tensor) -> Tensor:
    return x.reshape([count(x.shape)]).gather(0, call.checked(index, count(x.shape), True))


@lowers("gather.default")
def _gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if 0 in index.shape:
        return call.full(index.shape, 0)
    x, index = vector(x), vector(index)
    for axis, size in enumerate(index.shape):
        x = x if axis == dim % x.rank else x.slice(axis, 0, size)
    return x.take_along(dim, call.checked(index, x.shape[dim], False, RuntimeError))


def _scattered(
    call: Call, x: Tensor, dim: int, index: Tensor, updates: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    if reduce is None:
        return x.scatter(dim, index, updates)
    old, x, updates = x, wide(x), wide(updates)
    ones = call.builder.full("i32", index.shape, 1)
    counts = call.builder.full(
        "i32",
        [
            size if own != 1 or axis == dim % x.rank else 1
            for axis, (size, own) in enumerate(zip(x.shape, index.shape, strict=True))
        ],
        0,
    ).scatter_add(dim, index, ones)
    if reduce in ("amax", "amin"):
        start = x if include_self else x.scatter(dim, index, updates)
        if reduce == "amax":
            return start.scatter_max(dim, index, updates)
        return start.reversed_order().scatter_max(dim, index, updates.reversed_order()).reversed_order()
    is_product = reduce in ("prod", "multiply")
    start = x if include_self else (counts > 0).select(int(is_product), x)
    total = start.scatter_mul(dim, index, updates) if is_product else start.scatter_add(dim, index, updates)
    if reduce != "mean":
        return total
    terms = (counts + int(include_self)).maximum(1).cast(x.dtype)
    return total.cast(old.dtype).cast(x.dtype) / terms if is_float(x.dtype) else total // terms


def _scatter(
    call: Call, x: Tensor, dim: int, index: Tensor, src: Operand, reduce: str | None = None, include_self: bool = True
) -> Tensor:
    if 0 in index.shape:
        return x
    x, index, strides = vector(x), vector(index), call.example(2).stride()
    updates = vector(src) if isinstance(src, Tensor) else call.full(index.shape, src)
    index, dim = call.checked(index, x.shape[dim], False, RuntimeError), dim % x.rank
    for axis, (size, whole) in enumerate(zip(index.shape, x.shape, strict=True)):
        updates = updates.slice(axis, 0, size)
        if axis == dim:
            continue
        if size != whole:
            index, updates = index.pad(axis, 0, whole - size, -1), updates.pad(axis, 0, whole - size, 0)
        # An index that is broadcast names whole rows, which move as vectors.
        elif axis < len(strides) and isinstance(strides[axis], int) and strides[axis] == 0:
            index = index.slice(axis, 0, 1)
    return _scattered(call, x, dim, index, updates, reduce, include_self)


lowers("scatter scatter_reduce")(_scatter)
lowers("scatter_add")(functools.partial(_scatter, reduce="sum"))


@lowers("index_add.default")
def _index_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    x, index = vector(x), call.checked(vector(index), vector(x).shape[dim], False)
    rows = index.reshape(replaced([1] * x.rank, dim, index.shape[0]))
    return _scattered(call, x, dim, rows, vector(source if alpha == 1 else wide(source) * alpha), "sum")


def _named_axes(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    if any(index is not None and index.dtype in ("bool", "u8") for index in indices):
        raise Unsupported("its size depends on a mask")
    is_checked = "unsafe" not in str(call.node.target)
    named = {axis: index.cast("index") for axis, index in enumerate(indices) if index is not None}
    if is_checked:
        return {axis: call.checked(index, x.shape[axis], True) for axis, index in named.items()}
    return {axis: (index < 0).select(index + x.shape[axis], index) for axis, index in named.items()}


def _one_by_one(named: dict[int, Tensor]) -> dict[int, Tensor] | None:
    """Each index as a vector, if neighbouring axes are indexed and each index runs along its own."""
    axes, vectors = list(named), {}
    for position, (axis, index) in enumerate(named.items()):
        shape = [1] * (len(axes) - index.rank) + index.shape
        others = replaced(shape, position)
        if (
            axis != axes[0] + position
            or len(shape) != len(axes)
            or any(not isinstance(size, int) or size != 1 for size in others)
        ):
            return None
        vectors[axis] = index.reshape([shape[position]])
    return vectors if max(index.rank for index in named.values()) == len(axes) else None


def _flattened(x: Tensor, named: dict[int, Tensor]) -> tuple[Tensor, int, Tensor, list[int]]:
    """`x` with the indexed axes as one, that axis, the positions along it, and the order that the axes were put in."""
    axes, shape = list(named), x.shape
    others = [axis for axis in range(x.rank) if axis not in named]
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = others[:at] + axes + others[at:]
    flat = functools.reduce(lambda flat, axis: flat * shape[axis] + named[axis], axes[1:], named[axes[0]])
    sizes = [shape[axis] for axis in others]
    return x.permute(order).reshape([*sizes[:at], count([shape[axis] for axis in axes]), *sizes[at:]]), at, flat, order


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    named = _named_axes(call, x, indices)
    if vectors := _one_by_one(named):
        for axis, index in reversed(vectors.items()):
            x = x.gather(axis, index)
        return x
    rows, at, flat, _ = _flattened(x, named)
    return rows.gather(at, flat)


@lowers("index_put.default _unsafe_index_put")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values, given = values.cast(x.dtype), [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if (
        len(given) == 1
        and given[0][1].dtype == "bool"
        and all(isinstance(size, int) and size == 1 for size in values.shape)
    ):
        (axis, mask), value = given[0], values.reshape([])
        mask = mask.reshape(mask.shape + [1] * (x.rank - axis - mask.rank))
        return mask.select(x + value if accumulate else value, x)
    named = _named_axes(call, x, indices)
    rows, at, flat, order = _flattened(x, named)
    shape = replaced(rows.shape, at, *flat.shape)
    updates = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    if accumulate and len(named) > 1 and (vectors := _one_by_one(named)):
        updates = wide(updates)
        for axis, index in vectors.items():
            zeros = call.builder.full(updates.dtype, replaced(updates.shape, axis, x.shape[axis]), 0)
            updates = zeros.scatter_add(axis, index.reshape(replaced([1] * x.rank, axis, index.shape[0])), updates)
        return wide(x) + updates
    total = count(flat.shape)
    flat, updates = flat.reshape(replaced([1] * rows.rank, at, total)), updates.reshape(replaced(rows.shape, at, total))
    rows = _scattered(call, rows, at, flat, updates, "sum" if accumulate else None)
    return rows.reshape([x.shape[axis] for axis in order]).permute([order.index(axis) for axis in range(x.rank)])


@lowers("bucketize.Tensor")
def _bucket(call: Call, x: Tensor, boundaries: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    dtype, size = DTYPES[torch.result_type(call.example(0), call.example(1))], boundaries.shape[0]
    x, below = x.cast(dtype), call.builder.full("index", x.shape, 0)
    for bit in reversed(range(most(size).bit_length())):
        boundary = boundaries.gather(0, below + ((1 << bit) - 1)).cast(dtype)
        is_past = ~(boundary > x if right else boundary >= x) & (below + (1 << bit) <= size)
        below = is_past.select(below + (1 << bit), below)
    return below


@lowers("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape, available = (x.cast("bool") & mask).shape, count(source.shape)
    taken = mask.expand(shape).reshape([count(shape)]).cumsum(0)
    call.trace.require(taken <= available, RuntimeError, "masked_scatter: the source has fewer elements than the mask")
    return mask.select(source.reshape([available]).gather(0, taken - 1).reshape(shape), x)


@lowers("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Tensor]:
    if any(user.users and user.args[1] != 0 for user in call.node.users):
        raise Unsupported("its gradient runs in PyTorch, which needs its own notes")
    bags, terms = offsets.shape[0] - include_last_offset, indices.shape[0]
    starts = call.builder.full("i32", [terms], 0).scatter_add(0, offsets, call.builder.full("i32", offsets.shape, 1))
    bag = indices.eq(padding_idx).select(-1, starts.cumsum(0) - 1).reshape([terms, 1])
    rows = wide(_embedding(call, weight, indices))
    rows = rows if per_sample_weights is None else rows * wide(per_sample_weights).unsqueeze(1)
    zeros = call.builder.full(rows.dtype, [bags, weight.shape[1]], 0)
    return [_scattered(call, zeros, 0, bag, rows, ("sum", "mean", "amax")[mode], False)]

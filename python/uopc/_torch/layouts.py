"""PyTorch's dtypes and strides, as the builder's tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._arrays import NAMES
from .._native import Size, Tensor

Index = int | Size

DTYPES: dict[torch.dtype, str] = {getattr(torch, name): dtype for dtype, name in NAMES.items()}

#: A tensor over the same memory, with an offset from this one's. Unlike `as_strided`, autograd sees no view in it.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.dtype in DTYPES and tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_neg()


def most(size: Index) -> int:
    return size if isinstance(size, int) else size.most


def hint(size: int | torch.SymInt) -> int:
    """The size that the graph was traced with, without a guard on it. One that depends on data counts as large."""
    if isinstance(size, int):
        return size
    if size.node.has_hint():
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.xreplace(dict.fromkeys(expression.free_symbols, 1024)))


def order_of(strides: Sequence[Any]) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    hints = [hint(stride) for stride in strides]
    return sorted(range(len(hints)), key=lambda axis: -hints[axis])


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return tuple(strides)


def are_alike(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether both strides put each element of the shape in the same place."""
    return all(size < 2 or own == other for size, own, other in zip(shape, strides, others, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return are_alike(shape, strides, dense_strides(shape, order_of(strides)))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The elements of a vector of their extent, as a tensor with these strides."""
    axes = [axis for axis in order_of(strides) if shape[axis] > 1 and strides[axis]]
    sizes, steps = [shape[axis] for axis in axes], [strides[axis] for axis in axes]
    if not is_dense(sizes, steps):
        for position, step in enumerate(steps):
            flat = flat.unfold(-1, extent(sizes[position + 1 :], steps[position + 1 :]), step)
    moving = flat.reshape(sizes).permute([axes.index(axis) for axis in sorted(axes)])
    return moving.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)]).expand(shape)


def start_of(whole: Tensor, shape: Sequence[Index]) -> Tensor:
    for axis, size in enumerate(shape):
        if not isinstance(size, int):
            whole = whole.slice(axis, 0, size)
    return whole


def count(shape: Sequence[Index]) -> Index:
    return math.prod(shape)

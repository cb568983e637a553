"""The table of lowerings, and what each is given."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import fx

from ..._native import Size, Tensor
from ..layouts import DTYPES, Index

if TYPE_CHECKING:
    from ..trace import Trace

Number = bool | int | float | Size
Operand = Tensor | Number
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

_LOWERINGS: dict[object, Callable[..., Any]] = {}
_VIEWS: set[str] = set()


def lowers(names: str, *, view: bool = False) -> Callable[[Lowering], Lowering]:
    """Registers a lowering for operators of ATen, or of `space::name`. A name with no overload stands for all.

    It takes a `Call` and then the operator's arguments, and its results are converted to the operator's dtypes. The
    result of a `view` shares the memory of its first argument.
    """

    def register(lowering: Lowering) -> Lowering:
        for name in names.split():
            name = name if "::" in name else f"aten::{name}"
            _LOWERINGS[name] = lowering
            _VIEWS.update([name] * view)
        return lowering

    return register


def lowers_function(function: object, lowering: Callable[..., Any]) -> None:
    _LOWERINGS[function] = lowering


def _key(target: Any) -> object:
    if not isinstance(target, torch._ops.OpOverload):
        return target
    schema = target._schema
    whole = f"{schema.name}.{schema.overload_name or 'default'}"
    return whole if whole in _LOWERINGS or any(argument.is_out for argument in schema.arguments) else schema.name


def lowering_of(target: Any) -> Callable[..., Any] | None:
    return _LOWERINGS.get(_key(target))


def shown_by(node: fx.Node) -> fx.Node | None:
    """The node that this one is a view of."""
    source = node.args[0] if node.args else None
    if isinstance(source, fx.Node) and _key((source if node.target is operator.getitem else node).target) in _VIEWS:
        return source
    return None


def is_float(dtype: str) -> bool:
    return dtype[0] == "f" or dtype == "bf16"


def working(dtype: str) -> str:
    """PyTorch computes with narrow floats as `f32`, and rounds each operator's result."""
    return "f32" if is_float(dtype) and dtype != "f64" else dtype


def wide(x: Tensor) -> Tensor:
    return x.cast(working(x.dtype))


def vector(x: Tensor) -> Tensor:
    """A scalar as a vector, since PyTorch lets its axis 0 be named."""
    return x if x.rank else x.reshape([1])


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """The named axes from 0 up, or all of them for none."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.rank for dim in dims) if dims and x.rank else list(range(x.rank))


def kept(result: Tensor, x: Tensor, axes: Sequence[int], keepdim: bool = True) -> Tensor:
    """A fold of `x`, with the folded axes as axes of size 1."""
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keepdim else result


def replaced(shape: Sequence[Index], axis: int, *sizes: Index) -> list[Index]:
    axis %= len(shape)
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


class Call:
    """A node that is being lowered."""

    def __init__(self, trace: "Trace", node: fx.Node, member: int | None = None) -> None:
        """`member` picks one of the results of an operator on lists."""
        self.trace, self.node, self.builder, self._member = trace, node, trace.builder, member

    @property
    def result(self) -> Any:
        """PyTorch's example of it, which has sizes, strides and dtypes."""
        return self.node.meta["val"] if self._member is None else self.node.meta["val"][self._member]

    @property
    def dtype(self) -> str:
        """That of its first result."""
        results = self.result if isinstance(self.result, tuple | list) else [self.result]
        return DTYPES[next(result for result in results if result is not None).dtype]

    def example(self, position: int) -> Any:
        argument = self.node.args[position]
        return argument.meta["val"] if isinstance(argument, fx.Node) else argument

    def tensor(self, value: Operand, dtype: str | None = None) -> Tensor:
        """A tensor or a number in a dtype; by default, in that which the result is computed in."""
        if not isinstance(value, Tensor):
            return self.builder.full(dtype or working(self.dtype), [], value)
        return (
            value.cast(dtype)
            if dtype
            else wide(value.cast(self.dtype) if value.rank else value.cast(working(self.dtype)))
        )

    def full(self, shape: Sequence[Index], value: Number) -> Tensor:
        return self.builder.full(self.dtype, shape, value)

    def checked(self, indices: Tensor, size: Index, wraps: bool, kind: type[Exception] = IndexError) -> Tensor:
        """Indices along an axis. One that is outside it fails the call, but negative ones may count from the end."""
        indices = indices.cast("index")
        self.trace.require(
            (indices >= (-size if wraps else 0)) & (indices < size), kind, f"{self.node.target}: index out of range"
        )
        return (indices < 0).select(indices + size, indices) if wraps else indices

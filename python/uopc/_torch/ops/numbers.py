"""Sizes, and Python's arithmetic on them."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._native import Builder, Size, Tensor
from ..layouts import Index, count
from .table import Call, lowers, lowers_function

#: What floats that follow from sizes can do as tensors.
_ON_TENSORS: dict[object, Callable[..., Tensor]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    operator.pow: Tensor.pow,
    torch.sym_float: lambda x: x,
    torch.sym_max: Tensor.maximum,
    torch.sym_min: Tensor.minimum,
    torch._sym_sqrt: Tensor.sqrt,  # type: ignore[attr-defined]
}
_ON_SIZES: dict[object, Callable[..., Any]] = {
    **{
        getattr(operator, name): getattr(operator, name)
        for name in ["add", "sub", "mul", "floordiv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge", "not_"]
    },
    torch.sym_max: max,
    torch.sym_min: min,
}
_OTHERS = (
    operator.and_,
    operator.or_,
    operator.lshift,
    operator.rshift,
    operator.abs,
    math.floor,
    math.ceil,
    math.trunc,
    round,
)


@dataclass
class Real:
    """A float that follows from variable sizes."""

    function: Callable[..., Any]
    numbers: Sequence[Any]

    def tensor(self, builder: Builder) -> Tensor:
        parts = (
            part.tensor(builder) if isinstance(part, Real) else builder.full("f64", [], part) for part in self.numbers
        )
        return _ON_TENSORS[self.function](*parts)

    def sizes(self) -> list[Size]:
        return [
            size
            for part in self.numbers
            for size in (part.sizes() if isinstance(part, Real) else [part] * isinstance(part, Size))
        ]

    def at(self, sizes: Iterator[int]) -> Any:
        """Its value, where `sizes()` have these."""
        parts = (
            part.at(sizes) if isinstance(part, Real) else next(sizes) if isinstance(part, Size) else part
            for part in self.numbers
        )
        return self.function(*parts)

    def fixed(self) -> Any:
        """The program is then right only for the sizes that it is traced with."""
        return self.at(map(int, self.sizes()))


def _apply(function: Callable[..., Any], call: Call, *numbers: Any) -> Any:
    if function in _ON_SIZES and not any(isinstance(number, float | Real) for number in numbers):
        return _ON_SIZES[function](*numbers)
    real = Real(function, numbers)
    return (
        real if function in _ON_TENSORS and isinstance(call.result, torch.SymFloat) and real.sizes() else real.fixed()
    )


for _function in (*_ON_TENSORS, *_ON_SIZES, *_OTHERS, torch.sym_not, torch.sym_int, torch.sym_ite):
    lowers_function(_function, functools.partial(_apply, _function))  # type: ignore[arg-type]
lowers_function(operator.getitem, lambda _, members, position: members[position])
lowers_function(torch.sym_sum, lambda _, *terms: sum(terms[0] if isinstance(terms[0], list | tuple) else terms))


@lowers("sym_size.int")
def _size(_: Call, x: Tensor, dim: int) -> Index:
    return x.shape[dim]


@lowers("sym_numel")
def _count(_: Call, x: Tensor) -> Index:
    return count(x.shape)


@lowers("_assert_tensor_metadata")
def _nothing(*_args: Any, **_kwargs: Any) -> None:
    pass

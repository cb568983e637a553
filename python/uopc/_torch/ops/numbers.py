"""Sizes, and Python's arithmetic on them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..._native import Size, Tensor
from ..layouts import Index, count
from .table import Call, lowers, lowers_function


def _on_sizes(function: Callable[..., Any], _: Call, *numbers: Any) -> Any:
    return (
        function(*numbers)
        if not any(isinstance(number, float) for number in numbers)
        else _on_constants(function, _, *numbers)
    )


def _on_constants(function: Callable[..., Any], _: Call, *numbers: Any) -> Any:
    """The program is then right only for the sizes that it is traced with."""
    return function(*(int(number) if isinstance(number, Size) else number for number in numbers))


for _name in ("add", "sub", "mul", "floordiv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge", "not_"):
    lowers_function(getattr(operator, _name), functools.partial(_on_sizes, getattr(operator, _name)))
for _function, _meaning in ((torch.sym_max, max), (torch.sym_min, min), (torch.sym_not, operator.not_)):
    lowers_function(_function, functools.partial(_on_sizes, _meaning))
for _other in (
    *(operator.truediv, operator.pow, operator.and_, operator.or_, operator.lshift, operator.rshift, operator.abs),
    *(math.floor, math.ceil, math.trunc, round, torch.sym_float, torch.sym_int, torch.sym_ite, torch._sym_sqrt),  # type: ignore[attr-defined]
):
    lowers_function(_other, functools.partial(_on_constants, _other))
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

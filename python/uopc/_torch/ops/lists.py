"""Operators on lists of tensors, which optimisers use."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._native import Tensor, Unsupported
from . import elementwise, reductions  # noqa: F401
from .table import Call, lowering_of, lowers


def _each(lowering: Callable[..., Tensor], call: Call, *args: Any, **kwargs: Any) -> list[Tensor]:
    if any(isinstance(argument, Tensor) and argument.rank for argument in args):
        raise Unsupported("its numbers come in one tensor")
    members = (
        [argument[at] if isinstance(argument, list) else argument for argument in args]
        for at in range(len(call.result))
    )
    return [lowering(Call(call.trace, call.node, at), *own, **kwargs) for at, own in enumerate(members)]


_NAMES = """
    abs add addcdiv addcmul clamp_max clamp_min copy div exp lerp maximum minimum mul neg pow reciprocal rsqrt sign sqrt
    sub
"""
for _name, _single in ({name: name for name in _NAMES.split()} | {"norm": "linalg_vector_norm"}).items():
    _packet = getattr(torch.ops.aten, _single)
    _lowering = next(filter(None, (lowering_of(getattr(_packet, overload)) for overload in _packet.overloads())))
    lowers(f"_foreach_{_name}")(functools.partial(_each, _lowering))

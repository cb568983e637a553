"""The operators that PyTorch takes apart before uopc sees them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from .ops import lowering_of

aten = torch.ops.aten

#: Beside those that PyTorch takes apart for core ATen.
_MORE = """
    _addmm_activation adaptive_max_pool2d addmv dist ldexp narrow_copy native_batch_norm normal_functional permute_copy
    unbind_copy view_copy
"""

_ATTENTION_GRADIENTS = """
    _scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
"""


def _attention_gradient(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """It computes the softmax again, so that the forward pass need keep nothing but its inputs and its result."""
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    if given["dropout_p"]:
        return NotImplemented
    query, mask, scale = given["query"], given.get("attn_mask", given.get("attn_bias")), given.get("scale")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    *gradients, of_scores = torch.ops.uopc.attention_gradient(
        args[0], query, given["key"], given["value"], given["out"], mask, bool(given.get("is_causal")), scale
    )
    if "grad_input_mask" in given:
        gradients.append(
            of_scores.sum_to_size(mask.shape) if mask is not None and given["grad_input_mask"][3] else None
        )
    return tuple(gradients)


def _of_floats(parts: Callable[..., Any], *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """In parts, a range of integers rounds its limits later than eager PyTorch does."""
    return parts(*args, dtype=dtype, **kwargs) if dtype is None or dtype.is_floating_point else NotImplemented


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found = dict(core_aten_decompositions().items()) | get_decompositions(
        [getattr(aten, name) for name in _MORE.split()]
    )
    table = {operator: parts for operator, parts in found.items() if lowering_of(operator) is None}
    for operator, parts in table.items():
        if str(operator).startswith(("aten.linspace.", "aten.logspace.")):
            table[operator] = functools.partial(_of_floats, parts)
    gradients = (getattr(aten, name).default for name in _ATTENTION_GRADIENTS.split())
    return table | {operator: functools.partial(_attention_gradient, operator) for operator in gradients}

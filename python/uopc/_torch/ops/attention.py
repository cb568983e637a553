"""Attention, kept whole so that lowering can make it one kernel."""

import math
from typing import Any

import torch

from ..._native import Tensor, Unsupported
from ..layouts import Index
from .table import Call, lowers, replaced, wide

_library = torch.library.Library("uopc", "DEF")
_library.define(
    "attention_gradient(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor result, Tensor? mask,"
    " bool is_causal, float scale) -> (Tensor, Tensor, Tensor, Tensor)"
)


def _gradient_example(
    grad: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, ...]:
    """Those of the query, the key, the value and the scores. They have their heads inside their rows, as in PyTorch."""
    shapes = [query.shape, key.shape, value.shape]
    gradients = (query.new_empty(batch, length, heads, size).transpose(1, 2) for batch, heads, length, size in shapes)
    return *gradients, query.new_empty(*query.shape[:-1], key.shape[-2])


torch.library.register_fake("uopc::attention_gradient", _gradient_example, lib=_library)


def _mask(call: Call, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor | None:
    if not is_causal:
        return mask
    is_seen = call.builder.arange(key.shape[-2]) <= query.positions(-2)
    return is_seen if mask is None else is_seen & mask if mask.dtype == "bool" else is_seen.select(mask, -math.inf)


def _unless_hidden(rows: Tensor, mask: Tensor) -> Tensor:
    """In PyTorch, a query that sees no key gives zeros."""
    sees = mask.max([-1]) if mask.dtype == "bool" else wide(mask).max([-1]).ne(-math.inf)
    return sees.unsqueeze(-1).select(rows, 0)


@lowers(
    """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention.default
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""
)
def _attention(
    call: Call, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> list[Tensor | Index | None]:
    schema = call.node.target._schema  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema.arguments[3:]), args, strict=False)) | kwargs
    if given.get("dropout_p") or any(user.users and user.args[1] != 0 for user in call.node.users):
        raise Unsupported("it has dropout, or more of it is used than its result")
    stated, scale = given.get("attn_mask", given.get("attn_bias")), given.get("scale")
    mask = _mask(call, query, key, stated, bool(given.get("is_causal")))
    result = query.attention(key, value, 1 / math.sqrt(query.shape[-1]) if scale is None else scale, mask)
    return [result if stated is None or mask is None else _unless_hidden(result, mask)]


@lowers("uopc::attention_gradient")
def _gradient(
    call: Call,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    stated: Tensor | None,
    is_causal: bool,
    scale: float,
) -> list[Tensor]:
    groups, members = key.shape[1], query.shape[1] // key.shape[1]
    if members > 1:
        # With keys of its own, each head's passes skip what a causal mask hides.
        key, value = (
            part.unsqueeze(2)
            .expand(replaced(part.shape, 1, groups, members))
            .reshape(replaced(part.shape, 1, query.shape[1]))
            for part in (key, value)
        )
    scores, mask = wide(query).scores(wide(key)) * scale, _mask(call, query, key, stated, is_causal)
    weights = (scores if mask is None else scores.masked(mask)).softmax(-1)
    weights = weights if stated is None or mask is None else _unless_hidden(weights, mask)
    # A row's weighted mean of the first term is its product with the result, which spares a pass over the scores.
    slope = weights * (wide(grad).scores(wide(value)) - (wide(grad) * wide(result)).sum([-1]).unsqueeze(-1))

    def across(factors: Tensor, rows: Tensor) -> Tensor:
        """The sum over the queries, and over the heads that share a key."""
        heads = wide(factors.cast(query.dtype)).transpose(-1, -2) @ wide(rows)
        if members == 1:
            return heads
        return wide(heads.cast(query.dtype)).reshape(replaced(heads.shape, 1, groups, members)).sum([2])

    gradients = (
        wide(slope.cast(query.dtype)) @ wide(key) * scale,
        across(slope, query) * scale,
        across(weights, grad),
    )
    # The layers around it take all heads of a row as one vector.
    return [*(part.cast(query.dtype).transpose(1, 2).contiguous().transpose(1, 2) for part in gradients), slope]

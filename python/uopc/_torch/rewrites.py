"""Changes to Dynamo's graph, for calls that AOTAutograd would otherwise take apart into slow pieces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import interpolate, scaled_dot_product_attention

#: The elements along an axis that each mode of `interpolate` blends.
_BLENDED = {"nearest": 1, "nearest-exact": 1, "linear": 2, "bilinear": 2, "trilinear": 2}


def _argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def _example(node: Any) -> Tensor | None:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _attentions(module: fx.GraphModule) -> list[fx.Node]:
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.target is scaled_dot_product_attention]


def drops_attention(module: fx.GraphModule) -> bool:
    return any(_argument(node, 4, "dropout_p") for node in _attentions(module))


def _dense(mask: Tensor, query: Tensor) -> Tensor:
    # For cuDNN, PyTorch would hide with a finite number. No keys could then be skipped, and a query that sees nothing
    # would no longer give zeros.
    return (torch.where(mask, 0, -torch.inf).to(query.dtype) if mask.dtype == torch.bool else mask).contiguous()


def _make_mask_dense(node: fx.Node) -> None:
    """PyTorch keeps attention whole only if the mask's rows are dense. The copy is fused away."""
    mask = _argument(node, 3, "attn_mask")
    example = _example(mask)
    if example is None or not example.dim():
        return
    if example.dtype == torch.bool or not (isinstance(step := example.stride(-1), int) and step == 1):
        with node.graph.inserting_before(node):
            node.replace_input_with(mask, node.graph.call_function(_dense, (mask, _argument(node, 0, "query"))))


class _Resized(torch.autograd.Function):
    """`interpolate` with a gradient that gathers, where PyTorch's scatters once for each corner."""

    @staticmethod
    def forward(context: Any, x: Tensor, resize: Callable[[Tensor], Tensor], blended: int) -> Tensor:
        context.sizes, context.resize, context.blended = x.shape[2:], resize, blended
        return resize(x)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (grad,), sizes = grads, context.sizes
        for axis, size in enumerate(sizes):
            places = torch.arange(size, dtype=torch.promote_types(grad.dtype, torch.float32), device=grad.device)
            # A resized ramp says where each result was taken from.
            ramp = places.view([-1 if own == axis else 1 for own in range(len(sizes))]).expand(1, 1, *sizes)
            sources = context.resize(ramp).movedim(axis + 2, -1)[(0,) * (len(sizes) + 1)].contiguous()
            # Those that an element went into are neighbours, and no more than this.
            taps = context.blended * (len(sources) + 1) // max(size - 1, 1) + 1
            near = torch.bucketize(places - 1, sources, right=True)[:, None] + torch.arange(taps, device=grad.device)
            inside = near.clamp(max=len(sources) - 1)
            weights = (1 - (sources[inside] - places[:, None]).abs()) * (near == inside)
            terms = grad.movedim(axis + 2, -1)[..., inside] * weights
            grad = terms.where(weights > 0, 0).sum(-1).movedim(-1, axis + 2).contiguous()
        return grad, None, None


def _resized(blended: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _Resized.apply(x, lambda x: interpolate(x, *args, **kwargs), blended)  # type: ignore[no-untyped-call]


def _gather_resizing(node: fx.Node) -> None:
    x, result = _example(node.args[0] if node.args else None), _example(node)
    blended = _BLENDED.get(_argument(node, 3, "mode", "nearest"))
    if x is None or result is None or not result.requires_grad or not blended or _argument(node, 6, "antialias"):
        return
    # The ramp must be exact, and the number of taps a constant.
    if all(isinstance(size, int) and size < 1 << 22 for size in (*x.shape[2:], *result.shape[2:])):
        node.target, node.args = _resized, (blended, *node.args)


def rewrite(module: fx.GraphModule) -> None:
    for node in _attentions(module):
        _make_mask_dense(node)
    for node in module.graph.find_nodes(op="call_function", target=interpolate):
        _gather_resizing(node)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            part.recompile()

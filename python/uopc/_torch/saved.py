"""What a forward pass keeps for its backward pass, as one tensor of each dtype.

PyTorch takes microseconds to make, save and check each tensor, and a model has hundreds. A program writes and reads the
parts of a pack where they lie, so `pack` and `unpack` copy only if they fall back to PyTorch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch._functorch.partitioners import default_partition
from torch.multiprocessing.reductions import StorageWeakRef

from .layouts import is_dense, is_plain
from .ops import lowering_of, shown_by

#: Kernels are fastest on buffers that start at a multiple of this many bytes.
_ALIGNMENT = 16
#: The most bytes of a part. Larger tensors take longer to write than to make, and an allocator reuses them more easily.
_LARGEST = {"cpu": 64 << 10, "cuda": 32 << 20}


class Part(NamedTuple):
    """Where a tensor lies in its pack, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def pack(parts: Sequence[Part], *tensors: Tensor) -> Tensor:
    whole = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
    for part, tensor in zip(parts, tensors, strict=True):
        whole.as_strided(*part).copy_(tensor)
    return whole


def unpack(whole: Tensor, part: Part) -> Tensor:
    return whole[part.offset :].as_strided(part.shape, part.strides).clone()


def _storages(nodes: Sequence[Any]) -> Iterator[StorageWeakRef]:
    examples = (node.meta.get("val") for node in nodes if isinstance(node, fx.Node))
    return (
        StorageWeakRef(x.untyped_storage()) for x in examples if isinstance(x, Tensor) and x.layout == torch.strided
    )


def _is_fixed(node: fx.Node) -> bool:
    x = node.meta.get("val")
    return isinstance(x, Tensor) and is_plain(x) and all(isinstance(number, int) for number in (*x.shape, *x.stride()))


def _views(saved: fx.Node) -> list[fx.Node]:
    """The node that has a saved tensor's memory, and then the views that lead to it."""
    shown = shown_by(saved)
    return [saved] if shown is None else [*_views(shown), saved]


def _can_pack(views: list[fx.Node], taken: set[StorageWeakRef]) -> bool:
    if not _is_fixed(views[0]) or any(len(view.all_input_nodes) > 1 for view in views[1:]):
        return False
    x = views[0].meta["val"]
    size = x.numel() * x.element_size()
    fits = 0 < size <= _LARGEST.get(x.device.type, 0) and size % _ALIGNMENT == 0
    return fits and is_dense(x.shape, x.stride()) and taken.isdisjoint(_storages(views[:1]))


def _lay_out(bases: list[fx.Node]) -> dict[fx.Node, Part]:
    """With no gaps, and each part as well aligned as its size is."""
    parts, offset = {}, 0
    for base in sorted(bases, key=lambda base: -((size := base.meta["val"].numel()) & -size)):
        x = base.meta["val"]
        parts[base] = Part(tuple(x.shape), x.stride(), offset)
        offset += x.numel()
    return parts


def _pack_saved(forward: fx.Graph, backward: fx.Graph, results: int) -> None:
    end = forward.output_node()
    outputs, given = list(cast(Any, end.args[0])), {node.name: node for node in backward.find_nodes(op="placeholder")}
    taken = set(_storages([*outputs[:results], *(node for node in forward.nodes if node.op != "call_function")]))
    chains = {node: _views(node) for node in outputs[results:] if _is_fixed(node)}
    chains = {node: views for node, views in chains.items() if _can_pack(views, taken)}
    kinds = defaultdict(list)
    for base in dict.fromkeys(views[0] for views in chains.values()):
        kinds[base.meta["val"].dtype, base.meta["val"].device].append(base)
    if not kinds or any(node.name not in given for node in outputs[results:]):
        return
    first = next(given[node.name] for node in outputs[results:] if isinstance(node.meta.get("val"), Tensor))
    start, packs, copies = list(given.values())[-1].next, [], {}
    for bases in kinds.values():
        parts = _lay_out(bases)
        with forward.inserting_before(end):
            packs.append(forward.call_function(pack, (list(parts.values()), *parts)))
        with backward.inserting_before(first):
            whole = backward.placeholder(packs[-1].name)
        size = sum(base.meta["val"].numel() for base in bases)
        whole.meta["val"] = packs[-1].meta["val"] = bases[0].meta["val"].new_empty(size)
        with backward.inserting_before(start):
            for base, part in parts.items():
                copies[base] = backward.call_function(unpack, (whole, part))
                copies[base].meta["val"] = base.meta["val"]
    for node, views in chains.items():
        with backward.inserting_before(start):
            copies.update((view, backward.node_copy(view, copies.__getitem__)) for view in views if view not in copies)
        given[node.name].replace_all_uses_with(copies[node])
        backward.erase_node(given[node.name])
    end.args = ((*outputs[:results], *packs, *(node for node in outputs[results:] if node not in chains)),)


def partition(joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **how: Any) -> Sequence[fx.GraphModule]:
    """PyTorch's own, with packs if each pass will be one program."""
    passes: Sequence[fx.GraphModule] = default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **how)
    calls = (node for module in passes for node in module.graph.nodes if node.op == "call_function")
    if all(lowering_of(node.target) for node in calls):
        _pack_saved(passes[0].graph, passes[1].graph, num_fwd_outputs)
        for module in passes:
            module.recompile()
    return passes

"""A graph as steps: regions that uopc compiles, and between them the operators that run in PyTorch."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .. import FallbackWarning
from .._native import Settings, Unsupported
from .layouts import DTYPES, is_plain
from .ops import lowering_of
from .regions import Region, Values, run_node
from .saved import pack, unpack

aten = torch.ops.aten

#: Those that compute nothing, so that nothing is lost where PyTorch runs them.
_BOOKKEEPING = {
    aten._assert_async.default,
    aten._assert_async.msg,
    aten._assert_scalar.default,
    aten._local_scalar_dense.default,
    aten.copy_.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    aten.sym_is_contiguous.default,
    aten.sym_storage_offset.default,
    aten.sym_stride.int,
    operator.getitem,
}
_VALUES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, tuple, list)
_reported: set[str] = set()


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    example = node.meta.get("val")
    leaves = [example] if isinstance(example, torch.Tensor) else tree_leaves(example)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


@dataclass
class Context:
    """What the steps of one graph share."""

    device: torch.device
    options: Mapping[str, int]
    is_strict: bool
    #: The graph's inputs that are sizes, of which those of its tensors are made.
    sizes: list[fx.Node]

    def settings(self) -> Settings:
        name = f"cuda:{self.device.index}" if self.device.index else self.device.type
        threads = {"threads": torch.get_num_threads()}
        matmul = torch.backends.cuda.matmul
        freedoms = {
            "tf32": self.device.type == "cuda" and matmul.fp32_precision == "tf32",
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        return Settings(name, {**threads, **freedoms, **self.options})

    def report(self, node: fx.Node, cause: str) -> None:
        if node.target in _BOOKKEEPING:
            return
        if self.is_strict:
            raise Unsupported(f"uopc cannot compile {node.target}: {cause}")
        if str(node.target) not in _reported:
            _reported.add(str(node.target))
            warnings.warn(f"{node.target} runs in PyTorch: {cause}", FallbackWarning, stacklevel=1)

    def takes(self, node: fx.Node) -> bool:
        """Whether a node may be compiled, as far as its types tell. A loss is reported."""
        results, given = _tensors(node), [tensor for source in node.all_input_nodes for tensor in _tensors(source)]
        # A number on the host may meet a tensor on a GPU.
        devices = {tensor.device for tensor in results[:1] + [tensor for tensor in given if tensor.dim()]}
        if lowering_of(node.target) is None and node.target not in (pack, unpack):
            cause = "uopc lacks it"
        elif not all(isinstance(source.meta.get("val"), _VALUES) for source in node.all_input_nodes):
            cause = "it takes more than tensors and numbers"
        elif odd := [tensor for tensor in results + given if not is_plain(tensor)]:
            cause = (
                f"uopc lacks {odd[0].dtype}"
                if odd[0].dtype not in DTYPES
                else "a tensor is sparse, nested or a negated view"
            )
        elif results and devices != {self.device}:
            if node.target in (aten._to_copy.default, aten.copy.default) or all(not tensor.dim() for tensor in results):
                return False
            cause = f"it is not on {self.device}"
        elif self.device.type not in ("cpu", "cuda"):
            cause = f"uopc compiles for cpu and cuda, not for {self.device}"
        else:
            return True
        self.report(node, cause)
        return False

    def arrange(self, nodes: Sequence[fx.Node], refused: Collection[fx.Node]) -> Callable[[Values], None]:
        """What runs these nodes, the refused ones in PyTorch, and leaves the values that other nodes use."""
        waves: dict[int, list[fx.Node]] = defaultdict(list)
        wave_of: dict[fx.Node, int] = {}
        # Even waves are compiled. A node that writes stays after all that came before it.
        for node in nodes:
            wave = max((wave_of.get(source, 0) for source in node.all_input_nodes), default=0)
            if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                wave = max(waves, default=0)
            is_member = node.target is operator.getitem and node.args[0] in wave_of
            wave_of[node] = wave = wave if is_member else wave + (wave + (node in refused)) % 2
            waves[wave].append(node)
        steps = list(self._steps([(wave % 2 == 0, waves[wave]) for wave in sorted(waves)], wave_of))

        def run(values: Values) -> None:
            for step, spent in steps:
                step(values)
                for node in spent:
                    values.pop(node, None)

        return run

    def _steps(
        self, waves: list[tuple[bool, list[fx.Node]]], inside: Collection[fx.Node]
    ) -> Iterator[tuple[Callable[[Values], None], list[fx.Node]]]:
        """Each step, and the values that it is the last to use."""
        groups = [
            (True, group) if is_compiled else (False, [node])
            for is_compiled, group in waves
            for node in (group[:1] if is_compiled else group)
        ]
        last = {source: at for at, (_, group) in enumerate(groups) for node in group for source in node.all_input_nodes}
        spent = defaultdict(list)
        for node, at in last.items():
            if node in inside and all(user in inside for user in node.users) and node not in groups[at][1]:
                spent[at].append(node)
        for at, (is_compiled, group) in enumerate(groups):
            yield Region(self, group) if is_compiled else _in_pytorch(group[0]), spent[at]


def _in_pytorch(node: fx.Node) -> Callable[[Values], None]:
    def run(values: Values) -> None:
        values[node] = run_node(node, values.__getitem__)

    return run


class CompiledGraph:
    """A forward or a backward graph. Its regions are compiled when they first meet their sizes."""

    def __init__(self, module: fx.GraphModule, options: Mapping[str, int], is_strict: bool) -> None:
        #: AOTAutograd then passes one list, and Dynamo copies this to its wrapper.
        self._boxed_call = True
        nodes = list(module.graph.nodes)
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._constants = {node: operator.attrgetter(node.target)(module) for node in nodes if node.op == "get_attr"}
        self._outputs = list(nodes[-1].args[0])
        calls = [node for node in nodes if node.op == "call_function"]
        devices = (tensor.device for node in calls for tensor in _tensors(node))
        device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        sizes = [node for node in self._inputs if isinstance(node.meta.get("val"), torch.SymInt)]
        context = Context(device, options, is_strict, sizes)
        self._run = context.arrange(calls, {node for node in calls if not context.takes(node)})

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self._inputs, arguments, strict=True))
        arguments.clear()
        values.update(self._constants)
        self._run(values)
        return [values[output] if isinstance(output, fx.Node) else output for output in self._outputs]

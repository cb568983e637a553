"""Tracing a region's nodes into a program."""

import functools
import logging
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import sympy
import torch
from torch import fx

from .._native import Builder, Instance, Size, Sizes, Tensor, Unsupported, range_around
from .layouts import DTYPES, Index, dense_strides, extent, hint, is_dense, most, order_of, start_of, strided
from .ops import Call, Real, lowering_of
from .saved import Part, pack, unpack

if TYPE_CHECKING:
    from .regions import Region

#: A number among a region's inputs: the position of an integer, or that of a tensor and one of its axes.
Source = tuple[int, int | None]

_log = logging.getLogger("uopc")
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": max,
    "Min": min,
}


class Refusal(Exception):
    """Nodes that cannot be compiled with the arguments that they have."""

    def __init__(self, causes: dict[fx.Node, str]) -> None:
        self.causes = causes


@dataclass(frozen=True)
class Room:
    """The layout of a buffer, which has space for the greatest sizes of its tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class Result:
    node: fx.Node
    dtype: torch.dtype
    room: Room
    order: list[int]
    #: Positions among the program's sizes.
    sizes: list[int]


@dataclass
class Traced:
    """A program, the inputs that it is right for, and what it gives. A position `at` is one among its `sizes`."""

    device: torch.device
    sizes: Sizes = field(init=False)
    instance: Instance | None = None
    #: The buffers of its feeds, its results that have elements, its seed and its faults. A pack has several, each with
    #: its offset.
    positions: list[int | list[tuple[int, int]]] = field(default_factory=list)
    fixed: list[tuple[int, Hashable]] = field(default_factory=list)
    variables: list[Source] = field(default_factory=list)
    expected: list[tuple[Source, int]] = field(default_factory=list)
    #: The inputs that it reads, each with its room if it has a variable size.
    feeds: list[tuple[int, Room | None]] = field(default_factory=list)
    #: The feeds that are numbers on the host.
    moved: list[int] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    all_have_elements: bool = True
    numbers: dict[fx.Node, int] = field(default_factory=dict)
    reals: dict[fx.Node, tuple[Real, list[int]]] = field(default_factory=dict)
    constants: dict[fx.Node, Any] = field(default_factory=dict)
    is_random: bool = False
    faults: list[tuple[type[Exception], str]] = field(default_factory=list)


def is_write(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


def describe(value: Any) -> Hashable:
    """All of an input that a program of constant sizes depends on."""
    return (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, torch.Tensor) else repr(value)


def _takes_tensor(user: fx.Node, number: fx.Node) -> bool:
    """Whether a tensor does as well as a float for an operator, so that a new value needs no new program."""
    name = getattr(getattr(user.target, "_schema", None), "name", "").removeprefix("aten::")
    is_operand = name in [
        "add",
        "sub",
        "mul",
        "div",
        "true_divide",
        "clamp",
        "clamp_min",
        "clamp_max",
        "masked_fill",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    ]
    return is_operand and number not in user.kwargs.values()


class Trace:
    def __init__(self, region: "Region", given: list[Any], may_vary: bool) -> None:
        self.builder, self._region, self._given = Builder("graph"), region, given
        self._program = Traced(region.context.device)
        self._sizes: list[Index] = []
        self._symbols: dict[sympy.Expr, Index] = {}
        self._values: dict[fx.Node, Any] = {}
        self._checks: list[Tensor] = []
        self._outputs: list[str] = []
        self._draws = 0
        self._written = {node.args[0] for node in region.nodes if is_write(node)}
        #: The inputs that are tensors, and are declared when they are first used.
        self._tensors: dict[fx.Node, tuple[int, list[Index]]] = {}
        self._state: set[fx.Node] = set()
        #: The floats that it reads as data.
        self._floats: dict[fx.Node, int] = {}
        #: The names of the packs that it reads, and for each pack the buffer at each offset.
        self._pack_names: dict[fx.Node, str] = {}
        self._parts: dict[str, dict[int, str]] = {}
        #: The nodes that are still to be written to a pack.
        self._unsaved: dict[fx.Node, tuple[fx.Node, Part]] = {}
        for node in (node for node in region.nodes if node.target is pack):
            parts, *members = cast(Any, node.args)
            self._unsaved |= {member: (node, part) for member, part in zip(members, parts, strict=True)}
        for position, (node, value) in enumerate(zip(region.inputs, given, strict=True)):
            example = node.meta.get("val") if may_vary else None
            numbers: list[Any] = [value]
            if isinstance(value, torch.Tensor):
                sizes = enumerate(value.shape if example is None else example.shape)
                numbers = [self._symbol((position, axis), size, value.shape[axis]) for axis, size in sizes]
                self._tensors[node] = position, numbers
            elif isinstance(example, torch.SymFloat) and all(_takes_tensor(user, node) for user in node.users):
                self._floats[node] = position
                continue
            else:
                numbers = [self._symbol((position, None), example, value)]
                self._values[node] = numbers[0]
            if not any(isinstance(number, Size) for number in numbers):
                self._program.fixed.append((position, describe(value)))
            else:
                axes = range(len(numbers)) if isinstance(value, torch.Tensor) else [None]
                self._program.expected += [((position, a), self._keep(n)) for a, n in zip(axes, numbers, strict=True)]

    @property
    def varies(self) -> bool:
        return bool(self._program.variables or self._floats)

    def _keep(self, size: Index) -> int:
        self._sizes.append(size)
        return len(self._sizes) - 1

    def _symbol(self, source: Source, example: object, number: Any) -> Any:
        """What stands for a number: an expression of variables, as in PyTorch, or else a new variable."""
        if not isinstance(example, torch.SymInt):
            return number
        expression = example.node.expr
        found = self._evaluate(expression)
        if found is None or (found if isinstance(found, int) else found.example) != number:
            found, limits = number, range_around(number)
            if limits:
                found = self.builder.variable(f"size_{len(self._program.variables)}", limits, number)
                self._program.variables.append(source)
            self._symbols.setdefault(expression, found)
        return found if number > 1 else number

    def _evaluate(self, expression: sympy.Expr) -> Index | None:
        if expression.is_Integer or expression in self._symbols:
            return int(expression) if expression.is_Integer else self._symbols[expression]
        name, parts = type(expression).__name__, [self._evaluate(part) for part in expression.args]
        if name == "Pow" and isinstance(parts[1], int) and parts[1] > 0:
            name, parts = "Mul", [parts[0]] * parts[1]
        if name not in _OPERATORS or any(part is None for part in parts):
            return None
        return functools.reduce(_OPERATORS[name], parts)

    def value_of(self, node: fx.Node) -> Any:
        if node in self._floats and node not in self._values:
            feeds = self._program.feeds
            self._values[node] = self.builder.buffer(f"input.{len(feeds)}", "input", "f64", 1).reshape([])
            self._program.moved.append(len(feeds))
            feeds.append((self._floats[node], None))
        elif node not in self._values:
            self._values[node] = self._declare(node, *self._tensors[node])
        return self._values[node]

    def _declare(self, node: fx.Node, position: int, shape: list[Index]) -> Tensor:
        tensor, feeds = self._given[position], self._program.feeds
        dtype, greatest, strides = DTYPES[tensor.dtype], tuple(map(most, shape)), tensor.stride()
        if not tensor.numel():
            return self.builder.full(dtype, shape, 0)
        varies = any(isinstance(size, Size) for size in shape)
        if varies:
            strides = dense_strides(greatest, order_of(strides))
        if tensor.device != self._program.device:
            self._program.moved.append(len(feeds))
        elif node in self._written and not varies and is_dense(greatest, strides):
            self._state.add(node)
        role = "state" if node in self._state else "input"
        flat = self.builder.buffer(f"input.{len(feeds)}", role, dtype, extent(greatest, strides))
        feeds.append((position, Room(greatest, strides) if varies else None))
        return start_of(strided(flat, greatest, strides), shape)

    def overwrite(self, node: fx.Node, value: Tensor) -> None:
        if node not in self._state:
            raise Unsupported("it writes a tensor that has gaps or a variable size")
        self._values[node].assign(value)

    def random(self, kind: str, shape: list[Index]) -> Tensor:
        self._draws += 1
        return self.builder.random(kind, shape, "seed", self._draws << 32)

    def require(self, is_sound: Tensor, kind: type[Exception], message: str) -> None:
        self._checks.append(is_sound.min(list(range(is_sound.rank))))
        self._program.faults.append((kind, message))

    def _part(self, whole: fx.Node, part: Part, role: str) -> Tensor:
        """Each part of a pack is a buffer of its own."""
        name, (shape, strides, offset) = self._pack_names.get(whole, whole.name), part
        own = self._parts.setdefault(name, {})[offset] = f"{name}.{offset}"
        flat = self.builder.buffer(own, role, DTYPES[whole.meta["val"].dtype], extent(shape, strides))
        return strided(flat, shape, strides)

    def _unpack(self, whole: fx.Node, part: Part) -> Tensor:
        if whole not in self._pack_names:
            self._pack_names[whole] = f"input.{len(self._program.feeds)}"
            self._program.feeds.append((self._tensors[whole][0], None))
        return self._part(whole, part, "input")

    def _save(self, node: fx.Node, value: Tensor) -> Tensor:
        """Later nodes read it in its pack."""
        whole, part = self._unsaved.pop(node)
        self._part(whole, part, "output").assign(value)
        return self._part(whole, part, "output")

    def _pack(self, node: fx.Node) -> None:
        for member in filter(self._unsaved.__contains__, node.all_input_nodes):
            self._save(member, self.value_of(member))
        example = node.meta["val"]
        room = Room(tuple(example.shape), (1,))
        self._program.results.append(Result(node, example.dtype, room, [0], [self._keep(len(example))]))
        self._outputs.append(node.name)

    def _lower(self, node: fx.Node) -> Any:
        if node.target is unpack:
            return self._unpack(*cast(Any, node.args))
        lowering = lowering_of(node.target)
        assert lowering is not None

        def argument(source: fx.Node) -> Any:
            value = self.value_of(source)
            if not isinstance(value, Real) or not hasattr(node.target, "_schema"):
                return value
            return value.tensor(self.builder) if _takes_tensor(node, source) else value.fixed()

        args, kwargs = fx.map_arg(node.args, argument), fx.map_arg(node.kwargs, argument)
        return _as_in(node.meta.get("val"), lowering(Call(self, node), *args, **kwargs))

    def _trace_nodes(self) -> None:
        causes: dict[fx.Node, str] = {}
        late: set[fx.Node] = set()
        for node in self._region.nodes:
            # A write stays after all that may still read the old elements.
            if not late.isdisjoint(node.all_input_nodes) or (late and is_write(node)):
                late.add(node)
                continue
            if node.target is pack:
                self._pack(node)
                continue
            try:
                value = self._lower(node)
                value = self._save(node, value) if node in self._unsaved else value
                is_result = node in self._region.results and isinstance(value, Tensor)
                self._values[node] = self._write(node, value) if is_result else value
            except (Unsupported, OverflowError) as cause:
                causes[node] = str(cause)
                late.update([node] * (not is_write(node) or bool(node.users)))
        if causes:
            raise Refusal(causes)

    def _write(self, node: fx.Node, value: Tensor) -> Tensor:
        """Gives a result the strides that the graph expects of it. Later nodes read it there."""
        example, shape = node.meta["val"], value.shape
        greatest, order = tuple(map(most, shape)), order_of(example.stride())
        strides = dense_strides(greatest, order)
        if all(isinstance(stride, int) for stride in example.stride()) and is_dense(greatest, example.stride()):
            strides = example.stride()
        results, name = self._program.results, f"result.{len(self._program.results)}"
        results.append(
            Result(node, example.dtype, Room(greatest, strides), order, [self._keep(size) for size in shape])
        )
        if 0 in greatest:
            self._program.all_have_elements = False
            return value

        def contents() -> Tensor:
            flat = self.builder.buffer(name, "output", value.dtype, extent(greatest, strides))
            return start_of(strided(flat, greatest, strides), shape)

        contents().assign(value)
        self._outputs.append(name)
        return contents()

    def finish(self) -> Traced:
        self._trace_nodes()
        program, names = self._program, self._outputs
        for node in (node for node in self._region.results if node.target is not pack):
            value = self._values[node]
            if isinstance(value, Size):
                program.numbers[node] = self._keep(value)
            elif isinstance(value, Real):
                program.reals[node] = value, [self._keep(size) for size in value.sizes()]
            elif not isinstance(value, Tensor):
                program.constants[node] = value
        program.is_random = self._draws > 0
        names = [f"input.{at}" for at in range(len(program.feeds))] + names + ["seed"] * program.is_random
        if self._checks:
            if program.device.type == "cuda":
                self._checks = [functools.reduce(operator.and_, self._checks)]
            flags = self.builder.buffer("sound", "output", "bool", len(self._checks))
            for at, is_sound in enumerate(self._checks):
                flags.slice(0, at, 1).assign(is_sound)
            names.append("sound")
        program.sizes = self.builder.sizes(self._sizes)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("%s", self.builder.text())
        program.instance = self.builder.compile(self._region.context.settings())
        if program.instance is not None:
            positions = {name: position for position, (name, *_) in enumerate(program.instance.buffers)}
            program.positions = [
                [(positions[part], offset) for offset, part in self._parts[name].items()]
                if name in self._parts
                else positions[name]
                for name in names
            ]
        return program


def _as_in(example: Any, value: Any) -> Any:
    """A lowering's result in the dtypes that PyTorch gives, which also checks its shapes."""
    if isinstance(example, tuple | list):
        return [None if like is None else _as_in(like, part) for like, part in zip(example, value, strict=False)]
    if not isinstance(example, torch.Tensor) or value is None:
        return value
    shape, wanted = value.shape, example.shape
    if shape and not wanted:
        value = value.reshape([])
    elif len(shape) != len(wanted) or any(
        isinstance(own, int) and isinstance(size, int) and own != hint(size)
        for own, size in zip(shape, wanted, strict=True)
    ):
        raise Unsupported(f"uopc does not find its shape {list(wanted)}")
    return value.cast(DTYPES[example.dtype])

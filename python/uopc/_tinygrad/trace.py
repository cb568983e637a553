"""Calling a function so that all its work is scheduled, and writing that work down as a capture."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinygrad import Tensor
from tinygrad.device import Buffer
from tinygrad.engine.realize import capturing, run_linear
from tinygrad.tensor import all_tensors
from tinygrad.uop.ops import Ops, UOp

from .._native import Error, Unsupported
from .kernels import Call, translate
from .nodes import name_of


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """The same nest of tuples, lists and dictionaries, with the function applied to each tensor in it."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        members = [map_tensors(function, member) for member in tree]
        return getattr(type(tree), "_make", type(tree))(members)
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def live_tensors() -> list[Tensor]:
    return [tensor for reference in list(all_tensors) if (tensor := reference()) is not None]


def realize(tensors: Iterable[Tensor]) -> None:
    if listed := list(tensors):
        Tensor.realize(*listed)


def buffers_under(tensors: Iterable[Tensor]) -> set[UOp]:
    graph = UOp.sink(*(tensor.uop for tensor in tensors)).toposort()
    return {uop for uop in graph if uop.op is Ops.BUFFER and not uop.is_variable}


def is_stored(uop: UOp) -> bool:
    """Whether it is a view of a buffer, with nothing left to compute."""
    return uop.base.op is Ops.BUFFER and not uop.base.is_variable


def _is_write(uop: UOp) -> bool:
    return uop.op is Ops.AFTER and not uop.is_bound_var


def _realize_with_readers(tensors: list[Tensor]) -> None:
    """A lazy tensor that follows a write must be computed with it, or tinygrad gives it what later writes leave."""
    graph = UOp.sink(*(tensor.uop for tensor in tensors)).toposort()
    following = {uop for uop in graph if _is_write(uop)}
    candidates = live_tensors() if following else []
    for uop in UOp.sink(*(tensor.uop for tensor in candidates)).toposort():
        if not following.isdisjoint(uop.src):
            following.add(uop)
    realize(tensors + [tensor for tensor in candidates if tensor.uop in following])


def _is_pending_upload(tensor: Tensor) -> bool:
    base = tensor.uop.base
    return base.op is Ops.COPY and is_stored(base.src[0]) and not str(base.src[0].device).startswith("DISK")


def finish_pending() -> None:
    """Runs the writes and uploads that were left pending, which must happen once and not in every replay."""
    _realize_with_readers(
        [tensor for tensor in live_tensors() if _is_write(tensor.uop.base) or _is_pending_upload(tensor)]
    )


def call_to_the_end(function: Callable[[], Any]) -> Any:
    """Calls the function, and realizes its results, each in a new buffer, and the writes that it does not return."""
    before = {id(tensor): (tensor, tensor.uop) for tensor in live_tensors()}
    results = map_tensors(lambda result: Tensor(_in_new_buffer(result)), function())
    changed = [tensor for tensor in live_tensors() if before.get(id(tensor), (None, None))[1] is not tensor.uop]
    _realize_with_readers(tensors_in(results) + [tensor for tensor in changed if _is_write(tensor.uop.base)])

    # A replay cannot give a tensor another buffer, so `replace` becomes a write to the old one.
    earlier = [before[id(tensor)] for tensor in changed if id(tensor) in before]
    replaced = [(tensor, old) for tensor, old in earlier if is_stored(old) and tensor.uop.base is not old.base]
    replaced = [(tensor, old) for tensor, old in replaced if (tensor.dtype, tensor.shape) == (old.dtype, old.shape)]
    contents = [Tensor(_in_new_buffer(tensor)) for tensor, _ in replaced]
    realize(contents)
    realize(tensor.replace(Tensor(old)).assign(new) for (tensor, old), new in zip(replaced, contents, strict=True))
    return results


def _in_new_buffer(tensor: Tensor) -> UOp:
    return tensor.uop.clone(device=tensor.device or Tensor.empty().device)


class Schedule:
    """Collects what tinygrad schedules while it is entered, in place of running it."""

    def __init__(self) -> None:
        self._parts: list[tuple[UOp, dict[str, int]]] = []

    def add_linear(self, linear: UOp, values: dict[str, int]) -> None:
        self._parts.append((linear, values))

    def __enter__(self) -> "Schedule":
        if capturing:
            raise Error("another function is being captured")
        finish_pending()
        capturing.append(self)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        capturing.clear()
        if kind is not None:
            self.run()

    def run(self) -> None:
        """Lets tinygrad run it. Its tensors take this work to be done already, so something must do it."""
        for linear, values in self._parts:
            run_linear(linear, values)

    def calls(self, variables: Collection[str]) -> list[Call]:
        """Any other variable than these is bound inside the function, and so is a constant."""
        calls = []
        for linear, values in self._parts:
            fixed = {name: value for name, value in values.items() if name not in variables}
            for scheduled in linear.src:
                calls += translate(scheduled, fixed)
        return calls


@dataclass
class Declaration:
    name: str
    role: str
    shape: tuple[int, ...] | None = None


@dataclass
class Program:
    """Calls, and the part that each of their buffers plays."""

    calls: list[Call]
    declarations: dict[Buffer, Declaration] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.written = {call.buffers[0] for call in self.calls}
        self.buffers = list(dict.fromkeys(buffer for call in self.calls for buffer in call.buffers))
        self.variables: dict[str, tuple[int, int]] = {}
        for name, bounds in (item for call in self.calls for item in call.variables.items()):
            if self.variables.setdefault(name, bounds) != bounds:
                raise Unsupported(f"two variables with different ranges are named {name!r}")

    def declare(self, buffer: Buffer, name: str, role: str, shape: tuple[int, ...] | None = None) -> None:
        """An input or a weight that is written is state. The first declaration of a buffer stands."""
        is_state = role in ("input", "weight") and buffer in self.written
        self.declarations.setdefault(buffer, Declaration(name, "state" if is_state else role, shape))

    def to_json(self, name: str, more: Mapping[str, object]) -> str:
        """The capture. A buffer that is not declared is a temporary."""
        temps = {buffer: Declaration(f"temp.{number}", "temp") for number, buffer in enumerate(self.buffers)}
        declarations = self.declarations | temps | self.declarations
        positions = {buffer: position for position, buffer in enumerate(declarations)}
        kernels: dict[str, dict[str, Any]] = {}
        calls = []
        for call in self.calls:
            kernel = kernels.setdefault(json.dumps(call.nodes.rows), {"number": len(kernels), "nodes": call.nodes.rows})
            calls.append({"kernel": kernel["number"], "args": [positions[buffer] for buffer in call.buffers]})
        buffers = [
            {"name": own.name, "dtype": name_of(buffer.dtype), "shape": _shape(buffer, own), "role": own.role}
            for buffer, own in declarations.items()
        ]
        capture = {
            "format": "uop-capture",
            "version": 1,
            "name": name,
            "vars": [{"name": name, "min": least, "max": most} for name, (least, most) in self.variables.items()],
            "buffers": buffers,
            "kernels": [{"name": f"k{kernel['number']}", "nodes": kernel["nodes"]} for kernel in kernels.values()],
            "calls": calls,
        }
        return json.dumps(capture | dict(more), separators=(",", ":"))


def _shape(buffer: Buffer, declaration: Declaration) -> tuple[int, ...]:
    return (buffer.size,) if declaration.shape is None else declaration.shape


def contents_of(buffer: Buffer) -> bytes:
    return bytes(buffer.ensure_allocated().as_memoryview()) if buffer.nbytes else b""

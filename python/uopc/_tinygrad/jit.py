"""`uopc.jit`."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

import numpy as np
from tinygrad import Tensor
from tinygrad.device import Buffer
from tinygrad.engine.realize import capturing
from tinygrad.helpers import TRAINING
from tinygrad.uop.ops import Ops, UOp

from .._native import Error, Instance, Settings, Unsupported
from .kernels import buffer_of
from .keys import Same, key_of
from .trace import (
    Program,
    Schedule,
    buffers_under,
    call_to_the_end,
    contents_of,
    finish_pending,
    is_stored,
    live_tensors,
    map_tensors,
    realize,
    tensors_in,
)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_KEPT_SIGNATURES = 64
_PLAIN = (bool, int, float, complex, str, bytes, type(None))


class _Arguments:
    """A call's buffers and variables, and a signature of everything else that its kernels can depend on."""

    def __init__(self, tree: object) -> None:
        tensors = tensors_in(tree)
        for tensor in tensors:
            if tensor.uop.is_virtual:
                tensor.replace(Tensor(tensor.uop.clone(device=Tensor.empty().device)))
        realize(tensor for tensor in tensors if not is_stored(tensor.uop))
        self.bases: dict[UOp, int] = {}
        self.values: dict[str, int] = {}
        self.signature = self._describe(tree)

    def _describe(self, tree: object) -> Hashable:
        if isinstance(tree, Tensor) and is_stored(tree.uop):
            view, base = tree.uop, tree.uop.base
            # A plain reshape is by far the most common view, and needs no rewrite.
            is_whole = view.has_buffer_identity()
            layout = view.shape if is_whole else self._unbind(view.substitute({base: base.param_like(0)}))
            return self.bases.setdefault(base, len(self.bases)), base.dtype, base.shape, base.device, layout
        if isinstance(tree, UOp):
            return self._unbind(tree)
        if isinstance(tree, Tensor):
            return tree.uop
        if isinstance(tree, dict):
            return tuple((key, self._describe(value)) for key, value in tree.items())
        if isinstance(tree, tuple | list):
            return type(tree), tuple(self._describe(member) for member in tree)
        return repr(tree) if isinstance(tree, _PLAIN) else key_of(tree)

    def _unbind(self, uop: UOp) -> UOp:
        unbound, values = uop.unbind_all()
        for variable, value in values.items():
            if self.values.setdefault(variable.expr, value) != value:
                raise Error(f"variable {variable.expr!r} is bound to both {self.values[variable.expr]} and {value}")
        return unbound


class _Replay:
    """One capture of a function, compiled."""

    def __init__(self, schedule: Schedule, results: Any, arguments: _Arguments, jit: "Jit[..., Any]") -> None:
        program = Program(schedule.calls(arguments.values))
        returned = {id(tensor) for tensor in tensors_in(results)}
        others = [tensor for tensor in live_tensors() if id(tensor) not in returned]
        visible = {uop.buffer for uop in buffers_under(others)}
        for base, position in arguments.bases.items():
            program.declare(buffer_of(base), f"argument.{position}", "input")
        result_bases = list(buffers_under(tensors_in(results)))
        for position, base in enumerate(result_bases):
            program.declare(buffer_of(base), f"result.{position}", "output")

        # The buffers that the function reaches in other ways. One that no tensor shows any more cannot change.
        self._captured: dict[Buffer, str] = {}
        for position, buffer in enumerate(program.buffers):
            if buffer not in program.declarations and (buffer in visible or buffer not in program.written):
                is_constant = jit.frozen or buffer not in visible
                program.declare(buffer, f"captured.{position}", "weight" if is_constant else "input")
                self._captured[buffer] = f"captured.{position}"

        settings = Settings(jit.device, dict(jit.options))
        self._instance, _ = Instance.open("source", program.to_json(jit.__name__, {}), [], settings, False)
        self._ports = {port[0]: (position, *port[1:]) for position, port in enumerate(self._instance.buffers)}
        self._variables = [name for name, *_ in self._instance.variables]
        self._results = map_tensors(lambda tensor: Tensor(tensor.uop), results)
        self._result_bases = result_bases
        self._bound = [uop for uop in UOp.sink(*(t.uop for t in tensors_in(results))).toposort() if uop.is_bound_var]
        self._watched = [
            (weakref.ref(tensor), tensor.uop)
            for tensor in others
            if is_stored(tensor.uop) and tensor.uop.base.buffer in self._captured
        ]
        self._changing = {}
        for buffer, name in self._captured.items():
            position, role, dtype, shape, _ = self._ports[name]
            if role == "weight":
                self._instance.write(position, (np.frombuffer(contents_of(buffer), np.uint8), dtype, shape))
            else:
                self._changing[name] = buffer
        self._devices = {buffer.device: buffer for buffer in self._changing.values()}

    def is_current(self) -> bool:
        """Finishes writes to captured tensors, and says whether each still has the buffer that was captured."""
        changed = [
            (tensor, uop) for ref, uop in self._watched if (tensor := ref()) is not None and tensor.uop is not uop
        ]
        realize(tensor for tensor, _ in changed)
        return all(tensor.uop is uop for tensor, uop in changed)

    def overlaps(self, arguments: _Arguments) -> bool:
        """Whether an argument is also a captured buffer, which the kernels take to be another."""
        return any(base.buffer in self._captured for base in arguments.bases)

    def __call__(self, arguments: _Arguments) -> Any:
        fresh = {
            base: UOp.new_buffer(buffer_of(base).device, buffer_of(base).size, base.dtype)
            for base in self._result_bases
        }
        given = {f"argument.{position}": buffer_of(base) for base, position in arguments.bases.items()}
        given |= {f"result.{position}": buffer_of(base) for position, base in enumerate(fresh.values())}
        for buffer in self._devices.values():
            buffer.allocator.dev.synchronize()
        self._run(self._changing | given, [arguments.values[name] for name in self._variables])

        for bound in self._bound:
            variable, value = bound.unbind()
            fresh[bound] = variable.bind(arguments.values.get(variable.expr, value))
        return map_tensors(lambda result: Tensor(_rebuilt(result.uop, fresh)), self._results)

    def _run(self, buffers: dict[str, Buffer], variables: list[int]) -> None:
        """Buffers on tinygrad's CPU are used as they are, and the others through copies on the host."""
        positions, arrays, copied_back = [], [], []
        for name, buffer in buffers.items():
            position, role, dtype, shape, _ = self._ports[name]
            if buffer.nbytes and buffer.device.startswith("CPU"):
                memory = buffer.ensure_allocated().as_memoryview(force_zero_copy=True)
            else:
                memory = memoryview(bytearray(buffer.nbytes) if role == "output" else bytearray(contents_of(buffer)))
                copied_back += [(buffer, memory)] if role != "input" and buffer.nbytes else []
            positions.append(position)
            arrays.append((np.frombuffer(memory, np.uint8), dtype, shape))
        self._instance.run(positions, arrays, tuple(variables))
        for buffer, memory in copied_back:
            buffer.ensure_allocated().allocator._copyin(buffer._buf, memory)


def _rebuilt(view: UOp, replacements: dict[UOp, UOp]) -> UOp:
    if view.op is Ops.RESHAPE and view.src[0] in replacements:
        return view.replace(src=(replacements[view.src[0]], *view.src[1:]))
    return cast(UOp, view.substitute(replacements, walk=True))


class Jit(Generic[Parameters, Result]):
    """A tinygrad function whose kernels uopc replays. `jit` makes one."""

    def __init__(self, function: Callable[Parameters, Result], device: str, frozen: bool, options: Mapping[str, int]):
        self.__name__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self._function, self.device, self.frozen, self.options = function, device, frozen, options
        self._replays: dict[Hashable, _Replay | None] = {}
        #: How many calls uopc has replayed.
        self.replayed = 0

    def __get__(self, instance: object, _owner: object = None) -> Callable[..., Result]:
        return cast(Callable[..., Result], self) if instance is None else functools.partial(self._call_method, instance)

    def reset(self) -> None:
        """Forgets all that was captured."""
        self._replays.clear()

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self._call(functools.partial(self._function, *args, **kwargs), None, args, kwargs)

    def _call_method(self, instance: object, /, *args: Any, **kwargs: Any) -> Result:
        """The attributes of `self` are to a method what globals are to a function, so only its identity counts."""
        method = cast(Callable[..., Result], self._function)
        call = functools.partial(method, instance, *args, **kwargs)
        if isinstance(instance, Tensor | dict | tuple | list):
            return self._call(call, None, (instance, *args), kwargs)
        return self._call(call, Same(instance), args, kwargs)

    def _call(self, call: Callable[[], Result], owner: Same | None, args: object, kwargs: Mapping[str, Any]) -> Result:
        if capturing:
            return call()
        arguments = _Arguments((args, dict(sorted(kwargs.items()))))
        signature = (owner, arguments.signature, TRAINING.value)
        is_known, replay = signature in self._replays, self._replays.pop(signature, None)
        if replay is not None and not replay.is_current():
            is_known, replay = False, None
        self._replays[signature] = replay
        if len(self._replays) > _KEPT_SIGNATURES:
            del self._replays[next(iter(self._replays))]

        # The first call also sets up whatever the function makes only once, which a replay must not do again.
        if not is_known or (replay is not None and replay.overlaps(arguments)):
            finish_pending()
            return cast(Result, call_to_the_end(call))
        if replay is None:
            replay = self._replays[signature] = self._capture(call, arguments)
        self.replayed += 1
        return cast(Result, replay(arguments))

    def _capture(self, call: Callable[[], Result], arguments: _Arguments) -> _Replay:
        with Schedule() as schedule:
            results = call_to_the_end(call)
        try:
            _require_known_leaves(results)
            return _Replay(schedule, results, arguments, self)
        except Error:
            schedule.run()
            raise


def _require_known_leaves(results: object) -> None:
    if isinstance(results, dict | tuple | list):
        for member in results.values() if isinstance(results, dict) else results:
            _require_known_leaves(member)
    elif results is not None and not isinstance(results, Tensor):
        raise Unsupported(f"the function returns a {type(results).__name__}, which a replay could not compute again")


@overload
def jit(
    function: Callable[Parameters, Result], /, *, device: str = "cpu", frozen: bool = False, **options: int
) -> Jit[Parameters, Result]: ...
@overload
def jit(
    *, device: str = "cpu", frozen: bool = False, **options: int
) -> Callable[[Callable[Parameters, Result]], Jit[Parameters, Result]]: ...
def jit(
    function: Callable[..., Any] | None = None, /, *, device: str = "cpu", frozen: bool = False, **options: int
) -> Any:
    """Wraps a tinygrad function as `TinyJit` does, so that uopc replays its kernels on `device`.

    For each signature of its arguments, the first call runs in tinygrad, and the second is captured and compiled.
    `frozen` promises that the tensors that it only reads, other than its arguments, never change, so that uopc may
    pack them. The options are `threads`, `fuse`, `cache`, `fast_math`, `tf32`, `deterministic` and
    `weights_in_place`.
    """
    wrap = functools.partial(Jit, device=device, frozen=frozen, options=options)
    return wrap if function is None else wrap(function)

"""`uopc.export`."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tinygrad import Tensor
from tinygrad.device import Buffer
from tinygrad.uop.ops import UOp

from .._native import Error
from .kernels import buffer_of
from .nodes import name_of
from .trace import Program, Schedule, call_to_the_end, contents_of, realize, tensors_in


def export(
    path: str | os.PathLike[str],
    function: Callable[..., Any],
    inputs: Mapping[str, Tensor | UOp],
    *,
    weights: Mapping[str, Tensor] | None = None,
    state: Mapping[str, Tensor] | None = None,
    rtol: float = 1e-3,
    atol: float = 1e-5,
) -> None:
    """Calls `function(**inputs)` once, and writes it as a capture, with a safetensors file beside it.

    An input is a tensor or a bound variable. `weights` and `state` name tensors that the function reaches in other
    ways; those that are not named become weights or state all the same. A result is named by its key in a returned
    dictionary, and otherwise `out`, or `out0`, `out1` and so on. The capture's check expects what tinygrad computed.
    """
    tensors = {name: tensor for name, tensor in inputs.items() if isinstance(tensor, Tensor)}
    groups = {"input": tensors, "weight": weights or {}, "state": state or {}}
    named = [(name, role, tensor) for role, group in groups.items() for name, tensor in group.items()]
    for _, _, tensor in named:
        if not tensor.uop.has_buffer_identity(after_ok=True):
            tensor.replace(tensor.clone())
    realize(tensor for _, _, tensor in named)
    bound = [value.unbind_all()[1] for value in inputs.values() if isinstance(value, UOp)]
    values = {variable.expr: value for each in bound for variable, value in each.items()}

    with Schedule() as schedule:
        results = call_to_the_end(lambda: function(**inputs))
    try:
        program = _declared(Program(schedule.calls(values)), named, _by_name(results))
        given = {buffer: contents_of(buffer) for buffer, own in program.declarations.items() if own.role != "output"}
    finally:
        schedule.run()

    data: dict[str, tuple[Buffer, bytes]] = {}
    check: dict[str, Any] = {"inputs": {}, "expect": {}, "rtol": rtol, "atol": atol}
    check["vars"] = {name: values[name] for name in program.variables}
    partial = {buffer_of(result.uop.base) for result in tensors_in(results) if result.shape != result.max_shape}
    for buffer, own in program.declarations.items():
        if buffer in given:
            key = own.name if own.role == "weight" else check["inputs"].setdefault(own.name, f"0.in.{own.name}")
            data[key] = buffer, given[buffer]
        # What lies past a variable size is unspecified.
        if own.role in ("output", "state") and buffer not in partial:
            data[check["expect"].setdefault(own.name, f"0.expect.{own.name}")] = buffer, contents_of(buffer)

    path = Path(path)
    data_path = path.with_suffix(".safetensors")
    _replace(data_path, _safetensors(data))
    _replace(path, [program.to_json(path.stem, {"data": data_path.name, "checks": [check]}).encode(), b"\n"])


def _by_name(results: Any) -> dict[str, Tensor]:
    if isinstance(results, dict) and all(isinstance(result, Tensor) for result in results.values()):
        return {str(name): result for name, result in results.items()}
    if isinstance(results, Tensor):
        return {"out": results}
    return {f"out{position}": result for position, result in enumerate(tensors_in(results))}


def _declared(program: Program, named: list[tuple[str, str, Tensor]], results: dict[str, Tensor]) -> Program:
    for name, role, tensor in [*named, *((name, "output", result) for name, result in results.items())]:
        buffer = buffer_of(tensor.uop.base)
        if role == "input" and buffer in program.declarations:
            raise Error(f"inputs {program.declarations[buffer].name!r} and {name!r} are one tensor")
        if any(name == own.name for own in program.declarations.values()):
            raise Error(f"two tensors are named {name!r}")
        program.declare(buffer, name, role, tuple(tensor.max_shape))
    for position, buffer in enumerate(program.buffers):
        if buffer.is_allocated() or buffer not in program.written:
            program.declare(buffer, f"captured.{position}", "weight")
    return program


def _safetensors(data: Mapping[str, tuple[Buffer, bytes]]) -> list[bytes]:
    # The widest come first, so that each is aligned.
    ordered = sorted(data.items(), key=lambda item: -item[1][0].dtype.itemsize)
    entries, end = {}, 0
    for name, (buffer, contents) in ordered:
        start, end = end, end + len(contents)
        entries[name] = {"dtype": name_of(buffer.dtype).upper(), "shape": [buffer.size], "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return [len(header).to_bytes(8, "little"), header, *(contents for _, (_, contents) in ordered)]


def _replace(path: Path, parts: list[bytes]) -> None:
    """Writes a file so that a failure leaves an earlier one whole."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with unfinished.open("wb") as file:
            file.writelines(parts)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)

"""The node list of one kernel of a capture."""

import json
import math
from dataclasses import dataclass
from typing import Any

from tinygrad.dtype import DType, dtypes

from .._native import Unsupported

_NAMES = {
    dtypes.bool: "bool",
    dtypes.bfloat16: "bf16",
    dtypes.weakint: "index",
    dtypes.weakfloat: "f32",
    **{dtype: f"i{8 * dtype.itemsize}" for dtype in (dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64)},
    **{dtype: f"u{8 * dtype.itemsize}" for dtype in (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64)},
    **{dtype: f"f{8 * dtype.itemsize}" for dtype in (dtypes.float16, dtypes.float32, dtypes.float64)},
}


def name_of(dtype: DType) -> str:
    if dtype not in _NAMES:
        raise Unsupported(f"captures have no dtype for {dtype}")
    return _NAMES[dtype]


def is_float(dtype: str) -> bool:
    return dtype.startswith(("f", "bf"))


def bits_of(dtype: str) -> int:
    return {"bool": 8, "index": 64}.get(dtype) or int(dtype.lstrip("biuf"))


@dataclass(frozen=True)
class Place:
    """Elements of one dtype that lie in a param of another, from the param's element `offset` on."""

    slot: int
    held: str
    size: int
    seen: str
    offset: int


class Nodes:
    """Nodes by position. Equal ones are one."""

    def __init__(self) -> None:
        self.rows: list[list[Any]] = []
        self._positions: dict[str, int] = {}

    def add(self, op: str, dtype: str, *sources: int, argument: object = None) -> int:
        row: list[Any] = [op, dtype, list(sources), argument][: 3 if argument is None else 4]
        position = self._positions.setdefault(json.dumps(row), len(self.rows))
        if position == len(self.rows):
            self.rows.append(row)
        return position

    def dtype(self, node: int) -> str:
        return str(self.rows[node][1])

    def constant(self, dtype: str, number: float) -> int:
        value: object
        if dtype == "bool":
            value = bool(number)
        elif is_float(dtype):
            value = float(number) if math.isfinite(number) else str(float(number))
        else:
            span = 1 << bits_of(dtype)
            lowest = 0 if dtype.startswith("u") else -span // 2
            whole = int(number) if math.isfinite(number) else 0
            value = (whole - lowest) % span + lowest
        return self.add("const", dtype, argument=value)

    def with_number(self, op: str, node: int, number: int) -> int:
        if op == "add" and number == 0:
            return node
        return self.add(op, self.dtype(node), node, self.constant(self.dtype(node), number))

    def cast(self, node: int, dtype: str) -> int:
        return node if self.dtype(node) == dtype else self.add("cast", dtype, node)

    def bitcast(self, node: int, dtype: str) -> int:
        if bits_of(dtype) != bits_of(self.dtype(node)):
            raise Unsupported(f"a kernel bitcasts {self.dtype(node)} to {dtype}, which has another width")
        is_plain = self.dtype(node) == dtype or "bool" in (dtype, self.dtype(node))
        return self.cast(node, dtype) if is_plain else self.add("bitcast", dtype, node)

    def load(self, place: Place, index: int, gates: list[int]) -> int:
        held_bits, seen_bits = bits_of(place.held), bits_of(place.seen)

        def element(position: int, dtype: str) -> int:
            position = self.with_number("add", position, place.offset)
            return self.bitcast(self.add("load", place.held, self._param(place), position, *self._gate(gates)), dtype)

        held, seen = f"u{held_bits}", f"u{seen_bits}"
        if seen_bits == held_bits:
            return element(index, place.seen)
        if seen_bits < held_bits:
            parts = held_bits // seen_bits
            shift = self.cast(self.with_number("mul", self.with_number("floormod", index, parts), seen_bits), held)
            whole = self.add("shr", held, element(self.with_number("floordiv", index, parts), held), shift)
            return self.bitcast(self.cast(whole, seen), place.seen)
        first, whole = self.with_number("mul", index, seen_bits // held_bits), self.constant(seen, 0)
        for part in range(seen_bits // held_bits):
            bits = self.cast(element(self.with_number("add", first, part), held), seen)
            whole = self.add("or", seen, whole, self.with_number("shl", bits, part * held_bits))
        return self.bitcast(whole, place.seen)

    def store(self, place: Place, index: int, value: int, gates: list[int], ranges: list[int]) -> None:
        """Ends the kernel."""
        index, value = self.with_number("add", index, place.offset), self.bitcast(value, place.held)
        self.add(
            "end", "void", self.add("store", "void", self._param(place), index, value, *self._gate(gates)), *ranges
        )

    def _param(self, place: Place) -> int:
        return self.add("param", place.held, argument={"slot": place.slot, "size": place.size})

    def _gate(self, gates: list[int]) -> list[int]:
        joined = gates[:1]
        for gate in gates[1:]:
            joined = [self.add("and", "bool", joined[0], gate)]
        return joined

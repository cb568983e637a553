"""From what tinygrad schedules to the kernels of a capture."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tinygrad.codegen.decomp.op import threefry2x32
from tinygrad.device import Buffer
from tinygrad.dtype import dtypes, least_upper_dtype
from tinygrad.schedule.rangeify import pm_mops
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat, graph_rewrite

from .._native import Unsupported
from .nodes import Nodes, Place, is_float, name_of

_SAME_NAME = "ADD SUB MUL NEG MAX POW CDIV CMOD FLOORDIV FLOORMOD SHL SHR AND OR XOR EXP2 LOG2 SIN SQRT TRUNC"
_ARITHMETIC = {Ops[name]: name.lower() for name in _SAME_NAME.split()} | {Ops.FDIV: "div", Ops.RECIPROCAL: "recip"}
_COMPARISONS = {Ops.CMPLT: "lt", Ops.CMPNE: "ne", Ops.CMPEQ: "eq"}
_TO_PLAIN_OPS = pm_mops + PatternMatcher(
    [
        (UPat(Ops.THREEFRY, src=(UPat.var("x"), UPat.var("key"))), threefry2x32),
        (UPat(Ops.MULACC, src=(UPat.var("a"), UPat.var("b"), UPat.var("c"))), lambda a, b, c: a * b + c),
    ]
)


@dataclass
class Call:
    """One kernel, and the buffers of its slots. It writes the first."""

    nodes: Nodes = field(default_factory=Nodes)
    buffers: list[Buffer] = field(default_factory=list)
    reads: set[Buffer] = field(default_factory=set)
    variables: dict[str, tuple[int, int]] = field(default_factory=dict)

    def place(self, view: Buffer) -> Place:
        whole = view.base
        if whole not in self.buffers:
            self.buffers.append(whole)
        offset, rest = divmod(view.offset, whole.dtype.itemsize)
        if rest:
            raise Unsupported("a view starts inside an element of its buffer")
        return Place(self.buffers.index(whole), name_of(whole.dtype), whole.size, name_of(view.dtype), offset)


def buffer_of(uop: UOp) -> Buffer:
    buffer = uop.buffer
    if not isinstance(buffer, Buffer):
        raise Unsupported("a tensor is sharded over several devices")
    return buffer


def translate(scheduled: UOp, fixed: Mapping[str, int]) -> list[Call]:
    """The calls that do what one of tinygrad's does. The variables in `fixed` become constants."""
    body, views = scheduled.src[0], [buffer_of(source) for source in scheduled.src[1:] if not source.is_bound_var]
    if body.op is Ops.COPY:
        return [_copy(*views)]
    if body.op is not Ops.SINK:
        raise Unsupported(f"tinygrad scheduled a {body.op.name}, which is no kernel")
    stores = _stores(graph_rewrite(body, _TO_PLAIN_OPS), ())
    calls = [_Translation(views, fixed).of(store, ranges) for store, ranges in stores]
    if any(other is not call and call.buffers[0] in other.reads for call in calls for other in calls):
        raise Unsupported("one store of a kernel reads what another writes")
    return calls


def _copy(target: Buffer, source: Buffer) -> Call:
    call = Call(reads={source.base})
    nodes, place = call.nodes, call.place(target)
    index = nodes.add("range", "index", nodes.constant("index", target.size), argument=0)
    nodes.store(place, index, nodes.load(call.place(source), index, []), [], [index])
    return call


def _stores(statement: UOp, ranges: tuple[UOp, ...]) -> Iterator[tuple[UOp, tuple[UOp, ...]]]:
    if statement.op is Ops.STORE:
        yield statement, ranges
    elif statement.op is Ops.END:
        yield from _stores(statement.src[0], ranges + statement.src[1:])
    elif statement.op in (Ops.SINK, Ops.GROUP, Ops.NOOP):
        for inner in statement.src:
            yield from _stores(inner, ranges)
    else:
        raise Unsupported(f"a kernel has the statement {statement.op.name}")


class _Translation:
    """Of one store."""

    def __init__(self, views: list[Buffer], fixed: Mapping[str, int]) -> None:
        self._views, self._fixed, self._call = views, fixed, Call()
        self._nodes = self._call.nodes
        self._done: dict[tuple[UOp, str], int] = {}
        self._axes: dict[Any, int] = {}

    def of(self, store: UOp, ranges: tuple[UOp, ...]) -> Call:
        place, index, gates = self._address(store.src[0])
        value, value_gates = self._where_valid(store.src[1], place.seen)
        gates += value_gates + [self._value(gate, "bool") for gate in store.src[2:]]
        loops = [self._value(loop, "index") for loop in ranges if loop.op is Ops.RANGE]
        self._nodes.store(place, index, value, gates, loops)
        return self._call

    def _address(self, access: UOp) -> tuple[Place, int, list[int]]:
        if access.op is not Ops.INDEX or access.src[0].op is not Ops.PARAM or len(access.src) > 2:
            raise Unsupported("a kernel uses memory of its own, or orders its accesses")
        place = self._call.place(self._views[access.src[0].arg.slot])
        if len(access.src) == 1:
            return place, self._nodes.constant("index", 0), []
        return place, *self._where_valid(access.src[1], "index")

    def _where_valid(self, uop: UOp, dtype: str) -> tuple[int, list[int]]:
        """A value, and the gates under which it is not tinygrad's `Invalid`."""
        gates = []
        while uop.op is Ops.WHERE and uop.src[2].is_invalid:
            gates.append(self._value(uop.src[0], "bool"))
            uop = uop.src[1]
        if uop.is_invalid:
            gates.append(self._nodes.constant("bool", False))
        return self._value(uop, dtype), gates

    def _value(self, root: UOp, wanted: str) -> int:
        """Sources come first, from a stack, as an expression may be deeper than Python can recurse."""
        pending = [(root, wanted)]
        while pending:
            uop, dtype = pending[-1]
            operands, build = self._plan(uop, dtype)
            missing = [operand for operand in operands if operand not in self._done]
            if missing:
                pending += reversed(missing)
            else:
                self._done[pending.pop()] = self._nodes.cast(build(*(self._done[key] for key in operands)), dtype)
        return self._done[root, wanted]

    def _plan(self, uop: UOp, wanted: str) -> tuple[list[tuple[UOp, str]], Callable[..., int]]:
        """The operands of a node, each with the dtype that it must have, and what makes the node of them."""
        nodes, op = self._nodes, uop.op
        if op is Ops.CONST:
            return [], lambda: nodes.constant(wanted, 0 if uop.is_invalid else uop.arg)
        own = wanted if uop.dtype is dtypes.weakfloat and is_float(wanted) else name_of(uop.dtype)
        alike = [(source, own) for source in uop.src]
        if op in _ARITHMETIC:
            return alike, lambda *operands: nodes.add(_ARITHMETIC[op], own, *operands)
        if op in _COMPARISONS:
            common = name_of(least_upper_dtype(*(source.dtype for source in uop.src)))
            return [(source, common) for source in uop.src], lambda a, b: nodes.add(_COMPARISONS[op], "bool", a, b)
        if op is Ops.WHERE:
            return [(uop.src[0], "bool"), *alike[1:]], lambda *operands: nodes.add("where", own, *operands)
        if op in (Ops.CAST, Ops.NOOP) or (op is Ops.LOAD and len(alike) == 1):
            return alike[:1], lambda value: value
        if op is Ops.BITCAST:
            return [(uop.src[0], name_of(uop.src[0].dtype))], lambda value: nodes.bitcast(value, own)
        if op is Ops.REDUCE and not uop.arg[1]:
            operands = [alike[0], *((loop, "index") for loop in uop.src[1:])]
            return operands, lambda *sources: nodes.add("reduce", own, *sources, argument=_ARITHMETIC[uop.arg[0]])
        if op is Ops.RANGE:
            axis = self._axes.setdefault(uop.arg, len(self._axes))
            return [(uop.src[0], "index")], lambda count: nodes.add("range", "index", count, argument=axis)
        if op is Ops.INDEX:
            return [], lambda: self._load(uop)
        if op is Ops.PARAM and uop.arg.vmin_vmax is not None:
            return [], lambda: self._variable(uop)
        raise Unsupported(f"a kernel has the op {op.name}")

    def _load(self, access: UOp) -> int:
        place, index, gates = self._address(access)
        self._call.reads.add(self._call.buffers[place.slot])
        return self._nodes.load(place, index, gates)

    def _variable(self, variable: UOp) -> int:
        if variable.expr in self._fixed:
            return self._nodes.constant("index", self._fixed[variable.expr])
        self._call.variables[variable.expr] = (int(variable.vmin), int(variable.vmax))
        return self._nodes.add("var", "index", argument=variable.expr)

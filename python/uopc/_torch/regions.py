"""Running a compiled part of a graph: finding or making the program for its inputs' sizes and strides."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from .._native import Error, Unfit, signature
from .layouts import extent, reinterpret
from .ops import shown_by
from .replays import Replay
from .trace import Refusal, Trace, Traced, is_write

if TYPE_CHECKING:
    from .steps import Context

Values = dict[fx.Node, Any]
aten = torch.ops.aten

#: The programs that a region keeps, and the signatures that it knows at once.
_MOST_PROGRAMS = 16
_MOST_SIGNATURES = 1024


def run_node(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    target: Any = node.target
    return target(*fx.map_arg(node.args, value_of), **fx.map_arg(node.kwargs, value_of))


class Region:
    """Nodes that become one program. Views are never computed: those that outlast it are made of its results."""

    varies_at_once = False

    def __init__(self, context: "Context", nodes: Sequence[fx.Node]) -> None:
        self.context, self.nodes, inside = context, nodes, set(nodes)
        #: What the program must give, and each view with the node whose memory it shows.
        self.results: dict[fx.Node, None] = {}
        self._views: dict[fx.Node, fx.Node] = {}
        #: The views whose offset counts from the start of the storage, and so does not move with their base's.
        self._absolute: set[fx.Node] = set()
        self._inside = inside
        for node in nodes:
            if not inside.issuperset(node.users):
                self._want(node)
        sources = (source for node in nodes for source in node.all_input_nodes if source not in inside)
        self.inputs = list(dict.fromkeys([*context.sizes, *sources]))
        self._programs: list[Traced] = []
        self._known: dict[bytes, Callable[[Values, list[Any]], None]] = {}
        self._divided: dict[frozenset[fx.Node], Callable[[Values], None]] = {}

    def _want(self, node: fx.Node) -> None:
        base, inside = node, self._inside
        while base in inside and (shown := shown_by(base)) is not None:
            is_written = is_write(base)
            self._absolute.update([node] * (base.target is aten.as_strided.default))
            sizes = [] if is_written else [source for source in base.all_input_nodes if source is not shown]
            self.results.update(dict.fromkeys(size for size in sizes if size in inside))
            base = shown
        if base in inside:
            self.results[base] = None
        if base is not node:
            self._views[node] = base

    def __call__(self, values: Values) -> None:
        given = [values[node] for node in self.inputs]
        key = signature(given)
        run = self._known.get(key)
        if run is None:
            if len(self._known) >= _MOST_SIGNATURES:
                self._known.clear()
            run = self._known[key] = self._plan(given)
        run(values, given)

    def _plan(self, given: list[Any]) -> Callable[[Values, list[Any]], None]:
        try:
            replay = self._find(given)
        except Refusal as refusal:
            for node, cause in refusal.causes.items():
                self.context.report(node, cause)
            divided = self._divide(refusal.causes)
            return lambda values, _: divided(values)
        layouts: list[tuple[fx.Node, fx.Node, Any]] | None = None

        def run(values: Values, given: list[Any]) -> None:
            nonlocal layouts
            try:
                replay(values, given)
            except Unfit:
                replay(values, [_aligned(value) for value in given])
            except Error:
                # A program cannot write memory that it also reads by another name.
                writes = [node for node in self.nodes if is_write(node)]
                if not any(_overlaps(values[node.all_input_nodes[0]], given) for node in writes):
                    raise
                return self._divide(writes)(values)
            if layouts is None:
                layouts = self._lay_out(values)
            for node, base, layout in layouts:
                values[node] = reinterpret(values[base], *layout) if layout else self._view(node, values, {})

        return run

    def _divide(self, nodes: Iterable[fx.Node]) -> Callable[[Values], None]:
        """What runs it with these nodes in PyTorch."""
        refused = frozenset(nodes)
        if refused not in self._divided:
            self._divided[refused] = self.context.arrange(self.nodes, refused)
        return self._divided[refused]

    def _find(self, given: list[Any]) -> Replay:
        for program in self._programs:
            if replay := Replay.fit(program, given):
                return replay
        program = self._compile(given)
        self._programs.insert(0, program)
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs.pop()
            self._known.clear()
        if replay := Replay.fit(program, given):
            return replay
        raise Error("a program does not fit the sizes that it was compiled for")

    def _compile(self, given: list[Any]) -> Traced:
        """Sizes are constants the first time, so that a model which keeps them gets the fastest code."""
        if (self._programs or self.varies_at_once) and (trace := Trace(self, given, True)).varies:
            # What cannot be said of variables, or needs too much memory at their greatest, may do with constants.
            try:
                return trace.finish()
            except Refusal as refusal:
                if all(map(is_write, refusal.causes)):
                    raise
            except Error:
                pass
        return Trace(self, given, False).finish()

    def _view(self, node: fx.Node, values: Values, made: Values) -> Any:
        if node not in made:
            shown = shown_by(node) if node in self._inside else None
            if shown is None:
                return values[node]
            if is_write(node):
                return self._view(shown, values, made)
            made[node] = run_node(node, lambda source: self._view(source, values, made))
        return made[node]

    def _lay_out(self, values: Values) -> list[tuple[fx.Node, fx.Node, Any]]:
        """For each view, where it lies in its base. That is the same for all calls of one signature."""
        made: Values = {}
        layouts = []
        for node, base in self._views.items():
            view, whole = self._view(node, values, made), values[base]
            is_plain = isinstance(view, torch.Tensor) and view.dtype == whole.dtype
            layout = is_plain and (tuple(view.shape), view.stride(), view.storage_offset() - whole.storage_offset())
            layouts.append((node, base, None if node in self._absolute else layout))
        return layouts


def _aligned(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.data_ptr() % value.element_size() == 0:
        return value
    span = extent(value.shape, value.stride())
    return reinterpret(reinterpret(value, (span,), (1,), 0).clone(), value.shape, value.stride(), 0)


def _overlaps(written: torch.Tensor, given: list[Any]) -> bool:
    """Whether the memory of one of the inputs meets that of another."""

    def span(tensor: torch.Tensor) -> tuple[int, int]:
        return tensor.data_ptr(), tensor.data_ptr() + extent(tensor.shape, tensor.stride()) * tensor.element_size()

    (start, end), others = span(written), [span(value) for value in given if isinstance(value, torch.Tensor)]
    return sum(first < end and start < last for first, last in others) > 1

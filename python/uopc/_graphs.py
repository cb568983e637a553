"""Graphs, and the tools for people who write rules."""

import html
import os
import pathlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta

from . import _native
from ._options import checked

#: A `str` is the text itself, and a path names a file.
Source = str | os.PathLike[str]


def _read(source: Source, name: str) -> tuple[str, str]:
    if isinstance(source, str):
        if source.endswith((".uop", ".rules", ".json", ".onnx")) and "\n" not in source:
            return _read(pathlib.Path(source), name)
        return name, source
    if _native.is_model(source):
        raise _native.Error(f"{source}: a model's graph depends on its sizes; the `uopc` command takes those")
    return os.fspath(source), _native.read_text(source)


def _read_rules(rules: Source | Iterable[Source]) -> list[tuple[str, str]]:
    return [_read(source, "rules") for source in ([rules] if isinstance(rules, str | os.PathLike) else rules)]


class Graph:
    """A program, a kernel or an expression. It prints as `.uop` text, and draws itself in a notebook."""

    def __init__(self, source: "Source | Graph | _native.Graph") -> None:
        if isinstance(source, Graph):
            source = source._graph
        self._graph: _native.Graph = (
            source if isinstance(source, _native.Graph) else _native.Graph(_read(source, "graph"))
        )

    def __repr__(self) -> str:
        return self._graph.text()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def to_dot(self) -> str:
        """For Graphviz."""
        return self._graph.dot()

    def _repr_html_(self) -> str:
        page = html.escape(self._graph.page())
        return f'<iframe sandbox="allow-scripts" style="width: 100%; height: 32em; border: 0" srcdoc="{page}"></iframe>'


@dataclass(frozen=True)
class Finding:
    """What is known of a rule."""

    rule: str
    #: "proved", "proved over the reals", "tested", "unchecked" or "refuted".
    verdict: str
    report: str
    #: For a rule that is refuted, `.uop` text on which it changes the result.
    counterexample: str | None

    def __repr__(self) -> str:
        return self.report


def rewrite(
    graph: Source | Graph,
    rules: Source | Iterable[Source] = (),
    *,
    simplify: bool = False,
    fast_math: bool = False,
    check: bool = False,
) -> Graph:
    """Applies rules until none fires. The built-in simplifier joins them if there are none, or with `simplify`.

    `check` compares each firing with the evaluator, and raises at the first that changes a result.
    """
    texts = _read_rules(rules)
    return Graph(Graph(graph)._graph.rewrite(texts, simplify or fast_math or not texts, fast_math, check))


def prove(rules: Source | Iterable[Source], *, timeout: float = 5) -> list[Finding]:
    """Proves, tests or refutes each rule. `z3` gets `timeout` seconds for a question; without it, rules are tested."""
    return [Finding(*found) for found in _native.prove(_read_rules(rules), timedelta(seconds=timeout))]


def _lowering(
    device: str, rules: Mapping[str, Source] | None, trusted: bool, options: dict[str, int]
) -> tuple[str, dict[str, int], list[tuple[str, tuple[str, str]]]]:
    staged = [(stage, _read(source, "rules")) for stage, source in (rules or {}).items()]
    return device, checked({**options, "allow_code": trusted}), staged


def lower(
    program: Source | Graph,
    device: str = "cpu",
    *,
    stage: str = "source",
    rules: Mapping[str, Source] | None = None,
    trusted: bool = False,
    **options: int,
) -> Graph | str:
    """A program's graph after a stage of lowering, or after the last its source. The device need not be present.

    `rules` adds rules to stages, by the stages' names. The spellings in them are code, and need `trusted`.
    """
    graph, lowering = Graph(program)._graph, _lowering(device, rules, trusted, options)
    return graph.listing(lowering) if stage == "source" else Graph(graph.lower(lowering, stage))


def explain(
    program: Source | Graph, device: str = "cpu", *, rules: Mapping[str, Source] | None = None, **options: int
) -> str:
    """For each kernel, what was fused and how it is scheduled."""
    return Graph(program)._graph.explain(_lowering(device, rules, False, options))

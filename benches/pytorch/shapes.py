"""Times layers and models on a GPU beside eager and compiled PyTorch, and compares their errors.

    python benches/pytorch/shapes.py [--dtype float16] [--jobs N] [PATTERN]

A time is the card's, for calls that are already queued; PyTorch's are CUDA graphs. An error is norm(got - want) /
norm(want), where `want` is PyTorch's result in a wider dtype. The jobs compile side by side, and then time in turn.
"""

import argparse
import copy
import multiprocessing
import re
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from threading import Barrier
from typing import NamedTuple

import torch
from layers import LAYERS
from torch import Tensor

Step = Callable[[], object]
#: No more replays of a program can be in flight.
_CALLS = 4
_ROUNDS = 9
#: The card waits this many cycles, while the host queues the calls.
_HEAD_START = 10_000_000


class Row(NamedTuple):
    name: str
    times: list[float]
    #: Ours over eager PyTorch's.
    error: float

    @property
    def speed(self) -> float:
        return min(self.times[1:]) / self.times[0]


def as_graph(step: Step) -> Step:
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def microseconds(step: Step) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START)
    start.record()
    for _ in range(_CALLS):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / _CALLS


def prepare(name: str, dtype: torch.dtype) -> tuple[list[Step], float]:
    def cast(arguments: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
        return tuple(argument.to(dtype) if argument.is_floating_point() else argument for argument in arguments)

    torch.manual_seed(0)
    with torch.device("cuda"):
        module, drawn = LAYERS[name]()
    module, arguments = module.to(dtype).eval(), cast(drawn, dtype)
    wider = torch.float64 if dtype == torch.float32 else torch.float32
    want = copy.deepcopy(module).to(wider)(*cast(arguments, wider))
    ours, theirs = (torch.compile(module, backend=backend, dynamic=False) for backend in ("uopc", "inductor"))
    own_error, their_error = (float((call(*arguments) - want).norm()) for call in (ours, module))
    del want
    graphs = [as_graph(lambda: module(*arguments)), as_graph(lambda: theirs(*arguments))]
    # A graph keeps only the addresses of its inputs. Our step keeps them alive.
    return [lambda: ours(*arguments), *graphs], own_error / their_error


def job(names: list[str], dtype: torch.dtype, ready: Barrier, turn: AbstractContextManager[object]) -> list[Row]:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch._dynamo.config.recompile_limit = 2 * len(names)
    try:
        prepared = [prepare(name, dtype) for name in names]
        torch.cuda.synchronize()
    finally:
        ready.wait()
    rows = []
    with turn:
        for name, (steps, error) in zip(names, prepared, strict=True):
            rounds = [[microseconds(step) for step in steps] for _ in range(_ROUNDS)]
            rows.append(Row(name, [statistics.median(times) for times in zip(*rounds, strict=True)], error))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()
    names = [name for name in LAYERS if re.search(options.pattern, name)]
    count, context = min(options.jobs, len(names)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = getattr(torch, options.dtype), manager.Barrier(count), manager.Lock()
        jobs = [pool.submit(job, names[first::count], *shared) for first in range(count)]
        rows = sorted((row for done in jobs for row in done.result()), key=lambda row: names.index(row.name))
    print("| Layer | uopc, µs | PyTorch | Compiled | Speed | Error over PyTorch's |\n|---|" + "--:|" * 5)
    for row in rows:
        print(f"| {row.name} |", *(f"{time:,.0f} |" for time in row.times), f"{row.speed:.2f} | {row.error:.2f} |")
    print(f"| geometric mean | | | | {statistics.geometric_mean(row.speed for row in rows):.2f} | |")


if __name__ == "__main__":
    main()

"""Times `torch.compile` with uopc beside Inductor and eager PyTorch, from cold caches, and prints a table.

    python benches/pytorch/speed.py [--device cuda] [--batch N] [--half] [--modes inference,training] [MODEL ...]

Each backend's start is its first call, less that with `backend="aot_eager"`, which does only PyTorch's own tracing.
"Whole" is the first call less Dynamo's part alone. A step is the median of rounds in which the backends take turns.
"""

import argparse
import gc
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

CACHES = tempfile.TemporaryDirectory()
os.environ.update(
    dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "UOPC_CACHE_DIR", "CUDA_CACHE_PATH"), CACHES.name)
)

import torch  # noqa: E402

from models import MODELS  # noqa: E402

Step = Callable[[], None]


def seconds(step: Step, repeats: int, device: str) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def start(name: str, is_training: bool, options: argparse.Namespace) -> tuple[dict[str, float], dict[str, Step]]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, make = MODELS[name](False)
    model.to(options.device).train(is_training)
    arguments = [argument.to(options.device) for argument in make(0, options.batch)]

    def step_of(call: Callable[..., Any]) -> Step:
        def step() -> None:
            torch.compiler.cudagraph_mark_step_begin()
            with torch.set_grad_enabled(is_training), torch.autocast(options.device, torch.bfloat16, options.half):
                result = call(*arguments)
            if is_training:
                result.sum().backward()
                model.zero_grad()

        return step

    mode = "reduce-overhead" if options.device == "cuda" else None
    steps, found = {"eager": step_of(model)}, {}
    seconds(steps["eager"], 1, options.device)
    # Dynamo's first look at a model imports more, and a collection of all that is imported takes half a second.
    seconds(step_of(torch.compile(model, backend="eager", fullgraph=True)), 1, options.device)
    torch.compiler.reset()
    gc.collect()
    gc.freeze()
    for backend in ("eager", "aot_eager", "uopc", *options.peers):
        step = step_of(torch.compile(model, backend=backend, fullgraph=True, mode=None if "eager" in backend else mode))
        found[f"{backend} start"] = seconds(step, 1, options.device)
        steps.setdefault(backend, step)
    del steps["aot_eager"]
    return found, steps


def in_turns(steps: dict[str, Step], options: argparse.Namespace) -> dict[str, float]:
    repeats = {
        backend: math.ceil(0.1 / min(seconds(step, 1, options.device) for _ in range(3)))
        for backend, step in steps.items()
    }
    rounds = [
        {backend: seconds(step, repeats[backend], options.device) for backend, step in steps.items()}
        for _ in range(options.rounds)
    ]
    return {backend: statistics.median(times[backend] for times in rounds) for backend in steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--half", action="store_true", help="with autocast to bfloat16")
    parser.add_argument("--modes", default="inference,training")
    parser.add_argument("--no-inductor", dest="peers", action="store_const", const=[], default=["inductor"])
    options = parser.parse_args()
    peer = options.peers[0] if options.peers else "eager"
    # What a process does once, such as importing a backend, belongs to no model.
    for backend in ("aot_eager", "uopc", *options.peers):
        torch.compile(torch.nn.GELU(), backend=backend)(
            torch.ones(8, device=options.device, requires_grad=True)
        ).sum().backward()
    print(f"| Model | Mode | Start, s | Whole | {peer}'s start | Whole | Step, ms | {peer} | Eager | Speed |")
    print("|" + "---|" * 10)
    for mode in options.modes.split(","):
        ratios = []
        for name in options.models:
            found, steps = start(name, mode == "training", options)
            found |= in_turns(steps, options)
            starts = [
                found[f"{backend} start"] - found[f"{base} start"]
                for backend in ("uopc", peer)
                for base in ("aot_eager", "eager")
            ]
            ratios.append(found[peer] / found["uopc"])
            cells = [*starts, *(found[backend] * 1e3 for backend in ("uopc", peer, "eager")), ratios[-1]]
            print(f"| {name} | {mode} |", " | ".join(f"{cell:.2f}" for cell in cells), "|", flush=True)
        print(f"| geometric mean | {mode} |{' |' * 7} {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()

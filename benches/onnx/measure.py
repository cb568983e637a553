"""Times ONNX models in uopc and in ONNX Runtime, in turn, and compares their outputs: measure.py FOLDER [NAME...].

FOLDER has what export.py writes, and may have minilm.onnx, minilm_int8.onnx and piper.onnx. UOPC names the binary,
and OPTIONS has more options for it, such as --vary.
"""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy
import onnxruntime
from safetensors.numpy import load_file

Inputs = dict[str, numpy.ndarray]
UOPC = os.environ.get("UOPC", "uopc")
THREADS = int(os.environ.get("THREADS", os.cpu_count() or 1))
ROUNDS = int(os.environ.get("ROUNDS", "2"))
OPTIONS = os.environ.get("OPTIONS", "").split()
RANDOM = numpy.random.default_rng(0)


def floats(*shape: int) -> numpy.ndarray:
    return RANDOM.standard_normal(shape, dtype=numpy.float32)


def tokens(batch: int, length: int, most: int = 20000) -> numpy.ndarray:
    return RANDOM.integers(5, most, (batch, length))


def mask(batch: int, length: int) -> numpy.ndarray:
    return (numpy.arange(length) < length - numpy.arange(batch)[:, None]).astype(numpy.int64)


def minilm(batch: int, length: int) -> Inputs:
    ids = tokens(batch, length)
    return {"input_ids": ids, "attention_mask": mask(batch, length), "token_type_ids": 0 * ids}


def piper(length: int) -> Inputs:
    no_noise = numpy.array([0, 1, 0], numpy.float32)
    return {"input": tokens(1, length, 120), "input_lengths": numpy.array([length]), "scales": no_noise}


def decoder(batch: int, length: int, past: int) -> Inputs:
    caches = {f"past.{layer}.{kind}": floats(batch, 3, past, 64) for layer in range(30) for kind in ("key", "value")}
    return {"ids": tokens(batch, length), "mask": mask(batch, past + length), **caches}


def whisper(batch: int, length: int) -> Inputs:
    return {"features": floats(batch, 80, 3000), "ids": tokens(batch, length), "mask": mask(batch, length)}


def t5(batch: int, length: int, answered: int) -> Inputs:
    return {"ids": tokens(batch, length), "mask": mask(batch, length), "answer": tokens(batch, answered)}


# For each family, its inputs at some sizes.
FAMILIES: dict[str, tuple[Callable[..., Inputs], list[tuple[int, ...]]]] = {
    "minilm": (minilm, [(1, 128), (3, 37)]),
    "piper": (piper, [(23,), (61,)]),
    "resnet50": (lambda batch: {"images": floats(batch, 3, 224, 224)}, [(1,), (3,)]),
    "vit": (lambda batch: {"images": floats(batch, 3, 224, 224)}, [(1,), (3,)]),
    "bert": (lambda batch, length: {"ids": tokens(batch, length), "mask": mask(batch, length)}, [(1, 128), (3, 37)]),
    "whisper": (whisper, [(1, 16), (3, 7)]),
    "t5": (t5, [(1, 64, 16), (3, 37, 11)]),
    "detr": (lambda batch, height, width: {"images": floats(batch, 3, height, width)}, [(1, 480, 640), (3, 211, 301)]),
    "decoder": (decoder, [(1, 1, 128), (3, 13, 37)]),
}


def in_peer(path: Path, inputs: Inputs) -> tuple[float, float, Inputs]:
    """The milliseconds to the first result and of a later run, and the outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, inputs)
    first = time.perf_counter() - start
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1.5:
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - start)
    named = {port.name: output for port, output in zip(session.get_outputs(), outputs, strict=True)}
    return first * 1e3, statistics.median(times) * 1e3, named


def uopc(*arguments: object) -> str:
    line = [UOPC, *map(str, arguments), "--threads", str(THREADS), "--no-cache", "--no-tuning", *OPTIONS]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def difference(got: Inputs, want: Inputs) -> float:
    if any(got[name].shape != want[name].shape for name in want):
        return math.inf
    return max(float(numpy.linalg.norm(got[name] - want[name]) / numpy.linalg.norm(want[name])) for name in want)


def main(folder: Path, names: list[str], work: Path) -> None:
    print("| Model | Sizes | uopc, ms | ONNX Runtime | Speed | First result, ms | ONNX Runtime | Difference |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    speeds = []
    for path in sorted(folder.glob("*.onnx")):
        if names and not any(re.fullmatch(name, path.stem) for name in names):
            continue
        make, all_sizes = FAMILIES[path.stem.split("_")[0]]
        for sizes in all_sizes:
            inputs, data, results = make(*sizes), work / "in.npz", work / "out.safetensors"
            numpy.savez(data, allow_pickle=False, **inputs)
            uopc("run", path, "--data", data, "-o", results)
            own, peer = [], []
            for _ in range(ROUNDS):
                own.append(json.loads(uopc("bench", path, "--data", data, "--json")))
                peer.append(in_peer(path, inputs))
            ours, theirs = min(run["replay_us"] for run in own) / 1e3, min(run[1] for run in peer)
            speeds.append(theirs / ours)
            firsts = f"{min(run['first_ms'] for run in own)} | {min(run[0] for run in peer):.0f}"
            error = difference(load_file(results), peer[0][2])
            shown = " × ".join(map(str, sizes))
            print(
                f"| {path.stem} | {shown} | {ours:.1f} | {theirs:.1f} | {speeds[-1]:.2f} | {firsts} | {error:.0e} |",
                flush=True,
            )
    print(f"\nThe geometric mean is {statistics.geometric_mean(speeds):.2f}, and the least {min(speeds):.2f}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:], Path(scratch))

"""What a call from Python costs beside the same replay from Rust, and whether memory stays flat.

python benches/calls.py [--torch]
"""

import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

import uopc

CALLS = 100_000


def source(size: int, inputs: int) -> str:
    names = [f"x{at}" for at in range(inputs)]
    parameters = ", ".join(f"{name}: f32[{size}]" for name in ["y", *names])
    return f"""
        {"; ".join(f"input {name}: f32[{size}]" for name in names)}; output y: f32[{size}]
        kernel total({parameters}) {{ for i in {size} {{ y[i] = {" + ".join(f"{name}[i]" for name in names)} + 1.0 }} }}
        total(y, {", ".join(names)})
    """


def from_rust(path: pathlib.Path) -> float:
    printed = subprocess.check_output([sys.executable, "-m", "uopc", "bench", path], text=True).split()
    return float(printed[printed.index("replay_us") + 1])


def from_python(path: pathlib.Path, arrays: list[Any]) -> tuple[float, int]:
    """The median call in µs, and the KiB by which the peak of memory grows after the first thousand."""
    program, rounds, peaks = uopc.load(path), [], []
    for _ in range(CALLS // 1000 + 1):
        started = time.perf_counter()
        for _ in range(1000):
            program(*arrays)
        rounds.append((time.perf_counter() - started) * 1e3)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return statistics.median(rounds), peaks[-1] - peaks[0]


def main() -> None:
    libraries: dict[str, Any] = {"NumPy": np}
    if "--torch" in sys.argv:
        libraries["PyTorch"] = __import__("torch")
    print("| Arrays | Inputs | Elements | Rust, µs | Python, µs | Growth, KiB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder) / "total.uop"
        for name, library in libraries.items():
            for inputs, size in ((1, 16), (4, 16), (2, 65536)):
                path.write_text(source(size, inputs))
                call, growth = from_python(path, [library.ones(size, dtype=library.float32) for _ in range(inputs)])
                print(f"| {name} | {inputs} | {size} | {from_rust(path):.2f} | {call:.2f} | {growth} |")


if __name__ == "__main__":
    main()

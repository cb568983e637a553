#!/usr/bin/env python3
"""Times uopc beside its peers on the CPU, and rewrites the tables of docs/performance.md."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODELS = ["resnet18", "minilm", "gpt2_prefill", "gpt2_decode"]
ROUTES = ["cc", "x86", "llvm"]
#: The C route and ours, both held to AVX2.
NARROW = ["cpu:avx2", "x86:avx2"]
FORMATS = ["f32", "bf16", "q8_0", "q4_0"]
MIB = 1 << 20
# What bounds each kernel: this many floating-point operations, or a plain read or copy of this many bytes.
OPERATIONS = {
    "gemm_f32": 2 * 1024**3,
    "gemm_odd": 2 * 1001 * 1031 * 1021,
    "conv3x3": 2 * 64 * 64 * 9 * 56 * 56,
    "attention": 4 * 12 * 512 * 512 * 64,
}
TRAFFIC = {
    "depthwise": ("copy", 144 * 56 * 56 * 4),
    "gemv": ("read", 64 * MIB),
    "sum": ("read", 64 * MIB),
    "softmax": ("copy", 16 * MIB),
    "layernorm": ("copy", 16 * MIB),
    "bias_gelu": ("copy", 16 * MIB),
    "transpose": ("copy", 64 * MIB),
}
KERNELS = [*OPERATIONS, *TRAFFIC]

Figures = dict[str, float]


class Comparison:
    """Runs the programs, and keeps the median figure of each kind for each program and workload."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.medians: dict[tuple[str, str], Figures] = {}
        self.rounds: dict[tuple[str, str, str], list[float]] = {}

    def record(self, who: str, command: list[object], name: str | None = None, **environment: str) -> None:
        threads = str(self.options.threads)
        environment |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "CPU_COUNT": threads}
        words = [str(word) for word in command]
        printed = subprocess.check_output(words, env=os.environ | environment, cwd=self.scratch, text=True)
        for line in printed.splitlines():
            print(who, line, file=sys.stderr)
            figures = json.loads(line)
            if name or "name" in figures:
                self.keep(who, name or figures["name"], figures)

    def keep(self, who: str, name: str, figures: Figures) -> None:
        known = self.medians.setdefault((who, name), {})
        for key, value in figures.items():
            if not isinstance(value, str):
                (rounds := self.rounds.setdefault((who, name, key), [])).append(value)
                # A shared machine has fast spells too, and the best of the rounds would give one to a single program.
                known[key] = statistics.median(rounds)

    def llama(self, form: str) -> None:
        options = self.options
        self.record("llama.cpp", [options.llama_cpp, options.peers / "time_llama_cpp.py", self.scratch, form])
        command = [options.uopc.parent / "examples/llama", f"{form}.gguf", "256", "--time", "--tokens", "32"]
        printed = subprocess.check_output(command, cwd=self.scratch, text=True)
        print("llama", form, *printed.split(), file=sys.stderr)
        self.keep("llama", form, {key: float(value) for key, value in re.findall(r"(\w+) +([\d.]+) [mk]", printed)})

    def capture(self, name: str) -> Path:
        return Path(self.options.corpus, "models" if name in MODELS else "bench/cpu", f"{name}.json")

    def uopc(self, verb: str, name: str) -> list[object]:
        flags = {"gpt2_decode": ["--var", "pos=128"], "chain1000": ["--no-fuse"]}.get(name, [])
        return [self.options.uopc, verb, self.capture(name), "--threads", self.options.threads, *flags]

    def measure(self) -> None:
        options, tuning, peaks = self.options, self.scratch / "models.tuning", self.scratch / "peaks"
        flags = ["-O2", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-tree-loop-distribute-patterns"]
        subprocess.run(
            ["gcc", *flags, "--param=avoid-fma-max-bits=0", ROOT / "benches/peaks.c", "-o", peaks], check=True
        )
        self.record(
            "torch", [options.torch, ROOT / "benches/agree_with_torch.py", options.uopc, options.corpus, options.peers]
        )
        for name in MODELS:
            tune = [*self.uopc("tune", name), "--budget", options.tune_seconds, "-o", tuning]
            subprocess.run([str(word) for word in tune], check=True, stdout=sys.stderr)
        # Programs take turns, so that a slow minute on the machine is not one program's alone.
        for _ in range(options.rounds):
            self.record("machine", [peaks, options.threads, *{size for _, size in TRAFFIC.values()}], "peaks")
            for suite, names in (("cpu", [*KERNELS, "chain1000"]), ("models", MODELS)):
                for name in names:
                    self.record("uopc", [*self.uopc("bench", name), "--json", "--no-tuning"])
                    for route in [*ROUTES, *NARROW * (name in MODELS)] if name != "chain1000" else []:
                        fresh = ["--json", "--no-tuning", "--no-cache", "--device", route]
                        self.record(route, [*self.uopc("bench", name), *fresh])
                self.record("torch", [options.torch, options.peers / "time_torch.py", suite, *names])
            for name in MODELS:
                self.record("tuned", [*self.uopc("bench", name), "--json", "--tuning", tuning])
                self.record(
                    "onnx", [options.torch, ROOT / "benches/time_onnxruntime.py", self.capture(name), options.threads]
                )
            wide = {"UOPC": str(options.uopc), "FLAGS": f"--threads {options.threads} --no-tuning"}
            self.record("wide", [options.torch, options.peers / "time_wide.py", "cpu"], None, **wide)
            for form in FORMATS:
                self.llama(form)
        for suite in ("cpu", "models"):
            self.record("tinygrad", [options.tinygrad, options.peers / "time_tinygrad.py", suite], DEV="CPU", HCQ2="1")

    def time(self, who: str, name: str) -> float:
        return self.medians[who, name]["replay_us"]

    def beside(self, who: str, name: str) -> str:
        return f"{self.time(who, name):,.0f} ({self.time(who, name) / self.time('uopc', name):.2f}x)"

    def share(self, name: str) -> str:
        peaks, took = self.medians["machine", "peaks"], self.time("uopc", name)
        if name in OPERATIONS:
            return f"{OPERATIONS[name] / took / 1e3 / peaks['gflops']:.0%} of FMA"
        kind, size = TRAFFIC[name]
        return f"{peaks[f'{kind}_us {size}'] / took:.0%} of a {kind}"

    def tables(self) -> str:
        def mean(names: list[str], who: str = "uopc", against: str = "torch") -> float:
            return statistics.geometric_mean(self.time(against, name) / self.time(who, name) for name in names)

        def table(header: str, rows: list[list[str]]) -> str:
            lines = [header, " | ".join(["---"] * len(rows[0])), *(" | ".join(row) for row in rows)]
            return "".join(f"| {line} |\n" for line in lines)

        def kernel(name: str) -> list[str]:
            share = self.share(name) if name in KERNELS else "one launch for each call"
            error = f"{self.medians['torch', name]['error']:.0e}" if name in KERNELS else ""
            return [
                name,
                f"{self.time('uopc', name):,.1f}",
                share,
                self.beside("torch", name),
                self.beside("tinygrad", name),
                error,
            ]

        def model(name: str) -> list[str]:
            own = [f"{self.time(who, name):,.0f}" for who in ("uopc", "tuned")]
            return [
                name,
                *own,
                self.beside("torch", name),
                self.beside("onnx", name),
                self.beside("tinygrad", name),
            ]

        def lowering(name: str) -> list[str]:
            own, theirs = self.medians["uopc", name], self.medians["tinygrad", name]["lower_ms"]
            return [
                name,
                f"{own['lower_ms']:.1f}",
                f"{theirs:,.0f} ({theirs / own['lower_ms']:.0f}x)",
                f"{own['link_ms']:.0f}",
            ]

        def first_run(label: str, names: list[str]) -> list[str]:
            def took(who: str) -> float:
                runs = (self.medians[who, name] for name in names)
                return statistics.geometric_mean(run["lower_ms"] + run["compile_ms"] for run in runs)

            own = [f"{took(route):,.1f} ({took('tinygrad') / took(route):,.0f}x)" for route in [*ROUTES, NARROW[1]]]
            return [label, f"{took('tinygrad'):,.0f}", *own]

        def against_c(label: str, names: list[str]) -> list[str]:
            narrow = f"{mean(names, NARROW[1], NARROW[0]):.2f}" if names[0] in MODELS else ""
            return [label, *(f"{mean(names, route, 'cc'):.2f}" for route in ROUTES[1:]), narrow]

        def llama(form: str) -> list[str]:
            own, theirs = self.medians["llama", form], self.medians["llama.cpp", form]
            cells = [form]
            for step in ("decode", "prefill"):
                peer = theirs[f"{step}_us"] / 1e3
                cells += [f"{own[step]:.1f}", f"{peer:.1f} ({peer / own[step]:.2f}x)"]
            return [*cells, f"{theirs['bytes'] / 1e6:.0f}", f"{own['memory'] * 1024 / 1e6:.0f}"]

        wide = {name: figures for (who, name), figures in self.medians.items() if who == "wide"}
        speeds = {name: figures["torch_us"] / figures["uopc_us"] for name, figures in wide.items()}
        wide_mean = statistics.geometric_mean(speed for name, speed in speeds.items() if name != "topk")
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return "\n".join(
            [
                f"{cpu[1] if cpu else platform.machine()}, {self.options.threads} threads, "
                f"{self.medians['machine', 'peaks']['gflops']:.0f} GFLOP/s at most in f32.\n",
                table(
                    "Kernel | uopc, µs | Share of the peak | PyTorch | tinygrad | Difference from PyTorch",
                    [kernel(name) for name in [*KERNELS, "chain1000"]],
                ),
                f"The geometric mean against PyTorch is {mean(list(OPERATIONS)):.2f}x over the first four kernels, "
                f"and {mean(KERNELS):.2f}x over all but `chain1000`.\n",
                table(
                    "Model | uopc, µs | Tuned | PyTorch | ONNX Runtime | tinygrad",
                    [model(name) for name in MODELS],
                ),
                f"The geometric mean against ONNX Runtime is {mean(MODELS, 'uopc', 'onnx'):.2f}x.\n",
                table("Model | Lowering, ms | tinygrad's | Binding weights, ms", [lowering(name) for name in MODELS]),
                table(
                    f"Lowering and compiling, ms | tinygrad | {' | '.join(ROUTES)} | {NARROW[1]}",
                    [*(first_run(name, [name]) for name in MODELS), first_run("geometric mean", MODELS)],
                ),
                table(
                    f"Speed of replay, where `cc` is 1 | {' | '.join(ROUTES[1:])} | x86, both held to AVX2",
                    [against_c("the kernels' geometric mean", KERNELS), *(against_c(name, [name]) for name in MODELS)],
                ),
                table(
                    "The wider set | uopc, µs | PyTorch",
                    [
                        [name, f"{own['uopc_us']:,.0f}", f"{own['torch_us']:,.0f} ({speeds[name]:.2f}x)"]
                        for name, own in wide.items()
                    ],
                ),
                f"Its geometric mean is {wide_mean:.2f}x without `topk`.\n",
                table(
                    "Llama's weights | A token after 256, ms | llama.cpp | A prompt of 256, ms | llama.cpp | File, MB "
                    "| Peak memory, MB",
                    [llama(form) for form in FORMATS],
                ),
            ]
        )


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).absolute()

    corpus = path(os.environ.get("UOPC_CORPUS", str(ROOT / "../shared/corpus")))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--uopc", type=path, default=ROOT / "target/release/uopc", help="the program")
    parser.add_argument("--corpus", type=path, default=corpus, help="the folder of captures")
    parser.add_argument("--peers", type=path, default=corpus / "../peers", help="has the scripts time_*.py")
    parser.add_argument(
        "--torch", default=sys.executable, help="a Python with torch, safetensors, onnx and onnxruntime"
    )
    parser.add_argument("--tinygrad", default=sys.executable, help="a Python with tinygrad 0.14.0")
    parser.add_argument("--llama-cpp", default=sys.executable, help="a Python with llama-cpp-python and gguf")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for all but the Llamas, which take all")
    parser.add_argument("--rounds", type=int, default=5, help="how often each is timed, except tinygrad")
    parser.add_argument("--tune-seconds", type=int, default=60, help="for each model")
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(parser.parse_args(), Path(scratch))
        comparison.measure()
    page, first, last = ROOT / "docs/performance.md", "<!-- measured -->\n", "<!-- end of measured -->"
    before, rest = page.read_text().split(first)
    page.write_text(before + first + comparison.tables() + last + rest.split(last)[1])
    print(comparison.tables())


if __name__ == "__main__":
    main()

"""Prints, as JSON lines, how far uopc's result for each benchmark kernel is from PyTorch's on the same random inputs.

usage: agree_with_torch.py UOPC CORPUS PEERS
"""

import importlib
import json
import subprocess
import sys
import tempfile

import torch
from safetensors.torch import load_file, save_file


def main() -> None:
    uopc, corpus, peers = sys.argv[1:]
    sys.path.insert(0, peers)
    torch.manual_seed(0)
    for name, kernel in importlib.import_module("kernels").SUITES["cpu"].items():
        if kernel.torch is None:
            continue
        inputs = {input_name: torch.randn(shape) for input_name, (_, shape) in kernel.inputs.items()}
        with tempfile.TemporaryDirectory() as folder:
            given, made = f"{folder}/in.safetensors", f"{folder}/out.safetensors"
            save_file(inputs, given)
            subprocess.run([uopc, "run", f"{corpus}/bench/cpu/{name}.json", "--data", given, "-o", made], check=True)
            got = load_file(made)["out"].flatten().double()
        want = kernel.torch(*inputs.values()).flatten().double()
        print(json.dumps({"name": name, "error": float((got - want).norm() / want.norm())}))


if __name__ == "__main__":
    main()

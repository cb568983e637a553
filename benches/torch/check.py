"""Holds the backend against eager PyTorch on whole models: outputs, gradients and buffers, at three sizes each.

    python benches/torch/check.py [--device cuda] [MODEL ...]

Each tensor is compared with eager's in f64, and may be at most 1e-4 of its norm or ten times eager's own error away.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from models import MODELS
from torch import Tensor, nn


def outcome(model: nn.Module, call: Callable[..., Any], arguments: list[Tensor]) -> dict[str, Tensor]:
    model.zero_grad()
    result = call(*arguments)
    if not model.training:
        return {"result": result}
    (result * torch.arange(result.numel(), device=result.device).view_as(result).cos()).sum().backward()
    gradients = torch.cat([own.grad.flatten() for own in model.parameters() if own.grad is not None])
    buffers = torch.cat([result.new_ones(1), *(buffer.flatten() for buffer in model.buffers())])
    return {"result": result, "gradients": gradients, "buffers": buffers}


def check(name: str, device: str) -> bool:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, make = MODELS[name](True)
    own, exact = copy.deepcopy(model.to(device)), copy.deepcopy(model).double()
    compiled = torch.compile(own, backend="uopc", fullgraph=True, options={"strict": True})
    passes = True
    for is_training in (True, False):
        for size in range(3):
            arguments = [argument.to(device) for argument in make(size, 2)]
            wide = [argument.double() if argument.is_floating_point() else argument for argument in arguments]
            with torch.set_grad_enabled(is_training):
                truth, theirs = (
                    outcome(exact.train(is_training), exact, wide),
                    outcome(model.train(is_training), model, arguments),
                )
                found = outcome(own.train(is_training), compiled, arguments)
            for part, value in truth.items():
                error, eager = (((side[part] - value).norm() / value.norm()).item() for side in (found, theirs))
                is_close = error <= max(1e-4, 10 * eager)
                passes &= is_close
                mode = "training" if is_training else "inference"
                print(
                    "ok   " if is_close else "WRONG",
                    name,
                    mode,
                    size,
                    part,
                    f"{error:.1e}, eager {eager:.1e}",
                    flush=True,
                )
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    return 0 if all([check(name, options.device) for name in options.models]) else 1


if __name__ == "__main__":
    sys.exit(main())

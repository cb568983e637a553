"""Holds the backend against eager PyTorch on whole models: outputs, gradients and buffers, at three sizes each.

    python benches/pytorch/check.py [--device cuda] [MODEL ...]

Each tensor is compared with eager's in f64, and may be 1e-4 of its norm away, or ten times as far as eager's in f32.
That is the worst over inputs that differ in their last bit, since one rounding can switch a ReLU's gradient.
"""

import argparse
import copy
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from models import MODELS


def outcome(model: nn.Module, call: Callable[..., Any], arguments: list[Tensor]) -> dict[str, Tensor]:
    model.zero_grad()
    result = call(*arguments)
    if not model.training:
        return {"result": result}
    (result * torch.arange(result.numel(), device=result.device).view_as(result).cos()).sum().backward()
    gradients = torch.cat([own.grad.flatten() for own in model.parameters() if own.grad is not None])
    buffers = torch.cat([result.new_ones(1), *(buffer.flatten() for buffer in model.buffers())])
    return {"result": result, "gradients": gradients, "buffers": buffers}


def eager(model: nn.Module, arguments: list[Tensor], dtype: torch.dtype, noise: float) -> dict[str, Tensor]:
    model = copy.deepcopy(model).to(dtype)
    moved = [(x * (1 + noise * torch.randn_like(x))).to(dtype) if x.is_floating_point() else x for x in arguments]
    return outcome(model, model, moved)


def check(name: str, device: str) -> bool:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, make = MODELS[name](True)
    compiled = torch.compile(model.to(device), backend="uopc", fullgraph=True, options={"strict": True})
    passes = True
    for is_training, size in itertools.product((True, False), range(3)):
        arguments = [argument.to(device) for argument in make(size, 2)]
        with torch.set_grad_enabled(is_training):
            truth = eager(model.train(is_training), arguments, torch.float64, 0)
            others = [eager(model, arguments, torch.float32, noise) for noise in [0] + [2**-23] * 7 * is_training]
            found = outcome(model, compiled, arguments)
        for part, value in truth.items():
            error, *errors = (((side[part] - value).norm() / value.norm()).item() for side in (found, *others))
            is_close = error <= max(1e-4, 10 * max(errors))
            passes &= is_close
            case = f"{name} {'training' if is_training else 'inference'} {size} {part}"
            print("ok   " if is_close else "WRONG", case, f"{error:.1e}, eager {max(errors):.1e}", flush=True)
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

"""The backend of `torch.compile`. AOTAutograd hands over graphs of ATen, which become the builder's tensors."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._native import Error
from .._options import checked
from .decompositions import decompositions
from .rewrites import drops_attention, rewrite
from .saved import partition
from .steps import CompiledGraph

#: Replays are always one graph on a GPU, and nothing is tuned while compiling, so all modes are alike.
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, int] | None = None,
) -> Callable[..., Any]:
    """The options are `strict`, and those of `uopc.load`."""
    if mode not in _MODES:
        raise Error(f"there is no mode {mode!r}")
    settings = checked(options or {})
    is_strict = bool(settings.pop("strict", False))

    def compile_graph(graph: fx.GraphModule, _examples: Sequence[Any]) -> CompiledGraph:
        return CompiledGraph(graph, settings, is_strict)

    compiler = aot_autograd(
        fw_compiler=compile_graph,
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    rewrite(module)
    # A fused kernel's gradient draws its dropout again from cuDNN's or Philox's state, which only that kernel can do.
    with sdpa_kernel(SDPBackend.MATH) if drops_attention(module) else contextlib.nullcontext():
        compiled: Callable[..., Any] = compiler(module, examples)
    return compiled

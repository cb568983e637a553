"""ATen's operators as the builder's tensors. The builder has the mathematics, and these have PyTorch's conventions."""

from . import attention, elementwise, indexing, lists, losses, making, movement, norms, numbers, reductions, windows  # noqa: F401
from .numbers import Real
from .table import Call, is_view, lowering_of

__all__ = ["Call", "Real", "is_view", "lowering_of"]

"""ATen's operators as the builder's tensors. The builder has the mathematics, and these have PyTorch's conventions."""

from . import attention, elementwise, indexing, lists, losses, making, movement, norms, numbers, reductions, windows  # noqa: F401
from .numbers import Real
from .table import Call, lowering_of, shown_by

__all__ = ["Call", "Real", "lowering_of", "shown_by"]

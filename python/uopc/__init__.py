"""Replays tinygrad functions through uopc, and exports them as captures."""

from ._errors import Error, Unsupported
from ._export import export
from ._jit import Jit, jit

__all__ = ["Error", "Jit", "Unsupported", "export", "jit"]

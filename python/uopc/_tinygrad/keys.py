"""Keys for the arguments that are neither tensors nor plain values."""

import hashlib
import pickle
import weakref
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from tinygrad import Tensor

_PROTOCOL = 5


class Same:
    """An object as a key that is equal only to itself. It keeps any but a tensor from being freed."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._get: Callable[[], object] = weakref.ref(value) if isinstance(value, Tensor) else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other._id == self._id and other._get() is self._get()


def _has_no_contents(value: object) -> bool:
    """Code, and the machinery of tinygrad and uopc. A replay reads tensors anew, so what they hold does not count."""
    module = type(value).__module__
    is_machinery = module.partition(".")[0] in ("tinygrad", "uopc") and not module.startswith("tinygrad.nn")
    return is_machinery or isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType)


class _Contents(pickle.Pickler):
    """Digests all that `pickle` reaches, and lists what it cannot look into. Nothing is ever unpickled."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.opaque: list[Same] = []
        super().__init__(SimpleNamespace(write=self._add), _PROTOCOL)

    def _add(self, data: bytes | pickle.PickleBuffer) -> None:
        self.digest.update(pickle.PickleBuffer(data).raw())

    def reducer_override(self, value: object) -> Any:
        if value is int:
            return NotImplemented
        if isinstance(value, memoryview):
            return int, (value.format, value.shape, value.tobytes())
        if not _has_no_contents(value):
            try:
                if not isinstance(reduced := value.__reduce_ex__(_PROTOCOL), str):
                    return reduced
            except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
                pass
        self.opaque.append(Same(value))
        return int, ()


def key_of(value: object) -> Hashable:
    """Equal only for the same object with the same contents, as the function may have read any of them."""
    contents = _Contents()
    try:
        contents.dump(value)
    except (RecursionError, pickle.PicklingError):
        return object()
    # Each mention of a method makes a new object.
    return Same(getattr(value, "__func__", value)), contents.digest.digest(), tuple(contents.opaque)

"""Making any array fit to be read in place, and handing results to the caller's own library."""

import importlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ._native import Error, Export

#: NumPy's names for dtypes. Those in `EXTRA` come with `ml_dtypes`.
EXTRA = {"bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}
NAMES = {
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bool": "bool",
    **EXTRA,
}
DTYPES = {name: dtype for dtype, name in NAMES.items()}
_HOST = (1, 3, 11)


def _is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype not in EXTRA:
        return np.dtype(NAMES.get(dtype, "int64"))
    try:
        extra: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), EXTRA[dtype])
        return np.dtype(extra)
    except ImportError:
        raise Error(f"NumPy has no {dtype}; install ml_dtypes, or pass PyTorch's tensors") from None


def _of_numbers(value: object, name: str, dtype: str | None) -> np.ndarray[Any, Any]:
    try:
        given = np.asarray(value)
        if given.dtype.kind not in "biuf":
            raise ValueError(f"a {type(value).__name__} is no array of numbers")
        with np.errstate(invalid="ignore", over="ignore"):
            array = given if dtype is None else given.astype(_numpy_dtype(dtype))
        is_exact = array.dtype.kind in "biu"
        if not np.array_equal(*((array, given) if is_exact else (np.isfinite(array), np.isfinite(given)))):
            raise ValueError(f"{dtype} cannot hold each of its numbers")
    except (ValueError, OverflowError) as cause:
        raise Error(f"{name!r}: {cause}") from None
    return array


def tidy(value: Any, name: str, dtype: str | None, on_host: bool = False) -> object:
    """The value as a contiguous and aligned array. Plain numbers and lists of them get this dtype."""
    if _is_torch(value):
        if value.is_complex() or value.layout != sys.modules["torch"].strided or value.is_meta or value.is_quantized:
            raise Error(f"{name!r} must be a dense tensor of real numbers, with its elements")
        value = (value.detach().cpu() if on_host else value.detach()).resolve_neg().contiguous()
        return value.clone() if value.data_ptr() % value.element_size() else value
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        if value.__dlpack_device__()[0] not in _HOST:
            return value.copy()
        value = np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    if not isinstance(value, np.ndarray | np.generic):
        value = _of_numbers(value, name, dtype)
    if value.dtype.name not in DTYPES:
        raise Error(f"{name!r} holds {value.dtype}, which programs lack")
    array = np.require(np.asarray(value), value.dtype.newbyteorder("="), ["C", "A"])
    # DLPack's first version cannot lend what is read-only, nor can NumPy lend its extra dtypes.
    data = array.reshape(-1).view(np.uint8)
    return (data if data.flags.writeable else data.copy()), DTYPES[array.dtype.name], array.shape


def to_numpy(result: Export) -> np.ndarray[Any, Any]:
    if result.dtype in EXTRA:
        return np.from_dlpack(result.bits()).view(_numpy_dtype(result.dtype))
    return np.from_dlpack(result)


def library_of(value: Any, dtypes: Iterable[str | None]) -> Callable[[Export], Any]:
    """What makes results of these dtypes arrays of this one's kind; NumPy's, unless its library can take DLPack."""
    if isinstance(value, np.ndarray):
        return to_numpy if any(dtype is None or dtype in EXTRA for dtype in dtypes) else np.from_dlpack
    if _is_torch(value):
        take = sys.modules["torch"].from_dlpack
        return lambda result: take(result.__dlpack__())
    if hasattr(value, "__array_namespace__"):
        library = value.__array_namespace__()
    else:
        library = sys.modules.get(type(value).__module__.partition(".")[0])
    return to_numpy if library is np else getattr(library, "from_dlpack", to_numpy)


def finish_stream(value: Any) -> None:
    """Waits for the work on PyTorch's current stream, which DLPack's quick exchange does not order."""
    if _is_torch(value) and value.is_cuda:
        sys.modules["torch"].cuda.current_stream(value.device).synchronize()

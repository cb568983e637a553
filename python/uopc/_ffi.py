"""The C API, through ctypes."""

import ctypes
import functools
import importlib.util
import weakref
from collections.abc import Mapping
from ctypes import c_char_p, c_int64, c_size_t, c_uint64, c_void_p

from ._errors import Error

_PARAMETERS: dict[str, list[type]] = {
    "device_open": [c_char_p, c_void_p],
    "options_new": [c_void_p],
    "options_set": [c_void_p, c_char_p, c_uint64],
    "compile": [c_void_p, c_char_p, c_void_p, c_void_p],
    "instance_new": [c_void_p, c_void_p],
    "write": [c_void_p, c_char_p, c_char_p, c_size_t],
    "read": [c_void_p, c_char_p, c_void_p, c_size_t],
    "bind_host": [c_void_p, c_char_p, c_void_p, c_size_t],
    "set_var": [c_void_p, c_char_p, c_int64],
    "run": [c_void_p],
}
_UNSUPPORTED = 5


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("uopc._native")
    if spec is None or spec.origin is None:
        raise Error("uopc's library is not built; install the package with `pip install ./python`")
    library = ctypes.CDLL(spec.origin)
    for name, parameters in _PARAMETERS.items():
        getattr(library, f"uopc_{name}").argtypes = parameters
    library.uopc_last_error.restype = c_char_p
    return library


def _call(name: str, *arguments: object, tolerated: int = 0) -> bool:
    """Whether it succeeded. Any status but success and the tolerated one is raised."""
    status: int = getattr(_library(), f"uopc_{name}")(*arguments)
    if status not in (0, tolerated):
        raise Error(_library().uopc_last_error().decode())
    return status == 0


class _Object:
    """An object of the C API, which is freed with this one."""

    def __init__(self, kind: str, constructor: str, *arguments: object) -> None:
        self._as_parameter_ = c_void_p()
        _call(constructor, *arguments, ctypes.byref(self._as_parameter_))
        weakref.finalize(self, getattr(_library(), f"uopc_{kind}_free"), self._as_parameter_)


@functools.cache
def _device(name: str) -> _Object:
    return _Object("device", "device_open", name.encode())


class Instance(_Object):
    """A compiled and linked capture."""

    def __init__(self, capture: str, device: str, settings: Mapping[str, int]) -> None:
        options = _Object("options", "options_new")
        for name, value in settings.items():
            _call("options_set", options, name.encode(), value)
        program = _Object("program", "compile", _device(device), capture.encode(), options)
        super().__init__("instance", "instance_new", program)

    def bind(self, name: str, memory: memoryview) -> bool:
        """Uses the memory in place, if the device can. The caller keeps it until the next replay has finished."""
        return _call("bind_host", self, name.encode(), _address(memory), memory.nbytes, tolerated=_UNSUPPORTED)

    def write(self, name: str, data: bytes) -> None:
        _call("write", self, name.encode(), data, len(data))

    def read_into(self, name: str, memory: memoryview) -> None:
        _call("read", self, name.encode(), _address(memory), memory.nbytes)

    def set_var(self, name: str, value: int) -> None:
        _call("set_var", self, name.encode(), value)

    def run(self) -> None:
        _call("run", self)


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory)) if memory.nbytes else 0

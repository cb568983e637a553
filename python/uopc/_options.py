"""Options as users give them."""

from collections.abc import Mapping
from numbers import Integral

from ._native import Error


def checked(options: Mapping[str, object]) -> dict[str, int]:
    numbers = {}
    for name, value in options.items():
        if not isinstance(value, Integral) or not 0 <= int(value) < 1 << 64:
            raise Error(f"option {name!r} must be True, False or a count, not {value!r}")
        numbers[name] = int(value)
    return numbers

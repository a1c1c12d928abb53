"""Checks the arguments of the transforms of images, video and sound.

A check takes the caller's name, the argument's name and its value, and gives the value in one form.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from functional_loader.errors import PipelineError
from functional_loader.images.stored import MAX_PIXELS, Size

Check = Callable[[str, str, Any], Any]


def settle(transform: Any, **checks: Check) -> None:
    """Replaces these fields of a frozen dataclass with their checked values."""
    for name, check in checks.items():
        value = check(type(transform).__name__, name, getattr(transform, name))
        object.__setattr__(transform, name, value)


def optional(check: Check) -> Check:
    return lambda who, name, value: None if value is None else check(who, name, value)


def refusal(who: str, name: str, value: Any, rule: str) -> PipelineError:
    return PipelineError(f"{who} cannot take {name}={value!r:.80}: it must be {rule}.")


def is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


def count(who: str, name: str, value: Any) -> int:
    if not is_count(value) or value >= 2**31:
        raise refusal(who, name, value, "a positive integer below 2**31")
    return int(value)


def amount(who: str, name: str, value: Any, *, zero: bool = False) -> float:
    """A number of seconds, or of frames a second."""
    if not (_is_real(value) and (value > 0 or (zero and value == 0))):
        raise refusal(who, name, value, "a number from 0 up" if zero else "a positive number")
    return float(value)


def switch(who: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refusal(who, name, value, "True or False")
    return bool(value)


def sides(who: str, name: str, value: Any) -> int | tuple[int, int]:
    """A side, or `(height, width)`."""
    size: int | tuple[int, int]
    if is_count(value):
        size = int(value)
    elif _is_pair(value) and all(map(is_count, value)):
        size = int(value[0]), int(value[1])
    else:
        raise refusal(who, name, value, "a positive integer, or a pair (height, width) of them")
    if math.prod(width_height(size)) > MAX_PIXELS:
        raise refusal(who, name, value, f"at most {MAX_PIXELS:,} pixels in all")
    return size


def width_height(size: int | tuple[int, int]) -> Size:
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def optional_size(who: str, size: Any) -> Size | None:
    """The width and height that a `size=` asks for, if it asks for any."""
    return None if size is None else width_height(sides(who, "size", size))


def shares(who: str, name: str, value: Any) -> tuple[float, float]:
    return _bounds(who, name, value, 1.0, "0 < low <= high <= 1, such as (0.08, 1)")


def ratios(who: str, name: str, value: Any) -> tuple[float, float]:
    return _bounds(who, name, value, math.inf, "0 < low <= high, such as (3 / 4, 4 / 3)")


def _bounds(who: str, name: str, pair: Any, ceiling: float, rule: str) -> tuple[float, float]:
    if not (_is_pair(pair) and all(map(_is_real, pair)) and 0 < pair[0] <= pair[1] <= ceiling):
        raise refusal(who, name, pair, f"a pair (low, high) with {rule}")
    return float(pair[0]), float(pair[1])


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)

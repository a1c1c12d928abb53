"""Checks of the arguments that users pass, for the whole package.

A check takes `what`, which names the argument as in "batch's size", and the value. It returns the
value in one standard form, or raises a `PipelineError` that reads "<what> must be <rule>, not
<value>." A boolean never passes for a number.
"""

import contextlib
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

from functional_loader.errors import PipelineError

Check = Callable[[str, Any], Any]


def refusal(what: str, value: Any, rule: str) -> PipelineError:
    """The error to raise for an argument that breaks `rule`."""
    return PipelineError(f"{what} must be {rule}, not {value!r:.80}.")


def check_fields(instance: Any, **checks: Check) -> None:
    """Replaces the named fields of a frozen dataclass with their checked values."""
    for name, check in checks.items():
        value = check(f"{type(instance).__name__}'s {name}", getattr(instance, name))
        object.__setattr__(instance, name, value)


def optional(check: Check) -> Check:
    """A check that also accepts None."""
    return lambda what, value: None if value is None else check(what, value)


def is_integer(value: Any, least: int = 1, below: float = math.inf) -> bool:
    """Whether `value` is an integer of Python or of an array library, within these bounds."""
    with contextlib.suppress(TypeError):
        return not isinstance(value, bool) and least <= operator.index(value) < below
    return False


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def integer(what: str, value: Any, least: int = 1) -> int:
    """`value` as a Python integer of at least `least`."""
    if not is_integer(value, least):
        raise refusal(what, value, f"an integer of at least {least}")
    return operator.index(value)


def optional_integer(what: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else integer(what, value, least)


def count(what: str, value: Any, bits: int = 31) -> int:
    """A positive integer that fits in `bits` bits, for code that computes in a fixed width."""
    if not is_integer(value, below=2**bits):
        raise refusal(what, value, f"a positive integer below 2**{bits}")
    return operator.index(value)


def checked_seed(value: Any) -> int:
    if not is_integer(value, 0, 2**64):
        raise refusal("A seed", value, "an integer from 0 to 2**64 - 1")
    return operator.index(value)


def amount(what: str, value: Any, *, zero: bool = False) -> float:
    """A finite, positive number, such as a duration. With `zero`, it may also be 0."""
    if not _is_finite(value) or value < 0 or (value == 0 and not zero):
        raise refusal(what, value, "a number from 0 up" if zero else "a positive number")
    return float(value)


def optional_limit(what: str, value: Any, unit: str) -> float | None:
    """A positive number of `unit`, which may be infinite, or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise refusal(what, value, f"a positive number of {unit} or None")
    return float(value)


def shares(what: str, value: Any) -> tuple[float, float]:
    """A range `(low, high)` of shares of a whole."""
    return _bounds(what, value, 1.0, "0 < low <= high <= 1, such as (0.08, 1)")


def ratios(what: str, value: Any) -> tuple[float, float]:
    """A range `(low, high)` of positive numbers."""
    return _bounds(what, value, math.inf, "0 < low <= high, such as (3 / 4, 4 / 3)")


def _bounds(what: str, pair: Any, ceiling: float, rule: str) -> tuple[float, float]:
    are_numbers = is_pair(pair) and all(map(_is_finite, pair))
    if not are_numbers or not 0 < pair[0] <= pair[1] <= ceiling:
        raise refusal(what, pair, f"a pair (low, high) with {rule}")
    return float(pair[0]), float(pair[1])


def switch(what: str, value: Any) -> bool:
    import numpy as np  # Not at the top, so that importing the package does not wait for it.

    if not isinstance(value, bool | np.bool_):
        raise refusal(what, value, "True or False")
    return bool(value)


def one_of(what: str, value: Any, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(what, value, "one of " + ", ".join(map(repr, choices)))
    return value


def function(what: str, value: Any) -> None:
    if not callable(value):
        raise refusal(what, value, "a function")

"""Checks of users' arguments. Each error begins with `what`, as in "batch's size"."""

import contextlib
import operator
from typing import Any

from functional_loader.errors import PipelineError


def integer(what: str, value: Any, least: int = 1) -> int:
    """`value` as a Python integer."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise PipelineError(f"{what} must be an integer of at least {least}, not {value!r}.")


def optional_integer(what: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else integer(what, value, least)


def one_of(what: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise PipelineError(f"{what} must be one of {listed}, not {value!r}.")


def function(what: str, value: Any) -> None:
    if not callable(value):
        raise PipelineError(f"{what} must be a function, not {value!r:.80}.")

"""Shows the arguments of a pipeline's stages, briefly and without secrets.

Any text in a user's object may be a key or a token, and nothing tells which. So of a partial or a
dataclass only the numbers are shown, and of any other object only its class. Text that was given to
this package itself is shown, without the login or the query of a URL.
"""

import os
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from itertools import islice
from numbers import Number
from typing import Any

from functional_loader._util.text import shortened
from functional_loader.errors import without_secrets

_HIDDEN = "..."
_LONGEST_TEXT, _MOST_ITEMS, _DEEPEST = 70, 6, 4


def brief(value: Any, show_text: bool = True, depth: int = 0) -> str:
    """A short, one-line form of `value`."""
    kind: Any = type(value)
    if depth > _DEEPEST:
        return _HIDDEN
    if value is None or isinstance(value, Number | range | slice):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        text = shortened(without_secrets(os.fsdecode(value)), _LONGEST_TEXT)
        return repr(text) if show_text else _HIDDEN
    if hasattr(value, "shape") and hasattr(value, "dtype") and not callable(value):
        return f"{value.dtype}{list(value.shape)}"
    if kind in (list, tuple, dict):
        return _container(value, show_text, depth + 1)
    if isinstance(value, partial):
        arguments = [brief(each, False, depth + 1) for each in (value.func, *value.args)]
        arguments += [f"{k}={brief(v, False, depth + 1)}" for k, v in value.keywords.items()]
        return f"partial({', '.join(arguments)})"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    is_ours = kind.__module__.startswith("functional_loader.")
    if is_dataclass(value) and callable(value):
        return as_call(kind.__name__, value, is_ours, depth + 1)
    if is_ours and kind.__repr__ is not object.__repr__ and "\n" not in repr(value):
        return shortened(without_secrets(repr(value)), 2 * _LONGEST_TEXT)
    return str(kind.__name__)


def as_call(name: str, made: Any, show_text: bool = True, depth: int = 0) -> str:
    """A dataclass as the call that makes it, without the arguments that are defaults."""
    shown = []
    for argument in sorted(fields(made), key=lambda argument: argument.kw_only is True):
        if not argument.repr:
            continue
        value = getattr(made, argument.name)
        text = brief(value, show_text, depth)
        if argument.default is MISSING:
            if value is not None:
                shown.append(text)
        elif text != brief(argument.default, show_text, depth):
            shown.append(f"{argument.name}={text}")
    return f"{name}({', '.join(shown)})"


def _container(value: Any, show_text: bool, depth: int) -> str:
    # A list of paths or of fields is shown. Text that lies deeper belongs to the user's own data.
    show_items = show_text and depth == 1
    if isinstance(value, dict):
        items = [
            f"{brief(key, show_text, depth)}: {brief(item, False, depth)}"
            for key, item in islice(value.items(), _MOST_ITEMS)
        ]
    else:
        items = [brief(item, show_items, depth) for item in value[:_MOST_ITEMS]]
    if len(value) > _MOST_ITEMS:
        items.append(_HIDDEN)
    text = ", ".join(items)
    if isinstance(value, tuple):
        return f"({text},)" if len(value) == 1 else f"({text})"
    return f"{{{text}}}" if isinstance(value, dict) else f"[{text}]"

"""Which installed libraries a pipeline needs, so that its workers can share one import of them.

The user's own modules are left for each worker to import: whatever they make at the top level,
such as an open file or a random generator, then belongs to that worker alone.
"""

import random
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from functional_loader.runtime.system.snapshot import is_installed, namespace


def needed(named: Iterable[Any], definitions: Iterable[Any]) -> list[str]:
    """`named` are what a pickle imports by name, and `definitions` what it carries whole."""
    named = list(named)
    direct = {*map(_home, named), *_imported_when_called([*named, *definitions])}
    found, private, unseen = set[str](), set[str](), direct.copy()
    while unseen:
        found.add(name := unseen.pop())
        # Our own top level holds each adapter that the trainer has imported, with its framework.
        if name != "functional_loader" and (name in direct or not _is_library(name)):
            values = list(namespace(sys.modules.get(name)).values())
            unseen |= set(map(_home, values)) - found - {"__main__"}
            if any(
                issubclass(type(value), (random.Random, np.random.Generator)) for value in values
            ):
                private.add(name.partition(".")[0])  # Its forks would all draw the same numbers.
    return sorted(n for n in found if _is_library(n) and n.partition(".")[0] not in private)


def _is_library(name: str) -> bool:
    file = namespace(sys.modules.get(name)).get("__file__")
    return isinstance(file, str) and is_installed(file) and name != "__main__"


def _home(value: Any) -> str:
    """It goes by `type`, since `isinstance` would run the code of a lazy proxy."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(namespace(value).get("__name__"))
    return str(getattr(value if issubclass(kind, type | FunctionType) else kind, "__module__", ""))


def _imported_when_called(values: list[Any]) -> Iterator[str]:
    """The modules that the user's functions and methods name, if the trainer has imported them."""
    for value in values:
        home = _home(value)
        if not _is_library(home) and not home.startswith("functional_loader."):
            for each in vars(value).values() if isinstance(value, type) else [value]:
                if type(each) is FunctionType:
                    yield from sys.modules.keys() & each.__code__.co_names

"""Samples and batches as trees: dicts, tuples, named tuples and dataclasses around leaves.

`fresh` copies a sample before user code gets it, which is why editing one changes no source.
"""

import array
import copy
import dataclasses
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from functional_loader._util.tensors import is_tensor

_IMMUTABLE = frozenset({str, bytes, int, float, bool, complex, type(None), range})

_REFUSALS = TypeError, ValueError, RuntimeError, copy.Error
"""What `deepcopy` raises for an object that cannot be copied."""

_CONSTANTS = np.generic, Enum, PurePath, date, frozenset, type, FunctionType
"""Attributes that need no copy, and do not make their object a handle."""

_DEEPEST = 8
"""How many references deep the parts of a user's object are copied."""

_NOT_BY_ATTRIBUTES = {
    ("torchcodec", None),
    ("torch", "Dataset"),
    ("torch", "Module"),
    ("PIL", None),
}
"""Packages and classes whose instances must not be copied attribute by attribute.

A torchcodec decoder keeps a C++ pointer in a tensor, and a copy of that crashes when it is used.
A data set or a model that a sample refers to is not the sample's own data.
"""


def children(node: Any) -> Mapping[Any, Any] | None:
    """The branches of `node` by key, or `None` for a leaf."""
    if isinstance(node, dict):
        return node
    if isinstance(node, tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if hasattr(type(node), "__dataclass_fields__"):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return node if isinstance(node, Mapping) else None


def rebuild(node: Any, branches: dict[Any, Any]) -> Any:
    """A node of the same kind as `node` with other branches. Any mapping becomes a dict."""
    if isinstance(node, Mapping):
        return branches
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)(branches.values())
    # Not through __init__: a __post_init__ written for one sample may reject a batch.
    other = copy.copy(node)
    for name, value in branches.items():
        object.__setattr__(other, name, value)
    return other


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path, as in "inputs.image"."""
    branches = children(tree)
    if branches is None:
        yield path, tree
        return
    for key, branch in branches.items():
        yield from leaves(branch, join(path, key))


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    """The same structure with `fn` of each leaf."""
    branches = children(tree)
    if branches is None:
        return fn(tree)
    return rebuild(tree, {key: map_leaves(fn, branch) for key, branch in branches.items()})


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """The structure of `tree` around `values`, which come in the order of `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def fresh(value: Any) -> Any:
    """A copy that user code may edit in place.

    What is not known to be safe to copy is shared with the original: `deepcopy` would crash on
    some objects, such as video decoders.
    """
    kind: Any = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: fresh(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(value if _IMMUTABLE.issuperset(map(type, value)) else map(fresh, value))
    if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        return np.array(value)
    if isinstance(value, np.number):
        return value
    if is_tensor(value):
        return value.clone()
    return _fresh_object(value)


def _fresh_object(value: Any) -> Any:
    """`fresh` for the less common kinds of value."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.frompyfunc(fresh, 1, 1)(value, out=value.copy())
    if isinstance(value, np.ndarray | np.void | bytearray | set | array.array):
        return value.copy() if isinstance(value, np.ndarray | np.void) else copy.copy(value)
    if isinstance(value, dict | UserDict | list | UserList | deque):
        other = copy.copy(value)  # Unlike `rebuild`, this keeps its class.
        for key in value if isinstance(value, Mapping) else range(len(value)):
            other[key] = fresh(value[key])
        return other
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**fresh(vars(value)))
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(value, pillow.Image):
        is_loaded = not getattr(value, "tile", None)  # Copying any other image would decode it.
        return value.copy() if is_loaded else value
    if hasattr(type(value), "__deepcopy__"):
        with suppress(*_REFUSALS):
            return copy.deepcopy(value)
    kind: Any = type(value)
    if _is_python_class(kind):
        other = _fresh_python_object(value)
        if other is not value:
            return other
    branches = None if isinstance(value, Mapping) else children(value)
    if branches is not None:
        is_unknown = isinstance(value, tuple) and not hasattr(value, "_make")
        return value if is_unknown else rebuild(value, fresh(dict(branches)))
    return value


@lru_cache(256)
def _is_python_class(kind: Any) -> bool:
    """Whether its instances have all their state in their attributes, and may be copied by them."""
    if kind is object or kind.__new__ is not object.__new__ or hasattr(kind, "__del__"):
        return False
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        if {(package, None), (package, base.__name__)} & _NOT_BY_ATTRIBUTES:
            return False
    try:
        object.__new__(kind)
    except TypeError:  # A class written in C that cannot be instantiated from Python.
        return False
    return True


def _fresh_python_object(value: Any) -> Any:
    """A copy with fresh attributes. Those that cannot be copied are shared with the original.

    An object that has such attributes and no array, tensor or image is taken for a handle, such as
    a client or a reader, and is not copied at all.
    """
    copier = _ObjectCopier()
    other = copier.copy(value, _DEEPEST)
    return value if copier.has_handles and not copier.has_buffers else other


class _ObjectCopier:
    """Copies one object graph, cycles included, without calling any method of its classes."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self.has_handles = self.has_buffers = False

    def copy(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        if kind in _IMMUTABLE or isinstance(value, _CONSTANTS):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if not depth:
            self.has_handles = True
            return value
        if kind is dict:
            return {key: self.copy(item, depth - 1) for key, item in value.items()}
        if kind is list or kind is tuple:
            return kind(self.copy(item, depth - 1) for item in value)
        if _is_python_class(kind) and (depth == _DEEPEST or not hasattr(kind, "__deepcopy__")):
            return self._copy_attributes(value, depth)
        if isinstance(value, dict | list | deque):  # Its items may refer back to this graph.
            other = self._copies[id(value)] = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                other[key] = self.copy(value[key], depth - 1)
            return other
        other = self._copies[id(value)] = fresh(value)
        self.has_handles |= other is value
        self.has_buffers |= other is not value
        return other

    def _copy_attributes(self, value: Any, depth: int) -> Any:
        other = self._copies[id(value)] = object.__new__(type(value))
        state: Any = object.__getstate__(value)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, attribute in (attributes or {}).items():
            vars(other)[name] = self.copy(attribute, depth - 1)
        for name, attribute in slots.items():
            object.__setattr__(other, name, self.copy(attribute, depth - 1))
        return other

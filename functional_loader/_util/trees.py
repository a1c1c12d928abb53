"""Samples and batches as trees: dicts, tuples, named tuples and dataclasses around leaves."""

import array
import copy
import dataclasses
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from functional_loader._util.tensors import is_tensor

_IMMUTABLE = frozenset({str, bytes, int, float, bool, complex, type(None), range})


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
    """A copy that user code may edit in place, of all that is known to be safe to copy.

    Any other object is returned as it is. `deepcopy` would crash on some, such as video decoders.
    """
    kind = type(value)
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


def _is_plain_data(value: Any, depth: int = 6) -> bool:
    """Whether it is Python objects around numbers, text and arrays. A tensor may be a handle."""
    kind: Any = type(value)
    if kind in _IMMUTABLE or isinstance(value, np.number):
        return True
    if kind is np.ndarray:
        return not value.dtype.hasobject
    if kind not in (list, tuple, dict):
        is_python = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
        if not is_python or hasattr(kind, "__del__") or hasattr(kind, "__slots__"):
            return False
        value = vars(value)
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_plain_data(item, depth - 1) for item in items)


def _fresh_object(value: Any) -> Any:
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
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return value if getattr(value, "tile", None) else value.copy()  # Or it would be decoded.
    if hasattr(type(value), "__deepcopy__") or _is_plain_data(value):
        with suppress(TypeError, ValueError, RuntimeError, copy.Error):
            return copy.deepcopy(value)
    if not isinstance(value, Mapping) and (branches := children(value)) is not None:
        is_unknown = isinstance(value, tuple) and not hasattr(value, "_make")
        return value if is_unknown else rebuild(value, fresh(dict(branches)))
    return value

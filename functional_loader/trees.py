"""Samples and batches as trees: dicts, tuples, named tuples and dataclasses around leaves."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from functional_loader.tensors import is_tensor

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
    """A copy that user code may edit in place. What cannot be copied is returned as it is."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: fresh(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(value if _IMMUTABLE.issuperset(map(type, value)) else map(fresh, value))
    if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        return np.array(value)
    if is_tensor(value):
        return value.clone()  # deepcopy would copy all of the storage beneath a row.
    try:
        return copy.deepcopy(value)
    except (TypeError, ValueError, RuntimeError, copy.Error):
        return value

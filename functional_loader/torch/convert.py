"""A batch's arrays as tensors on the same memory, inside containers that keep their types."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

import numpy as np

from functional_loader import trees
from functional_loader.tensors import to_tensor
from functional_loader.torch.library import torch


def moves_itself(node: Any) -> bool:
    """Whether `node` knows best which of its tensors belong on a device, like `PackedSequence`."""
    return hasattr(type(node), "to") and not isinstance(node, torch.Tensor | Mapping)


def map_batch(fn: Callable[[Any], Any], node: Any) -> Any:
    """Unlike `trees.map_leaves`, enters lists and keeps a collator's own kind of mapping."""
    if isinstance(node, np.ndarray | torch.Tensor | str | bytes) or moves_itself(node):
        return fn(node)
    if type(node) is list:
        return [map_batch(fn, item) for item in node]
    if (branches := trees.children(node)) is None:
        return fn(node)
    mapped = {key: map_batch(fn, branch) for key, branch in branches.items()}
    if all(mapped[key] is branch for key, branch in branches.items()):
        return node
    if type(node) is dict or not isinstance(node, MutableMapping):
        return trees.rebuild(node, mapped)
    other = copy.copy(node)
    for key, branch in mapped.items():
        other[key] = branch
    return other


def as_tensors(batch: Any) -> Any:
    return map_batch(_as_tensor, batch)


def _as_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | np.generic) or (dtype := _native(leaf.dtype)) is None:
        return leaf
    array = np.asarray(leaf)
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or array.dtype != dtype or not (array.flags.writeable and array.flags.aligned):
        array = np.array(array, dtype, order="C")
    return to_tensor(array.view(dtype))


@cache
def _native(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The form of `dtype` that torch reads, or `None` for text, dates and the like."""
    if not isinstance(getattr(torch, dtype.name, None), torch.dtype):
        return None
    if dtype.name.startswith(("bfloat", "float8")):
        return dtype
    return np.dtype(dtype.name) if dtype.kind in "biufc" else None

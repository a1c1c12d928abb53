"""Finds the local files that a read of a TensorStore touches, and checks that none has changed.

A spec is a tree. Each node maps its indices to those of the node that it is built on, and the
leaves are the stored arrays. The indices that were read are followed down to the leaves, as one
set for each axis. That may name a few more chunks than were read, but never fewer.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.sources.changes import ChangeCheck
from functional_loader.sources.tensorstore import specs


def local_spec(store: Any) -> dict[str, Any] | None:
    """The store's spec, if any of its chunks are files on this machine."""
    spec = specs.full_spec(store)
    files = [node for node in specs.spec_objects(spec) if node["driver"] == "file"]
    for node in files:
        node["path"] = os.path.abspath(node.get("path", ""))
    return spec if files else None


def check_chunk_files(spec: dict[str, Any], indices: list[Array], changes: ChangeCheck) -> None:
    """Raises if a file that holds any combination of these indices, by axis, has changed."""
    indices = _transformed(spec.get("transform", {}), indices)
    if not all(map(len, indices)):
        return
    if spec["driver"] == "downsample":
        pairs = zip(indices, spec["downsample_factors"], strict=True)
        indices = [(own[:, None] * factor + np.arange(factor)).ravel() for own, factor in pairs]
    if spec["driver"] not in specs.MARKERS:
        for base in spec.get("layers") or ([spec["base"]] if "base" in spec else []):
            check_chunk_files(base, indices, changes)
    elif spec["kvstore"]["driver"] == "file" and "metadata" in spec:
        chunk_shape, key_of = _chunk_grid(spec["driver"], spec["metadata"])
        changes.check_chunks(spec["kvstore"]["path"], key_of, chunk_shape, indices)


def _transformed(transform: dict[str, Any], indices: list[Array]) -> list[Array]:
    """Where an index transform sends those of the indices that lie within its bounds."""
    indices = list(indices)
    for key, keeps in ("input_inclusive_min", np.greater_equal), ("input_exclusive_max", np.less):
        for axis, bound in enumerate(transform.get(key, ())):
            bound = bound[0] if isinstance(bound, list) else bound  # A list marks it as resizable.
            if isinstance(bound, int):
                indices[axis] = indices[axis][keeps(indices[axis], bound)]
    if "output" not in transform or not all(map(len, indices)):
        return indices
    origins = transform.get("input_inclusive_min", [0] * len(indices))
    mapped = []
    for output in transform["output"]:
        if "input_dimension" in output:
            own = indices[output["input_dimension"]]
        elif "index_array" in output:
            own = _looked_up(output, indices, origins)
        else:
            own = np.zeros(1, np.int64)
        mapped.append(own * output.get("stride", 1) + output.get("offset", 0))
    return mapped


def _looked_up(output: dict[str, Any], indices: list[Array], origins: list[Any]) -> Array:
    """The entries of an output's index array at these indices."""
    table = output["index_array"] = np.asarray(output["index_array"])  # Converted only once.
    for axis, length in enumerate(table.shape):
        if length > 1:  # An axis of length 1 is broadcast.
            table = table.take(indices[axis] - np.ravel(origins[axis])[0], axis)
    return table.ravel()


def _chunk_grid(
    driver: str, metadata: dict[str, Any]
) -> tuple[list[int], Callable[[tuple[int, ...]], str]]:
    """The shape that one file holds, and the function that names the file at a grid position."""
    if driver == "n5":
        return metadata["blockSize"], functools.partial(_key, (), "/")
    if driver == "zarr":
        separator = metadata.get("dimension_separator", ".")
        return metadata["chunks"], functools.partial(_key, (), separator)
    encoding = metadata["chunk_key_encoding"]
    prefix, separator = (("c",), "/") if encoding["name"] == "default" else ((), ".")
    separator = encoding.get("configuration", {}).get("separator", separator)
    shape = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    return shape, functools.partial(_key, prefix, separator)


def _key(prefix: tuple[str, ...], separator: str, position: tuple[int, ...]) -> str:
    return separator.join([*prefix, *map(str, position)]) or "0"

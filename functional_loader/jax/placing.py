"""Starts the transfer of one process's rows, and wraps them as global arrays.

No copy is made to protect a batch. JAX holds each NumPy array for as long as it aliases it or
copies from it, and a loader reuses a buffer only when no view of it is left.
"""

from typing import Any

import jax
import numpy as np

from functional_loader import trees
from functional_loader.errors import PipelineError, SampleError
from functional_loader.jax.dividing import Share
from functional_loader.jax.dtypes import field, is_numeric, narrowed
from functional_loader.jax.shardings import DEFAULT, for_rank, matched
from functional_loader.tensors import Array, is_tensor, to_numpy


def placed(batch: Any, shardings: Any, share: Share, rows: int) -> Any:
    """`batch`, which holds the `rows` rows of `share`, with its numbers on their devices."""
    leaves = []
    for path, leaf, sharding in matched(batch, shardings):
        array = None if sharding is None else _numbers(leaf)
        if array is None:
            leaves.append(leaf)
        elif sharding is DEFAULT:
            leaves.append(jax.device_put(narrowed(array, path, SampleError)))
        else:
            array, sharding = narrowed(array, path, SampleError), for_rank(sharding, array.ndim)
            leaves.append(_put(array, path, sharding, share, rows))
    return trees.with_leaves(batch, leaves)


def _numbers(leaf: Any) -> Array | None:
    numeric = isinstance(leaf, np.ndarray | np.generic | int | float | complex | jax.Array)
    if not numeric and not is_tensor(leaf):
        return None
    array = to_numpy(leaf)
    return array if is_numeric(array.dtype) else None


def _put(array: Array, path: str, sharding: Any, share: Share, rows: int) -> Any:
    shape = array.shape
    each = rows // len(share.own)
    if share.count > 1:
        if shape[:1] != (rows,):
            raise PipelineError(
                f"{field(path)} has the shape {shape}, and this process has {rows} rows. Processes "
                "can join a field only along its first axis: give it a row for each sample, or "
                "keep it on the host with None in sharding=."
            )
        shape = (each * share.count, *shape[1:])
    try:
        sharding.shard_shape(shape)
    except ValueError:
        raise PipelineError(
            f"{field(path)} has the shape {shape}, which {sharding.spec} cannot divide evenly on "
            f"the mesh {dict(sharding.mesh.shape)}. Pad it, or give it a sharding of its own."
        ) from None

    def part(index: tuple[slice, ...]) -> Any:
        if share.count == 1:
            return array[index]
        start, stop, _ = index[0].indices(shape[0])
        first = share.own.index(start // each) * each + start % each
        return array[(slice(first, first + stop - start), *index[1:])]

    if share.count == 1 and sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(shape, sharding, part)

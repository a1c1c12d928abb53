"""A result in Ray's hands: a pickle and byte arrays, so that Ray never meets a user's type."""

import pickle
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from functional_loader.runtime import results
from functional_loader.tensors import Array

Parcel: TypeAlias = tuple[Array, list[Array], bool]
"""The pickle, the memory of its large arrays, and whether it needs the shipment's definitions."""

_LEAST_APART = 32 << 10
_ALIGNMENT = 64
"""JAX takes over aligned memory without a copy."""


def wrap(packer: results.Packer, result: Any) -> Parcel:
    """The parcel shares the memory of the result's large arrays."""
    buffers = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LEAST_APART:
            buffers.append(np.frombuffer(raw, np.uint8))
        return raw.nbytes < _LEAST_APART

    data, refers = packer.pack(result, in_band)
    return np.frombuffer(data, np.uint8), buffers, refers


def unwrap(parcel: Parcel, definitions: Sequence[Any]) -> Any:
    data, buffers, refers = parcel
    return results.unpack(data, definitions if refers else (), buffers)


def size(parcel: Parcel) -> int:
    return len(parcel[0]) + sum(map(len, parcel[1]))


def private(parcel: Parcel) -> Parcel:
    """A writable copy, which holds no part of the object store."""
    data, buffers, refers = parcel
    return data.copy(), [aligned_copy(buffer) for buffer in buffers], refers


def aligned_copy(buffer: Array) -> Array:
    room = np.empty(len(buffer) + _ALIGNMENT, np.uint8)
    own = room[-room.ctypes.data % _ALIGNMENT :][: len(buffer)]
    own[:] = buffer
    return own

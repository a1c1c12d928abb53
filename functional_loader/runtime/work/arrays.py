"""How a large array travels to the workers: a memmap as its path, and any other as its memory."""

import mmap
import os
import pickle
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from functional_loader.errors import SourceError
from functional_loader.runtime.system import memory
from functional_loader.tensors import Array


def reduce(array: Array, deleted: Callable[[], set[str]]) -> tuple[Any, ...]:
    """A memmap's view goes as a path. Any other goes as the memory beneath it, if that is less."""
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    below, span = -sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + array.itemsize
    path = getattr(mapped := _memmap_beneath(array), "filename", None)
    if path and os.path.isfile(path) and os.path.realpath(path) not in deleted():
        offset = mapped.offset + array.ctypes.data - mapped.ctypes.data
        file = str(mapped.filename), socket.gethostname(), os.stat(mapped.filename).st_ino
        place = file, array.flags.writeable, offset - below + span, offset
        return _from_file, (*place, array.shape, array.dtype, array.strides)
    if span > array.nbytes:
        array, below, span = np.ascontiguousarray(array), 0, array.nbytes
    corner = [slice(-1, None) if stride < 0 else slice(1) for stride in array.strides]
    lowest = np.asarray(array)[*corner, ...].reshape(1).view(np.uint8)
    raw = pickle.PickleBuffer(np.lib.stride_tricks.as_strided(lowest, (span,), (1,)).data)
    return np.ndarray, (array.shape, array.dtype, raw, below, array.strides)


def _memmap_beneath(array: Any) -> Any:
    while array is not None and not isinstance(base := getattr(array, "base", None), mmap.mmap):
        array = base
    return array if isinstance(array, np.memmap) and array.mode != "c" else None


def deleted_maps() -> set[str]:
    """The paths that no longer lead to the file that this process mapped. Only Linux can tell."""
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        ending = " (deleted)"
        return {n.split(None, 5)[5].removesuffix(ending) for n in lines if n.endswith(ending)}
    return set()


def _from_file(
    file: tuple[str, str, int], writable: bool, end: int, offset: int, *layout: Any
) -> Array:
    shape, dtype, strides = layout
    if len(whole := _mapped(*file, writable)) < end:
        raise SourceError(f"{file[0]} is shorter than when the trainer mapped it.")
    return np.ndarray(shape, dtype, whole, offset, strides)


@cache
def _mapped(path: str, machine: str, inode: int, writable: bool) -> Array:
    try:
        with open(path, "r+b" if writable else "rb") as file:
            if os.fstat(file.fileno()).st_ino != inode and machine == socket.gethostname():
                raise SourceError(f"{path} has been replaced since the trainer mapped it.")
            size = os.fstat(file.fileno()).st_size
            return memory.mapped(file.fileno(), 0, size, writable=writable)
    except OSError as error:
        raise SourceError(
            f"A worker cannot map {path}: {error.strerror}. Every worker must see it at that path."
        ) from None

"""Fast ways to read local files that keep a descriptor open: memory maps, and `ScatteredReads`.

Each has a budget for the whole process, so that a source with many files cannot use up the
descriptors. Past the budget, the caller reads in the ordinary way.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

from functional_loader._util.tensors import Array
from functional_loader.storage import local
from functional_loader.storage.locations import Stat

T = TypeVar("T")

_map_budget = threading.Semaphore(32)

IS_POSSIBLE = hasattr(os, "preadv")

# A share of the process's limit, and far below the 1,024 at which other code's `select` fails.
_descriptor_budget = threading.Semaphore(
    min(os.sysconf("SC_OPEN_MAX") // 8, 256) if IS_POSSIBLE else 0
)


def try_map(file: IO[bytes], size: int = 0) -> mmap.mmap | None:
    """A read-only map, or None if the limit is reached or the file system cannot map."""
    if not _map_budget.acquire(blocking=False):
        return None
    try:
        mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        _map_budget.release()
        return None
    weakref.finalize(mapped, _map_budget.release)
    return mapped


def try_map_path(path: str, size: int) -> mmap.mmap | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return try_map(file, size)
    except OSError as error:
        raise local.unreadable(path, error) from error


def check_mapped(path: str, listed: Stat) -> None:
    """Call before each read: touching a map past its file's new end kills the process."""
    try:
        found = os.stat(path)
    except OSError as error:
        raise local.unreadable(path, error) from error
    local.check_unchanged(path, listed, found)


class ScatteredReads:
    """Small reads that are scattered over many local files, for data with its own checksums.

    Opening a file costs as much as reading a record from it, so some files stay open. Unlike
    `FileSet`, this checks nothing: a read may come back short, or from a file that has changed.
    Threads may share it, and a pickled copy opens its own files.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._open: dict[int, int] = {}
        weakref.finalize(self, _close, self._open).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ScatteredReads, (self._paths,)

    def read(self, files: Array, starts: Array, stops: Array) -> list[bytes]:
        ranges = zip(files.tolist(), (stops - starts).tolist(), starts.tolist(), strict=True)
        kept, pread = self._open, os.pread
        return [
            pread(kept[file], size, start)
            if file in kept
            else self._open_and_read(file, pread, size, start)
            for file, size, start in ranges
        ]

    def read_into(self, memory: memoryview, file: int, start: int) -> int:
        """Fills `memory` from the offset `start`, and returns the number of bytes read."""
        if file in self._open:
            return os.preadv(self._open[file], [memory], start)
        return self._open_and_read(file, os.preadv, [memory], start)

    def _open_and_read(self, file: int, read: Callable[..., T], into: Any, start: int) -> T:
        descriptor = os.open(self._paths[file], os.O_RDONLY)
        try:
            return read(descriptor, into, start)
        finally:
            if not _descriptor_budget.acquire(blocking=False):
                os.close(descriptor)
            elif self._open.setdefault(file, descriptor) != descriptor:  # Another thread was first.
                _close({file: descriptor})


def _close(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
        _descriptor_budget.release()

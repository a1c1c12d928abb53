"""Small reads that are scattered over many local files, for data that has checksums of its own.

Opening a file costs as much as reading a record from it, so some files stay open. Unlike
`FileSet`, this checks nothing: a read may come back short, or from a file that has changed.
"""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from functional_loader.tensors import Array

IS_POSSIBLE = hasattr(os, "pread")

# A share of the process's limit, and far below the 1,024 at which other code's `select` fails.
_budget = threading.Semaphore(min(os.sysconf("SC_OPEN_MAX") // 8, 256) if IS_POSSIBLE else 0)


class ScatteredReads:
    """Threads may share it. A pickled copy opens its own files."""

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
            pread(kept[file], size, start) if file in kept else self._read_anew(file, size, start)
            for file, size, start in ranges
        ]

    def _read_anew(self, file: int, size: int, start: int) -> bytes:
        descriptor = os.open(self._paths[file], os.O_RDONLY)
        try:
            return os.pread(descriptor, size, start)
        finally:
            if not _budget.acquire(blocking=False):
                os.close(descriptor)
            elif self._open.setdefault(file, descriptor) != descriptor:  # Another thread was first.
                _close({file: descriptor})


def _close(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
        _budget.release()

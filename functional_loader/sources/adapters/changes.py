"""Notices that the local files of an array were written after its source was opened.

An array may have millions of chunk files, so they are not listed at the start. Instead each read
compares the times of the files that it touched with the time of opening.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.storage import local

# The kernel stamps files by a clock that ticks at least this often, in nanoseconds.
_FILE_CLOCK_TICK = 10_000_000


class ChangeCheck:
    """Remembers when a source was opened. A copy on a worker remembers the same time."""

    def __init__(self) -> None:
        self._opened = time.time_ns()

    def check_chunks(
        self,
        folder: str,
        key_of: Callable[[tuple[int, ...]], str],
        chunk_shape: Sequence[int],
        indices: Iterable[Array],
    ) -> None:
        """Raises if a chunk that holds any combination of these indices, by axis, has changed.

        Args:
            key_of: Gives a chunk's path within `folder`, from its position in the grid of chunks.
        """
        # Within the tick in which the source was opened, a write would look older than that.
        early = self._opened + _FILE_CLOCK_TICK - time.time_ns()
        if early > 0:
            time.sleep(min(early, _FILE_CLOCK_TICK) / 1e9)
        pairs = zip(indices, chunk_shape, strict=True)
        positions = [np.unique(own // size).tolist() for own, size in pairs]
        for position in itertools.product(*positions):
            self._check(os.path.join(folder, key_of(position)))

    def _check(self, path: str) -> None:
        # An absent chunk reads as the fill value. If it was deleted, its folder has changed.
        how = "it was written"
        while True:
            try:
                found = os.stat(path)
                break
            except FileNotFoundError:
                path, how = os.path.dirname(path), "files in it were added or removed"
            except OSError as error:
                raise local.unreadable(path, error) from error
        # An archive may set a modification time in the future, and chmod sets the change time.
        if min(found.st_mtime_ns, found.st_ctime_ns) > self._opened:
            raise local.changed(path, how)


def indices_of(selection: slice | Array, length: int) -> Array:
    """The indices that a slice, or an array of indices, picks on an axis of this length."""
    return np.arange(*selection.indices(length)) if isinstance(selection, slice) else selection

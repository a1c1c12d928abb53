"""Notices that local files were written after their source was opened.

An image folder or a chunked array may have millions of files, so their times are not collected at
the start. Each read compares the times of the files that it touched with the time of opening.
"""

import itertools
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.storage import local

# The kernel stamps files by a clock that ticks at least this often, in nanoseconds.
_FILE_CLOCK_TICK = 10_000_000


class ChangeCheck:
    """Remembers when and where a source was opened. A copy on a worker remembers the same."""

    def __init__(self) -> None:
        self._opened, self._machine = time.time_ns(), socket.gethostname()

    def applies(self) -> bool:
        """False on another machine, whose own copy of the files may well be newer."""
        return socket.gethostname() == self._machine

    def wait_for_tick(self) -> None:
        """Waits until any write gets a later time than the opening has."""
        early = self._opened + _FILE_CLOCK_TICK - time.time_ns()
        if early > 0:
            time.sleep(min(early, _FILE_CLOCK_TICK) / 1e9)

    def check_file(self, path: str, found: os.stat_result, how: str) -> None:
        """Raises if the file, whose status is `found`, has changed. `how` words the error."""
        # The change time cannot be set, but a chmod moves it too. An older file that is moved into
        # place keeps its modification time, and moves that of its folder.
        if found.st_ctime_ns <= self._opened:
            return
        folder = os.stat(os.path.dirname(path))
        if max(found.st_mtime_ns, folder.st_mtime_ns) > self._opened:
            raise local.changed(path, how)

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
        if not self.applies():
            return
        self.wait_for_tick()
        pairs = zip(indices, chunk_shape, strict=True)
        positions = [np.unique(own // size).tolist() for own, size in pairs]
        for position in itertools.product(*positions):
            self._check_chunk(os.path.join(folder, key_of(position)))

    def _check_chunk(self, path: str) -> None:
        # An absent chunk reads as the fill value. If it was deleted, its folder has changed.
        how = "it was written"
        while True:
            try:
                return self.check_file(path, os.stat(path), how)
            except FileNotFoundError:
                path, how = os.path.dirname(path), "files in it were added or removed"
            except OSError as error:
                raise local.unreadable(path, error) from error


def indices_of(selection: slice | Array, length: int) -> Array:
    """The indices that a slice, or an array of indices, picks on an axis of this length."""
    return np.arange(*selection.indices(length)) if isinstance(selection, slice) else selection

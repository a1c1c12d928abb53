"""Where each record lies in files that have no index of their own, found once and then cached.

Each file's index is stored separately, so only new or changed files are scanned. The index of the
whole list is stored too, so reopening it reads one file. Nothing is ever written beside the data.
An index holds members' names, so other users may read it only if they may read the data.
"""

import contextlib
import hashlib
import io
import json
import os
import time
import warnings
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader._util.text import progress_bar
from functional_loader.errors import SourceError
from functional_loader.storage import index_format, local, locks, recording
from functional_loader.storage.compression import buffered
from functional_loader.storage.file_set import FileSet, RangeFile
from functional_loader.storage.index_format import Index
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.locations import is_url, unsigned

# Takes a file's content, its name for messages, and its size.
Scan = Callable[[io.BufferedReader, str, int], Index]

_REMOTE_SCANS = 16
_CLOCK_TICK = 0.02


def index_of(files: FileSet, kind: str, scan: Scan) -> Index:
    """The index of all the files. `kind` names the format that `scan` reads."""
    folder = local.cache_folder("indexes")
    whole = _CachedIndex(folder, kind, files, range(len(files)))
    manifest = recording.being_read()
    if manifest and whole.versioned:
        stored = recording.recall("index", whole.question)
        if stored is None:
            raise SourceError(
                f"The manifest {manifest.where}, written at {manifest.written}, has no index of "
                f"the {len(files)} {kind} file(s) now in {files.root}. Files were added, removed "
                "or changed, or it is another source's. Write it again, with write=True."
            )
        return index_format.parse(stored)
    with recording.using(None):  # A manifest stores the index, not the bytes that were scanned.
        index = _cached_or_scanned(whole, folder, files, kind, scan)
    if recording.being_written():
        recording.record("index", whole.question, b"".join(index_format.stored(whole.stamp, index)))
    return index


def derived(kind: str, key: list[Any], compute: Callable[[], Array]) -> Array:
    """An integer for each record, computed once and kept as an index. `key` must decide them."""
    stamp = digest_of(key)
    name = f"{kind}-{stamp.hex()[:40]}.v{index_format.VERSION}"
    path = os.path.join(local.cache_folder("indexes"), name)
    with one_at_a_time(path):
        index = index_format.read(path, stamp, mapped=True)
        if index is None:
            index = Index.of_file(array("q", compute().astype(np.int64).tobytes()), columns=1)
            with _warning_if_unwritable(path):
                index_format.write(path, stamp, index, private=True)
    return index.rows[:, 0]


@contextlib.contextmanager
def _warning_if_unwritable(path: str) -> Iterator[None]:
    """An index that cannot be stored is still right. Only the next start is slower."""
    try:
        yield
    except OSError as error:
        warnings.warn(
            f"Cannot keep indexes in {os.path.dirname(path)}: {error.strerror}. The next "
            "run will scan the files again. Set FUNCTIONAL_LOADER_CACHE to a writable folder.",
            stacklevel=1,
        )


def _cached_or_scanned(
    whole: "_CachedIndex", folder: str, files: FileSet, kind: str, scan: Scan
) -> Index:
    index = whole.load(mapped=True)
    if index is not None:
        return index
    with one_at_a_time(whole.path):
        index = whole.load(mapped=True)  # Another rank may have built it while this one waited.
        if index is None:
            index = _join(_index_each_file(folder, files, kind, scan))
            if len(files) > 1:
                whole.save(index)
    return index


class _CachedIndex:
    """The cached index of some files. It is found by their paths and checked by their versions."""

    def __init__(self, folder: str, kind: str, files: FileSet, chosen: Sequence[int]) -> None:
        stats = [tuple(files.stat(file)) for file in chosen]
        name = digest_of([unsigned(files.location(file)) for file in chosen]).hex()[:40]
        self.path = os.path.join(folder, f"{kind}-{name}.v{index_format.VERSION}")
        self.stamp = digest_of(stats)
        self._files, self._chosen = files, chosen
        self.versioned = all(version for _, version in stats)
        self.question = f"{os.path.basename(self.path)} {self.stamp.hex()}"

    def load(self, mapped: bool) -> Index | None:
        return index_format.read(self.path, self.stamp, mapped) if self.versioned else None

    def save(self, index: Index) -> None:
        if self.versioned:
            private = not self._files.are_public(self._chosen)
            with _warning_if_unwritable(self.path):
                index_format.write(self.path, self.stamp, index, private)


def digest_of(values: list[Any]) -> bytes:
    return hashlib.sha256(json.dumps(values).encode()).digest()


@contextlib.contextmanager
def one_at_a_time(path: str) -> Iterator[None]:
    """Lets one rank work while the others wait. If no lock can be made, they all work."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(locks.locked(path + ".lock"))
        yield


def _index_each_file(folder: str, files: FileSet, kind: str, scan: Scan) -> list[Index]:
    def one(file: int) -> Index:
        entry, reader = (
            _CachedIndex(folder, kind, files, [file]),
            _ScannedFile(files, file, bar.update),
        )
        index = entry.load(mapped=False)
        if index is None:
            _wait_for_clock_tick(files, file)
            index = scan(buffered(reader, files.remote), files.shown(file), files.size(file))
            entry.save(index)
        reader.reach(files.size(file))
        return index

    with progress_bar(f"Indexing {kind} files", int(files.sizes.sum()), "B") as bar:
        every = range(len(files))
        if not files.remote:
            return [one(file) for file in every]
        # Each scan holds a large buffer, so only a few run at a time.
        groups = (every[first : first + _REMOTE_SCANS] for first in every[::_REMOTE_SCANS])
        return [index for group in groups for index in concurrently(one, group)]


def _wait_for_clock_tick(files: FileSet, file: int) -> None:
    """Waits briefly if the file is brand new, so that any later write gives it another time."""
    if not is_url(files.location(file)):
        age = time.time() - local.changed_at(files.stat(file))
        if abs(age) < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK)


class _ScannedFile(RangeFile):
    """A file being scanned. It reports progress, and skips the range cache so as not to fill it."""

    def __init__(self, files: FileSet, file: int, advance: Callable[[int], object]) -> None:
        super().__init__(files.uncached(), file)
        self._advance, self._reached = advance, 0

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer)
        self.reach(self.tell())
        return count

    def reach(self, position: int) -> None:
        self._advance(position - self._reached)
        self._reached = position


def _join(indexes: list[Index]) -> Index:
    if len(indexes) == 1:
        return indexes[0]
    return Index(*(np.concatenate(parts) for parts in zip(*indexes, strict=True)))

"""The base of the readers of files, and the arithmetic that finds a record's file or block."""

import operator
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from functional_loader._util.extras import require
from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader.storage import checksums
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import PathLike, Paths, list_files
from functional_loader.storage.range_cache import DEFAULT_LIMIT

Record = TypeVar("Record")


def checked_index(index: int, length: int) -> int:
    """`index` as a number from 0; a negative one counts from the end."""
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"Record {index} is out of range: the source has {length} records.")
    return index % length


def checked_indices(indices: Sequence[int] | Array, length: int) -> Array:
    """`checked_index` of each index, as an array of int64."""
    array = np.asarray(indices)
    if not array.size:
        return np.zeros(0, np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Records' indices must be integers, not {array.dtype}.")
    array = array.astype(np.int64, copy=False)
    if array.view(np.uint64).max() >= length:  # As unsigned, a negative index is large too.
        checked_index(int(array.min()), length)
        checked_index(int(array.max()), length)
        array = array % length
    return array


class RecordLayout:
    """Finds which of several consecutive parts (files or blocks, maybe empty) holds a record.

    Attributes:
        counts: The number of records in each part.
        bounds: Each part's first record, and then the total.
    """

    def __init__(self, counts: Sequence[int] | Array) -> None:
        self.counts = np.asarray(counts, np.int64)
        self.bounds = bounds_of(self.counts)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def blocks(self) -> Array:
        return self.counts[self.counts > 0]

    def locate(self, index: int) -> tuple[int, int]:
        """The part that holds a record, and the record's place in it."""
        index = checked_index(index, len(self))
        part = int(self.bounds.searchsorted(index, "right")) - 1
        return part, index - int(self.bounds[part])

    def locate_all(self, indices: Sequence[int] | Array) -> tuple[Array, Array]:
        """`locate` of each index: an array of parts, and one of places."""
        array = checked_indices(indices, len(self))
        parts = self.bounds.searchsorted(array, "right") - 1
        return parts, array - self.bounds[parts]


class FileSource(Generic[Record]):
    """The base of a reader whose files each hold some records.

    A reader adds `_open` and `__getitems__`. One with arguments of its own stores them before it
    calls this constructor. One of uncompressed records adds `_stored_ranges`, so that remote ones
    can be fetched ahead: see `prefetching.py`.
    """

    _SUFFIXES: Sequence[str] = ()  # The format's extensions, which choose among a folder's files.
    _REQUIRES: tuple[str, str] | None = None  # A module that it needs, and the extra that has it.

    def __init__(
        self, paths: Paths, *, cache: PathLike | None = None, cache_limit: int = DEFAULT_LIMIT
    ) -> None:
        """Lists the files and counts their records.

        Args:
            paths: A file, a folder, a glob or a list of them; paths or URLs.
            cache: A local folder that keeps what is read from an object store.
            cache_limit: The most bytes that `cache` holds.
        """
        if self._REQUIRES:
            require(*self._REQUIRES, f"sources.{type(self).__name__}")
        self._files = list_files(paths, self._SUFFIXES, cache=cache, cache_limit=cache_limit)
        with self._files.naming_lfs_pointers():
            self._layout = RecordLayout(self._open(self._files))
        checksums.share(self._files, checksums.of_files)

    def _open(self, files: FileSet) -> Sequence[int] | Array:
        """Stores what later reads need, and returns each file's number of records."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> Record:
        record: Record = self.__getitems__([checked_index(index, len(self))])[0]
        return record

    def __getitems__(self, indices: Sequence[int]) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._layout)

    def __repr__(self) -> str:
        return repr_of(self, self._files, len(self))

    @property
    def blocks(self) -> Array | int:
        """The number of records in each file that has any."""
        return self._layout.blocks

    @property
    def identity(self) -> str:
        """A digest of the files' relative names and record counts."""
        return self._files.identity(self._layout.counts)

    @property
    def remote(self) -> bool:
        """Whether reads wait on a network."""
        return self._files.remote

    def _stored_bytes(self, start: int, stop: int) -> int:
        """About how many bytes these records take, if those of each file are equally large."""
        (first, last), (skipped, place) = self._layout.locate_all([start, stop - 1])
        sizes, counts = self._files.sizes, self._layout.counts
        whole = sizes[first:last][counts[first:last] > 0].sum()
        in_last, before = (
            sizes[last] / counts[last] * (place + 1),
            sizes[first] / counts[first] * skipped,
        )
        return max(int(whole + in_last - before), 1)

    def _earlier_checksum(self, files: int, records: int) -> checksums.Checksum:
        """The checksum of the first `files` files. It fits no state unless they hold `records`."""
        files = min(files, len(self._files))
        found = checksums.of_files(self._files, files)
        holds_them = self._layout.bounds[files] == records
        return found if holds_them else found._replace(contents=0)

    def record_name(self, index: int) -> str:
        """The record's file, and its place there."""
        file, place = self._layout.locate(index)
        return f"{self._files.name(file)}, record {place}"


def repr_of(source: object, files: FileSet, records: int) -> str:
    return f"{type(source).__name__}({files.where!r}, files={len(files)}, records={records})"

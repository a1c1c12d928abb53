"""A fixed list of files, local or remote, read by range.

A `FileSet` holds arrays and no open file, so it pickles cheaply and any thread may use it. A read
gives exactly the bytes asked for, or raises a `SourceError` that names the file.
"""

import contextlib
import copy
import hashlib
import io
import os
import socket
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from functional_loader._util import lfs
from functional_loader._util.strings import Strings
from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError, SourceError
from functional_loader.storage import local, remote, retry
from functional_loader.storage.fetching import Request, lacks_ranges
from functional_loader.storage.locations import Stat, is_http, is_url, plain, shown
from functional_loader.storage.range_cache import RangeCache

_POINTERS_SOUGHT = 64


class StoredRanges(NamedTuple):
    """Byte ranges in some of a set's files. Each array has an entry for each range."""

    file_set: "FileSet"
    files: Array
    starts: Array
    stops: Array

    def read(self) -> list[bytes]:
        return self.file_set.read_ranges(self.files, self.starts, self.stops)


class FileSet:
    """Files by number. Without `stats`, they can only be read whole.

    Attributes:
        root: The folder that names are relative to, without secrets.
        sizes: Each file's size in bytes.
        remote: Whether any file is in an object store.
        checksums: What `storage.checksums` has computed, by the number of files covered.
    """

    def __init__(
        self,
        root: str,
        locations: Sequence[str],
        stats: Sequence[Stat] | None,
        cache: RangeCache | None,
    ) -> None:
        self.root = root
        self.remote = any(map(is_url, locations))
        self.sizes = np.array([stat.size for stat in stats or ()], np.int64)
        self._versions = Strings.of(stat.version for stat in stats or ())
        self._cache = cache.of_dataset(root, int(self.sizes.sum())) if cache else None
        self._machine = socket.gethostname()
        self.checksums: dict[int, tuple[int, int, int]] = {}
        # Files with no folder in common are named by their base names, never by their full paths.
        has_root = root.strip("/") and not root.endswith("://")
        names = [
            path[len(root) :] if has_root else path.rpartition("/")[2]
            for path in (map(plain, locations) if self.remote else locations)
        ]
        self._names = Strings.of(names)
        implied = all(root + name == path for name, path in zip(names, locations, strict=True))
        self._locations = None if implied else Strings.of(locations)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Another machine may have its own copy of local files, with other modification times.
        if self._machine != socket.gethostname() and not self.remote:
            self._versions = Strings.of([""] * len(self.sizes))
            self._machine = socket.gethostname()
        # A worker that starts during an outage must wait for the server, as its parent would.
        if is_url(self.root):
            retry.note_reached(self.root)

    def __len__(self) -> int:
        return len(self._names.bounds) - 1

    def name(self, file: int) -> str:
        """The relative name, which stays the same when the data moves."""
        return self._names.get(file)

    def location(self, file: int) -> str:
        """The absolute path or the URL. It may hold a secret: messages use `shown`."""
        if self._locations is None:
            return self.root + self.name(file)
        return self._locations.get(file)

    def shown(self, file: int) -> str:
        return shown(self.location(file))

    @property
    def where(self) -> str:
        """What messages call the whole set: its only file, or else its folder."""
        return self.shown(0) if len(self) == 1 else self.root

    def size(self, file: int) -> int:
        return int(self.sizes.item(file))

    def stat(self, file: int) -> Stat:
        return Stat(self.size(file), self._versions.get(file))

    def versions(self) -> list[Stat]:
        """The size and version of each `stored` file."""
        files = self.stored()
        return list(map(files.stat, range(len(files))))

    def sizes_of(self, chosen: Sequence[int]) -> list[int]:
        """These files' sizes. The disk is asked if they were not listed: a missing file has -1."""
        if len(self.sizes):
            return list(map(self.size, chosen))
        paths = map(self.location, chosen)
        return [os.path.getsize(path) if os.path.exists(path) else -1 for path in paths]

    def stored(self) -> "FileSet":
        """The real files that hold these bytes, with their sizes and versions."""
        if len(self.sizes):
            return self
        locations = list(map(self.location, range(len(self))))
        return FileSet(self.root, locations, list(map(local.stat, locations)), None)

    def names_digest(self, count: int) -> bytes:
        """A digest of the relative names of the first `count` files."""
        bounds = self._names.bounds[: count + 1].astype("<i8")
        return hashlib.sha256(bounds.tobytes() + self._names.data[: bounds[-1]].tobytes()).digest()

    def stored_sizes(self) -> dict[str, int]:
        """The size of each `stored` file, by name."""
        files = self.stored()
        return {files.name(file): files.size(file) for file in range(len(files))}

    def are_public(self, chosen: Iterable[int] | None = None) -> bool:
        """Whether anyone may read these files, so that a copy of them need not be private.

        A URL counts only if it is on the web and has no login and no query.
        """
        locations = list(map(self.location, range(len(self)) if chosen is None else chosen))
        if not all(is_http(url) and url == shown(url) for url in filter(is_url, locations)):
            return False
        return local.are_public(path for path in locations if not is_url(path))

    def identity(self, counts: Array) -> str:
        """A digest of the relative names and of each file's number of records."""
        digest = hashlib.sha256()
        for part in ([len(self)], self._names.bounds, counts):
            digest.update(np.asarray(part, "<i8").tobytes())
        digest.update(self._names.data.tobytes())
        return digest.hexdigest()[:32]

    def read(self, file: int, start: int, stop: int) -> bytes:
        return self.read_ranges([file], [start], [stop])[0]

    def read_ranges(
        self, files: Iterable[int], starts: Iterable[int], stops: Iterable[int]
    ) -> list[bytes]:
        """The bytes of each range. Remote ranges are fetched concurrently."""
        ranges = list(zip(_integers(starts), _integers(stops), strict=True))
        rows_of = defaultdict(list)
        for row, file in enumerate(_integers(files)):
            rows_of[file].append(row)
        results = [b""] * len(ranges)
        requests: dict[int, Request] = {}
        for file, rows in rows_of.items():
            location, stat = self.location(file), self.stat(file)
            wanted = [ranges[row] for row in rows]
            for start, stop in wanted:
                if not 0 <= start <= stop <= stat.size:
                    raise SourceError(
                        f"{shown(location)} is truncated or corrupt: it has {stat.size} bytes, "
                        f"but bytes {start} to {stop} are needed."
                    )
            if is_url(location):
                requests |= {row: Request(location, stat, *ranges[row]) for row in rows}
            else:
                for row, data in zip(rows, local.read_ranges(location, stat, wanted), strict=True):
                    results[row] = data
        if requests:
            fetched = remote.read_ranges(list(requests.values()), self._cache)
            for row, data in zip(requests, fetched, strict=True):
                results[row] = data
        for file, rows in rows_of.items():
            if self.size(file) <= lfs.LARGEST_POINTER:
                for row in rows:
                    if ranges[row][0] == 0:
                        self._refuse_lfs_pointer(file, results[row])
        return results

    def read_whole(self, files: Sequence[int]) -> list[bytes]:
        """The content of each of these files."""
        if self.remote:
            return self.read_ranges(files, [0] * len(files), map(self.size, files))
        stats = map(self.stat, files) if len(self.sizes) else [None] * len(files)
        contents = list(map(local.read_whole, map(self.location, files), stats))
        for file, data in zip(files, contents, strict=True):
            self._refuse_lfs_pointer(file, data)
        return contents

    def whole_ranges(self, files: Array) -> StoredRanges:
        """Where the contents of these files are stored."""
        return StoredRanges(self, files, np.zeros_like(files), self.sizes[files])

    def bytes_in_runs(self, start: int, stop: int) -> int:
        """The bytes of these files that could share requests. Separate objects never can."""
        return 0

    def _refuse_lfs_pointer(self, file: int, head: bytes) -> None:
        if lfs.is_pointer(head):
            raise SourceError(f"{self.shown(file)} {lfs.ADVICE}")

    @contextlib.contextmanager
    def naming_lfs_pointers(self) -> Iterator[None]:
        """If the block fails and a file is a Git LFS pointer, raises the error that says so.

        A read from a file's start refuses a pointer by itself. This is for readers that begin with
        a footer or a size, and would call the file truncated.
        """
        try:
            yield
        except LoaderError:
            small = np.flatnonzero((self.sizes > 0) & (self.sizes <= lfs.LARGEST_POINTER))
            self.read_whole(small[:_POINTERS_SOUGHT].tolist())
            raise

    def content(self, file: int) -> bytes:
        return self.read_whole([file])[0]

    def only(self, chosen: Sequence[int]) -> "FileSet":
        """A set of these files alone, under the same root."""
        locations, stats = list(map(self.location, chosen)), list(map(self.stat, chosen))
        return FileSet(self.root, locations, stats, self._cache)

    @property
    def cache(self) -> RangeCache | None:
        return self._cache

    def uncached(self) -> "FileSet":
        """The same files, read without the range cache."""
        other = copy.copy(self)
        other._cache = None
        return other

    def open(self, file: int) -> "RangeFile":
        """A seekable binary file with no buffer: each `read` is one range."""
        return RangeFile(self, file)


def _integers(values: Iterable[int]) -> Iterable[int]:
    return values.tolist() if isinstance(values, np.ndarray) else values


class RangeFile(io.RawIOBase):
    """One file of a set, for libraries that take a file object."""

    def __init__(self, files: FileSet, file: int) -> None:
        self._files, self._file, self._position = files, file, 0
        self._download: IO[bytes] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._files.size(self._file))[whence]
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        start, end = self._position, self._files.size(self._file)
        if start >= end:
            return b""
        stop = end if size is None or size < 0 else min(start + size, end)
        data = self._read(start, stop)
        self._position = stop
        return data

    def _read(self, start: int, stop: int) -> bytes:
        if self._download is None:
            try:
                return self._files.read(self._file, start, stop)
            except SourceError as error:
                # A stream reads the whole file anyway, so it can do without ranges.
                if start or stop < remote.LONGEST_REQUEST or not lacks_ranges(error):
                    raise
            self._download = remote.downloaded(
                self._files.location(self._file), self._files.stat(self._file)
            )
            weakref.finalize(self, self._download.close)
        self._download.seek(start)
        return self._download.read(stop - start)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

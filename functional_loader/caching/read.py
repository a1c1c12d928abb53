"""What `fl.cache` has stored. A record is one range of one file, checked each time it is read."""

import contextlib
import hashlib
import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader.caching.column_decoding import decode_columns, joined
from functional_loader.caching.format import CHUNKS, INDEX, MANIFEST, ROW, Manifest, decode, library
from functional_loader.errors import SourceError
from functional_loader.storage import local, memory_maps
from functional_loader.storage.block_reads import check_range
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import FileSource, RecordLayout, checked_indices
from functional_loader.storage.listing import PathLike, location_of, one_file
from functional_loader.storage.locations import Stat, is_url, shown
from functional_loader.storage.range_cache import DEFAULT_LIMIT, RangeCache

_WORTH_MAPPING = 2**20
_REBUILD = "Delete it, and call fl.cache again: that builds this file alone."


class Cache(FileSource[Any]):
    """The samples of a finished `fl.cache`. It needs neither their pipeline nor its data.

    A block is a run of records that take about 1 MiB.

    Args:
        path: The cache's folder: a path or a URL.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    def __init__(
        self, path: PathLike, *, cache: PathLike | None = None, cache_limit: int = DEFAULT_LIMIT
    ) -> None:
        library()
        root = location_of(path).rstrip("/") + "/"
        kept = RangeCache.optional(cache, cache_limit)
        manifest = _read_manifest(root)
        self._digest, self._block = manifest.digest, manifest.block
        self._has_lengths = manifest.lengths
        names, counts, sizes = zip(*manifest.chunks, strict=True)
        # The manifest says all that a listing would, so a bucket needs none.
        version = f"cache {manifest.digest}" if is_url(root) else ""
        stats = [Stat(size, version) for size in sizes]
        paths = [root + CHUNKS + name for name in names]
        self._files = FileSet(shown(root), paths, stats, kept)
        is_direct = memory_maps.IS_POSSIBLE and not self.remote
        self._scattered = memory_maps.ScatteredReads(paths) if is_direct else None
        self._layout, self._firsts = RecordLayout(counts), bounds_of(self._files.sizes)
        stat = Stat(len(self) * ROW.itemsize, version)
        index = FileSet(root, [root + INDEX], [stat], kept)
        if self.remote:
            self.read_block = self._read_block
        else:
            _check_sizes(self._files)
            _check_sizes(index)
        self._index = _read_index(index, manifest.digest)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return list(map(decode, self._read(checked_indices(indices, len(self)))))

    def read_columns(self, indices: Array) -> Any:
        """The records at `indices` as columns. See `fl.Source`."""
        data, bounds = joined(self._read(indices))
        return decode_columns(data, bounds[:-1], bounds[1:])

    @property
    def blocks(self) -> int:
        """The number of records in each block but the last."""
        return self._block

    @property
    def identity(self) -> str:
        """A digest of every record's size and checksum, in order."""
        return self._digest[:32]

    @property
    def lengths(self) -> Array | None:
        """The length of each record's longest sequence, or `None` if a record has no sequence."""
        return self._index["length"] if self._has_lengths else None

    def _read(self, chosen: Array) -> list[bytes]:
        chunks = self._layout.bounds.searchsorted(chosen, "right") - 1
        stops, firsts = self._index["stop"], self._firsts[chunks]
        ranges = chunks, stops[chosen - 1] * (chosen > 0) - firsts, stops[chosen] - firsts
        expected = self._index["checksum"][chosen].tolist()
        if self._scattered:
            with contextlib.suppress(OSError):  # The read below says what is wrong.
                pieces = self._scattered.read(*ranges)
                if list(map(zlib.crc32, pieces)) == expected:
                    return pieces
        pieces = self._files.read_ranges(*ranges)
        for index, piece, checksum in zip(chosen.tolist(), pieces, expected, strict=True):
            if zlib.crc32(piece) != checksum:
                chunk, place = self._layout.locate(index)
                where = self._files.shown(chunk)
                raise SourceError(f"{where} is damaged at record {place}. {_REBUILD}")
        return pieces

    def _read_block(self, start: int, stop: int) -> "_Block":
        check_range(start, stop, len(self))
        return _Block(*joined(self._read(np.arange(start, stop))))  # Neighbours share a request.


@dataclass(frozen=True)
class _Block:
    """Checked records in one array, which processes share. Each decodes only those it needs."""

    data: Array
    bounds: Array

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Any:
        return decode(self.data.data[self.bounds[index] : self.bounds[index + 1]])

    def read_columns(self, indices: Array) -> Any:
        return decode_columns(self.data, self.bounds[indices], self.bounds[indices + 1])


def _read_manifest(root: str) -> Manifest:
    try:
        data = one_file(root + MANIFEST).content(0)
    except SourceError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        raise SourceError(
            f"There is no finished cache at {shown(root)}: it has no {MANIFEST}. Check the path, "
            "or call fl.cache to finish building it."
        ) from error.__cause__
    return Manifest.of(data, shown(root + MANIFEST))


def _read_index(file: FileSet, expected: str) -> Array:
    """A large local index is mapped, and checked from its file, so that it takes no memory yet."""
    size = file.size(0)
    is_large = not file.remote and size >= _WORTH_MAPPING
    mapped = memory_maps.try_map_path(file.location(0), size) if is_large else None
    content = mapped or file.read(0, 0, size)
    stored = file.open(0) if mapped else io.BytesIO(content)
    if hashlib.file_digest(stored, "sha256").hexdigest() != expected:
        raise SourceError(f"{file.shown(0)} is damaged. {_REBUILD}")
    return np.frombuffer(content, ROW)


def _check_sizes(files: FileSet) -> None:
    for file in range(len(files)):
        if (size := local.stat(files.location(file)).size) != files.size(file):
            raise SourceError(
                f"{files.shown(file)} is damaged: it has {size} bytes, and should have "
                f"{files.size(file)}. {_REBUILD}"
            )

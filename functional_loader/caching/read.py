"""Reads a finished cache. A record is one range of one file, and is checked at each read.

Chunks are read, and not mapped. A record is then checked in memory that is its own, so nothing that
happens to its file afterwards can change it or kill the process.
"""

import contextlib
import hashlib
import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader._util.text import progress_bar
from functional_loader.caching.column_decoding import decode_columns, joined
from functional_loader.caching.format import (
    CHUNKS,
    INDEX,
    MANIFEST,
    ROW,
    Manifest,
    crc32,
    decode,
    delivery_folder,
    length_of,
    library,
)
from functional_loader.caching.in_place_decoding import decode_in_place
from functional_loader.errors import SourceError
from functional_loader.storage import local, memory_maps
from functional_loader.storage.block_reads import check_range
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.file_source import (
    FileSource,
    RecordLayout,
    checked_index,
    checked_indices,
)
from functional_loader.storage.indexes import derived
from functional_loader.storage.listing import PathLike, location_of, one_file
from functional_loader.storage.locations import Stat, is_url, shown
from functional_loader.storage.range_cache import DEFAULT_LIMIT, RangeCache

_WORTH_MAPPING = 2**20
_LARGE_RECORD = 2**16
_PROBED = 64
_REBUILD = "Delete it, and call fl.cache again: that builds this file alone."


class Cache(FileSource[Any]):
    """The samples of a finished `fl.cache`. It needs neither their pipeline nor its data.

    A block is a run of records that take about 1 MiB.

    Args:
        path: The cache's folder: a path or a URL.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    From an object store, use `shuffle(blocks=32)`, which fetches each block once an epoch. A full
    shuffle makes a request for each record. The index takes 16 bytes a record.
    """

    def __init__(
        self, path: PathLike, *, cache: PathLike | None = None, cache_limit: int = DEFAULT_LIMIT
    ) -> None:
        library()
        crc32()
        root = location_of(path).rstrip("/") + "/"
        range_cache = RangeCache.optional(cache, cache_limit)
        manifest = _read_manifest(root)
        self._digests, self._block = manifest.digests(), manifest.block
        self._digest = self._digests[max(self._digests)]
        self._has_lengths = manifest.lengths
        names, counts, sizes = zip(*manifest.chunks, strict=True)
        # The manifest has every name and size, so a bucket need not be listed.
        version = f"cache {manifest.digest}" if is_url(root) else ""
        stats = [Stat(size, version) for size in sizes]
        paths = [root + CHUNKS + name for name in names]
        self._files = FileSet(shown(root), paths, stats, range_cache)
        is_direct = memory_maps.IS_POSSIBLE and not self.remote
        self._scattered = memory_maps.ScatteredReads(paths) if is_direct else None
        self._layout, self._firsts = RecordLayout(counts), bounds_of(self._files.sizes)
        self._reads_alone = is_direct and sum(sizes) >= _LARGE_RECORD * sum(counts)
        starts, records, digests = zip(*manifest.deliveries, strict=True)
        paths = [root + delivery_folder(start) + INDEX for start in starts]
        stats = [Stat(count * ROW.itemsize, version) for count in records]
        index = FileSet(root, paths, stats, range_cache)
        self._fetches_blocks = True
        if self.remote:
            self.read_block = self._read_block
        else:
            _check_sizes(self._files)
            _check_sizes(index)
        rows = [_read_index(index, file, expected) for file, expected in enumerate(digests)]
        self._index = np.concatenate(rows) if manifest.added else rows[0]

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self._index))
        data = self._read_alone(index) if self._reads_alone else None
        return self.__getitems__([index])[0] if data is None else decode_in_place(data)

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

    def _earlier_identities(self) -> dict[int, str]:
        """The `identity` after each delivery, by the number of records that it had then."""
        return {records: digest[:32] for records, digest in self._digests.items()}

    @property
    def lengths(self) -> Array | None:
        """The length of each record's longest sequence, or `None` if a record has no sequence."""
        return self._index["length"] if self._has_lengths else None

    def lengths_of(self, field: Any) -> Array | None:
        """The length of one field of each record, for a stage that measures only that field.

        The index holds the length of a record's longest sequence. Where the field's is another,
        every record is read once, and the result is kept with the offset indexes.
        """
        probed = self.__getitems__(np.linspace(0, len(self) - 1, _PROBED).astype(int).tolist())
        if not all(isinstance(record, dict) and field in record for record in probed):
            return self.lengths  # A map makes the field, and the stage checks its length.
        if all(_is_in_step(record, field) for record in probed):
            return self.lengths
        return derived("lengths", [self._digest, repr(field)], lambda: self._measure(field))

    def _measure(self, field: Any) -> Array:
        lengths = np.empty(len(self), np.int64)
        with progress_bar(f"Measuring {field}", len(self), "record") as bar:
            for start in range(0, len(self), self._block):
                records = self.__getitems__(range(start, min(start + self._block, len(self))))
                found = [length_of({field: record.get(field)}) for record in records]
                lengths[start : start + len(found)] = found
                bar.update(len(found))
        return lengths

    def _checksums(self) -> list[Any]:
        """None is needed, since `identity` covers every record."""
        return []

    def _read_alone(self, index: int) -> memoryview | None:
        """A checked record in new memory. On None, `_read` tries again and names the cause."""
        assert self._scattered is not None
        start = self._index.item(index - 1)[0] if index else 0
        stop, expected, _ = self._index.item(index)
        firsts = self._firsts.data  # For one number, NumPy's search is the slower.
        chunk = bisect_right(firsts, start) - 1
        data = np.empty(stop - start, np.uint8).data
        try:
            size = self._scattered.read_into(data, chunk, start - firsts[chunk])
        except OSError:
            return None
        return data if size == len(data) and crc32()(data) == expected else None

    def _ranges(self, chosen: Array) -> tuple[Array, Array, Array]:
        """Each record's chunk, its first byte there, and the byte after its last."""
        chunks = self._layout.bounds.searchsorted(chosen, "right") - 1
        stops, firsts = self._index["stop"], self._firsts[chunks]
        return chunks, stops[chosen - 1] * (chosen > 0) - firsts, stops[chosen] - firsts

    def _stored_ranges(self, indices: Array) -> Iterator[StoredRanges]:
        yield StoredRanges(self._files, *self._ranges(indices))

    def _stored_bytes(self, start: int, stop: int) -> int:
        stops = self._index["stop"]
        return int(stops[stop - 1]) - (int(stops[start - 1]) if start else 0)

    def _read(self, chosen: Array) -> list[bytes]:
        """The stored bytes of these records, each compared with its checksum."""
        ranges = self._ranges(chosen)
        expected = self._index["checksum"][chosen].tolist()
        if self._scattered:
            with contextlib.suppress(OSError):  # The ordinary read that follows names the cause.
                records = self._scattered.read(*ranges)
                if list(map(crc32(), records)) == expected:
                    return records
        records = self._files.read_ranges(*ranges)
        for index, data, checksum in zip(chosen.tolist(), records, expected, strict=True):
            if crc32()(data) != checksum:
                chunk, place = self._layout.locate(index)
                where = self._files.shown(chunk)
                raise SourceError(f"{where} is corrupt at record {place}. {_REBUILD}")
        return records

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


def _is_in_step(record: dict[Any, Any], field: Any) -> bool:
    """Whether all the record's sequences are as long as this field."""
    lengths = {length_of(value) for value in record.values() if type(value) is not bytes}
    return lengths <= {length_of({field: record[field]}), -1}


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


def _read_index(files: FileSet, file: int, expected: str) -> Array:
    """A checked index. A large local one is mapped, so it takes memory only as it is used."""
    size = files.size(file)
    is_large = not files.remote and size >= _WORTH_MAPPING
    mapped = memory_maps.try_map_path(files.location(file), size) if is_large else None
    content = mapped or (files.read(file, 0, size) if size else b"")
    stored = files.open(file) if mapped else io.BytesIO(content)
    if hashlib.file_digest(stored, "sha256").hexdigest() != expected:
        raise SourceError(f"{files.shown(file)} is corrupt. {_REBUILD}")
    return np.frombuffer(content, ROW)


def _check_sizes(files: FileSet) -> None:
    for file in range(len(files)):
        size = local.stat(files.location(file)).size
        if size != files.size(file):
            raise SourceError(
                f"{files.shown(file)} is corrupt: it has {size} bytes, and should have "
                f"{files.size(file)}. {_REBUILD}"
            )

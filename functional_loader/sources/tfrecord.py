"""TFRecord files, without TensorFlow. Both of a record's checksums are verified.

A record is stored as its length (8 bytes), the length's checksum (4), its data, and the data's
checksum (4).
"""

import io
import struct
from array import array
from collections.abc import Callable, Sequence

from functional_loader.errors import SourceError
from functional_loader.extras import require
from functional_loader.sources.storage.cache import DEFAULT_LIMIT
from functional_loader.sources.storage.compression import compression_of
from functional_loader.sources.storage.index_files import Index
from functional_loader.sources.storage.indexes import index_of
from functional_loader.sources.storage.layout import FileSource, checked_index, checked_indices
from functional_loader.sources.storage.listing import PathLike, Paths, list_files

_RECORD_LIMIT = 2**31
_HEADER = struct.Struct("<Q4s")
_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec")


class TFRecord(FileSource):
    """Uncompressed TFRecord files. A record is its bytes, of which there may be up to 2 GiB.

    The first use scans the files for their records' offsets, and caches what it finds.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    def __init__(
        self, paths: Paths, *, cache: PathLike | None = None, cache_limit: int = DEFAULT_LIMIT
    ) -> None:
        _checksummer()
        files = list_files(paths, suffixes=_SUFFIXES, cache=cache, cache_limit=cache_limit)
        index = index_of(files, "tfrecord", _scan)
        self._rows = index.rows
        super().__init__(files, index.counts)

    def __getitem__(self, index: int) -> bytes:
        return self.__getitems__([checked_index(index, len(self))])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[bytes]:
        chosen, checksum = checked_indices(indices, len(self)), _checksummer()
        files, places = self._layout.locate_all(chosen)
        starts, stops = self._rows[chosen].T
        records = []
        for row, stored in enumerate(self._files.read_ranges(files, starts, stops)):
            data = stored[_HEADER.size : -4]
            if checksum(data) != stored[-4:] or checksum(stored[:8]) != stored[8:12]:
                raise SourceError(
                    f"{self._files.shown(files[row])} is damaged: record {places[row]}, at offset "
                    f"{starts[row]}, does not match its checksum."
                )
            records.append(data)
        return records


def _checksummer() -> Callable[[bytes], bytes]:
    require("google_crc32c", "tfrecord", "sources.TFRecord")
    from google_crc32c import value as crc32c

    def checksum(data: bytes) -> bytes:
        crc: int = crc32c(data)
        return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")

    return checksum


def _scan(stream: io.BufferedReader, where: str, size: int) -> Index:
    """A row is a stored record's first byte and the byte after its end."""
    rows, start, checksum = array("q"), 0, _checksummer()
    while start < size:
        stream.seek(start)
        header = stream.read(_HEADER.size)
        if len(header) < _HEADER.size:
            raise SourceError(f"{where} is cut off in the header of the record at offset {start}.")
        length, expected = _HEADER.unpack(header)
        if checksum(header[:8]) != expected:
            raise _bad_length(header, where, start)
        stop = start + _HEADER.size + length + 4
        if stop > size:
            raise SourceError(
                f"{where} is cut off: it has {size} bytes, but the record at offset {start} "
                f"ends at {stop}."
            )
        if length > _RECORD_LIMIT:
            raise SourceError(
                f"{where}: the record at offset {start} has {length:,} bytes, "
                f"and the limit is {_RECORD_LIMIT:,}."
            )
        rows.extend((start, stop))
        start = stop
    return Index.of_file(rows, 2)


def _bad_length(header: bytes, where: str, start: int) -> SourceError:
    is_zlib = header[0] == 0x78 and int.from_bytes(header[:2], "big") % 31 == 0
    if start == 0 and (kind := "zlib" if is_zlib else compression_of(header)):
        return SourceError(
            f"{where} is compressed with {kind}, so it cannot be read by offset. Decompress it."
        )
    what = "damaged" if start else "damaged, or is not a TFRecord file"
    return SourceError(
        f"{where} is {what}: the length at offset {start} does not match its checksum."
    )

"""TFRecord files, without TensorFlow. Both of a record's checksums are verified.

A record is stored as its length (8 bytes), the length's checksum (4), its data, and the data's
checksum (4).
"""

import io
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence

from functional_loader._util.extras import require
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.adapters.description import stream_reader
from functional_loader.storage.compression import compression_of, decompressed
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.file_source import FileSource, checked_indices
from functional_loader.storage.index_format import Index
from functional_loader.storage.indexes import index_of
from functional_loader.storage.listing import PathLike
from functional_loader.storage.streaming import files_of_part

_RECORD_LIMIT = 2**31
_HEADER = struct.Struct("<Q4s")


class TFRecord(FileSource[bytes]):
    """Uncompressed TFRecord files. A record is its bytes, of which there may be up to 2 GiB.

    The first use scans the files for their records' offsets, and caches what it finds. For
    compressed files, see `read_tfrecord`.
    """

    _SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec")
    _REQUIRES = "google_crc32c", "tfrecord"

    def _open(self, files: FileSet) -> Array:
        counts, _, self._rows, _ = index_of(files, "tfrecord", _scan)
        return counts

    def __getitems__(self, indices: Sequence[int]) -> list[bytes]:
        chosen, checksum = checked_indices(indices, len(self)), _checksummer()
        (ranges,) = self._stored_ranges(chosen)
        records = []
        for row, stored in enumerate(ranges.read()):
            data = stored[_HEADER.size : -4]
            if checksum(data) != stored[-4:] or checksum(stored[:8]) != stored[8:12]:
                file, place = self._layout.locate(chosen[row])
                raise SourceError(
                    f"{self._files.shown(file)} is corrupt: record {place}, at offset "
                    f"{ranges.starts[row]}, does not match its checksum."
                )
            records.append(data)
        return records

    def _stored_ranges(self, indices: Array) -> Iterator[StoredRanges]:
        files, _ = self._layout.locate_all(indices)
        yield StoredRanges(self._files, files, *self._rows[indices].T)


def _checksummer() -> Callable[[bytes], bytes]:
    """The format's checksum function: a CRC-32C, rotated and shifted by a constant."""
    require("google_crc32c", "tfrecord", "sources.TFRecord")
    from google_crc32c import value as crc32c

    def checksum(data: bytes) -> bytes:
        crc: int = crc32c(data)
        return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")

    return checksum


@stream_reader(TFRecord._SUFFIXES)
def read_tfrecord(path: PathLike) -> Iterator[bytes]:
    """Yields the records of a file, for `fl.stream(paths, read_tfrecord)`.

    The file may be compressed with gzip, as TFX writes it, or in the other ways of `read_tar`.
    """
    files, checksum = files_of_part(path, TFRecord._SUFFIXES), _checksummer()
    for file in range(len(files)):
        where, start = files.shown(file), 0
        with decompressed(files, file, _compression_of) as stream:
            while header := stream.read(_HEADER.size):
                length = _length(header, where, start, checksum)
                _check_limit(length, where, start)
                data, expected = stream.read(length), stream.read(4)
                if checksum(data) != expected:
                    fault = "is truncated" if len(expected) < 4 else "does not match its checksum"
                    raise SourceError(f"{where}: the record at offset {start} {fault}.")
                yield data
                start += _HEADER.size + length + 4


def _compression_of(head: bytes) -> str | None:
    """The first record's length can look like a magic number, so its checksum decides."""
    is_plain = _checksummer()(head[:8]) == head[8 : _HEADER.size]
    return None if is_plain else compression_of(head)


def _scan(stream: io.BufferedReader, where: str, size: int) -> Index:
    """A row is a stored record's first byte and the byte after its end."""
    rows, start, checksum = array("q"), 0, _checksummer()
    while start < size:
        stream.seek(start)
        length = _length(stream.read(_HEADER.size), where, start, checksum)
        stop = start + _HEADER.size + length + 4
        if stop > size:
            raise SourceError(
                f"{where} is truncated: it has {size} bytes, but the record at offset {start} "
                f"ends at {stop}."
            )
        _check_limit(length, where, start)
        rows.extend((start, stop))
        start = stop
    return Index.of_file(rows, 2)


def _length(header: bytes, where: str, start: int, checksum: Callable[[bytes], bytes]) -> int:
    if len(header) < _HEADER.size:
        raise SourceError(f"{where} is truncated in the header of the record at offset {start}.")
    length, expected = _HEADER.unpack(header)
    if checksum(header[:8]) != expected:
        raise _bad_length(header, where, start)
    return int(length)


def _check_limit(length: int, where: str, start: int) -> None:
    if length > _RECORD_LIMIT:
        raise SourceError(
            f"{where}: the record at offset {start} has {length:,} bytes, "
            f"and the limit is {_RECORD_LIMIT:,}."
        )


def _bad_length(header: bytes, where: str, start: int) -> SourceError:
    is_zlib = header[0] == 0x78 and int.from_bytes(header[:2], "big") % 31 == 0
    kind = "zlib" if is_zlib else compression_of(header)
    if start == 0 and kind:
        can_stream = kind not in ("zlib", "zip")
        stream = ", or use fl.stream(paths, sources.read_tfrecord)" if can_stream else ""
        return SourceError(
            f"{where} is compressed with {kind}, so it cannot be read by offset. "
            f"Decompress it{stream}."
        )
    what = "corrupt" if start else "corrupt, or is not a TFRecord file"
    return SourceError(
        f"{where} is {what}: the length at offset {start} does not match its checksum."
    )

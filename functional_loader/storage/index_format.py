"""The stored form of an index, which docs/stored-files.md specifies.

A file is renamed into place and has a checksum. Its stamp is a digest of the data files' versions.
A file that is out of date, corrupt or of another version counts as missing, and the data is
scanned again.
"""

import mmap
import struct
import zlib
from array import array
from typing import NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.storage import local, memory_maps

VERSION = 1
_MAGIC = b"FLINDEX\0"
_HEADER = struct.Struct("<8sII32s")  # Magic, version, checksum of the rest of the file, stamp.
_SHAPE = struct.Struct("<4Q")  # Files, records, columns, bytes of notes.
_WORTH_MAPPING = 2**20


class Index(NamedTuple):
    """A row of integers for each record, and notes that the rows may point into.

    Attributes:
        counts: Each file's number of records.
        note_sizes: Each file's share of `notes`.
    """

    counts: Array
    note_sizes: Array
    rows: Array
    notes: Array

    @staticmethod
    def of_file(rows: "array[int]", columns: int, notes: bytes | bytearray = b"") -> "Index":
        table = np.frombuffer(rows, np.int64).reshape(-1, columns)
        sizes = np.array([len(table), len(notes)], np.int64)
        return Index(sizes[:1], sizes[1:], table, np.frombuffer(notes, np.uint8))


def stored(stamp: bytes, index: Index) -> list[memoryview]:
    """The stored form, as buffers to write in turn. The rows are not copied."""
    shape = _SHAPE.pack(len(index.counts), *index.rows.shape, len(index.notes))
    integers = [np.ascontiguousarray(part, "<i8").reshape(-1).data for part in index[:3]]
    parts = [memoryview(shape), *integers, index.notes.data]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [memoryview(_HEADER.pack(_MAGIC, VERSION, checksum, stamp)), *parts]


def write(path: str, stamp: bytes, index: Index, private: bool) -> None:
    with local.writing(path, private=private) as file:
        file.writelines(stored(stamp, index))


def read(path: str, stamp: bytes, mapped: bool) -> Index | None:
    """The index at `path`, if it has this stamp. A mapped one takes memory only as it is used."""
    try:
        with open(path, "rb") as file:
            magic, version, expected, found = _HEADER.unpack(file.read(_HEADER.size))
            if (magic, version, found) != (_MAGIC, VERSION, stamp):
                return None
            checksum = 0
            while data := file.read(2**18):
                checksum = zlib.crc32(data, checksum)
            if checksum != expected:
                return None
            large = mapped and file.tell() >= _WORTH_MAPPING
            file.seek(0)
            content = (memory_maps.try_map(file) if large else None) or file.read()
        return parse(content)
    except (OSError, ValueError, struct.error):
        return None


def parse(content: bytes | mmap.mmap) -> Index:
    """An index over its stored form, which must have passed a checksum."""
    files, records, columns, notes = _SHAPE.unpack_from(content, _HEADER.size)
    body = np.frombuffer(content, np.uint8, offset=_HEADER.size + _SHAPE.size)
    integers = body[: len(body) - notes].view("<i8")
    rows = integers[2 * files :].reshape(records, columns)
    return Index(integers[:files], integers[files : 2 * files], rows, body[len(body) - notes :])

"""Lets ArrayRecord's reader, which opens only paths, read a remote file by range.

The reader is given a sparse temporary file of the same size. It holds the footer while the reader
opens and then only the chunks being read. The library verifies every checksum as it would locally.
"""

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader.extras import require
from functional_loader.sources.formats.varints import varint
from functional_loader.sources.storage.file_set import FileSet

# The container is Riegeli: a header interrupts the data at the start of each block.
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 2**16, 24, 40
_OFFSET, _COUNT = 1, 3  # Fields of the postscript and of the footer's entry for a chunk.
_CODECS = {ord("z"): "zstd", ord("b"): "brotli", ord("s"): "snappy"}


class Mirror:
    """The index of one remote file. `open_reader` opens a path with the library.

    Attributes:
        reader: The library's reader. It can read records only within `holding`.
        group: The number of records in the first chunk, and in every other but the last.
    """

    def __init__(self, files: FileSet, file: int, open_reader: Callable[[str], Any]) -> None:
        self._size, self._lock = files.size(file), threading.Lock()
        start = max(self._size - 2 * _BLOCK, 0)
        tail = files.read(file, start, self._size)
        footer = _field(next(_records(_chunk(tail[-_BLOCK:], 0))), _OFFSET)
        if footer < start:
            start, tail = footer, files.read(file, footer, start) + tail
        self._descriptor, path = tempfile.mkstemp(prefix="functional-loader-")
        weakref.finalize(self, os.close, self._descriptor)
        try:
            self._write([start], [tail])
            self.reader = open_reader(path)
        finally:
            os.unlink(path)
            os.ftruncate(self._descriptor, 0)
        _, *entries = _records(_chunk(tail[footer - start :], footer))  # The reader has checked it.
        self._bounds = np.array([*(_field(entry, _OFFSET) for entry in entries), footer], np.int64)
        self.group = _field(entries[0], _COUNT) if entries else 1

    @contextlib.contextmanager
    def holding(self, files: FileSet, file: int, chunks: Sequence[int]) -> Iterator[None]:
        """Lets `reader` read these chunks, and keeps other threads from it."""
        numbers = np.array(chunks)
        starts, stops = self._bounds[numbers].tolist(), self._bounds[numbers + 1].tolist()
        fetched = files.read_ranges([file] * len(starts), starts, stops)
        with self._lock:
            try:
                self._write(starts, fetched)
                yield
            finally:
                os.ftruncate(self._descriptor, 0)

    def _write(self, starts: Sequence[int], parts: Sequence[bytes]) -> None:
        os.ftruncate(self._descriptor, self._size)
        with open(self._descriptor, "wb", closefd=False) as file:
            for start, part in zip(starts, parts, strict=True):
                file.seek(start)
                file.write(part)


def _chunk(data: bytes, position: int) -> bytes:
    """The body of the chunk that begins `data`, which lies at `position` in the file."""
    first = -position % _BLOCK
    blocks = (data[at + _BLOCK_HEADER : at + _BLOCK] for at in range(first, len(data), _BLOCK))
    data = data[:first] + b"".join(blocks)
    if data[24:25] != b"r":
        raise ValueError("it does not end with an index of its records")
    return data[_CHUNK_HEADER : _CHUNK_HEADER + int.from_bytes(data[8:16], "little")]


def _records(chunk: bytes) -> Iterator[bytes]:
    length, at = varint(chunk, 1)
    sizes = _decompressed(chunk[0], chunk[at : at + length])
    values = _decompressed(chunk[0], chunk[at + length :])
    at = start = 0
    while at < len(sizes):
        size, at = varint(sizes, at)
        yield values[start : start + size]
        start += size


def _field(message: bytes, number: int) -> int:
    """A field of a protocol buffer that holds only integers."""
    at = 0
    while True:
        tag, at = varint(message, at)
        value, at = varint(message, at)
        if tag == number << 3:
            return value


def _decompressed(codec: int, data: bytes) -> bytes:
    if not codec:
        return data
    library = require("cramjam", "array-record", "sources.ArrayRecord with a URL")
    module = getattr(library, _CODECS[codec])
    return bytes(getattr(module, "decompress_raw", module.decompress)(data[varint(data, 0)[1] :]))

"""ArrayRecord files, read by their own library, which verifies each chunk's checksums.

That library opens only local paths. For a remote file it is given a `Mirror`: a sparse temporary
file of the same size, which holds only the bytes that it is about to read.
"""

import contextlib
import os
import re
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from functional_loader._util.extras import require
from functional_loader._util.lru import Recent
from functional_loader._util.pickling import SharedList
from functional_loader._util.tensors import Array
from functional_loader.storage import local, memory_maps, recording
from functional_loader.storage.block_reads import as_blocks, blaming, gather, overlaps, survey
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.file_source import FileSource
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.locations import is_url

# The container is Riegeli: a header interrupts the data at the start of each block.
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 2**16, 24, 40
_OFFSET, _COUNT = 1, 3  # Fields of the postscript and of the footer's entry for a chunk.
_CODECS = {ord("z"): "zstd", ord("b"): "brotli", ord("s"): "snappy"}


_MODULE = "array_record.python.array_record_module"
# Readers stay open, since loading a file's index is slow. Each takes one or two descriptors.
_DESCRIPTORS = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
_readers: Recent[Any] = Recent(_DESCRIPTORS // 16 + 1 if 0 < _DESCRIPTORS < 2**14 else 1024)


class ArrayRecord(FileSource[bytes]):
    """The records of ArrayRecord files, as bytes.

    A block is a group of records that were compressed together, or a whole file if all files were
    written with `group_size:1`.

    A process keeps up to 1,024 files open, or a sixteenth of its limit on descriptors. For more
    files than that, raise `ulimit -n` or use `shuffle(blocks=)`.
    """

    _SUFFIXES = (".array_record", ".arrayrecord", ".array-record")
    _REQUIRES = _MODULE, "array-record"

    def _open(self, files: FileSet) -> Sequence[int]:
        counts, groups = zip(*survey(files, _contents), strict=True)
        self._groups = np.array(groups, np.int64)
        self._grouped = bool((self._groups > 1).any())
        if self._grouped:
            self.read_block = self._read_block
        return counts

    def __getitems__(self, indices: Sequence[int]) -> list[bytes]:
        return gather(self._layout, indices, self._read, concurrently if self.remote else map)

    def _stored_ranges(self, indices: Array) -> Iterator[StoredRanges]:
        """The records' chunks. Only for ungrouped files, in which each record is a chunk."""
        files, places = self._layout.locate_all(indices)
        starts, stops = np.zeros_like(places), np.zeros_like(places)
        distinct = np.unique(files).tolist()
        readers = concurrently(partial(_reader, self._files), distinct)
        for file, reader in zip(distinct, readers, strict=True):
            if isinstance(reader, Mirror):
                own = files == file
                starts[own], stops[own] = reader.ranges_of(places[own])
        yield StoredRanges(self._files, files, starts, stops)

    @property
    def blocks(self) -> Array | int:
        """The number of records in each block."""
        if not self._grouped:
            return super().blocks
        counts, groups = self._layout.counts, self._groups
        if (groups == groups[0]).all() and not (counts[:-1] % groups[0]).any():
            return int(groups[0])
        pairs = zip(counts, groups, strict=True)
        sizes = [np.diff(np.arange(0, count, group), append=count) for count, group in pairs]
        return as_blocks(np.concatenate(sizes))

    def _read_block(self, start: int, stop: int) -> SharedList:
        records = []
        for file, first, last in overlaps(self._layout, start, stop):
            records += self._read(file, range(first, last))
        return SharedList(records)

    def _read(self, file: int, places: Sequence[int]) -> list[bytes]:
        """The records at these places in one file, with one call of the library for each chunk."""
        files, group = self._files, int(self._groups[file])
        chunks = defaultdict(list)
        for place in places:
            chunks[place // group].append(place)
        with blaming(lambda: f"{files.shown(file)} cannot be opened again"):
            reader = _reader(files, file)
        reading: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if isinstance(reader, Mirror):
            reader, reading = reader.reader, reader.holding(files, file, sorted(chunks))
        else:
            memory_maps.check_mapped(files.location(file), files.stat(file))
        found: dict[int, bytes] = {}
        with reading, blaming(lambda: f"{files.shown(file)} is corrupt at record {some[0]}"):
            # Given several chunks at once, the library hands them to its threads, which is slower.
            for some in chunks.values():
                records = reader.read(some) if len(some) > 1 else reader.read(some[0], some[0] + 1)
                found.update(zip(some, records, strict=True))
        return [found[place] for place in places]


def _open_path(path: str) -> Any:
    try:  # The library's own errors do not tell a file that it cannot open from a corrupt one.
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        raise local.unreadable(path, error) from error
    options = "readahead_buffer_size:0,max_parallelism:0"
    library = require(_MODULE, "array-record", "sources.ArrayRecord")
    reader = library.ArrayRecordReader(path, options, file_reader_buffer_size=2**15)
    if not reader.ok():  # It raises nothing, and would report no records.
        raise ValueError("the index at its end cannot be read")
    return reader


def _reader(files: FileSet, file: int) -> Any:
    """This process's open reader for a local file, or its `Mirror` for a remote one."""
    path = files.location(file)
    make = partial(Mirror, files, file, _open_path) if is_url(path) else partial(_open_path, path)
    if recording.being_written():  # An open reader would hide from the manifest what it has read.
        return make()
    # A forked child must not share a reader's descriptors, or a mirror's file, with its parent.
    return _readers.get((path, files.stat(file), os.getpid()), make)


def _contents(files: FileSet, file: int) -> tuple[int, int]:
    """A file's number of records, and how many of them make a group."""
    with blaming(lambda: f"{files.shown(file)} is truncated, corrupt or not an ArrayRecord file"):
        opened = _reader(files, file)
        if isinstance(opened, Mirror):
            return opened.reader.num_records(), opened.group
        noted = re.search(r"group_size:(\d+)", opened.writer_options_string() or "")
        group = int(noted[1]) if noted else Mirror(files, file, _open_path).group
        return opened.num_records(), group


class Mirror:
    """A sparse local copy of one remote file, which `open_reader` opens with the library.

    The copy holds the file's footer while the reader opens, and later only the chunks being read.

    Attributes:
        reader: The library's reader. It can read records only within `holding`.
        group: The number of records in the first chunk, and in every other but the last.
    """

    def __init__(self, files: FileSet, file: int, open_reader: Callable[[str], Any]) -> None:
        self._size, self._lock = files.size(file), threading.Lock()
        start = max(self._size - 2 * _BLOCK, 0)
        tail = files.read(file, start, self._size)
        postscript = next(_records(_chunk(tail[-_BLOCK:], 0)))
        footer = _field(postscript, _OFFSET)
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
        chunk_starts = [_field(entry, _OFFSET) for entry in entries]
        self._bounds = np.array([*chunk_starts, footer], np.int64)
        self.group = _field(entries[0], _COUNT) if entries else 1

    def ranges_of(self, chunks: Array) -> tuple[Array, Array]:
        """The first byte of each of these chunks, and the byte after its last."""
        return self._bounds[chunks], self._bounds[chunks + 1]

    @contextlib.contextmanager
    def holding(self, files: FileSet, file: int, chunks: Sequence[int]) -> Iterator[None]:
        """Lets `reader` read these chunks, and keeps other threads from it."""
        starts, stops = (each.tolist() for each in self.ranges_of(np.array(chunks)))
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
    """The records in a chunk's body: a codec, the compressed sizes, and the compressed values."""
    length, at = _varint(chunk, 1)
    sizes = _decompressed(chunk[0], chunk[at : at + length])
    values = _decompressed(chunk[0], chunk[at + length :])
    at = start = 0
    while at < len(sizes):
        size, at = _varint(sizes, at)
        yield values[start : start + size]
        start += size


def _field(message: bytes, number: int) -> int:
    """A field of a protocol buffer that holds only integers."""
    at = 0
    while True:
        tag, at = _varint(message, at)
        value, at = _varint(message, at)
        if tag == number << 3:
            return value


def _decompressed(codec: int, data: bytes) -> bytes:
    if not codec:
        return data
    library = require("cramjam", "array-record", "sources.ArrayRecord with a URL")
    module = getattr(library, _CODECS[codec])
    decompress = getattr(module, "decompress_raw", module.decompress)  # Snappy is not framed.
    _, start = _varint(data, 0)  # The decompressed size comes first.
    return bytes(decompress(data[start:]))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The integer that starts at `at`, and where it ends. Each byte has 7 bits, lowest first."""
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("an integer has no end")

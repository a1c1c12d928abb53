"""ArrayRecord files, read by their own library, which verifies each chunk's checksums."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from functional_loader.extras import require
from functional_loader.pickled import SharedList
from functional_loader.sources.formats.array_record_mirror import Mirror
from functional_loader.sources.storage import local, maps, recording, remote
from functional_loader.sources.storage.block_reads import as_blocks, blaming, gather, pieces, survey
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.layout import FileSource
from functional_loader.sources.storage.locations import is_url
from functional_loader.sources.storage.recent import Recent
from functional_loader.tensors import Array

_MODULE = "array_record.python.array_record_module"
# Readers stay open, since loading a file's index is slow. Each takes one or two descriptors.
_DESCRIPTORS = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 512
_readers: Recent[Any] = Recent(_DESCRIPTORS // 16 + 1 if 0 < _DESCRIPTORS < 2**14 else 1024)


class ArrayRecord(FileSource[bytes]):
    """The records of ArrayRecord files, as bytes.

    A block is a group of records that were compressed together, or a whole file if all files were
    written with `group_size:1`.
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
        return gather(
            self._layout, indices, self._read, remote.concurrently if self.remote else map
        )

    @property
    def blocks(self) -> Array | int:
        """The number of records in each block."""
        if not self._grouped:
            return super().blocks
        counts, groups = self._layout.counts, self._groups
        if (groups == groups[0]).all() and not (counts[:-1] % groups[0]).any():
            return int(groups[0])
        sizes = [np.diff(np.r_[0:n:group, n]) for n, group in zip(counts, groups, strict=True)]
        return as_blocks(np.concatenate(sizes))

    def _read_block(self, start: int, stop: int) -> SharedList:
        records = []
        for file, first, last in pieces(self._layout, start, stop):
            records += self._read(file, range(first, last))
        return SharedList(records)

    def _read(self, file: int, places: Sequence[int]) -> list[bytes]:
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
            maps.check_mapped(files.location(file), files.stat(file))
        found: dict[int, bytes] = {}
        with reading, blaming(lambda: f"{files.shown(file)} is damaged at record {some[0]}"):
            # Given several chunks at once, the library hands them to its threads, which is slower.
            for some in chunks.values():
                records = reader.read(some) if len(some) > 1 else reader.read(some[0], some[0] + 1)
                found.update(zip(some, records, strict=True))
        return [found[place] for place in places]


def _open_path(path: str) -> Any:
    try:  # The library's own errors do not tell a file that it cannot open from a damaged one.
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
    path = files.location(file)
    make = partial(Mirror, files, file, _open_path) if is_url(path) else partial(_open_path, path)
    if recording.being_written():  # An open reader would hide from the manifest what it has read.
        return make()
    # A forked child must not share a reader's descriptors, or a mirror's file, with its parent.
    return _readers.get((path, files.stat(file), os.getpid()), make)


def _contents(files: FileSet, file: int) -> tuple[int, int]:
    """A file's number of records, and how many of them make a group."""
    with blaming(lambda: f"{files.shown(file)} is cut off, damaged or not an ArrayRecord file"):
        opened = _reader(files, file)
        if isinstance(opened, Mirror):
            return opened.reader.num_records(), opened.group
        noted = re.search(r"group_size:(\d+)", opened.writer_options_string() or "")
        group = int(noted[1]) if noted else Mirror(files, file, _open_path).group
        return opened.num_records(), group

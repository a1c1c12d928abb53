"""Megatron's and fairseq's token data: a `.bin` file of tokens, and an `.idx` file of documents.

An index has a header (magic, version, type code, number of sequences, number of document bounds)
and three tables: each sequence's length as int32, each sequence's byte offset as int64, and each
document's first sequence as int64, ending with their total. fairseq's has neither the last number
nor the last table. As the source opens, each index is checked against itself and its `.bin` file.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.storage import listing
from functional_loader.storage.doubts import AllowedPath, allowed_for
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.file_source import FileSource, checked_indices
from functional_loader.storage.globs import is_glob
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.listing import PathLike, Paths, with_ending
from functional_loader.storage.locations import is_http
from functional_loader.storage.range_cache import DEFAULT_LIMIT

_HEADER = struct.Struct("<9sQBQ")
_MAGIC, _OLD_MAGIC = b"MMIDIDX\x00\x00", b"TNTIDX\x00\x00"
# Megatron's versions disagree about 6 and 7, its floats. Codes 9 and 10 are fairseq's.
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


_EXTENSION = r"(\.bin|\.idx)?"


class Documents(FileSource[Array]):
    """The documents of Megatron or fairseq `.bin` and `.idx` pairs. A record is a 1-D array.

    A document that was stored as several sentences comes whole.

    Args:
        prefix: The path or URL of a pair, without its extension or with either one. Or a glob of
            such paths, a folder, or a list of any of these.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    fairseq marks no documents, so there a record is a sentence. A folder's URL must end with `/`.
    """

    def __init__(
        self, prefix: Paths, *, cache: PathLike | None = None, cache_limit: int = DEFAULT_LIMIT
    ) -> None:
        pairs = [pair for entry in listing.entries_of(prefix) for pair in _pairs(entry)]
        paths = [with_ending(pair, _EXTENSION, end) for pair in pairs for end in (".bin", ".idx")]
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> list[int]:
        """Each `.bin` file is followed by its `.idx` file, which has no records."""
        each = concurrently if files.remote else map
        indexes = each(lambda file: _read_index(files, file, file + 1), range(0, len(files), 2))
        types, bounds = zip(*indexes, strict=True)
        for pair, dtype in enumerate(types):
            if dtype != types[0]:
                raise SourceError(
                    f"{files.shown(2 * pair)} holds {dtype} tokens, but {files.shown(0)} holds "
                    f"{types[0]}. Read them apart, and join them with fl.concat or fl.mix."
                )
        # Tokens are counted through all the pairs, so that one array bounds every document.
        self._stored, self._firsts = types[0], bounds_of(np.array([some[-1] for some in bounds]))
        shifted = [some[:-1] + first for some, first in zip(bounds, self._firsts, strict=False)]
        self._bounds = np.concatenate([*shifted, self._firsts[-1:]])
        return [count for some in bounds for count in (len(some) - 1, 0)]

    def __getitems__(self, indices: Sequence[int] | Array) -> list[Array]:
        (ranges,) = self._stored_ranges(indices)
        return [np.frombuffer(data, self._stored).copy() for data in ranges.read()]

    def _stored_ranges(self, indices: Sequence[int] | Array) -> Iterator[StoredRanges]:
        chosen, width = checked_indices(indices, len(self)), self._stored.itemsize
        files, _ = self._layout.locate_all(chosen)
        first_of_pair = self._firsts[files // 2]
        starts = (self._bounds[chosen] - first_of_pair) * width
        stops = (self._bounds[chosen + 1] - first_of_pair) * width
        yield StoredRanges(self._files, files, starts, stops)

    @property
    def lengths(self) -> Array:
        """The number of tokens in each document."""
        return np.diff(self._bounds)


def _pairs(entry: listing.Entry) -> list[str]:
    """The prefix, or a file, of each pair that an entry names."""
    location = entry.location
    data = with_ending(location, _EXTENSION, ".bin")
    if os.path.isfile(data) or is_http(location):
        return [location]
    if os.path.isdir(location) or location.endswith(("/", "**")):
        data = location.removesuffix("**").rstrip("/") + "/**/*.bin"
    if not is_glob(data):
        return [location]
    return listing.find(AllowedPath(data, allowed_for(entry.given)), (".bin",)).locations


def stated_type(head: bytes) -> np.dtype[Any] | None:
    """The tokens' type, if these are the first bytes of an index, even of the older kind."""
    if not head.startswith((_MAGIC, _OLD_MAGIC)):
        return None
    code = head[17:18] if head.startswith(_MAGIC) else head[16:17]
    return np.dtype(TYPES[code[0]]) if code and code[0] in TYPES else None


def _read_index(files: FileSet, data: int, index: int) -> tuple[np.dtype[Any], Array]:
    """The tokens' type, and each document's first token followed by the total."""
    where, size = files.shown(index), files.size(index)
    header = files.read(index, 0, min(size, _HEADER.size + 8))
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        is_old = header.startswith(_OLD_MAGIC)
        advice = " Write it again with --dataset-impl mmap." if is_old else ""
        raise SourceError(f"{where} is not a Megatron index: it has no MMIDIDX header.{advice}")
    _, version, code, sequences = _HEADER.unpack_from(header)
    is_fairseq = size == _HEADER.size + 12 * sequences
    documents = 0 if is_fairseq else int.from_bytes(header[_HEADER.size :], "little")
    start = _HEADER.size if is_fairseq else _HEADER.size + 8
    if version != 1:
        raise SourceError(f"{where} is a Megatron index of version {version}; only 1 is known.")
    if code not in TYPES:
        raise SourceError(f"{where} has the type code {code}, which is not an integer type's.")
    dtype, end = np.dtype(TYPES[code]), start + 12 * sequences + 8 * documents
    if size not in (end, end + sequences):  # Multimodal data adds a byte for each sequence.
        raise SourceError(
            f"{where} is truncated or corrupt: it has {size} bytes, and its header says {end}."
        )
    tables = files.read(index, start, end)
    lengths = np.frombuffer(tables, "<i4", sequences)
    offsets = np.frombuffer(tables, "<i8", sequences, 4 * sequences)
    firsts = np.frombuffer(tables, "<i8", documents, 12 * sequences)
    bounds = bounds_of(lengths)
    wrong = (lengths < 0) | (offsets != bounds[:-1] * dtype.itemsize)
    if wrong.any():
        raise SourceError(
            f"{where} is corrupt: the length and offset of sequence {wrong.argmax()} do not fit "
            "the sequences before it."
        )
    if is_fairseq or (documents == 1 and not firsts[0]):  # With no marks, a sequence is a document.
        firsts = np.arange(sequences + 1)
    if not len(firsts) or firsts[0] or firsts[-1] != sequences or (firsts[1:] < firsts[:-1]).any():
        raise SourceError(
            f"{where} is corrupt: its documents do not run from sequence 0 to {sequences} in order."
        )
    expected = int(bounds[-1]) * dtype.itemsize
    if expected != files.size(data):
        raise SourceError(
            f"{files.shown(data)} has {files.size(data)} bytes, but {where} describes {expected}. "
            "It is truncated, or the two are not a pair."
        )
    return dtype, bounds[firsts]

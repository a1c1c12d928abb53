"""Megatron's indexed token data. The index is checked in full as the source opens.

An `.idx` file is a header (magic, version, type code, number of sequences, number of document
bounds) and three tables: each sequence's length as int32, each sequence's byte offset in the
`.bin` file as int64, and each document's first sequence as int64, ending with their total.
"""

import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from functional_loader.errors import SourceError
from functional_loader.sources.storage.cache import DEFAULT_LIMIT
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.layout import FileSource, checked_indices
from functional_loader.sources.storage.listing import PathLike, location_of
from functional_loader.sources.storage.locations import is_http
from functional_loader.sources.storage.strings import bounds_of
from functional_loader.tensors import Array

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\x00\x00"
# Megatron's versions disagree about 6 and 7, its floats. Code 9 is GPT-NeoX's and fairseq's.
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}
_BIN, _IDX = 0, 1


class Documents(FileSource[Array]):
    """The documents of a Megatron `.bin` and `.idx` pair. A record is a 1-D array of tokens.

    A document that was stored as several sentences comes whole.

    Args:
        prefix: The path or URL of the pair, without its extension or with either one.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    def __init__(
        self, prefix: PathLike, *, cache: PathLike | None = None, cache_limit: int = DEFAULT_LIMIT
    ) -> None:
        location = location_of(prefix)
        path, mark, query = location.partition("?") if is_http(location) else (location, "", "")
        stem = re.sub(r"\.(bin|idx)$", "", path)
        pair = [f"{stem}.{extension}{mark}{query}" for extension in ("bin", "idx")]
        super().__init__(pair, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> list[int]:
        if len(files) != 2:
            raise SourceError(
                f"Documents reads one pair, but the prefix names {len(files)} files in "
                f"{files.root}. Join several pairs with fl.concat or fl.mix."
            )
        self._stored, self._bounds = _read_index(files)
        return [len(self._bounds) - 1, 0]

    def __getitems__(self, indices: Sequence[int] | Array) -> list[Array]:
        chosen, width = checked_indices(indices, len(self)), self._stored.itemsize
        starts, stops = self._bounds[chosen] * width, self._bounds[chosen + 1] * width
        pieces = self._files.read_ranges([_BIN] * len(chosen), starts, stops)
        return [np.frombuffer(piece, self._stored).copy() for piece in pieces]

    @property
    def lengths(self) -> Array:
        """The number of tokens in each document."""
        return np.diff(self._bounds)


def _read_index(files: FileSet) -> tuple[np.dtype[Any], Array]:
    """The tokens' type, and each document's first token followed by the total."""
    where, size = files.shown(_IDX), files.size(_IDX)
    header = files.read(_IDX, 0, min(size, _HEADER.size))
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise SourceError(f"{where} is not a Megatron index: it has no MMIDIDX header.")
    _, version, code, sequences, documents = _HEADER.unpack(header)
    if version != 1:
        raise SourceError(f"{where} is a Megatron index of version {version}; only 1 is known.")
    if code not in _TYPES:
        raise SourceError(f"{where} has the type code {code}, which is not an integer type's.")
    dtype, end = np.dtype(_TYPES[code]), _HEADER.size + 12 * sequences + 8 * documents
    if size not in (end, end + sequences):  # Multimodal data adds a byte for each sequence.
        raise SourceError(
            f"{where} is cut off or damaged: it has {size} bytes, and its header says {end}."
        )
    tables = files.read(_IDX, _HEADER.size, end)
    lengths = np.frombuffer(tables, "<i4", sequences)
    offsets = np.frombuffer(tables, "<i8", sequences, 4 * sequences)
    firsts = np.frombuffer(tables, "<i8", documents, 12 * sequences)
    bounds = bounds_of(lengths)
    if (wrong := (lengths < 0) | (offsets != bounds[:-1] * dtype.itemsize)).any():
        raise SourceError(
            f"{where} is damaged: the length and offset of sequence {wrong.argmax()} do not fit "
            "the sequences before it."
        )
    if documents == 1 and firsts[0] == 0:  # The writer marked no documents: each sequence is one.
        firsts = np.arange(sequences + 1)
    if not documents or firsts[0] or firsts[-1] != sequences or (firsts[1:] < firsts[:-1]).any():
        raise SourceError(
            f"{where} is damaged: its documents do not run from sequence 0 to {sequences} in order."
        )
    if (expected := int(bounds[-1]) * dtype.itemsize) != files.size(_BIN):
        raise SourceError(
            f"{files.shown(_BIN)} has {files.size(_BIN)} bytes, but {where} describes {expected}. "
            "It is cut off, or the two are not a pair."
        )
    return dtype, bounds[firsts]

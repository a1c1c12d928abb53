"""Megatron's and fairseq's indexed token data. Each index is checked as the source opens."""

import os
from collections.abc import Sequence

import numpy as np

from functional_loader.errors import SourceError
from functional_loader.sources.formats.megatron import read_index
from functional_loader.sources.storage import listing, remote
from functional_loader.sources.storage.cache import DEFAULT_LIMIT
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.globs import is_glob
from functional_loader.sources.storage.layout import FileSource, checked_indices
from functional_loader.sources.storage.listing import PathLike, Paths, with_ending
from functional_loader.sources.storage.locations import is_http
from functional_loader.sources.storage.strings import bounds_of
from functional_loader.tensors import Array

_EXTENSION = r"(\.bin|\.idx)?"


class Documents(FileSource[Array]):
    """The documents of Megatron or fairseq `.bin` and `.idx` pairs. A record is a 1-D array.

    A document that was stored as several sentences comes whole.

    Args:
        prefix: The path or URL of a pair, without its extension or with either one. Or a glob of
            such paths, a folder, or a list of any of these.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    def __init__(
        self, prefix: Paths, *, cache: PathLike | None = None, cache_limit: int = DEFAULT_LIMIT
    ) -> None:
        pairs = [pair for entry, _ in listing.entries_of(prefix) for pair in _pairs(entry)]
        paths = [with_ending(pair, _EXTENSION, end) for pair in pairs for end in (".bin", ".idx")]
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> list[int]:
        """Each `.bin` file is followed by its `.idx` file, which has no records."""
        each = remote.concurrently if files.remote else map
        indexes = each(lambda file: read_index(files, file, file + 1), range(0, len(files), 2))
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
        chosen, width = checked_indices(indices, len(self)), self._stored.itemsize
        files, _ = self._layout.locate_all(chosen)
        starts, stops = (self._bounds[[chosen, chosen + 1]] - self._firsts[files // 2]) * width
        pieces = self._files.read_ranges(files, starts, stops)
        return [np.frombuffer(piece, self._stored).copy() for piece in pieces]

    @property
    def lengths(self) -> Array:
        """The number of tokens in each document."""
        return np.diff(self._bounds)


def _pairs(entry: str) -> list[str]:
    """The prefix, or a file, of each pair that an entry names."""
    data = with_ending(entry, _EXTENSION, ".bin")
    if os.path.isfile(data) or is_http(entry):
        return [entry]
    if os.path.isdir(entry) or entry.endswith(("/", "**")):
        data = entry.removesuffix("**").rstrip("/") + "/**/*.bin"
    return listing.find(data, (".bin",)).locations if is_glob(data) else [entry]

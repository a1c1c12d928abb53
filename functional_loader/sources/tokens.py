"""Windows of flat token files. A window never spans two files, and a batch is one gather."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.formats.token_files import inspect
from functional_loader.sources.storage import maps
from functional_loader.sources.storage.block_reads import survey
from functional_loader.sources.storage.cache import DEFAULT_LIMIT
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.layout import FileSource, checked_indices
from functional_loader.sources.storage.listing import PathLike, Paths
from functional_loader.sources.storage.locations import Stat
from functional_loader.tensors import Array

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# With more files a batch takes few rows from each, and a gather is no faster than ranged reads.
_MOST_MAPPED = 8


class Tokens(FileSource[Array]):
    """Windows of `length` tokens from flat files. A record is a 1-D array.

    The tokens after a file's last whole window are left out.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        length: The number of tokens in a window.
        dtype: The tokens' integer type. Needed unless a header, or an index beside the file,
            states it.
        stride: The distance between the starts of windows; `length` by default.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    _SUFFIXES = (".bin", ".npy", ".ds")

    def __init__(
        self,
        paths: Paths,
        length: int,
        dtype: "DTypeLike | None" = None,
        stride: int | None = None,
        *,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        self._length = _positive("length", length)
        self._stride = self._length if stride is None else _positive("stride", stride)
        self._given = None if dtype is None else _integer_type(dtype)
        self._mapped: dict[int, tuple[str, Stat, Array]] = {}
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> Array:
        found = survey(files, partial(inspect, given=self._given))
        types, starts, is_npy = zip(*found, strict=True)
        self._stored = _common_type(files, types, self._given)
        self._starts: Array = np.array(starts, np.int64)
        self._headers = self._starts[(self._starts > 0) & ~np.array(is_npy)]
        tokens = (files.sizes - self._starts) // self._stored.itemsize
        if tokens.max() < self._length:
            raise SourceError(
                f"No file holds a window of {self._length} tokens: the longest, "
                f"{files.shown(int(tokens.argmax()))}, has {tokens.max()}. Use a shorter length."
            )
        counts: Array = np.maximum((tokens - self._length) // self._stride + 1, 0)
        return counts

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped": {}}

    def __getitems__(self, indices: Sequence[int] | Array) -> Array:
        if len(self._starts) == 1:
            # Indexing the map checks the bounds itself, and a second check would slow each step.
            planned = self._mapped and type(indices) is np.ndarray and indices.dtype == np.int64
            rows = self._gather(0, indices if planned else checked_indices(indices, len(self)))  # type: ignore[arg-type]
        else:
            files, places = self._layout.locate_all(indices)
            if self.remote or len(self._starts) > _MOST_MAPPED:
                rows = self._read(files, places)
            else:
                rows = np.empty((len(files), self._length), self._stored)
                for file in set(files.tolist()):
                    chosen = files == file
                    rows[chosen] = self._gather(file, places[chosen])
        return rows if rows.dtype.isnative else rows.astype(rows.dtype.newbyteorder("="))

    @property
    def _is_array(self) -> bool:
        return not self.remote

    @property
    def identity(self) -> str:
        """A digest of the files' relative names, their window counts and their headers' sizes."""
        # Earlier releases read some headers as tokens. Their states mean other windows, even
        # where the count is the same, so the headers' sizes must change the identity.
        return self._files.identity(np.concatenate([self._layout.counts, self._headers]))

    @property
    def lengths(self) -> Array:
        """The number of tokens in each record."""
        return np.broadcast_to(np.int64(self._length), len(self))

    def _gather(self, file: int, places: Array) -> Array:
        mapped = self._mapped.get(file) or self._map(file)
        if mapped is None:
            return self._read(np.full(len(places), file), places)
        path, listed, windows = mapped
        maps.check_mapped(path, listed)
        rows: Array = windows.take(places, 0) if self._stride == self._length else windows[places]
        return rows

    def _map(self, file: int) -> tuple[str, Stat, Array] | None:
        path, listed = self._files.location(file), self._files.stat(file)
        buffer = None if self.remote else maps.try_map_path(path, listed.size)
        if buffer is None:
            return None
        tokens = np.frombuffer(buffer, self._stored, offset=self._starts[file])
        windows = np.lib.stride_tricks.sliding_window_view(tokens, self._length)[:: self._stride]
        return self._mapped.setdefault(file, (path, listed, windows))

    def _read(self, files: Array, places: Array) -> Array:
        width = self._stored.itemsize
        starts = self._starts[files] + places * self._stride * width
        rows = self._files.read_ranges(files, starts, starts + self._length * width)
        return np.frombuffer(bytearray().join(rows), self._stored).reshape(-1, self._length)


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 < value < 2**60:
        raise PipelineError(f"Tokens: {name} must be a positive integer, not {value!r}.")
    return operator.index(value)


def _integer_type(dtype: Any) -> np.dtype[Any]:
    try:
        if (checked := np.dtype(dtype)).kind in "iu":
            return checked  # type: ignore[no-any-return]
    except (TypeError, ValueError):
        pass
    raise PipelineError(f'Tokens: dtype must be an integer type such as "uint16", not {dtype!r}.')


def _common_type(
    files: FileSet, types: Sequence[np.dtype[Any]], given: np.dtype[Any] | None
) -> np.dtype[Any]:
    common = types[0] if given is None else given
    for file, dtype in enumerate(types):
        if dtype != common:
            other = f"{files.shown(0)} holds" if given is None else "dtype is"
            raise SourceError(
                f"{files.shown(file)} holds {dtype} tokens, but {other} {common}. Use one type."
            )
    return common

"""Windows of flat token files. A window never spans two files, and a batch is one gather."""

import io
import operator
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.storage import maps
from functional_loader.sources.storage.cache import DEFAULT_LIMIT
from functional_loader.sources.storage.compression import compression_of
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.layout import FileSource, checked_indices
from functional_loader.sources.storage.listing import PathLike, Paths
from functional_loader.sources.storage.locations import Stat
from functional_loader.tensors import Array

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

# With more files a batch takes few rows from each, and a gather is no faster than ranged reads.
_MOST_MAPPED = 8
_NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER_LIMIT = 4096


class Tokens(FileSource[Array]):
    """Windows of `length` tokens from flat `.bin` or `.npy` files. A record is a 1-D array.

    The tokens after a file's last whole window are left out.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        length: The number of tokens in a window.
        dtype: The tokens' integer type. A `.npy` file states its own; a raw file needs it.
        stride: The distance between the starts of windows; `length` by default.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    _SUFFIXES = (".bin", ".npy")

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
        self._stored, self._starts = _survey(files, self._given)
        tokens = (files.sizes - self._starts) // self._stored.itemsize
        if tokens.max() < self._length:
            raise SourceError(
                f"No file holds a window of {self._length} tokens: the longest, "
                f"{files.shown(int(tokens.argmax()))}, has {tokens.max()}. Use a shorter length."
            )
        return np.maximum((tokens - self._length) // self._stride + 1, 0)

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


def _survey(files: FileSet, given: np.dtype[Any] | None) -> tuple[np.dtype[Any], Array]:
    """The one type of all the files' tokens, and the byte at which each file's tokens start."""
    every = range(len(files))
    heads = files.read_ranges(every, [0] * len(files), np.minimum(files.sizes, _NPY_HEADER_LIMIT))
    common, starts = given, []
    for file, head in enumerate(heads):
        where, size = files.shown(file), files.size(file)
        if head.startswith(_NPY_MAGIC):
            dtype, start = _npy_header(head, where, size)
        else:
            dtype, start = _raw_type(head, where, size, given), 0
        if common is not None and dtype != common:
            other = f"{files.shown(0)} holds" if given is None else "dtype is"
            raise SourceError(f"{where} holds {dtype} tokens, but {other} {common}. Use one type.")
        common = dtype
        starts.append(start)
    return np.dtype(common), np.array(starts, np.int64)


def _raw_type(head: bytes, where: str, size: int, given: np.dtype[Any] | None) -> np.dtype[Any]:
    # Tokens can look like any magic number, so the name has to agree.
    if (kind := compression_of(head)) and not where.lower().endswith(".bin"):
        raise SourceError(f"{where} is compressed with {kind}. Decompress it first.")
    if given is None:
        raise PipelineError(
            f"{where} has no .npy header, so it does not state its tokens' type. "
            'Pass the one that it was written with, as in Tokens(..., dtype="uint16").'
        )
    if size % given.itemsize:
        raise SourceError(
            f"{where} has {size} bytes, which is not a whole number of {given} tokens. "
            "The file is cut off, or dtype is wrong."
        )
    return given


def _npy_header(head: bytes, where: str, size: int) -> tuple[np.dtype[Any], int]:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):
            old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise SourceError(f"{where} has a damaged .npy header: {error}") from error
    if len(shape) != 1 or dtype.kind not in "iu":
        raise SourceError(
            f"{where} holds {dtype} of shape {shape}, not a flat array of integers. "
            'To read its rows, use fl.source(np.load(path, mmap_mode="r")).'
        )
    if (expected := stream.tell() + shape[0] * dtype.itemsize) != size:
        raise SourceError(
            f"{where} is cut off or damaged: it has {size} bytes, and its header says {expected}."
        )
    return dtype, stream.tell()

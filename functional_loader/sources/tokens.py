"""The `Tokens` source: windows of flat token files. A window never spans two files.

A file's token type comes from its header, from an index beside it, or from `dtype`. Any bytes
would pass for tokens, so a file that starts as another format does is refused.
"""

import io
import re
import struct
import warnings
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from functional_loader._util import arguments
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.documents import TYPES, stated_type
from functional_loader.storage import memory_maps
from functional_loader.storage.block_reads import survey
from functional_loader.storage.compression import compression_of
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.file_source import FileSource, checked_indices
from functional_loader.storage.listing import PathLike, Paths, find_beside
from functional_loader.storage.locations import Stat
from functional_loader.storage.range_cache import DEFAULT_LIMIT

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


TokenType: TypeAlias = np.dtype[Any]

_HEAD = 4096
_NPY_MAGIC = b"\x93NUMPY"
# llm.c's header is 256 int32: a magic number, a version and the number of tokens.
_LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLMC_HEADER = 1024
# lit-gpt's packed chunks: a magic word, a version, Megatron's type code and a token count.
_LIT_MAGIC, _LIT_HEADER = b"LITPKDS" + struct.pack("<Q", 1), struct.Struct("<15xBQ")
_OTHER_FORMATS = {
    "a Megatron index. Name the .bin file beside it": rb"MMIDIDX\0|TNTIDX\0\0",
    "an llm.c file of questions and answers": re.escape(struct.pack("<2i", 20240522, 1)),
    "a zip archive, as torch.save and np.savez write": rb"PK\x03\x04",
    "a pickle": rb"\x80[\x04\x05]\x95.{4}\0{4}",
    "a safetensors file": rb'.{4}\0{4}\{"',
    "a Parquet file. Use sources.Parquet": rb"PAR1\x15",
    "an Arrow file. Use sources.Arrow": rb"ARROW1",
    "an HDF5 file": rb"\x89HDF\r\n",
    "a tar archive": rb".{257}ustar",
}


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

    It reads `.bin`, `.npy` and `.ds` files. The headers of NumPy, llm.c and lit-gpt state the type,
    and so do the indexes of Megatron, fairseq and datatrove. For next-token targets, make `length`
    one more than `stride`.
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
        self._length = arguments.count("Tokens' length", length, bits=60)
        self._stride = arguments.count(
            "Tokens' stride", length if stride is None else stride, bits=60
        )
        self._given = None if dtype is None else _integer_type(dtype)
        self._mapped: dict[int, tuple[str, Stat, Array]] = {}
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> Array:
        found = survey(files, partial(_inspect, given=self._given))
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
            chosen: Any = indices if planned else checked_indices(indices, len(self))
            rows = self._gather(0, chosen)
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
        """Some windows of one file, from its memory map if it can have one."""
        mapped = self._mapped.get(file) or self._map(file)
        if mapped is None:
            return self._read(np.full(len(places), file), places)
        path, listed, windows = mapped
        memory_maps.check_mapped(path, listed)
        rows: Array = windows.take(places, 0) if self._stride == self._length else windows[places]
        return rows

    def _map(self, file: int) -> tuple[str, Stat, Array] | None:
        path, listed = self._files.location(file), self._files.stat(file)
        buffer = None if self.remote else memory_maps.try_map_path(path, listed.size)
        if buffer is None:
            return None
        tokens = np.frombuffer(buffer, self._stored, offset=self._starts[file])
        windows = np.lib.stride_tricks.sliding_window_view(tokens, self._length)[:: self._stride]
        return self._mapped.setdefault(file, (path, listed, windows))

    def _read(self, files: Array, places: Array) -> Array:
        rows = self._ranges_at(files, places).read()
        return np.frombuffer(bytearray().join(rows), self._stored).reshape(-1, self._length)

    def _stored_ranges(self, indices: Array) -> Iterator[StoredRanges]:
        yield self._ranges_at(*self._layout.locate_all(indices))

    def _ranges_at(self, files: Array, places: Array) -> StoredRanges:
        width = self._stored.itemsize
        starts = self._starts[files] + places * self._stride * width
        return StoredRanges(self._files, files, starts, starts + self._length * width)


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


def _inspect(files: FileSet, file: int, given: TokenType | None) -> tuple[TokenType, int, bool]:
    """A file's type, the byte at which its tokens start, and whether it is a `.npy` file."""
    where, size = files.shown(file), files.size(file)
    head = files.read(file, 0, min(size, _HEAD))
    if head.startswith(_NPY_MAGIC):
        return *_npy_header(head, where, size), True
    header = _other_header(head)
    if header is not None:
        dtype, start, count = header
        _check_size(where, size, start + count * dtype.itemsize)
        return _agreed(where, given, dtype, "its header"), start, False
    _refuse_others(head, where, size)
    dtype_beside = _type_beside(files, file)
    if dtype_beside is not None:
        given = _agreed(where, given, dtype_beside, "the index beside it")
    if given is None:
        raise PipelineError(
            f"{where} has no .npy header, so it does not state its tokens' type. "
            'Pass the one that it was written with, as in Tokens(..., dtype="uint16").'
        )
    if size % given.itemsize:
        raise SourceError(
            f"{where} has {size} bytes, which is not a whole number of {given} tokens. "
            "The file is truncated, or dtype is wrong."
        )
    return given, 0, False


def _agreed(where: str, given: TokenType | None, stated: TokenType, stated_by: str) -> TokenType:
    """The type to read. `given` may differ in sign, since tokens that fit both read the same."""
    if given is not None and given.itemsize != stated.itemsize:
        raise SourceError(
            f"{where} holds {stated} tokens, as {stated_by} says, but dtype is {given}. "
            "Leave dtype out."
        )
    return stated if given is None else given


def _other_header(head: bytes) -> tuple[TokenType, int, int] | None:
    """The type, the header's size and the number of tokens, for llm.c's and lit-gpt's files."""
    if head[:8] in _LLMC_TYPES:
        return np.dtype(_LLMC_TYPES[head[:8]]), _LLMC_HEADER, int.from_bytes(head[8:12], "little")
    if head.startswith(_LIT_MAGIC) and len(head) >= _LIT_HEADER.size and head[15] in TYPES:
        code, count = _LIT_HEADER.unpack_from(head)
        return np.dtype(TYPES[code]), _LIT_HEADER.size, count
    return None


def _refuse_others(head: bytes, where: str, size: int) -> None:
    for what, magic in _OTHER_FORMATS.items():
        if re.match(magic, head, re.S):
            raise SourceError(f"{where} is not a flat file of tokens, but {what}.")
    # A litData chunk begins with its number of items and their offsets, the first just after them.
    items, first = struct.unpack("<2I", head[:8].ljust(8, b"\0"))
    if re.search(r"chunk-\d+-\d+[^/]*$", where) and first == 4 * (items + 2) <= size:
        raise SourceError(
            f"{where} is not a flat file of tokens, but a litData chunk. Use litdata."
        )
    # Tokens can look like gzip's three bytes by chance, but would not decompress.
    kind = compression_of(head)
    if kind and (kind != "gzip" or not where.lower().endswith(".bin") or _inflates(head)):
        raise SourceError(f"{where} is compressed with {kind}. Decompress it first.")


def _inflates(head: bytes) -> bool:
    try:
        return bool(zlib.decompressobj(wbits=31).decompress(head, 1))
    except zlib.error:
        return False


def _type_beside(files: FileSet, file: int) -> TokenType | None:
    """The type that Megatron's or fairseq's `.idx`, or datatrove's `.ds.index`, gives the file."""
    location, size = files.location(file), files.size(file)
    if index := find_beside(location, ".bin", ".idx"):
        return stated_type(index.read(0, 0, min(index.size(0), _HEAD)))
    index = find_beside(location, ".ds", ".ds.index")
    if index is None or index.size(0) < 8:
        return None
    # datatrove's index ends with the number of tokens.
    count = int.from_bytes(index.read(0, index.size(0) - 8, index.size(0)), "little")
    return np.dtype(f"<u{size // count}") if count and size / count in (2, 4) else None


def _check_size(where: str, size: int, expected: int) -> None:
    if size != expected:
        raise SourceError(
            f"{where} is truncated or corrupt: it has {size} bytes, and its header says {expected}."
        )


def _npy_header(head: bytes, where: str, size: int) -> tuple[TokenType, int]:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):
            old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise SourceError(f"{where} has a .npy header that NumPy cannot parse: {error}") from error
    if len(shape) != 1 or dtype.kind not in "iu":
        raise SourceError(
            f"{where} holds {dtype} of shape {shape}, not a flat array of integers. "
            'To read its rows, use fl.source(np.load(path, mmap_mode="r")).'
        )
    _check_size(where, size, stream.tell() + shape[0] * dtype.itemsize)
    return dtype, stream.tell()

"""Mosaic's MDS shards, as their `index.json` lists them.

A shard holds its number of samples, each sample's offset and the end, its settings, and the
samples. Compression covers all of that. A sample holds the sizes of its columns of varying size,
and then every column's bytes. Pickled columns are never read.
"""

import bz2
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.extras import require
from functional_loader._util.lru import Recent
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.arrow.options import checked_columns
from functional_loader.storage.block_reads import JoinedBlocks, blaming, gather, overlaps
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.file_source import FileSource
from functional_loader.storage.listing import PathLike, location_of, one_file
from functional_loader.storage.locations import shown
from functional_loader.storage.range_cache import DEFAULT_LIMIT

Decoder = Callable[[bytes], Any]

# The dtype for the code before an array: its bits, plus 1 if it is signed or 2 if it is a float.
_DTYPES = {
    bits + offset: f"{kind}{bits}"
    for offset, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


_INDEX = "index.json"
_ARROW_CODECS = {"gz": "gzip", "br": "brotli", "zstd": "zstd", "snappy": "snappy"}
_SPAN = struct.Struct("<II")


class MDS(FileSource[dict[str, Any]]):
    """The samples that Mosaic's `MDSWriter` wrote, as dicts. JPEG and PNG columns stay encoded.

    A block is a shard.

    Args:
        root: The folder that holds `index.json`, as a path or a URL.
        columns: The names of the columns to read. By default, all. Pickled ones are refused.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    It does not need Mosaic's package, and does not verify the shards' optional hashes. All
    compressions but bzip2 need the `arrow` extra.
    """

    def __init__(
        self,
        root: PathLike,
        columns: Iterable[str] | None = None,
        *,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        folder = location_of(root).removesuffix(f"/{_INDEX}").rstrip("/") + "/"
        self._shards = _read_index(folder, checked_columns(columns))
        paths = [folder + shard.name for shard in self._shards]
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> list[int]:
        for file, shard in enumerate(self._shards):
            if files.size(file) != shard.size:
                raise SourceError(
                    f"{files.shown(file)} has {files.size(file)} bytes, but {_INDEX} says "
                    f"{shard.size}. Copy or download both again."
                )
        self._unpacked: Recent[_Samples] = Recent(1)
        self._compressed = any(shard.codec for shard in self._shards)
        if self._compressed:
            self.read_block = self._read_block
        return [shard.samples for shard in self._shards]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if self._compressed:
            return gather(self._layout, indices, self._from_unpacked)
        files, places = self._layout.locate_all(indices)
        _, samples = self._stored_ranges(indices)
        stored = samples.read()
        return [
            self._shards[file].record(data, place)
            for file, data, place in zip(files, stored, places, strict=True)
        ]

    def _stored_ranges(self, indices: Sequence[int] | Array) -> Iterator[StoredRanges]:
        files, places = self._layout.locate_all(indices)
        # A shard's offsets follow its count. Two neighbouring ones bound a sample.
        spans = StoredRanges(self._files, files, 4 + 4 * places, 4 + 4 * places + _SPAN.size)
        yield spans
        bounds = np.frombuffer(b"".join(spans.read()), "<u4").astype(np.int64)
        yield StoredRanges(self._files, files, bounds[::2], bounds[1::2])

    @property
    def identity(self) -> str:
        """A digest of the shards' names and sample counts, whether or not they are compressed."""
        names = [f"mds/{shard.raw_name}" for shard in self._shards]
        return FileSet("mds/", names, None, None).identity(self._layout.counts)

    def _from_unpacked(self, file: int, places: list[int]) -> list[dict[str, Any]]:
        samples = self._unpacked.get(
            file, lambda: self._unpack(file, 0, self._shards[file].samples)
        )
        return [samples[place] for place in places]

    def _read_block(self, start: int, stop: int) -> JoinedBlocks:
        return JoinedBlocks([self._unpack(*span) for span in overlaps(self._layout, start, stop)])

    def _unpack(self, file: int, start: int, stop: int) -> "_Samples":
        shard, data = self._shards[file], self._files.content(file)
        with blaming(lambda: f"{self._files.shown(file)} is corrupt"):
            if shard.codec == "bz2":
                data = bz2.BZ2Decompressor().decompress(data, shard.raw_size)
            elif shard.codec:
                pa = require("pyarrow", "arrow", f"An MDS shard compressed with {shard.codec}")
                data = pa.decompress(data, shard.raw_size, _ARROW_CODECS[shard.codec])
        return _Samples(shard, np.frombuffer(data, np.uint8), range(start, stop))


class _Shard(NamedTuple):
    """A shard's entry in the index.

    A shard may exist raw and compressed. `name`, `size` and `codec` describe the file that is read.
    """

    where: str
    name: str
    size: int
    codec: str | None
    raw_name: str
    raw_size: int
    samples: int
    column_sizes: list[int | None]
    wanted: dict[str, tuple[int, str]]  # Each column's place in a sample, and its encoding.

    def record(self, data: bytes, place: int) -> dict[str, Any]:
        with blaming(lambda: f"{self.where} is corrupt in record {place}"):
            parts = _split_sample(data, self.column_sizes)
            return {name: _decoder(kind)(parts[at]) for name, (at, kind) in self.wanted.items()}


class _Samples:
    """Some samples of an unpacked shard. Workers share its bytes, and each decodes its own."""

    def __init__(self, shard: _Shard, data: Array, places: range) -> None:
        self._shard, self._data, self._places = shard, data, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> dict[str, Any]:
        place = self._places[index]
        start, stop = _SPAN.unpack_from(self._data.data, 4 + 4 * place)
        return self._shard.record(self._data[start:stop].tobytes(), place)


def _read_index(folder: str, columns: list[str] | None) -> list[_Shard]:
    index = one_file(folder + _INDEX)
    with blaming(lambda: f"{index.shown(0)} is corrupt, or is no index of MDS shards"):
        entries = json.loads(index.content(0))["shards"]
        if not entries:
            raise ValueError("it lists none")
        return [_shard(folder, entry, columns or entries[0]["column_names"]) for entry in entries]


def _shard(folder: str, entry: dict[str, Any], columns: list[str]) -> _Shard:
    if (entry["format"], entry["version"]) != ("mds", 2):
        raise ValueError(f"a shard has the format {entry['format']}, version {entry['version']}")
    raw = entry["raw_data"]
    # The writer keeps only the compressed form. Mosaic's reader may have unpacked it since.
    packed = entry["compression"] and not os.path.exists(folder + raw["basename"])
    stored = entry["zip_data"] if packed else raw
    codec = entry["compression"].split(":")[0] if packed else None
    if ".." in stored["basename"].split("/") or codec not in (None, "bz2", *_ARROW_CODECS):
        raise ValueError(f"it lists {stored['basename']!r}, compressed with {codec}")
    where = shown(folder + stored["basename"])
    return _Shard(
        where=where,
        name=stored["basename"],
        size=stored["bytes"],
        codec=codec,
        raw_name=raw["basename"],
        raw_size=raw["bytes"],
        samples=entry["samples"],
        column_sizes=entry["column_sizes"],
        wanted=_wanted(entry, columns, where),
    )


def _wanted(entry: dict[str, Any], columns: list[str], where: str) -> dict[str, tuple[int, str]]:
    stored = dict(zip(entry["column_names"], enumerate(entry["column_encodings"]), strict=True))
    for name in columns:
        if name not in stored:
            raise SourceError(f"{where} has no column {name!r}. Its columns are {list(stored)}.")
        try:
            _decoder(stored[name][1])
        except LookupError as error:
            raise SourceError(
                f"Column {name!r} of {where} {error.args[0]}. Name the others in columns=."
            ) from None
    return {name: stored[name] for name in columns}


@cache
def _decoder(encoding: str) -> Decoder:
    """The function from a column's bytes to its value. Raises `LookupError` if there is none."""
    kind, *details = encoding.split(":")
    if kind == "ndarray" and (not details or details[0] in _DTYPES.values()):
        shape = tuple(map(int, details[1].split(","))) if details[1:] else None
        return partial(_array, details[0] if details else None, shape)
    if encoding in _DTYPES.values():
        return lambda data: _array(encoding, (1,), data)[0]
    if encoding == "pkl":
        raise LookupError("is pickled, and reading a pickle can run any code")
    if encoding not in _DECODERS:
        raise LookupError(f"has the unknown encoding {encoding!r}")
    return _DECODERS[encoding]


def _split_sample(data: bytes, sizes: Sequence[int | None]) -> list[bytes]:
    """Each column's bytes. `sizes` has None for a column whose size varies."""
    count = sum(not size for size in sizes)
    stored = iter(struct.unpack_from(f"<{count}I", data))
    return _cut(data, 4 * count, [size or next(stored) for size in sizes])


def _cut(data: bytes, start: int, sizes: Sequence[int]) -> list[bytes]:
    bounds = list(accumulate(sizes, initial=start))
    if bounds[-1] != len(data):
        raise ValueError(f"its parts take {bounds[-1]} bytes, but it has {len(data)}")
    return [data[first:last] for first, last in pairwise(bounds)]


def _array(dtype: str | None, shape: tuple[int, ...] | None, data: bytes) -> Array:
    """An array. Its dtype and shape precede the values, unless the encoding's name gives them."""
    at = 0
    if dtype is None:
        dtype, at = _DTYPES[data[0]], 1
    if shape is None:
        axes, width = divmod(data[at], 4)
        lengths = np.frombuffer(data, f"<u{2**width}", axes, at + 1)
        shape, at = tuple(lengths.tolist()), at + 1 + lengths.nbytes
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def _items(skipped: int, decode: Decoder, data: bytes) -> list[Any]:
    """A list: after `skipped` bytes come its length, each item's size, and the items."""
    (count,) = struct.unpack_from("<I", data, skipped)
    sizes = np.frombuffer(data, "<u4", count, skipped + 4).tolist()
    return list(map(decode, _cut(data, skipped + 4 + 4 * count, sizes)))


def _pillow_image(data: bytes) -> Any:
    width, height, size = struct.unpack_from("<3I", data)
    image = require("PIL.Image", "images", "An MDS column of the encoding pil")
    mode, pixels = data[12 : 12 + size].decode(), data[12 + size :]
    if width * height > 8 * len(pixels):  # Pillow would reserve the memory before it noticed.
        raise ValueError(f"an image of {width} × {height} has only {len(pixels)} bytes")
    return image.frombytes(mode, (width, height), pixels)


_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_items, 0, bytes)),
    **dict.fromkeys(("list[jpeg]", "list[png]"), partial(_items, 4, bytes)),
    "pil": _pillow_image,
    "list[pil]": partial(_items, 4, _pillow_image),
    "str": bytes.decode,
    "int": lambda data: struct.unpack("<q", data)[0],
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    "json": json.loads,
}

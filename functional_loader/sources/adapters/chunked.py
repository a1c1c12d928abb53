"""Arrays that another library reads from storage: h5py's, netCDF4's, zarr's and xarray's.

A record is a row, and a block is the rows of one chunk. These sources have no `identity`, so a
state over one stays valid for the same values held in any other way. Each also reads a box over
several axes, for `Patches`.
"""

import copy
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arrays import ArrayRows, Columns, stacks
from functional_loader._util.tensors import Array, to_numpy
from functional_loader.errors import PipelineError
from functional_loader.sources.adapters.hdf5 import Portable
from functional_loader.sources.adapters.unpacking import (
    Unpacking,
    float_type,
    unpacking_for,
    with_version_2_fill,
)
from functional_loader.sources.changes import ChangeCheck, indices_of
from functional_loader.storage import checksums, local
from functional_loader.storage.block_reads import blaming, check_range
from functional_loader.storage.file_source import checked_index, checked_indices

Selection = tuple[slice | Array, ...]
"""A slice for each leading axis. The first axis may have increasing indices instead."""

_CALL = "sources.ChunkedArray(array"
_NETCDF_LOCK = threading.Lock()  # netCDF4 releases the GIL around a library that is not safe.


def derives_from(value: object, package: str, *names: str) -> bool:
    """Whether `value` is an instance of one of these classes. The package is not imported."""
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == package
        for kind in type(value).__mro__
    )


class ArrayLayout(NamedTuple):
    """The shape of a stored array, and how it is cut into chunks.

    Attributes:
        dims: The name of each dimension, or "" where it has none.
        chunks: For each axis, the length of a chunk, or of every chunk in turn. None if the array
            can be read anywhere without decoding more than is asked for.
    """

    shape: tuple[int, ...]
    itemsize: int
    dims: tuple[Any, ...]
    chunks: tuple[int | Array, ...] | None

    def chunk_starts(self, axis: int) -> Array:
        """The index at which each chunk begins on this axis."""
        sizes = self.chunks[axis] if self.chunks else max(self.shape[axis], 1)
        if isinstance(sizes, int):
            return np.arange(0, self.shape[axis], sizes)
        starts: Array = np.cumsum(sizes) - sizes
        return starts


class _Backend:
    """What differs between the libraries. This base reads anything that has a shape and slices."""

    remote = False
    has_row_chunks = True
    unpacking: Unpacking | None = None

    def __init__(self, array: Any, name: str, chunks: Any, dims: Any = None) -> None:
        self.array, self.name = array, name
        shape = tuple(map(int, array.shape))
        sizes = tuple(map(_chunk_sizes, chunks)) if chunks else None
        itemsize = getattr(array.dtype, "itemsize", 8)
        names = tuple(dim or "" for dim in dims or [""] * len(shape))
        self.layout = ArrayLayout(shape, itemsize, names, sizes)
        self._file: tuple[str, Any] | None = None
        self._changes = ChangeCheck()

    def read(self, selection: Selection) -> Any:
        values = _native(to_numpy(self.array[selection]))
        return self.unpacking.apply(values) if self.unpacking else values

    def watch(self, path: Any) -> None:
        """Makes `check_unchanged` look at this file, if it is one on this machine."""
        if isinstance(path, str) and os.path.isfile(path):
            self._file = os.path.abspath(path), local.stat(path)

    def check_unchanged(self, selection: Selection) -> None:
        # An open file outlives its name.
        if self._file and self._changes.applies() and os.path.exists(self._file[0]):
            local.check_unchanged(*self._file, os.stat(self._file[0]))


class _Hdf5(_Backend):
    def __init__(self, array: Any, unpack: bool | None) -> None:
        if not array:
            raise PipelineError("The h5py data set's file is closed. Keep it open while you read.")
        name = f"{array.file.filename}:{array.name}"
        super().__init__(array, name, array.chunks, [dim.label for dim in array.dims])
        self.unpacking = unpacking_for(array.attrs, array.dtype, unpack, name, _CALL)
        if array.file.mode == "r" and not array.file.swmr_mode:  # Else it is meant to be written.
            self.watch(array.file.filename)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "array": Portable(self.array)}


class _NetCdf(_Backend):
    """netCDF4 unpacks values itself, and gives masked arrays."""

    def __init__(self, array: Any, unpack: bool | None) -> None:
        path, chunks = array.group().filepath(), array.chunking()
        chunks = chunks if isinstance(chunks, list) else None
        super().__init__(array, f"{path}:{array.name}", chunks, array.dimensions)
        self._unpack = unpack
        self.watch(path)
        if unpack is None and array.mask and self._is_integer():
            marks = {key: getattr(array, key, None) for key in ("_FillValue", "missing_value")}
            unpacking_for(marks, array.dtype, unpack, self.name, _CALL)  # It refuses any.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "array": Portable(self.array)}

    def _is_integer(self) -> bool:
        is_scaled = self.array.scale and {"scale_factor", "add_offset"} & {*self.array.ncattrs()}
        return not is_scaled and np.dtype(self.array.dtype).kind in "iu"

    def read(self, selection: Selection) -> Any:
        with _NETCDF_LOCK:
            values: Any = np.ma.asarray(self.array[selection])
        if self._unpack is False:
            values = values.data
        elif values.dtype.kind in "iu" and self._unpack:
            values = values.astype(float_type(values.dtype))
        elif values.dtype.kind in "iu" and np.ma.is_masked(values):
            raise PipelineError(
                f"{self.name} has missing values, which integers cannot mark. Pass {_CALL}, "
                "unpack=True) for floats with NaN there, or unpack=False for the stored numbers."
            )
        return _native(to_numpy(values))


class _Zarr(_Backend):
    def __init__(self, array: Any, unpack: bool | None) -> None:
        attributes, metadata = dict(array.attrs), getattr(array, "metadata", None)
        dims = getattr(metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS")
        super().__init__(array, f"zarr array {array.name or '/'}", array.chunks, dims)
        if getattr(metadata, "zarr_format", 2) == 2:
            attributes = with_version_2_fill(attributes, array.fill_value)
        self.unpacking = unpacking_for(attributes, array.dtype, unpack, self.name, _CALL)
        store = type(array.store).__name__
        self.remote = store in ("FsspecStore", "ObjectStore")
        self._folder = None
        if store == "LocalStore":
            self._folder = os.path.abspath(array.store.root / array.path)

    def read(self, selection: Selection) -> Any:
        is_box = all(isinstance(own, slice) for own in selection)
        values = _native(np.asarray((self.array if is_box else self.array.oindex)[selection]))
        return self.unpacking.apply(values) if self.unpacking else values

    def check_unchanged(self, selection: Selection) -> None:
        if self._folder:
            shape, key_of = self.layout.shape, self.array.metadata.encode_chunk_key
            indices = map(indices_of, whole_selection(selection, len(shape)), shape)
            files = self.array.shards or self.array.chunks
            self._changes.check_chunks(self._folder, key_of, files, indices)


class _Xarray(_Backend):
    """A `DataArray` or a `Variable`, which xarray has unpacked."""

    def __init__(self, array: Any) -> None:
        name = f"xarray variable {getattr(array, 'name', None) or ''}".strip()
        stored = array.encoding.get("preferred_chunks") or {}
        chunks = array.chunks
        if not chunks and any(dim in stored for dim in array.dims):
            sizes = array.sizes.items()
            chunks = [_fitting(stored.get(dim), length) for dim, length in sizes]
        super().__init__(array, name, chunks, array.dims)
        self._variable = getattr(array, "variable", array)  # It is sliced without its labels.
        if not self._variable._in_memory:
            self.watch(array.encoding.get("source"))
        # A slice of a variable may keep chunk lengths that no longer add up.
        self.has_row_chunks = bool(array.dims) and bool(
            array.chunks or _fits(stored.get(array.dims[0]), len(array))
        )

    def read(self, selection: Selection) -> Any:
        return _native(np.asarray(self._variable[selection].values))


def _fits(chunks: Any, length: int) -> bool:
    return isinstance(chunks, int) or (bool(chunks) and sum(chunks) == length)


def _fitting(chunks: Any, length: int) -> Any:
    return chunks if _fits(chunks, length) else max(length, 1)


def _chunk_sizes(chunks: Any) -> int | Array:
    return int(chunks) if np.ndim(chunks) == 0 else np.array(chunks, np.int64)


def _backend_of(array: Any, unpack: bool | None) -> _Backend:
    if derives_from(array, "h5py", "Dataset"):
        return _Hdf5(array, unpack)
    if derives_from(array, "netCDF4", "Variable"):
        return _NetCdf(array, unpack)
    if derives_from(array, "zarr", "Array"):
        return _Zarr(array, unpack)
    if unpack is not None:
        raise PipelineError(
            f"unpack= is for an array of h5py, netCDF4 or zarr, not a {type(array).__name__}. "
            "xarray unpacks as it opens a file, and sources.TensorStore has its own unpack=."
        )
    if derives_from(array, "xarray", "DataArray", "Variable"):
        return _Xarray(array)
    if not all(hasattr(array, member) for member in ("shape", "dtype", "__getitem__")):
        raise PipelineError(
            f"Expected an array, which has a shape, a dtype and slices, not {array!r:.60}."
        )
    # Nothing is known of how it is stored. Unless it says otherwise, it is decoded as a whole.
    whole = [max(length, 1) for length in array.shape]
    return _Backend(array, type(array).__name__, getattr(array, "chunks", None) or whole)


def is_chunked(array: Any) -> bool:
    """Whether `fl.source` reads this as a `ChunkedArray`."""
    kinds = ("h5py", "Dataset"), ("netCDF4", "Variable"), ("zarr", "Array")
    return any(derives_from(array, package, name) for package, name in kinds)


class ChunkedArray:
    """The rows of an h5py, netCDF4 or zarr array. A block is the rows of one chunk.

    `fl.source`, `TimeWindows` and `Patches` wrap such an array in this by themselves. Do it
    yourself to pass `unpack`.

    Args:
        array: The open array.
        unpack: True gives the values that `scale_factor`, `add_offset` and `_Unsigned` stand for,
            with NaN for `_FillValue` and `missing_value`. False gives the stored numbers (from
            netCDF4, what it gives, without the mask). By default, missing floats become NaN and
            an array that needs more than that is refused.

    Workers open a file of h5py or netCDF4 again by its path, and import `hdf5plugin` if your
    program has. A file that is open for writing is flushed first, and must not change afterwards.
    Both libraries read on one thread at a time, so use process workers.
    """

    def __init__(self, array: Any, *, unpack: bool | None = None) -> None:
        self._backend = _backend_of(array, unpack)
        self.layout, self.remote = self._backend.layout, self._backend.remote
        if not self.layout.shape:
            raise PipelineError(
                f"{self._backend.name} has no dimensions, so no rows to serve as records."
            )
        if self.layout.chunks and self._backend.has_row_chunks:
            self.blocks = self.layout.chunks[0]
            self.read_block = self._read_block

    def __len__(self) -> int:
        return self.layout.shape[0]

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        return self._records(self._rows(slice(index, index + 1)))[0]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if not len(indices):
            return []
        distinct, inverse = np.unique(checked_indices(indices, len(self)), return_inverse=True)
        return self._records(self._rows(distinct)[inverse])

    def __repr__(self) -> str:
        return f"{self._backend.name}: {self._backend.array.dtype}{list(self.layout.shape)}"

    def read_columns(self, indices: Array) -> Any:
        """The records at `indices` as one array, if they stack."""
        records = self.__getitems__(indices.tolist())
        return records if isinstance(records, np.ndarray) else None

    def read_box(self, box: Selection) -> Array:
        """The values within a slice of each axis."""
        values: Array = self._checked(self._backend.read, box)
        return values

    def record_name(self, index: int) -> str:
        """The array's name, and the record's index in it."""
        return f"{self._backend.name}[{index}]"

    def _unchunked(self) -> "ChunkedArray":
        if not isinstance(self._backend, _NetCdf) or not self.layout.chunks:
            return self
        other = copy.copy(self)
        del other.blocks, other.read_block
        return other

    def _checksums(self) -> list[checksums.Checksum]:
        return [checksums.of_records(self)]

    def _earlier_checksum(self, files: int, records: int) -> checksums.Checksum:
        return checksums.of_first_records(self, records)

    def _read_block(self, start: int, stop: int) -> Any:
        check_range(start, stop, len(self))
        return self._records(self._rows(slice(start, stop)))

    def _records(self, rows: Any) -> Any:
        return rows if stacks(rows) else ArrayRows(rows).__getitems__(range(len(rows)))

    def _rows(self, rows: slice | Array) -> Any:
        return self.read_box((rows,))

    def _checked(self, read: Any, selection: Selection) -> Any:
        try:
            with blaming(lambda: f"Cannot read from {self._backend.name}"):
                return read(selection)
        finally:
            # Checked last, to notice a write during the read. It also explains a failed read.
            self._backend.check_unchanged(selection)


class XarrayRows(ChunkedArray):
    """An xarray variable whose records keep their labels: a record is `data[i]`, in memory."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self.labelled, self.plain = array, ChunkedArray(array)

    def read_columns(self, indices: Array) -> Any:
        return self.plain.read_columns(indices)

    def _records(self, rows: Any) -> Any:
        return _Labelled(rows)

    def _rows(self, rows: slice | Array) -> Any:
        return self._checked(lambda selection: self.labelled[selection].compute(), (rows,))


class _Labelled:
    """Loaded rows. Slicing off a labelled one is slow, so a batch takes their values directly."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index]

    def read_columns(self, indices: Array) -> Any:
        values = self._rows.values
        return _native(values[indices]) if stacks(values) else None


def without_labels(source: Any) -> Any:
    """The same source, with plain arrays in place of xarray's rows."""
    if isinstance(source, Columns):
        return Columns(trees.with_leaves(source.tree, map(without_labels, source.columns)))
    return source.plain if isinstance(source, XarrayRows) else source


def record_variables(dataset: Any) -> dict[Any, Any]:
    """An xarray data set's variables, each with the dimension that counts records first."""
    variables = dict(dataset.data_vars)
    most_dims = max((data.dims for data in variables.values()), key=len, default=())
    if not most_dims:
        return variables
    dimension = most_dims[0]
    having = [name for name, data in variables.items() if dimension in data.dims]
    lacking = [name for name in variables if name not in having]
    if lacking:
        raise PipelineError(
            f"Records are counted along {dimension!r}, which {lacking} do not have. "
            f"Choose the variables that do: data[{having}]."
        )
    return {name: data.transpose(dimension, ...) for name, data in variables.items()}


def whole_selection(selection: Selection, axes: int) -> Selection:
    """`selection` with an entry for every axis."""
    return selection + (slice(None),) * (axes - len(selection))


def _native(array: Array) -> Array:
    """The array in this machine's byte order. Files may have the other, which JAX refuses."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

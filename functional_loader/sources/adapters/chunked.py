"""Arrays that another library reads from disk: h5py's, zarr's and xarray's. A chunk is a block.

They have no `identity`, so a state over one stays valid for the same values held in any other way.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arrays import ArrayRows, Columns, stacks
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.sources.adapters.hdf5 import Portable
from functional_loader.storage.block_reads import blaming, check_range
from functional_loader.storage.file_source import checked_index, checked_indices


class ChunkedArray:
    """The rows of an array that takes a slice, or increasing indices, on its first axis.

    Args:
        chunks: The number of rows in a chunk, or in each chunk; None if it has none.
    """

    def __init__(self, array: Any, name: str, chunks: int | Sequence[int] | None) -> None:
        if not array.shape:
            raise PipelineError(f"{name} has no dimensions, so no rows to serve as records.")
        self._array, self._name, self._length = array, name, int(array.shape[0])
        if chunks:
            self.blocks = chunks if isinstance(chunks, int) else np.array(chunks, np.int64)
            self.read_block = self._read_block

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        return self._records(self._read(slice(index, index + 1)))[0]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if not len(indices):
            return []
        distinct, inverse = np.unique(checked_indices(indices, len(self)), return_inverse=True)
        return self._records(self._read(distinct)[inverse])

    def __repr__(self) -> str:
        return f"{self._name}: {self._array.dtype}{list(self._array.shape)}"

    def read_columns(self, indices: Array) -> Any:
        """The records at `indices` as one array, if they stack."""
        records = self.__getitems__(indices.tolist())
        return records if isinstance(records, np.ndarray) else None

    def record_name(self, index: int) -> str:
        """The array's name, and the record's index in it."""
        return f"{self._name}[{index}]"

    def _read_block(self, start: int, stop: int) -> Any:
        check_range(start, stop, len(self))
        return self._records(self._read(slice(start, stop)))

    def _records(self, rows: Any) -> Any:
        return rows if stacks(rows) else ArrayRows(rows).__getitems__(range(len(rows)))

    def _read(self, rows: slice | Array) -> Any:
        with blaming(lambda: f"Cannot read from {self._name}"):
            return self._loaded(rows)

    def _loaded(self, rows: slice | Array) -> Any:
        return _native(np.asarray(self._array[rows]))


class Hdf5Rows(ChunkedArray):
    def __init__(self, data: Any) -> None:
        if not data:
            raise PipelineError("The h5py data set's file is closed. Keep it open while you read.")
        super().__init__(data, f"{data.file.filename}:{data.name}", data.chunks and data.chunks[0])
        _warn_if_packed(data, self._name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_array": Portable(self._array)}


class ZarrRows(ChunkedArray):
    def __init__(self, data: Any) -> None:
        super().__init__(data, f"zarr array {data.name or '/'}", data.chunks and data.chunks[0])
        self.remote = type(data.store).__name__ in ("FsspecStore", "ObjectStore")
        _warn_if_packed(data, self._name)

    def _loaded(self, rows: slice | Array) -> Any:
        return _native(self._array.oindex[rows])


class XarrayValues(ChunkedArray):
    """A `DataArray` or a `Variable` as plain arrays, which xarray has unpacked."""

    def __init__(self, data: Any) -> None:
        stored = data.encoding.get("preferred_chunks") or {}
        chunks = data.dims and (data.chunks[0] if data.chunks else stored.get(data.dims[0]))
        if data.dims and not isinstance(chunks, int) and sum(chunks or ()) != len(data):
            chunks = None
        super().__init__(
            data, f"xarray variable {getattr(data, 'name', None) or ''}".strip(), chunks
        )


class XarrayRows(XarrayValues):
    """The same with their labels: a record is `data[i]`, in memory."""

    def values(self) -> XarrayValues:
        return XarrayValues(self._array)

    def read_columns(self, indices: Array) -> Any:
        return self.values().read_columns(indices)

    def _records(self, rows: Any) -> Any:
        return _Labelled(rows)

    def _loaded(self, rows: slice | Array) -> Any:
        return self._array[rows].compute()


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
    return source.values() if isinstance(source, XarrayRows) else source


def variables_of(dataset: Any) -> dict[Any, Any]:
    """An xarray data set's variables, each with the dimension that counts records first."""
    variables = dict(dataset.data_vars)
    for dimension in max((data.dims for data in variables.values()), key=len, default=())[:1]:
        having = [name for name, data in variables.items() if dimension in data.dims]
        if lacking := [name for name in variables if name not in having]:
            raise PipelineError(
                f"Records are counted along {dimension!r}, which {lacking} do not have. "
                f"Choose the variables that do: data[{having}]."
            )
        variables = {name: data.transpose(dimension, ...) for name, data in variables.items()}
    return variables


def _native(array: Array) -> Array:
    """JAX and torch refuse the other byte order, which files may have."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _warn_if_packed(data: Any, name: str) -> None:
    if packing := [key for key in ("scale_factor", "add_offset") if key in data.attrs]:
        warnings.warn(
            f"{name} is packed, with {' and '.join(packing)}, and is read as it is stored. "
            "For the real values, open it with xarray and pass its variable.",
            stacklevel=1,
        )

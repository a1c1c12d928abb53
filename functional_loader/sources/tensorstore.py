"""Slices of a zarr or N5 array. One read decodes each chunk that it touches once."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functional_loader import hashing
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.formats import tensorstore_specs as specs
from functional_loader.sources.formats import zarr_attributes
from functional_loader.sources.formats.tensorstore_errors import attempt
from functional_loader.sources.storage import local
from functional_loader.sources.storage.block_reads import check_range
from functional_loader.sources.storage.layout import checked_index, checked_indices
from functional_loader.sources.storage.locations import is_url
from functional_loader.tensors import Array


class TensorStore:
    """A zarr v2, zarr v3 or N5 array. A record is a slice along `axis`, as a NumPy array.

    A block is the records of one chunk (in a sharded array, of one inner chunk). Shuffle with
    `blocks=`, or each record costs the decoding of its chunk.

    Args:
        store: The array's folder or URL, a TensorStore spec, or an open store or a view of one.
            It is only ever read, whatever mode a spec asks for.
        axis: The number or the label of the dimension that counts records.
    """

    def __init__(self, store: Any, axis: int | str = 0) -> None:
        ts, store = specs.library(), specs.open_store(store)
        self._locations = specs.locations_of(store)
        _check_readable(store, self._name())
        attributes, labels, self._marker = zarr_attributes.describe(store, self._name())
        axis = _checked_axis(store, axis, labels)
        zarr_attributes.warn_if_encoded(attributes, self._name())
        self._fill = 0 if not self._marker or store.fill_value is None else store.fill_value.flat[0]
        self._place = axis, list(store.origin), list(store.shape)
        # Explicit bounds keep a worker's view the same even if the array has grown since.
        store = store[ts.d[:].mark_bounds_implicit[False].translate_to[0]][ts.d[axis].transpose[0]]
        self._store, self._spec, self._shape = specs.anchored(store), None, tuple(store.shape)
        layout = store.chunk_layout
        self._chunk: int = (layout.read_chunk.shape or [None])[0] or 0
        self._first_edge: int = (layout.grid_origin or [None])[0] or 0
        if self._chunk:
            self.read_block = self._read_block

    def __len__(self) -> int:
        return int(self._shape[0])

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        return self._read(slice(index, index + 1), lambda: f"record {index}")[0]

    def __getitems__(self, indices: Sequence[int]) -> Array:
        rows = checked_indices(indices, len(self))
        return self._read(rows, lambda: f"some of records {rows.min()} to {rows.max()}")

    def __repr__(self) -> str:
        return f"TensorStore({self._name()!r}, shape={self._shape[1:]}, records={len(self)})"

    def __getstate__(self) -> dict[str, Any]:
        spec = self._spec if self._spec is not None else specs.portable(self._store)
        if spec is None:  # Another process would find such a store empty, and read its fill value.
            spec = self._read(slice(None), lambda: "its records")
        return {**vars(self), "_store": None, "_spec": spec}

    @property
    def blocks(self) -> Array | int:
        """The number of records in each chunk. An array without chunks does not have this."""
        if not self._chunk:
            raise AttributeError("This TensorStore has no chunks along its axis.")
        if not (first := self._first_edge % self._chunk):
            return self._chunk
        return np.diff(np.arange(first, len(self), self._chunk), prepend=0, append=len(self))

    @property
    def identity(self) -> str:
        """A digest of the axis and the bounds."""
        return f"{hashing.digest(*self._place):016x}"

    @property
    def remote(self) -> bool:
        """Whether reads wait on a network."""
        return any(map(is_url, self._locations))

    def record_name(self, index: int) -> str:
        """The array's name, and the record's index in it."""
        axis, origin, _ = self._place
        at = ":, " * axis + str(origin[axis] + checked_index(index, len(self)))
        return f"{os.path.basename(self._name())}[{at}]"

    def _name(self) -> str:
        return self._locations[0] if self._locations else "array in memory"

    def _read_block(self, start: int, stop: int) -> Array:
        check_range(start, stop, len(self))
        return self._read(slice(start, stop), lambda: f"records {start} to {stop - 1}")

    def _read(self, rows: slice | Array, what: Callable[[], str]) -> Array:
        if isinstance(self._spec, np.ndarray):
            return np.array(self._spec[rows])
        if self._store is None:
            self._store = specs.open_store(self._spec, listed=True)
        data: Array = attempt(
            lambda: self._store[rows].read().result(),
            lambda: f"Cannot read {what()} of {self._name()}",
            listed=True,
        )
        self._check_still_there(data)
        return data

    def _check_still_there(self, data: Array) -> None:
        """An absent chunk stands for the fill value, so a removed array would read as that."""
        name = self._name()
        if self._locations and not is_url(name):
            local.stat(name)
        if not self._marker or not _has_blank_record(data, self._fill):
            return
        if specs.read_key(self._store.kvstore, self._marker, name) is None:
            raise local.changed(name, f"its {self._marker} does not exist any more")


def _has_blank_record(data: Array, fill: Any) -> bool:
    def is_fill(values: Array) -> Any:
        return values == fill if fill == fill else np.isnan(values)

    if not data.size:
        return False
    rows = data.reshape(len(data), -1)
    return bool(is_fill(rows[is_fill(rows[:, 0])]).all(1).any())


def _check_readable(store: Any, name: str) -> None:
    if store.dtype.name in ("char", "byte"):
        raise SourceError(
            f"{name} holds byte strings (dtype S or V), which TensorStore hands to NumPy empty. "
            "Read them with zarr: fl.source(zarr.open_array(path)[:].tolist())."
        )
    if not store.readable:
        raise PipelineError("The TensorStore is open for writing only. Open it with read=True.")
    if any(not dimension.finite for dimension in store.domain):
        raise PipelineError(f"The TensorStore is unbounded: {store.domain}. Pass a slice of it.")


def _checked_axis(store: Any, axis: int | str, labels: list[str]) -> int:
    if isinstance(axis, str) and axis and axis in labels:
        return labels.index(axis)
    if isinstance(axis, int | np.integer) and -store.rank <= axis < store.rank:
        return int(axis % store.rank)
    named = f" and the labels {labels}" if any(labels) else ""
    raise PipelineError(f"There is no axis {axis!r} in an array of shape {store.shape}{named}.")

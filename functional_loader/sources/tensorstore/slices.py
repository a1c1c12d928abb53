"""Slices of a zarr or N5 array. One read decodes each chunk that it touches once."""

import base64
import contextlib
import json
import math
import os
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import hashing
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.tensorstore import specs as specs
from functional_loader.sources.tensorstore.specs import MARKERS, attempt, read_key, spec_objects
from functional_loader.storage import local
from functional_loader.storage.block_reads import check_range
from functional_loader.storage.file_source import checked_index, checked_indices
from functional_loader.storage.locations import is_url

# JOINED: What an array's attributes say about its axes and its values. TensorStore ignores them.


class Description(NamedTuple):
    """An array's attributes, as xarray would read them.

    Attributes:
        labels: The name of each of the store's dimensions, or "".
        marker: The file that describes the array, and is there for as long as the array is.
    """

    attributes: dict[str, Any]
    labels: list[str]
    marker: str | None = None


def describe(store: Any, name: str) -> Description:
    labels = list(store.domain.labels)
    if store.kvstore is None:
        return Description({}, labels)
    spec = store.spec().to_json()
    array = next((node for node in spec_objects(spec) if node["driver"] in MARKERS), None)
    if array is None:
        return Description({}, labels)
    metadata, marker = array.get("metadata", {}), MARKERS[array["driver"]]
    if array["driver"] != "zarr":
        return Description(metadata.get("attributes", metadata), labels, marker)
    attributes = _version_2_attributes(store, name)
    if isinstance(names := attributes.get("_ARRAY_DIMENSIONS"), list):
        attributes.setdefault("_FillValue", metadata.get("fill_value"))
        # A view may have dropped or moved dimensions.
        unmoved = [{"input_dimension": number} for number in range(store.rank)]
        for label, output in zip(names, spec["transform"].get("output", unmoved), strict=False):
            if (number := output.get("input_dimension")) is not None:
                labels[number] = labels[number] or str(label)
    return Description(attributes, labels, marker)


def _version_2_attributes(store: Any, name: str) -> dict[str, Any]:
    try:
        attributes = json.loads(read_key(store.kvstore, ".zattrs", name) or "{}")
    except ValueError as error:
        warnings.warn(f"The attributes of {name} are no JSON: {error}", stacklevel=1)
        return {}
    except SourceError as error:
        if not isinstance(error.__cause__, PermissionError):  # Buckets may hide what is absent.
            raise
        return {}
    return attributes if isinstance(attributes, dict) else {}


def warn_if_encoded(attributes: dict[str, Any], name: str) -> None:
    """Records are the stored numbers. Says so where they stand for others, and how to get those."""
    scale, offset = (_numbers(attributes.get(key)) for key in ("scale_factor", "add_offset"))
    gaps = {key: _numbers(attributes.get(key)) for key in ("_FillValue", "missing_value")}
    found, value = [], "x"
    if str(attributes.get("_Unsigned")).lower() == "true":
        found, value = ["_Unsigned"], "x.view(f'u{x.itemsize}')"
    if scale not in ([], [1]):
        found, value = [*found, "scale_factor"], f"{value} * {float(scale[0])}"
    if offset not in ([], [0]):
        found, value = [*found, "add_offset"], f"{value} + {float(offset[0])}"
    if missing := [number for numbers in gaps.values() for number in numbers]:
        found += [key for key in gaps if gaps[key]]
        # Compared in the stored type, since few decimals are exact in float32.
        value = f"np.where(np.isin(x, np.array({missing}).astype(x.dtype)), np.nan, {value})"
    if found:
        warnings.warn(
            f"{name} has {', '.join(found)}, which TensorStore does not apply: records hold the "
            f"stored numbers. To get their values, add .map(lambda x: {value})",
            stacklevel=3,
        )
    elif " since " in (units := str(attributes.get("units"))):
        warnings.warn(
            f"{name} holds times, and its records are the stored numbers of {units!r}. To get "
            "dates, open it with xarray.",
            stacklevel=3,
        )


def _numbers(value: Any) -> list[float]:
    """The finite numbers in an attribute. In zarr 3, xarray writes a float in Base64."""
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        with contextlib.suppress(ValueError, struct.error):
            value = list(struct.unpack("<d", base64.b64decode(value)))
    values = value if isinstance(value, list) else [value]
    return [each for each in values if type(each) in (int, float) and math.isfinite(each)]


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
        attributes, labels, self._marker = describe(store, self._name())
        axis = _checked_axis(store, axis, labels)
        warn_if_encoded(attributes, self._name())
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

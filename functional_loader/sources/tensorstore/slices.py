"""Slices of a zarr or N5 array. One read decodes each chunk that it touches once.

TensorStore ignores an array's attributes, so they are read here: they name its dimensions, and say
what its numbers stand for. A read fails if the array was removed or, on a local disk, if a chunk
that it touched was written after the source was opened.
"""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import hashing
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.adapters.chunked import ArrayLayout, Selection, whole_selection
from functional_loader.sources.adapters.unpacking import unpacking_for, with_version_2_fill
from functional_loader.sources.changes import ChangeCheck, indices_of
from functional_loader.sources.tensorstore import specs
from functional_loader.sources.tensorstore.chunk_files import check_chunk_files, local_spec
from functional_loader.sources.tensorstore.specs import MARKERS, attempt, read_key, spec_objects
from functional_loader.storage import checksums, local
from functional_loader.storage.block_reads import check_range
from functional_loader.storage.file_source import checked_index, checked_indices
from functional_loader.storage.locations import is_url


class _Metadata(NamedTuple):
    """An array's attributes, as xarray would read them.

    Attributes:
        labels: The name of each of the store's dimensions, or "".
        marker: The file that describes the array, and is there for as long as the array is.
    """

    attributes: dict[str, Any]
    labels: list[str]
    marker: str | None = None


def _metadata(store: Any, name: str, unpack: bool | None) -> _Metadata:
    labels = list(store.domain.labels)
    if store.kvstore is None:
        return _Metadata(_attributes_of_layers(store, name, unpack), labels)
    spec = store.spec().to_json()
    array = next((node for node in spec_objects(spec) if node["driver"] in MARKERS), None)
    if array is None:
        return _Metadata({}, labels)
    attributes = _attributes(array, store.kvstore, name, unpack)
    names = attributes.get("_ARRAY_DIMENSIONS")
    if array["driver"] == "zarr" and isinstance(names, list):
        # A view may have dropped or moved dimensions.
        unmoved = [{"input_dimension": number} for number in range(store.rank)]
        for label, output in zip(names, spec["transform"].get("output", unmoved), strict=False):
            number = output.get("input_dimension")
            if number is not None:
                labels[number] = labels[number] or str(label)
    return _Metadata(attributes, labels, MARKERS[array["driver"]])


def _attributes(array: dict[str, Any], files: Any, name: str, unpack: bool | None) -> Any:
    """The attributes of the array with this spec, whose folder is the key-value store `files`."""
    metadata = array.get("metadata", {})
    if array["driver"] != "zarr":
        return metadata.get("attributes", metadata)
    try:
        attributes = json.loads(read_key(files, ".zattrs", name) or "{}")
    except ValueError as error:
        if unpack is not False:
            raise SourceError(
                f"The .zattrs file of {name} is corrupt, so it is unknown whether the array is "
                f"packed: {error}. Restore it, or pass unpack=False for the stored numbers."
            ) from None
        return {}
    except SourceError as error:
        # Without the right to list a bucket, an absent key is answered with 403.
        if not isinstance(error.__cause__, PermissionError):
            raise
        return {}
    if not isinstance(attributes, dict):
        return {}
    return with_version_2_fill(attributes, metadata.get("fill_value"))


def _attributes_of_layers(store: Any, name: str, unpack: bool | None) -> dict[str, Any]:
    """The attributes of arrays that are stacked or concatenated, which must all be packed alike."""
    if unpack is False:
        return {}
    found = []
    for node in spec_objects(specs.full_spec(store)):
        if node["driver"] in MARKERS:
            attributes = _attributes(node, specs.open_files(node["kvstore"], name), name, unpack)
            unpacking = unpacking_for(attributes, store.dtype.numpy_dtype, True, name, _CALL)
            found.append((repr(unpacking), attributes))
    if len({packing for packing, _ in found}) > 1:
        raise PipelineError(
            f"{name} is joined with arrays that are packed differently. Make a source of each, "
            "with unpack=True, and join those with fl.concat; or pass unpack=False for the "
            "stored numbers."
        )
    return dict(found[0][1]) if found else {}


_CALL = "sources.TensorStore(store"


class TensorStore:
    """A zarr v2, zarr v3 or N5 array. A record is a slice along `axis`, as a NumPy array.

    A block is the records of one chunk (in a sharded array, of one inner chunk).

    Args:
        store: The array's folder or URL, a TensorStore spec, or an open store or a view of one.
            It is only ever read, whatever mode a spec asks for.
        axis: The number or the label of the dimension that counts records.
        unpack: As in `ChunkedArray`: True gives the values that packed numbers stand for, and
            False the stored numbers.

    - For a group, pass a dict of its arrays. Text, dates, objects and zarr v2's filters are
      refused, and so is a structured type unless a spec names one "field". Open those with zarr or
      xarray.
    - An absent chunk reads as the fill value. To make it an error, pass a spec with
      `"fill_missing_data_reads": False`. It is always one if the server answers it with 403.
    - A local chunk that is written or deleted during a run is an error. In an object store it goes
      unnoticed.
    - A store in memory is copied once for all workers. Worker processes refuse a transaction.
    - N5's axes come in the reverse of zarr's order, so pass `axis=-1` or `store.T`.
    - TensorStore makes its own requests, without the `remote` extra. It follows `AWS_ENDPOINT_URL`,
      `AWS_REGION` and `AWS_SKIP_SIGNATURE`, but not a profile's endpoint. For Azure, use the
      array's `https://` URL. The package sets `TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS` to 60
      unless you have set it.
    """

    def __init__(self, store: Any, axis: int | str = 0, *, unpack: bool | None = None) -> None:
        ts, store = specs.library(), specs.open_store(store)
        self._locations = specs.locations_of(store)
        _check_readable(store, self._name())
        attributes, labels, self._marker = _metadata(store, self._name(), unpack)
        axis = _checked_axis(store, axis, labels)
        dtype = store.dtype.numpy_dtype
        self._unpacking = unpacking_for(attributes, dtype, unpack, self._name(), _CALL)
        self._fill = 0 if not self._marker or store.fill_value is None else store.fill_value.flat[0]
        self._place = axis, list(store.origin), list(store.shape)
        # Explicit bounds keep a worker's view the same even if the array has grown since.
        store = store[ts.d[:].mark_bounds_implicit[False].translate_to[0]][ts.d[axis].transpose[0]]
        self._store, self._spec, self._shape = specs.anchored(store), None, tuple(store.shape)
        self._changes, self._local_spec = ChangeCheck(), local_spec(self._store)
        chunks = _chunks(store)
        self._row_chunks = chunks[0]
        dims = (labels[axis], *labels[:axis], *labels[axis + 1 :])
        pairs = zip(chunks, self._shape, strict=True)
        sizes = tuple(max(length, 1) if own is None else own for own, length in pairs)
        is_chunked = any(own is not None for own in chunks)
        self.layout = ArrayLayout(self._shape, dtype.itemsize, dims, sizes if is_chunked else None)
        if self._row_chunks is not None:
            self.read_block = self._read_block

    def __len__(self) -> int:
        return int(self._shape[0])

    def __getitem__(self, index: int) -> Any:
        index = checked_index(index, len(self))
        return self._read((slice(index, index + 1),), lambda: f"record {index}")[0]

    def __getitems__(self, indices: Sequence[int]) -> Array:
        rows = checked_indices(indices, len(self))
        return self._read((rows,), lambda: f"some of records {rows.min()} to {rows.max()}")

    def __repr__(self) -> str:
        return f"TensorStore({self._name()!r}, shape={self._shape[1:]}, records={len(self)})"

    def __getstate__(self) -> dict[str, Any]:
        spec = self._spec if self._spec is not None else specs.portable(self._store)
        if spec is None:  # Another process would find such a store empty, and read its fill value.
            spec = self._read_stored((slice(None),), lambda: "its records")
        return {**vars(self), "_store": None, "_spec": spec}

    @property
    def blocks(self) -> Array | int:
        """The number of records in each chunk. An array without chunks does not have this."""
        if self._row_chunks is None:
            raise AttributeError("This TensorStore has no chunks along its axis.")
        return self._row_chunks

    @property
    def identity(self) -> str:
        """A digest of the axis and the bounds."""
        return f"{hashing.digest(*self._place):016x}"

    @property
    def remote(self) -> bool:
        """Whether reads wait on a network."""
        return any(map(is_url, self._locations))

    def read_box(self, box: Selection) -> Array:
        """The values within a slice of each axis. `axis` comes first."""
        return self._read(box, lambda: "a patch")

    def record_name(self, index: int) -> str:
        """The array's name, and the record's index in it."""
        axis, origin, _ = self._place
        at = ":, " * axis + str(origin[axis] + checked_index(index, len(self)))
        return f"{os.path.basename(self._name())}[{at}]"

    def _name(self) -> str:
        return self._locations[0] if self._locations else "array in memory"

    def _checksums(self) -> list[checksums.Checksum]:
        return [checksums.of_records(self)]

    def _earlier_checksum(self, files: int, records: int) -> checksums.Checksum:
        return checksums.of_first_records(self, records)

    def _read_block(self, start: int, stop: int) -> Array:
        check_range(start, stop, len(self))
        return self._read((slice(start, stop),), lambda: f"records {start} to {stop - 1}")

    def _read(self, selection: Selection, what: Callable[[], str]) -> Array:
        stored = self._read_stored(selection, what)
        return self._unpacking.apply(stored) if self._unpacking else stored

    def _read_stored(self, selection: Selection, what: Callable[[], str]) -> Array:
        if isinstance(self._spec, np.ndarray):
            return np.array(self._spec[selection])
        if self._store is None:
            self._store = specs.open_store(self._spec, listed=True)
        try:
            data: Array = attempt(
                lambda: self._store[selection].read().result(),
                lambda: f"Cannot read {what()} of {self._name()}",
                listed=True,
            )
        except SourceError:
            self._check_unchanged(selection)  # A chunk that is being written looks corrupt.
            raise
        self._check_still_there(data)
        self._check_unchanged(selection)
        return data

    def _check_unchanged(self, selection: Selection) -> None:
        if self._local_spec:
            indices = map(indices_of, whole_selection(selection, len(self._shape)), self._shape)
            check_chunk_files(self._local_spec, list(indices), self._changes)

    def _check_still_there(self, data: Array) -> None:
        """An absent chunk stands for the fill value, so a removed array would read as that."""
        name = self._name()
        if self._locations and not is_url(name):
            local.stat(name)
        if not self._marker or not _has_blank_record(data, self._fill):
            return
        if specs.read_key(self._store.kvstore, self._marker, name) is None:
            raise local.changed(name, f"its {self._marker} does not exist any more")


def _chunks(store: Any) -> list[int | Array | None]:
    """For each axis, the length of a chunk or of every chunk in turn. None if it has no chunks."""
    layout, unknown = store.chunk_layout, [None] * store.rank
    sizes, origins = layout.read_chunk.shape or unknown, layout.grid_origin or unknown
    chunks: list[int | Array | None] = []
    for length, size, origin in zip(store.shape, sizes, origins, strict=True):
        first = (origin or 0) % size if size else 0
        if first:  # A view that begins within a chunk.
            chunks.append(np.diff(np.arange(first, length, size), prepend=0, append=length))
        else:
            chunks.append(size or None)
    return chunks


def _has_blank_record(data: Array, fill: Any) -> bool:
    """Whether any row holds nothing but the fill value."""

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

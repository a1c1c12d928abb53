"""Finds the arrays in what a user passes to `Patches`, and which of their axes the patches cut."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.tensors import Array, is_tensor, to_numpy
from functional_loader.errors import PipelineError
from functional_loader.sources.adapters.chunked import ArrayLayout, ChunkedArray, derives_from
from functional_loader.sources.tensorstore.slices import TensorStore
from functional_loader.sources.window_axis import time_coordinate

# A variable that lacks an axis would be decoded again at every step along it. Up to this many
# bytes, it is read once and held in memory instead.
_MOST_HELD = 2**26


class Variable(NamedTuple):
    """An array, and where the patches' axes lie in it.

    Attributes:
        array: A NumPy array, or a source that has `read_box`.
        axes: For each axis of the patches, its number in this array, or None if it lacks it.
    """

    array: Any
    layout: ArrayLayout
    axes: tuple[int | None, ...]

    def box(self, slices: Sequence[slice]) -> tuple[slice, ...]:
        """The index that applies a slice of each of the patches' axes to this array."""
        box = [slice(None)] * len(self.layout.shape)
        for axis, own in zip(self.axes, slices, strict=True):
            if axis is not None:
                box[axis] = own
        return tuple(box)

    def read(self, slices: Sequence[slice]) -> "Variable":
        """The part within these slices, in memory."""
        box = self.box(slices)
        is_held = isinstance(self.array, np.ndarray)
        values = self.array[*box, ...] if is_held else self.array.read_box(box)
        return Variable(values, self.layout, self.axes)

    def bytes_within(self, lengths: Sequence[int]) -> int:
        """The size of a part that is at most this long on each of the patches' axes."""
        box = self.box([slice(length) for length in lengths])
        shape = [len(range(n)[own]) for n, own in zip(self.layout.shape, box, strict=True)]
        return math.prod(shape) * self.layout.itemsize


class Variables(NamedTuple):
    """The arrays of one volume.

    Attributes:
        lengths: The length of each of the patches' axes.
        times: For each of those axes, its name and its time coordinate, or None.
    """

    by_name: dict[Any, Variable]
    lengths: list[int]
    times: list[tuple[Any, Array | None]]


def variables_of(data: Any, keys: Sequence[Any], by_position: bool) -> Variables:
    """The arrays in `data`, cut along the dimensions that `keys` name or number.

    Args:
        by_position: Whether `keys` stand for the entries of a tuple. They then mean the leading
            axes of the array that has the most, and other arrays match those by name if they can.
    """
    given = _named_arrays(data)
    arrays = {name: _opened(name, array) for name, array in given.items()}
    layouts = {name: _layout(arrays[name], given[name]) for name in given}
    widest = max(layouts.values(), key=lambda layout: len(layout.shape))
    dims = [_dimension(key, widest, layouts) for key in keys]

    by_name = {}
    for name, layout in layouts.items():
        pairs = zip(keys, dims, strict=True)
        axes = tuple(_axis_in(name, layout, key, dim, by_position) for key, dim in pairs)
        cut = [axis for axis in axes if axis is not None]
        if len(set(cut)) < len(cut):
            raise PipelineError(f"size names one axis of {name!r} twice, in {list(keys)}.")
        by_name[name] = _held_if_small(Variable(arrays[name], layout, axes))

    lengths = [_length(by_name, number, key) for number, key in enumerate(keys)]
    return Variables(by_name, lengths, [(dim, _times(given, dim)) for dim in dims])


def _named_arrays(data: Any) -> dict[Any, Any]:
    """Each field of a record, with the array that it is cut from."""
    if derives_from(data, "xarray", "Dataset"):
        arrays = dict(data.data_vars)
    elif derives_from(data, "zarr", "Group"):
        arrays = dict(sorted(data.arrays()))
    elif derives_from(data, "netCDF4", "Dataset"):
        arrays = dict(data.variables)
    else:
        arrays = dict(data) if isinstance(data, Mapping) else {"data": data}
    if not arrays:
        raise PipelineError(f"Patches finds no array in this {type(data).__name__}.")
    for array in [data, *arrays.values()]:
        if derives_from(array, "xarray", "Dataset", "DataArray"):
            for name, coordinate in array.coords.items():
                arrays.setdefault(name, coordinate)
    return arrays


def _opened(name: Any, array: Any) -> Any:
    """`array` as a NumPy array if it is in memory, and otherwise as a source with `read_box`."""
    if isinstance(array, ChunkedArray | TensorStore):
        return array
    is_path = isinstance(array, os.PathLike) or (isinstance(array, str) and name == "data")
    if is_path or derives_from(array, "tensorstore", "TensorStore"):
        return TensorStore(array)
    if derives_from(array, "xarray", "DataArray", "Variable"):
        is_loaded = getattr(array, "variable", array)._in_memory
        return np.asarray(array.values) if is_loaded or not array.ndim else ChunkedArray(array)
    if isinstance(array, np.ndarray) or is_tensor(array) or np.isscalar(array):
        return to_numpy(array)
    if derives_from(array, "jaxlib", "ArrayImpl"):
        return to_numpy(array)
    if getattr(array, "shape", None) == ():
        return to_numpy(array[...])
    return ChunkedArray(array)


def _layout(array: Any, given: Any) -> ArrayLayout:
    if not isinstance(array, np.ndarray):
        layout: ArrayLayout = array.layout
        return layout
    is_labelled = derives_from(given, "xarray", "DataArray", "Variable")
    dims = given.dims if is_labelled else ("",) * array.ndim
    return ArrayLayout(array.shape, array.itemsize, dims, None)


def _dimension(key: Any, widest: ArrayLayout, layouts: dict[Any, ArrayLayout]) -> Any:
    """The name of the dimension that a key of `size` means, or "" if it has none."""
    if isinstance(key, int):
        if not -len(widest.shape) <= key < len(widest.shape):
            raise PipelineError(f"size has an axis {key}, but the data's shape is {widest.shape}.")
        return widest.dims[key]
    names = list(dict.fromkeys(dim for layout in layouts.values() for dim in layout.dims if dim))
    if key not in names:
        known = f"only {names}" if names else "since they have no names. Use the axes' numbers"
        raise PipelineError(f"size names {key!r}, and the data has no such dimension, {known}.")
    return key


def _axis_in(name: Any, layout: ArrayLayout, key: Any, dim: Any, by_position: bool) -> int | None:
    """Where an array has the axis that `key` means, whose name is `dim`. None if it lacks it."""
    rank = len(layout.shape)
    if not rank:
        return None
    if dim and dim in layout.dims:
        return layout.dims.index(dim)
    if dim and all(layout.dims):
        return None
    if not isinstance(key, int):
        raise PipelineError(
            f"{name!r} has no names for its dimensions, so it is unknown whether one is {key!r}. "
            "Wrap it in an xarray.DataArray, or give size the axes' numbers."
        )
    if -rank <= key < rank:
        return key % rank
    if by_position:
        raise PipelineError(
            f"{name!r} has the shape {layout.shape}, so it is unknown which of size's axes it "
            "lacks. Give size as a dict of axis numbers. Negative ones count from the last axis, "
            "as in {-3: 4, -2: 64, -1: 64}."
        )
    return None


def _held_if_small(variable: Variable) -> Variable:
    layout = variable.layout
    if None not in variable.axes or math.prod(layout.shape) * layout.itemsize > _MOST_HELD:
        return variable
    return variable.read([slice(None)] * len(variable.axes))


def _length(by_name: dict[Any, Variable], number: int, key: Any) -> int:
    """The length of one of the patches' axes, on which all arrays that have it must agree."""
    lengths = {}
    for name, variable in by_name.items():
        axis = variable.axes[number]
        if axis is not None:
            lengths[name] = variable.layout.shape[axis]
    if len(set(lengths.values())) > 1:
        raise PipelineError(
            f"The arrays differ in length along axis {key!r}: {lengths}. If some have channels "
            "first, give size as a dict of negative axis numbers, as in {-2: 64, -1: 64}."
        )
    return next(iter(lengths.values()))


def _times(given: dict[Any, Any], dim: Any) -> Array | None:
    coordinates = (time_coordinate(array, dim) for array in given.values())
    return next((times for times in coordinates if times is not None), None)

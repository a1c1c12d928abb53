"""Turns whatever holds a user's records into a `Source`, without importing its library."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arrays import ArrayRows, Columns
from functional_loader._util.pickling import SharedList
from functional_loader._util.tensors import is_tensor, to_numpy
from functional_loader.errors import PipelineError
from functional_loader.sources.adapters import chunked
from functional_loader.sources.adapters.chunked import derives_from
from functional_loader.sources.protocol import Source


def as_source(data: Any) -> Source | Columns:
    """`data` as a source. A dict, a tuple or a data frame becomes a source for each column."""
    if isinstance(data, str | bytes | os.PathLike):
        raise PipelineError(
            f"{data!r:.80} is text or a path, not a set of records. To read files, use a class of "
            "functional_loader.sources, such as ImageFolder(path); put other records in a list."
        )
    if derives_from(data, "torch", "IterableDataset") or derives_from(
        data, "datasets", "IterableDataset"
    ):
        raise _no_index(data)
    if isinstance(data, np.ndarray) or is_tensor(data) or derives_from(data, "jaxlib", "ArrayImpl"):
        if not data.ndim:
            raise PipelineError("An array with no dimensions has no rows to serve as records.")
        return ArrayRows(to_numpy(data))
    if isinstance(data, list):
        return SharedList(data)
    if (opened := _chunked(data)) is not None:
        return opened
    # Other mappings, such as a tokenizer's output or an .npz file, are columns if they have names.
    named = isinstance(data, Mapping) and isinstance(next(iter(data), ""), str)
    if named or isinstance(data, tuple | dict):
        return _columns(data)
    if derives_from(data, "pandas", "DataFrame"):
        if not data.columns.is_unique:
            raise PipelineError("The data frame has two columns of one name. Rename one.")
        return _columns({name: data[name] for name in data.columns})
    if derives_from(data, "pandas", "Series", "Index"):
        return _series(data)
    if derives_from(data, "polars", "DataFrame"):
        data = data.to_arrow()
    if derives_from(data, "pyarrow", "Table", "RecordBatch"):
        from functional_loader.sources.arrow.rows import ArrowRows

        return ArrowRows(data)
    if derives_from(data, "pyarrow", "Array", "ChunkedArray"):
        return _Field(as_source(sys.modules["pyarrow"].table({"value": data})), "value")
    if derives_from(data, "tensorstore", "TensorStore"):
        from functional_loader.sources.tensorstore.slices import TensorStore

        return TensorStore(data)
    if not isinstance(data, Source):
        raise _no_index(data)
    _check_length(data)
    return data


def _check_length(source: Source) -> None:
    try:
        is_too_long = len(source) > 2**62
    except OverflowError:  # `len` gives at most 2**63 - 1.
        is_too_long = True
    if is_too_long:
        raise PipelineError(
            f"This {type(source).__name__} has over 2**62 records, which is the limit. Give it "
            "fewer: a pipeline goes on from epoch to epoch, so endless data needs no huge length."
        )


def _chunked(data: Any) -> Source | Columns | None:
    if chunked.is_chunked(data):
        return chunked.ChunkedArray(data)
    if derives_from(data, "xarray", "DataArray", "Variable"):
        return chunked.XarrayRows(data)
    if derives_from(data, "xarray", "Dataset"):
        return _columns(chunked.record_variables(data))
    return None


class _Field:
    """One field of a source whose records are dicts."""

    def __init__(self, rows: Any, name: str) -> None:
        self._rows, self._name = rows, name

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index][self._name]


def _no_index(data: Any) -> PipelineError:
    return PipelineError(
        f"A source needs __len__ and __getitem__, and this {type(data).__name__} cannot be read "
        "by index. For data that can only be iterated, use fl.stream(parts, read)."
    )


def _series(series: Any) -> Source:
    if not isinstance(series.dtype, np.dtype) and series.hasnans:
        # to_numpy would turn the integers around a missing value into floats.
        return ArrayRows(series.to_numpy(dtype=object, na_value=None))
    return ArrayRows(series.to_numpy())


def _columns(data: Mapping[Any, Any] | tuple[Any, ...]) -> Columns:
    branches = trees.children(data)
    if not branches:
        raise PipelineError(f"The source is an empty {type(data).__name__}: it has no columns.")
    columns = {}
    for name, column in branches.items():
        try:
            columns[name] = as_source(column)
        except PipelineError as error:
            raise PipelineError(
                f"A dict or a tuple is read as columns, and column {name!r} is not one (records "
                f"go in a list). {error}"
            ) from None
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise PipelineError(f"Columns must be equally long, and these have the lengths {lengths}.")
    return Columns(trees.rebuild(data, columns))

"""Builds time windows from rows. One read asks for each row, of each column, at most once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from functional_loader import trees
from functional_loader.errors import PipelineError
from functional_loader.sources.adapters.arrays import Columns
from functional_loader.sources.adapters.description import describe
from functional_loader.sources.protocol import Source
from functional_loader.tensors import Array, is_tensor, to_numpy

_NUMBERS = (np.ndarray, np.generic, int, float, complex, list)


@dataclass(frozen=True)
class WindowRows:
    """A source of the windows around some rows.

    Attributes:
        rows: The source of the rows.
        places: For each window: its own row, and the first and the last row of its episode.
    """

    rows: Any
    offsets: Mapping[Any, Array]
    pad: bool
    places: Array

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> dict[Any, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[Any, Any]]:
        if not len(indices):
            return []
        own, first, last = self.places[np.asarray(indices)].T
        wanted = {name: own[:, None] + offsets for name, offsets in self.offsets.items()}
        rows = {name: at.clip(first[:, None], last[:, None]) for name, at in wanted.items()}
        read = _from_columns if isinstance(self.rows, Columns) else _from_records
        records = read(self.rows, own, rows)
        if self.pad:
            for name, at in wanted.items():
                for record, is_pad in zip(records, at != rows[name], strict=True):
                    record[f"{name}_is_pad"] = is_pad
        return records


class Excerpt:
    """The rows of a source from `start` on, under the indices that they have there."""

    def __init__(self, rows: Source, start: int) -> None:
        self._rows, self._start = rows, start

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return describe(self._rows).read([index - self._start for index in indices])


def _from_columns(source: Columns, own: Array, rows: dict[Any, Array]) -> list[dict[Any, Any]]:
    fields = {}
    for name, branch in source.tree.items():
        at = rows.get(name, own)
        distinct, inverse = np.unique(at.ravel(), return_inverse=True)
        column = branch if trees.children(branch) is None else Columns(branch)
        values, inverse = describe(column).read(distinct.tolist()), inverse.reshape(at.shape)
        if isinstance(values, np.ndarray):
            fields[name] = list(values[inverse])
        elif name in rows:
            fields[name] = [_stack([values[i] for i in window]) for window in inverse.tolist()]
        else:
            fields[name] = [values[i] for i in inverse.tolist()]
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def _from_records(source: Source, own: Array, rows: dict[Any, Array]) -> list[dict[Any, Any]]:
    distinct = np.unique(np.concatenate([own, *(at.ravel() for at in rows.values())])).tolist()
    read = describe(source).read(distinct)
    found = {row: read[number] for number, row in enumerate(distinct)}
    records = [dict(found[row]) for row in own.tolist()]
    for name, at in rows.items():
        for row, record in found.items():
            if name not in record and row in at:
                raise PipelineError(f"Row {row} has no field {name!r}, which offsets names.")
        for record, window in zip(records, at.tolist(), strict=True):
            record[name] = _stack([found[row][name] for row in window])
    return records


def _stack(values: list[Any]) -> Any:
    """Numbers of one shape become an array with time first. Anything else stays a list."""
    branches = [trees.children(value) for value in values]
    trees_of = [found for found in branches if found is not None]
    if len(trees_of) == len(values) and all(b.keys() == trees_of[0].keys() for b in trees_of):
        stacked = {key: _stack([found[key] for found in trees_of]) for key in trees_of[0]}
        return trees.rebuild(values[0], stacked)
    if not all(isinstance(value, _NUMBERS) or is_tensor(value) for value in values):
        return values
    try:
        array = np.array([to_numpy(value) for value in values])
    except ValueError:
        return values
    return values if array.dtype.kind in "OSUT" else array

"""Many records at once, with no Python object for a row.

They are held as the tree of one record, with a *column* at each leaf. A column is an array, which
is what collating its values would give; a `Ragged`; or a plain list of the values. Nothing else
refers to an array's memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arrays import stacks
from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array

Empty: TypeAlias = Callable[[tuple[int, ...], Any], Array]

# Each part costs a call for every column. With fewer rows for each part, rows are faster.
_LEAST_ROWS_PER_PART = 6


class Ragged:
    """One flat array for each row: `values` holds them end to end."""

    def __init__(self, values: Array, lengths: Array) -> None:
        self.values, self.lengths = values, lengths

    @staticmethod
    def cut(values: Array, starts: Array, lengths: Array) -> "Ragged":
        """The rows that begin at `starts` in `values`."""
        return Ragged(values.take(spans(starts, lengths)), lengths)

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes)

    def rows(self) -> list[Array]:
        return [self.values[a:b] for a, b in pairwise(bounds_of(self.lengths).tolist())]


def spans(starts: Array, lengths: Array) -> Array:
    """The ranges of these starts and lengths, end to end."""
    bounds = bounds_of(lengths)
    indices: Array = np.repeat(starts - bounds[:-1], lengths)
    indices += np.arange(len(indices))
    return indices


def from_blocks(bounds: Array, indices: Array, read: Callable[[int, Array], Any]) -> Any:
    """The columns of records `indices`, from `read(block, places)` for each block that has any."""
    blocks = bounds.searchsorted(indices, "right") - 1
    return from_parts(blocks, lambda block, rows: read(block, indices[rows] - bounds[block]))


def from_parts(owners: Array, read: Callable[[int, Array], Any], empty: Empty = np.empty) -> Any:
    """Columns whose rows come from the parts that `owners` names, by `read(part, its rows)`.

    Gives None if `read` does, if the parts have different fields, or, without reading, if the rows
    are so scattered that reading them one by one is faster.
    """
    # NumPy sorts integers of up to 16 bits by radix, which is many times as fast.
    keys = owners - owners.min() if len(owners) else owners
    by_part = keys.astype(np.min_scalar_type(keys.max(initial=0))).argsort(kind="stable")
    starts = np.flatnonzero(np.diff(owners[by_part], prepend=-1))
    if not 0 < len(starts) <= max(1, len(owners) // _LEAST_ROWS_PER_PART):
        return None
    # The first row's part is read first, so that it decides the order of fields, as in collating.
    rows = sorted(np.split(by_part, starts)[1:], key=lambda own: own[0])
    parts = []
    for own in rows:
        part = read(int(owners[own[0]]), own)
        if part is None:
            return None
        parts.append(part)
    if len(parts) == 1:
        return parts[0]
    order = np.empty_like(by_part)
    order[np.concatenate(rows)] = np.arange(len(owners))
    return _fieldwise(parts, partial(_merged, rows, order, empty))


def from_records(records: Any) -> Any:
    """The columns of a list of records, or None if they have different fields."""
    if type(records) is np.ndarray and stacks(records):
        return records
    return _fieldwise(list(records), list)


def values_of(column: Any) -> list[Any]:
    """Each row's value."""
    return column.rows() if isinstance(column, Ragged) else list(column)


def select(column: Any, rows: list[int]) -> Any:
    """These rows of a list, an array or a tensor."""
    return [column[row] for row in rows] if isinstance(column, list) else column[rows]


def _fieldwise(parts: Sequence[Any], join: Callable[[Sequence[Any]], Any]) -> Any:
    """The tree that all parts have, with `join` of their leaves. None if their trees differ."""
    if all(type(part) is np.ndarray for part in parts):
        return join(parts)
    fields = trees.children(parts[0])
    if fields is None:
        one_of_each_type = dict(zip(map(type, parts), parts, strict=True)).values()
        return join(parts) if all(trees.children(one) is None for one in one_of_each_type) else None
    others: list[Any] = list(map(trees.children, parts))
    if any(other is None or other.keys() != fields.keys() for other in others):
        return None
    joined = {key: _fieldwise([other[key] for other in others], join) for key in fields}
    return None if any(own is None for own in joined.values()) else trees.rebuild(parts[0], joined)


def _merged(rows: Sequence[Array], order: Array, empty: Empty, parts: Sequence[Any]) -> Any:
    """One column, in which `parts[n]` fills the rows `rows[n]`.

    `order` gives, for each row of the result, its place in the parts laid end to end.
    """
    kinds = set(map(type, parts))
    if kinds == {np.ndarray} and len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
        column = empty((len(order), *parts[0].shape[1:]), parts[0].dtype)
        if column.ndim == 1:  # For single numbers, two simple copies beat one scattered one.
            return np.concatenate(parts, dtype=column.dtype).take(order, out=column, mode="clip")
        for own, part in zip(rows, parts, strict=True):
            column[own] = part
        return column
    if kinds == {Ragged} and len({part.values.dtype for part in parts}) == 1:
        lengths = np.concatenate([part.lengths for part in parts])
        values = np.concatenate([part.values for part in parts])
        return Ragged.cut(values, bounds_of(lengths)[order], lengths[order])
    listed = list(chain.from_iterable(map(values_of, parts)))
    return list(map(listed.__getitem__, order.tolist()))

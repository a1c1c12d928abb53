"""A decoded block of a wide table, with the numbers of each row side by side.

A shuffled batch takes scattered rows. From Arrow's columns, every single number is then a miss of
the processor's cache. From here, a whole row's numbers are one short copy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from functional_loader._util.columns import Empty
from functional_loader._util.tensors import Array
from functional_loader.sources.arrow import buffers
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.arrow.values import widened

_LEAST_COLUMNS = 4
_TILE_BYTES = 2**19  # Rows are visited once for each column, so these must stay in the cache.


def packed(table: Any, origin: tuple[str, int], stored_types: bool) -> "PackedRows | ArrowRows":
    """The rows of a pyarrow `Table` or `RecordBatch`, in the form that is faster to shuffle."""
    batches = table.to_batches() if hasattr(table, "to_batches") else [table]
    names = [
        field.name
        for field, column in zip(table.schema, table.columns, strict=True)
        if str(field.type) in buffers.DTYPES and field.type != "bool" and not column.null_count
    ]
    if len(names) < _LEAST_COLUMNS or len(batches) != 1 or "" in names:
        return ArrowRows(table, origin, stored_types)
    columns = {name: buffers.numbers(batches[0][name]) for name in names}
    numbers = _side_by_side({name: _narrowed(own) for name, own in columns.items()}, table.num_rows)
    types = {name: column.dtype.type for name, column in columns.items()} if stored_types else None
    others = [name for name in table.schema.names if name not in columns]
    rest = ArrowRows(table.select(others), origin, stored_types) if others else None
    return PackedRows(table.schema.names, numbers, rest, types)


def _narrowed(column: Array) -> Array:
    """Ids and counts seldom need their type's width, and shorter rows are faster to copy."""
    if column.dtype.kind == "f" or (bits := np.bitwise_or.reduce(column)) < 0:
        return column
    return column.astype(np.min_scalar_type(bits), copy=False)


def _side_by_side(columns: dict[str, Array], count: int) -> Array:
    widest_first = sorted(columns, key=lambda name: -columns[name].itemsize)  # It leaves no gaps.
    fields = np.dtype([(name, columns[name].dtype) for name in widest_first], align=True)
    rows, tile = np.empty(count, fields), max(_TILE_BYTES // fields.itemsize, 256)
    pairs = [(rows[name], column) for name, column in columns.items()]
    for start in range(0, count, tile):
        for field, column in pairs:
            field[start : start + tile] = column[start : start + tile]
    return rows


class PackedRows:
    """`numbers` has a field for each column of numbers with no null, and `rest` the others.

    `types` has the fields' stored types, if records are to keep them.
    """

    def __init__(
        self, names: Sequence[str], numbers: Array, rest: ArrowRows | None, types: Any
    ) -> None:
        self._names, self._rest, self._types = names, rest, types
        # As plain bytes, a row is copied at once and not field by field.
        self._fields, self._bytes = numbers.dtype, numbers.view(np.uint8).reshape(len(numbers), -1)
        self._packed: Sequence[str] = numbers.dtype.names or ()
        self._form = repr((names, numbers.dtype, types))

    def __len__(self) -> int:
        return len(self._bytes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._bytes[index].view(self._fields)[0]
        values = dict(zip(self._packed, row.item(), strict=True))
        if self._types:
            values = {name: kind(row[name]) for name, kind in self._types.items()}
        return self._joined(values, self._rest[index] if self._rest else {})

    def read_columns(self, indices: Array) -> Any:
        return self.unpacked(self.read_packed(indices), np.empty)

    def read_packed(self, indices: Array) -> tuple[Array, Any]:
        """The rows' numbers as bytes, and their other columns."""
        others = self._rest.read_columns(indices) if self._rest else {}
        return self._bytes.take(indices, axis=0), others

    def packs_like(self, other: object) -> bool:
        """Whether `unpacked` can take the other's rows too, so that they are joined as bytes."""
        return type(other) is PackedRows and self._form == other._form

    def unpacked(self, packed: tuple[Array, Any], empty: Empty) -> dict[str, Any]:
        rows, numbers = packed[0].view(self._fields)[:, 0], dict[str, Any]()
        for name in self._packed:
            if self._types:
                numbers[name] = empty(rows.shape, self._types[name])
                numbers[name][:] = rows[name]
            else:
                numbers[name] = widened(rows[name])
        return self._joined(numbers, packed[1])

    def _joined(self, numbers: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
        return {name: numbers[name] if name in numbers else others[name] for name in self._names}

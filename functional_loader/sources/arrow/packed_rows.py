"""A decoded block of a wide table, with the numbers of each row side by side.

A shuffled batch takes scattered rows. In Arrow's layout, each of their numbers is then a miss of
the processor's cache. In this one, all the numbers of a row are one short copy. The records and
batches are the same as from `ArrowRows`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from functional_loader._util.columns import Empty
from functional_loader._util.tensors import Array
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.arrow.values import (
    DTYPES,
    is_python_number,
    numbers_of,
    record_dtype,
)

_LEAST_COLUMNS = 4
# Packing visits a row once for each column, so it works on as many rows as stay in the cache.
_TILE_BYTES = 2**19


def packed(table: Any, origin: tuple[str, int], stored_types: bool) -> "PackedRows | ArrowRows":
    """The rows of a pyarrow `Table` or `RecordBatch`, in the form that is faster to shuffle."""
    batches = table.to_batches() if hasattr(table, "to_batches") else [table]
    names = [
        field.name
        for field, column in zip(table.schema, table.columns, strict=True)
        if str(field.type) in DTYPES and field.type != "bool" and not column.null_count
    ]
    if len(names) < _LEAST_COLUMNS or len(batches) != 1 or "" in names:
        return ArrowRows(table, origin, stored_types)
    columns = {name: numbers_of(batches[0][name]) for name in names}
    numbers = _side_by_side({name: _narrowed(own) for name, own in columns.items()}, table.num_rows)
    dtypes = {name: record_dtype(column.dtype, stored_types) for name, column in columns.items()}
    others = [name for name in table.schema.names if name not in columns]
    rest = ArrowRows(table.select(others), origin, stored_types) if others else None
    return PackedRows(table.schema.names, numbers, rest, dtypes, stored_types)


def _narrowed(column: Array) -> Array:
    """Ids and counts seldom need their type's width, and shorter rows are faster to copy."""
    if column.dtype.kind == "f":
        return column
    used_bits = np.bitwise_or.reduce(column)
    return column if used_bits < 0 else column.astype(np.min_scalar_type(used_bits), copy=False)


def _side_by_side(columns: dict[str, Array], count: int) -> Array:
    """The columns as one structured array, with a field for each."""
    widest_first = sorted(columns, key=lambda name: -columns[name].itemsize)  # It leaves no gaps.
    fields = np.dtype([(name, columns[name].dtype) for name in widest_first], align=True)
    rows, tile = np.empty(count, fields), max(_TILE_BYTES // fields.itemsize, 256)
    pairs = [(rows[name], column) for name, column in columns.items()]
    for start in range(0, count, tile):
        for field, column in pairs:
            field[start : start + tile] = column[start : start + tile]
    return rows


class PackedRows:
    """A block whose numbers are stored by row.

    Args:
        names: The keys of a record, in order.
        numbers: A structured array with a field for each column of numbers that has no null.
        rest: The other columns, if there are any.
        dtypes: The dtype that each field of `numbers` has in a batch.
        stored_types: As for `ArrowRows`.
    """

    def __init__(
        self,
        names: Sequence[str],
        numbers: Array,
        rest: ArrowRows | None,
        dtypes: dict[str, np.dtype[Any]],
        stored_types: bool,
    ) -> None:
        self._names, self._rest, self._dtypes = names, rest, dtypes
        self._stored_types = stored_types
        self._scalar_types = {
            name: dtype.type
            for name, dtype in dtypes.items()
            if not is_python_number(dtype, stored_types)
        }
        # As plain bytes, a row is copied at once and not field by field.
        self._fields, self._bytes = numbers.dtype, numbers.view(np.uint8).reshape(len(numbers), -1)
        self._packed: Sequence[str] = numbers.dtype.names or ()
        self._form = repr((names, numbers.dtype, dtypes))

    @staticmethod
    def joined(blocks: Sequence["PackedRows"]) -> "PackedRows | None":
        """All the blocks' rows as one block, or None if their columns differ."""
        first = blocks[0]
        if any((b._names, b._dtypes) != (first._names, first._dtypes) for b in blocks):
            return None
        rests = [block._rest for block in blocks if block._rest]
        rest = ArrowRows.joined(rests) if rests else None
        if rests and rest is None:
            return None
        columns = {}
        for name, dtype in first._dtypes.items():
            # Each block has narrowed the column to a type of its own.
            parts = [block._bytes.view(block._fields)[:, 0][name] for block in blocks]
            columns[name] = _narrowed(np.concatenate(parts, dtype=dtype, casting="unsafe"))
        numbers = _side_by_side(columns, sum(map(len, blocks)))
        return PackedRows(first._names, numbers, rest, first._dtypes, first._stored_types)

    def __len__(self) -> int:
        return len(self._bytes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._bytes[index].view(self._fields)[0]
        values = dict(zip(self._packed, row.item(), strict=True))
        for name, scalar_type in self._scalar_types.items():
            values[name] = scalar_type(row[name])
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
        """The columns of what `read_packed` gave, in arrays from `empty`."""
        row_bytes, others = packed
        rows = row_bytes.view(self._fields)[:, 0]
        numbers = {}
        for name, dtype in self._dtypes.items():
            numbers[name] = empty(rows.shape, dtype)
            numbers[name][:] = rows[name]
        return self._joined(numbers, others)

    def _joined(self, numbers: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
        return {name: numbers[name] if name in numbers else others[name] for name in self._names}

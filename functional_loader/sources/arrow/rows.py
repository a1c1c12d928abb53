"""The rows of an Arrow table in memory, as dicts: `ArrowTable`, and the blocks of table files.

A pickled copy is one array of bytes that holds these rows alone, so processes can share it.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from functional_loader._util.columns import from_blocks
from functional_loader._util.extras import require
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.arrow import options
from functional_loader.sources.arrow.values import Fields, values_of
from functional_loader.storage.file_source import checked_index, checked_indices


class ArrowRows:
    """A source over a pyarrow `Table` or `RecordBatch`. Lists of numbers come as NumPy arrays.

    Args:
        origin: For errors: the file that the rows came from, and the first row's place in it.
        stored_types: Whether integers of under 64 bits keep their type, and do not become int64.
    """

    def __init__(
        self,
        table: Any,
        origin: tuple[str, int] = ("The Arrow table", 0),
        stored_types: bool = False,
    ) -> None:
        self._schema, self._origin, self._stored_types = table.schema, origin, stored_types
        name = options.repeated(self._schema.names)
        if name is not None:
            raise PipelineError(
                f"More than one column is named {name!r}, but a record is a dict. Rename one."
            )
        batches = table.to_batches() if hasattr(table, "to_batches") else [table]
        self._batches = [batch for batch in batches if batch.num_rows]
        self._starts: list[int] = [0, *accumulate(batch.num_rows for batch in self._batches)]
        # For each record batch, made when it is first read.
        self._fields: list[Fields | None] = [None] * len(self._batches)
        self._getters: list[Callable[[int], Any] | None] = [None] * len(self._batches)

    @staticmethod
    def joined(blocks: Sequence["ArrowRows"]) -> "ArrowRows | None":
        """All the blocks' rows in one record batch, or None if that could change their values."""
        import pyarrow as pa

        schema = blocks[0]._schema
        # A block has dictionaries of its own, and its own values decide the type of its times.
        kinds = " ".join(map(str, schema.types))
        if "dictionary" in kinds or "[ns" in kinds or any(b._schema != schema for b in blocks):
            return None
        batches = [batch for block in blocks for batch in block._batches]
        table = pa.Table.from_batches(batches, schema).combine_chunks()
        return ArrowRows(table, ("The table of all the files", 0), blocks[0]._stored_types)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        return self._row(checked_index(index, self._starts[-1]))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return list(map(self._row, checked_indices(indices, len(self)).tolist()))

    def read_columns(self, indices: Array) -> Any:
        """The records at `indices` as columns, or None where reading rows is faster."""
        return from_blocks(np.array(self._starts), indices, self._take)

    def column(self, name: str) -> Array:
        """A column's value in every record, as one array."""
        return whole_column([self], name)

    def _column_parts(self, name: str) -> list[Any]:
        """All the values of one column, as a column for each record batch."""
        if name not in self._schema.names:
            raise PipelineError(f"There is no column {name!r}, only {self._schema.names}.")
        kind = self._schema.field(name).type
        if kind.num_fields:
            raise PipelineError(f"column() takes single values, but {name!r} has the type {kind}.")
        arrays = (batch[name] for batch in self._batches)
        return [
            values_of(array, self._stored_types).take(np.arange(len(array))) for array in arrays
        ]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(columns={self._schema.names}, records={len(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        import pyarrow as pa

        measure = pa.MockOutputStream()
        self._write(pa, measure)
        data = np.empty(measure.size(), np.uint8)
        self._write(pa, pa.FixedSizeBufferWriter(pa.py_buffer(data)))
        return _from_bytes, (data, self._origin, self._stored_types)

    def _row(self, index: int) -> Any:
        number = bisect_right(self._starts, index) - 1
        try:
            get = self._getters[number] or self._new_getter(number)
            return get(index - self._starts[number])
        except (ValueError, LookupError, ArithmeticError, NotImplementedError) as error:
            file, first = self._origin
            raise SourceError(
                f"{file} has a corrupt or unreadable value in row {first + index}: {error}"
            ) from error

    def _new_getter(self, number: int) -> Callable[[int], Any]:
        get = self._getters[number] = self._fields_of(number).getter()
        return get

    def _take(self, number: int, rows: Array) -> Any:
        return self._fields_of(number).take(rows)

    def _fields_of(self, number: int) -> Fields:
        fields = self._fields[number]
        if fields is None:
            arrays = dict(zip(self._schema.names, self._batches[number].columns, strict=True))
            fields = self._fields[number] = Fields(arrays, self._stored_types)
        return fields

    def _write(self, pa: Any, sink: Any) -> None:
        with pa.ipc.new_stream(sink, self._schema) as writer:
            for batch in self._batches:
                writer.write_batch(batch)


def _from_bytes(data: Array, origin: tuple[str, int], stored_types: bool) -> ArrowRows:
    import pyarrow as pa

    return ArrowRows(pa.ipc.open_stream(pa.py_buffer(data)).read_all(), origin, stored_types)


def whole_column(blocks: Iterable[ArrowRows], name: str) -> Array:
    """A column of all the blocks: numbers or, for text and where there are nulls, objects."""
    parts = [part for block in blocks for part in block._column_parts(name)]
    if parts and all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    listed = (part.tolist() if isinstance(part, np.ndarray) else part for part in parts)
    return np.fromiter(chain.from_iterable(listed), object)


class ArrowTable(ArrowRows):
    """The rows of a table in memory, as dicts. Lists of numbers come as NumPy arrays.

    Args:
        table: A pyarrow table, or what `pyarrow.table` takes, such as a data frame.
        columns: The names of the columns to keep. By default, all of them.
        stored_types: Whether integers of under 64 bits keep their type, and do not become int64.
        fill: For some columns, the value that replaces a null.
    """

    def __init__(
        self,
        table: Any,
        columns: Iterable[str] | None = None,
        *,
        stored_types: bool = False,
        fill: Mapping[str, Any] | None = None,
    ) -> None:
        table = require("pyarrow", "arrow", "sources.ArrowTable").table(table)
        wanted, fill = options.checked_columns(columns), options.checked_fill(fill)
        if wanted is not None:
            names = table.column_names
            if missing := set(wanted).difference(names):
                raise PipelineError(f"There is no column {min(missing)!r}, only {names}.")
            table = table.select(wanted)
        options.check_fill_fits(fill, table.column_names, table.schema)
        super().__init__(options.filled(table, fill), stored_types=stored_types)

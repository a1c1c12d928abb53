"""The rows of an Arrow table in memory, as dicts."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from functional_loader._util.columns import from_blocks
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.arrow.values import Getter, Taker, record_getter, record_taker, taker
from functional_loader.storage.file_source import checked_index, checked_indices

#
# A pickled copy is one array of bytes that holds these rows alone, so processes can share it.


class ArrowRows:
    """A source over a pyarrow `Table` or `RecordBatch`. Lists of numbers come as NumPy arrays.

    Args:
        origin: For errors: the file that the rows came from, and the first row's place in it.
        stored_types: Whether single numbers keep their column's type, as NumPy scalars.
    """

    def __init__(
        self,
        table: Any,
        origin: tuple[str, int] = ("The Arrow table", 0),
        stored_types: bool = False,
    ) -> None:
        self._schema, self._origin, self._stored_types = table.schema, origin, stored_types
        if (name := repeated(self._schema.names)) is not None:
            raise PipelineError(
                f"More than one column is named {name!r}, but a record is a dict. Rename one."
            )
        batches = table.to_batches() if hasattr(table, "to_batches") else [table]
        self._batches = [batch for batch in batches if batch.num_rows]
        self._starts: list[int] = [0, *accumulate(batch.num_rows for batch in self._batches)]
        self._getters: list[Getter | None] = [None] * len(self._batches)
        self._takers: list[Taker | None] = [None] * len(self._batches)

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
        import pyarrow as pa

        if name not in self._schema.names:
            raise PipelineError(f"There is no column {name!r}, only {self._schema.names}.")
        if (kind := self._schema.field(name).type).num_fields:
            raise PipelineError(f"column() takes single values, but {name!r} has the type {kind}.")
        arrays = (batch[name] for batch in self._batches)
        return [taker(pa, array, self._stored_types)(np.arange(len(array))) for array in arrays]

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
            return (self._getters[number] or self._getter(number))(index - self._starts[number])
        except (ValueError, LookupError, ArithmeticError, NotImplementedError) as error:
            file, first = self._origin
            raise SourceError(
                f"{file} has a damaged or unreadable value in row {first + index}: {error}"
            ) from error

    def _getter(self, number: int) -> Getter:
        import pyarrow as pa

        get = record_getter(pa, self._arrays(number), self._stored_types)
        self._getters[number] = get
        return get

    def _take(self, number: int, rows: Array) -> Any:
        import pyarrow as pa

        take = self._takers[number] or record_taker(pa, self._arrays(number), self._stored_types)
        self._takers[number] = take
        return take(rows)

    def _arrays(self, number: int) -> dict[str, Any]:
        return dict(zip(self._schema.names, self._batches[number].columns, strict=True))

    def _write(self, pa: Any, sink: Any) -> None:
        with pa.ipc.new_stream(sink, self._schema) as writer:
            for batch in self._batches:
                writer.write_batch(batch)


def _from_bytes(data: Array, origin: tuple[str, int], stored_types: bool) -> ArrowRows:
    import pyarrow as pa

    return ArrowRows(pa.ipc.open_stream(pa.py_buffer(data)).read_all(), origin, stored_types)


def whole_column(blocks: Iterable[ArrowRows], name: str) -> Array:
    """An array of numbers or, for text and where there are nulls, of Python objects."""
    parts = [part for block in blocks for part in block._column_parts(name)]
    if parts and all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    listed = (part.tolist() if isinstance(part, np.ndarray) else part for part in parts)
    return np.fromiter(chain.from_iterable(listed), object)


def repeated(names: Sequence[str]) -> str | None:
    """A name that occurs more than once, if any does."""
    return Counter(names).most_common(1)[0][0] if len(set(names)) < len(names) else None

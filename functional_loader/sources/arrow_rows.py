"""The rows of an Arrow table in memory, as dicts.

A pickled copy is one array of bytes that holds these rows alone, so processes can share it.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from functional_loader.errors import PipelineError
from functional_loader.extras import require
from functional_loader.sources.arrow_values import Getter, record_getter
from functional_loader.tensors import Array


class ArrowRows:
    """A source over a pyarrow `Table` or `RecordBatch`. Lists of numbers come as NumPy arrays."""

    def __init__(self, table: Any) -> None:
        self._schema = table.schema
        check_names(self._schema.names)
        batches = table.to_batches() if hasattr(table, "to_batches") else [table]
        self._batches = [batch for batch in batches if batch.num_rows]
        self._starts = [0, *accumulate(batch.num_rows for batch in self._batches)]
        self._getters: list[Getter | None] = [None] * len(self._batches)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < self._starts[-1]:
            raise IndexError(f"record {index} is out of range for a table of {len(self)} rows")
        number = bisect_right(self._starts, index) - 1
        return (self._getters[number] or self._getter(number))(index - self._starts[number])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return [self[index] for index in np.asarray(indices).tolist()]

    def _getter(self, number: int) -> Getter:
        get = record_getter(pyarrow(), self._schema, self._batches[number].columns)
        self._getters[number] = get
        return get

    def __reduce__(self) -> tuple[Any, ...]:
        pa = pyarrow()
        measure = pa.MockOutputStream()
        self._write(measure)
        data = np.empty(measure.size(), np.uint8)
        self._write(pa.FixedSizeBufferWriter(pa.py_buffer(data)))
        return _from_bytes, (data,)

    def _write(self, sink: Any) -> None:
        pa = pyarrow()
        with pa.ipc.new_stream(sink, self._schema) as writer:
            for batch in self._batches:
                writer.write_batch(batch)

    def __repr__(self) -> str:
        return f"ArrowRows({len(self)} rows of {self._schema.names})"


def _from_bytes(data: Array) -> ArrowRows:
    pa = pyarrow()
    return ArrowRows(pa.ipc.open_stream(pa.py_buffer(data)).read_all())


def check_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise PipelineError(
            f"More than one column is named {name!r}, and a record is a dict. Rename or drop one."
        )


@cache
def pyarrow() -> Any:
    """The library, whose decoding threads follow `OMP_NUM_THREADS` and whose I/O threads do not."""
    return require("pyarrow", "arrow", "Reading Arrow data")

"""What Parquet and Arrow files have in common: named columns, stored in blocks of rows.

Every record has the same keys in the same order, however each file orders its columns.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.storage.block_reads import (
    JoinedBlocks,
    as_blocks,
    blaming,
    gather,
    pieces,
)
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.layout import FileSource, RecordLayout
from functional_loader.sources.storage.recent import Recent
from functional_loader.sources.tables.arrow_rows import ArrowRows, repeated
from functional_loader.tensors import Array


class TableFiles(FileSource):
    """The base of a reader of tables. It must give `_decode` and `_BLOCK`.

    Args:
        names: Each file's column names.
        rows: For each file, the number of rows in each of its blocks.
        wanted: The user's `columns`, from `checked_columns`.
    """

    _BLOCK: str

    def __init__(
        self,
        files: FileSet,
        names: Sequence[Sequence[str]],
        rows: Sequence[Array],
        wanted: list[str] | None,
    ) -> None:
        super().__init__(files, [counts.sum() for counts in rows])
        self._columns = _common_columns(files, names, self._layout.counts, wanted)
        self._block_rows = RecordLayout(np.concatenate(rows))
        self._file_blocks = RecordLayout([len(counts) for counts in rows])
        self._decoded: Recent[ArrowRows] = Recent(1)  # For a loop over the rows in order.

    def __getitem__(self, index: int) -> Any:
        block, place = self._block_rows.locate(index)
        return self._records(block, [place])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return gather(self._block_rows, indices, self._records)

    @property
    def blocks(self) -> Array | int:
        """The number of rows in each row group or record batch that has any."""
        return as_blocks(self._block_rows.counts)

    def _read_block(self, start: int, stop: int) -> ArrowRows | JoinedBlocks:
        parts = [self._rows(*piece) for piece in pieces(self._block_rows, start, stop)]
        return parts[0] if len(parts) == 1 else JoinedBlocks(parts)

    def _records(self, block: int, places: list[int]) -> list[Any]:
        rows = self._decoded.get(block, lambda: self._rows(block))
        return [rows[place] for place in places]

    def _rows(self, block: int, start: int = 0, stop: int | None = None) -> ArrowRows:
        file, number = self._file_blocks.locate(block)
        path, count = self._files.shown(file), int(self._block_rows.counts[block])
        first = int(self._block_rows.bounds[block] - self._layout.bounds[file])
        place = f"{self._BLOCK} {number} (rows {first} to {first + count - 1})"
        with blaming(lambda: f"{path} is damaged in {place}"):
            table = self._decode(file, number)
            if table.num_rows != count:
                raise ValueError(f"it holds {table.num_rows} rows")
            table.validate()
            table = table.select(self._columns).slice(start, (stop or count) - start)
            return ArrowRows(table, (path, first + start))

    def _decode(self, file: int, number: int) -> Any:
        """A block of a file, as a pyarrow `Table` or `RecordBatch` with at least `_columns`."""
        raise NotImplementedError


def checked_columns(columns: Iterable[str] | None) -> list[str] | None:
    if columns is None:
        return None
    one = isinstance(columns, str) or not isinstance(columns, Iterable)
    names: list[Any] = [columns] if one else list(columns)
    if not names or not all(isinstance(name, str) for name in names) or repeated(names) is not None:
        raise PipelineError(f"columns must be a list of distinct names, or None, not {columns!r}.")
    return sorted(names) if isinstance(columns, set | frozenset) else names


def _common_columns(
    files: FileSet, names: Sequence[Sequence[str]], counts: Array, wanted: list[str] | None
) -> list[str]:
    used = np.flatnonzero(counts).tolist()  # A file with no rows may have been given no columns.
    columns = wanted or list(names[used[0] if used else 0])
    chosen = set(columns)
    for file in used:
        found = list(names[file])
        if (name := repeated([name for name in found if name in chosen])) is not None:
            raise SourceError(
                f"{files.shown(file)} has more than one column named {name!r}, but a record is "
                "a dict. Leave it out of columns=."
            )
        if wanted is None and chosen != set(found):
            raise SourceError(
                f"{files.shown(file)} has the columns {found}, but {files.shown(used[0])} has "
                f"{columns}. Name those that all files have in columns=."
            )
        if missing := chosen.difference(found):
            raise SourceError(
                f"{files.shown(file)} has no column {min(missing)!r}. Its columns are {found}."
            )
    return columns

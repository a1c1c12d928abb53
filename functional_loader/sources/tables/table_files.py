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
from functional_loader.sources.storage.cache import DEFAULT_LIMIT
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.layout import FileSource, RecordLayout
from functional_loader.sources.storage.listing import PathLike, Paths
from functional_loader.sources.storage.recent import Recent
from functional_loader.sources.tables.arrow_rows import ArrowRows, repeated
from functional_loader.tensors import Array


class TableFiles(FileSource[dict[str, Any]]):
    """The base of a reader of tables. A reader adds `_survey`, `_decode` and `_BLOCK`."""

    _BLOCK: str  # The format's word for a block, for messages.

    def __init__(
        self,
        paths: Paths,
        columns: Iterable[str] | None = None,
        *,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        """Lists the files and counts their rows.

        Args:
            paths: A file, a folder, a glob or a list of them; paths or URLs.
            columns: The names of the columns to read. By default, all of them.
            cache: A local folder that keeps what is read from an object store.
            cache_limit: The most bytes that `cache` holds.
        """
        self._wanted = checked_columns(columns)
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> Array:
        names, rows = self._survey(files)
        totals = np.array([counts.sum() for counts in rows], np.int64)
        self._columns = _common_columns(files, names, totals, self._wanted)
        self._block_rows = RecordLayout(np.concatenate(rows))
        self._file_blocks = RecordLayout([len(counts) for counts in rows])
        self._decoded: Recent[ArrowRows] = Recent(1)  # A loop over rows decodes a block once.
        return totals

    def _survey(self, files: FileSet) -> tuple[Sequence[Sequence[str]], Sequence[Array]]:
        """For each file: its column names, and the number of rows in each of its blocks."""
        raise NotImplementedError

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
        with blaming(lambda: f"{path} cannot be decoded in {place}"):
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

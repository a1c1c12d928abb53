"""What Parquet and Arrow files have in common: named columns, stored in blocks of rows.

Every record has the same keys in the same order, however each file orders its columns.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from functional_loader._util.columns import from_blocks
from functional_loader._util.lru import Recent
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.arrow import nulls
from functional_loader.sources.arrow.packed_rows import packed
from functional_loader.sources.arrow.rows import ArrowRows, repeated, whole_column
from functional_loader.sources.protocol import Source
from functional_loader.storage.block_reads import JoinedBlocks, as_blocks, blaming, gather, pieces
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import FileSource, RecordLayout
from functional_loader.storage.listing import PathLike, Paths
from functional_loader.storage.range_cache import DEFAULT_LIMIT


class TableFiles(FileSource[dict[str, Any]]):
    """The base of a reader of tables. A reader adds `_survey`, `_schema`, `_decode`, `_BLOCK`."""

    _BLOCK: str  # The format's word for a block, for messages.
    # The columns that the files' metadata shows to have nulls among numbers, or values past int64.
    _nulls: Collection[str] = ()
    _large: Collection[str] = ()

    def __init__(
        self,
        paths: Paths,
        columns: Iterable[str] | None = None,
        *,
        stored_types: bool = False,
        fill: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        """Lists the files and counts their rows.

        Args:
            paths: A file, a folder, a glob or a list of them; paths or URLs.
            columns: The names of the columns to read. By default, all of them.
            stored_types: Whether single numbers keep their column's type, such as float32 or
                uint64. By default they are Python's numbers, and batch as int64 and float64.
            fill: For some columns, the value that replaces a null.
            cache: A local folder that keeps what is read from an object store.
            cache_limit: The most bytes that `cache` holds.
        """
        self._wanted = checked_columns(columns)
        self._stored_types, self._fill = stored_types, nulls.checked_fill(fill)
        super().__init__(paths, cache=cache, cache_limit=cache_limit)
        if self._fill:
            nulls.check_fits(
                self._fill, self._columns, self._schema(int(self._layout.counts.argmax()))
            )
        where = self._files.where
        nulls.warn_of_nulls(where, sorted({*self._nulls} & {*self._columns}), self._fill)
        if not stored_types:
            nulls.warn_of_large_integers(where, sorted(self._large))

    def _open(self, files: FileSet) -> Array:
        names, rows = self._survey(files)
        totals = np.array([counts.sum() for counts in rows], np.int64)
        self._columns = common_columns(files, names, totals, self._wanted)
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

    def read_columns(self, indices: Array) -> Any:
        """The records at `indices` as columns. See `fl.Source`."""
        return from_blocks(
            self._block_rows.bounds, indices, lambda b, rows: self._block(b).read_columns(rows)
        )

    def column(self, name: str) -> Array:
        """A column's value in every record, as one array. `columns` need not include it.

        Compare it to choose rows, as in `fl.source(rows)[rows.column("year") > 2020]`.
        """
        narrow = copy.copy(self)
        narrow._wanted, narrow._fill = [name], {name: self._fill.get(name)}
        narrow._open(self._files)
        return whole_column(
            map(narrow._rows, np.flatnonzero(self._block_rows.counts).tolist()), name
        )

    @property
    def blocks(self) -> Array | int:
        """The number of rows in each row group or record batch that has any."""
        return as_blocks(self._block_rows.counts)

    def _read_block(self, start: int, stop: int) -> Source:
        parts: list[Source]
        parts = [self._rows(*piece, form=packed) for piece in pieces(self._block_rows, start, stop)]
        return parts[0] if len(parts) == 1 else JoinedBlocks(parts)

    def _records(self, block: int, places: list[int]) -> list[Any]:
        return self._block(block).__getitems__(places)

    def _block(self, block: int) -> ArrowRows:
        return self._decoded.get(block, lambda: self._rows(block))

    def _rows(
        self, block: int, start: int = 0, stop: int | None = None, form: Any = ArrowRows
    ) -> Any:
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
            return form(nulls.filled(table, self._fill), (path, first + start), self._stored_types)

    def _schema(self, file: int) -> Any:
        """A file's pyarrow `Schema`."""
        raise NotImplementedError

    def _decode(self, file: int, number: int) -> Any:
        """A block of a file, as a pyarrow `Table` or `RecordBatch` with at least `_columns`."""
        raise NotImplementedError


def checked_columns(columns: Iterable[str] | None, argument: str = "columns") -> list[str] | None:
    if columns is None:
        return None
    one = isinstance(columns, str) or not isinstance(columns, Iterable)
    names: list[Any] = [columns] if one else list(columns)
    if not names or not all(isinstance(name, str) for name in names) or repeated(names) is not None:
        raise PipelineError(
            f"{argument} must be a list of distinct names, or None, not {columns!r}."
        )
    return sorted(names) if isinstance(columns, set | frozenset) else names


def common_columns(
    files: FileSet, names: Sequence[Sequence[str]], counts: Any, wanted: list[str] | None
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

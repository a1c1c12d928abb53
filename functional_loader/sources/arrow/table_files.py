"""What Parquet and Arrow files have in common: named columns, stored in blocks of rows.

Every record has the same keys in the same order, however each file orders its columns. A column of
numbers has one type, even where the files differ.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util.columns import from_blocks
from functional_loader._util.lru import Recent
from functional_loader._util.tensors import Array
from functional_loader.sources.arrow import options
from functional_loader.sources.arrow.packed_rows import packed
from functional_loader.sources.arrow.rows import ArrowRows, whole_column
from functional_loader.sources.arrow.values import DTYPES
from functional_loader.sources.protocol import Source
from functional_loader.storage.block_reads import JoinedBlocks, as_blocks, blaming, gather, overlaps
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import FileSource, RecordLayout
from functional_loader.storage.listing import PathLike, Paths
from functional_loader.storage.range_cache import DEFAULT_LIMIT

# The name of each column of a file, and that of its Arrow type.
FileFields: TypeAlias = list[tuple[str, str]]


class TableFiles(FileSource[dict[str, Any]]):
    """The base of a reader of tables. A reader adds `_survey`, `_schema`, `_decode`, `_BLOCK`."""

    _BLOCK: str  # The format's word for a block, for messages.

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
            stored_types: Whether integers of under 64 bits keep their type, and do not become
                int64. Floats and uint64 always keep theirs.
            fill: For some columns, the value that replaces a null.
            cache: A local folder that keeps what is read from an object store.
            cache_limit: The most bytes that `cache` holds.
        """
        self._wanted = options.checked_columns(columns)
        self._stored_types, self._fill = stored_types, options.checked_fill(fill)
        super().__init__(paths, cache=cache, cache_limit=cache_limit)
        if self._fill:
            largest_file = int(self._layout.counts.argmax())
            options.check_fill_fits(self._fill, self._columns, self._schema(largest_file))

    def _open(self, files: FileSet) -> Array:
        fields, rows = self._survey(files)
        totals = np.array([counts.sum() for counts in rows], np.int64)
        names = [[name for name, _ in own] for own in fields]
        self._columns = options.common_columns(files, names, totals, self._wanted)
        self._casts = _common_types(compress(fields, totals), self._columns)
        self._block_rows = RecordLayout(np.concatenate(rows))
        self._file_blocks = RecordLayout([len(counts) for counts in rows])
        self._decoded: Recent[ArrowRows] = Recent(1)  # A loop over rows decodes a block once.
        return totals

    def _survey(self, files: FileSet) -> tuple[Sequence[FileFields], Sequence[Array]]:
        """For each file: its columns, and the number of rows in each of its blocks."""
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
        used_blocks = np.flatnonzero(self._block_rows.counts).tolist()
        return whole_column(map(narrow._rows, used_blocks), name)

    @property
    def blocks(self) -> Array | int:
        """The number of rows in each row group or record batch that has any."""
        return as_blocks(self._block_rows.counts)

    def _read_block(self, start: int, stop: int) -> Source:
        spans = overlaps(self._block_rows, start, stop)
        parts: list[Source] = [self._rows(*span, form=packed) for span in spans]
        return parts[0] if len(parts) == 1 else JoinedBlocks(parts)

    def _records(self, block: int, places: list[int]) -> list[Any]:
        return self._block(block).__getitems__(places)

    def _block(self, block: int) -> ArrowRows:
        return self._decoded.get(block, lambda: self._rows(block))

    def _rows(
        self, block: int, start: int = 0, stop: int | None = None, form: Any = ArrowRows
    ) -> Any:
        """Decodes a block, and gives its rows `start` to `stop` as `ArrowRows` or as `packed`."""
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
            for name, kind in self._casts.items():
                table = table.set_column(self._columns.index(name), name, table[name].cast(kind))
            return form(
                options.filled(table, self._fill), (path, first + start), self._stored_types
            )

    def _schema(self, file: int) -> Any:
        """A file's pyarrow `Schema`."""
        raise NotImplementedError

    def _decode(self, file: int, number: int) -> Any:
        """A block of a file, as a pyarrow `Table` or `RecordBatch` with at least `_columns`."""
        raise NotImplementedError


def fields_of(schema: Any) -> FileFields:
    return list(zip(schema.names, map(str, schema.types), strict=True))


def _common_types(fields: Iterable[FileFields], columns: Sequence[str]) -> dict[str, str]:
    """For each column of numbers whose type differs between files, the type that holds them all."""
    kinds: dict[str, set[str]] = {name: set() for name in columns}
    for name, kind in set(chain.from_iterable(fields)):
        if name in kinds:
            kinds[name].add(kind)
    common = {}
    for name, found in kinds.items():
        typed = found - {"null"}
        if len(found) > 1 and typed <= DTYPES.keys() - {"bool"}:
            dtypes = [np.dtype(DTYPES[kind]) for kind in typed]
            widest = np.result_type(*dtypes)
            # NumPy joins uint64 and signed integers as floats, which would round them.
            would_round = widest.kind == "f" and all(dtype.kind != "f" for dtype in dtypes)
            common[name] = "int64" if would_round else widest.name
    return common

"""Parquet files. Opening reads only footers, and a read only a row group's wanted columns."""

import contextlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from functional_loader.errors import SourceError
from functional_loader.extras import require
from functional_loader.sources.protocol import Source
from functional_loader.sources.storage.block_reads import blaming, survey
from functional_loader.sources.storage.file_set import FileSet, RangeFile
from functional_loader.sources.storage.recent import Recent
from functional_loader.sources.tables.parquet_statistics import Statistics
from functional_loader.sources.tables.partitions import partition_types, partition_values
from functional_loader.sources.tables.table_files import TableFiles
from functional_loader.tensors import Array

_PIECE = 3 * 2**29


class Parquet(TableFiles):
    """The rows of Parquet files, as dicts. Lists of numbers come as NumPy arrays.

    Folders named `key=value` below `paths` add the column `key`.

    A block is a row group. Shuffle with `blocks=`, or each row costs the decoding of its group.
    """

    _BLOCK = "row group"
    _SUFFIXES = (".parquet", ".parq", ".pq")
    _REQUIRES = "pyarrow.parquet", "parquet"

    def _survey(self, files: FileSet) -> tuple[list[list[str]], Sequence[Array]]:
        statistics = Statistics(self._wanted)
        names, rows = zip(*survey(files, partial(_contents, statistics)), strict=True)
        self._nulls, self._large = statistics.nulls, statistics.large
        self._partitions = partition_types(files)
        self._footers: Recent[Any] = Recent(16)
        return [[*own, *(key for key in self._partitions if key not in own)] for own in names], rows

    def read_block(self, start: int, stop: int) -> Source:
        """Records `start` to `stop`, decoded together."""
        return self._read_block(start, stop)

    def _schema(self, file: int) -> Any:
        return _open(self._files.open(file)).schema_arrow

    def _decode(self, file: int, number: int) -> Any:
        footer = self._footers.get(file, lambda: _open(self._files.open(file)).metadata)
        ranges = self._ranges(file, footer, number) if self._files.remote else []
        reader = _open(_Prefetched(self._files, file, ranges), footer)
        table = _read_group(reader, number, self._columns)
        for key, value in partition_values(self._files.name(file), self._partitions).items():
            if key in self._columns and key not in table.schema.names:
                import pyarrow as pa

                table = table.append_column(key, pa.repeat(value, table.num_rows))
        return table

    def _ranges(self, file: int, footer: Any, number: int) -> list[tuple[int, int]]:
        """Where the wanted columns of a row group lie, from a read that is given only zeros.

        pyarrow asks for every column before it decodes any. Asked for a damaged column's entry in
        the footer instead, it would end the process.
        """
        blank = _Blank(self._files, file)
        with contextlib.suppress(Exception):  # The real read meets any fault of the file again.
            _open(blank, footer).read_row_group(number, self._columns, use_threads=False)
        return blank.ranges


class _Blank(RangeFile):
    """A file that fetches nothing, and notes what it is asked for."""

    def __init__(self, files: FileSet, file: int) -> None:
        super().__init__(files, file)
        self.ranges: list[tuple[int, int]] = []

    def read(self, size: int | None = -1, /) -> bytes:
        zeros = bytes(size or 0)
        self.ranges.append((self._position, self._position + len(zeros)))
        return zeros


class _Prefetched(RangeFile):
    """A file whose `ranges` are fetched side by side. pyarrow would ask for each in turn."""

    def __init__(self, files: FileSet, file: int, ranges: list[tuple[int, int]]) -> None:
        super().__init__(files, file)
        starts, stops = [start for start, _ in ranges], [stop for _, stop in ranges]
        fetched = files.read_ranges([file] * len(ranges), starts, stops)
        self._fetched = dict(zip(ranges, fetched, strict=True))

    def read(self, size: int | None = -1, /) -> bytes:
        data = self._fetched.pop((self._position, self._position + (size or 0)), None)
        if data is None:
            return super().read(size)
        self._position += len(data)
        return data


def _open(file: RangeFile, footer: Any = None) -> Any:
    # No buffering ahead: that calls Python from pyarrow's threads, which can hang the exit.
    return require("pyarrow.parquet", "parquet", "sources.Parquet").ParquetFile(
        file, metadata=footer, pre_buffer=False, page_checksum_verification=True
    )


def _read_group(reader: Any, number: int, columns: list[str]) -> Any:
    """A nested column holds at most 2 GiB in one piece, so a larger one is read in several."""
    import pyarrow as pa

    group = reader.metadata.row_group(number)
    rows = group.num_rows // (1 + group.total_byte_size // _PIECE)
    while True:
        try:
            if rows == group.num_rows:
                return reader.read_row_group(number, columns, use_threads=False)
            batches = reader.iter_batches(max(rows, 1), [number], columns, use_threads=False)
            return pa.Table.from_batches(list(batches))
        except (pa.ArrowException, OSError) as error:
            # The footer counts a repeated value once, so the group may be larger than it says.
            if rows <= 1 or not re.search("chunked array|overflow|cannot contain more", str(error)):
                raise
            rows //= 4


def _contents(statistics: Statistics, files: FileSet, file: int) -> tuple[list[str], Array]:
    """A file's column names, and the number of rows in each of its row groups."""
    where, size = files.shown(file), files.size(file)

    def failure() -> str:
        if files.read(file, max(size - 4, 0), size) in (b"PAR1", b"PARE"):
            return f"{where} has a footer that pyarrow cannot read"
        return f"{where} is cut off, or is not a Parquet file"

    with blaming(failure):
        reader = _open(files.open(file))
        footer, names = reader.metadata, reader.schema_arrow.names
        rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        statistics.add(footer, reader.schema_arrow)
    # Some writers leave the total at 0. Each group's own count is checked as it is read.
    if min(rows, default=0) < 0 or footer.num_rows not in (0, sum(rows)):
        raise SourceError(
            f"{where} is damaged: its row groups do not add up to the {footer.num_rows} rows that "
            "it claims."
        )
    return names, np.array(rows, np.int64)

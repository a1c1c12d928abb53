"""The `Parquet` source, with the partition columns that Hive and Spark keep in folder names.

Opening reads only footers. A read fetches and decodes only the wanted columns of one row group.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from functional_loader._util.extras import require
from functional_loader._util.lru import Recent
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.arrow.table_files import FileFields, TableFiles, fields_of
from functional_loader.sources.protocol import Source
from functional_loader.storage.block_reads import blaming, survey
from functional_loader.storage.file_set import FileSet, RangeFile

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# A nested column holds at most 2 GiB in one array, so a larger row group is read in several.
_BYTES_AT_ONCE = 3 * 2**29


class Parquet(TableFiles):
    """The rows of Parquet files, as dicts. Lists of numbers come as NumPy arrays.

    Folders named `key=value` inside `paths` add the column `key`.

    A block is a row group.

    A column from folders holds integers if every value is one, unless that would drop the zeros of
    a code such as `zip=01234`, or merge two folders.
    """

    _BLOCK = "row group"
    _SUFFIXES = (".parquet", ".parq", ".pq")
    _REQUIRES = "pyarrow.parquet", "parquet"

    def _survey(self, files: FileSet) -> tuple[Sequence[FileFields], Sequence[Array]]:
        fields, rows = zip(*survey(files, _contents), strict=True)
        self._partitions = _partition_types(files)
        self._footers: Recent[Any] = Recent(16)
        for own in fields:
            stored = dict(own)
            own.extend((key, "partition") for key in self._partitions if key not in stored)
        return fields, rows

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
        for key, value in _partition_values(self._files.name(file), self._partitions).items():
            if key in self._columns and key not in table.schema.names:
                import pyarrow as pa

                table = table.append_column(key, pa.repeat(value, table.num_rows))
        return table

    def _ranges(self, file: int, footer: Any, number: int) -> list[tuple[int, int]]:
        """Where the wanted columns of a row group lie in the file.

        This lets pyarrow read the group from a file of zeros, and notes what it asks for. The
        footer has the same numbers, but pyarrow aborts the process on a corrupt column's entry.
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
    """A row group as a table. It is read in smaller record batches until each fits an array."""
    import pyarrow as pa

    group = reader.metadata.row_group(number)
    rows = group.num_rows // (1 + group.total_byte_size // _BYTES_AT_ONCE)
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


def _contents(files: FileSet, file: int) -> tuple[FileFields, Array]:
    """A file's columns, and the number of rows in each of its row groups."""
    where, size = files.shown(file), files.size(file)

    def failure() -> str:
        if files.read(file, max(size - 4, 0), size) in (b"PAR1", b"PARE"):
            return f"{where} has a footer that pyarrow cannot read"
        return f"{where} is truncated, or is not a Parquet file"

    with blaming(failure):
        reader = _open(files.open(file))
        footer, fields = reader.metadata, fields_of(reader.schema_arrow)
        rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
    # Some writers leave the total at 0. Each group's own count is checked as it is read.
    if min(rows, default=0) < 0 or footer.num_rows not in (0, sum(rows)):
        raise SourceError(
            f"{where} is corrupt: its row groups do not add up to the {footer.num_rows} rows that "
            "it claims."
        )
    return fields, np.array(rows, np.int64)


def _partition_types(files: FileSet) -> dict[str, type]:
    """The keys of the `key=value` folders that every file has, each with its type."""
    values: dict[str, set[str]] = {key: set() for key in _partition_texts(files.name(0))}
    for file in range(len(files) if values else 0):
        texts = _partition_texts(files.name(file))
        values = {key: seen for key, seen in values.items() if key in texts}
        for key, seen in values.items():
            seen.add(texts[key])
    return {key: _partition_type(seen - {_NULL_PARTITION}) for key, seen in values.items()}


def _partition_type(texts: set[str]) -> type:
    """Integers, unless that would drop a code's leading zeros or merge two partitions.

    Two digits with a leading zero are taken for a month, a day or an hour.
    """
    if not all(re.fullmatch(r"-?[1-9][0-9]{0,17}|0[0-9]?", text) for text in texts):
        return str
    return int if len(set(map(int, texts))) == len(texts) else str


def _partition_values(name: str, types: dict[str, type]) -> dict[str, Any]:
    """The values that all rows of the file with this relative name have."""
    texts = _partition_texts(name)
    return {
        key: None if texts[key] == _NULL_PARTITION else kind(texts[key])
        for key, kind in types.items()
    }


def _partition_texts(name: str) -> dict[str, str]:
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(key): unquote(text) for key, equals, text in folders if key and equals}

"""Parquet files. Opening reads only footers, and a read only a row group's wanted columns."""

import contextlib
import io
import re
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np

from functional_loader._util.extras import require
from functional_loader._util.lru import Recent
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.arrow.nulls import holds_numbers
from functional_loader.sources.arrow.table_files import TableFiles
from functional_loader.sources.protocol import Source
from functional_loader.sources.varints import varint
from functional_loader.storage.block_reads import blaming, survey
from functional_loader.storage.file_set import FileSet, RangeFile
from functional_loader.storage.selection import warn

# JOINED: What Parquet footers tell of values that a batch could not hold.
#
# The footer's Thrift encoding is read here because pyarrow ends the process, with no exception to
# catch, when it is asked for the statistics of a damaged column.


_BYTES_READ = 2**22  # Python reads footers slowly, and a warning must not hold up a large data set.
# The numbers of the fields, from the footer down to a column's statistics.
_ROW_GROUPS, _CHUNKS, _DETAILS, _PATH, _STATISTICS, _NULLS, _MAX = 4, 1, 3, 3, 12, 3, 5
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = *range(1, 10), 12


class Statistics:
    """Collects the columns of numbers that have a null, and those with a value past int64."""

    def __init__(self, wanted: Sequence[str] | None) -> None:
        self._wanted, self._left = wanted, _BYTES_READ
        self.nulls: set[str] = set()
        self.large: set[str] = set()

    def add(self, footer: Any, schema: Any) -> None:
        fields = (field for field in schema if not self._wanted or field.name in self._wanted)
        kinds = {field.name: str(field.type) for field in fields if holds_numbers(field.type)}
        if not kinds or self._left <= 0:
            return
        footer.write_metadata_file(stored := io.BytesIO())
        data, found = stored.getvalue()[4 : 4 + self._left], dict[int, Any]()
        self._left -= len(data)
        with contextlib.suppress(ValueError, IndexError):  # The data ends where the budget does.
            _read_struct(data, 0, found)
        for group in found.get(_ROW_GROUPS, ()):
            for chunk in group.get(_CHUNKS, ()):
                self._add_chunk(chunk.get(_DETAILS, {}), kinds)

    def _add_chunk(self, details: dict[int, Any], kinds: dict[str, str]) -> None:
        path, stated = details.get(_PATH, ()), details.get(_STATISTICS, {})
        if len(path) == 1 and (name := b"".join(path).decode(errors="replace")) in kinds:
            if stated.get(_NULLS):
                self.nulls.add(name)
            if kinds[name] == "uint64" and int.from_bytes(stated.get(_MAX, b""), "little") >= 2**63:
                self.large.add(name)


def _read_struct(data: bytes, at: int, fields: dict[int, Any]) -> int:
    """Fills `fields` as it goes, so that they keep what came before a cut. Returns the end."""
    number = 0
    while header := data[at]:
        step, kind, at = header >> 4, header & 15, at + 1
        number += step
        if not step:
            doubled, at = varint(data, at)
            number = doubled // 2
        if kind not in (_TRUE, _FALSE):  # These are all in the header.
            at = _read_value(data, at, kind, fields, number)
    return at + 1


def _read_value(data: bytes, at: int, kind: int, into: Any, key: int) -> int:
    """Integers stay in their zigzag form, in which zero is still zero."""
    if kind in (_I16, _I32, _I64):
        into[key], at = varint(data, at)
    elif kind == _BINARY:
        size, at = varint(data, at)
        into[key], at = data[at : at + size], at + size
    elif kind == _STRUCT:
        at = _read_struct(data, at, into.setdefault(key, {}))
    elif kind == _LIST:
        size, kind, at = data[at] >> 4, data[at] & 15, at + 1
        size, at = varint(data, at) if size == 15 else (size, at)
        items: dict[int, Any] = {}
        into[key] = items.values()
        for place in range(size):
            at = _read_value(data, at, kind, items, place)
    else:
        at += 8 if kind == _DOUBLE else 1
    return at


# JOINED: The columns that Hive, Spark and pyarrow keep in folder names, as in `year=2020/part-0`.


_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_types(files: FileSet) -> dict[str, type]:
    """The keys that every file's folders have, each with its type."""
    values: dict[str, set[str]] = {key: set() for key in _texts(files.name(0))}
    for file in range(len(files) if values else 0):
        texts = _texts(files.name(file))
        values = {key: seen for key, seen in values.items() if key in texts}
        for key, seen in values.items():
            seen.add(texts[key])
    return {key: _type_of(key, sorted(seen - {_NULL}), files.root) for key, seen in values.items()}


def _type_of(key: str, texts: list[str], root: str) -> type:
    """Integers, unless that would merge two partitions, such as `007` and `7`."""
    if not all(re.fullmatch(r"-?[0-9]{1,18}", text) for text in texts):
        return str
    if len(set(map(int, texts))) < len(texts):
        return str
    # Two digits are a month, a day or an hour. More are likely to be a code.
    padded = [f"{key}={text}" for text in texts if text.startswith("0") and len(text) > 2]
    warn(root, padded, "read as an integer. If its zeros matter, restore them with str(x).zfill.")
    return int


def partition_values(name: str, types: dict[str, type]) -> dict[str, Any]:
    """The values that all rows of the file of this relative name have."""
    texts = _texts(name)
    return {key: None if texts[key] == _NULL else kind(texts[key]) for key, kind in types.items()}


def _texts(name: str) -> dict[str, str]:
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(key): unquote(text) for key, equals, text in folders if key and equals}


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

"""CSV files, parsed once and held as an Arrow table, which workers share."""

import codecs
import contextlib
import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.arrow import nulls
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.arrow.table_files import checked_columns, common_columns
from functional_loader.storage.compression import decompressed
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import FileSource, RecordLayout
from functional_loader.storage.listing import PathLike, Paths
from functional_loader.storage.range_cache import DEFAULT_LIMIT

# JOINED: Gives a column of text one type, judged by all of its cells in all of the files.


# A leading zero, or "0x", marks an identifier, which a number would not give back.
_IDENTIFIER = r"^[-+]?0[0-9xX]"
_LIKE_A_NUMBER = (
    r"^[-+−(]?[$€£]?\s?\d+([.,' \x{a0}\x{202f}]\d{3})*([.,]\d+)?([eE][-+]?\d+)?\s?[-%$€£)]?$"  # noqa: RUF001
)


def typed(text: Any, name: str, kind: Any, decimal: str, place: Callable[[int], str]) -> Any:
    """`text` as `kind` or, if that is None, as the first type that holds every cell.

    `place` names the file and the record of a row.
    """
    import pyarrow as pa

    if kind is not None and (pa.types.is_string(kind) or pa.types.is_large_string(kind)):
        return text
    cells = _as_numbers_are_written(text, decimal)
    if kind is not None:
        if (column := _cast(cells, kind)) is None:
            row = _first_failure(cells, kind)
            raise SourceError(f"{place(row)} has {text[row].as_py()!r} in {name!r}, not a {kind}.")
        return column
    if cells.null_count == len(cells) or _matches(cells, _IDENTIFIER):
        return text
    # Whole numbers that are too large stay text, since floats would round them.
    whole = _matches(cells, r"^-?\d+$") == len(cells) - cells.null_count
    for guess in ("int64", "uint64") if whole else ("float64", "bool"):
        if (column := _cast(cells, guess)) is not None:
            return column
    if not whole and 2 * _matches(text, _LIKE_A_NUMBER) > len(cells) - cells.null_count:
        row = _first_failure(cells, "float64")
        warnings.warn(
            f"The column {name!r} looks like numbers but is read as text, since {place(row)} has "
            f'{text[row].as_py()!r}. Mend that, or pass decimal="," for a decimal comma, or '
            f'types={{{name!r}: "string"}} to keep it as text.',
            stacklevel=1,
        )
    return text


def with_empty_text_as_null(column: Any) -> Any:
    """For a column that `fill=` names, which replaces only nulls."""
    import pyarrow as pa
    import pyarrow.compute as pc

    is_text = pa.types.is_large_string(column.type)
    return pc.if_else(pc.equal(column, ""), None, column) if is_text else column


def _as_numbers_are_written(text: Any, decimal: str) -> Any:
    """Without spaces or a plus sign, with a decimal point, and with nulls for "", "NA" and such."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    cells = pc.utf8_ltrim(pc.utf8_trim_whitespace(text), "+")
    missing = [word for word in csv.ConvertOptions().null_values if "nan" not in word.lower()]
    cells = pc.if_else(pc.is_in(cells, pa.array(missing, cells.type)), None, cells)
    if decimal != ".":  # A point then groups thousands, and must not pass for a decimal one.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), decimal, ".")
    return cells


def _matches(cells: Any, pattern: str) -> int:
    import pyarrow.compute as pc

    return int(pc.sum(pc.match_substring_regex(cells, pattern)).as_py() or 0)


def _cast(cells: Any, kind: Any) -> Any:
    try:
        cells.slice(0, 64).cast(kind)  # pyarrow goes on after a failure, and each is slow.
        return cells.cast(kind)
    except ValueError:
        return None


def _first_failure(cells: Any, kind: Any) -> int:
    first, stop = 0, len(cells)
    while stop - first > 1:
        middle = (first + stop) // 2
        fails = _cast(cells.slice(first, middle - first), kind) is None
        first, stop = (first, middle) if fails else (middle, stop)
    return first


# JOINED: Where the table in a CSV file begins, and what separates its cells.


_SEPARATORS = ",;\t|"
_ROWS_SEEN = 100


class CsvLayout(NamedTuple):
    """The table's first row, the lines up to its end, and how many sampled rows are as wide."""

    separator: str
    header: list[str]
    lines: int
    agreeing: int


def find_layout(head: str, separator: str | None, where: str) -> CsvLayout:
    """From the start of a file. The separator is the one that splits the most rows alike."""
    found = [layout for mark in separator or _SEPARATORS if (layout := _table(head, mark))]
    found.sort(key=lambda layout: -layout.agreeing)
    if len(found) > 1 and found[0].agreeing == found[1].agreeing:
        raise SourceError(
            f"{where} could be separated by {found[0].separator!r} or by {found[1].separator!r}. "
            "Pass one as separator=."
        )
    if found:
        return found[0]
    for cells, lines in _first_rows(head, separator or ","):
        return CsvLayout(separator or ",", cells, lines, 1)  # A single column.
    raise SourceError(f"{where} is empty: it has not even a header.")


def _table(head: str, separator: str) -> CsvLayout | None:
    """The table of several columns that this separator gives, below titles that fill one cell."""
    rows = _first_rows(head, separator)
    for number, (cells, lines) in enumerate(rows):
        if any(map(str.strip, cells[1:])):
            agreeing = sum(len(other) == len(cells) for other, _ in rows[number:])
            # Otherwise the mark is part of a few values, and the "titles" are a column's rows.
            whole_lines = sum(len(other) == 1 for other, _ in rows)
            fits = not number or agreeing > whole_lines
            return CsvLayout(separator, cells, lines, agreeing) if fits else None
    return None


def _first_rows(head: str, separator: str) -> list[tuple[list[str], int]]:
    """The cells of rows that are not empty, each with the line on which it ends."""
    reader, rows = csv.reader(io.StringIO(head), delimiter=separator), []
    with contextlib.suppress(csv.Error):  # A cell above its limit of size ends the sample.
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((cells, reader.line_num))
            if len(rows) == _ROWS_SEEN:
                break
    return rows


# JOINED: A CSV file as a table of text. pyarrow does the parsing, and `csv_types` the rest.


_HEAD = 2**22
_ROW_LIMIT = 2**24
# A row added to the end. If it does not come back as a row, a quote was left open.
_END = "\x1f"


class Dialect(NamedTuple):
    separator: str | None
    names: Sequence[str] | None
    skip_lines: int
    encoding: str


def read_cells(files: FileSet, file: int, dialect: Dialect) -> Any:
    """The rows that are not empty, with every column as text."""
    import pyarrow.compute as pc

    where, data = files.shown(file), _utf8(files, file, dialect)
    layout = find_layout(data[:_HEAD].decode(errors="ignore"), dialect.separator, where)
    if dialect.names is None:
        names, skipped = _names(layout.header, where), layout.lines
    else:
        names, skipped = list(dialect.names), 0
    del data[: _after_lines(data, skipped)]
    table = _parse(data, layout.separator, len(names), where, skipped + dialect.skip_lines)
    if len(names) > 1 and all(cell.startswith(" ") for cell in layout.header[1:]):  # "a, b, c"
        table = table.from_arrays(list(map(pc.utf8_ltrim_whitespace, table.columns)), names)
    used = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in table.columns]
    # A separator at the end of each line makes a column with neither a name nor a value.
    kept = [n for n, name in enumerate(names) if name or pc.any(used[n]).as_py()]
    if sum(not names[n] for n in kept) > 1:
        raise SourceError(
            f"{where}, line {skipped + dialect.skip_lines} leaves several columns without a name: "
            f"{names!r:.80}. If the header is further down, pass skip_lines=."
        )
    return table.rename_columns(names).select(kept).filter(reduce(pc.or_, used))


def _utf8(files: FileSet, file: int, dialect: Dialect) -> bytearray:
    """With each line ended by a line feed, and without a byte order mark or the skipped lines."""
    data, advice = bytearray(), 'Save it as UTF-8, or pass encoding=, such as "cp1252" or "utf-16".'
    with decompressed(files, file) as stream, io.TextIOWrapper(stream, dialect.encoding) as text:
        try:
            while piece := text.read(2**20):
                data += piece.encode()
        except UnicodeError as error:
            raise SourceError(
                f"{files.shown(file)} is not {dialect.encoding} text: {error}. {advice}"
            ) from None
    if b"\0" in data[:4]:
        raise SourceError(f"{files.shown(file)} is not {dialect.encoding} text. {advice}")
    del data[: 3 * data.startswith("\ufeff".encode())]
    data += b"" if data.endswith(b"\n") else b"\n"
    del data[: _after_lines(data, dialect.skip_lines)]
    return data


def _after_lines(data: bytearray, lines: int) -> int:
    at = 0
    for _ in range(lines):
        at = data.find(b"\n", at) + 1 or len(data)
    return at


def _names(header: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in header]
    numbers = {n: name for n, name in enumerate(names) if re.fullmatch(r"[-+.,\d]*", name)}
    is_numbered = all(name == str(n) for n, name in numbers.items())  # As pandas writes an array.
    if not is_numbered and (len(numbers) == len(names) or numbers.get(0)):
        warnings.warn(
            f"The header of {where} begins with a number: {names[:5]}. If that is a row, "
            "give the columns' names in names=.",
            stacklevel=1,
        )
    return names


def _parse(data: bytearray, separator: str, width: int, where: str, lines_above: int) -> Any:
    import pyarrow as pa
    from pyarrow import csv

    bad_rows = []

    def judge(row: Any) -> str:
        if not row.text.replace(separator, "").strip():
            return "skip"
        bad_rows.append(row)
        return "error"

    keys = list(map(str, range(width)))
    data += f"{separator.join([_END] * width)}\n".encode()
    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=keys, use_threads=False, block_size=_ROW_LIMIT),
            csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=judge
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        if not bad_rows:
            raise SourceError(
                f"{where} has a quote that is never closed, or a row of over {_ROW_LIMIT:,} bytes."
            ) from error
        table = None
    if bad_rows and _END not in (text := bad_rows[0].text):
        at = (b"\n" + data).find(f"\n{text}\n".encode())
        line = lines_above + data.count(b"\n", 0, max(at, 0)) + 1
        raise SourceError(
            f"{where}, line {line} has {bad_rows[0].actual_columns} cell(s) between {separator!r}, "
            f"not {width}: {text!r:.80}. Mend the line, or pass separator= or skip_lines=."
        )
    if table is None or table[-1][-1].as_py() != _END:
        raise SourceError(f"{where} has a quote that is never closed, so it may be cut off.")
    return table.slice(0, table.num_rows - 1)


class Csv(FileSource[dict[str, Any]]):
    """The rows of CSV or TSV files, which may be compressed, as dicts. They are held in memory.

    A column is int64, uint64, float64, bool or text: the first that holds it in all of the files.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        columns: The names of the columns to keep. By default, all of them.
        types: Types for some columns, by pyarrow's names, such as "string" or "float32".
        fill: For some columns, the value of an empty cell. By default that is None among numbers.
        separator: The character between cells. By default, the one of `,`, `;`, tab and `|` that
            fits.
        decimal: The decimal mark.
        names: The columns' names, for files that have no header.
        skip_lines: The lines to leave out at the top. Titles in a single cell need no count.
        encoding: The files' text encoding.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    _SUFFIXES = (".csv", ".tsv")
    _REQUIRES = "pyarrow.csv", "arrow"

    def __init__(
        self,
        paths: Paths,
        columns: Iterable[str] | None = None,
        *,
        types: Mapping[str, Any] | None = None,
        fill: Mapping[str, Any] | None = None,
        separator: str | None = None,
        decimal: str = ".",
        names: Iterable[str] | None = None,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        header = checked_columns(names, "names")
        self._dialect = _checked(Dialect(separator, header, skip_lines, encoding))
        self._wanted, self._fill = checked_columns(columns), nulls.checked_fill(fill)
        if not isinstance(types, Mapping | None):
            raise PipelineError(f'types must name its columns, as in {{"age": {types!r}}}.')
        if not _is_mark(decimal) or decimal.isalnum():
            raise PipelineError(f'decimal must be one character, such as ",", not {decimal!r}.')
        self._types, self._decimal = dict(types or {}), decimal
        super().__init__(paths, cache=cache, cache_limit=cache_limit)
        nulls.warn_of_nulls(self._files.where, self._nulls, self._fill)

    def _open(self, files: FileSet) -> list[int]:
        text, counts = self._read_text(files)
        self._layout = RecordLayout(counts)  # Messages about cells name their records.
        kinds = _checked_types(self._types, text.column_names)
        columns = {
            name: typed(text[name], name, kinds.get(name), self._decimal, self.record_name)
            for name in text.column_names
        }
        filled = [name for name in columns if self._fill.get(name) is not None]
        columns |= {name: with_empty_text_as_null(columns[name]) for name in filled}
        table = text.from_pydict(columns)
        nulls.check_fits(self._fill, table.column_names, table.schema)
        self._nulls = nulls.numbers_with_nulls(table)
        # Python's numbers would lose a narrow type that was asked for, and overflow with uint64.
        usual = ("int64", "double", "bool", "large_string")
        stored_types = any(str(kind) not in usual for kind in table.schema.types)
        table = nulls.filled(table, self._fill).combine_chunks()
        self._rows = ArrowRows(table, stored_types=stored_types)
        return counts

    def _read_text(self, files: FileSet) -> tuple[Any, list[int]]:
        import pyarrow as pa

        tables = [read_cells(files, file, self._dialect) for file in range(len(files))]
        names, counts = [t.column_names for t in tables], [t.num_rows for t in tables]
        columns = common_columns(files, names, counts, self._wanted)
        empty = pa.schema(dict.fromkeys(columns, pa.large_string())).empty_table()
        return pa.concat_tables([empty, *(t.select(columns) for t in tables if t.num_rows)]), counts

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return self._rows.__getitems__(indices)

    def read_columns(self, indices: Array) -> Any:
        """The records at `indices` as columns. See `fl.Source`."""
        return self._rows.read_columns(indices)

    def column(self, name: str) -> Array:
        """A column's value in every record, as one array."""
        return self._rows.column(name)

    @property
    def remote(self) -> bool:
        """False, since the files were read on opening."""
        return False


def _is_mark(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in '"\r\n'


def _checked(dialect: Dialect) -> Dialect:
    separator, _, skip_lines, encoding = dialect
    if separator is not None and (not _is_mark(separator) or not separator.isascii()):
        raise PipelineError(f'separator must be one character, such as ";", not {separator!r}.')
    if not isinstance(skip_lines, int) or skip_lines < 0:
        raise PipelineError(f"skip_lines must be a number of lines, not {skip_lines!r}.")
    try:
        codecs.lookup(encoding)
    except (LookupError, TypeError):
        raise PipelineError(f"Python knows no encoding {encoding!r}.") from None
    return dialect


def _checked_types(types: Mapping[str, Any], columns: list[str]) -> dict[str, Any]:
    import pyarrow as pa

    if unknown := [name for name in types if name not in columns]:
        raise PipelineError(f"types names {unknown[0]!r}, but the columns read are {columns}.")
    try:
        return {name: pa.field(name, kind).type for name, kind in types.items()}
    except (TypeError, ValueError) as error:
        raise PipelineError(f'types must be such as "string" or "float32": {error}') from None

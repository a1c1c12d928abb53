"""The `Csv` source. It parses its files once, into an Arrow table that workers share."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.sources.arrow import options
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.csv.layout import NO_SEPARATOR, Dialect
from functional_loader.sources.csv.parsing import TextTable
from functional_loader.sources.csv.types import Notation, TextColumn
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import FileSource, RecordLayout
from functional_loader.storage.listing import PathLike, Paths
from functional_loader.storage.range_cache import DEFAULT_LIMIT


class Csv(FileSource[dict[str, Any]]):
    """The rows of CSV or TSV files, which may be compressed, as dicts. They are held in memory.

    A column is int64, uint64, float64, bool or text: the first that holds it in all of the files.
    Most files need no argument. One that can be read in two ways is a `SourceError`, which names
    the argument for each.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        columns: The names of the columns to keep. By default, all of them.
        types: Types for some columns, by pyarrow's names, such as "string" or "float32".
        fill: For some columns, the value of an empty cell. By default that is None among numbers.
        separator: The character between cells, or "" for a file with one column. By default, the
            one of `,`, `;`, tab and `|` that fits.
        header: Whether the first row holds the columns' names. By default it does, unless `names`
            is given. With neither, the columns are named "0", "1" and so on.
        names: The columns' names. With `header=True` they replace those in the file.
        skip_lines: The lines to leave out at the top. Titles in a single cell need no count.
        skip_footer: The lines to leave out at the end, such as totals. Empty ones do not count.
        quoting: False if quotation marks are part of the text, as in most TSV files. True if they
            enclose cells, even where they do so irregularly.
        quote: The quotation mark.
        escape: A character that makes the next one plain text, such as a backslash.
        decimal: The decimal mark. By default a point, or a comma under `thousands="."`.
        thousands: The mark between groups of digits, or "" if there is none.
        missing: What stands for a missing number, besides an empty cell, `NA`, `?` and the like.
        keep_empty_rows: Whether a row whose cells are all empty is a record. By default it is one
            in a file with one column, and a spreadsheet's blank row is not. A blank line never is.
        encoding: The files' text encoding.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    Cells with a leading zero, such as `007`, make a column text, and dates stay text. A file of
    words alone is refused if nothing sets its first row apart as a header, unless it has just one
    other row or begins with a cell of one or two letters. A repeated name `a` becomes `a.1`. The
    first column with no name is `""`, and others are such as `Unnamed: 3`. A row of another width,
    or a quote that is not closed, is an error.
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
        header: bool | None = None,
        names: Iterable[str] | None = None,
        skip_lines: int = 0,
        skip_footer: int | None = None,
        quoting: bool | None = None,
        quote: str = '"',
        escape: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        missing: Iterable[str] = (),
        keep_empty_rows: bool | None = None,
        encoding: str = "utf-8",
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        self._dialect = Dialect(
            separator=NO_SEPARATOR if separator == "" else separator,
            header=header,
            names=options.checked_columns(names, "names"),
            skip_lines=skip_lines,
            skip_footer=skip_footer,
            quoting=quoting,
            quote=quote,
            escape=escape,
            keep_empty_rows=keep_empty_rows,
            encoding=encoding,
        )
        _check_dialect(self._dialect)
        self._notation = _checked_notation(decimal, thousands, missing)
        if not isinstance(types, Mapping | None):
            raise PipelineError(f'types must name its columns, as in {{"age": {types!r}}}.')
        self._types = dict(types or {})
        self._wanted, self._fill = options.checked_columns(columns), options.checked_fill(fill)
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> list[int]:
        import pyarrow as pa

        parsed = [TextTable(files, file, self._dialect) for file in range(len(files))]
        counts = [one.table.num_rows for one in parsed]
        self._layout = RecordLayout(counts)  # Errors about cells name their records.
        if self._dialect.keep_empty_rows is None and any(one.empty_rows for one in parsed):
            self._resume_advice = (
                f'Release 0.2 left out the rows of {files.where} that hold only "". To resume '
                "its state, pass keep_empty_rows=False to Csv."
            )
        names = [one.table.column_names for one in parsed]
        wanted = options.common_columns(files, names, counts, self._wanted)
        kinds = _checked_types(self._types, wanted)
        separators = {one.separator for one in parsed}
        columns = {}
        for name in wanted:
            parts = [one.table[name] for one in parsed if one.table.num_rows]
            chunks = [chunk for part in parts for chunk in part.chunks]
            text = pa.chunked_array(chunks, pa.large_string())
            cells = TextColumn(name, text, self._notation, separators, self.record_name)
            column = cells.as_type(kinds[name]) if name in kinds else cells.inferred()
            has_fill = self._fill.get(name) is not None
            columns[name] = _with_empty_text_as_null(column) if has_fill else column
        table = pa.table(columns)
        options.check_fill_fits(self._fill, table.column_names, table.schema)
        # An integer type that `types` asks for is kept, however narrow.
        narrow = any(pa.types.is_integer(kind) and kind.bit_width < 64 for kind in kinds.values())
        self._rows = ArrowRows(
            options.filled(table, self._fill).combine_chunks(), stored_types=narrow
        )
        return counts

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


def _with_empty_text_as_null(column: Any) -> Any:
    """Prepares a column for `fill=`, which replaces only nulls."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not pa.types.is_large_string(column.type):
        return column
    return pc.if_else(pc.equal(column, ""), None, column)


def _is_character(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in "\r\n"


def _check_dialect(dialect: Dialect) -> None:
    marks = {"quote": dialect.quote, "separator": dialect.separator, "escape": dialect.escape}
    used = []
    for argument, mark in marks.items():
        if mark is None and argument != "quote":
            continue
        if not _is_character(mark) or not str(mark).isascii() or mark in used:
            raise PipelineError(
                f"{argument} must be one ASCII character that has no other use, not {mark!r}."
            )
        used.append(mark)
    for argument in ("header", "quoting", "keep_empty_rows"):
        value = getattr(dialect, argument)
        if not isinstance(value, bool | None):
            raise PipelineError(f"{argument} must be True, False or None, not {value!r}.")
    counts = {"skip_lines": dialect.skip_lines, "skip_footer": dialect.skip_footer or 0}
    for argument, count in counts.items():
        if not isinstance(count, int) or count < 0:
            raise PipelineError(f"{argument} must be a number of lines, not {count!r}.")
    try:
        codecs.lookup(dialect.encoding)
    except (LookupError, TypeError):
        raise PipelineError(f"Python knows no encoding {dialect.encoding!r}.") from None


def _checked_notation(decimal: Any, thousands: Any, missing: Any) -> Notation:
    if decimal is not None and (not _is_character(decimal) or decimal.isalnum()):
        raise PipelineError(f'decimal must be one character, such as ",", not {decimal!r}.')
    is_mark = _is_character(thousands) and not thousands.isalnum() and thousands != decimal
    if thousands not in (None, "") and not is_mark:
        raise PipelineError(
            f'thousands must be "" or one character other than the decimal mark, not {thousands!r}.'
        )
    is_one = isinstance(missing, str) or not isinstance(missing, Iterable)
    marks = [missing] if is_one else list(missing)
    if not all(isinstance(mark, str) for mark in marks):
        raise PipelineError(f'missing must be a list of texts, such as ["-999"], not {missing!r}.')
    return Notation(decimal, thousands, marks)


def _checked_types(types: Mapping[str, Any], columns: list[str]) -> dict[str, Any]:
    import pyarrow as pa

    if unknown := [name for name in types if name not in columns]:
        raise PipelineError(f"types names {unknown[0]!r}, but the columns read are {columns}.")
    try:
        return {name: pa.field(name, kind).type for name, kind in types.items()}
    except (TypeError, ValueError) as error:
        raise PipelineError(f'types must be such as "string" or "float32": {error}') from None

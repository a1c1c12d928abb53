"""CSV files, parsed once and held as an Arrow table, which workers share."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from functional_loader.errors import PipelineError
from functional_loader.sources.formats.csv_cells import Dialect, read_cells
from functional_loader.sources.formats.csv_types import typed, with_empty_text_as_null
from functional_loader.sources.storage.cache import DEFAULT_LIMIT
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.layout import FileSource, RecordLayout
from functional_loader.sources.storage.listing import PathLike, Paths
from functional_loader.sources.tables import nulls
from functional_loader.sources.tables.arrow_rows import ArrowRows
from functional_loader.sources.tables.table_files import checked_columns, common_columns
from functional_loader.tensors import Array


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

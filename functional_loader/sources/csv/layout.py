"""Finds the separator and the header of a CSV file from its first rows.

A CSV file does not describe itself. Where its first rows allow two readings, this module raises a
`SourceError` that names the argument for each. It makes no check that an argument has settled.
"""

import contextlib
import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from functional_loader.errors import SourceError
from functional_loader.sources.csv.types import MISSING
from functional_loader.sources.csv.words import is_column_name

# The separator of a file with one column. Text does not contain this control character.
NO_SEPARATOR = "\x1e"
_SEPARATORS = ",;\t|"
_SAMPLED_ROWS = 100
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z\d]{1,3}$", re.IGNORECASE)


class Dialect(NamedTuple):
    """The arguments of `Csv` that say how a file is written. None leaves it to the file."""

    separator: str | None
    header: bool | None
    names: Sequence[str] | None
    skip_lines: int
    skip_footer: int | None
    quoting: bool | None
    quote: str
    escape: str | None
    keep_empty_rows: bool | None
    encoding: str


class Row(NamedTuple):
    """A row that is not empty, and the numbers of its first and last lines, from 1."""

    cells: list[str]
    first_line: int
    last_line: int


class Layout(NamedTuple):
    """A file's first rows as one separator splits them: the titles, and then the table."""

    separator: str
    titles: list[Row]
    rows: list[Row]

    @property
    def first(self) -> Row:
        return self.rows[0]

    @property
    def even_rows(self) -> list[Row]:
        """The rows that are as wide as the first."""
        return [row for row in self.rows if len(row.cells) == len(self.first.cells)]

    def columns(self) -> list[list[str]]:
        """The cells of `even_rows` by column, without the spaces around them."""
        columns = zip(*(row.cells for row in self.even_rows), strict=True)
        return [[cell.strip() for cell in column] for column in columns]


def find_layout(head: str, dialect: Dialect, where: str) -> Layout:
    """The layout of a file, from its start. The separator splits the most rows alike."""
    candidates = [_table(head, mark, dialect) for mark in dialect.separator or _SEPARATORS]
    tables = [table for table in candidates if table is not None]
    tables.sort(key=lambda table: len(table.even_rows), reverse=True)
    if len(tables) > 1 and len(tables[0].even_rows) == len(tables[1].even_rows):
        raise SourceError(
            f"{where} could be separated by {tables[0].separator!r} or by "
            f"{tables[1].separator!r}. Pass one as separator=."
        )
    if tables:
        return tables[0]
    separator = dialect.separator or ","
    rows = _first_rows(head, separator, dialect)
    if not rows:
        raise SourceError(f"{where} is empty: it has not even a header.")
    if dialect.separator is None:
        _check_for_spaces(head, dialect, where)
    return Layout(separator, [], rows)


def _table(head: str, separator: str, dialect: Dialect) -> Layout | None:
    """The table of several columns that this separator gives, if it gives one."""
    rows = _first_rows(head, separator, dialect)
    for number, row in enumerate(rows):
        if any(cell.strip() for cell in row.cells[1:]):
            table = Layout(separator, rows[:number], rows[number:])
            # If most lines lack the separator, it is only a character in some values.
            unsplit = sum(len(other.cells) == 1 for other in rows)
            return table if number == 0 or len(table.even_rows) > unsplit else None
    return None


def _first_rows(head: str, separator: str, dialect: Dialect) -> list[Row]:
    reader = csv.reader(
        io.StringIO(head),
        delimiter=separator,
        quotechar=dialect.quote,
        escapechar=dialect.escape,
        quoting=csv.QUOTE_NONE if dialect.quoting is False else csv.QUOTE_MINIMAL,
    )
    rows: list[Row] = []
    first_line = dialect.skip_lines + 1
    with contextlib.suppress(csv.Error):  # A cell over the module's size limit ends the sample.
        for cells in reader:
            last_line = dialect.skip_lines + reader.line_num
            if any(cell.strip() for cell in cells):
                rows.append(Row(cells, first_line, last_line))
            if len(rows) == _SAMPLED_ROWS:
                break
            first_line = last_line + 1
    return rows


def _check_for_spaces(head: str, dialect: Dialect, where: str) -> None:
    """Refuses a single column that is also a table of numbers with spaces between them."""
    spaced = _table(head, " ", dialect)
    if spaced is None or spaced.titles or len(spaced.even_rows) < len(spaced.rows):
        return
    if any(_holds_numbers(column[1:]) for column in spaced.columns()):
        raise SourceError(
            f'{where} may have spaces between its cells. If so, pass separator=" ". If it has one '
            'column, pass separator=",".'
        )


def check_titles(layout: Layout, where: str) -> None:
    """Refuses titles that could as well be the first rows of a file with one column."""
    if not layout.titles or _names_numbers(layout):
        return
    title, header = layout.titles[-1], layout.first
    is_set_apart = header.first_line > title.last_line + 1
    is_marked = title.cells[0].startswith(("#", "sep="))
    if is_set_apart or is_marked or len(title.cells) > 1:
        return
    raise SourceError(
        f"{where}, line {header.first_line} is the first with {layout.separator!r} between cells: "
        f'{_text(layout)}. If the file has one column, pass separator="". If this line is the '
        f"header, pass skip_lines={header.first_line - 1}."
    )


def check_header(layout: Layout, dialect: Dialect, where: str) -> None:
    """Refuses a first row that may not be what it is taken for: a header, or data under `names`."""
    cells = [cell.strip() for cell in layout.first.cells]
    line = f"{where}, line {layout.first.first_line}"
    if dialect.names is not None:
        if cells == list(dialect.names) or _names_numbers(layout):
            raise SourceError(
                f"{line} looks like a header: {_text(layout)}. To replace it with names=, pass "
                "header=True. If it is a row of data, pass header=False."
            )
    elif _precedes_header(layout):
        both_rows = layout.even_rows[1].last_line
        raise SourceError(
            f"{line} looks like a title or a comment: {_text(layout)}. To leave it out, pass "
            f"skip_lines={layout.first.last_line}. If it is the header, pass header=True. "
            f"If the next row holds units, pass skip_lines={both_rows} and names=."
        )
    elif _is_like_data(layout, dialect):
        raise SourceError(
            f"{line} looks like the rows after it, and not like a header: {_text(layout)}. If the "
            "file has no header, name its columns in names=. If this is one, pass header=True."
        )


def _text(layout: Layout) -> str:
    return f"{layout.separator.join(layout.first.cells)!r:.80}"


def _is_word(cell: str) -> bool:
    return (
        cell not in MISSING and cell.lower() not in ("nan", "inf") and not _NUMBER.fullmatch(cell)
    )


def _holds_numbers(cells: Sequence[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells)) and not any(map(_is_word, cells))


def _names_numbers(layout: Layout) -> bool:
    """Whether the first row has a word over a column of numbers, which shows it to be a header."""
    return any(_is_word(name) and _holds_numbers(cells) for name, *cells in layout.columns())


def _precedes_header(layout: Layout) -> bool:
    """Whether the first row looks like a title or comment that happens to hold the separator."""
    if len(layout.even_rows) < 2 or _names_numbers(layout):
        return False
    first, second = (row.cells for row in layout.even_rows[:2])
    if first[0].startswith("# "):
        return True
    second_is_full = all(cell.strip() for cell in second)
    if second_is_full and len(first) > 2 and not "".join(first[-2:]).strip():
        return True
    return len(first) > 1 and _names_numbers(layout._replace(rows=layout.even_rows[1:]))


def _is_like_data(layout: Layout, dialect: Dialect) -> bool:
    """Whether a cell of the first row recurs in its column or has its form, or none is a name."""
    if _names_numbers(layout) or _has_index(layout) or _is_numbered(layout):
        return False
    for name, *cells in layout.columns():
        if name and name in cells:
            return True
        form = _form(name)
        alike = sum(_form(cell) == form for cell in cells)
        if form is not None and 2 * alike >= len(cells):
            return True
    return _lacks_names(layout, dialect)


def _lacks_names(layout: Layout, dialect: Dialect) -> bool:
    """Whether the first row is words of which none looks like a column's name."""
    # `skip_lines` has pointed at the header. One row shows nothing of what values look like.
    if dialect.skip_lines or len(layout.even_rows) < 3:
        return False
    return not any(is_column_name(name, cells) for name, *cells in layout.columns())


def _form(cell: str) -> str | None:
    """What a number, file name, sentence, date or code shares with others. A word has none."""
    if _NUMBER.fullmatch(cell):
        return "number"
    if "://" in cell:
        return "URL"
    if suffix := _FILE_SUFFIX.search(cell):
        return suffix[0]
    if cell.endswith((".", "!", "?")):
        return "sentence"
    digits_masked = re.sub(r"\d+", "0", cell)
    return digits_masked if "0" in digits_masked else None


def _has_index(layout: Layout) -> bool:
    """Whether the first column has no name and counts the rows, as pandas and R write it."""
    name, *cells = layout.columns()[0]
    counts = ([str(start + row) for row in range(len(cells))] for start in (0, 1))
    return not name and bool(cells) and cells in counts


def _is_numbered(layout: Layout) -> bool:
    """Whether the first row's numbers count the columns, as pandas does, or are a run of years."""
    columns = [column for column in layout.columns() if _NUMBER.fullmatch(column[0])]
    names = [column[0] for column in columns]
    if len(names) < 2 or not names[0].isdecimal():
        return False
    start = int(names[0])
    if names != [str(start + step) for step in range(len(names))]:
        return False
    over_integers = any(cell.isdecimal() for column in columns for cell in column[1:])
    return 1800 <= start <= 2100 or (start == 0 and not over_integers)


def column_names(header: Sequence[str]) -> list[str]:
    """Distinct names for a header's cells. Repeated and empty ones are told apart as in pandas."""
    cells = [cell.strip() for cell in header]
    taken = set(cells)
    counts: dict[str, int] = {}
    names = []
    for number, cell in enumerate(cells):
        name = cell
        if cell in counts:
            while name in taken:
                counts[cell] += 1
                name = f"{cell}.{counts[cell]}" if cell else f"Unnamed: {number}"
                number += 1
        counts.setdefault(cell, 0)
        taken.add(name)
        names.append(name)
    return names

"""Where the table in a CSV file begins, and what separates its cells."""

import contextlib
import csv
import io
from typing import NamedTuple

from functional_loader.errors import SourceError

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

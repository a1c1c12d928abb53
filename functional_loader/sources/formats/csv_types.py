"""Gives a column of text one type, judged by all of its cells in all of the files."""

import warnings
from collections.abc import Callable
from typing import Any

from functional_loader.errors import SourceError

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

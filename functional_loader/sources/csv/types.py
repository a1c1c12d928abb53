"""Gives a column of text one type, judged by all of its cells in all of the files.

No number is rounded or rescaled. A column that looks like numbers and cannot be read as numbers in
exactly one way is a `SourceError` that names the cell and the argument to pass.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from functional_loader.errors import SourceError

# What stands for a missing value among numbers. "nan" is not here, since it is a float.
MISSING = (
    *("", "?", "NA", "N/A", "n/a", "<NA>", "NULL", "null", "None"),
    *("#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)

# A leading zero, or "0x", marks an identifier, which a number would not give back.
_IDENTIFIER = r"^[-+]?0[0-9xX]"
# A number as people format it: with groups of digits, either decimal mark, a currency or a sign.
_FORMATTED_NUMBER = (
    r"^[-+\x{2212}(]?\p{Sc}?\s?-?(\d+([.,'\x{2019} \x{a0}\x{202f}]\d{2,3})*([.,]\d*)?|[.,]\d+)"
    r"([eE][-+]?\d+)?[\s\x{a0}]?[-%\p{Sc})]?$"
)
# A cell such as "-" or "#DIV/0!", which may stand for a missing value.
_PLACEHOLDER = r"^([^\pL\pN]+|#[A-Z/0]+[!?])$"


class Notation(NamedTuple):
    """How numbers are written. `decimal` and `thousands` are None unless the user gave them."""

    decimal: str | None
    thousands: str | None
    missing: Sequence[str]

    @property
    def decimal_mark(self) -> str:
        return self.decimal or ("," if self.thousands == "." else ".")


class TextColumn:
    """A column of all the files, as a pyarrow array of text.

    Args:
        separators: The files' separators.
        record_name: Names the file and the record of a row, for errors.
    """

    def __init__(
        self,
        name: str,
        text: Any,
        notation: Notation,
        separators: Collection[str],
        record_name: Callable[[int], str],
    ) -> None:
        self._name, self._text, self._notation = name, text, notation
        self._separators, self._record_name = separators, record_name

    def as_type(self, kind: Any) -> Any:
        """The column as the pyarrow type that the user asked for."""
        import pyarrow as pa

        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            return self._text
        written = self._present_cells()
        cells = self._in_plain_notation(written)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            self._check_decimal_mark(written)
        if pa.types.is_integer(kind):
            cells = _without_zero_fraction(cells)
        column = _cast(cells, kind)
        if column is None:
            raise SourceError(f"{self._cell(_first_failure(cells, kind))}, not a {kind}.")
        return column

    def inferred(self) -> Any:
        """The column as the first of int64, uint64, float64, bool and text that holds it."""
        written = self._present_cells()
        present = len(written) - written.null_count
        cells = self._in_plain_notation(written)
        if not present or count_matches(cells, _IDENTIFIER):
            return self._text
        if count_matches(cells, r"^-?\d+$") == present:
            return self._integers(cells)
        floats = _cast(cells, "float64")
        if floats is not None:
            self._check_decimal_mark(written)
            return self._unrounded(cells, floats)
        booleans = _cast(cells, "bool")
        if booleans is not None:
            return booleans
        self._check_is_text(written, cells)
        return self._text

    def _cell(self, row: int) -> str:
        return f"{self._record_name(row)} has {self._text[row].as_py()!r:.80} in {self._name!r}"

    def _present_cells(self) -> Any:
        """The cells without the spaces around them, and with nulls for missing values."""
        import pyarrow as pa
        import pyarrow.compute as pc

        cells = pc.utf8_trim_whitespace(self._text)
        is_missing = pc.is_in(cells, pa.array([*MISSING, *self._notation.missing], cells.type))
        return pc.if_else(is_missing, None, cells)

    def _in_plain_notation(self, cells: Any) -> Any:
        """The cells with a decimal point, and without plus signs and thousands separators."""
        import pyarrow.compute as pc

        decimal, thousands = self._notation.decimal_mark, self._notation.thousands
        cells = pc.utf8_ltrim(cells, "+")
        if thousands:
            grouped = rf"^-?[1-9]\d{{0,2}}(\Q{thousands}\E\d{{2,3}})*\Q{thousands}\E\d{{3}}(\D|$)"
            is_grouped = pc.match_substring_regex(cells, grouped)
            cells = pc.if_else(is_grouped, pc.replace_substring(cells, thousands, ""), cells)
        if decimal != ".":
            cells = pc.replace_substring(cells, ".", "_")  # A point must not pass for the mark.
            cells = pc.replace_substring(cells, decimal, ".")
        return cells

    def _integers(self, cells: Any) -> Any:
        """Whole numbers past 64 bits stay text, since floats would round them."""
        for kind in ("int64", "uint64"):
            column = _cast(cells, kind)
            if column is not None:
                return column
        return self._text

    def _unrounded(self, cells: Any, floats: Any) -> Any:
        """`floats`, unless they round a whole number, as they do with many ids past 2**53."""
        import pyarrow.compute as pc

        if not count_matches(cells, r"^-?\d{16,}(\.0*)?$"):
            return floats
        whole = _without_zero_fraction(cells)
        is_long = pc.match_substring_regex(whole, r"^-?\d{16,}$")
        for row in pc.indices_nonzero(is_long).to_pylist():
            if int(whole[row].as_py()[:400]) == floats[row].as_py():
                continue
            if count_matches(whole, r"^-?\d+$") == len(whole) - whole.null_count:
                return self._integers(whole)
            raise SourceError(
                f"{self._cell(row)}, which a float would round, and other cells are not whole "
                f'numbers. Pass types={{{self._name!r}: "string"}} to keep every digit, or '
                f'types={{{self._name!r}: "float64"}} to round.'
            )
        return floats

    def _check_decimal_mark(self, written: Any) -> None:
        """Refuses a column such as 1.200 and 950, whose mark may as well separate thousands."""
        mark = self._notation.decimal_mark
        if self._notation.thousands is not None or self._notation.decimal == ".":
            return
        escaped = re.escape(mark)
        present = len(written) - written.null_count
        fitting = count_matches(written, rf"^[-+]?(0|[1-9]\d{{0,2}}({escaped}\d{{3}})?)$")
        marked = count_matches(written, escaped)
        if fitting < present or not marked:
            return
        # Semicolons go with decimal commas, and commas with decimal points.
        is_foreign = (";" if mark == "." else ",") in self._separators
        # A program that wrote 1.200 for a fraction would have written 950.000 too.
        is_uneven = marked < present and count_matches(written, rf"{escaped}\d\d0$")
        if is_foreign or is_uneven:
            as_fraction = 'decimal="."' if mark == "." else f'decimal="{mark}", thousands=""'
            raise SourceError(
                f"{self._cell(_first_match(written, escaped))}, where {mark!r} may separate "
                f'thousands or decimals. For thousands, pass thousands="{mark}" and no decimal=. '
                f"For decimals, pass {as_fraction}."
            )

    def _check_is_text(self, written: Any, cells: Any) -> None:
        """Refuses numbers in another notation, and numbers with a few other cells among them."""
        import pyarrow.compute as pc

        is_number = pc.match_substring_regex(written, _FORMATTED_NUMBER)
        numbers = pc.sum(is_number, min_count=0).as_py()
        if not numbers:
            return
        others = written.filter(pc.invert(is_number))
        words = others.filter(pc.invert(pc.match_substring_regex(others, _PLACEHOLDER)))
        # Codes such as ticket numbers mix numbers with many different words, and are text.
        is_rare = pc.count_distinct(words).as_py() <= 2 or 100 * len(words) <= numbers
        if len(words) >= numbers or not is_rare:
            return
        row = _first_failure(cells, "float64")
        cell = written[row].as_py()
        if not is_number[row].as_py():
            advice = f"If that stands for a missing value, pass missing=[{cell!r:.80}]."
        elif re.fullmatch(r"[-+]?[\d.,'\u2019\s]+([eE][-+]?\d+)?", cell):
            advice = _notation_advice(cell)
        else:
            advice = "Numbers with a currency, a unit or another sign need a map to convert them."
        raise SourceError(
            f"{self._cell(row)}, a column that otherwise looks like numbers. {advice} To keep the "
            f'column as text, pass types={{{self._name!r}: "string"}}.'
        )


def _notation_advice(cell: str) -> str:
    """The arguments under which this cell, of digits and marks, is a number."""
    marks = re.findall(r"[^-+\deE]", cell)
    if not marks:
        return "Correct the cell."
    first, last = marks[0], marks[-1]
    if first != last:
        return f"If it is a number, pass thousands={first!r}, decimal={last!r}."
    if len(marks) > 1 or first not in ".," or re.fullmatch(r"[-+]?[1-9]\d{0,2}.\d{3}", cell):
        advice = f"If {first!r} separates thousands, pass thousands={first!r}."
        if marks == [","]:
            advice += " If it is the decimal mark, pass decimal=',', thousands=''."
        return advice
    return f"If {first!r} is the decimal mark, pass decimal={first!r}."


def count_matches(cells: Any, pattern: str) -> int:
    """The number of cells in which the regular expression is found."""
    import pyarrow.compute as pc

    return int(pc.sum(pc.match_substring_regex(cells, pattern), min_count=0).as_py())


def _first_match(cells: Any, pattern: str) -> int:
    import pyarrow.compute as pc

    return int(pc.index(pc.match_substring_regex(cells, pattern), True).as_py())


def _without_zero_fraction(cells: Any) -> Any:
    """pandas writes 12 as 12.0 in a column that has missing values."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(cells, r"\.0*$", "")


def _cast(cells: Any, kind: Any) -> Any:
    """The cells as this type, or None if one of them is not of it."""
    try:
        cells.slice(0, 64).cast(kind)  # pyarrow goes on after a failure, and each one is slow.
        return cells.cast(kind)
    except ValueError:
        return None


def _first_failure(cells: Any, kind: Any) -> int:
    """The first row that is not of this type, found by bisection."""
    start, stop = 0, len(cells)
    while stop - start > 1:
        middle = (start + stop) // 2
        if _cast(cells.slice(start, middle - start), kind) is None:
            stop = middle
        else:
            start = middle
    return start

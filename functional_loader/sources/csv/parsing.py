"""Cuts a CSV file into a table of text, with pyarrow's parser.

That parser accepts any use of quotation marks, and a stray one makes it join lines or drop
characters. So unless `quoting` is given, this module refuses quotes that may be part of the text.
"""

import io
import re
from functools import reduce
from typing import Any

from functional_loader.errors import SourceError
from functional_loader.sources.csv.layout import (
    Dialect,
    check_header,
    check_titles,
    column_names,
    find_layout,
)
from functional_loader.sources.csv.types import MISSING, count_matches
from functional_loader.storage.compression import decompressed
from functional_loader.storage.file_set import FileSet

_HEAD_BYTES = 2**22
_ROW_LIMIT = 2**24
# The cells of a row that is added at the end. If it does not come back, a quote was left open.
_END = "\x1f"
_TOTAL = re.compile(r"(grand )?(total[es]?|totaal|sum|summe|somme|gesamt):?", re.IGNORECASE)
_QUOTING_ADVICE = (
    "If quotation marks are part of the text, pass quoting=False. If they enclose cells, pass "
    "quoting=True."
)


class TextTable:
    """One file, with every column as text.

    Attributes:
        table: The rows, as a pyarrow `Table`.
        separator: The character between the file's cells.
        empty_rows: How many rows with only empty cells were kept.
    """

    def __init__(self, files: FileSet, file: int, dialect: Dialect) -> None:
        self._where, self._dialect = files.shown(file), dialect
        self._lines_removed = 0
        data = _read_utf8(files, file, dialect.encoding)
        self._remove_lines(data, dialect.skip_lines)
        layout = find_layout(data[:_HEAD_BYTES].decode(errors="ignore"), dialect, self._where)
        self.separator = layout.separator
        first_row = layout.first.cells
        is_padded = len(first_row) > 1 and all(cell.startswith(" ") for cell in first_row[1:])
        if is_padded and dialect.quoting is None:  # A quote opens a cell only as its first byte.
            data = bytearray(re.sub(self._pattern("{start} *({quoted})"), rb"\1", data))
            layout = find_layout(data[:_HEAD_BYTES].decode(errors="ignore"), dialect, self._where)
        if dialect.quoting is None and dialect.escape is None:
            self._check_quotes_close(data)

        has_header = dialect.names is None if dialect.header is None else dialect.header
        if has_header:
            self._remove_lines(data, layout.first.last_line - dialect.skip_lines)
        if dialect.names is not None:
            header = list(dialect.names)
        elif has_header:
            header = [cell.strip() for cell in layout.first.cells]
        else:
            header = [str(number) for number in range(len(first_row))]

        self._remove_footer(data, dialect.skip_footer or 0)
        if has_header and dialect.header is None:
            check_titles(layout, self._where)
        data += f"{self.separator.join([_END] * len(header))}\n".encode()
        table = self._parse(data, len(header), quoting=dialect.quoting is not False)
        if dialect.quoting is None:
            self._check_quotes_are_not_text(data, table)
        if dialect.header is None:
            check_header(layout, dialect, self._where)
        self.table = self._tidied(table, header, is_padded)
        if dialect.skip_footer is None:
            self._check_for_totals()

    def _remove_lines(self, data: bytearray, count: int) -> None:
        end = 0
        for _ in range(count):
            end = data.find(b"\n", end) + 1 or len(data)
            if end == len(data):
                break
        del data[:end]
        self._lines_removed += count

    def _remove_footer(self, data: bytearray, count: int) -> None:
        """Removes the last `count` lines that are not empty."""
        while count and data:
            start = data.rfind(b"\n", 0, -1) + 1
            if data[start:].replace(self.separator.encode(), b"").strip():
                count -= 1
            del data[start:]

    def _check_for_totals(self) -> None:
        """Refuses a last row such as "Total,,120", which a spreadsheet adds and is no record."""
        import pyarrow.compute as pc

        if self.table.num_rows < 2:
            return
        cells = [column[-1].as_py().strip() for column in self.table.columns]
        filled = [number for number, cell in enumerate(cells) if cell]
        if len(filled) < 2 or not _TOTAL.fullmatch(cells[filled[0]]):
            return
        labels = self.table.column(filled[0])
        is_unique = pc.sum(pc.equal(labels, labels[-1])).as_py() == 1
        if is_unique and all(re.search(r"\d", cells[number]) for number in filled[1:]):
            raise SourceError(
                f"{self._where} ends with what looks like a row of totals: {cells!r:.80}. To leave "
                "it out, pass skip_footer=1. If it is a record, pass skip_footer=0."
            )

    def _line_at(self, data: bytearray, offset: int) -> str:
        number = self._lines_removed + data.count(b"\n", 0, offset) + 1
        return f"{self._where}, line {number}"

    def _pattern(self, template: str) -> bytes:
        """A regular expression with `{start}` for a cell's start and `{quoted}` for a cell."""
        quote, separator = re.escape(self._dialect.quote), re.escape(self.separator)
        inside = rf"[^{quote}]*+(?:{quote}{quote}[^{quote}]*+)*+"
        return template.format(
            quote=quote,
            start=rf"(?<![^{separator}\n])",
            quoted=rf"{quote}{inside}{quote}(?= *[{separator}\n])",
        ).encode()

    def _check_quotes_close(self, data: bytearray) -> None:
        """Refuses a cell that starts with a quote and does not end with the matching one."""
        well_formed = self._pattern("(?:[^{quote}]++|{start}{quoted}|(?!{start}){quote})*+")
        match = re.match(well_formed, data)
        offset = match.end() if match else 0
        if offset == len(data):
            return
        text = data[offset : offset + 200].partition(b"\n")[0].decode(errors="ignore")
        escaped = f"\\{self._dialect.quote}".encode() in data
        advice = 'If a backslash escapes quotes, pass escape="\\\\". ' if escaped else ""
        if data.find(self._dialect.quote.encode(), offset + 1) < 0:
            raise self._unclosed_quote(self._line_at(data, offset))
        raise SourceError(
            f"{self._line_at(data, offset)} has a cell that starts with a quote but does not end "
            f"with the matching one: {text!r:.80}. {advice}{_QUOTING_ADVICE}"
        )

    def _unclosed_quote(self, where: str) -> SourceError:
        return SourceError(
            f"{where} has a quote that is never closed, so the file may be truncated. If "
            "quotation marks are part of the text, pass quoting=False."
        )

    def _check_quotes_are_not_text(self, data: bytearray, table: Any) -> None:
        """Refuses well-formed quotes in a TSV file that no program would have written so.

        Most files with tabs or bars have no quoting, and their quotes can pair up by chance.
        """
        is_named_so = ".tsv" in self._where.rpartition("/")[2].lower()
        is_tsv = self.separator in "\t|" or (table.num_columns == 1 and is_named_so)
        if not is_tsv or self._dialect.quote.encode() not in data:
            return
        opening = re.search(self._pattern("{start}{quote}"), data)
        if opening is None:
            return
        try:
            literal = self._parse(data, table.num_columns, quoting=False)
        except SourceError:
            return  # Only with quoting do the lines make a table.
        if literal.num_rows != table.num_rows or _quotes_unevenly(literal, self._dialect.quote):
            raise SourceError(
                f"{self._line_at(data, opening.start())} has a cell that starts with a quote, and "
                f"the file makes a table both with quoting ({table.num_rows:,} row(s)) and without "
                f"({literal.num_rows:,}). {_QUOTING_ADVICE}"
            )

    def _parse(self, data: bytearray, width: int, quoting: bool) -> Any:
        """The rows of `data`, which ends with a row of `_END`."""
        import pyarrow as pa
        from pyarrow import csv

        uneven_rows = []

        def on_uneven_row(row: Any) -> str:
            if not row.text.replace(self.separator, "").strip():
                return "skip"
            uneven_rows.append(row)
            return "error"

        keys = [str(number) for number in range(width)]
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(column_names=keys, use_threads=False, block_size=_ROW_LIMIT),
                csv.ParseOptions(
                    delimiter=self.separator,
                    quote_char=self._dialect.quote if quoting else False,
                    escape_char=self._dialect.escape or False,
                    newlines_in_values=True,
                    invalid_row_handler=on_uneven_row,
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
            )
        except pa.ArrowInvalid as error:
            if not uneven_rows:
                raise SourceError(
                    f"{self._where} has a quote that is never closed, or a row of over "
                    f"{_ROW_LIMIT:,} bytes."
                ) from error
            if _END in uneven_rows[0].text:
                raise self._unclosed_quote(self._where) from None
            raise self._uneven_row(data, uneven_rows[0]) from None
        if table[-1][-1].as_py() != _END:
            raise self._unclosed_quote(self._where)
        return table.slice(0, table.num_rows - 1)

    def _uneven_row(self, data: bytearray, row: Any) -> SourceError:
        offset = max((b"\n" + data).find(f"\n{row.text}\n".encode()), 0)
        advice = "Correct the line, or pass separator=, skip_lines= or skip_footer=."
        if row.expected_columns == 1:
            advice += ' If the file has one column, pass separator="".'
        if self._dialect.quote in row.text and self._dialect.quoting is not False:
            advice += " If quotation marks are part of the text, pass quoting=False."
        return SourceError(
            f"{self._line_at(data, offset)} has {row.actual_columns} cell(s) between "
            f"{self.separator!r}, not {row.expected_columns}: {row.text!r:.80}. {advice}"
        )

    def _tidied(self, table: Any, header: list[str], is_padded: bool) -> Any:
        """The table with its names, and without padding, empty rows and empty unnamed columns."""
        import pyarrow.compute as pc

        columns = table.columns
        if is_padded:
            columns = [pc.utf8_ltrim_whitespace(column) for column in columns]
        filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "") for column in columns]
        is_filled = reduce(pc.or_, filled)
        if self._dialect.keep_empty_rows:
            is_kept = pc.or_(is_filled, True)
        elif self._dialect.keep_empty_rows is None and len(columns) == 1:
            # The parser skips blank lines, so this cell was written as "": a missing value.
            is_kept = pc.or_(is_filled, pc.equal(columns[0], ""))
        else:
            is_kept = is_filled
        self.empty_rows: int = pc.sum(pc.xor(is_kept, is_filled), min_count=0).as_py()
        # A separator at the end of each line makes a column with neither a name nor a value.
        kept = [n for n, name in enumerate(header) if name or pc.any(filled[n]).as_py()]
        names = column_names([header[n] for n in kept])
        table = table.from_arrays([columns[n] for n in kept], names)
        if self._dialect.keep_empty_rows is None and table.num_columns > 1:
            self._check_empty_rows(table, is_filled)
        return table.filter(is_kept)

    def _check_empty_rows(self, table: Any, is_filled: Any) -> None:
        """Refuses rows of empty cells that may be records whose values are all missing.

        A spreadsheet's blank rows look the same. They are taken for that at the end of a file, and
        in a table that has text and no other missing number.
        """
        import pyarrow.compute as pc

        first_empty = pc.index(is_filled, False).as_py()
        if first_empty < 0 or not pc.any(is_filled[first_empty:]).as_py():
            return
        columns = table.filter(is_filled).columns
        numbers = [column for column in columns if not count_matches(column, r"\pL\pL|^\pL")]
        if len(numbers) == len(columns) or any(count_matches(column, "^$") for column in numbers):
            raise SourceError(
                f"{self._where} has rows with only empty cells, first as record {first_empty}. If "
                "they are records whose values are missing, pass keep_empty_rows=True. To leave "
                "them out, pass keep_empty_rows=False."
            )


def _quotes_unevenly(literal: Any, quote: str) -> bool:
    """Whether a table that was read without quoting has quotes that a CSV writer would not write.

    A writer quotes every cell that holds a quote. Of the other texts in a column it quotes all, or
    only those with a special character.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    mark = re.escape(quote)
    for column in literal.columns:
        if count_matches(column, f"^[^{mark}]+{mark}"):
            return True
        needlessly_quoted = count_matches(column, rf"^{mark}[^{mark},;]*\pL[^{mark},;]*{mark}$")
        present = column.filter(pc.invert(pc.is_in(column, pa.array(MISSING, column.type))))
        if needlessly_quoted and count_matches(present, rf"^[^{mark}]*\pL[^{mark}]*$"):
            return True
    return False


def _read_utf8(files: FileSet, file: int, encoding: str) -> bytearray:
    """A file's text without a byte order mark, and with a line feed at the end of each line."""
    where = files.shown(file)
    advice = 'Save it as UTF-8, or pass encoding=, such as "cp1252" or "utf-16".'
    data = bytearray()
    with decompressed(files, file) as stream, io.TextIOWrapper(stream, encoding) as text:
        try:
            while chunk := text.read(2**20):
                data += chunk.encode()
        except UnicodeError as error:
            raise SourceError(f"{where} is not {encoding} text: {error}. {advice}") from None
    if b"\0" in data[:4]:
        raise SourceError(f"{where} is not {encoding} text. {advice}")
    byte_order_mark = "\ufeff".encode()
    if data.startswith(byte_order_mark):
        del data[: len(byte_order_mark)]
    if data.endswith(b"\x1a"):  # The end-of-file mark of DOS.
        del data[-1]
    if not data.endswith(b"\n"):
        data += b"\n"
    return data

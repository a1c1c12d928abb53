"""A CSV file as a table of text. pyarrow does the parsing, and `csv_types` the rest."""

import io
import re
import warnings
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from functional_loader.errors import SourceError
from functional_loader.sources.formats.csv_layout import find_layout
from functional_loader.sources.storage.compression import decompressed
from functional_loader.sources.storage.file_set import FileSet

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

"""What Parquet footers tell of values that a batch could not hold.

The footer's Thrift encoding is read here because pyarrow ends the process, with no exception to
catch, when it is asked for the statistics of a damaged column.
"""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

from functional_loader.sources.formats.varints import varint
from functional_loader.sources.tables.nulls import holds_numbers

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

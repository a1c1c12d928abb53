"""What the readers of JSON Lines and of plain text share: finding lines, and reading them again.

Only a line feed ends a line. Blank lines are skipped, as are lines with only a byte order mark.
"""

import codecs
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, TypeAlias

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.storage import local
from functional_loader.storage.file_set import StoredRanges
from functional_loader.storage.file_source import FileSource, Record, checked_indices

LINE_LIMIT = 2**27
_BLANK_LIMIT = 10**6
BLANK = b" \t\r\n" + codecs.BOM_UTF8

Line: TypeAlias = tuple[bytes, int, int]
"""A line with its line feed, the offset of its first byte, and its number from 1."""


class LineSource(FileSource[Record]):
    """The base of a reader whose records are whole lines. A reader adds `_open` and `_parse`."""

    _rows: Array
    """For each record: its first byte, the byte after its end, and its first line's number."""

    @staticmethod
    def _parse(data: bytes, where: Callable[[], str], number: int) -> Record:
        """A record's value. `where()` names the file, and is lazy since that is slow."""
        raise NotImplementedError

    def __getitems__(self, indices: Sequence[int]) -> list[Record]:
        chosen = checked_indices(indices, len(self))
        (ranges,) = self._stored_ranges(chosen)
        files, stops, numbers = ranges.files, ranges.stops.tolist(), self._rows[chosen, 2].tolist()
        stored = ranges.read()
        # Each line's bytes are freed once it is parsed, so that the next record reuses the memory.
        stored.reverse()
        records = []
        for file, stop, number in zip(files.tolist(), stops, numbers, strict=True):
            data = stored.pop()
            before, line = (data[:1], data[1:]) if number > 1 else (b"\n", data)
            if before != b"\n" or not (line.endswith(b"\n") or stop == self._files.size(file)):
                raise local.changed(self._files.shown(file), f"line {number} has moved")
            records.append(self._parse(line, partial(self._files.shown, file), number))
        return records

    def _stored_ranges(self, indices: Array) -> Iterator[StoredRanges]:
        files, _ = self._layout.locate_all(indices)
        starts, stops, _ = self._rows[indices].T
        # Read the byte before each line too: unless it is a line feed, the file was rewritten.
        yield StoredRanges(self._files, files, np.maximum(starts - 1, 0), stops)

    def record_name(self, index: int) -> str:
        """The record's file and line."""
        file, _ = self._layout.locate(index)
        return f"{self._files.name(file)}, line {self._rows[index, 2]}"


def filled_lines(
    stream: IO[bytes], where: str, check_first: Callable[[bytes, str], None]
) -> Iterator[Line]:
    """Each line that is not blank. `check_first(line, where)` may refuse the file by its first."""
    start = number = last_number = last_stop = 0
    while line := stream.readline(LINE_LIMIT + 1):
        number += 1
        # Some letters consist of the same bytes as a byte order mark.
        filled = line.lstrip(BLANK) or line.replace(codecs.BOM_UTF8, b"").strip()
        if filled and not last_number:
            _check_encoding(line, where)
            check_first(line, where)
        if len(line) > LINE_LIMIT:
            raise SourceError(
                f"{where}, line {number} is longer than the limit of {LINE_LIMIT:,} bytes. "
                "Write one record on each line."
            )
        if filled:
            yield line, start, number
            last_number, last_stop = number, start + len(line)
        elif number - last_number > _BLANK_LIMIT or start - last_stop > LINE_LIMIT:
            raise SourceError(
                f"{where} is blank from line {last_number + 1} on, past the limit of "
                f"{_BLANK_LIMIT:,} lines or {LINE_LIMIT:,} bytes. Remove the blank lines."
            )
        start += len(line)


def _check_encoding(first_line: bytes, where: str) -> None:
    encoding = json.detect_encoding(first_line[:4].ljust(4))
    if not encoding.startswith("utf-8") and first_line[:4].strip(b"\0"):
        raise SourceError(f"{where} is encoded as {encoding[:6].upper()}. Save it as UTF-8.")


def carriage_returns(where: str) -> SourceError:
    return SourceError(f"{where} ends its lines with CR alone. Save it with LF or CRLF.")

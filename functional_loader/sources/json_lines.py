"""JSON Lines files, by offset (`JsonLines`) or as a stream (`read_json_lines`).

Only a line feed ends a line. Blank lines and byte order marks are skipped. A file that is one JSON
document with a list of records is refused, since it would pass for a single record.
"""

import codecs
import io
import itertools
import json
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.adapters.description import stream_reader
from functional_loader.storage import local
from functional_loader.storage.compression import decompressed, refuse_compressed
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import FileSource, checked_indices
from functional_loader.storage.index_format import Index
from functional_loader.storage.indexes import index_of
from functional_loader.storage.listing import PathLike, Paths, list_files
from functional_loader.storage.range_cache import DEFAULT_LIMIT

_LINE_LIMIT = 2**27
_DEPTH_LIMIT = 100
_BLANK_LIMIT = 10**6
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OPENS_DOCUMENT = re.compile(rb'\{|\[\s*\{?|\[.*[}\]]\s*,|\{\s*"[^"]*"\s*:\s*[\[{]')
_ARRAY_OF_RECORDS = re.compile(rb'\[\s*[\[{"]')
_FIELD_OF_RECORDS = re.compile(rb'":\s*\[\s*\{')
_HEAD_BYTES = 4096
_CONVERT = "not JSON Lines. Write one record on each line, for example with: jq -c '.[]'"


class JsonLines(FileSource[Any]):
    """Uncompressed UTF-8 JSON Lines files. A record is a parsed line.

    The first use scans the files for line ends, and caches what it finds. A line may have up to
    128 MiB and 100 levels of nesting. For compressed files, see `read_json_lines`.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        document_is_record: Whether a file's only line is one record, even if it looks like a list
            of records.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    _SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")

    def __init__(
        self,
        paths: Paths,
        *,
        document_is_record: bool = False,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        self._document_is_record = document_is_record
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> Array:
        counts, _, self._rows, _ = index_of(files, "jsonl", _scan)
        if self._document_is_record:
            return counts
        with_one_line = np.flatnonzero(counts == 1)
        starts, stops, _ = self._rows[counts.cumsum()[with_one_line] - 1].T
        heads = files.read_ranges(with_one_line, starts, np.minimum(stops, starts + _HEAD_BYTES))
        for file, head in zip(with_one_line.tolist(), heads, strict=True):
            _check_only_line(head, files.shown(file), is_only_file=len(files) == 1)
        return counts

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        chosen = checked_indices(indices, len(self))
        files, _ = self._layout.locate_all(chosen)
        starts, stops, numbers = self._rows[chosen].T.tolist()
        # Read the byte before each line too: unless it is a line feed, the file was rewritten.
        stored = self._files.read_ranges(files, [max(start - 1, 0) for start in starts], stops)
        records = []
        for file, data, stop, number in zip(files.tolist(), stored, stops, numbers, strict=True):
            before, line = (data[:1], data[1:]) if number > 1 else (b"\n", data)
            if before != b"\n" or not (line.endswith(b"\n") or stop == self._files.size(file)):
                raise local.changed(self._files.shown(file), f"line {number} has moved")
            records.append(_parse(line, partial(self._files.shown, file), number))
        return records

    def record_name(self, index: int) -> str:
        """The record's file and line."""
        file, _ = self._layout.locate(index)
        return f"{self._files.name(file)}, line {self._rows[index, 2]}"


@stream_reader(JsonLines._SUFFIXES)
def read_json_lines(path: PathLike, *, document_is_record: bool = False) -> Iterator[Any]:
    """Yields the parsed lines of a file, for `fl.stream(paths, read_json_lines)`.

    The file may be compressed with gzip, bzip2 or xz, or with zstd or lz4 if pyarrow is installed.
    `document_is_record` is as for `JsonLines`; pass it with `functools.partial`.
    """
    files = list_files(path, suffixes=JsonLines._SUFFIXES)
    for file in range(len(files)):
        yield from parsed_lines(files, file, document_is_record)


def parsed_lines(files: FileSet, file: int, document_is_record: bool = False) -> Iterator[Any]:
    """The records of one file, which may be compressed, from first to last."""
    where = files.shown(file)
    with decompressed(files, file) as stream:
        lines = _lines(stream, where)
        first = list(itertools.islice(lines, 1))
        if not document_is_record and first and first[0][0].lstrip(_BLANK).startswith(b"["):
            first += itertools.islice(lines, 1)
            if len(first) == 1:
                _check_only_line(first[0][0][:_HEAD_BYTES], where, is_only_file=False)
        for line, _, number in itertools.chain(first, lines):
            yield _parse(line, lambda: where, number)


def _scan(stream: io.BufferedReader, where: str, size: int) -> Index:
    """A row is a line's first byte, the byte after its end, and its number."""
    refuse_compressed(stream.peek(16), where, "JsonLines", "read_json_lines")
    rows, line, number = array("q"), b"\n", 0
    for line, start, number in _lines(stream, where):
        rows.extend((start, start + len(line), number))
    if not line.endswith(b"\n"):
        _parse(line, lambda: where, number)  # A truncated file must not pass for a shorter one.
    return Index.of_file(rows, 3)


def _lines(stream: IO[bytes], where: str) -> Iterator[tuple[bytes, int, int]]:
    """Each line that is not blank, with its offset and its number."""
    start = number = last_number = last_stop = 0
    while line := stream.readline(_LINE_LIMIT + 1):
        number += 1
        filled = line.lstrip(_BLANK)
        if filled and not last_number:
            _check_first(line, where)
        if len(line) > _LINE_LIMIT:
            raise SourceError(
                f"{where}, line {number} is longer than the limit of {_LINE_LIMIT:,} bytes. "
                "Write one record on each line."
            )
        if filled:
            yield line, start, number
            last_number, last_stop = number, start + len(line)
        elif number - last_number > _BLANK_LIMIT or start - last_stop > _LINE_LIMIT:
            raise SourceError(
                f"{where} is blank from line {last_number + 1} on, past the limit of "
                f"{_BLANK_LIMIT:,} lines or {_LINE_LIMIT:,} bytes. Remove the blank lines."
            )
        start += len(line)


def _check_first(line: bytes, where: str) -> None:
    """Refuses a file whose first line shows that it is not UTF-8 JSON Lines, and says why."""
    encoding, text = json.detect_encoding(line[:4].ljust(4)), line.strip(_BLANK)
    if not encoding.startswith("utf-8") and line[:4].strip(b"\0"):
        raise SourceError(f"{where} is encoded as {encoding[:6].upper()}. Save it as UTF-8.")
    if _OPENS_DOCUMENT.fullmatch(text):
        raise SourceError(f"{where} is one JSON document spread over many lines, {_CONVERT}")
    if b"}\r{" in line or b"]\r[" in line:
        raise SourceError(f"{where} ends its lines with CR alone. Save it with LF or CRLF.")


def _check_only_line(head: bytes, where: str, is_only_file: bool) -> None:
    """Refuses a file whose only line looks like a whole data set, as `json.dump` writes one."""
    text, name = head.lstrip(_BLANK), where.rpartition("/")[2].lower()
    is_named_lines = any(suffix in name for suffix in JsonLines._SUFFIXES)
    advice = "If the whole file is one record, pass document_is_record=True."
    if text.startswith(b"[") and (not is_named_lines or _ARRAY_OF_RECORDS.match(text)):
        raise SourceError(f"{where} is one JSON document, an array, {_CONVERT}. {advice}")
    # Many files with an object each are many records, whatever the objects hold.
    if is_only_file and not is_named_lines and _FIELD_OF_RECORDS.search(text):
        raise SourceError(
            f"{where} is one JSON document with a list of objects in a field, not JSON Lines. "
            f"Write one record on each line, for example with: jq -c '.FIELD[]'. {advice}"
        )


def _parse(line: bytes, where: Callable[[], str], number: int) -> Any:
    """A line's value. `where()` names the file, and is lazy since that costs as much as parsing."""
    if line.count(b"[") + line.count(b"{") > _DEPTH_LIMIT and _depth(line) > _DEPTH_LIMIT:
        raise SourceError(
            f"{where()}, line {number} is nested more than {_DEPTH_LIMIT} levels deep."
        )
    try:
        return json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        problem = f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8"
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except ValueError as error:
        problem = str(error)
    ending = "" if line.endswith(b"\n") else " The file ends there, so it may be truncated."
    raise SourceError(f"{where()}, line {number} is not valid JSON: {problem}.{ending}")


def _depth(line: bytes) -> int:
    """How deep the brackets nest. The parser's own limit varies with the caller's stack."""
    outside_strings = line.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
    steps = b"".join(outside_strings).translate(_STEPS, _NOT_BRACKETS)
    return int(np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0))

"""JSON Lines files, by offset (`JsonLines`) or as a stream (`read_json_lines`).

A record is what `json.loads` gives for a line. A file that is one JSON document with a list of
records is refused, since it would pass for a single record.
"""

import codecs
import io
import itertools
import json
import re
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.adapters.description import stream_reader
from functional_loader.sources.lines import BLANK, LineSource, carriage_returns, filled_lines
from functional_loader.storage.compression import decompressed, refuse_compressed
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.index_format import Index
from functional_loader.storage.indexes import index_of
from functional_loader.storage.listing import PathLike, Paths
from functional_loader.storage.range_cache import DEFAULT_LIMIT
from functional_loader.storage.streaming import files_of_part

_DEPTH_LIMIT = 100
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OPENS_DOCUMENT = re.compile(rb'\{|\[\s*\{?|\[.*[}\]]\s*,|\{\s*"[^"]*"\s*:\s*[\[{]')
_ARRAY_OF_RECORDS = re.compile(rb'\[\s*[\[{"]')
_FIELD_OF_RECORDS = re.compile(rb'":\s*\[\s*\{')
_HEAD_BYTES = 4096
_NESTING = frozenset({dict, list})
_decode = msgspec.json.Decoder().decode
_CONVERT = "not JSON Lines. Write one record on each line, for example with: jq -c '.[]'"


class JsonLines(LineSource[Any]):
    """Uncompressed UTF-8 JSON Lines files. A record is a parsed line.

    The first use scans the files for line ends, and caches what it finds. A line may have up to
    128 MiB and 100 levels of nesting. For compressed files, see `read_json_lines`.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        document_is_record: Whether a file's only line is one record, even if it looks like a list
            of records.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    Byte order marks, CRLF and blank lines are accepted. A folder gives its `.jsonl`, `.ndjson` and
    `.jsonlines` files, so name `.json` files with a glob.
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

    @staticmethod
    def _parse(data: bytes, where: Callable[[], str], number: int) -> Any:
        return _parse(data, where, number)


@stream_reader(JsonLines._SUFFIXES)
def read_json_lines(path: PathLike, *, document_is_record: bool = False) -> Iterator[Any]:
    """Yields the parsed lines of a file, for `fl.stream(paths, read_json_lines)`.

    The file may be compressed with gzip, bzip2 or xz, or with zstd or lz4 if pyarrow is installed.
    `document_is_record` is as for `JsonLines`; pass it with `functools.partial`.
    """
    files = files_of_part(path, JsonLines._SUFFIXES)
    for file in range(len(files)):
        yield from parsed_lines(files, file, document_is_record)


def parsed_lines(files: FileSet, file: int, document_is_record: bool = False) -> Iterator[Any]:
    """The records of one file, which may be compressed, from first to last."""
    where = files.shown(file)
    with decompressed(files, file) as stream:
        lines = filled_lines(stream, where, _check_first)
        first = list(itertools.islice(lines, 1))
        if not document_is_record and first and first[0][0].lstrip(BLANK).startswith(b"["):
            first += itertools.islice(lines, 1)
            if len(first) == 1:
                _check_only_line(first[0][0][:_HEAD_BYTES], where, is_only_file=False)
        for line, _, number in itertools.chain(first, lines):
            yield _parse(line, lambda: where, number)


def _scan(stream: io.BufferedReader, where: str, size: int) -> Index:
    """A row is a line's first byte, the byte after its end, and its number."""
    refuse_compressed(stream.peek(16), where, "JsonLines", "read_json_lines")
    rows, line, number = array("q"), b"\n", 0
    for line, start, number in filled_lines(stream, where, _check_first):
        rows.extend((start, start + len(line), number))
    if not line.endswith(b"\n"):
        _parse(line, lambda: where, number)  # A truncated file must not pass for a shorter one.
    return Index.of_file(rows, 3)


def _check_first(line: bytes, where: str) -> None:
    """Refuses a file whose first line shows that it is not JSON Lines, and says why."""
    if _OPENS_DOCUMENT.fullmatch(line.strip(BLANK)):
        raise SourceError(f"{where} is one JSON document spread over many lines, {_CONVERT}")
    if b"}\r{" in line or b"]\r[" in line:
        raise carriage_returns(where)


def _check_only_line(head: bytes, where: str, is_only_file: bool) -> None:
    """Refuses a file whose only line looks like a whole data set, as `json.dump` writes one."""
    text, name = head.lstrip(BLANK), where.rpartition("/")[2].lower()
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
    # msgspec takes half the time of json and, unlike orjson, keeps integers of any size exact.
    try:
        value = _decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        _check_depth(line, where, number)
        return _parse_leniently(line, where, number)
    is_flat = type(value) is dict and _NESTING.isdisjoint(map(type, value.values()))
    if not is_flat:
        _check_depth(line, where, number)
    return value


def _check_depth(line: bytes, where: Callable[[], str], number: int) -> None:
    if line.count(b"[") + line.count(b"{") > _DEPTH_LIMIT and _depth(line) > _DEPTH_LIMIT:
        raise SourceError(
            f"{where()}, line {number} is nested more than {_DEPTH_LIMIT} levels deep."
        )


def _parse_leniently(line: bytes, where: Callable[[], str], number: int) -> Any:
    """For what Python writes although it is not strict JSON: NaN, Infinity and lone surrogates."""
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

"""Finds the messages of an Arrow IPC file or stream from their headers alone.

pyarrow has no way to count a batch's rows or to find it in a stream without reading its body, so
this reads those few fields of the headers, which are FlatBuffers. pyarrow decodes all else. A
corrupt header raises `ValueError`, and so does a length that is larger than the file.
"""

import io
import struct
from array import array
from typing import BinaryIO, NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.storage.compression import compression_of
from functional_loader.storage.file_set import FileSet

# The kinds of message. The first three are the format's own numbers.
SCHEMA, DICTIONARY, BATCH, COMPRESSED_BATCH, DELTA, FOOTER = range(1, 7)
# A table of messages has these columns. NUMBER is a batch's row count or a dictionary's id.
KIND, START, STOP, NUMBER = range(4)
_MAGIC, _CONTINUATION = b"ARROW1", b"\xff\xff\xff\xff"
_OTHER_FORMATS = {b"PAR1": "Parquet: use sources.Parquet", b"FEA1": "Feather 1: save it again"}


def find_messages(files: FileSet, file: int) -> Array:
    """A row for each message, in the order of use. The first one holds the schema."""
    stream = io.BufferedReader(files.open(file), 2**16 if files.remote else 2**12)
    start = stream.read(6)
    if other := _OTHER_FORMATS.get(start[:4]):
        raise SourceError(f"{files.shown(file)} is {other}.")
    if kind := compression_of(start):
        raise SourceError(f"{files.shown(file)} is compressed with {kind}. Decompress it first.")
    size = files.size(file)
    found = _in_file(files, file) if start == _MAGIC else _in_stream(stream, size)
    messages = np.frombuffer(found, np.int64).reshape(-1, 4)
    kinds = messages[:, KIND]
    if not len(kinds) or kinds[0] not in (SCHEMA, FOOTER) or SCHEMA in kinds[1:]:
        raise ValueError("it does not have one schema at its start")
    return messages


def schema_message(kind: int, data: bytes) -> bytes:
    """The message that begins a stream, from the bytes of a SCHEMA or a FOOTER."""
    if kind == SCHEMA:
        return data
    # Some writers put a malformed schema at a file's start, so readers use the footer's. These
    # bytes wrap the footer in a FlatBuffers message whose content points at that schema.
    footer = _root(data)
    vtable = struct.pack("<5H2x", 10, 12, 8, 10, 4)
    table = struct.pack("<iIhB5x", 12, 12 + footer.table(1).at, footer.scalar(0, "h"), SCHEMA)
    message = struct.pack("<I", 16) + vtable + table + data + bytes(-len(data) % 8)
    return _CONTINUATION + struct.pack("<i", len(message)) + message


def _in_stream(stream: BinaryIO, size: int) -> "array[int]":
    """The messages of the stream format, found by walking from one header to the next."""
    found, start = array("q"), 0
    while True:
        stream.seek(start)
        prefix = stream.read(4)
        length = stream.read(4) if prefix == _CONTINUATION else prefix
        if len(length) < 4:
            raise ValueError(f"it ends at byte {size} without the mark that closes a stream")
        count, left = int.from_bytes(length, "little"), size - stream.tell()
        if count > left:
            raise ValueError(f"the header at byte {start} claims {count} bytes, but {left} follow")
        if not count:
            if left:
                raise ValueError(f"{left} bytes follow the end of its stream at byte {start}")
            return found
        kind, number, body = _describe(stream.read(count), start)
        if not 0 <= body <= left - count:
            raise ValueError(f"the message at byte {start} claims {body} bytes, past the end")
        stop = stream.tell() + body
        found.extend((kind, start, stop, number))
        start = stop


def _in_file(files: FileSet, file: int) -> "array[int]":
    """The messages of the file format, whose footer lists them."""
    end = files.size(file) - 10
    tail = files.read(file, max(end, 0), end + 10)
    start = end - int.from_bytes(tail[:4], "little")
    if tail[4:] != _MAGIC or start < 8:
        raise ValueError(f"it ends at byte {end + 10} without a footer")
    footer = _root(files.read(file, start, end))
    blocks = footer.structs(2, "<qi4xq") + footer.structs(3, "<qi4xq")
    if sum(abs(header) + abs(body) for _, header, body in blocks) > start:
        raise ValueError(f"the footer at byte {start} claims more than the file holds")
    starts, stops = [at for at, _, _ in blocks], [at + header for at, header, _ in blocks]
    found = array("q", (FOOTER, start, end, 0))
    headers = files.read_ranges([file] * len(blocks), starts, stops)
    for at, header in zip(starts, headers, strict=True):
        prefix = 8 if header[:4] == _CONTINUATION else 4
        kind, number, body = _describe(header[prefix:], at)
        if not 0 <= body <= start - at - len(header):
            raise ValueError(f"the message at byte {at} claims {body} bytes, past the end")
        found.extend((kind, at, at + len(header) + body, number))
    return found


def _describe(header: bytes, start: int) -> tuple[int, int, int]:
    """A message's KIND and NUMBER, and the size of its body."""
    try:
        message = _root(header)
        kind, content, body = message.scalar(1, "B"), message.table(2), message.scalar(3, "q")
        if kind == SCHEMA:
            return kind, 0, body
        number = content.scalar(0, "q")
        if kind == DICTIONARY:
            return DELTA if content.scalar(2, "B") else kind, number, body
        nodes = content.structs(1, "<qq")
        if kind == BATCH and number >= 0 and (not nodes or nodes[0][0] == number):
            return COMPRESSED_BATCH if content.field(3) else kind, number, body
    except (ValueError, struct.error):
        pass
    raise ValueError(f"the header at byte {start} is not that of a schema, dictionary or batch")


class _Table(NamedTuple):
    """A FlatBuffers table at byte `at` of `data`. Its fields are addressed by number."""

    data: bytes
    at: int

    def load(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise ValueError("an offset in a header or the footer points outside it")
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])

    def field(self, number: int) -> int:
        """Where a field lies, or 0 if it was left out."""
        vtable, slot = self.at - self.load("i", self.at), 4 + 2 * number
        offset = self.load("H", vtable + slot) if slot < self.load("H", vtable) else 0
        return self.at + offset if offset else 0

    def scalar(self, number: int, code: str) -> int:
        at = self.field(number)
        return self.load(code, at) if at else 0

    def table(self, number: int) -> "_Table":
        at = self.field(number)
        if not at:
            raise ValueError("a header or the footer lacks a field")
        return _Table(self.data, at + self.load("I", at))

    def structs(self, number: int, layout: str) -> list[tuple[int, ...]]:
        if not self.field(number):
            return []
        start = self.table(number).at + 4
        stop = start + self.load("I", start - 4) * struct.calcsize(layout)
        self.load("B", stop - 1)  # Raises if the vector ends outside the data.
        return list(struct.iter_unpack(layout, self.data[start:stop]))


def _root(data: bytes) -> _Table:
    return _Table(data, _Table(data, 0).load("I", 0))

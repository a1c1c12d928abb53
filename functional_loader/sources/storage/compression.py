"""Recognises compressed files by their first bytes, and reads any file from start to end."""

import contextlib
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from functional_loader.errors import SourceError
from functional_loader.extras import require
from functional_loader.sources.storage.file_set import FileSet

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<zip>PK\x03\x04)"
)


def compression_of(head: bytes) -> str | None:
    found = _MAGIC.match(head)
    return found.lastgroup if found else None


def refuse_compressed(head: bytes, where: str, reader: str, function: str) -> None:
    if (kind := compression_of(head)) == "zip":
        raise SourceError(f"{where} is a zip archive. Unpack it first.")
    if kind:
        raise SourceError(
            f"{where} is compressed with {kind}, so {reader} cannot read it by offset. "
            f"Use fl.stream(paths, sources.{function}), or decompress it."
        )


def buffered(raw: io.RawIOBase, remote: bool) -> io.BufferedReader:
    """Reads in pieces that are large enough to hide the cost of each."""
    return io.BufferedReader(raw, 2**23 if remote else 2**16)


@contextlib.contextmanager
def decompressed(files: FileSet, file: int) -> Iterator[IO[bytes]]:
    """The file's content, decompressed if need be. A cut-off or damaged stream is an error."""
    raw, where = buffered(files.open(file), files.remote), files.shown(file)
    kind = compression_of(raw.peek(16))
    if kind is None:
        yield raw
        return
    stream, own_errors = _decompressor(kind, raw, where)
    errors: tuple[type[Exception], ...] = (EOFError, OSError, *own_errors)
    with stream:
        try:
            yield stream
        except errors as error:
            raise SourceError(f"{where} is cut off or damaged: {kind}: {error}") from error


def _decompressor(kind: str, raw: IO[bytes], where: str) -> tuple[Any, list[type[Exception]]]:
    if kind == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=raw), [zlib.error]
    if kind == "bzip2":
        import bz2

        return bz2.BZ2File(raw), []
    if kind == "xz":
        import lzma

        return lzma.LZMAFile(raw), [lzma.LZMAError]
    if kind == "zip":
        raise SourceError(f"{where} is a zip archive. Unpack it first.")
    arrow = require("pyarrow", "arrow", f"A file compressed with {kind}")
    return io.BufferedReader(arrow.CompressedInputStream(raw, kind), 2**18), []

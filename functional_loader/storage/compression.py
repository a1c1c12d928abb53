"""Recognises compressed files by their first bytes, and reads any file from start to end."""

import contextlib
import importlib
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from functional_loader._util.extras import require
from functional_loader.errors import SourceError
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.streaming import open_in_order

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<zip>PK\x03\x04)"
)
# What a decoder says of an intact file that needs more than it has.
_DECODER_LIMIT = re.compile(r"memory|dictionary|unsupported", re.I)
_LARGEST_ZSTD_WINDOW = 31  # As a power of two: that of `zstd --long=31`.


def compression_of(head: bytes) -> str | None:
    """The name of the compression that a file with these first bytes has, if any."""
    found = _MAGIC.match(head)
    return found.lastgroup if found else None


def refuse_compressed(head: bytes, where: str, reader: str, function: str) -> None:
    """Raises if a file that begins with `head` is compressed. `function` is its stream reader."""
    kind = compression_of(head)
    if kind == "zip":
        raise SourceError(f"{where} is a zip archive. Unpack it first.")
    if kind:
        raise SourceError(
            f"{where} is compressed with {kind}, so {reader} cannot read it by offset. "
            f"Use fl.stream(paths, sources.{function}), or decompress it."
        )


def buffered(raw: io.RawIOBase, remote: bool) -> io.BufferedReader:
    """A reader whose buffer is large enough that the cost of each request hardly counts."""
    return io.BufferedReader(raw, 2**23 if remote else 2**16)


@contextlib.contextmanager
def decompressed(
    files: FileSet, file: int, kind_of: Callable[[bytes], str | None] = compression_of
) -> Iterator[IO[bytes]]:
    """The file's content, decompressed if need be. A truncated or corrupt stream is an error.

    `kind_of` names the compression from the file's first bytes.
    """
    with open_in_order(files, file) as raw:
        kind = kind_of(raw.peek(16))
        if kind is None:
            yield raw
        else:
            with _decompressing(kind, raw, files.shown(file)) as stream:
                yield stream


@contextlib.contextmanager
def _decompressing(kind: str, raw: IO[bytes], where: str) -> Iterator[IO[bytes]]:
    stream, own_errors = _decompressor(kind, raw, where)
    errors: tuple[type[Exception], ...] = (EOFError, OSError, *own_errors)
    with stream:
        try:
            yield stream
        except errors as error:
            is_intact = _DECODER_LIMIT.search(str(error))
            what = "cannot be decompressed" if is_intact else "is truncated or corrupt"
            advice = " Install backports.zstd." if "requires too much memory" in str(error) else ""
            raise SourceError(f"{where} {what}: {kind}: {error}.{advice}") from error


def _decompressor(kind: str, raw: IO[bytes], where: str) -> tuple[Any, list[type[Exception]]]:
    """A reader of the decompressed bytes, and the errors that its library raises for bad data."""
    if kind == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=raw), [zlib.error]
    if kind == "bzip2":
        import bz2

        return io.BufferedReader(_Streams(raw, bz2.BZ2Decompressor), 2**18), []
    if kind == "xz":
        import lzma

        streams = _Streams(raw, lzma.LZMADecompressor, padded=True)
        return io.BufferedReader(streams, 2**18), [lzma.LZMAError]
    if kind == "zip":
        raise SourceError(f"{where} is a zip archive. Unpack it first.")
    zstd = _zstd() if kind == "zstd" else None
    if zstd:  # pyarrow's decoder stops at windows of 128 MiB.
        options = {zstd.DecompressionParameter.window_log_max: _LARGEST_ZSTD_WINDOW}
        streams = _Streams(raw, lambda: zstd.ZstdDecompressor(options=options))
        return io.BufferedReader(streams, 2**18), [zstd.ZstdError]
    arrow = require("pyarrow", "arrow", f"A file compressed with {kind}")
    return io.BufferedReader(arrow.CompressedInputStream(raw, kind), 2**18), []


def _zstd() -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
    return None


class _Streams(io.RawIOBase):
    """Decompresses streams that lie end to end, as parallel compressors and `cat` write them.

    `BZ2File` and `LZMAFile` take a later stream's corruption, or padding, for the end of the file.

    Args:
        start: Makes the decompressor for one stream.
        padded: Whether the format allows zeros between streams. After the last, all may have them.
    """

    def __init__(self, raw: IO[bytes], start: Callable[[], Any], padded: bool = False) -> None:
        self._raw, self._start, self._padded, self._stream = raw, start, padded, start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        output = b""
        while not output:
            data = b""
            if self._stream.eof:
                data = self._next_stream()
                if not data:
                    return 0
                self._stream = self._start()
            elif self._stream.needs_input:
                data = self._raw.read(2**16)
                if not data:
                    raise EOFError("the file ends within a stream")
            output = self._stream.decompress(data, len(buffer))
        buffer[: len(output)] = output
        return len(output)

    def _next_stream(self) -> bytes:
        """The first bytes of the next stream, or none at the end of the file."""
        data, zeros = self._stream.unused_data or self._raw.read(2**16), 0
        while data and not data.strip(b"\0"):
            data, zeros = self._raw.read(2**16), zeros + len(data)
        rest: bytes = data.lstrip(b"\0")
        zeros += len(data) - len(rest)
        if rest and zeros and (zeros % 4 or not self._padded):
            raise OSError(f"{zeros} zero bytes lie between two streams")
        return rest

"""Plain text by lines or paragraphs, by offset (`TextLines`) or as a stream (`read_text_lines`).

Both give the same records. CRLF and byte order marks change none of them, and other white space
within a record is kept.
"""

import io
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

from functional_loader._util.arguments import switch
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources import lines
from functional_loader.sources.adapters.description import stream_reader
from functional_loader.storage.compression import decompressed, refuse_compressed
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.index_format import Index
from functional_loader.storage.indexes import index_of
from functional_loader.storage.listing import PathLike, Paths
from functional_loader.storage.range_cache import DEFAULT_LIMIT
from functional_loader.storage.streaming import files_of_part


def _text(data: bytes, where: Callable[[], str], number: int) -> str:
    """The text of some lines that begin at line `number`, without the last one's line end."""
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        number += data.count(b"\n", 0, error.start)
        column = error.start - data.rfind(b"\n", 0, error.start)
        raise SourceError(
            f"{where()}, line {number}: byte {column} is not UTF-8. Save the file as UTF-8."
        ) from None
    # Files that were joined have a byte order mark where each one began.
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    return text.removesuffix("\n")


class TextLines(lines.LineSource[str]):
    """Uncompressed UTF-8 text files. A record is a line that is not blank, without its line end.

    The first use scans the files for line ends, and caches what it finds. A record may have up to
    128 MiB. For compressed files, see `read_text_lines`.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        paragraphs: Whether a record is all the lines between two blank ones.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    _SUFFIXES = (".txt", ".text")
    _parse = staticmethod(_text)

    def __init__(
        self,
        paths: Paths,
        *,
        paragraphs: bool = False,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        self._paragraphs = switch("paragraphs", paragraphs)
        super().__init__(paths, cache=cache, cache_limit=cache_limit)

    def _open(self, files: FileSet) -> Array:
        kind = "paragraphs" if self._paragraphs else "lines"
        counts, _, self._rows, _ = index_of(files, kind, partial(_scan, self._paragraphs))
        return counts


@stream_reader(TextLines._SUFFIXES)
def read_text_lines(path: PathLike, *, paragraphs: bool = False) -> Iterator[str]:
    """Yields the lines of a file that are not blank, for `fl.stream(paths, read_text_lines)`.

    The file may be compressed, as for `read_json_lines`. `paragraphs` is as for `TextLines`; pass
    it with `functools.partial`.
    """
    files = files_of_part(path, TextLines._SUFFIXES)
    for file in range(len(files)):
        where = partial(files.shown, file)
        with decompressed(files, file) as stream:
            for data, _, number in _records(stream, where(), paragraphs):
                yield _text(data, where, number)


def _scan(paragraphs: bool, stream: io.BufferedReader, where: str, size: int) -> Index:
    refuse_compressed(stream.peek(16), where, "TextLines", "read_text_lines")
    rows = array("q")
    for data, start, number in _records(stream, where, paragraphs):
        rows.extend((start, start + len(data), number))
    return Index.of_file(rows, 3)


def _records(stream: IO[bytes], where: str, paragraphs: bool) -> Iterator[lines.Line]:
    found = lines.filled_lines(stream, where, _check_first)
    return _paragraphs(found, where) if paragraphs else found


def _paragraphs(found: Iterator[lines.Line], where: str) -> Iterator[lines.Line]:
    """Joins the lines that follow each other directly."""
    paragraph, first_byte, first_number = bytearray(), 0, 0
    for line, start, number in found:
        if paragraph and start > first_byte + len(paragraph):
            yield bytes(paragraph), first_byte, first_number
            paragraph.clear()
        if not paragraph:
            first_byte, first_number = start, number
        paragraph += line
        if len(paragraph) > lines.LINE_LIMIT:
            raise SourceError(
                f"{where} has no blank line from line {first_number} on, past the limit of "
                f"{lines.LINE_LIMIT:,} bytes for a paragraph. Leave out paragraphs=True."
            )
    if paragraph:
        yield bytes(paragraph), first_byte, first_number


def _check_first(line: bytes, where: str) -> None:
    if not line.endswith(b"\n") and b"\r" in line:
        raise lines.carriage_returns(where)

"""Walks a tar archive's members, and accepts only a whole archive.

`tarfile` parses each header, but does not do the walking: it takes a damaged or missing header for
the archive's end, and allocates whatever a long name's header claims.
"""

import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from functional_loader.errors import SourceError
from functional_loader.sources.storage.strings import decode

BLOCK = 512
_MEMBER_LIMIT = 2**31
_METADATA_LIMIT = 2**20
_PADDING_LIMIT = 2**22
_GNU_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_METADATA = (*_GNU_FIELDS, tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE, tarfile.XGLTYPE)
_PAX_RECORD = re.compile(rb"(\d{1,8}) ([^=\n]+)=")


class Member(NamedTuple):
    """A file or a link. `link` is its target's name; `checksum` is that of its header block."""

    name: str
    start: int
    size: int
    checksum: int
    link: str | None


class Archive:
    """An archive read once, in order. Given its `size`, it seeks past data that nobody reads."""

    def __init__(self, stream: IO[bytes], where: str, size: int | None = None) -> None:
        self._stream, self._where, self._size, self._position = stream, where, size, 0

    def __iter__(self) -> Iterator[Member]:
        fields: dict[str, str] = {}
        while header := self._next_header():
            start = self._position
            try:
                info = tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")
                size = info.size if info.type in _METADATA else int(fields.get("size", info.size))
            except (tarfile.HeaderError, ValueError) as error:
                raise self._damaged(start, str(error)) from None
            if size < 0:
                raise self._damaged(start, "negative size")
            if info.type in _METADATA:
                fields |= self._metadata(info)
            else:
                name = _clean(fields.get("path", info.name))
                if info.type == tarfile.GNUTYPE_SPARSE or any("sparse" in key for key in fields):
                    raise SourceError(f"{self._where}: {name} is sparse. Pack it without --sparse.")
                if info.islnk() or info.issym():
                    folder = posixpath.dirname(name) if info.issym() else ""
                    target = posixpath.join(folder, fields.get("linkpath", info.linkname))
                    yield Member(name, start, 0, 0, _clean(target))
                elif info.isreg():
                    self._check_size(name, size)
                    yield Member(name, start, size, zlib.crc32(header), None)
                fields = {}
            if not (info.islnk() or info.issym() or info.isdir() or info.isdev()):
                self._skip_to(start + size + -size % BLOCK, f"the member {info.name}")

    def read(self, size: int, what: str) -> bytes:
        """The next bytes, read in pieces so that a false size allocates nothing."""
        pieces = []
        while size > 0:
            pieces.append(self._stream.read(min(size, 2**22)))
            if not pieces[-1]:
                raise self._cut_off(self._position, what)
            size -= len(pieces[-1])
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def _skip_to(self, position: int, what: str) -> None:
        if self._size is None:
            while self._position < position:
                self.read(min(position - self._position, 2**22), what)
        elif position > self._size:
            raise self._cut_off(self._size, what)
        else:
            self._position = self._stream.seek(position)

    def _next_header(self) -> bytes | None:
        header, zeros = self.read(BLOCK, "a header or the archive's end marker"), 0
        while not header.strip(b"\0"):
            zeros += len(header)
            header = self._stream.read(BLOCK)
            self._position += len(header)
            if not header:
                return None
            if zeros > _PADDING_LIMIT:
                break
        # tar pads an archive to 10,240 bytes, so only there can `cat` have appended another.
        joined = 2 * BLOCK <= zeros <= _PADDING_LIMIT
        if zeros and not (joined and self._position % tarfile.RECORDSIZE == BLOCK):
            first = self._position - len(header) - zeros
            raise self._damaged(first + BLOCK, "zeros before the end")
        return header

    def _metadata(self, info: tarfile.TarInfo) -> dict[str, str]:
        """The fields that a long name's or a pax header sets for the next member."""
        start = self._position
        if info.size > _METADATA_LIMIT:
            raise self._damaged(start, f"it claims {info.size:,} bytes of names")
        data = self.read(info.size, "a long name")
        if info.type in _GNU_FIELDS:
            return {_GNU_FIELDS[info.type]: decode(data.partition(b"\0")[0])}
        fields, at = {}, 0
        while at < len(data) and data[at]:
            record = _PAX_RECORD.match(data, at)
            end = at + int(record[1]) if record else at
            if not record or end <= record.end() or data[end - 1 : end] != b"\n":
                raise self._damaged(start, "bad pax record")
            if record[2] in (b"path", b"linkpath", b"size") or record[2].startswith(b"GNU.sparse"):
                fields[decode(record[2])] = decode(data[record.end() : end - 1])
            at = end
        return {} if info.type == tarfile.XGLTYPE else fields

    def _check_size(self, name: str, size: int) -> None:
        if self._size is not None and self._position + size > self._size:
            raise self._cut_off(self._size, f"the member {name}")
        if size > _MEMBER_LIMIT:
            raise SourceError(
                f"{self._where}: the member {name} claims {size:,} bytes, "
                f"and the limit is {_MEMBER_LIMIT:,}."
            )

    def _cut_off(self, end: int, what: str) -> SourceError:
        kind = "cut off" if end >= BLOCK else "cut off, or is not a tar archive"
        return SourceError(f"{self._where} is {kind}: it ends at offset {end}, in {what}.")

    def _damaged(self, data_start: int, problem: str) -> SourceError:
        kind = "damaged" if data_start > BLOCK else "damaged, or is not a tar archive"
        return SourceError(
            f"{self._where} is {kind}: bad header at offset {data_start - BLOCK} ({problem})."
        )


def _clean(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")

"""Walks a tar archive's members, and accepts only a whole archive.

`tarfile` parses any unusual header, but does not do the walking: it takes a corrupt or missing
header for the archive's end, and allocates whatever a long name's header claims.
"""

import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from functional_loader._util.strings import decode
from functional_loader.errors import SourceError

BLOCK = 512
_MEMBER_LIMIT = 2**31
_METADATA_LIMIT = 2**20
_PADDING_LIMIT = 2**22
_EMPTY_LIMIT = 2**18
_LONGEST_READ = 2**22
_GNU_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_METADATA = {*_GNU_FIELDS, tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE, tarfile.XGLTYPE}
_LINKS = {tarfile.LNKTYPE, tarfile.SYMTYPE}
_MEMBERS = {*_LINKS, *tarfile.REGULAR_TYPES}
_WITHOUT_DATA = {*_LINKS, tarfile.DIRTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE}
_PAX_RECORD = re.compile(rb"(\d{1,8}) ([^=\n]+)=")
# The header of a file or of pax fields, with no prefix to its name and only octal numbers.
_USUAL_HEADER = re.compile(
    rb"(?P<name>.{100})(?:[0-7]{6}[0-7 ]\0){3}(?P<size>[0-7]{11})[\0 ][0-7]{11}[\0 ]"
    rb"(?P<checksum>[0-7]{6})\0 (?P<type>[0x]).{172}(?:\0{16}|(?:[0-7]{6}[0-7 ]\0){2})\0",
    re.DOTALL,
)


class Member(NamedTuple):
    """A file or a link.

    Attributes:
        checksum: The CRC-32 of its header block.
        link: The name of a link's target.
        archive: Where its archive starts, which is not 0 if several were joined by `cat`.
        problem: Why its data cannot be used, or nothing.
    """

    name: str
    start: int
    size: int
    checksum: int
    link: str | None
    archive: int
    problem: str = ""


class Archive:
    """An archive read once, in order. Given its `size`, it seeks past data that nobody reads."""

    def __init__(self, stream: IO[bytes], where: str, size: int | None = None) -> None:
        self._stream, self._where, self._size, self._position = stream, where, size, 0
        self._start = self._gap = 0  # Where the current archive, and the zeros before it, begin.
        self._unread = 0  # Headers since the data of a member was last read.

    def __iter__(self) -> Iterator[Member]:
        fields: dict[str, str] = {}
        while header := self._next_header():
            start = self._position
            try:
                info = _parsed(header)
                size = info.size if info.type in _METADATA else int(fields.get("size", info.size))
            except (tarfile.HeaderError, ValueError) as error:
                raise self._corrupt(start, str(error)) from None
            if size < 0:
                raise self._corrupt(start, "negative size")
            if info.type == tarfile.GNUTYPE_SPARSE:
                self._skip_sparse_map(header)
                start = self._position
            if info.type in _METADATA:
                fields |= self._metadata(info)
            else:
                if info.type in _MEMBERS:
                    yield self._member(info, fields, size, zlib.crc32(header))
                fields = {}
            if info.type not in _WITHOUT_DATA:
                self._skip_to(start + size + -size % BLOCK, f"the member {info.name}")

    def data(self, member: Member) -> bytes:
        """The content of the member that was yielded last."""
        self._unread = 0
        return self._read(member.size, f"the member {member.name}")

    def _member(self, info: tarfile.TarInfo, fields: dict[str, str], size: int, crc: int) -> Member:
        name = _clean(fields.get("GNU.sparse.name") or fields.get("path", info.name))
        if info.type in _LINKS:
            folder = posixpath.dirname(name) if info.issym() else ""
            target = posixpath.join(folder, fields.get("linkpath", info.linkname))
            return Member(name, self._position, 0, 0, _clean(target), self._start)
        problem = ""
        if info.type == tarfile.GNUTYPE_SPARSE or (fields and any("sparse" in k for k in fields)):
            problem = f"{name} is sparse. Pack it without --sparse."
        elif size > _MEMBER_LIMIT:
            problem = f"{name} claims {size:,} bytes, and the limit is {_MEMBER_LIMIT:,}."
        return Member(name, self._position, size, crc, None, self._start, problem)

    def _skip_sparse_map(self, header: bytes) -> None:
        """GNU's sparse header goes on in further blocks, each of which says if another follows."""
        more = header[482]
        while more:
            self._count_header()
            more = self._read(BLOCK, "a sparse member's header")[504]

    def _count_header(self) -> None:
        self._unread += 1
        if self._size is None and self._unread > _EMPTY_LIMIT:
            raise SourceError(
                f"{self._where} has more than {_EMPTY_LIMIT:,} entries in a row that belong to no "
                "sample. Pack it without them."
            )

    def _read(self, size: int, what: str) -> bytes:
        """The next bytes, read a little at a time so that a false size allocates nothing."""
        data = self._stream.read(min(size, _LONGEST_READ))
        self._position += len(data)
        if len(data) == size:
            return data
        chunks, size = [data], size - len(data)
        while size > 0:
            chunks.append(self._stream.read(min(size, _LONGEST_READ)))
            if not chunks[-1]:
                raise self._cut_off(self._position, what)
            size -= len(chunks[-1])
            self._position += len(chunks[-1])
        return b"".join(chunks)

    def _skip_to(self, position: int, what: str) -> None:
        if self._size is None:
            while self._position < position:
                self._read(min(position - self._position, _LONGEST_READ), what)
        elif position > self._size:
            raise self._cut_off(self._size, what)
        else:
            self._position = self._stream.seek(position)

    def _next_header(self) -> bytes | None:
        self._count_header()
        header, zeros = self._read(BLOCK, "a header or the archive's end marker"), 0
        while not header.lstrip(b"\0"):
            zeros += len(header)
            header = self._stream.read(BLOCK)
            self._position += len(header)
            if not header:
                self._check_joins(zeros)
                return None
            if zeros > _PADDING_LIMIT:
                break
        if zeros:  # An archive ends with two blocks of zeros or more, and another may follow it.
            self._start = self._position - len(header)
            self._gap = self._start - zeros
            if not 2 * BLOCK <= zeros <= _PADDING_LIMIT:
                raise self._corrupt(self._gap + BLOCK, "zeros before the end")
        return header

    def _check_joins(self, zeros: int) -> None:
        """Tells members that were overwritten with zeros from the end of one archive of several.

        tar pads each archive to a multiple of 10,240 bytes. If the padding at the end fits the
        whole file and not the last archive, the file was written as one.
        """
        whole, last = self._position, self._position - self._start
        if zeros > 2 * BLOCK and not whole % tarfile.RECORDSIZE and last % tarfile.RECORDSIZE:
            raise self._corrupt(self._gap + BLOCK, "zeros before the end")

    def _metadata(self, info: tarfile.TarInfo) -> dict[str, str]:
        """The fields that a long name's or a pax header sets for the next member."""
        start = self._position
        if info.size > _METADATA_LIMIT:
            raise self._corrupt(start, f"it claims {info.size:,} bytes of names")
        data = self._read(info.size, "a long name")
        if info.type in _GNU_FIELDS:
            return {_GNU_FIELDS[info.type]: decode(data.partition(b"\0")[0])}
        fields, at = {}, 0
        while at < len(data) and data[at]:
            record = _PAX_RECORD.match(data, at)
            end = at + int(record[1]) if record else at
            if not record or end <= record.end() or data[end - 1 : end] != b"\n":
                raise self._corrupt(start, "bad pax record")
            if record[2] in (b"path", b"linkpath", b"size") or record[2].startswith(b"GNU.sparse"):
                fields[decode(record[2])] = decode(data[record.end() : end - 1])
            at = end
        return {} if info.type == tarfile.XGLTYPE else fields

    def _cut_off(self, end: int, what: str) -> SourceError:
        kind = "truncated" if end >= BLOCK else "truncated, or is not a tar archive"
        return SourceError(f"{self._where} is {kind}: it ends at offset {end}, in {what}.")

    def _corrupt(self, data_start: int, problem: str) -> SourceError:
        kind = "corrupt" if data_start > BLOCK else "corrupt, or is not a tar archive"
        return SourceError(
            f"{self._where} is {kind}: bad header at offset {data_start - BLOCK} ({problem})."
        )


def _parsed(header: bytes) -> tarfile.TarInfo:
    """A header's name, size and type. For the usual ones, `tarfile` takes ten times as long."""
    usual = _USUAL_HEADER.match(header) if header.isascii() else None
    if usual:
        name, size, checksum, kind = usual.groups()
        # The low half of Adler-32 is 1 plus the sum of the bytes, which ASCII keeps from wrapping.
        total = (zlib.adler32(header) & 0xFFFF) - 1
        # The checksum counts its own six digits and the zero after them as spaces.
        if total - sum(checksum) + 7 * ord(" ") == int(checksum, 8):
            info = tarfile.TarInfo(name.partition(b"\0")[0].decode())
            info.size, info.type = int(size, 8), kind
            return info
    return tarfile.TarInfo.frombuf(header, "utf-8", "surrogateescape")


def _clean(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")

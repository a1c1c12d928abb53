"""Reads the members of zip archives as if they were unpacked files.

`zipfile` parses each archive's directory once, and the result is kept as an index. A member then
costs one ranged read, and its checksum is verified.
"""

import io
import os
import re
import struct
import zipfile
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from functional_loader._util.strings import decode
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.files import WholeFiles
from functional_loader.storage import recording, remote
from functional_loader.storage.block_reads import blaming
from functional_loader.storage.doubts import allowed_for, refuse
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.index_format import Index
from functional_loader.storage.indexes import index_of
from functional_loader.storage.listing import PathLike, Paths, list_files
from functional_loader.storage.locations import is_hidden, is_url
from functional_loader.storage.range_cache import DEFAULT_LIMIT
from functional_loader.storage.selection import joined_splits

_MEMBER_LIMIT = 2**31
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED, _UTF8 = 0x1, 0x800
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Its signature, and the sizes of the next two fields.
_EXTRA_HEADER = struct.Struct("<HH")  # An extra field's kind and size.
_UNICODE_PATH = 0x7075
_OFFSET_LIMIT = 2**32  # Without Zip64.


class ZipMembers(FileSet):
    """Members as files that can only be read whole. Their identity is that of unpacked files."""

    def __init__(self, archives: FileSet, owners: Array, rows: Array, names: list[str]) -> None:
        super().__init__("zip/", [f"zip/{name}" for name in names], None, None)
        self._archives, self._owners, self._rows = archives, owners, rows
        self.root = archives.where
        self.remote = archives.remote

    @staticmethod
    def of(archives: FileSet, paths: object) -> "ZipMembers":
        """The visible members of each archive in turn, in code-point order of their names.

        `paths` is what the user gave, which may allow "raw names".
        """
        index = _index(archives, raw_names="raw names" in allowed_for(paths))
        names = decode(index.notes.tobytes()).split("\0")[:-1]
        owners = np.repeat(np.arange(len(archives)), index.counts)
        return ZipMembers(archives, owners, index.rows, names)

    def only(self, members: Sequence[int], folder: str = "") -> "ZipMembers":
        """These members, named by their paths within `folder`."""
        names = [self.name(member).removeprefix(folder) for member in members]
        chosen = np.array(members, np.int64)
        return ZipMembers(self._archives, self._owners[chosen], self._rows[chosen], names)

    @property
    def _resume_advice(self) -> str | None:
        """How to resume a state from before members were named by their Unicode path field."""
        try:
            raw = _index(self._archives, raw_names=True)
            unicode = _index(self._archives, raw_names=False)
        except SourceError:  # A manifest holds only the index that it was written with.
            return None
        if np.array_equal(raw.notes, unicode.notes):
            return None
        return (
            f"Release 0.2 ignored the Unicode names in {self.root}. To resume its state, pass "
            "sources.allow(path, 'raw names') in place of the path."
        )

    def shown(self, member: int) -> str:
        return f"{self._archives.shown(self._owners[member])}/{self.name(member)}"

    def archive(self, member: int) -> str:
        """The relative name of the archive that holds the member."""
        return self._archives.name(self._owners[member])

    def sizes_of(self, chosen: Sequence[int]) -> list[int]:
        return [int(self._rows[member, 4]) for member in chosen]

    def stored(self) -> FileSet:
        return self._archives

    def read_whole(self, members: Sequence[int]) -> list[bytes]:
        stored = self.whole_ranges(np.array(members, np.int64)).read()
        return list(map(self._unpack, members, stored))

    def whole_ranges(self, members: Array) -> StoredRanges:
        rows = self._rows[members]
        return StoredRanges(self._archives, self._owners[members], rows[:, 0], rows[:, 1])

    def bytes_in_runs(self, start: int, stop: int) -> int:
        return int((self._rows[start:stop, 1] - self._rows[start:stop, 0]).sum())

    def _unpack(self, member: int, stored: bytes) -> bytes:
        info = zipfile.ZipInfo(self.name(member))
        fields = self._rows[member, 2:].tolist()
        info.compress_type, info.compress_size, info.file_size, info.CRC = fields
        with blaming(lambda: f"{self.shown(member)} is corrupt"):
            # The local header's fields may have other sizes than the directory's.
            signature, name_size, extra_size = _LOCAL_HEADER.unpack_from(stored)
            if signature != b"PK\x03\x04":
                raise ValueError("its header is not where the directory says")
            stream = io.BytesIO(stored)
            stream.seek(_LOCAL_HEADER.size + name_size + extra_size)
            # Asking for one byte too many reaches the end, where the checksum is verified.
            return zipfile.ZipExtFile(stream, "r", info).read(info.file_size + 1)


def zipped_folder(location: str) -> tuple[str, str] | None:
    """The archive and the folder in it, for a location such as `data.zip` or `data.zip/train`."""
    for found in re.finditer(r"\.zip(\?.*|(?=/)|$)", location, re.IGNORECASE):
        archive, folder = location[: found.end()], location[found.end() :].strip("/")
        is_file = remote.is_file if is_url(archive) else os.path.isfile
        if is_file(archive):
            return archive, f"{folder}/" if folder else ""
    return None


def _index(archives: FileSet, raw_names: bool) -> Index:
    """Indexes of the kind "zip" ignore the Unicode path field, and stored manifests hold them."""
    if not raw_names:
        try:
            return index_of(archives, "zip-unicode", _scan)
        except SourceError:
            if not recording.being_read():
                raise
    return index_of(archives, "zip", partial(_scan, raw_names=True))


def _scan(stream: io.BufferedReader, where: str, size: int, raw_names: bool = False) -> Index:
    """A row is a member's byte range, its method, its two sizes and its checksum."""
    if stream.read(4) == b"PK\x05\x06":  # It is empty: zipfile would seek before its start.
        return Index.of_file(array("q"), 6)
    with blaming(lambda: f"{where} is truncated, corrupt or not a zip archive"):
        archive = zipfile.ZipFile(stream)
    _unwrap_offsets(archive, where)
    starts = sorted({*(info.header_offset for info in archive.infolist()), archive.start_dir})
    stops = dict(zip(starts, [*starts[1:], size], strict=True))
    # Appending to an archive can store a name again, and the later member replaces the earlier.
    members = {_name(info, raw_names): info for info in archive.infolist()}
    rows, names = array("q"), bytearray()
    for name, info in sorted(members.items()):
        if name and not name.endswith("/") and not any(map(is_hidden, name.split("/"))):
            _check(info, f"{name} in {where}")
            rows.extend((info.header_offset, stops[info.header_offset], info.compress_type))
            rows.extend((info.compress_size, info.file_size, info.CRC))
            names += name.encode() + b"\0"
    return Index.of_file(rows, 6, names)


def _unwrap_offsets(archive: zipfile.ZipFile, where: str) -> None:
    """Repairs an archive of over 4 GiB without Zip64, whose offsets are stored modulo 2**32.

    macOS writes these. `zipfile` takes the missing multiple of 4 GiB for data that precedes the
    archive, and adds it to every offset.
    """
    members = archive.infolist()
    if not members or min(info.header_offset for info in members) < _OFFSET_LIMIT:
        return
    position = 0
    for info in members:
        info.header_offset = position + (info.header_offset - position) % _OFFSET_LIMIT
        position = info.header_offset + info.compress_size
    if not 0 <= archive.start_dir - position < _OFFSET_LIMIT:
        raise SourceError(
            f"{where} is larger than the limit of 4 GiB for an archive without Zip64, and its "
            "members cannot be located. Unpack it with the tool that made it, and read the folder."
        )


def _name(info: zipfile.ZipInfo, raw: bool) -> str:
    """A member's path. `info.filename` is not used, since it depends on the version of Python."""
    name = info.orig_filename
    if not info.flag_bits & _UTF8:
        stored = name.encode("cp437")
        unicode_path = None if raw else _unicode_path(info.extra, stored)
        # The format says code page 437, but macOS and Linux write UTF-8 without saying so.
        as_utf8 = (unicode_path or stored).decode("utf-8", "replace")
        name = name if "\ufffd" in as_utf8 else as_utf8
    return name.partition("\0")[0].replace("\\", "/").removeprefix("./").lstrip("/")


def _unicode_path(extra: bytes, stored_name: bytes) -> bytes | None:
    """The name in Info-ZIP's Unicode path field, unless the member has been renamed since."""
    position = 0
    while position + _EXTRA_HEADER.size <= len(extra):
        kind, size = _EXTRA_HEADER.unpack_from(extra, position)
        position += _EXTRA_HEADER.size
        field = extra[position : position + size]
        if kind == _UNICODE_PATH and field[:5] == struct.pack("<BL", 1, zlib.crc32(stored_name)):
            return field[5:]
        position += size
    return None


def _check(info: zipfile.ZipInfo, what: str) -> None:
    """Refuses a member that cannot be read as a file."""
    if info.flag_bits & _ENCRYPTED:
        problem = "is encrypted"
    elif info.compress_type not in _METHODS:
        problem = f"is compressed with method {info.compress_type}, which Python cannot read"
    elif info.external_attr >> 28 == 0o12:
        problem = "is a symbolic link"
    elif max(info.file_size, info.compress_size) > _MEMBER_LIMIT:
        problem = f"is larger than the limit of {_MEMBER_LIMIT:,} bytes"
    else:
        return
    raise SourceError(f"{what} {problem}. Unpack the archive, and read the folder.")


class Zip(WholeFiles):
    """The files in zip archives. A record is `{"path": the member's name, "data": its bytes}`.

    Each archive's members come in code-point order of their names, without the hidden ones.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        members: The names of those to read, in this order, as from a table's column. A name may
            leave out leading folders, if only one member ends that way.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    It reads stored, deflate, bzip2 and LZMA members, and verifies their checksums. Encryption,
    Deflate64 and symbolic links are refused. Names come from the Unicode path field, unless you
    pass `allow(path, "raw names")`, or else are UTF-8 or code page 437. If a name occurs twice, the
    later member counts.
    """

    _files: ZipMembers

    def __init__(
        self,
        paths: Paths,
        members: Iterable[str] | None = None,
        *,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        if isinstance(members, str | set | frozenset):
            raise PipelineError(f"members must be a list of names, not {members!r:.80}.")
        archives = list_files(paths, [".zip"], cache=cache, cache_limit=cache_limit)
        every = ZipMembers.of(archives, paths)
        if members is None:
            names = list(map(every.name, range(len(every))))
            refuse(joined_splits(names, every.root, "Choose one split's with members=."), paths)
        super().__init__(every if members is None else every.only(_find(every, members)))

    def record_name(self, index: int) -> str:
        """The member's name, and its archive's."""
        return f"{super().record_name(index)} in {self._files.archive(index)}"


def _find(members: ZipMembers, names: Iterable[str]) -> list[int]:
    """The member for each name, which may be its whole path or the end of it."""
    whole, endings = defaultdict(list), defaultdict(list)
    for member in range(len(members)):
        parts = members.name(member).split("/")
        whole["/".join(parts)].append(member)
        for first in range(1, len(parts)):
            endings["/".join(parts[first:])].append(member)
    chosen = []
    for name in names:
        path = str(name).replace("\\", "/").removeprefix("./")
        found = whole.get(path) or endings.get(path)
        if not found:
            like = f" Its names are like {members.name(0)!r}." if len(members) else ""
            raise SourceError(f"{members.root} has no member {name!r}.{like}")
        if len(found) > 1:
            raise SourceError(
                f"{name!r} could be {members.shown(found[0])} or {members.shown(found[1])}. "
                "Give the name with its folders, or read one archive."
            )
        chosen.append(found[0])
    return chosen

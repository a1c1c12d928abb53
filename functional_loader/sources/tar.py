"""WebDataset archives: the members that share a key are one sample. Nothing is ever extracted."""

import io
import json
import zlib
from array import array
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader.errors import SourceError
from functional_loader.sources.formats.tar_members import BLOCK, Archive, Member
from functional_loader.sources.storage import local
from functional_loader.sources.storage.compression import decompressed, refuse_compressed
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.index_files import Index
from functional_loader.sources.storage.indexes import index_of
from functional_loader.sources.storage.layout import FileSource, checked_indices
from functional_loader.sources.storage.listing import PathLike, list_files
from functional_loader.sources.storage.locations import is_hidden
from functional_loader.sources.storage.strings import bounds_of
from functional_loader.tensors import Array

_KEY = "__key__"
_MOST_LINKS = 16


class Tar(FileSource[dict[str, Any]]):
    """Uncompressed WebDataset archives. A record is `{"__key__": key, extension: bytes, ...}`.

    A member's key ends at the first dot of its base name; the rest, in lower case, is its
    extension. A sample's members may lie anywhere in its archive, and have up to 2 GiB each. The
    first use scans the archives, and caches what it finds. Compressed archives cannot be read by
    offset: use `fl.stream(paths, sources.read_tar)`.
    """

    _SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz")

    def _open(self, files: FileSet) -> Array:
        counts, note_sizes, self._rows, self._notes = index_of(files, "tar", _scan)
        self._note_starts = bounds_of(note_sizes)
        return counts

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        samples, fields, ranges = [], [], []
        for file, key, members in self._described(indices):
            samples.append({_KEY: key})
            for extension, (start, size, checksum) in members.items():
                fields.append((file, samples[-1], extension, checksum))
                # The header reveals a rewritten archive. Its own range avoids copying the data.
                ranges += [(file, start - BLOCK, start), (file, start, start + size)]
        stored = iter(self._files.read_ranges(*np.array(ranges, np.int64).reshape(-1, 3).T))
        for file, sample, extension, checksum in fields:
            if zlib.crc32(next(stored)) != checksum:
                how = f"the header of {sample[_KEY]}.{extension} differs"
                raise local.changed(self._files.location(file), how)
            sample[extension] = next(stored)
        return samples

    def record_name(self, index: int) -> str:
        """The sample's archive and key."""
        file, key, _ = self._described([index])[0]
        return f"{self._files.name(file)}, key {key}"

    def _described(self, indices: Sequence[int]) -> list[tuple[int, Any, dict[str, list[int]]]]:
        chosen = checked_indices(indices, len(self))
        files, _ = self._layout.locate_all(chosen)
        bounds = (self._rows[chosen] + self._note_starts[files, None]).tolist()
        notes = json.loads(b"[%b]" % b",".join(self._notes.data[a:b] for a, b in bounds))
        return [(file, *note) for file, note in zip(files.tolist(), notes, strict=True)]


def read_tar(path: PathLike) -> Iterator[dict[str, Any]]:
    """Yields the samples of a WebDataset archive, for `fl.stream(paths, read_tar)`.

    The archive may be compressed with gzip, bzip2 or xz, or with zstd or lz4 if pyarrow is
    installed. It is read once, in order, so a sample's members must be adjacent and not links.
    """
    files = list_files(path, suffixes=Tar._SUFFIXES)
    for file in range(len(files)):
        with decompressed(files, file) as stream:
            yield from _samples(Archive(stream, files.shown(file)), files.shown(file))


def _samples(archive: Archive, where: str) -> Iterator[dict[str, Any]]:
    sample: dict[str, Any] = {}
    seen: set[str] = set()
    for member in archive:
        if (field := _field_of(member)) is None:
            continue
        key, extension = field
        if member.link is not None:
            raise SourceError(
                f"{where}: the member {member.name} is a link, which a stream cannot follow. Read "
                "the uncompressed archive with sources.Tar, or pack it with tar --dereference "
                "--hard-dereference."
            )
        if key != sample.get(_KEY):
            if key in seen:
                raise SourceError(
                    f"{where}: the members of the sample {key} are not adjacent. Read the "
                    "uncompressed archive with sources.Tar, or pack it with tar --sort=name."
                )
            if sample:
                yield sample
            sample = {_KEY: key}
            seen.add(key)
        _check_new(extension, sample, member, where)
        sample[extension] = archive.read(member.size, f"the member {member.name}")
    if sample:
        yield sample


def _scan(stream: io.BufferedReader, where: str, size: int) -> Index:
    """Indexes each sample as the JSON of `[key, {extension: [start, size, header's CRC]}]`."""
    refuse_compressed(stream.peek(16), where, "Tar", "read_tar")
    members = list(Archive(stream, where, size))
    by_name = {member.name: member for member in members}
    samples: dict[str, dict[str, tuple[int, int, int]]] = {}
    for member in members:
        if (field := _field_of(member)) is not None:
            key, extension = field
            sample = samples.setdefault(key, {})
            _check_new(extension, sample, member, where)
            sample[extension] = _followed(member, by_name, where)[1:4]
    rows, notes, encode = array("q"), bytearray(), json.JSONEncoder(separators=(",", ":")).encode
    for item in samples.items():
        rows.append(len(notes))
        notes += encode(item).encode()
        rows.append(len(notes))
    return Index.of_file(rows, 2, notes)


def _field_of(member: Member) -> tuple[str, str] | None:
    """The member's key and extension; None if it is hidden or has no extension."""
    parts = member.name.split("/")
    _, dot, extension = parts[-1].partition(".")
    if not dot or any(part != ".." and is_hidden(part) for part in parts):
        return None
    return member.name[: -len(extension) - 1], extension.lower()


def _check_new(extension: str, sample: Container[str], member: Member, where: str) -> None:
    if extension in sample or extension == _KEY:
        raise SourceError(
            f"{where}: the member {member.name} gives its sample a second {extension!r} field. "
            "Give each sample a key of its own."
        )


def _followed(member: Member, by_name: dict[str, Member], where: str) -> Member:
    target = member
    for _ in range(_MOST_LINKS):
        if target.link is None:
            return target
        target = by_name.get(target.link, target)
    raise SourceError(
        f"{where}: the member {member.name} is a link to {member.link}, which is not a file in "
        "the archive. Pack it with tar --dereference."
    )

"""WebDataset archives: the members that share a key are one sample. Nothing is ever extracted."""

import io
import json
import re
import zlib
from array import array
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.tar.members import BLOCK, Archive, Member
from functional_loader.storage import local
from functional_loader.storage.compression import decompressed, refuse_compressed
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.file_source import FileSource, checked_indices
from functional_loader.storage.index_format import Index
from functional_loader.storage.indexes import index_of
from functional_loader.storage.listing import PathLike, list_files

# JOINED: Groups a tar archive's members into WebDataset samples, for an index or as a stream.


KEY = "__key__"
_MOST_LINKS = 16
# What operating systems and tools leave in a folder. Fewer names than in a listing: an archive's
# paths often begin in a folder such as `.cache`, and a field may have any name.
_CLUTTER = re.compile(
    r"(^|/)(\.[^/]*|(?i:thumbs\.db|desktop\.ini))$"
    r"|(^|/)(__MACOSX|__pycache__|_temporary|\.(git|hg|svn|ipynb_checkpoints|AppleDouble|fseventsd"
    r"|Trash[^/]*|Spotlight[^/]*))/"
)


@dataclass(slots=True)
class _TarSample:
    key: str
    archive: int
    fields: dict[str, Any]
    problem: str = ""

    def takes(self, member: Member, extension: str) -> bool:
        """Archives joined by `cat` may each number their samples from the start."""
        return member.archive == self.archive or extension not in self.fields


def index_samples(archive: Archive) -> Index:
    """Notes each sample as the JSON of `[key, {extension: [start, size, header's CRC]}]`.

    A bad sample has the text of its error in place of the dict, so it spoils no other.
    """
    members = list(archive)
    # A link leads into its own archive, and failing that into one that was joined to it.
    by_name = {(member.name, where): member for member in members for where in (member.archive, -1)}
    samples: list[_TarSample] = []
    latest: dict[str, _TarSample] = {}
    for member, key, extension in _fields(members):
        if (sample := latest.get(key)) is None or not sample.takes(member, extension):
            sample = latest[key] = _TarSample(key, member.archive, {})
            samples.append(sample)
        target = _followed(member, by_name)
        sample.problem = sample.problem or _problem(target, extension, sample.fields)
        sample.fields[extension] = target.start, target.size, target.checksum
    rows, notes, encode = array("q"), bytearray(), json.JSONEncoder(separators=(",", ":")).encode
    for sample in samples:
        rows.append(len(notes))
        notes += encode([sample.key, sample.problem or sample.fields]).encode()
        rows.append(len(notes))
    return Index.of_file(rows, 2, notes)


def stream_samples(archive: Archive, where: str) -> Iterator[dict[str, Any] | SourceError]:
    """The samples of an archive that is read once, with its error in place of a bad one."""
    earlier: dict[str, _TarSample] = {}
    shared: dict[tuple[str, ...], dict[str, Any]] = {}  # Most samples have the same fields.

    def finish(sample: _TarSample) -> dict[str, Any] | SourceError:
        names = shared.setdefault(tuple(sample.fields), dict.fromkeys(sample.fields))
        earlier[sample.key] = _TarSample(sample.key, sample.archive, names)
        if sample.problem:
            return SourceError(f"{where}: {sample.problem}")
        return {KEY: sample.key, **sample.fields}

    sample = None
    for member, key, extension in _fields(archive):
        if sample is None or key != sample.key or not sample.takes(member, extension):
            if sample:
                yield finish(sample)
            sample = _TarSample(key, member.archive, {})
            if key in earlier and earlier[key].takes(member, extension):
                sample.problem = _problem(member, extension, earlier[key].fields)
                if not sample.problem:  # A part of it has been yielded, so skipping cannot help.
                    raise SourceError(
                        f"{where}: the members of the sample {key} are not adjacent. Read the "
                        "uncompressed archive with sources.Tar, or pack it with tar --sort=name."
                    )
        sample.problem = sample.problem or _problem(member, extension, sample.fields)
        if member.link is not None and not sample.problem:
            sample.problem = (
                f"the member {member.name} is a link, which a stream cannot follow. Read the "
                "uncompressed archive with sources.Tar, or pack it with tar --dereference "
                "--hard-dereference."
            )
        sample.fields[extension] = None if sample.problem else archive.data(member)
    if sample:
        yield finish(sample)


def _fields(members: Iterable[Member]) -> Iterator[tuple[Member, str, str]]:
    """Each member that belongs to a sample, with its key and its extension."""
    for member in members:
        _, dot, extension = member.name.rpartition("/")[2].partition(".")
        if dot and not _CLUTTER.search(member.name):
            yield member, member.name[: -len(extension) - 1], extension.lower()


def _problem(member: Member, extension: str, fields: Container[str]) -> str:
    if extension in fields or extension == KEY:
        return (
            f"the member {member.name} gives its sample a second {extension!r} field. "
            "Pack it again, with a key of its own for each sample."
        )
    return member.problem and f"the member {member.problem}"


def _followed(member: Member, by_name: dict[tuple[str, int], Member]) -> Member:
    target = member
    for _ in range(_MOST_LINKS):
        if target.link is None:
            return target
        anywhere = by_name.get((target.link, -1), target)
        target = by_name.get((target.link, target.archive), anywhere)
    return member._replace(
        problem=f"{member.name} is a link to {member.link}, which is not a file in the archive. "
        "Pack it with tar --dereference."
    )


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
        if len(self._rows) == 1:  # If the only sample is bad, there is nothing to go on with.
            file, note = int(counts.argmax()), json.loads(self._notes.tobytes())[1]
            if isinstance(note, str):
                raise SourceError(f"{files.shown(file)}: {note}")
        return counts

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        samples: list[dict[str, Any]] = []
        fields, ranges = [], []
        for file, key, members in self._described(indices):
            if isinstance(members, str):
                raise SourceError(f"{self._files.shown(file)}: {members}")
            samples.append({KEY: key})
            for extension, (start, size, checksum) in members.items():
                fields.append((file, samples[-1], extension, checksum))
                # The header reveals a rewritten archive. Its own range avoids copying the data.
                ranges += [(file, start - BLOCK, start), (file, start, start + size)]
        stored = iter(self._files.read_ranges(*np.array(ranges, np.int64).reshape(-1, 3).T))
        for file, sample, extension, checksum in fields:
            if zlib.crc32(next(stored)) != checksum:
                how = f"the header of {sample[KEY]}.{extension} differs"
                raise local.changed(self._files.location(file), how)
            sample[extension] = next(stored)
        return samples

    def record_name(self, index: int) -> str:
        """The sample's archive and key."""
        file, key, _ = self._described([index])[0]
        return f"{self._files.name(file)}, key {key}"

    def _described(self, indices: Sequence[int]) -> list[tuple[int, str, Any]]:
        """Each sample's file, its key, and its members' places or else the text of its error."""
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
    for sample in _with_failures(path):
        if isinstance(sample, SourceError):
            raise sample
        yield sample


def _with_failures(path: PathLike) -> Iterator[dict[str, Any] | SourceError]:
    """What `fl.stream` calls for `read_tar`, since a generator that has raised cannot go on."""
    files = list_files(path, suffixes=Tar._SUFFIXES)
    for file in range(len(files)):
        with decompressed(files, file) as stream:
            yield from stream_samples(Archive(stream, files.shown(file)), files.shown(file))


vars(read_tar).update(suffixes=Tar._SUFFIXES, _with_failures=_with_failures)


def _scan(stream: io.BufferedReader, where: str, size: int) -> Index:
    refuse_compressed(stream.peek(16), where, "Tar", "read_tar")
    return index_samples(Archive(stream, where, size))

"""Groups a tar archive's members into WebDataset samples, for an index or as a stream.

A bad sample becomes an error of its own, so that `on_error` can skip it and read the others.
"""

import json
import re
from array import array
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from functional_loader.errors import SourceError
from functional_loader.sources.tar.members import Archive, Member
from functional_loader.storage.index_format import Index

KEY = "__key__"
# Ends an archive's notes in its index. Indexes without it may lack members: see `Tar`.
COMPLETE = b"\n"
_MOST_LINKS = 16
_ANY_ARCHIVE = -1
# What operating systems and tools leave in a folder. Fewer names than in a listing: an archive's
# paths often begin in a folder such as `.cache`, and a field may have any name. It is given a name
# with a slash before it, since a pattern that begins with a literal is searched much faster.
_CLUTTER = re.compile(
    r"/(?:(\.[^/]*|(?i:thumbs\.db|desktop\.ini))$"
    r"|(__MACOSX|__pycache__|_temporary|\.(git|hg|svn|ipynb_checkpoints|AppleDouble|fseventsd"
    r"|Trash[^/]*|Spotlight[^/]*))/)"
)


@dataclass(slots=True)
class _TarSample:
    """The members of one sample so far, and the text of its error if it has one."""

    key: str
    archive: int
    fields: dict[str, Any]
    problem: str = ""

    def takes(self, member: Member, extension: str) -> bool:
        """Whether a member with this sample's key belongs to it.

        Archives joined by `cat` may each number their samples from the start.
        """
        return member.archive == self.archive or extension not in self.fields


def index_samples(archive: Archive) -> Index:
    """An index whose note for a sample is `[key, {extension: [start, size, header's CRC]}]`.

    A bad sample has the text of its error in place of the dict, so it spoils no other.
    """
    members = list(archive)
    # A link leads into its own archive, and failing that into one that was joined to it.
    by_name = {(member.name, member.archive): member for member in members}
    by_name |= {(member.name, _ANY_ARCHIVE): member for member in members}
    samples: list[_TarSample] = []
    latest: dict[str, _TarSample] = {}
    for member, key, extension in _fields(members):
        sample = latest.get(key)
        if sample is None or not sample.takes(member, extension):
            sample = latest[key] = _TarSample(key, member.archive, {})
            samples.append(sample)
        target = _followed(member, by_name)
        sample.problem = sample.problem or _problem(target, extension, sample.fields)
        sample.fields[extension] = target.start, target.size, target.checksum
    rows, notes = array("q"), bytearray()
    encode = json.JSONEncoder(separators=(",", ":")).encode
    for sample in samples:
        rows.append(len(notes))
        notes += encode([sample.key, sample.problem or sample.fields]).encode()
        rows.append(len(notes))
    return Index.of_file(rows, 2, notes + COMPLETE)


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
        if dot and not _CLUTTER.search("/" + member.name):
            yield member, member.name[: -len(extension) - 1], extension.lower()


def _problem(member: Member, extension: str, fields: Container[str]) -> str:
    """Why a member cannot join a sample that has these fields, or an empty string."""
    if extension in fields or extension == KEY:
        return (
            f"the member {member.name} gives its sample a second {extension!r} field. "
            "Pack it again, with a key of its own for each sample."
        )
    return member.problem and f"the member {member.problem}"


def _followed(member: Member, by_name: dict[tuple[str, int], Member]) -> Member:
    """The file that a chain of links leads to, or the link itself with a problem."""
    target = member
    for _ in range(_MOST_LINKS):
        if target.link is None:
            return target
        anywhere = by_name.get((target.link, _ANY_ARCHIVE), target)
        target = by_name.get((target.link, target.archive), anywhere)
    return member._replace(
        problem=f"{member.name} is a link to {member.link}, which is not a file in the archive. "
        "Pack it with tar --dereference."
    )

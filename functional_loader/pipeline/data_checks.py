"""Refuses a state whose sources' files have been rewritten since it was saved.

The fingerprint covers only names and numbers of records. So each source of files also has a note,
`~data`, with the checksums of its files. A state that lacks the note goes on unchecked.

The note `~sizes` has every source's length, from which `adopt` tells that its data has grown.
"""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from functional_loader._util.hashing import digest
from functional_loader.errors import StateMismatch
from functional_loader.pipeline.plan import Entries
from functional_loader.pipeline.site import branch_of_stage, part_scope
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.sources import FromSource, FromStream
from functional_loader.sources.adapters.description import describe
from functional_loader.state import is_note

_CHECKSUM_SIZE = 3  # The number of files, and digests of their names and of their contents.

SIZES = "~sizes"
_DROPPED_BITS = 24  # What is left of a digest fits any JSON reader.


class Size(NamedTuple):
    """A source's records or a stream's parts, and a digest of its identity."""

    count: int  # type: ignore[assignment]
    identity: int

    @staticmethod
    def of(identity: list[object]) -> "Size":
        """From what the stage adds to the fingerprint, which begins with the count."""
        assert isinstance(identity[0], int)
        return Size(identity[0], digest(identity) >> _DROPPED_BITS)

    @staticmethod
    def key(branch: str) -> int:
        return digest(branch) >> _DROPPED_BITS


def sizes_in(carry: Entries) -> dict[int, Size]:
    """The note `~sizes`, by `Size.key` of each source's branch."""
    numbers = carry.get(SIZES, ())
    return {numbers[at]: Size(*numbers[at + 1 : at + 3]) for at in range(0, len(numbers) - 2, 3)}


def _sizes_note(sizes: dict[int, Size]) -> tuple[int, ...]:
    return tuple(number for key in sorted(sizes) for number in (key, *sizes[key]))


class DataChecks:
    """The notes of one pipeline's sources. A source's files are read once, when first needed."""

    def __init__(self, stages_by_id: Mapping[str, Stage]) -> None:
        self._sources = [
            SourceNotes(branch_of_stage(at), stage)
            for at, stage in stages_by_id.items()
            if isinstance(stage, FromSource | FromStream)
        ]

    def notes(self) -> Entries:
        """The notes for the data as it is now."""
        checksums = {source.name: source.note for source in self._sources if source.note}
        return checksums | {SIZES: _sizes_note(self._sizes)}

    @cached_property
    def _sizes(self) -> dict[int, Size]:
        return {Size.key(source.branch): source.size for source in self._sources}

    def check(self, carry: Entries) -> Entries:
        """Raises `StateMismatch` if a note differs. Returns the notes of a mix's new parts."""
        added = {}
        for source in self._sources:
            if source.name in carry:
                source.check(carry[source.name])
            elif source.is_in_new_part(carry) and source.note:
                added[source.name] = source.note
        if SIZES in carry:
            added[SIZES] = _sizes_note(self._sizes | sizes_in(carry))
        return added


class SourceNotes:
    """What the notes say of one source, as it is now."""

    def __init__(self, branch: str, stage: FromSource | FromStream) -> None:
        self._stage, self.branch = stage, branch
        self.name = f"~{branch}:data" if branch else "~data"

    @cached_property
    def note(self) -> tuple[int, ...]:
        if isinstance(self._stage, FromSource):
            return tuple(chain(*describe(self._stage.source).checksums()))
        return _stream_checksum(self._stage)

    @cached_property
    def size(self) -> Size:
        return Size.of(self._stage.identity())

    def is_in_new_part(self, carry: Entries) -> bool:
        part = part_scope(self.branch)
        return bool(part) and not any(name.endswith(part) for name in carry)

    def check(self, saved: tuple[int, ...]) -> None:
        if not differ(saved, self.note):
            return
        part = f" in the part {self.branch.lstrip('/')!r}" if self.branch else ""
        raise StateMismatch(
            f"The data of {self._stage!r}{part} has changed since the state was saved: a file was "
            "rewritten, or classes= gives other labels. Records could be repeated or lost. Restore "
            "the data, or go on from the same place with "
            "pipeline.adopt(state, inexact=True)."
        )


def _stream_checksum(stream: FromStream) -> tuple[int, ...]:
    """There is none unless the parts are files. A user's own `read` may take any other URL."""
    if stream.files is None and not stream.has_our_reader:
        return ()
    from functional_loader.storage import checksums

    if stream.files is None:
        return tuple(checksums.of_urls(stream.inputs) or ())
    return tuple(checksums.of_files(stream.files))


def is_data_note(name: str) -> bool:
    return name == "~data" or (is_note(name) and name.endswith(":data"))


def is_file_sizes_note(name: str) -> bool:
    """Whether it is a stream's note of the sizes of its files."""
    return is_note(name) and name.endswith("files")


def differ(saved: tuple[int, ...], present: tuple[int, ...]) -> bool:
    """Whether two notes show other contents for files of the same names.

    Files of other names may hold the same records, as a shard and its compressed form do.
    """
    then, now = _contents_by_names(saved), _contents_by_names(present)
    return any(then[names] != now[names] for names in then.keys() & now.keys())


def _contents_by_names(note: tuple[int, ...]) -> dict[tuple[int, ...], set[int]]:
    found: dict[tuple[int, ...], set[int]] = {}
    for at in range(0, len(note) - _CHECKSUM_SIZE + 1, _CHECKSUM_SIZE):
        found.setdefault(note[at : at + 2], set()).add(note[at + 2])
    return found

"""The readers of WebDataset archives: `Tar` by index, and `read_tar` as a stream.

The members that share a key are one sample. Nothing is ever extracted.
"""

import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.adapters.description import stream_reader
from functional_loader.sources.tar.members import BLOCK, Archive
from functional_loader.sources.tar.samples import COMPLETE, KEY, index_samples, stream_samples
from functional_loader.storage import local, recording
from functional_loader.storage.compression import decompressed, refuse_compressed
from functional_loader.storage.doubts import Doubt, allowed_for, refuse
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.file_source import FileSource, checked_indices
from functional_loader.storage.index_format import Index
from functional_loader.storage.indexes import index_of
from functional_loader.storage.listing import PathLike, Paths
from functional_loader.storage.locations import is_url
from functional_loader.storage.range_cache import DEFAULT_LIMIT
from functional_loader.storage.streaming import files_of_part

_MOST_PADDING = 21 * BLOCK  # tar ends with two empty blocks, and then fills a record of twenty.


class Tar(FileSource[dict[str, Any]]):
    """Uncompressed WebDataset archives. A record is `{"__key__": key, extension: bytes, ...}`.

    A member's key ends at the first dot of its base name; the rest, in lower case, is its
    extension. A sample's members may lie anywhere in its archive, and have up to 2 GiB each. The
    first use scans the archives, and caches what it finds. Compressed archives cannot be read by
    offset: use `fl.stream(paths, sources.read_tar)`.

    Members with no dot, hidden files and tools' folders such as `__MACOSX` are left out. Links to
    other members are followed. A sparse member, a link that leaves the archive, and two members for
    one field fail their sample alone. Archives that were joined by `cat` are read as one.
    """

    _SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz")

    def __init__(
        self,
        paths: Paths,
        *,
        fields: Sequence[str] | None = None,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        """Lists and indexes the archives.

        Args:
            paths: A file, a folder, a glob or a list of them; paths or URLs.
            fields: Read only the members with these extensions, such as `["json"]`. The records
                and their order stay the same, and a sample that lacks one comes without it.
            cache: A local folder that keeps what is read from an object store.
            cache_limit: The most bytes that `cache` holds.
        """
        super().__init__(paths, cache=cache, cache_limit=cache_limit)
        # Hosts that open a manifest must not scan, and its writer has made this check.
        if "old index" not in allowed_for(paths) and not recording.being_read():
            refuse(self._hidden_members(), paths)
        self._wanted = None if fields is None else self._checked_fields(fields)

    def _checked_fields(self, fields: Sequence[str]) -> set[str]:
        """The extensions as records spell them. Refuses one that no sample has."""
        names = [fields] if isinstance(fields, str) else fields
        wanted = {str(name).removeprefix(".").lower() for name in names} - {KEY}
        for name in sorted(wanted):
            # Within a note's strings, quotes are escaped. So this matches only an extension.
            if not re.search(b"[{,]%b:" % re.escape(json.dumps(name).encode()), self._notes.data):
                _, _, members = self._described([0])[0]
                has = f" The first has {list(members)}." if isinstance(members, dict) else ""
                raise SourceError(f"Tar's fields= names {name!r}, which no sample has.{has}")
        return wanted

    def _open(self, files: FileSet) -> Array:
        counts, note_sizes, self._rows, self._notes = index_of(files, "tar", _scan)
        self._note_starts = bounds_of(note_sizes)
        if len(self._rows) == 1:  # If the only sample is bad, there is nothing to go on with.
            _, members = json.loads(self._notes.tobytes())
            if isinstance(members, str):
                raise SourceError(f"{files.shown(int(counts.argmax()))}: {members}")
        return counts

    def _hidden_members(self) -> Iterator[Doubt]:
        """A doubt if an index from version 0.1 lacks members: `crc` fields, or dot-folders' files.

        Such an index looks like one from 0.2, and neither ends with `COMPLETE`. If it accounts for
        the whole archive, it is right. Otherwise it is compared with a new scan, which is cached.
        """
        notes = [self._notes[start:stop] for start, stop in pairwise(self._note_starts.tolist())]
        unmarked = [file for file, own in enumerate(notes) if own[-1:].tobytes() != COMPLETE]
        suspects = [file for file in unmarked if not self._accounts_for_every_block(file)]
        if not suspects:
            return
        with recording.using(None):
            scanned = index_of(self._files.only(suspects), "tar-rescanned", _scan)
        for file, size in zip(suspects, scanned.note_sizes.tolist(), strict=True):
            if size != len(notes[file]) + len(COMPLETE):
                yield Doubt(
                    "old index",
                    f"The stored index of {self._files.shown(file)} is from version 0.1, and "
                    "lacks some of its members. To read them all, delete the files tar-* in "
                    f"{local.cache_folder('indexes')}.",
                )
                return

    def _accounts_for_every_block(self, file: int) -> bool:
        """Whether the indexed members follow one another, and only padding follows them."""
        first, stop = self._layout.bounds[file : file + 2].tolist()
        samples = [members for _, _, members in self._described(range(first, stop))]
        if any(isinstance(members, str) for members in samples):
            return True  # Version 0.1 stored no errors.
        end = 0
        for start, size, _ in sorted(place for members in samples for place in members.values()):
            if start - BLOCK > end:
                return False
            end = start + size + -size % BLOCK
        size = self._files.size(file)
        if size - end > _MOST_PADDING:
            return False
        # A request for each remote archive would slow every start.
        return is_url(self._files.location(file)) or not any(self._files.read(file, end, size))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        described = self._described(indices)
        for file, _, members in described:
            if isinstance(members, str):
                raise SourceError(f"{self._files.shown(file)}: {members}")
        samples: list[dict[str, Any]] = [{KEY: key} for _, key, _ in described]
        fields, ranges = self._wanted_members(described)
        stored = iter(ranges.read())
        for row, extension, checksum in fields:
            if zlib.crc32(next(stored)) != checksum:
                file, key, _ = described[row]
                how = f"the header of {key}.{extension} differs"
                raise local.changed(self._files.location(file), how)
            samples[row][extension] = next(stored)
        return samples

    def _stored_ranges(self, indices: Sequence[int]) -> Iterator[StoredRanges]:
        sound = [each for each in self._described(indices) if not isinstance(each[2], str)]
        _, ranges = self._wanted_members(sound)
        yield ranges

    def _wanted_members(
        self, described: list[tuple[int, str, Any]]
    ) -> tuple[list[tuple[int, str, int]], StoredRanges]:
        """Each member's sample, extension and checksum; and the ranges of its header and data."""
        fields = []
        ranges: list[int] = []
        for row, (file, _, members) in enumerate(described):
            for extension, (start, size, checksum) in members.items():
                if self._wanted is None or extension in self._wanted:
                    fields.append((row, extension, checksum))
                    # The header reveals a rewritten archive. Its own range avoids copying the data.
                    ranges += file, start - BLOCK, start, file, start, start + size
        return fields, StoredRanges(self._files, *np.array(ranges, np.int64).reshape(-1, 3).T)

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


def _with_failures(path: PathLike) -> Iterator[dict[str, Any] | SourceError]:
    """What `fl.stream` calls for `read_tar`, since a generator that has raised cannot go on."""
    files = files_of_part(path, Tar._SUFFIXES)
    for file in range(len(files)):
        with decompressed(files, file) as stream:
            yield from stream_samples(Archive(stream, files.shown(file)), files.shown(file))


@stream_reader(Tar._SUFFIXES, _with_failures)
def read_tar(path: PathLike) -> Iterator[dict[str, Any]]:
    """Yields the samples of a WebDataset archive, for `fl.stream(paths, read_tar)`.

    The archive may be compressed with gzip, bzip2 or xz, or with zstd or lz4 if pyarrow is
    installed. It is read once, in order, so a sample's members must be adjacent and not links.
    """
    for sample in _with_failures(path):
        if isinstance(sample, SourceError):
            raise sample
        yield sample


def _scan(stream: io.BufferedReader, where: str, size: int) -> Index:
    refuse_compressed(stream.peek(16), where, "Tar", "read_tar")
    return index_samples(Archive(stream, where, size))

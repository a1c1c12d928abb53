"""WebDataset archives: the members that share a key are one sample. Nothing is ever extracted."""

import io
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader.errors import SourceError
from functional_loader.sources.formats.tar_members import BLOCK, Archive
from functional_loader.sources.formats.tar_samples import KEY, index_samples, stream_samples
from functional_loader.sources.storage import local
from functional_loader.sources.storage.compression import decompressed, refuse_compressed
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.index_files import Index
from functional_loader.sources.storage.indexes import index_of
from functional_loader.sources.storage.layout import FileSource, checked_indices
from functional_loader.sources.storage.listing import PathLike, list_files
from functional_loader.sources.storage.strings import bounds_of
from functional_loader.tensors import Array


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

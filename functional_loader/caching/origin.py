"""Notices that the code or the contents of the files that built a cache have been edited.

The recipe holds what is the same on every machine. `origin.json` holds what may differ for a
harmless reason too: bytecode changes with Python's version, and a file's time with a copy. So a
difference here is an error that gives a key, and `fl.cache(..., allow_change=key)` allows exactly
that difference. A cache without the file is checked by its recipe alone.
"""

import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from functional_loader._util.hashing import digest
from functional_loader.caching.dependencies import READER_DATA, Dependencies
from functional_loader.caching.format import from_json, to_json
from functional_loader.errors import PipelineError
from functional_loader.pipeline import Stage
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.writing import Folder

ORIGIN = "origin.json"

HASHED_BYTES = 2**28
"""How much of the source files is hashed, smallest file first. The rest is known by its time."""

_LEAST_COST = 2**14  # Opening a file takes about as long as reading this many bytes.
_MOST_NAMED = 3
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Origin(NamedTuple):
    """What `origin.json` holds.

    Attributes:
        python: The version of Python that built the cache.
        code: The digest of each function and variable, or "" for a variable that is not compared.
        files: Each file's size, its version and, if it was hashed, its SHA-256.
    """

    python: str
    code: dict[str, str]
    files: dict[str, tuple[int, str, str]]


class _File(NamedTuple):
    files: FileSet
    number: int

    def sha256(self) -> str:
        return hashlib.sha256(self.files.content(self.number)).hexdigest()


class Present:
    """The pipeline's code and files. Make it before any of the pipeline's functions has run.

    Args:
        stages: All of the pipeline's.
        stream_files: The files of its streams, which the stages do not show.
        has_grown: Whether the data is known to have more files or records than the origin.
    """

    def __init__(
        self, stages: Iterable[Stage], stream_files: Sequence[FileSet], has_grown: bool = False
    ) -> None:
        self._has_grown = has_grown
        # These two change no sample that was built without them.
        self._stages = [stage for stage in stages if stage.kind not in ("skip", "profile")]
        found = Dependencies(self._stages)
        self._code = found.digests
        file_sets = [*found.files, *stream_files]
        self._file_sets = [files.stored().uncached() for files in file_sets]
        self._files = {
            f"{number}/{files.name(file)}": _File(files, file)
            for number, files in enumerate(self._file_sets)
            for file in range(len(files))
        }

    def is_public(self) -> bool:
        """Whether anyone may read all the files, so that the cache need not be private."""
        return all(files.are_public() for files in self._file_sets)

    def origin(self) -> bytes:
        """The content of `origin.json`. Call it after the functions have run on some samples."""
        # A variable that running has changed is a counter, a memo or something loaded on demand.
        after = Dependencies(self._stages).digests
        code = {name: own if after.get(name) == own else "" for name, own in self._code.items()}
        code = dict.fromkeys(after, "") | code
        hashed = self._smallest()
        hashes = dict(zip(hashed, self._sha256(hashed), strict=True))
        files = {
            name: (*file.files.stat(file.number), hashes.get(name, ""))
            for name, file in self._files.items()
        }
        origin = Origin(_PYTHON, dict(sorted(code.items())), dict(sorted(files.items())))
        return to_json(origin._asdict())

    def check(self, folder: Folder, allow_change: str | bool, origin: str = ORIGIN) -> None:
        """Raises `PipelineError` for a difference from the origin that is not allowed."""
        if allow_change is True or not folder.exists(origin):
            return
        advice = "Delete it. Edits of code and of contents are then no longer noticed."
        where = folder.shown(origin)
        stored = Origin(**from_json(folder.read(origin), Origin._fields, where, advice))
        differences = dict([*self._other_files(stored), *self._other_code(stored)])
        key = f"{digest(sorted(differences.items())):016x}"[:10]
        if not differences or allow_change == key:
            return
        named = list(differences)[:_MOST_NAMED]
        if len(differences) > _MOST_NAMED:
            named.append(f"and {len(differences) - _MOST_NAMED:,} more")
        if stored.python != _PYTHON:
            named.append(f"it was built with Python {stored.python}, whose bytecode differs")
        raise PipelineError(
            f"The cache at {folder.shown()} may be stale: {'; '.join(named)}. If the samples would "
            "differ, give fl.cache another path, or delete that folder. If they would be the same, "
            f'accept the cache:\n\n    fl.cache(..., allow_change="{key}")'
        )

    def _other_code(self, stored: Origin) -> Iterator[tuple[str, str]]:
        """Each difference in words, with the present digest."""
        in_both = [name for name in self._code if name in stored.code]
        for name in [*in_both, *sorted(self._code.keys() ^ stored.code.keys())]:
            then, now = stored.code.get(name), self._code.get(name, "")
            if self._has_grown and name.startswith(READER_DATA):
                continue  # It covers the new files too. The old ones are compared one by one.
            if then not in ("", now):
                how = "has changed" if now else "is gone"
                yield f"{name} {how if then else 'is new'}", now

    def _other_files(self, stored: Origin) -> Iterator[tuple[str, str]]:
        """Each difference in words, with what stands for the file now."""
        for name in sorted(self._files.keys() ^ stored.files.keys()):
            if name in stored.files or not self._has_grown:
                yield f"{_shown(name)} is {'new' if name in self._files else 'gone'}", ""
        to_hash = []
        for name in sorted(self._files.keys() & stored.files.keys()):
            size, version, sha256 = stored.files[name]
            files, number = self._files[name]
            now = files.stat(number)
            if now == (size, version) and version:
                continue
            if now.size != size:
                yield f"{_shown(name)} has another size", str(now.size)
            elif sha256:
                to_hash.append(name)
            elif _portable(now.version) != _portable(version):
                how = "has another time or ETag, so it was edited or copied"
                yield f"{_shown(name)} {how}", _portable(now.version)
        for name, sha256 in zip(to_hash, self._sha256(to_hash), strict=True):
            if sha256 != stored.files[name][2]:
                yield f"the contents of {_shown(name)} have changed", sha256

    def _smallest(self) -> list[str]:
        sizes = {name: files.size(number) for name, (files, number) in self._files.items()}
        chosen, left = [], HASHED_BYTES
        for name in sorted(sizes, key=sizes.__getitem__):
            left -= max(sizes[name], _LEAST_COST)
            if left < 0:
                break
            chosen.append(name)
        return chosen

    def _sha256(self, names: list[str]) -> list[str]:
        return concurrently(_File.sha256, [self._files[name] for name in names])


def _portable(version: str) -> str:
    """A version without a local file's change time, which no copy can keep."""
    return re.sub(r"^(\d+):\d+$", r"\1", version)


def _shown(name: str) -> str:
    return name.partition("/")[2]

"""A folder that keeps byte ranges of remote files, within a size limit.

Any number of processes may share it. An entry is renamed into place and has a checksum, so after a
kill or a power cut it is at worst fetched again. If writing fails, reads go on without the cache.
The data may have needed credentials, so only an entry's owner may read it.

An epoch reads each range once, so the entry that was used least recently is the one that is needed
soonest. A full cache therefore keeps what it has, and hits as often as its share of the data. It
evicts only what is no longer used, which it tells by periods that a data set's misses measure:

- After a *round*, which is short, it evicts entries of other data sets that nobody read meanwhile.
- After a *generation*, which spans a whole epoch, it evicts the data set's own unused entries.
"""

import contextlib
import hashlib
import os
import re
import struct
import warnings
import zlib
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

from functional_loader._util.arguments import amount, refusal
from functional_loader._util.strings import encode
from functional_loader.errors import PipelineError
from functional_loader.storage import local, locks
from functional_loader.storage.locations import is_url, normalise

DEFAULT_LIMIT = 10 * 2**30
_FORMAT = "ranges-v1"
_ENTRY = re.compile(r"[0-9a-f]{40}(\..*)?")  # With the partial files of killed writers.
_PAGE = 4096
_DATASET_DIGITS = 16
_MISSES = struct.Struct("<6q")
_ROUNDS = 16  # In the size of the data set or of the cache, whichever is smaller.
_LONGEST_GENERATION = 16  # In sizes of the cache. A run may read a small subset of huge data.


@dataclass(frozen=True)
class RangeCache:
    """Bytes by key, in files under `folder` that take at most `limit` bytes in all.

    Attributes:
        dataset: The subfolder of the data set that is read through this object. See `of_dataset`.
        dataset_size: The bytes of all its files.
    """

    folder: str
    limit: int
    dataset: str = ""
    dataset_size: int = 0

    @staticmethod
    def optional(folder: str | os.PathLike[str] | None, limit: int) -> "RangeCache | None":
        """The cache that a reader's `cache` and `cache_limit` ask for."""
        if not 1 <= amount("cache_limit", limit) < 2**63:
            raise refusal("cache_limit", limit, "a positive number of bytes")
        if folder is None:
            return None
        if not isinstance(folder, str | os.PathLike) or is_url(normalise(folder)):
            raise PipelineError("cache must be the path of a local folder.")
        path = normalise(folder)
        try:
            os.makedirs(os.path.join(path, _FORMAT), exist_ok=True)
        except OSError as error:
            raise PipelineError(
                f"Cannot use {path} as a cache: {error.strerror}. Name a folder that you can write."
            ) from error
        return RangeCache(os.path.join(path, _FORMAT), int(limit))

    def of_dataset(self, root: str, size: int) -> "RangeCache":
        """The cache for the files under `root`, unless it is a data set's already."""
        if self.dataset:
            return self
        return replace(self, dataset=_digest(root)[:_DATASET_DIGITS], dataset_size=size)

    def get(self, key: str) -> bytes | None:
        """The entry's bytes, or None if it is missing or corrupt. Marks it as used."""
        path = self._path(key)
        _touch(self._own_folder)  # A data set is in use even while all its reads miss.
        data = _read(path)
        if data is None:
            data = self._adopt(key, path)
        if data is not None:
            _touch(path)
        return data

    def _adopt(self, key: str, path: str) -> bytes | None:
        """Reads an entry that lies in no data set's folder, and moves it to `path`."""
        unowned = replace(self, dataset="")._path(key)
        data = _read(unowned)
        if data is not None:
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(unowned, path)
        return data

    def put(self, key: str, data: bytes) -> None:
        """Stores an entry, if there is room or if unused entries can make room."""
        cost = _cost(len(data) + 4)
        if cost + _PAGE > self.limit:
            return
        try:
            with locks.locked(os.path.join(self.folder, "used")) as ledger:
                self._add(ledger, self._path(key), data, cost)
        except OSError as error:
            warnings.warn(
                f"Cannot write to the cache {self.folder}: {error.strerror}. Going on without it.",
                stacklevel=1,
            )

    def _add(self, ledger: IO[bytes], path: str, data: bytes, cost: int) -> None:
        """Writes an entry if it fits. `ledger` is the locked file that counts the bytes in use."""
        written = ledger.read(20)
        used = int(written) if written.isdigit() and int(written) <= self.limit else self._recount()
        if used + cost > self.limit:
            used = self._make_room(used, cost, len(data))
        fits = used + cost <= self.limit
        # Count first: a kill then leaves the count too high, and the limit still holds.
        ledger.seek(0)
        ledger.write(b"%020d" % (used + cost if fits else used))
        if fits:
            with local.writing(path, private=True) as file:
                file.write(_checksum(data))
                file.write(data)

    def _make_room(self, used: int, cost: int, size: int) -> int:
        """Counts a miss of `size` bytes, and evicts what is due. Returns the bytes then in use."""
        with locks.locked(os.path.join(self._own_folder, "misses")) as file:
            before = _Misses.parse(file.read())
            # A write gives the time by the clock that stamps the entries, which may be a server's.
            file.seek(0)
            file.write(before.encoded())
            now = os.fstat(file.fileno()).st_mtime_ns
            misses = before._replace(
                total=before.total + size, dataset_size=max(before.dataset_size, self.dataset_size)
            )
            if not before.total:
                misses = misses._replace(generation_time=now)
            if misses.total // self.limit > before.total // self.limit:
                used = self._recount()  # Kills and deleted files leave the count too high.

            round_size = min(misses.dataset_size, self.limit) // _ROUNDS
            if not misses.round_time or misses.total - misses.round_start >= round_size:
                wanted = max(cost, min(self.limit // 10, misses.dataset_size))
                freed = _remove_oldest(self._of_idle_datasets(misses.round_time), wanted)
                used -= freed
                if not freed:  # Otherwise what is left of them goes as soon as it is in the way.
                    misses = misses._replace(round_start=misses.total, round_time=now)

            generation_size = min(2 * misses.dataset_size, _LONGEST_GENERATION * self.limit)
            if misses.total - misses.generation_start >= generation_size:
                own = _entries(self._own_folder)
                unused = [entry for entry in own if entry.used_at < misses.generation_time]
                used -= _remove_oldest(unused, self.limit)
                misses = misses._replace(generation_start=misses.total, generation_time=now)
            file.seek(0)
            file.write(misses.encoded())
        return max(used, _PAGE)

    def _of_idle_datasets(self, since: int) -> list["_Entry"]:
        """The entries of no data set, and of the others that nobody has read `since` then."""
        entries = []
        with os.scandir(self.folder) as found:
            for folder in found:
                if folder.is_dir() and folder.name != self.dataset:
                    is_owned = len(folder.name) == _DATASET_DIGITS
                    if not is_owned or folder.stat().st_mtime_ns < since:
                        entries += _entries(folder.path)
        return entries

    def _recount(self) -> int:
        """The bytes in use, after evicting any that exceed a limit which has been lowered."""
        entries = _entries(self.folder)
        used = _PAGE + sum(entry.cost for entry in entries)
        return used - _remove_oldest(entries, used - self.limit)

    @property
    def _own_folder(self) -> str:
        return os.path.join(self.folder, self.dataset)

    def _path(self, key: str) -> str:
        digest = _digest(key)
        return os.path.join(self._own_folder, digest[:2], digest)


class _Misses(NamedTuple):
    """The bytes that a data set has missed while the cache was full, and its open periods.

    A period's start is what `total` was then, and its time is in nanoseconds.
    """

    total: int = 0
    dataset_size: int = 0
    """The largest that a reader has given, since several may read files under one root."""
    round_start: int = 0
    round_time: int = 0
    generation_start: int = 0
    generation_time: int = 0

    @staticmethod
    def parse(data: bytes) -> "_Misses":
        """A new or corrupt file counts from zero."""
        is_intact = len(data) == 4 + _MISSES.size and data[:4] == _checksum(data[4:])
        return _Misses(*_MISSES.unpack(data[4:])) if is_intact else _Misses()

    def encoded(self) -> bytes:
        data = _MISSES.pack(*self)
        return _checksum(data) + data


class _Entry(NamedTuple):
    used_at: int
    cost: int
    path: str


def _entries(top: str) -> list[_Entry]:
    entries = []
    for folder, _, names in os.walk(top):
        for name in filter(_ENTRY.fullmatch, names):
            with contextlib.suppress(FileNotFoundError):
                path = os.path.join(folder, name)
                found = os.stat(path)
                entries.append(_Entry(found.st_mtime_ns, _cost(found.st_size), path))
    return entries


def _remove_oldest(entries: list[_Entry], wanted: int) -> int:
    """Removes the least recently used entries until `wanted` bytes are freed. Returns how many."""
    freed = 0
    for entry in sorted(entries):
        if freed >= wanted:
            break
        with contextlib.suppress(FileNotFoundError):
            os.unlink(entry.path)
            freed += entry.cost
    return freed


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            checksum, data = file.read(4), file.readall()
    except OSError:
        return None
    return data if checksum == _checksum(data) else None


def _touch(path: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _digest(text: str) -> str:
    return hashlib.sha256(encode(text)).hexdigest()[:40]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _cost(size: int) -> int:
    """The disk space that a file of this size takes: a whole number of pages."""
    return -(-size // _PAGE) * _PAGE

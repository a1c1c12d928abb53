"""A folder that keeps byte ranges of remote files, within a size limit.

Any number of processes may share it. An entry is renamed into place and has a checksum, so after a
kill or a power cut it is at worst fetched again. If writing fails, reads go on without the cache.
The data may have needed credentials, so only an entry's owner may read it.
"""

import contextlib
import hashlib
import os
import re
import warnings
import zlib
from dataclasses import dataclass
from typing import IO

from functional_loader._util.arguments import amount, refusal
from functional_loader._util.strings import encode
from functional_loader.errors import PipelineError
from functional_loader.storage import local, locks
from functional_loader.storage.locations import is_url, normalise

DEFAULT_LIMIT = 10 * 2**30
_FORMAT = "ranges-v1"
_ENTRY = re.compile(r"[0-9a-f]{40}(\..*)?")  # With the partial files of killed writers.
_PAGE = 4096


@dataclass(frozen=True)
class RangeCache:
    """Bytes by key, in files under `folder` that take at most `limit` bytes in all."""

    folder: str
    limit: int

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

    def get(self, key: str) -> bytes | None:
        """The entry's bytes, or None if it is missing or corrupt. Marks it as recently used."""
        path = self._path(key)
        try:
            with open(path, "rb", buffering=0) as file:
                checksum, data = file.read(4), file.readall()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data if checksum == _checksum(data) else None

    def put(self, key: str, data: bytes) -> None:
        """Stores an entry, unless it alone would exceed the limit."""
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
        """Writes an entry. `ledger` is the locked file that counts the bytes in use."""
        written = ledger.read(20)
        used = int(written) if written.isdigit() else self.limit
        if used + cost > self.limit:
            used = self._evict(min(self.limit - cost, self.limit * 9 // 10))
        # Count first: a kill then leaves the count too high, and the limit still holds.
        ledger.seek(0)
        ledger.write(b"%020d" % (used + cost))
        with local.writing(path, private=True) as file:
            file.write(_checksum(data))
            file.write(data)

    def _evict(self, target: int) -> int:
        """Removes the least recently used entries down to `target` bytes; returns what is left."""
        entries = []
        for folder, _, names in os.walk(self.folder):
            for name in filter(_ENTRY.fullmatch, names):
                with contextlib.suppress(FileNotFoundError):
                    path = os.path.join(folder, name)
                    found = os.stat(path)
                    entries.append((found.st_mtime_ns, _cost(found.st_size), path))
        used = _PAGE + sum(cost for _, cost, _ in entries)
        for _, cost, path in sorted(entries):
            if used <= target:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            used -= cost
        return used

    def _path(self, key: str) -> str:
        digest = hashlib.sha256(encode(key)).hexdigest()[:40]
        return os.path.join(self.folder, digest[:2], digest)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _cost(size: int) -> int:
    """The disk space that a file of this size takes: a whole number of pages."""
    return -(-size // _PAGE) * _PAGE

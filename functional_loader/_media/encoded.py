"""An encoded video or sound, in memory, on disk or in an object store, read by range.

A bad file is an `OSError` with no errno, which marks it as the record's fault. A failure of the
storage stays a `SourceError`, whatever error the decoder then reports.
"""

import contextlib
import hashlib
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from functional_loader._util import lfs
from functional_loader.errors import SourceError
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import one_file
from functional_loader.storage.locations import normalise

MAX_BYTES = 2**32  # Of one result. Fixed, so that every machine refuses the same records.
_FIRST_READ, _LONGEST_READ = 2**16, 2**23


class InMemory(NamedTuple):
    """Encoded bytes."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def key(self) -> Hashable:
        return hashlib.sha256(self.data).digest()

    def read(self, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
        return [self.data[start:stop] for start, stop in zip(starts, stops, strict=True)]


class InFile(NamedTuple):
    """One file of a set, on a disk or in an object store."""

    files: FileSet
    file: int

    @property
    def size(self) -> int:
        return self.files.size(self.file)

    def key(self) -> Hashable:
        return self.files.location(self.file), self.files.stat(self.file)

    def read(self, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
        return self.files.read_ranges([self.file] * len(starts), starts, stops)


class InStream(NamedTuple):
    """An open binary file."""

    stream: IO[bytes]
    size: int

    def read(self, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
        def one(start: int, stop: int) -> bytes:
            self.stream.seek(start)
            return self.stream.read(stop - start)

        return list(map(one, starts, stops))


Encoded = InMemory | InFile | InStream


def as_encoded(data: Any) -> InMemory | InFile:
    """Takes bytes, a path, a URL, or a dict of "bytes" and "path" as Hugging Face stores them."""
    if isinstance(data, Mapping) and data and data.keys() <= {"bytes", "path"}:
        data = data.get("path") if data.get("bytes") is None else data["bytes"]
    if isinstance(data, str | os.PathLike):
        return InFile(one_file(normalise(data)), 0)
    is_buffer = isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype == np.uint8
    if is_buffer or isinstance(data, bytes | bytearray | memoryview):
        return InMemory(bytes(data))
    raise TypeError(
        f"expected encoded bytes, a path or a URL, not {type(data).__name__}. For one field of a "
        'sample pass field=, as in field="data". A column of a Hugging Face data set must be '
        "cast with decode=False."
    )


def corrupt(kind: str, detail: object) -> OSError:
    return OSError(f"{kind} file is corrupt: {detail}. Copy or download it again.")


def check_fits(kind: str, what: str, size: int, advice: str) -> None:
    """Refuses a result before any memory is set aside for it."""
    if size > MAX_BYTES:
        raise OSError(
            f"{kind} is too large: {what} take {size:,} bytes, which is over the limit of "
            f"{MAX_BYTES:,}. {advice}"
        )


class File:
    """A binary file for a decoder's callbacks, which cannot pass an exception on.

    It holds no descriptor. Reads in sequence fetch ever larger ranges, and a jump a small one.

    Attributes:
        blank: The positions that read as zeros, without being fetched.
        failure: What a read raised. The decoder saw the file end there.
    """

    def __init__(self, encoded: Encoded) -> None:
        self._encoded, self.size = encoded, encoded.size
        self._position = self._start = 0
        self._held = encoded.data if isinstance(encoded, InMemory) else b""
        self.blank = range(0)
        self.failure: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        start, stop = self._position, min(self._position + count, self.size)
        if start >= stop or self.failure:
            return b""
        if start in self.blank:
            self._position = min(stop, self.blank.stop)
            return bytes(self._position - start)
        if not self._start <= start <= stop <= self._start + len(self._held):
            try:
                self._fetch(start, stop)
            except BaseException as error:
                self.failure = error
                return b""
        self._position = stop
        return self._held[start - self._start : stop - self._start]

    def read_at(self, start: int, count: int) -> bytes:
        """Up to `count` bytes. The position stays where it was."""
        position, self._position = self._position, start
        data = self.read(count)
        self._position = position
        return data

    def _fetch(self, start: int, stop: int) -> None:
        """Holds at least this range, and prefetches more if it follows the last one."""
        end = self._start + len(self._held)
        follows = self._start <= start <= end
        kept = self._held[start - self._start :] if follows else b""
        ahead = max(_FIRST_READ, min(2 * len(self._held), _LONGEST_READ) if follows else 0)
        stop = min(max(stop, start + ahead), self.size)
        self._held, self._start = kept + self._encoded.read([start + len(kept)], [stop])[0], start


@contextlib.contextmanager
def opened(encoded: Encoded, kind: str) -> Iterator[File]:
    """The file. If a read of it failed, that failure is raised in place of any other outcome."""
    if not encoded.size:
        raise OSError(f"{kind} file is empty. Copy or download it again.")
    if isinstance(encoded, InMemory) and lfs.is_pointer(encoded.data):
        raise OSError(f"{kind} file {lfs.ADVICE}")
    file = File(encoded)
    try:
        yield file
    finally:
        if file.failure:
            raise file.failure


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """Turns the error of a bad file into a source's, which says which file it is."""
    try:
        yield
    except OSError as error:
        raise SourceError(f"{what}: {error}") from error

"""Reads remote files from start to end, in chunks that are prefetched on several connections.

A `Prefetcher` serves one stream. It knows the open files and those that come next, and keeps
requests in flight for both, within a limit on bytes. It has no thread of its own: it sends requests
only when the reader finishes a chunk or opens a file. A prefetch is one attempt. If that fails, the
reader retries when it gets there, so errors come in order and an idle stream retries nothing.
"""

import contextlib
import functools
import io
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import IO, Any

from functional_loader._util import lfs
from functional_loader.errors import SourceError
from functional_loader.storage import fetching, io_threads, recording, remote
from functional_loader.storage.fetching import Request
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.globs import is_glob
from functional_loader.storage.listing import PathLike, list_files
from functional_loader.storage.locations import Stat, is_url, shown

_MOST_BYTES = 2**27
"""What one stream holds at most. Half of it in flight gives 800 MB/s at a latency of 30 ms."""

_MOST_REQUESTS = io_threads.CONCURRENCY
_FIRST_REQUESTS = 4
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**16, 2**22
_NOTHING = memoryview(b"")

_current: ContextVar["Prefetcher | None"] = ContextVar("prefetcher", default=None)


def files_of_part(path: PathLike, suffixes: Sequence[str]) -> FileSet:
    """The files that a stream's part names. A file that the stream expects needs no request."""
    prefetcher = _current.get()
    if prefetcher and isinstance(path, str) and (stat := prefetcher.stat(path)):
        return FileSet(shown(path).rpartition("/")[0] + "/", [path], [stat], None)
    return list_files(path, suffixes)


def open_in_order(files: FileSet, file: int) -> io.BufferedReader:
    """A reader of the whole file, which cannot seek if it is remote. The caller must close it."""
    url = files.location(file)
    if not is_url(url):
        return io.BufferedReader(files.open(file), 2**16)
    if files.cache or recording.being_read() or recording.being_written():
        # These store each range, so the ranges must not depend on a limit or on other files.
        return io.BufferedReader(files.open(file), remote.LONGEST_REQUEST)
    prefetcher = _current.get() or Prefetcher(slots=1)
    # Reads that are longer than this small buffer are copied straight from the chunks.
    return io.BufferedReader(prefetcher.open(url, files.stat(file)), 2**15)


class _Download:
    """The requests for one file that the reader has yet to take.

    Attributes:
        stat: The file's size and version, or None until they are known.
        asked: The request for those, if one has been sent.
        chunks: Each request with its first attempt, in the file's order.
        position: The first byte that the reader has not been given.
        in_hand: The bytes of the chunk that the reader is in.
    """

    def __init__(self, url: str, stat: Stat | None) -> None:
        self.url, self.stat = url, stat
        self.asked: Future[Stat] | None = None
        self.chunks: deque[tuple[Request, Future[memoryview]]] = deque()
        self.position = self.in_hand = 0

    @property
    def requested(self) -> int:
        """The first byte that has not been requested."""
        return self.chunks[-1][0].stop if self.chunks else self.position

    def next_request(self, chunk_size: int) -> Request | None:
        start = self.requested
        if self.stat is None or start >= self.stat.size:
            return None
        return Request(self.url, self.stat, start, min(start + chunk_size, self.stat.size))

    def learn_stat(self, wait: bool) -> None:
        """Takes the answer to `asked`. Anything but a file with content is left to `list_files`."""
        if self.stat is None and self.asked and (wait or self.asked.done()):
            found = None if self.asked.exception() else self.asked.result()
            self.stat = found if found and found.size else None

    def repeat_failed(self) -> None:
        """Prefetches again the chunks whose attempts have failed."""
        for number, (request, attempt) in enumerate(list(self.chunks)):
            if attempt.done() and attempt.exception():
                self.chunks[number] = request, fetching.prefetch(request)

    def cancel(self) -> None:
        """Drops the prefetched chunks, and withdraws the requests that have not been sent."""
        chunks, self.chunks = self.chunks, deque()
        for _, attempt in chunks:
            attempt.cancel()
        if self.asked and self.asked.cancel():
            self.asked = None


class Prefetcher:
    """Prefetches for one stream. One thread uses it at a time.

    It begins with a few requests, and allows two more for each chunk that is read. So a stream that
    is only sampled, or is soon rewound, wastes little.

    Args:
        slots: How many files are read in turn.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._open: list[_Download] = []
        self._expected: dict[str, _Download] = {}
        self._is_ours = False  # Whether the stream's `read` takes its parts through this module.
        self._has_ranges = True
        self._depth = _FIRST_REQUESTS
        self._taken = 0  # The chunks that were taken since requests were last sent.
        self.set_limit(_MOST_BYTES)

    def set_limit(self, limit: int) -> None:
        """Sets the most bytes to hold or have in flight. Each open file may always hold a chunk."""
        self._limit = min(limit, _MOST_BYTES)
        for_each_file = self._limit // self._slots
        self._chunk_size = min(max(for_each_file // 4, _SMALLEST_CHUNK), _LARGEST_CHUNK)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Within the block, the files that this thread opens are prefetched by this object."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def horizon(self) -> int:
        """How many of the next files it can use, beyond the one that is being opened."""
        return max(self._depth, min(self._slots, _MOST_REQUESTS))

    def expect(self, urls: Iterable[str], stats: Iterable[Stat | None]) -> None:
        """Names the URLs that will be opened next, in order, with what a listing said of each.

        Nothing is requested for them until one has been opened here, since a user's `read` may
        take its URLs to another library.
        """
        earlier, self._expected = self._expected, {}
        for url, stat in zip(urls, stats, strict=True):
            if url not in self._expected and is_url(url):
                self._expected[url] = earlier.pop(url) if url in earlier else _Download(url, stat)
        for download in earlier.values():
            download.cancel()

    def pause(self) -> None:
        """Drops all that is prefetched. Reading may go on afterwards."""
        self._depth = _FIRST_REQUESTS
        for download in [*self._open, *self._expected.values()]:
            download.cancel()

    def stat(self, url: str) -> Stat | None:
        """The size and version of an expected file, if they are known or have been requested."""
        download = self._expected.get(url)
        if download is None:
            return None
        download.learn_stat(wait=True)
        return download.stat

    def open(self, url: str, stat: Stat) -> io.RawIOBase:
        download = self._expected.pop(url, None)
        self._is_ours |= download is not None
        if download and download.stat != stat:
            download.cancel()
            download = None
        download = download or _Download(url, stat)
        self._open.append(download)
        return _ChunkedFile(self, download, stat)

    def close(self, download: _Download) -> None:
        download.cancel()
        self._open.remove(download)

    def next_chunk(self, download: _Download) -> memoryview:
        """An open file's next bytes, or none at its end. The reader is done with the last ones."""
        if download.in_hand:
            self._depth = min(self._depth + 2, _MOST_REQUESTS)
        download.in_hand = 0
        request, attempt = download.next_request(self._chunk_size), None
        if download.chunks:
            request, attempt = download.chunks.popleft()
        if request is None:
            return _NOTHING
        download.position, download.in_hand = request.stop, request.stop - request.start
        self._taken += 1
        # Looking through all files costs more than reading a tiny one, so those share a look.
        is_tiny = download.in_hand < self._chunk_size // 8
        try:
            if attempt is None or not is_tiny or self._taken > self._depth // 8:
                self._send_requests()
            data = fetching.fetch(request, attempt)
        except BaseException:
            download.cancel()
            download.position = request.start  # Another read must not pass over these bytes.
            raise
        if attempt and attempt.exception():
            # After an outage the others have failed too, and would be retried one at a time.
            for each in [*self._open, *self._expected.values()]:
                each.repeat_failed()
        return data

    def do_without_ranges(self) -> None:
        """From now on, prefetches only the files that fit in one request."""
        self._has_ranges = False
        self.pause()

    def _send_requests(self) -> None:
        """Gives each file an equal share of the requests: open ones first, then the next ones."""
        self._taken = 0
        downloads = sorted(self._open, key=lambda download: len(download.chunks))
        if self._is_ours:
            downloads += self._expected.values()
        room = self._limit - sum(d.in_hand + d.requested - d.position for d in downloads)
        depth = self.horizon
        requests = depth - sum(len(download.chunks) for download in downloads)
        # The chunk that each reader is in takes room too.
        share = max(min(depth, self._limit // self._chunk_size - self._slots) // self._slots, 1)
        for download in itertools.islice(downloads, len(self._open) + depth):
            if download.stat is None:
                self._ask_for_stat(download)
            while requests > 0 and len(download.chunks) < share:
                request = download.next_request(self._chunk_size)
                if request is None or not (self._has_ranges or request.is_whole()):
                    break
                room -= request.stop - request.start
                if room < 0:
                    return
                download.chunks.append((request, fetching.prefetch(request)))
                requests -= 1

    def _ask_for_stat(self, download: _Download) -> None:
        url = download.url
        if download.asked is None and not (is_glob(shown(url)) or "{" in url or url.endswith("/")):
            download.asked = io_threads.start(functools.partial(fetching.stat, url))
        download.learn_stat(wait=False)


class _ChunkedFile(io.RawIOBase):
    """An open remote file, read in order."""

    def __init__(self, prefetcher: Prefetcher, download: _Download, stat: Stat) -> None:
        self._prefetcher, self._download, self._stat = prefetcher, download, stat
        self._unread = _NOTHING
        self._copy: IO[bytes] | None = None  # The whole file, if its server has no ranges.
        self._is_at_start = True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        if not self._unread:
            self._unread = _NOTHING  # Frees the last chunk, which even an empty view would keep.
            self._unread = self._first_chunk() if self._is_at_start else self._next_chunk()
        data = self._unread[: len(buffer)]
        count = len(data)
        buffer[:count] = data
        self._unread = self._unread[count:]
        return count

    def close(self) -> None:
        if not self.closed:
            self._prefetcher.close(self._download)
            self._unread = _NOTHING
            if self._copy:
                self._copy.close()
        super().close()

    def _next_chunk(self) -> memoryview:
        if self._copy:
            return memoryview(self._copy.read(_SMALLEST_CHUNK))
        return self._prefetcher.next_chunk(self._download)

    def _first_chunk(self) -> memoryview:
        url, stat = self._download.url, self._stat
        try:
            data = self._next_chunk()
        except SourceError as error:
            if not fetching.lacks_ranges(error):
                raise
            # A stream reads the whole file anyway, so it can do without ranges.
            self._prefetcher.do_without_ranges()
            if stat.size > remote.LONGEST_REQUEST:
                self._copy = remote.downloaded(url, stat)
                self._copy.seek(0)
            else:
                self._copy = io.BytesIO(fetching.fetch(Request(url, stat, 0, stat.size)))
            data = self._next_chunk()
        if stat.size <= lfs.LARGEST_POINTER and lfs.is_pointer(bytes(data)):
            raise SourceError(f"{shown(url)} {lfs.ADVICE}")
        self._is_at_start = False
        return data

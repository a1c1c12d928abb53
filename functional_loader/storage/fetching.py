"""Fetches one range of a remote file, and checks its place, its length and its version.

A reply that breaks off is thrown away and asked for again, never resumed.
"""

import errno
import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import IO, TYPE_CHECKING, NamedTuple, TypeAlias

from functional_loader.errors import LoaderError, SourceError
from functional_loader.storage import buckets, http, io_threads, local, retry
from functional_loader.storage.buckets import NO_RANGE
from functional_loader.storage.locations import (
    Stat,
    has_odd_key,
    is_http,
    split_bucket,
    unsigned,
    versions_of,
)
from functional_loader.storage.retry import Failure

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult, ObjectMeta

_Receive: TypeAlias = Callable[["GetResult"], memoryview]
_LEAST_CHUNK = 2**17
_WRITTEN = memoryview(b"")  # Stands for a reply that has been checked and passed on already.


class Request(NamedTuple):
    """Bytes `start` to `stop` of a file, which must still have the size and version in `stat`."""

    url: str
    stat: Stat
    start: int
    stop: int

    def key(self) -> str:
        """What the range cache and manifests store these bytes under."""
        return repr((unsigned(self.url), *self.stat, self.start, self.stop))

    def is_whole(self) -> bool:
        return self.stop - self.start == self.stat.size


def stat(url: str) -> Stat:
    """A remote file's size and version."""
    if _is_on_web(url):
        return retry.outlast(url, lambda: http.stat(_web_url(url)))
    return stat_of(buckets.call(url, lambda store, key: store.head(key)))


def stat_of(meta: "ObjectMeta") -> Stat:
    return Stat.of(meta["size"], _versions(meta))


def fetch(request: Request, prefetched: Future[memoryview] | None = None) -> memoryview:
    """The request's bytes. Transient failures are retried. `prefetched` is the first attempt."""
    first = [prefetched] if prefetched else []

    def attempt() -> memoryview:
        return first.pop().result() if first else _fetch_once(request)

    return retry.outlast(request.url, attempt, listed=True)


def fetch_all(requests: Sequence[Request]) -> list[memoryview]:
    """`fetch` of each request, concurrently.

    Finding a bucket's client reads the whole environment, and code runs slowly on a thread that has
    just woken. So all that can be is done beforehand, on the calling thread.
    """
    if len(requests) < 2:
        return list(map(fetch, requests))
    stores: dict[str, buckets.Store] = {}
    actions: list[Callable[[], memoryview]] = []
    for request in requests:
        if _is_on_web(request.url):
            actions.append(functools.partial(fetch, request))
            continue
        bucket, key = split_bucket(request.url)
        if bucket not in stores:
            stores[bucket] = buckets.shared_store(request.url)
        actions.append(functools.partial(_fetch_from, request, stores[bucket], key))
    return io_threads.concurrently(operator.call, actions)


def _fetch_from(request: Request, store: buckets.Store, key: str) -> memoryview:
    """`fetch`, whose first attempt uses this client."""
    try:
        data = _get(request, _whole_body, store, key)
        _check_length(len(data), request.stop - request.start)
        return data
    except (LoaderError, MemoryError):
        raise
    except Exception as error:
        failure = error if isinstance(error, Failure) else buckets.diagnose(request.url, error)
    if failure.code == NO_RANGE:
        attempt = functools.partial(_fetch_once, request, _by_header)
        return retry.outlast(request.url, attempt, listed=True)
    if failure.code == errno.ERANGE:
        raise _ends_early(request)
    failed: Future[memoryview] = Future()
    failed.set_exception(failure)
    return fetch(request, failed)


def prefetch(request: Request) -> Future[memoryview]:
    """Starts one attempt in the background. Pass it to `fetch` when the bytes are needed."""
    return io_threads.start(functools.partial(_fetch_once, request))


def fetch_into(request: Request, write: Callable[[int, memoryview], None]) -> None:
    """As `fetch`, but calls `write(offset, data)`: for a bucket, as each part of the reply arrives.

    A retry writes all the bytes again. None lies outside the request's range.
    """
    size = request.stop - request.start

    def receive(reply: "GetResult") -> memoryview:
        filled = 0
        for chunk in reply.stream(_LEAST_CHUNK):
            data = memoryview(chunk)
            if filled + len(data) <= size:
                write(filled, data)
            filled += len(data)
        _check_length(filled, size)
        return _WRITTEN

    def attempt() -> None:
        data = _fetch_once(request, functools.partial(_from_bucket, receive=receive))
        if data is not _WRITTEN:
            write(0, data)

    retry.outlast(request.url, attempt, listed=True)


def _whole_body(reply: "GetResult") -> memoryview:
    return memoryview(reply.bytes())


def download(url: str, listed: Stat, file: IO[bytes]) -> None:
    """Writes a whole file from a web server to `file`, with little memory and no range request."""

    def once() -> None:
        file.seek(0)
        with http.get(url) as reply:
            _check_file(url, listed, reply.size, reply.versions)
            while data := reply.read(2**20):
                file.write(data)
        _check_length(file.tell(), listed.size)

    retry.outlast(url, once, listed=True)


def lacks_ranges(error: SourceError) -> bool:
    """Whether the read failed because the server ignores range requests."""
    return isinstance(error.__cause__, OSError) and error.__cause__.errno == NO_RANGE


def _from_bucket(request: Request, receive: _Receive = _whole_body) -> memoryview:
    try:
        return buckets.attempt(request.url, functools.partial(_get, request, receive))
    except Failure as failure:
        if failure.code != NO_RANGE:
            raise
    return _by_header(request)


def _by_header(request: Request) -> memoryview:
    """For servers, rclone's S3 among them, that send the right bytes with status 200.

    obstore refuses such a reply, unless the client sends the range as a header of its own.
    """
    header = {"Range": f"bytes={request.start}-{request.stop - 1}"}
    return buckets.attempt(request.url, functools.partial(_get_by_header, request), headers=header)


def _fetch_once(
    request: Request, from_bucket: Callable[[Request], memoryview] = _from_bucket
) -> memoryview:
    try:
        data = _from_web(request) if _is_on_web(request.url) else from_bucket(request)
    except Failure as failure:
        if failure.code == errno.ERANGE:
            raise _ends_early(request) from None
        raise
    if data is not _WRITTEN:
        _check_length(len(data), request.stop - request.start)
    return data


def _from_web(request: Request) -> memoryview:
    url, listed, start, stop = request
    with http.get(_web_url(url), None if request.is_whole() else (start, stop)) as reply:
        _check_file(url, listed, reply.size, reply.versions)
        if (reply.start, reply.stop or listed.size) == (start, stop):
            return memoryview(reply.read())
        if (reply.start, reply.stop or listed.size) == (0, listed.size):
            raise _no_ranges()
    raise Failure(retry.WRONG_REPLY, "the server sent other bytes than those asked for")


def _get(request: Request, receive: _Receive, store: buckets.Store, key: str) -> memoryview:
    """obstore checks that the reply's range is the one asked for."""
    options: GetOptions = {} if request.is_whole() else {"range": (request.start, request.stop)}
    reply = store.get(key, options=options)
    meta = reply.meta
    _check_file(request.url, request.stat, meta["size"], _versions(meta))
    return receive(reply)


def _get_by_header(request: Request, store: buckets.Store, key: str) -> memoryview:
    reply = store.get(key)
    _check_file(request.url, request.stat, None, _versions(reply.meta))
    if reply.meta["size"] == request.stat.size:
        raise _no_ranges()
    return memoryview(reply.bytes())


def _check_file(url: str, listed: Stat, size: int | None, versions: list[str]) -> None:
    """Compares what a reply says about its file with what was listed."""
    if size is not None:
        local.check_size(url, listed.size, size)
    # A proxy may mark a tag as weak, by W/ before it, though the file is the same.
    kind, _, expected = listed.version.replace('W/"', "").partition(" ")
    for version in versions:
        if version.startswith(f"{kind} ") and version.replace('W/"', "") != f"{kind} {expected}":
            raise local.changed(url, "its ETag differs" if kind == "tag" else "its time differs")


def _check_length(found: int, expected: int) -> None:
    if found != expected:
        raise Failure(retry.WRONG_REPLY, f"the server sent {found} bytes instead of {expected}")


def _ends_early(request: Request) -> SourceError:
    return local.changed(request.url, f"it now ends before byte {request.start}")


def _no_ranges() -> Failure:
    advice = "Download the file, or use another server."
    return Failure(NO_RANGE, "the server does not support range requests", advice)


def _versions(meta: "ObjectMeta") -> list[str]:
    return versions_of(meta["e_tag"], meta["last_modified"].timestamp())


def _is_on_web(url: str) -> bool:
    """Whether urllib3 fetches it. A key that obstore refuses is read through a signed URL."""
    return is_http(url) or has_odd_key(url)


def _web_url(url: str) -> str:
    return url if is_http(url) else buckets.signed(url)

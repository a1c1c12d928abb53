"""Files in object stores and on web servers: sizes, listings and concurrent ranged reads.

Neighbouring ranges share a request, and a long range is split among several.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

from functional_loader.errors import SourceError
from functional_loader.sources.storage import clients, fetching, recording
from functional_loader.sources.storage.bucket_listing import walk as walk
from functional_loader.sources.storage.cache import RangeCache
from functional_loader.sources.storage.fetching import (
    Request,
    download,
    fetch,
    lacks_ranges,
)
from functional_loader.sources.storage.locations import Stat, has_odd_key, unsigned
from functional_loader.sources.storage.pool import concurrently as concurrently

PIECE = 2**23
_GAP = 2**14


def stat(url: str) -> Stat:
    if stored := recording.recall("stat", unsigned(url)):
        return Stat(*json.loads(stored))
    found = fetching.stat(url)
    if found.version:  # Without one, no read could tell that the recorded answer is out of date.
        recording.record("stat", unsigned(url), json.dumps(found).encode())
    return found


def is_file(url: str) -> bool:
    """False for a missing object, and for the empty one that some tools make of a folder."""
    if recording.recall("absent", unsigned(url)) is not None:
        return False
    try:
        return stat(url).size > 0 or has_odd_key(url) or not clients.call(url, _has_children)
    except SourceError as error:
        # Credentials that may only read "data/*" get 403, not 404, for the object "data".
        if isinstance(error.__cause__, FileNotFoundError | PermissionError):
            recording.record("absent", unsigned(url), b"")
            return False
        raise


def _has_children(store: clients.Store, key: str) -> bool:
    return any(meta["path"] != key for meta in next(iter(store.list(key, chunk_size=2)), ()))


def read_ranges(requests: Sequence[Request], cache: RangeCache | None) -> list[bytes]:
    """The bytes of each request. A manifest keeps those that opening a source reads."""
    if not recording.being_read() and not recording.being_written():
        return _read_ranges(requests, cache)
    found = {request: recording.recall("range", request.key()) for request in requests}
    missing = [request for request, data in found.items() if data is None]
    for request, data in zip(missing, _read_ranges(missing, cache), strict=True):
        found[request] = data
        if request.stat.version:
            recording.record("range", request.key(), data)
    return [found[request] or b"" for request in requests]


def _read_ranges(requests: Sequence[Request], cache: RangeCache | None) -> list[bytes]:
    results = {request: b"" for request in requests if request.start == request.stop}
    wanted = sorted(set(requests) - set(results))
    # Without a version, nothing would tell a cached range from that of a changed file.
    keys = {request: request.key() for request in wanted if cache and request.stat.version}
    for request, key in keys.items():
        if cache and (kept := cache.get(key)) and len(kept) == request.stop - request.start:
            results[request] = kept
    spans = _spans([request for request in wanted if request not in results])
    for (span, members), data in zip(spans, _fetch([span for span, _ in spans]), strict=True):
        for request in members:
            results[request] = bytes(data[request.start - span.start : request.stop - span.start])
            if cache and request in keys:
                cache.put(keys[request], results[request])
    return [results[request] for request in requests]


def downloaded(url: str, listed: Stat) -> IO[bytes]:
    """A temporary copy of a file whose web server has no ranges."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        download(url, listed, file)
        stack.pop_all()
    return file


def _fetch(spans: list[Request]) -> Iterator[memoryview]:
    pieces = [_pieces(span) for span in spans]
    try:
        fetched = iter(concurrently(fetch, [piece for some in pieces for piece in some]))
    except SourceError as error:
        if not lacks_ranges(error) or not all(span.is_whole() for span in spans):
            raise
        yield from concurrently(fetch, spans)
        return
    for some in pieces:
        parts = [next(fetched) for _ in some]
        yield parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _spans(requests: list[Request]) -> list[tuple[Request, list[Request]]]:
    """Joins sorted requests that nearly touch. Gives each joint request with its members."""
    spans: list[tuple[Request, list[Request]]] = []
    for request in requests:
        if (
            spans
            and (last := spans[-1][0])[:2] == request[:2]
            and request.start <= last.stop + _GAP
        ):
            spans[-1] = last._replace(stop=max(last.stop, request.stop)), spans[-1][1]
        else:
            spans.append((request, []))
        spans[-1][1].append(request)
    return spans


def _pieces(span: Request) -> list[Request]:
    starts = range(span.start, span.stop, PIECE)
    return [span._replace(start=start, stop=min(start + PIECE, span.stop)) for start in starts]

"""Files in object stores and on web servers: sizes, listings and concurrent ranged reads.

Neighbouring ranges share a request, and a long range is split among several.
"""

import functools
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from functional_loader.errors import SourceError
from functional_loader.sources.storage import clients
from functional_loader.sources.storage.cache import RangeCache
from functional_loader.sources.storage.fetching import Request, fetch, stat_of
from functional_loader.sources.storage.globs import Glob
from functional_loader.sources.storage.locations import Stat, is_http, shown

if TYPE_CHECKING:
    from obstore import ObjectMeta

T = TypeVar("T")
R = TypeVar("R")

_GAP = 2**14
_PIECE = 2**23
_thread = threading.local()


def concurrently(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, on threads that the process's sources share."""
    # Nested calls run in turn: if all the pool's threads waited on the pool, it would deadlock.
    if len(items) < 2 or hasattr(_thread, "pooled"):
        return [function(item) for item in items]
    return list(_pool(os.getpid()).map(function, items))


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    mark = functools.partial(setattr, _thread, "pooled", True)
    return ThreadPoolExecutor(clients.CONCURRENCY, "functional_loader.read", mark)


def stat(url: str) -> Stat:
    ask = _probe if is_http(url) else lambda store, key: store.head(key)
    return stat_of(clients.call(url, ask))


def _probe(store: clients.Store, key: str) -> "ObjectMeta":
    """Asks for one byte, since a URL that was signed for GET refuses HEAD."""
    try:
        return store.get(key, options={"range": (0, 1)}).meta
    except Exception as error:
        if clients.status_of(error) != 416 and not clients.is_not_partial(error):
            raise
    return store.get(key).meta  # An empty file, or a server that knows no ranges.


def is_file(url: str) -> bool:
    """False for a missing object, and for the empty one that some tools make of a folder."""
    try:
        return stat(url).size > 0 or not clients.call(url, _has_children)
    except SourceError as error:
        # Credentials that may only read "data/*" get 403, not 404, for the object "data".
        if isinstance(error.__cause__, FileNotFoundError | PermissionError):
            return False
        raise


def _has_children(store: clients.Store, key: str) -> bool:
    return any(meta["path"] != key for meta in next(iter(store.list(key, chunk_size=2)), ()))


def walk(root: str, glob: Glob) -> Iterator[tuple[str, Stat]]:
    """The objects below `root`, with their relative names, from folders that `glob` enters."""
    if is_http(root):
        raise SourceError(
            f"Cannot list {shown(root)}: a web server has no listings. Pass a list of URLs, "
            "or a range such as part-{000..099}.tar."
        )

    def listing(store: clients.Store, key: str) -> dict[str, Stat]:
        return {meta["path"][len(key) :]: stat_of(meta) for meta in _objects(store, key, glob)}

    stats = clients.call(root, listing)
    # A folder's marker is an empty object, which is listed without its final slash.
    folders = {name[: slash.start()] for name in stats for slash in re.finditer("/", name)} | {""}
    return ((name, stat) for name, stat in stats.items() if stat.size or name not in folders)


def _objects(store: clients.Store, key: str, glob: Glob) -> Iterator["ObjectMeta"]:
    folders = [key]
    if glob:  # Spares the listing of folders that the pattern rules out.
        top = store.list_with_delimiter(key or None)
        yield from top["objects"]
        folders = [folder for folder in top["common_prefixes"] if glob.enters(folder[len(key) :])]
        if len(folders) == len(top["common_prefixes"]) > 1:
            folders = [key]
    for folder in folders:
        for page in store.list(folder or None, chunk_size=1000):
            yield from page


def read_ranges(requests: Sequence[Request], cache: RangeCache | None) -> list[bytes]:
    results = {request: b"" for request in requests if request.start == request.stop}
    wanted = sorted(set(requests) - set(results))
    # Without a version, nothing would tell a cached range from that of a changed file.
    keys = {request: request.key() for request in wanted if cache and request.stat.version}
    for request, key in keys.items():
        if cache and (kept := cache.get(key)):
            results[request] = kept
    spans = _spans([request for request in wanted if request not in results])
    pieces = [_pieces(span) for span, _ in spans]
    fetched = iter(concurrently(fetch, [piece for some in pieces for piece in some]))
    for (span, members), some in zip(spans, pieces, strict=True):
        parts = [next(fetched) for _ in some]
        data = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
        for request in members:
            results[request] = bytes(data[request.start - span.start : request.stop - span.start])
            if cache and request in keys:
                cache.put(keys[request], results[request])
    return [results[request] for request in requests]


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
    starts = range(span.start, span.stop, _PIECE)
    return [span._replace(start=start, stop=min(start + _PIECE, span.stop)) for start in starts]

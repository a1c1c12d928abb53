"""Files in object stores and on web servers: sizes, listings and concurrent ranged reads.

Neighbouring ranges share a request, and a long range is split among several.
"""

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING

from functional_loader.errors import SourceError
from functional_loader.sources.storage import aws, clients
from functional_loader.sources.storage.bucket_errors import ODD_KEY
from functional_loader.sources.storage.cache import RangeCache
from functional_loader.sources.storage.fetching import (
    Request,
    download,
    fetch,
    lacks_ranges,
    stat_of,
)
from functional_loader.sources.storage.fetching import stat as stat
from functional_loader.sources.storage.globs import Glob
from functional_loader.sources.storage.locations import Stat, has_odd_key, is_http, shown
from functional_loader.sources.storage.pool import concurrently as concurrently

if TYPE_CHECKING:
    from obstore import ObjectMeta

PIECE = 2**23
_GAP = 2**14


def is_file(url: str) -> bool:
    """False for a missing object, and for the empty one that some tools make of a folder."""
    try:
        return stat(url).size > 0 or has_odd_key(url) or not clients.call(url, _has_children)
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
    if has_odd_key(root):
        return aws.walk(root)

    def listing(store: clients.Store, key: str) -> dict[str, Stat]:
        return {meta["path"][len(key) :]: stat_of(meta) for meta in _objects(store, key, glob)}

    try:
        stats = clients.call(root, listing, paged=True)
        markers = _markers(root, stats)
    except SourceError as error:
        if root.startswith("s3:") and getattr(error.__cause__, "errno", None) == ODD_KEY:
            return aws.walk(root)
        raise
    return ((name, found) for name, found in stats.items() if name not in markers)


def _markers(root: str, stats: dict[str, Stat]) -> set[str]:
    """The empty objects that stand for folders. obstore lists "a/" as "a", like an empty file."""
    empty = {name for name, found in stats.items() if not found.size}
    if not empty:
        return empty
    folders = {name[: slash.start()] for name in stats for slash in re.finditer("/", name)} | {""}
    # Only a listing of its parent tells a folder with nothing in it from an empty file.
    parents = {name[: name.rfind("/") + 1] for name in empty - folders}
    for found in concurrently(functools.partial(_subfolders, root), sorted(parents)):
        folders.update(found)
    return empty & folders


def _subfolders(root: str, parent: str) -> list[str]:
    def listing(store: clients.Store, key: str) -> list[str]:
        found = store.list_with_delimiter(key or None)["common_prefixes"]
        return [parent + folder[len(key) :] for folder in found]

    return clients.call(root + parent, listing, paged=True)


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

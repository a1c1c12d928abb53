"""Files in object stores and on web servers: sizes, listings and concurrent ranged reads.

A listing holds files only, without the empty objects that mark folders. Neighbouring ranges share a
request, and a long range is split among several. While a manifest is in use, it is asked first.
"""

import contextlib
import functools
import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING

from functional_loader.errors import SourceError
from functional_loader.storage import buckets, fetching, recording
from functional_loader.storage.buckets import ODD_KEY
from functional_loader.storage.fetching import Request, download, fetch_all, lacks_ranges, stat_of
from functional_loader.storage.globs import Glob
from functional_loader.storage.held_bytes import held_bytes
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.locations import Stat, has_odd_key, is_http, shown, unsigned
from functional_loader.storage.range_cache import RangeCache

if TYPE_CHECKING:
    from obstore import ObjectMeta


LONGEST_REQUEST = 2**23
GAP = 2**14  # Ranges that lie closer than this share a request.
# Up to this many objects take ten requests, which is a small price for a listing that is fresh.
_ALWAYS_LISTED = 10_000


def walk(root: str, glob: Glob) -> Iterable[tuple[str, Stat]]:
    """The objects under `root`, with their relative names, from folders that `glob` enters."""
    if is_http(root):
        raise SourceError(
            f"Cannot list {shown(root)}: a web server has no listings. Pass a list of URLs, "
            "or a range such as part-{000..099}.tar."
        )
    question = json.dumps([root, glob.pattern])
    manifest, stored = recording.being_read(), recording.recall("listing", question)
    if manifest and stored:
        logging.getLogger("functional_loader").warning(
            "%s is read as the manifest %s listed it at %s. Files added since then are left out.",
            *(shown(root), manifest.where, manifest.written),
        )
        return [(name, Stat(*stat)) for name, stat in json.loads(stored)]
    found = list(_listed(root, glob))
    if len(found) > _ALWAYS_LISTED and recording.being_written():
        recording.record("listing", question, json.dumps(found).encode())
    return found


def _listed(root: str, glob: Glob) -> Iterator[tuple[str, Stat]]:
    if has_odd_key(root):
        return buckets.walk(root)

    def listing(store: buckets.Store, key: str) -> dict[str, Stat]:
        return {meta["path"][len(key) :]: stat_of(meta) for meta in _objects(store, key, glob)}

    try:
        stats = buckets.call(root, listing, paged=True)
        markers = _markers(root, stats)
    except SourceError as error:
        if root.startswith("s3:") and getattr(error.__cause__, "errno", None) == ODD_KEY:
            return buckets.walk(root)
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
    def listing(store: buckets.Store, key: str) -> list[str]:
        found = store.list_with_delimiter(key or None)["common_prefixes"]
        return [parent + folder[len(key) :] for folder in found]

    return buckets.call(root + parent, listing, paged=True)


def _objects(store: buckets.Store, key: str, glob: Glob) -> Iterator["ObjectMeta"]:
    """The objects under the prefix `key`."""
    folders = [key]
    if glob:  # Do not list the folders that the pattern rules out.
        top = store.list_with_delimiter(key or None)
        yield from top["objects"]
        folders = [folder for folder in top["common_prefixes"] if glob.enters(folder[len(key) :])]
        if len(folders) == len(top["common_prefixes"]) > 1:
            folders = [key]
    for folder in folders:
        for page in store.list(folder or None, chunk_size=1000):
            yield from page


def stat(url: str) -> Stat:
    """A file's size and version."""
    stored = recording.recall("stat", unsigned(url))
    if stored:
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
        return stat(url).size > 0 or has_odd_key(url) or not buckets.call(url, _has_children)
    except SourceError as error:
        # Credentials that may only read "data/*" get 403, not 404, for the object "data".
        if isinstance(error.__cause__, FileNotFoundError | PermissionError):
            recording.record("absent", unsigned(url), b"")
            return False
        raise


def _has_children(store: buckets.Store, key: str) -> bool:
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
    """Takes what is held, and gets the rest."""
    held = held_bytes()
    found = [held.find(*request) for request in requests] if held else [None] * len(requests)
    pairs = list(zip(requests, found, strict=True))
    missing = {request: cache for request, data in pairs if data is None}
    rest = cached_or_fetched(missing) if missing else {}
    return [rest[request] if data is None else bytes(data) for request, data in pairs]


def cached_or_fetched(caches: Mapping[Request, RangeCache | None]) -> dict[Request, bytes]:
    """The bytes of each request, which comes with the cache that may hold them."""
    results = {request: b"" for request in caches if request.start == request.stop}
    wanted = sorted(caches.keys() - results.keys())
    # Without a version, nothing would tell a cached range from that of a changed file.
    caches = {request: caches[request] for request in wanted if request.stat.version}
    for request, cache in caches.items():
        cached = cache.get(request.key()) if cache else None
        if cached and len(cached) == request.stop - request.start:
            results[request] = cached
    spans = _spans([request for request in wanted if request not in results])
    replies = _fetch([span for span, _ in spans])
    for (span, members), data in zip(spans, replies, strict=True):
        for request in members:
            results[request] = bytes(data[request.start - span.start : request.stop - span.start])
            cache = caches.get(request)
            if cache:
                cache.put(request.key(), results[request])
    return results


def downloaded(url: str, listed: Stat) -> IO[bytes]:
    """A temporary copy of a file whose web server has no ranges."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        download(url, listed, file)
        stack.pop_all()
    return file


def _fetch(spans: list[Request]) -> Iterator[memoryview]:
    """The bytes of each span. Whole files come from a server without ranges too."""
    splits = [_split(span) for span in spans]
    try:
        fetched = iter(fetch_all([request for split in splits for request in split]))
    except SourceError as error:
        if not lacks_ranges(error) or not all(span.is_whole() for span in spans):
            raise
        yield from fetch_all(spans)
        return
    for split in splits:
        parts = [next(fetched) for _ in split]
        yield parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _spans(requests: list[Request]) -> list[tuple[Request, list[Request]]]:
    """Joins sorted requests that nearly touch. Gives each joint request with its members."""
    groups: list[list[Request]] = []
    stops: list[int] = []
    for request in requests:
        if groups and groups[-1][0][:2] == request[:2] and request.start <= stops[-1] + GAP:
            groups[-1].append(request)
            stops[-1] = max(stops[-1], request.stop)
        else:
            groups.append([request])
            stops.append(request.stop)
    pairs = zip(groups, stops, strict=True)
    return [(Request(*members[0][:3], stop), members) for members, stop in pairs]


def _split(span: Request) -> list[Request]:
    if span.stop - span.start <= LONGEST_REQUEST:
        return [span]
    starts = range(span.start, span.stop, LONGEST_REQUEST)
    return [
        span._replace(start=start, stop=min(start + LONGEST_REQUEST, span.stop)) for start in starts
    ]

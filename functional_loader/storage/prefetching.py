"""Fetches the bytes of records before their readers ask for them, for `held_bytes` to serve.

A reader takes part by offering `_stored_ranges(indices)`. That yields the ranges which
`__getitems__` would read, in rounds: it may read one round's ranges to find the next round's. The
readers' rounds are fetched side by side.
"""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import pairwise

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.storage import remote
from functional_loader.storage.fetching import Request, fetch_into
from functional_loader.storage.file_set import StoredRanges
from functional_loader.storage.held_bytes import (
    Extents,
    Fetched,
    FetchedRuns,
    HeldBytes,
    held_bytes,
    holding,
)
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.locations import is_url
from functional_loader.storage.range_cache import RangeCache

_REQUEST_BYTES = 2**22
"""A connection takes about as long to send this as to answer. Longer runs use several."""


def fetch_scattered(readers: Sequence[Iterator[StoredRanges]]) -> None:
    """Adds one batch's records to the held bytes, with all the requests in flight at once."""
    held = held_bytes()
    if held is None:
        return
    for found in _rounds(readers):
        caches: dict[Request, RangeCache | None] = {}
        for ranges in found:
            missing = (request for request in _requests(ranges) if held.find(*request) is None)
            caches |= dict.fromkeys(missing, ranges.file_set.cache)
        held.add_replies(remote.cached_or_fetched(caches))


def fetch_runs(
    readers: Sequence[Iterator[StoredRanges]],
    limit: int,
    allocate: Callable[[tuple[int]], Array],
    report_progress: Callable[[], None],
) -> FetchedRuns:
    """Fetches runs of neighbouring records with few requests.

    Args:
        limit: The most bytes to fetch. Ranges beyond it are left for the readers to request.
        allocate: Gives an array of bytes with this shape.
        report_progress: Called whenever some bytes have arrived, on any thread.
    """
    results = FetchedRuns()
    with holding(()) as held:  # A reader may read one round to name the next.
        for found in _rounds(readers):
            for ranges in found:
                files, size = _lay_out(ranges, limit)
                fetched = Fetched(allocate((size,)), files)
                if ranges.file_set.cache:
                    _fill_through_cache(fetched, ranges)
                else:
                    _fill(fetched, report_progress)
                held.add_fetched(fetched)
                results.append(fetched)
                limit -= size
    return results


def _rounds(readers: Sequence[Iterator[StoredRanges]]) -> Iterator[list[StoredRanges]]:
    while found := [ranges for reader in readers if (ranges := next(reader, None))]:
        yield found


def _requests(ranges: StoredRanges) -> Iterator[Request]:
    """The requests that the reader would make. A range that it would refuse has none."""
    file_set = ranges.file_set
    files, starts, stops = ranges.files.tolist(), ranges.starts.tolist(), ranges.stops.tolist()
    listed = {file: (file_set.location(file), file_set.stat(file)) for file in set(files)}
    for file, start, stop in zip(files, starts, stops, strict=True):
        url, stat = listed[file]
        if is_url(url) and 0 <= start < stop <= stat.size:
            yield Request(url, stat, start, stop)


def _lay_out(ranges: StoredRanges, limit: int) -> tuple[list[Extents], int]:
    """Joins neighbouring ranges, and gives each a place in an array. Returns its size too."""
    file_set, files, starts, stops = ranges
    # The range cache has an entry for each record, and none for the bytes between them.
    gap = 0 if file_set.cache else remote.GAP
    valid = np.flatnonzero((starts >= 0) & (starts < stops) & (stops <= file_set.sizes[files]))
    order = valid[np.lexsort((starts[valid], files[valid]))]
    files, starts, stops = files[order], starts[order], stops[order]
    edges = np.flatnonzero(np.diff(files, prepend=-1, append=-1)).tolist()
    laid_out, size = [], 0
    for first, last in pairwise(edges):
        file = int(files[first])
        if not is_url(file_set.location(file)):
            continue
        own_starts, own_stops = _joined(starts[first:last], stops[first:last], gap)
        lengths = own_stops - own_starts
        ends = size + lengths.cumsum()
        fitting = int(ends.searchsorted(limit, "right"))
        if fitting:
            columns = (each[:fitting].tolist() for each in (own_starts, own_stops, ends - lengths))
            laid_out.append(Extents(file_set.location(file), file_set.stat(file), *columns))
            size = int(ends[fitting - 1])
    return laid_out, size


def _joined(starts: Array, stops: Array, gap: int) -> tuple[Array, Array]:
    """Sorted ranges, with those that overlap or lie at most `gap` apart made into one."""
    reached = np.maximum.accumulate(stops)
    is_apart = starts[1:] > reached[:-1] + gap
    return starts[np.append(True, is_apart)], reached[np.append(is_apart, True)]


def _fill(fetched: Fetched, report_progress: Callable[[], None]) -> None:
    """Writes each reply straight to its place. Nothing is written once this has ended."""
    lock, has_ended = threading.Lock(), False

    def write(place: int, offset: int, data: memoryview) -> None:
        # After one request has failed, others go on, while the memory may be given to a batch.
        with lock:
            if has_ended:
                raise CancelledError
            fetched.data.data[place + offset : place + offset + len(data)] = data
            report_progress()

    actions = []
    for url, stat, *columns in fetched.files:
        for start, stop, place in zip(*columns, strict=True):
            count = -(-(stop - start) // _REQUEST_BYTES)
            cuts = [(stop - start) * number // count for number in range(count + 1)]
            for first, last in pairwise(cuts):
                request = Request(url, stat, start + first, start + last)
                actions.append(partial(fetch_into, request, partial(write, place + first)))
    try:
        concurrently(operator.call, actions)
    finally:
        with lock:
            has_ended = True


def _fill_through_cache(fetched: Fetched, ranges: StoredRanges) -> None:
    """Reads each record's own range, so that any order finds the same entries in the cache."""
    places = HeldBytes()
    places.add_fetched(fetched)
    requests = [request for request in _requests(ranges) if places.find(*request) is not None]
    replies = remote.cached_or_fetched(dict.fromkeys(requests, ranges.file_set.cache))
    for request, data in replies.items():
        place = places.find(*request)
        assert isinstance(place, memoryview)
        place[:] = data

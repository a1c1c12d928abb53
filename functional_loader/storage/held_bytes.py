"""Bytes of remote files that were fetched before their reader asked for them.

While `holding` is in force, `remote.read_ranges` takes a range from here if it can, and makes a
request otherwise. The bytes passed the checks of any other request when they were fetched, so a
reader gives the same records whether or not they are held.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from functional_loader._util.tensors import Array

if TYPE_CHECKING:
    from functional_loader.storage.fetching import Request
    from functional_loader.storage.locations import Stat


class Extents(NamedTuple):
    """Sorted, disjoint ranges of one file, whose bytes lie in `data` at `offsets`."""

    url: str
    stat: "Stat"
    starts: list[int]
    stops: list[int]
    offsets: list[int]


class Fetched(NamedTuple):
    """Ranges of remote files, copied into one array so that processes can share them."""

    data: Array
    files: list[Extents]


class FetchedRuns(list[Fetched]):
    """All that one task has fetched."""


def fetched_among(results: Iterable[object]) -> Iterator[Fetched]:
    """What has been fetched, among the results of tasks of any kind."""
    for result in results:
        if type(result) is FetchedRuns:
            yield from result


class HeldBytes:
    """What one step or task has at hand."""

    def __init__(self) -> None:
        self._extents: dict[str, list[tuple[Extents, memoryview]]] = {}
        self._replies: dict[tuple[str, Stat, int, int], bytes] = {}

    def __bool__(self) -> bool:
        return bool(self._extents or self._replies)

    def add_fetched(self, fetched: Fetched) -> None:
        for extents in fetched.files:
            self._extents.setdefault(extents.url, []).append((extents, fetched.data.data))

    def add_replies(self, replies: dict["Request", bytes]) -> None:
        self._replies.update(replies.items())

    def find(self, url: str, stat: "Stat", start: int, stop: int) -> bytes | memoryview | None:
        """The range's bytes, uncopied, or None unless all of them are held."""
        for (_, own_stat, starts, stops, offsets), data in self._extents.get(url, ()):
            number = bisect_right(starts, start) - 1
            if number >= 0 and stop <= stops[number] and own_stat == stat:
                shift = offsets[number] - starts[number]
                return data[start + shift : stop + shift]
        return self._replies.get((url, stat, start, stop))


_held: ContextVar[HeldBytes | None] = ContextVar("held bytes", default=None)
held_bytes = _held.get


@contextmanager
def holding(fetched: Iterable[Fetched]) -> Iterator[HeldBytes]:
    """Within the block, `held_bytes()` gives these bytes, and any that are added to them."""
    held = HeldBytes()
    for each in fetched:
        held.add_fetched(each)
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)

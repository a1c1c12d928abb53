"""Files in object stores and on web servers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from functional_loader.sources.storage.locations import Stat


class Request(NamedTuple):
    url: str
    stat: Stat
    start: int
    stop: int


def concurrently(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]


def stat(url: str) -> Stat:
    raise NotImplementedError

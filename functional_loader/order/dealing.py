"""Deals a stream's parts to lanes, so that every lane finishes an epoch at about the same step.

The parts are laid end to end by size, and that line is cut into equal stretches. Two lanes that
share a part take its samples in proportion, by a rule that needs no count of them. Every sample
goes to exactly one lane.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import count, repeat
from typing import NamedTuple

_WORD, _GOLDEN = 2**32, 0x9E3779B9

_TOLERANCE = 64
"""A cut moves to a part's edge that is within a 64th of a stretch, since a lane must read all of a
part to take even a little of it."""


class Share(NamedTuple):
    """What one lane reads in one epoch."""

    ordinals: range
    """The places of its parts in the epoch's order."""
    offset: int = 0
    step: int = 1
    """It takes the samples `offset, offset + step, ...` of a part."""
    low: int = 0
    """Of its first part, it takes the samples whose ticket is at least this."""
    high: int = _WORD
    """Of its last part, it takes the samples whose ticket is below this."""

    def takes(self, ordinal: int) -> Iterator[bool]:
        """For each sample of that part, endlessly, whether it is this lane's."""
        if self.step > 1:
            return (number % self.step == self.offset for number in count())
        low = self.low if ordinal == self.ordinals[0] else 0
        high = self.high if ordinal == self.ordinals[-1] else _WORD
        if high - low == _WORD:
            return repeat(True)
        return (low <= ticket % _WORD < high for ticket in count(0, _GOLDEN))


def in_turn(parts: int, lane: int, lanes: int) -> Share:
    """Every `lanes`-th part. It is even only for equal parts, if one count divides the other."""
    ordinals = range(lane % parts, parts, lanes)
    sharing = range(ordinals[0], lanes, parts)
    return Share(ordinals, sharing.index(lane), len(sharing))


def by_size(edges: Sequence[int], lane: int, lanes: int) -> Share:
    """The lane's stretch of the line. `edges` is the running sum of the parts' sizes, from 0."""

    def scaled(edge: int) -> int:
        return int(edge) * lanes  # In these units every cut is a whole number.

    def cut(number: int) -> int:
        even = number * int(edges[-1])
        after = bisect_left(edges, even, key=scaled)
        near = [scaled(edges[max(after - 1, 0)]), scaled(edges[after])]
        edge = min(near, key=lambda each: abs(each - even))
        return edge if abs(edge - even) * _TOLERANCE <= int(edges[-1]) else even

    def ticket(ordinal: int, place: int) -> int:
        start, stop = scaled(edges[ordinal]), scaled(edges[ordinal + 1])
        return (place - start) * _WORD // (stop - start)

    start, stop = cut(lane), cut(lane + 1)
    first = bisect_right(edges, start, key=scaled) - 1
    last = bisect_left(edges, stop, key=scaled) - 1
    return Share(range(first, last + 1), low=ticket(first, start), high=ticket(last, stop))

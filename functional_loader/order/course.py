"""Which of a stream's parts a lane opens in one epoch, and in which order.

Usually that is one `Share` of all the parts. Where parts were added during the epoch, each delivery
is shuffled and dealt by itself, and the lane's share of it is spread over the parts that were left.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from functional_loader.order.dealing import Share
from functional_loader.order.growth import Deliveries, Spread, unspread


class Arrival(NamedTuple):
    """The parts from `start` to `stop`, which came together. The first ones are delivery 0."""

    delivery: int
    start: int
    stop: int


class Course(NamedTuple):
    """One lane's epoch. The first three have an item for the old parts and for each delivery."""

    arrivals: Sequence[Arrival]
    shares: Sequence[Share]
    slots: Sequence[int]
    """How many parts are open at once, from that delivery on."""
    deliveries: Deliveries
    is_shuffled: bool

    def at_window(self, window: int) -> tuple[int, int]:
        """How many parts the lane has, and how many slots, while it reads this window."""
        arrived = sum(delivery.window <= window for delivery in self.deliveries)
        parts = sum(len(share.ordinals) for share in self.shares[: arrived + 1])
        return parts, self.slots[arrived]

    def part(self, number: int) -> tuple[Arrival, int, Iterator[bool]]:
        """For the `number`-th part opened: its arrival, its ordinal there, and `Share.takes`."""
        ends = list(accumulate(len(share.ordinals) for share in self.shares))
        number %= ends[-1]  # After an inexact `adopt`, the lane may have fewer parts than before.
        if self.is_shuffled and self.deliveries:
            triples = zip(self.deliveries, ends, ends[1:], strict=False)
            spreads = [Spread(each.cursor, before, after) for each, before, after in triples]
            number = unspread(np.array([number]), spreads).item()
        delivery = sum(end <= number for end in ends)
        share = self.shares[delivery]
        ordinal = share.ordinals[number - ends[delivery]]  # Counted from its end.
        return self.arrivals[delivery], ordinal, share.takes(ordinal)

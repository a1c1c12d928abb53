"""A part of a `split` of data that has grown since it was first split.

A split is a permutation of all the records, so one more record would move the others between the
parts. Here the first records are split as if no others existed, and each later one goes to a part
that its own number decides. So no record ever changes sides, however often the data grows.
"""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from functional_loader._util.arguments import integer
from functional_loader._util.hashing import digest, key_of, split
from functional_loader._util.tensors import Array
from functional_loader.order import mixture
from functional_loader.order.orders import InPlace, Joined, Listed, Sliced
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import as_indexed, reordered

_AT_ONCE = 2**20


class GrownSplit(Stage):
    """What `first` takes of the first `size` records, followed by the records `added`."""

    first: Stage
    size: int
    added: Array = field(repr=False)
    verb = "split"
    is_split = True
    traceable = True

    @property
    def kind(self) -> str:
        return self.first.kind

    def build(self, upstream: Node, info: StageInfo) -> Node:
        indexed = as_indexed(upstream, info)
        first_records = replace(indexed, order=Sliced(indexed.order, range(self.size)))
        taken = as_indexed(self.first.build(first_records, info), info)
        order = Joined([taken.order, Listed(indexed.order, self.added)], [0, 0])
        return reordered(indexed, info, order)

    def ordering(self) -> Any:
        return ["grown split", self.first.ordering(), self.size, len(self.added)]

    def before(self, length: int) -> Stage:
        """The stage as it was when `length` records stood upstream of it."""
        if length <= self.size:
            return self.first
        return replace(self, added=self.added[: self.added.searchsorted(length)])


def first_size(records: IndexedNode, grown_from: int | None, info: StageInfo) -> int:
    """How many of the records are split by a permutation. A cache knows its first delivery."""
    if grown_from is not None:
        size = integer("split's grown_from", grown_from)
        if size > records.length:
            raise info.refuse(f"has grown_from={size}, but only {records.length} records.")
        return size
    reader = records.leaves[0].reader
    if isinstance(records.order, InPlace) and isinstance(reader, SourceReader):
        sizes = [size for leaf in reader.offers.leaves for size in leaf.earlier_identities()]
        return min(sizes, default=records.length)
    return records.length


def with_added(
    parts: Sequence[Stage], fractions: Sequence[float], key: int, size: int, length: int
) -> Sequence[Stage]:
    """The `parts` of a split of `size` records, each with its share of those up to `length`."""
    if size == length:
        return parts
    ends = np.cumsum(mixture.shares([float(fraction) for fraction in fractions]))
    ticket_key = key_of(*split(digest("split", key)))
    found: list[list[Array]] = [[] for _ in parts]
    for start in range(size, length, _AT_ONCE):
        tickets = mixture.tickets(ticket_key, start, min(start + _AT_ONCE, length))
        owners = mixture.owners(ends, tickets)
        for number, own in enumerate(found):
            own.append(np.flatnonzero(owners == number) + start)
    pairs = zip(parts, found, strict=True)
    return [GrownSplit(part, size, np.concatenate(own), name=part.name) for part, own in pairs]

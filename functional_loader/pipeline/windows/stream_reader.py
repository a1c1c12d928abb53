"""Reads a stream's parts in turn. An open reader is only a cache of a state's place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from functional_loader import trees
from functional_loader.errors import SourceError
from functional_loader.hashing import Key, digest, epoch_key, fold, split
from functional_loader.order.permutation import permute
from functional_loader.pipeline.core.draws import entropy, with_seeded_globals
from functional_loader.pipeline.core.failures import FAILURES, final
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import WHOLE, Shard, StageInfo
from functional_loader.tensors import Array

_END = object()
SAMPLE_BITS = 40  # A record's number is its part's, and below that its place in the part.


class Place(NamedTuple):
    """Where a reader stands before a window. In the carry, the slots' pairs follow the rest."""

    window: int
    turn: int
    """The slot that gives the next sample."""
    opened: int
    ordinals: tuple[int, ...]
    """For each slot: its part's place in the epoch's order, plus one. 0 for an empty slot."""
    given: tuple[int, ...]
    """For each slot: the samples that its part has given."""

    @staticmethod
    def of(numbers: tuple[int, ...]) -> "Place":
        return Place(numbers[0], numbers[1], numbers[2], numbers[3::2], numbers[4::2])


@dataclass(frozen=True, eq=False)
class StreamParts:
    """What there is to read, and in which order."""

    info: StageInfo
    inputs: Sequence[Any]
    read: Callable[[Any], Iterable[Any]]
    name_of: Callable[[int], str]
    seed_globals: bool
    salts: tuple[int, ...] = ()
    """One for each `shuffle` below the stream."""
    lane: Shard = WHOLE

    @cached_property
    def id(self) -> int:
        return digest(self.info.scope) >> 1

    @cached_property
    def numbers(self) -> dict[str, list[int]]:
        """The parts that have each name."""
        found: dict[str, list[int]] = {}
        for number in range(len(self.inputs)):
            found.setdefault(self.name_of(number), []).append(number)
        return found

    @cached_property
    def own(self) -> range:
        """The places in an epoch's order of the parts that this lane reads."""
        return range(self.lane.index % len(self.inputs), len(self.inputs), self.lane.count)

    @cached_property
    def stride(self) -> Shard:
        """Which of a part's samples it takes. With more lanes than parts, several share a part."""
        sharing = range(self.own[0], self.lane.count, len(self.inputs))
        return Shard(sharing.index(self.lane.index), len(sharing))

    def shuffled(self, key: Key, length: int, positions: Array, *words: int) -> Array:
        for salt in self.salts:
            positions = permute(fold(key, *split(salt), *words), length, positions)
        return positions


class StreamReader:
    """Takes a sample from each open part in turn. A part that ends gives its slot to the next."""

    def __init__(self, parts: StreamParts, epoch: int, place: Place) -> None:
        self._parts, self._epoch = parts, epoch
        self.number, self._turn, self._opened = place.window, place.turn, place.opened
        self._ordinals, self._given = list(place.ordinals), list(place.given)
        self._open: dict[int, tuple[int, Iterator[Any]]] = {}

    @property
    def place(self) -> tuple[int, ...]:
        slots = (n for pair in zip(self._ordinals, self._given, strict=True) for n in pair)
        return self.number, self._turn, self._opened, *slots

    def window(self, size: int, load: LoadContext) -> Iterator[Sample]:
        count = len(self._parts.own)
        while size and (self._opened < count or any(self._ordinals)):
            slot = self._turn
            if not self._ordinals[slot] and self._opened < count:
                self._ordinals[slot] = self._opened = self._opened + 1
            if self._ordinals[slot]:
                sample = self._next(slot, load)
                if sample is None or sample.error:
                    self._ordinals[slot] = self._given[slot] = 0
                    self._open.pop(slot, None)
                if sample is None:
                    continue
                size -= 1
                yield sample
            self._turn = (slot + 1) % len(self._ordinals)
        self.number += 1

    def _next(self, slot: int, load: LoadContext) -> Sample | None:
        parts, given = self._parts, self._given[slot]
        part, values = self._open.get(slot) or (self._part(slot, load.seed), None)
        address = parts.id, part << SAMPLE_BITS | given * parts.stride.count + parts.stride.index
        sample = Sample(None, (address,), self._epoch, 0)
        try:
            if values is None:
                values = self._reopen(part, given, load)
                self._open[slot] = part, values
            load.workspace.mark(address)
            value = self._call(partial(next, values, _END), part, given + 1, load)
            if value is _END:
                return None
            sample.value = trees.fresh(value)
        except FAILURES as cause:
            # A reader that has raised is finished: skipping would lose the rest of its part.
            sample.error = load.failure(parts.info, sample, final(cause))
        self._given[slot] += 1
        return sample

    def _part(self, slot: int, seed: int) -> int:
        ordinal = np.array([self._parts.own[self._ordinals[slot] - 1]])
        count = len(self._parts.inputs)
        return int(self._parts.shuffled(epoch_key(seed, self._epoch), count, ordinal)[0])

    def _reopen(self, part: int, given: int, load: LoadContext) -> Iterator[Any]:
        parts = self._parts
        load.workspace.mark((parts.id, part << SAMPLE_BITS))
        values: Iterator[Any] = self._call(
            lambda: iter(parts.read(trees.fresh(parts.inputs[part]))), part, 0, load
        )
        values = islice(values, parts.stride.index, None, parts.stride.count)
        for passed in range(given):
            load.workspace.mark((parts.id, part << SAMPLE_BITS | passed))
            if self._call(partial(next, values, _END), part, passed + 1, load) is _END:
                raise SourceError(
                    f"{parts.name_of(part)} ends after {passed} samples, but had given {given} "
                    "when the state was saved. read(part) must yield the same samples each time."
                )
        return values

    def _call(self, call: Callable[[], Any], part: int, number: int, load: LoadContext) -> Any:
        if not self._parts.seed_globals:
            return call()
        draw = entropy(load.seed, self._parts.info.salt, self._epoch, part, number)
        return with_seeded_globals(draw, call)

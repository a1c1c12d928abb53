"""The open reader of a stream: a cache of the place that the carry names."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from functional_loader import trees
from functional_loader.errors import SourceError
from functional_loader.hashing import epoch_key
from functional_loader.pipeline.core.draws import entropy
from functional_loader.pipeline.core.load import FAILURES, LoadContext, Sample, final
from functional_loader.pipeline.core.seeded_globals import with_seeded_globals

if TYPE_CHECKING:
    from functional_loader.pipeline.windows.stream_feed import StreamFeed

_END = object()
SAMPLE_BITS = 40  # A record's number is its part's, and below that its place in the part.


class StreamReader:
    """Takes a sample from each open part in turn. A part that ends gives its slot to the next."""

    def __init__(self, parts: "StreamFeed", epoch: int, place: tuple[int, ...]) -> None:
        self._parts, self._epoch = parts, epoch
        self._number, self._turn, self._opened, *slots = place
        self._ordinals, self._given = slots[::2], slots[1::2]
        self._open: dict[int, tuple[int, Iterator[Any]]] = {}

    @property
    def place(self) -> tuple[int, ...]:
        slots = (n for pair in zip(self._ordinals, self._given, strict=True) for n in pair)
        return self._number, self._turn, self._opened, *slots

    def window(self, size: int, load: LoadContext) -> list[Sample]:
        visits: list[Sample] = []
        count = len(self._parts.stage.inputs)
        while len(visits) < size and (self._opened < count or any(self._ordinals)):
            slot = self._turn
            if not self._ordinals[slot] and self._opened < count:
                self._ordinals[slot] = self._opened = self._opened + 1
            if self._ordinals[slot]:
                visit = self._next(slot, load)
                if visit is None or visit.error:
                    self._ordinals[slot] = self._given[slot] = 0
                    self._open.pop(slot, None)
                if visit is None:
                    continue
                visits.append(visit)
            self._turn = (slot + 1) % len(self._ordinals)
        self._number += 1
        return visits

    def _next(self, slot: int, load: LoadContext) -> Sample | None:
        parts, given = self._parts, self._given[slot]
        part, samples = self._open.get(slot) or (self._part(slot, load.seed), None)
        address = parts.id, part << SAMPLE_BITS | given
        visit = Sample(None, (address,), self._epoch, 0)
        try:
            if samples is None:
                samples = self._reopen(part, given, load)
                self._open[slot] = part, samples
            load.host.mark(address)
            sample = self._call(partial(next, samples, _END), part, given + 1, load)
            if sample is _END:
                return None
            visit.sample = trees.fresh(sample)
        except FAILURES as cause:
            # A reader that has raised is finished: skipping would lose the rest of its part.
            visit.error = load.failure(parts.site, visit, final(cause))
        self._given[slot] += 1
        return visit

    def _part(self, slot: int, seed: int) -> int:
        ordinal, count = np.array([self._ordinals[slot] - 1]), len(self._parts.stage.inputs)
        return int(self._parts.order(epoch_key(seed, self._epoch), count, ordinal)[0])

    def _reopen(self, part: int, given: int, load: LoadContext) -> Iterator[Any]:
        stage = self._parts.stage
        load.host.mark((self._parts.id, part << SAMPLE_BITS))
        samples: Iterator[Any] = self._call(
            lambda: iter(stage.read(trees.fresh(stage.inputs[part]))), part, 0, load
        )
        for passed in range(given):
            load.host.mark((self._parts.id, part << SAMPLE_BITS | passed))
            if self._call(partial(next, samples, _END), part, passed + 1, load) is _END:
                raise SourceError(
                    f"{stage.name_of(part)} ends after {passed} samples, but had given {given} "
                    "when the state was saved. read(part) must yield the same samples each time."
                )
        return samples

    def _call(self, call: Callable[[], Any], part: int, number: int, load: LoadContext) -> Any:
        if not self._parts.stage.seed_globals:
            return call()
        draw = entropy(load.seed, self._parts.site.salt, self._epoch, part, number)
        return with_seeded_globals(draw, call)

"""Data with no index: one reader turns its parts into windows, and the workers share those.

The carry's entry is the reader's `Place` at the start of the open window.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from functional_loader.errors import PipelineError, SourceError, StateMismatch
from functional_loader.hashing import digest, epoch_key, split
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Member, SampleNode
from functional_loader.pipeline.core.plan import (
    Entries,
    PlanContext,
    Planning,
    Summary,
    Task,
    entry,
)
from functional_loader.pipeline.core.sample import Address, Record, Sample
from functional_loader.pipeline.core.site import WHOLE
from functional_loader.pipeline.windows.feed import WindowInput, WindowSpec
from functional_loader.pipeline.windows.outputs import Outputs
from functional_loader.pipeline.windows.stream_reader import (
    SAMPLE_BITS,
    Place,
    StreamParts,
    StreamReader,
)
from functional_loader.state import damaged


class Stretch(NamedTuple):
    """The arguments of the task that reads a window."""

    epoch: int
    number: int
    size: int
    place: tuple[int, ...]
    """At or before that window. A reader that has lost its own place starts from here."""
    origin: int
    """Stands for the place at which this run of windows began.

    A window is read ahead before its own place is known, so its key holds its number. After
    `adopt`, two places can have one number, and this tells them apart.
    """


Read: TypeAlias = WindowInput[Task[Stretch]]


@dataclass(eq=False, repr=False)
class StreamFeed(Member):
    parts: StreamParts
    interleave: int
    window: int | None
    title: str = field()
    sizes: int | None
    """A digest of the parts' sizes, where they are files."""
    lanes: int = 1

    endless = False
    partition = WHOLE

    def __post_init__(self) -> None:
        self.id, self.info = self.parts.id, self.parts.info
        self._name = self.info.entry("stream")
        self.default_window = 256 if self.parts.info.lane else 1024
        self._first = (0,) * (3 + 2 * min(self.interleave, len(self.parts.own)))
        self._readers: dict[tuple[int, ...], StreamReader] = {}
        self._origin = lru_cache(4096)(lambda seed, epoch, size, place: list[int]())

    def inputs(self) -> Sequence[SampleNode]:
        return ()

    def members(self) -> Iterator[Member]:
        yield self

    def layouts(self) -> list[int]:
        return []

    def record(self, index: int) -> Record:
        part, place = divmod(index, 2**SAMPLE_BITS)
        return Record(self.title, place, self.parts.name_of(part))

    def address(self, index: int, name: str | None) -> Address:
        parts = self.parts.numbers.get(name, []) if name else range(len(self.parts.inputs))
        if len(parts) != 1:
            raise PipelineError(
                f"A stream's record needs the name of one part, and {name!r} fits {len(parts)}. "
                "Pass what explain lists, or (source, record, name)."
            )
        return self.parts.id, parts[0] << SAMPLE_BITS | index

    def admit(
        self, carry: Entries, cursor: int, spec: WindowSpec, begun: bool, adopt: bool
    ) -> bool:
        self._admit_sizes(carry, adopt)
        _, turn, opened, ordinals, _ = Place.of(entry(carry, self._name, self._first, adopt))
        if turn < len(ordinals) and max(ordinals) <= opened <= len(self.parts.own):
            return True
        if not adopt:
            raise damaged(f"its entry {self._name!r} names parts that the stream does not have")
        self.restart(carry)
        return False

    def _admit_sizes(self, carry: Entries, adopt: bool) -> None:
        name = "~" + self.parts.info.entry("files")
        if self.sizes is None or not (adopt or name in carry):
            return
        if not adopt and carry[name] != (self.sizes,):
            raise StateMismatch(
                f"A file of the stream{f' {self.title!r}' if self.title else ''} has another size "
                "than when the state was saved, so samples could be lost or repeated. Put the "
                "files back, or go on from the same place with pipeline.adopt(state)."
            )
        carry[name] = (self.sizes,)

    def restart(self, carry: Entries) -> None:
        carry[self._name] = self._first

    def _input(self, seed: int, stretch: Stretch) -> Read:
        key = seed, stretch.epoch, stretch.number, stretch.size, stretch.origin
        task = Task((self.id, *key), self._name, seed, stretch, pinned=True)
        return WindowInput(key, task, (task,), {})

    def open(
        self, context: PlanContext, epoch: int, spec: WindowSpec, begun: bool
    ) -> Planning[Read | None]:
        yield from ()
        place = Place.of(numbers := context.carry[self._name])
        if place.opened == len(self.parts.own) and not any(place.ordinals + place.given):
            return None
        origin = (self._origin(context.seed, epoch, spec.size, numbers) or [digest(numbers)])[0]
        return self._input(context.seed, Stretch(epoch, place.window, spec.size, numbers, origin))

    def close(self, carry: Entries, window: Read, summary: Summary) -> None:
        carry[self._name], task = summary.place, window.args
        known = self._origin(task.seed, task.args.epoch, task.args.size, summary.place)
        known[:] = known or [task.args.origin]

    def following(
        self, context: PlanContext, window: Read, spec: WindowSpec, count: int
    ) -> tuple[list[Read], list[Task]]:
        open_one = window.args.args
        later = (open_one._replace(number=open_one.number + 1 + n) for n in range(count))
        return [self._input(context.seed, stretch) for stretch in later], []

    def load(
        self, args: Task[Stretch], spec: WindowSpec, load: LoadContext
    ) -> tuple[Iterator[Sample], tuple[int, ...]]:
        read: Outputs = load.take(args.key, load.inputs[args.key].size)
        own = spec.rows(args.args.number * args.args.size, read.size)
        # A failed part shifts every partition's samples, so each must hear of it.
        return (load.marked(read.sample(n)) for n in sorted({*own, *read.failures})), read.place

    def compute(self, task: Task[Stretch], load: LoadContext) -> tuple[Outputs, Summary]:
        epoch, number, size, *_ = task.args
        samples, place = self._read(task.args, load)
        if self.parts.salts and samples:
            key, count = epoch_key(task.seed, epoch), len(samples)
            order = self.parts.shuffled(key, count, np.arange(count), *split(number))
            samples = sorted((samples[n] for n in order.tolist()), key=lambda s: s.error is None)
        for offset, sample in enumerate(samples):
            sample.position = number * size + offset
            if isinstance(sample.value, SourceError):  # Yielded by a reader that can go on.
                sample.error = load.failure(self.parts.info, sample, sample.value)
        outputs = replace(Outputs.of(samples), place=place)
        return outputs, outputs.summary()

    def _read(self, stretch: Stretch, load: LoadContext) -> tuple[list[Sample], tuple[int, ...]]:
        epoch, number, size, place, origin = stretch
        # A reader is taken out while in use, so that threads never share one. The process id
        # makes a forked child open its own.
        run = os.getpid(), load.seed, epoch, size, origin
        reader = self._readers.pop((*run, number), None)
        reader = reader or StreamReader(self.parts, epoch, Place.of(place))
        samples = list(load.until_fatal(self._up_to(reader, number, size, load)))
        if reader.number > number:  # Or else a failure has ended it, and a retry must start anew.
            for stale in list(self._readers)[:-1]:
                self._readers.pop(stale, None)
            self._readers[*run, number + 1] = reader
        return samples, reader.place

    def _up_to(
        self, reader: StreamReader, number: int, size: int, load: LoadContext
    ) -> Iterator[Sample]:
        while reader.number < number:  # A failure on the way would shift this window.
            yield from (sample for sample in reader.window(size, load) if sample.error)
        yield from load.watched(self.parts.info, reader.window(size, load))

"""Data with no index: one reader turns parts into windows, and the workers share those.

The carry's entry is the reader's place at the start of the open window: that window's number,
whose turn it is, how many parts have been opened, and for each open part its ordinal plus one and
how many samples it has given.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from time import perf_counter
from typing import Any

import numpy as np

from functional_loader.hashing import Key, digest, epoch_key, fold, split
from functional_loader.order.permutation import permute
from functional_loader.pipeline.feed import Cut, Feed, Shape
from functional_loader.pipeline.load import Load, Record, Visit
from functional_loader.pipeline.node import Node, entry
from functional_loader.pipeline.outputs import Outputs, Summary
from functional_loader.pipeline.part_reader import SAMPLE_BITS, PartReader
from functional_loader.pipeline.site import Site
from functional_loader.pipeline.stage import Stage
from functional_loader.pipeline.tasks import Entries, Task, Walk
from functional_loader.pipeline.windows import Windows
from functional_loader.state import damaged


@dataclass(frozen=True, eq=False, repr=False)
class FromStream(Stage):
    inputs: Sequence[Any]
    read: Callable[[Any], Iterable[Any]]
    interleave: int = 1
    window: int | None = None
    seed_globals: bool = False
    names: Sequence[str] | None = field(default=None, repr=False)
    verb = "stream"

    def build(self, above: Node, site: Site) -> Node:
        return Windows(site, Parts(self, site))

    def name_of(self, number: int) -> str:
        """What a part is called, wherever it is stored and with no secret of its URL."""
        if self.names is not None:
            return self.names[number]
        part = self.inputs[number]
        if isinstance(part, str | os.PathLike):
            path = os.fsdecode(part)
            return PurePath(path.partition("?")[0] if "://" in path else path).name[:200]
        return f"part {part if isinstance(part, int | np.integer) else number}"

    def identity(self) -> Any:
        return [len(self.inputs), digest([self.name_of(n) for n in range(len(self.inputs))])]

    def ordering(self) -> Any:
        return ["stream", self.interleave]

    @property
    def runs_user_code(self) -> bool:
        return True


class Parts(Feed):
    default_window = 1024
    salts: tuple[int, ...] = ()
    """One for each `shuffle` below the stream."""

    def __init__(self, stage: FromStream, site: Site) -> None:
        self.stage, self.site, self.window = stage, site, stage.window
        self.id, self._name = digest(site.branch) >> 1, site.entry("stream")
        self._first = (0,) * (3 + 2 * min(stage.interleave, len(stage.inputs)))
        self._readers: dict[tuple[int, ...], PartReader] = {}

    def members(self) -> Iterator[Any]:
        yield self

    def record(self, index: int) -> Record:
        part, place = divmod(index, 2**SAMPLE_BITS)
        title = self.stage.name or self.site.branch.lstrip("/")
        return Record(title, place, self.stage.name_of(part))

    def shuffled(self, site: Site, blocks: int | None) -> Feed:
        if blocks is not None:
            raise site.refuse("cannot use blocks= on a stream. Mix parts with stream(interleave=).")
        other = copy.copy(self)
        other.salts, other._readers = (*self.salts, site.salt), {}
        return other

    def order(self, key: Key, length: int, positions: Any, *words: int) -> Any:
        for salt in self.salts:
            positions = permute(fold(key, *split(salt), *words), length, positions)
        return positions

    def admit(self, carry: Entries, cursor: int, shape: Shape, begun: bool, adopt: bool) -> bool:
        _, turn, opened, *slots = entry(carry, self._name, self._first, adopt)
        if 2 * turn < len(slots) and max(slots[::2]) <= opened <= len(self.stage.inputs):
            return True
        if not adopt:
            raise damaged(f"its entry {self._name!r} names parts that the stream does not have")
        self.restart(carry)
        return False

    def restart(self, carry: Entries) -> None:
        carry[self._name] = self._first

    def _cut(self, seed: int, epoch: int, number: int, place: tuple[int, ...], size: int) -> Cut:
        """Window `number`, which a reader that has lost its place can reach from `place`."""
        key = self.id, seed, epoch, number
        task = Task(key, self._name, seed, (place, size), pinned=True)
        return Cut(key[1:], key, (task,))

    def open(self, seed: int, carry: Entries, epoch: int, shape: Shape, begun: bool) -> Cut | None:
        number, _, opened, *slots = place = carry[self._name]
        if opened == len(self.stage.inputs) and not any(slots):
            return None
        return self._cut(seed, epoch, number, place, shape.size)

    def close(self, carry: Entries, cut: Cut, summary: Summary) -> None:
        carry[self._name] = summary.place

    def following(self, walk: Walk, cut: Cut, shape: Shape, count: int) -> list[Cut]:
        (seed, epoch, number), place = cut.id, walk.carry[self._name]
        return [self._cut(seed, epoch, number + 1 + n, place, shape.size) for n in range(count)]

    def load(self, args: Any, shape: Shape, load: Load) -> tuple[Iterator[Visit], tuple[int, ...]]:
        read = load.inputs[args]
        own = shape.rows(args[-1] * shape.size, read.size)
        # A failed part shifts every partition's samples, so each must hear of it.
        return (load.in_hand(read.visit(n)) for n in sorted({*own, *read.failures})), read.place

    def compute(self, task: Task, load: Load) -> tuple[Outputs, Summary]:
        (_, seed, epoch, number), (place, size) = task.key, task.args
        started = perf_counter()
        # Taken out while in use, so that threads never share one. A forked child opens its own.
        reader = self._readers.pop((os.getpid(), seed, epoch, size, number), None)
        if reader is None or (place[0] == number and reader.place != place):
            reader = PartReader(self, epoch, place)
        visits: list[Visit] = []
        while reader.place[0] < number:  # A failure on the way has shifted this window.
            visits += [visit for visit in reader.window(size, load) if visit.error]
        visits += reader.window(size, load)
        for stale in list(self._readers)[:-1]:
            self._readers.pop(stale, None)
        self._readers[os.getpid(), seed, epoch, size, number + 1] = reader

        if self.salts and visits:
            order = self.order(
                epoch_key(seed, epoch), len(visits), np.arange(len(visits)), *split(number)
            )
            visits = sorted((visits[n] for n in order.tolist()), key=lambda v: v.error is None)
        for offset, visit in enumerate(visits):
            visit.position = number * size + offset
        outputs = Outputs.of(visits)
        outputs.place = reader.place
        outputs.seconds = (perf_counter() - started) / max(len(visits), 1)
        if load.timed:
            load.clock(self.site, started, [visit.sample for visit in visits], len(visits))
        return outputs, outputs.summary()

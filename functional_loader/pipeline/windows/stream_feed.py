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
from functional_loader.pipeline.core.load import LoadContext, Record, Sample
from functional_loader.pipeline.core.node import Node, entry
from functional_loader.pipeline.core.plan import Entries, PlanContext, Task
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.windows.feed import Feed, WindowInput, WindowSpec
from functional_loader.pipeline.windows.node import WindowNode
from functional_loader.pipeline.windows.outputs import Outputs, Summary
from functional_loader.pipeline.windows.stream_reader import SAMPLE_BITS, StreamReader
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

    def build(self, above: Node, site: StageInfo) -> Node:
        return WindowNode(site, StreamFeed(self, site))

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


class StreamFeed(Feed):
    default_window = 1024
    salts: tuple[int, ...] = ()
    """One for each `shuffle` below the stream."""

    def __init__(self, stage: FromStream, site: StageInfo) -> None:
        self.stage, self.site, self.window = stage, site, stage.window
        self.id, self._name = digest(site.branch) >> 1, site.entry("stream")
        self._first = (0,) * (3 + 2 * min(stage.interleave, len(stage.inputs)))
        self._readers: dict[tuple[int, ...], StreamReader] = {}

    def members(self) -> Iterator[Any]:
        yield self

    def record(self, index: int) -> Record:
        part, place = divmod(index, 2**SAMPLE_BITS)
        title = self.stage.name or self.site.branch.lstrip("/")
        return Record(title, place, self.stage.name_of(part))

    def shuffled(self, site: StageInfo, blocks: int | None) -> Feed:
        if blocks is not None:
            raise site.refuse("cannot use blocks= on a stream. Mix parts with stream(interleave=).")
        other = copy.copy(self)
        other.salts, other._readers = (*self.salts, site.salt), {}
        return other

    def order(self, key: Key, length: int, positions: Any, *words: int) -> Any:
        for salt in self.salts:
            positions = permute(fold(key, *split(salt), *words), length, positions)
        return positions

    def admit(
        self, carry: Entries, cursor: int, shape: WindowSpec, begun: bool, adopt: bool
    ) -> bool:
        _, turn, opened, *slots = entry(carry, self._name, self._first, adopt)
        if 2 * turn < len(slots) and max(slots[::2]) <= opened <= len(self.stage.inputs):
            return True
        if not adopt:
            raise damaged(f"its entry {self._name!r} names parts that the stream does not have")
        self.restart(carry)
        return False

    def restart(self, carry: Entries) -> None:
        carry[self._name] = self._first

    def _cut(
        self, seed: int, epoch: int, number: int, place: tuple[int, ...], size: int
    ) -> WindowInput:
        """Window `number`, which a reader that has lost its place can reach from `place`."""
        key = self.id, seed, epoch, number
        task = Task(key, self._name, seed, (place, size), pinned=True)
        return WindowInput(key[1:], key, (task,))

    def open(
        self, seed: int, carry: Entries, epoch: int, shape: WindowSpec, begun: bool
    ) -> WindowInput | None:
        number, _, opened, *slots = place = carry[self._name]
        if opened == len(self.stage.inputs) and not any(slots):
            return None
        return self._cut(seed, epoch, number, place, shape.size)

    def close(self, carry: Entries, cut: WindowInput, summary: Summary) -> None:
        carry[self._name] = summary.place

    def following(
        self, walk: PlanContext, cut: WindowInput, shape: WindowSpec, count: int
    ) -> list[WindowInput]:
        (seed, epoch, number), place = cut.id, walk.carry[self._name]
        return [self._cut(seed, epoch, number + 1 + n, place, shape.size) for n in range(count)]

    def load(
        self, args: Any, shape: WindowSpec, load: LoadContext
    ) -> tuple[Iterator[Sample], tuple[int, ...]]:
        read = load.inputs[args]
        own = shape.rows(args[-1] * shape.size, read.size)
        # A failed part shifts every partition's samples, so each must hear of it.
        return (load.in_hand(read.visit(n)) for n in sorted({*own, *read.failures})), read.place

    def compute(self, task: Task, load: LoadContext) -> tuple[Outputs, Summary]:
        (_, seed, epoch, number), (place, size) = task.key, task.args
        started = perf_counter()
        # Taken out while in use, so that threads never share one. A forked child opens its own.
        reader = self._readers.pop((os.getpid(), seed, epoch, size, number), None)
        if reader is None or (place[0] == number and reader.place != place):
            reader = StreamReader(self, epoch, place)
        visits: list[Sample] = []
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

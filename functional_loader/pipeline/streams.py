"""Reads data that has no index, one window at a time.

One `StreamReader` turns a stream's parts into windows of samples, on one worker, and all workers
share those windows. The state holds the reader's `Place` at the start of the open window. An open
reader is only a cache: one that is lost is made again from that place, by reading its open parts
from their start. A reader of URLs tells a `Prefetcher` which parts it will open next.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import compress, islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from functional_loader._util import trees
from functional_loader._util.hashing import Key, digest, epoch_key, fold, split
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError, StateMismatch
from functional_loader.order.course import Arrival, Course
from functional_loader.order.dealing import by_size, in_turn
from functional_loader.order.growth import (
    GROWN,
    Deliveries,
    admit_deliveries,
    deliveries_in,
    key_of_delivery,
    sizes_in,
)
from functional_loader.order.permutation import permute
from functional_loader.pipeline.failures import FAILURES, final
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Member, Node
from functional_loader.pipeline.plan import Entries, PlanContext, Planning, Summary, Task, entry
from functional_loader.pipeline.sample import Address, Record, Sample
from functional_loader.pipeline.site import WHOLE, Choices, Shard, StageInfo
from functional_loader.pipeline.windows.feeds import WindowInput, WindowSpec
from functional_loader.pipeline.windows.outputs import Outputs
from functional_loader.state import corrupt_state

if TYPE_CHECKING:
    from functional_loader.storage.locations import Stat
    from functional_loader.storage.streaming import Prefetcher

_PREFETCH_BYTES, _PREFETCH_SHARE = 2**29, 8
"""All streams together prefetch at most so many bytes, and an eighth of the `memory_limit`."""

_PARTS_AT_ONCE = 32
"""Finding this many parts in a shuffled order takes hardly longer than finding one."""

_END = object()
_UNOPENED: Iterator[Any] = iter(())

SAMPLE_BITS = 40
"""A record's number has its place in the part in these low bits, and the part in the others."""

EQUAL_PARTS, BY_SIZE = 1, 2
"""The values of the choice `dealing`. Without it, lanes take the parts in turn."""


class Place(NamedTuple):
    """Where a reader stands before a window. In the carry, the slots' pairs follow the rest."""

    window: int
    turn: int
    """The slot that gives the next sample."""
    opened: int
    """How many parts have been opened in this epoch."""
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
    sizes: Callable[[], Array | None]
    """Gives the parts' bytes, where they are files. That may ask a store, so workers never do."""
    listed: "Callable[[int], Stat | None] | None"
    """Where any part is a URL: gives a part's size and version, if a listing has told them."""
    dealing: int | None = None
    salts: tuple[int, ...] = ()
    """One for each `shuffle` downstream of the stream."""
    lane: Shard = WHOLE

    @cached_property
    def id(self) -> int:
        return digest(self.info.scope) >> 1

    @cached_property
    def numbers(self) -> dict[str, list[int]]:
        """The parts that have each name. Namesakes are also listed under names of their own."""
        found: dict[str, list[int]] = {}
        for number in range(len(self.inputs)):
            found.setdefault(self.name_of(number), []).append(number)
        shared = [(name, parts) for name, parts in found.items() if len(parts) > 1]
        found |= {f"{name} (part {part})": [part] for name, parts in shared for part in parts}
        return found

    def unique_name(self, number: int) -> str:
        """The part's name, with its number where files in several folders share that name."""
        name = self.name_of(number)
        return name if len(self.numbers[name]) == 1 else f"{name} (part {number})"

    def numbers_at(self, key: Key, arrival: Arrival, ordinals: Array) -> Array:
        """The parts that stand at these places in an epoch's order of `arrival`."""
        own = key_of_delivery(key, arrival.delivery)
        return np.asarray(
            arrival.start + self.shuffled(own, arrival.stop - arrival.start, ordinals)
        )

    def edges(self, seed: int, epoch: int, arrival: Arrival) -> Sequence[int]:
        """The running sum of the parts' sizes in the epoch's order, for dealing them to lanes."""
        parts = arrival.stop - arrival.start
        if self.dealing == EQUAL_PARTS:
            return range(parts + 1)
        sizes = self.sizes()
        if sizes is None:
            raise StateMismatch(
                "The state deals the stream's files to lanes by their sizes, and these parts are "
                "not known to be files. Give fl.stream their folder or a glob."
            )
        order = self.numbers_at(epoch_key(seed, epoch), arrival, np.arange(parts))
        return [0, *np.maximum(sizes, 1)[order].cumsum().tolist()]

    def shuffled(self, key: Key, length: int, positions: Array, *words: int) -> Array:
        """`positions` among `length` items, after all the shuffles."""
        for salt in self.salts:
            positions = permute(fold(key, *split(salt), *words), length, positions)
        return positions


class _OpenPart(NamedTuple):
    number: int
    values: Iterator[Any]
    """The samples that the lane has yet to take."""
    places: Iterator[int]
    """Their places in the part."""


class StreamReader:
    """Takes a sample from each open part in turn. A part that ends gives its slot to the next."""

    def __init__(self, parts: StreamParts, epoch: int, course: Course, place: Place) -> None:
        self._parts, self._epoch, self._course = parts, epoch, course
        self.number, self._turn, self._opened = place.window, place.turn, place.opened
        self._ordinals, self._given = list(place.ordinals), list(place.given)
        self._open: dict[int, _OpenPart] = {}
        self.prefetcher: Prefetcher | None = None
        if parts.listed:
            from functional_loader.storage import streaming

            self.prefetcher = streaming.Prefetcher(slots=max(*course.slots, 1))
        self._coming: dict[int, int] = {}  # By their ordinals: the parts to be opened next.

    @property
    def place(self) -> tuple[int, ...]:
        """Its `Place`, as the carry holds it."""
        slots = (n for pair in zip(self._ordinals, self._given, strict=True) for n in pair)
        return self.number, self._turn, self._opened, *slots

    def window(self, size: int, load: LoadContext) -> Iterator[Sample]:
        """The next `size` samples, or fewer at the epoch's end."""
        parts, slots = self._course.at_window(self.number)
        while size and (self._opened < parts or any(self._ordinals)):
            slot = self._turn
            if not self._ordinals[slot] and self._opened < parts:
                self._opened += 1
                self._ordinals[slot] = self._opened
            if self._ordinals[slot]:
                sample = self._next(slot, load)
                if sample is None or sample.error:
                    self._ordinals[slot] = self._given[slot] = 0
                    self._open.pop(slot, None)
                if sample is None:
                    continue
                size -= 1
                yield sample
            self._turn = (slot + 1) % slots
        self.number += 1

    def _next(self, slot: int, load: LoadContext) -> Sample | None:
        """The next sample of a slot's part, or None if the part has ended."""
        parts, given = self._parts, self._given[slot]
        if slot not in self._open:
            self._open[slot] = self._part(slot, given, load)
        part, values, places = self._open[slot]
        address = parts.id, part << SAMPLE_BITS | next(places)
        sample = Sample(None, (address,), self._epoch, 0)
        try:
            if values is _UNOPENED:
                values = self._reopen(slot, part, given, load)
                self._open[slot] = _OpenPart(part, values, places)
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

    def _part(self, slot: int, given: int, load: LoadContext) -> _OpenPart:
        """The part that a slot holds, with nothing read yet."""
        ordinal = self._ordinals[slot]
        parts, _ = self._course.at_window(self.number)
        horizon = self.prefetcher.horizon if self.prefetcher else 0
        last_wanted = min(self._opened + horizon, parts)
        knows_enough = last_wanted == self._opened or last_wanted in self._coming
        if ordinal not in self._coming or not knows_enough:
            self._look_ahead(slot, min(last_wanted + _PARTS_AT_ONCE, parts), load.seed)
        _, _, takes = self._course.part(ordinal - 1)
        places = islice(compress(itertools.count(), takes), given, None)
        return _OpenPart(self._coming.pop(ordinal), _UNOPENED, places)

    def _look_ahead(self, slot: int, last: int, seed: int) -> None:
        """Finds the part that `slot` is about to open, and those up to the ordinal `last`."""
        slots = [*range(slot, len(self._ordinals)), *range(slot)]
        # After a resume, the other slots hold parts that have yet to be opened again.
        ordinals = [self._ordinals[n] for n in slots if self._ordinals[n] and n not in self._open]
        ordinals += range(self._opened + 1, last + 1)
        by_arrival: dict[Arrival, dict[int, int]] = {}
        for ordinal in ordinals:
            if ordinal not in self._coming:
                arrival, within, _ = self._course.part(ordinal - 1)
                by_arrival.setdefault(arrival, {})[ordinal] = within
        parts, key = self._parts, epoch_key(seed, self._epoch)
        for arrival, found in by_arrival.items():
            numbers = parts.numbers_at(key, arrival, np.array(list(found.values())))
            self._coming.update(zip(found, numbers.tolist(), strict=True))
        if self.prefetcher and parts.listed:
            coming = [self._coming[ordinal] for ordinal in ordinals]
            named = [number for number in coming if isinstance(parts.inputs[number], str)]
            self.prefetcher.expect([parts.inputs[n] for n in named], map(parts.listed, named))

    def _reopen(self, slot: int, part: int, given: int, load: LoadContext) -> Iterator[Any]:
        """Opens a part, and reads past the samples that it has `given` already."""
        parts = self._parts
        load.workspace.mark((parts.id, part << SAMPLE_BITS))
        values: Iterator[Any] = self._call(
            lambda: iter(parts.read(trees.fresh(parts.inputs[part]))), part, 0, load
        )
        _, _, takes = self._course.part(self._ordinals[slot] - 1)
        values = compress(values, takes)
        for passed in range(given):
            load.workspace.mark((parts.id, part << SAMPLE_BITS | passed))
            if self._call(partial(next, values, _END), part, passed + 1, load) is _END:
                raise SourceError(
                    f"{parts.name_of(part)} ends after {passed} samples, but had given {given} "
                    "when the state was saved. read(part) must yield the same samples each time."
                )
        return values

    def _call(self, call: Callable[[], Any], part: int, number: int, load: LoadContext) -> Any:
        """Calls into `read`. `number` is 0 for opening the part, and counts samples from 1."""
        return load.call_user(self._parts.info, (self._epoch, part, number), call)


class Stretch(NamedTuple):
    """The arguments of the task that reads a window."""

    epoch: int
    number: int
    size: int
    place: tuple[int, ...]
    """At or before that window. A reader that has lost its own place starts from here."""
    origin: int
    """A digest of the place from which these consecutive windows began.

    A window is prefetched before its own place is known, so its task's key holds only its number.
    After `adopt`, two places can have the same number, and this tells them apart.
    """
    course: Course


Read: TypeAlias = WindowInput[Task[Stretch]]


@dataclass(eq=False, repr=False)
class StreamFeed(Member):
    """Gives a `WindowNode` its input windows, each the result of a task that reads the stream."""

    parts: StreamParts
    interleave: int | None
    """How many parts the user asked to have open at once."""
    window: int | None
    title: str = field()
    sizes: int | None
    """A digest of the parts' sizes, where they are files."""
    lanes: int = 1

    endless = False
    partition = WHOLE

    def __post_init__(self) -> None:
        self.id, self.info = self.parts.id, self.parts.info
        self.entry_name = self.info.entry("stream")
        self.default_window = 256 if self.parts.info.lane else 1024
        parts, (lane, lanes) = len(self.parts.inputs), self.parts.lane
        self.grown = self.info.entry(GROWN)
        self._is_dealt = bool(self.parts.dealing) and lanes > 1
        self._most_parts = parts if self._is_dealt else len(in_turn(parts, lane, lanes).ordinals)
        self.first_place = (0,) * (3 + 2 * self._slots(parts))
        self._course = lru_cache(2)(self._find_course)
        # All lanes cut one line. They may be in different epochs, so several are kept.
        self._edges = self.info.once(lambda: lru_cache(64)(self.parts.edges), self.parts.salts)
        self._readers: dict[tuple[int, ...], StreamReader] = {}
        # For a place that a window has led to, a list that holds that window's origin.
        self._origin = lru_cache(4096)(lambda seed, epoch, size, place, deliveries: list[int]())

    @property
    def shuffles(self) -> bool:
        return bool(self.parts.salts)

    def inputs(self) -> Sequence[Node]:
        return ()

    def members(self) -> Iterator[Member]:
        yield self

    def layouts(self) -> list[int]:
        return []

    def record(self, index: int) -> Record:
        part, place = divmod(index, 2**SAMPLE_BITS)
        return Record(self.title, place, self.parts.unique_name(part))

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
        self._admit_interleave(carry, adopt)
        if self.grown in carry:
            admit_deliveries(carry, self.grown, len(self.parts.inputs), adopt)
        most_parts = len(self.parts.inputs) if self.grown in carry else self._most_parts
        _, turn, opened, ordinals, _ = Place.of(
            entry(carry, self.entry_name, self.first_place, adopt)
        )
        if turn < len(ordinals) and max(ordinals) <= opened <= most_parts:
            return True
        if not adopt:
            raise corrupt_state(
                f"its entry {self.entry_name!r} names parts that the stream does not have"
            )
        self.restart(carry)
        return False

    def _admit_interleave(self, carry: Entries, adopt: bool) -> None:
        """Refuses `interleave=1` for a run with a chosen one. Its fingerprint is the same."""
        name = Choices.name(self.info.branch, "interleave")
        if self.interleave is None or name not in carry:
            return
        if not adopt:
            raise StateMismatch(
                f"The state has {carry[name][0]} parts of the stream open at once. Leave out "
                "interleave=, or begin the epoch again with pipeline.adopt(state, inexact=True)."
            )
        del carry[name]

    def _admit_sizes(self, carry: Entries, adopt: bool) -> None:
        """Refuses a state that was saved when the files had other sizes."""
        name = "~" + self.parts.info.entry("files")
        if self.sizes is None or not (adopt or name in carry):
            return
        if not adopt and carry[name] != (self.sizes,):
            raise StateMismatch(
                f"A file of the stream{f' {self.title!r}' if self.title else ''} has another size "
                "than when the state was saved, so samples could be lost or repeated. Put the "
                "files back, or go on from the same place with "
                "pipeline.adopt(state, inexact=True)."
            )
        carry[name] = (self.sizes,)

    def _slots(self, parts: int) -> int:
        """How many parts this lane has open at once, if the stream has so many."""
        lane, lanes = self.parts.lane
        own = min(-(-parts // lanes) + 1, parts)
        if not self._is_dealt:
            own = len(in_turn(parts, lane, lanes).ordinals)
        return min(self.interleave or self.info.chosen("interleave") or 1, own)

    def _find_course(self, seed: int, epoch: int, deliveries: Deliveries) -> Course:
        own, sizes = sizes_in(epoch, deliveries, len(self.parts.inputs))
        arrivals = [Arrival(n, *edges) for n, edges in enumerate(itertools.pairwise([0, *sizes]))]
        if self._is_dealt:
            shares = [
                by_size(self._edges(seed, epoch, arrival), *self.parts.lane) for arrival in arrivals
            ]
        else:
            shares = [
                in_turn(arrival.stop - arrival.start, *self.parts.lane) for arrival in arrivals
            ]
        return Course(arrivals, shares, list(map(self._slots, sizes)), own, self.shuffles)

    def take_over(self, other: "StreamFeed") -> None:
        """Goes on with the open readers of the same stream in another pipeline."""
        self._readers, self._origin = other._readers, other._origin

    def pause(self) -> None:
        """Drops what this process's idle readers have prefetched. They keep their places."""
        for key in list(self._readers):
            if key[0] == os.getpid() and (reader := self._readers.pop(key, None)):
                if reader.prefetcher:
                    reader.prefetcher.pause()
                self._readers[key] = reader

    def restart(self, carry: Entries) -> None:
        carry[self.entry_name] = self.first_place

    def _input(self, seed: int, stretch: Stretch) -> Read:
        key = seed, stretch.epoch, stretch.number, stretch.size, stretch.origin
        task = Task((self.id, *key), self.entry_name, seed, stretch, pinned=True)
        return WindowInput(key, task, (task,), {})

    def open(
        self, context: PlanContext, epoch: int, spec: WindowSpec, begun: bool
    ) -> Planning[Read | None]:
        yield from ()
        numbers = context.carry[self.entry_name]
        place = Place.of(numbers)
        deliveries = deliveries_in(context.carry, self.grown, epoch)
        course = self._course(context.seed, epoch, deliveries)
        parts, _ = course.at_window(place.window)
        if place.opened >= parts and not any(place.ordinals + place.given):
            return None
        known = self._origin(context.seed, epoch, spec.size, numbers, course.deliveries)
        origin = known[0] if known else digest(numbers, *course.deliveries)
        stretch = Stretch(epoch, place.window, spec.size, numbers, origin, course)
        return self._input(context.seed, stretch)

    def close(self, carry: Entries, window: Read, summary: Summary) -> None:
        carry[self.entry_name] = summary.place
        task = window.args
        epoch, size = task.args.epoch, task.args.size
        known = self._origin(task.seed, epoch, size, summary.place, task.args.course.deliveries)
        if not known:
            known.append(task.args.origin)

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
        # A failed part shifts the samples of every partition, so every partition gets the failure.
        rows = sorted({*own, *read.failures})
        return (load.marked(read.sample(row)) for row in rows), read.place

    def compute(self, task: Task[Stretch], load: LoadContext) -> tuple[Outputs, Summary]:
        """Reads and shuffles one window."""
        epoch, number, size, *_ = task.args
        samples, place = self._read(task.args, load)
        if self.parts.salts and samples:
            key, rows = epoch_key(task.seed, epoch), np.arange(len(samples))
            order = self.parts.shuffled(key, len(samples), rows, *split(number))
            samples = [samples[row] for row in order.tolist()]
            samples.sort(key=lambda sample: sample.error is None)  # Failures come first.
        for offset, sample in enumerate(samples):
            sample.position = number * size + offset
            if isinstance(sample.value, SourceError):  # Yielded by a reader that can go on.
                sample.error = load.failure(self.parts.info, sample, sample.value)
        outputs = replace(Outputs.of(samples, load.workspace.empty), place=place)
        return outputs, outputs.summary()

    def _read(self, stretch: Stretch, load: LoadContext) -> tuple[list[Sample], tuple[int, ...]]:
        """A window's samples, and the place after them. It keeps the reader for the next one."""
        epoch, number, size, place, origin, course = stretch
        # A reader is taken out while in use, so that threads never share one. The process id
        # makes a forked child open its own.
        reading = os.getpid(), load.seed, epoch, size, origin
        reader = self._readers.pop((*reading, number), None)
        self.pause()  # Any other reader was left behind by a jump to another state.
        reader = reader or StreamReader(self.parts, epoch, course, Place.of(place))
        prefetcher = reader.prefetcher
        if prefetcher:
            in_all = min(_PREFETCH_BYTES, load.workspace.memory_limit // _PREFETCH_SHARE)
            prefetcher.set_limit(in_all // load.streams)
        with prefetcher.in_use() if prefetcher else nullcontext():
            samples = list(load.until_fatal(self._up_to(reader, number, size, load)))
        if reader.number > number:  # Otherwise a failure has ended it, and it is dropped.
            for stale in list(self._readers)[:-1]:
                self._readers.pop(stale, None)
            self._readers[*reading, number + 1] = reader
        elif prefetcher:
            prefetcher.pause()
        return samples, reader.place

    def _up_to(
        self, reader: StreamReader, number: int, size: int, load: LoadContext
    ) -> Iterator[Sample]:
        """The samples of window `number`, after any failures in the windows that it skips."""
        while reader.number < number:
            yield from (sample for sample in reader.window(size, load) if sample.error)
        yield from load.watched(self.parts.info, reader.window(size, load))

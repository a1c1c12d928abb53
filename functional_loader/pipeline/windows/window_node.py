"""The one mechanism behind every data-dependent stage.

What feeds it is cut into windows that never cross an epoch. A window becomes its outputs by a pure
task. The carry names the open window, in the feed's entry, and how many outputs it has given.
"""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, log2
from operator import attrgetter
from typing import Any, NamedTuple

from functional_loader.errors import PipelineError, StateMismatch
from functional_loader.pipeline.draws import entropy
from functional_loader.pipeline.failures import verdict
from functional_loader.pipeline.load import LoadContext, Op, run_each
from functional_loader.pipeline.node import Member, Rows, SampleNode
from functional_loader.pipeline.plan import (
    Ahead,
    Barren,
    Entries,
    Group,
    PlanContext,
    Planning,
    Results,
    Span,
    Summary,
    Task,
    entry,
)
from functional_loader.pipeline.sample import Address, Sample, addresses
from functional_loader.pipeline.site import WHOLE, Shard
from functional_loader.pipeline.windows.feeds import Feed, WindowInput, WindowSpec
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.outputs import DEFAULT_WINDOW, WindowStep

# JOINED: What a user is told of windows that take too much memory, or that keep giving nothing.


_LARGE, _LARGE_IN_ALL = 2**28, 2**30
"""Bytes in one window, and in all those that a pipeline holds at once."""

_BARREN_SAMPLES, _BARREN_WINDOWS = 2_000_000, 256
"""So many in a row with no output are taken for a mistake, which would otherwise be a hang."""


def excess(size: int, windows: int) -> float:
    """Above 1 if it is too much to hold this many windows of `size` bytes each."""
    return max(size / _LARGE, size * windows / _LARGE_IN_ALL)


def warn_of_size(size: int, windows: int, samples: int, label: str) -> None:
    """The default windows count samples, whatever their size, and are part of the format."""
    smaller = 2 ** max(int(log2(samples / excess(size, windows) / 4)), 0)
    each = f", and {windows} parts or lanes hold one each" if windows > 1 else ""
    warnings.warn(
        f"A window of {samples:,} samples takes about {size / 1e6:,.0f} MB{each}. Give "
        f"window={smaller} to {label}. That changes the order, so do it as a run begins.",
        stacklevel=1,
    )


def check_barren(windows: int, samples: int, why: Callable[[], str]) -> None:
    """For a run of `windows` that gave no output, each made of this many samples."""
    if windows >= max(_BARREN_SAMPLES // samples, _BARREN_WINDOWS):
        raise PipelineError(
            f"Giving up after {windows * samples:,} samples in a row: {why()}. If that is as it "
            "should be, leave those records out with a subset."
        )


# JOINED: A window's entry of checks and counts in the carry.


class Note(NamedTuple):
    """What a state knows of its windows beside its place. Those of the first release lack it."""

    digest: int
    """Of the open window, or 0."""
    window: int
    row_length: int
    outputs: int
    """Given since `init`."""
    tokens: int

    def after(self, summary: Summary, offset: int, stop: int, label: str) -> "Note":
        """The note once a window has given its outputs from `offset` to `stop`."""
        if offset and self.digest and summary.digest not in (self.digest, 0):
            raise StateMismatch(
                f"The open window of {label} has other outputs than when the state was "
                "saved, so samples would be lost and repeated: a function or the data changed. To "
                "leave records out, undo that and use pipeline.exclude(records). To go on all the "
                "same, use pipeline.adopt(state)."
            )
        before, given = summary.tokens, max(stop - offset, 0)
        tokens = 0 if before is None or not given else before.item(stop) - before.item(offset)
        return self._replace(
            digest=summary.digest, outputs=self.outputs + given, tokens=self.tokens + tokens
        )


# JOINED: Which of a window's outputs stands in for one that `exclude` leaves out.


def substitute(
    row: int,
    among: range,
    records: Callable[[int], tuple[Address, ...]],
    epoch: int,
    pads: bool,
    load: LoadContext,
) -> int:
    """The row or, if it is excluded, another `among` those of its window or group."""
    if not load.excludes(own := records(row)):
        return row
    first = int.from_bytes(entropy(load.seed, epoch, *own[0])[:8], "little")
    for number in range(first, first + len(among)):
        if not load.excludes(records(other := among[number % len(among)])):
            return other
    if pads:
        return row  # It is marked invalid.
    raise PipelineError(
        f"exclude finds no substitute for {load.catalogue(own[0])}, since its window or "
        "group holds nothing else. Leave it out with a filter and go on with "
        'pipeline.adopt(state), or use remainder="pad" in a group.'
    )


class Taken(NamedTuple):
    """The detail of a span: which outputs of which window."""

    task: Task
    offset: int
    group: Group | None
    summary: Summary | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Taken, (self.task, self.offset, self.group, None)  # Only planning needs the summary.


@dataclass(eq=False, repr=False)
class WindowNode(SampleNode, Member):
    id: str
    """The name of its entry in the carry, and of its tasks' track."""
    feed: Feed
    steps: tuple[tuple[tuple[Op, ...], WindowStep], ...] = ()
    """Each with the maps that stand just above it."""
    own: Shard = WHOLE
    """Which of each window's samples are kept, where `partition` stands directly on the feed."""

    what = (
        "a stream or a data-dependent stage, whose samples have no index. Move it above. To divide "
        "a stream into sets, give each its own parts, or choose by filter."
    )
    has_tasks = True

    def __post_init__(self) -> None:
        self.endless, self.uneven = self.feed.endless, self.partition.count > 1
        self.row_length = next((s.row_length for _, s in self.steps[::-1] if s.row_length), 0)
        self._note, self.resized = f"~{self.id}", f"{self.id}:resized"
        self.lanes = self.feed.lanes
        self.last = self.steps[-1][1] if self.steps else WindowStep()
        sharing: list[Feed | WindowStep] = [self.feed, *(step for _, step in self.steps)]
        asked = sorted({each.window for each in sharing if each.window})
        if len(asked) > 1:
            raise self.last.info.refuse(
                f"shares one window with the data-dependent stages above it, which cannot be both "
                f"{asked[0]} and {asked[1]}. Give window= once."
            )
        self._may_warn = not asked  # Once, and only of a size that the user did not choose.
        size = asked[0] if asked else max(each.default_window for each in sharing)
        self.spec = WindowSpec(size or DEFAULT_WINDOW, self.own)

    @property
    def partition(self) -> Shard:
        return self.feed.partition if self.own == WHOLE else self.own

    @property
    def window(self) -> int:
        return self.spec.size

    def inputs(self) -> Sequence[SampleNode]:
        return self.feed.inputs()

    def members(self) -> Iterator[Member]:
        yield self
        yield from self.feed.members()

    def layouts(self) -> list[int]:
        return self.feed.layouts()

    def why_empty(self) -> str:
        labels = " or ".join(repr(step.info.label) for _, step in self.steps)
        return f"stage {labels} keeps nothing" if labels else "its parts yield no samples"

    def note(self, carry: Entries) -> Note | None:
        found = carry.get(self._note, ())
        return Note(*found) if len(found) == len(Note._fields) else None

    def _spec(self, carry: Entries) -> WindowSpec:
        """A window that was open when `adopt` changed the row length keeps its size."""
        size = carry.get(self.resized)
        return self.spec._replace(size=size[0]) if size and size[0] else self.spec

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        (offset,) = entry(carry, self.id, (0,), adopt)
        if not self.feed.admit(carry, cursor, self._spec(carry), offset > 0, adopt):
            self._close(carry)
        if adopt:
            note = self.note(carry) or Note(0, 0, 0, cursor, 0)
            cut = {"window": self._spec(carry).size, "row_length": self.row_length}
            carry[self._note] = tuple(note._replace(digest=0, **cut))
        return cursor

    def restart(self, carry: Entries) -> None:
        self._close(carry)
        self.feed.restart(carry)

    def _close(self, carry: Entries) -> None:
        carry[self.id] = (0,)
        carry.pop(self.resized, None)
        if note := self.note(carry):
            carry[self._note] = tuple(note._replace(digest=0, window=self.window))

    def _advance(self, carry: Entries, summary: Summary, offset: int, stop: int) -> None:
        carry[self.id] = (stop,)
        if note := self.note(carry):
            carry[self._note] = tuple(note.after(summary, offset, stop, self._label))

    @property
    def _label(self) -> str:
        return self.last.info.label if self.steps else "stream"

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[Taken]]]:
        """A window that forms batches of its own gives exactly one of them, whatever `count`."""
        carry, spans, barren = context.carry, [], None
        while count > 0:
            (offset,) = carry[self.id]
            window = yield from self.feed.open(context, epoch, self._spec(carry), offset > 0)
            if window is None:
                break
            task = self._task(context.seed, window)
            if passed := context.results.barren(task):
                carry.update((barren := passed).after)
                check_barren(barren.windows, self.window, self.why_empty)
                continue
            summary = yield from self._summary(context, window, task)
            stop, group = _next_outputs(summary, offset, count)
            _raise_failures(context, summary, stop)
            self._advance(carry, summary, offset, stop)
            if stop >= summary.size:
                self._close(carry)
                self.feed.close(carry, window, summary)
            if (size := stop - offset) > 0:
                taken = Taken(task, offset, group, summary)
                spans.append(Span(epoch, cursor, size, taken))
                cursor, count, barren = cursor + size, 0 if group else count - size, None
            elif not summary.size:
                first, windows, _ = barren or Barren(task.key, 0, {})
                after = {n: carry[n] for n in self.entries if n in carry and n != self._note}
                barren = Barren(first, windows + 1, after)
                context.results.passed(task, barren)
                check_barren(barren.windows, self.window, self.why_empty)
        return spans

    def _task(self, seed: int, window: WindowInput) -> Task:
        if not self.steps and self.own == WHOLE and isinstance(window.args, Task):
            return window.args  # What a stream's reader gives needs no more work.
        return Task((self.id, *window.key), self.id, seed, window.args, window.needs)

    def _summary(self, context: PlanContext, window: WindowInput, task: Task) -> Planning[Summary]:
        def following(count: int) -> Ahead:
            wanted = 0 if self.resized in context.carry else ceil(count * context.share)
            later, awaited = self.feed.following(context, window, self.spec, wanted)
            return Ahead([self._task(context.seed, each) for each in later], awaited)

        while True:
            summary = context.results.summary(task)
            awaited = context.results.expect(self.id, task.key, following)
            if summary is not None:
                if self._may_warn and excess(summary.bytes, context.windows) > 1:
                    self._may_warn = False
                    warn_of_size(summary.bytes, context.windows, self.window, self._label)
                return summary
            yield [task, *awaited]

    def _needs(
        self, seed: int, span: Span[Taken], rows: Rows, results: Results
    ) -> tuple[Task, ...]:
        return (span.detail.task,)

    def compute(self, task: Task, load: LoadContext) -> tuple[Any, Summary]:
        samples, place = self.feed.load(task.args, self.spec, load)
        outputs = self.last.collect(self._before_last(samples, load), load)
        outputs.place = place
        return outputs, outputs.summary()

    def _before_last(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        for ops, step in self.steps:
            samples = load.until_fatal(run_each(ops, samples, load))
            if step is not self.last:
                samples = step.apply(samples, load)
        return samples

    def _load(self, span: Span[Taken], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        if load.excluded and not self.last.row_length:  # `pack` makes padding of them instead.
            return run_each(self.ops, self._substituted(span, rows, load), load)
        return run_each(self.ops, self._outputs(span.detail, rows, load), load)

    def _substituted(self, span: Span[Taken], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """The outputs, with others in place of excluded ones. Those get draws of their own."""
        task, offset, group, _ = span.detail
        among = range(span.size) if group else range(-offset, load.inputs[task.key].size - offset)
        records = partial(self._records, span.detail, load=load)
        pads = isinstance(self.last, Grouping) and self.last.remainder == "pad"
        others = [substitute(row, among, records, span.epoch, pads, load) for row in rows]
        samples = self._outputs(span.detail, others, load)
        for sample, row, other in zip(samples, rows, others, strict=True):
            own = (*sample.draw_path, span.start + row)
            yield sample if row == other else replace(sample, draw_path=own)

    def _outputs(self, taken: Taken, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        stored = load.take(taken.task.key, len(rows))
        yield from self.last.outputs(stored, (taken.offset + row for row in rows), load)

    def _survey(self, span: Span[Taken], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        for row in rows:
            records = self._records(span.detail, row, load)
            if self.last.row_length:  # In a packed row, the excluded ones are padding.
                records = tuple(record for record in records if record not in load.excluded)
            yield Sample(None, records, 0, 0)

    def _records(self, taken: Taken, row: int, load: LoadContext) -> tuple[Address, ...]:
        stored = load.inputs[taken.task.key]
        return addresses([stored.store[piece[0]] for piece in stored.pieces(taken.offset + row)])


def _raise_failures(context: PlanContext, summary: Summary, stop: int) -> None:
    """A failure before those that are taken counts too: it is new, and has shifted what follows."""
    for offset, error in summary.failures.items() if context.strict else ():
        if offset < stop and (not context.below_windows or verdict(error).final):
            raise error


def _next_outputs(summary: Summary, offset: int, count: int) -> tuple[int, Group | None]:
    """Where the outputs that are taken from `offset` on stop, and their group if they are one."""
    if not summary.groups or offset >= summary.size:
        return min(offset + count, summary.size), None
    group = summary.groups[bisect_right(summary.groups, offset, key=attrgetter("stop"))]
    return group.stop, group

"""The node behind every data-dependent stage, such as `filter`, `pack` and `group`.

A feed cuts the upstream samples into windows, which never cross an epoch. A pure task turns each
window into its outputs. The state holds where the open window is (in the feed's entry of the
carry) and how many outputs it has given (in this node's entry). So a resume computes one window
again, and no sample is ever stored in a state.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from functional_loader._util.hashing import entropy
from functional_loader.errors import PipelineError, StateMismatch
from functional_loader.pipeline.failures import verdict
from functional_loader.pipeline.load import LoadContext, Op, run_each
from functional_loader.pipeline.node import Member, Node, Rows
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
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.sample import Address, Sample, addresses
from functional_loader.pipeline.site import WHOLE, Shard
from functional_loader.pipeline.windows.feeds import Feed, RangeFeed, WindowInput, WindowSpec
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.mixed import MixedWindows
from functional_loader.pipeline.windows.outputs import (
    DEFAULT_WINDOW,
    EarlierRows,
    Outputs,
    Store,
    WindowStep,
)
from functional_loader.state import corrupt_state

_BARREN_SAMPLES, _BARREN_WINDOWS = 2_000_000, 256
"""This many in a row with no output are an error. Without a limit, the loader could hang."""


class Note(NamedTuple):
    """The carry's checks and counts for a window node. They decide no record.

    States of the first release have no note.
    """

    digest: int
    """Of the open window's outputs, or 0 if it is not known."""
    window: int
    row_length: int
    outputs: int
    """Given since `init`."""
    tokens: int
    """In the packed rows given since `init`."""

    def after(self, summary: Summary, offset: int, stop: int, label: str) -> "Note":
        """The note once a window has given its outputs from `offset` to `stop`."""
        if offset and self.digest and summary.digest not in (self.digest, 0):
            raise StateMismatch(
                f"The open window of {label} has other outputs than when the state was "
                "saved, so samples would be lost and repeated: a function or the data changed. To "
                "leave records out, undo that and use pipeline.exclude(records). To go on all the "
                "same, use pipeline.adopt(state, inexact=True)."
            )
        given = max(stop - offset, 0)
        tokens = 0
        if given and summary.tokens is not None:
            tokens = summary.tokens.item(stop) - summary.tokens.item(offset)
        return self._replace(
            digest=summary.digest, outputs=self.outputs + given, tokens=self.tokens + tokens
        )


class WindowWork(NamedTuple):
    """The arguments of the task that computes a window."""

    feed_args: Any
    earlier: EarlierRows


class Taken(NamedTuple):
    """The detail of a span: which outputs of which window."""

    task: Task
    offset: int
    group: Group | None
    summary: Summary | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Taken, (self.task, self.offset, self.group, None)  # Only planning needs the summary.


Peers: TypeAlias = Callable[[int, LoadContext], Iterator[Sample]]
"""Gives the window's samples that have a group's key, from the given one on, wrapping around."""


FILLER = bytes([False])
"""The `valid` of a single sample that is only filler."""


class GroupOp(Op):
    """An op downstream of `group` that needs the other samples with the same key."""

    skips_rows = False
    """Whether it may mark a sample as filler, by setting its `valid` to `FILLER`."""

    def in_group(self, peers: Peers, upstream: tuple[Op, ...]) -> Op:
        """The op for one group. `upstream` has the ops between the window and this one."""
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class WindowNode(Node, Member):
    """Consecutive data-dependent stages and the maps between them, which share one window."""

    id: str
    """The name of its entry in the carry, and of its tasks' track."""
    feed: Feed
    steps: tuple[tuple[tuple[Op, ...], WindowStep], ...] = ()
    """Each stage's work, with the maps that stand just upstream of it."""
    own: Shard = WHOLE
    """This host's share of each window's samples, if `partition` directly follows the feed."""
    chosen: int | None = None
    """The size that `init` chose. A `window=` on any of the stages comes first."""

    what = (
        "a stream or a data-dependent stage, whose samples have no index. Move it upstream. To "
        "divide a stream into sets, give each its own parts, or choose by filter."
    )
    has_tasks = True

    def __post_init__(self) -> None:
        self.endless, self.uneven = self.feed.endless, self.partition.count > 1
        row_lengths = [step.row_length for _, step in self.steps if step.row_length]
        self.row_length = row_lengths[-1] if row_lengths else 0
        self._note, self.resized = f"~{self.id}", f"{self.id}:resized"
        self.lanes, self.grown = self.feed.lanes, self.feed.grown
        self.mixed: MixedWindows | None = None
        if isinstance(self.feed, RangeFeed) and isinstance(self.feed.upstream, MixNode):
            steps = [step for _, step in self.steps]
            self.mixed = MixedWindows(self.feed, self.feed.upstream, steps, self.row_length)
        self.last = self.steps[-1][1] if self.steps else WindowStep()
        sharing: list[Feed | WindowStep] = [self.feed, *(step for _, step in self.steps)]
        asked = sorted({each.window for each in sharing if each.window})
        if len(asked) > 1:
            raise self.last.info.refuse(
                "shares one window with the data-dependent stages upstream of it, which cannot be "
                f"both {asked[0]} and {asked[1]}. Give window= once."
            )
        if asked and not self.feed.window:
            self._check_who_sets_the_size(asked[0])
        size = asked[0] if asked else self.chosen or max(each.default_window for each in sharing)
        self.spec = WindowSpec(size or DEFAULT_WINDOW, self.own)

    def _check_who_sets_the_size(self, size: int) -> None:
        """Refuses a `window=` on a stage such as `filter` that would change another's result."""
        steps = [step for _, step in self.steps]
        groupings = [step for step in steps if isinstance(step, Grouping)]
        if (groupings or self.feed.shuffles) and not any(step.window for step in groupings):
            setter = next(step for step in steps if step.window)
            affected = groupings[0].info.label if groupings else "the shuffled stream"
            raise setter.info.refuse(
                f"shares one window with {affected}, whose result its window={size} would change. "
                f"Leave that out, or give window={size} to {affected}."
            )

    @property
    def partition(self) -> Shard:
        return self.feed.partition if self.own == WHOLE else self.own

    @property
    def window(self) -> int:
        return self.spec.size

    def inputs(self) -> Sequence[Node]:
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

    def open_spec(self, carry: Entries) -> WindowSpec:
        """A window that was open when `adopt` changed the row length keeps its size.

        The entry `resized` holds that size, and then the pairs that `_earlier_rows` reads.
        """
        resized = carry.get(self.resized)
        return self.spec._replace(size=resized[0]) if resized and resized[0] else self.spec

    def _earlier_rows(self, carry: Entries) -> EarlierRows:
        """What the open window gave before `adopt` changed the row length."""
        if self.resized not in carry:
            return ()
        numbers = carry[self.resized][1:]
        if len(numbers) % 2 or not all(numbers):
            raise corrupt_state(f"its entry {self.resized!r} holds no pairs of row length and rows")
        return tuple(zip(numbers[::2], numbers[1::2], strict=True))

    def has_begun(self, carry: Entries) -> bool:
        """Whether a window is open and has given outputs."""
        return carry[self.id][0] > 0 or bool(self._earlier_rows(carry))

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        entry(carry, self.id, (0,), adopt)
        is_intact = self.feed.admit(
            carry, cursor, self.open_spec(carry), self.has_begun(carry), adopt
        )
        if not is_intact:
            self._close(carry)
        if adopt:
            fresh = Note(digest=0, window=0, row_length=0, outputs=cursor, tokens=0)
            note = self.note(carry) or fresh
            window = self.open_spec(carry).size
            note = note._replace(digest=0, window=window, row_length=self.row_length)
            carry[self._note] = tuple(note)
        if self.mixed:
            known = self.note(carry)
            outputs = known.outputs if known else cursor
            self.mixed.admit(carry, outputs, self.has_begun(carry), has_notes=bool(known))
        return cursor

    def restart(self, carry: Entries) -> None:
        self._close(carry)
        self.feed.restart(carry)

    def _close(self, carry: Entries) -> None:
        carry[self.id] = (0,)
        carry.pop(self.resized, None)
        if self.mixed:
            self.mixed.close(carry, self.window)
        if note := self.note(carry):
            carry[self._note] = tuple(note._replace(digest=0, window=self.window))

    def _advance(self, carry: Entries, summary: Summary, offset: int, stop: int) -> None:
        carry[self.id] = (stop,)
        if self.mixed and stop > offset:
            self.mixed.count(carry, summary, offset, stop - offset)
        if note := self.note(carry):
            carry[self._note] = tuple(note.after(summary, offset, stop, self._label))

    @property
    def _label(self) -> str:
        return self.last.info.label if self.steps else "stream"

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[Taken]]]:
        """The next `count` outputs or, if the window forms batches, exactly one of those."""
        carry = context.carry
        spans: list[Span[Taken]] = []
        barren: Barren | None = None
        while count > 0:
            (offset,) = carry[self.id]
            begun, earlier = self.has_begun(carry), self._earlier_rows(carry)
            window = yield from self.feed.open(context, epoch, self.open_spec(carry), begun)
            if window is None:
                break
            task = self._task(context.seed, window, earlier)
            known_barren = context.results.barren(task)
            if known_barren:
                barren = known_barren
                carry.update(barren.after)
                self._check_barren(barren)
                continue
            summary = yield from self._summary(context, window, task)
            if summary.refusal and context.strict and not epoch and not cursor:
                raise PipelineError(summary.refusal)
            if self.mixed and not earlier and self.mixed.shorten(carry, summary, offset, begun):
                # The digest is checked one last time, since the shorter window has another.
                self._advance(carry, summary, offset, offset)
                self._advance(carry, summary._replace(digest=0), offset, offset)
                continue
            stop, group = _next_outputs(summary, offset, count)
            _raise_failures(context, summary, stop)
            self._advance(carry, summary, offset, stop)
            if stop >= summary.size:
                self._close(carry)
                self.feed.close(carry, window, summary)
            size = stop - offset
            if size > 0:
                spans.append(Span(epoch, cursor, size, Taken(task, offset, group, summary)))
                cursor += size
                count = 0 if group else count - size
                barren = None
            elif not summary.size and not earlier:
                barren = self._pass_barren(context, task, barren)
        return spans

    def _pass_barren(self, context: PlanContext, task: Task, barren: Barren | None) -> Barren:
        """Adds a window with no outputs to those in `barren`, so that later plans jump them."""
        first, windows, _ = barren or Barren(task.key, 0, {})
        carry = context.carry
        names = (
            [*self.entries, self.feed.limit] if isinstance(self.feed, RangeFeed) else self.entries
        )
        after = {name: carry[name] for name in names if name in carry and name != self._note}
        barren = Barren(first, windows + 1, after)
        context.results.passed(task, barren)
        self._check_barren(barren)
        return barren

    def _check_barren(self, barren: Barren) -> None:
        if barren.windows >= max(_BARREN_SAMPLES // self.window, _BARREN_WINDOWS):
            raise PipelineError(
                f"Giving up after {barren.windows * self.window:,} samples in a row: "
                f"{self.why_empty()}. If that is as it should be, leave those records out with a "
                "subset."
            )

    def _task(self, seed: int, window: WindowInput, earlier: EarlierRows = ()) -> Task:
        if not self.steps and self.own == WHOLE and isinstance(window.args, Task):
            return window.args  # What a stream's reader gives needs no more work.
        key = self.id, *window.key, *earlier
        work = WindowWork(window.args, earlier)
        documents = (self.id, *window.key) if self.last.row_length else None
        return Task(
            key,
            self.id,
            seed,
            work,
            window.needs,
            documents=documents,
            keeps_needs=self.mixed is not None,
        )

    def _summary(self, context: PlanContext, window: WindowInput, task: Task) -> Planning[Summary]:
        """Waits for the window's task, and tells the scheduler which windows to prefetch."""

        def following(count: int) -> Ahead:
            wanted = 0 if self.resized in context.carry else ceil(count * context.share)
            later, awaited = self.feed.following(context, window, self.spec, wanted)
            return Ahead([self._task(context.seed, each) for each in later], awaited)

        while True:
            summary = context.results.summary(task)
            awaited = context.results.expect(self.id, task.key, following)
            if summary is not None:
                return summary
            yield [task, *awaited]

    def _needs(
        self, seed: int, span: Span[Taken], rows: Rows, results: Results
    ) -> tuple[Task, ...]:
        return (span.detail.task,)

    def compute(self, task: Task, load: LoadContext) -> tuple[Any, Summary]:
        feed_args, earlier = task.args
        if task.reuses:
            outputs = self.last.after_rows(earlier).collect_again(load.take(task.reuses, 0), load)
            return outputs, outputs.summary()
        samples, place = self.feed.load(feed_args, self.spec, load)
        outputs = self.last.after_rows(earlier).collect(self._before_last(samples, load), load)
        outputs.place = place
        return outputs, outputs.summary()

    def samples_of(self, task: Task, stored: Outputs, load: LoadContext) -> Store:
        """The samples that the layout of a task's result numbers. Their values must not be used."""
        return stored.store

    def _before_last(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        """The samples after all the maps, and after every stage but the last."""
        for ops, step in self.steps:
            samples = load.until_fatal(run_each(ops, samples, load))
            if step is not self.last:
                samples = step.apply(samples, load)
        return samples

    def _load(self, span: Span[Taken], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        ops = self.ops
        if span.detail.group:
            ops = ops_in_group(ops, partial(self._peers, span.detail))
        if load.excluded and not self.last.row_length:  # `pack` makes padding of them instead.
            return run_each(ops, self._substituted(span, rows, load), load)
        return run_each(ops, self._outputs(span.detail, rows, load), load)

    @cached_property
    def has_columns(self) -> bool:
        return self.last.has_columns and all(op.passive for op in self.ops)

    def _gather(self, span: Span[Taken], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        if not self.has_columns or load.one_by_one:
            return self._load(span, rows, load)
        return run_each(self.ops, self._outputs(span.detail, rows, load, whole=True), load)

    def _peers(self, taken: Taken, first: int, load: LoadContext) -> Iterator[Sample]:
        """See `Peers`. It looks through all the window's groups with this key that did not fail."""
        assert taken.group
        stored = load.inputs[taken.task.key]
        offsets: list[int] = []
        start = 0
        for group in stored.groups:
            if group.key == taken.group.key and start not in stored.failures:
                offsets += range(start, group.stop)
            start = group.stop
        first %= len(offsets) or 1
        for offset in offsets[first:] + offsets[:first]:
            yield from self._outputs(taken, [offset - taken.offset], load)

    def _substituted(self, span: Span[Taken], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """The outputs, with others in place of excluded ones. Those get draws of their own."""
        others = [self._substitute(span, row, load) for row in rows]
        samples = self._outputs(span.detail, others, load)
        for sample, row, other in zip(samples, rows, others, strict=True):
            own_path = (*sample.draw_path, span.start + row)
            yield sample if row == other else replace(sample, draw_path=own_path)

    def _substitute(self, span: Span[Taken], row: int, load: LoadContext) -> int:
        """`row` or, if it is excluded, another of its group or window. Rows count from the span."""
        if self._remaining(span.detail, row, load) is not None:
            return row
        records = self._records(span.detail, row, load)
        task, offset, group, _ = span.detail
        among = range(span.size) if group else range(-offset, load.inputs[task.key].size - offset)
        for other in round_from(among, records, span.epoch, load):
            if self._remaining(span.detail, other, load) is not None:
                return other
        if isinstance(self.last, Grouping) and self.last.remainder == "pad":
            return row  # The batch marks it invalid.
        raise no_substitute(records, load)

    def _remaining(self, taken: Taken, row: int, load: LoadContext) -> tuple[Address, ...] | None:
        """The records of the output's samples that are not excluded, or None if all of them are."""
        samples = self._made_of(taken, row, load)
        left = [sample for sample in samples if not load.excludes(sample.records)]
        return None if samples and not left else addresses(left)

    def _outputs(
        self, taken: Taken, rows: Rows, load: LoadContext, whole: bool = False
    ) -> Iterator[Sample]:
        """The outputs in these rows or, if `whole` allows it, one sample with their columns."""
        offsets = [taken.offset + row for row in rows]
        make = self.last.gather if whole else self.last.outputs
        yield from make(self._stored(taken.task, offsets, load), offsets, load)

    def _stored(self, task: Task, offsets: list[int], load: LoadContext) -> Outputs:
        """The window's result, for the outputs at these offsets. A subclass may complete it."""
        stored: Outputs = load.take(task.key, len(offsets))
        return stored

    def _survey(self, span: Span[Taken], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        for row in rows:
            records = self._remaining(span.detail, row, load)
            if records is None:  # A packed row is then all padding. Any other is replaced whole.
                records = () if self.last.row_length else self._records(span.detail, row, load)
            sample = Sample(None, records, 0, 0)
            made_of = self._made_of(span.detail, row, load) if self.ops else []
            if made_of:  # What the maps attach depends on the place that loading gives the output.
                first, stored = made_of[0], load.inputs[span.detail.task.key]
                sample.epoch, sample.position = first.epoch, first.position
                own_path = (stored.row(span.detail.offset + row),)
                sample.draw_path = own_path if self.last.joins else first.draw_path
                for op in self.ops:
                    op.survey(sample, load)
            yield sample

    def _records(self, taken: Taken, row: int, load: LoadContext) -> tuple[Address, ...]:
        return addresses(self._made_of(taken, row, load))

    def _made_of(self, taken: Taken, row: int, load: LoadContext) -> list[Sample]:
        """The samples that make an output. Only their records and places may be used."""
        stored = load.inputs[taken.task.key]
        return [stored.store[number] for number, *_ in stored.pieces(taken.offset + row)]


def ops_in_group(ops: tuple[Op, ...], peers: Peers) -> tuple[Op, ...]:
    """The ops downstream of `group`, for the one group that has these peers."""
    own: tuple[Op, ...] = ()
    for op in ops:
        own += (op.in_group(peers, own) if isinstance(op, GroupOp) else op,)
    return own


def round_from(
    rows: range, records: tuple[Address, ...], epoch: int, load: LoadContext
) -> Iterator[int]:
    """All the rows, in the order in which they are tried as substitutes for excluded records."""
    first = int.from_bytes(entropy(load.seed, epoch, *records[0])[:8], "little")
    return (rows[number % len(rows)] for number in range(first, first + len(rows)))


def no_substitute(records: tuple[Address, ...], load: LoadContext) -> PipelineError:
    return PipelineError(
        f"exclude finds no substitute for {load.catalogue(records[0])}, since its window or "
        "group holds nothing else. Leave it out with a filter and go on with "
        'pipeline.adopt(state, inexact=True), or use remainder="pad" in a group.'
    )


def _raise_failures(context: PlanContext, summary: Summary, stop: int) -> None:
    """Raises the first failure among the window's outputs up to `stop`.

    That includes outputs that were given already. A failure there is new since the state was
    saved, and has shifted the outputs after it.
    """
    if not context.strict:
        return
    for offset, error in summary.failures.items():
        if offset < stop and (not context.feeds_window or verdict(error).final):
            raise error


def _next_outputs(summary: Summary, offset: int, count: int) -> tuple[int, Group | None]:
    """Where the outputs that are taken from `offset` on stop, and their group if they are one."""
    if not summary.groups or offset >= summary.size:
        return min(offset + count, summary.size), None
    group = summary.groups[bisect_right(summary.groups, offset, key=attrgetter("stop"))]
    return group.stop, group

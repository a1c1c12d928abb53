"""The one mechanism behind every data-dependent stage.

What feeds it is cut into windows that never cross an epoch. A window becomes its outputs by a pure
task. The carry names the open window, in the feed's entry, and how many outputs it has given.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import ceil
from time import perf_counter
from typing import Any

from functional_loader.errors import PipelineError
from functional_loader.pipeline.core.load import LoadContext, Sample, run_each
from functional_loader.pipeline.core.node import Node, Rows, SampleNode, entry
from functional_loader.pipeline.core.plan import Entries, PlanContext, Planning, Results, Span, Task
from functional_loader.pipeline.core.site import WHOLE, Shard, StageInfo
from functional_loader.pipeline.windows.feed import Feed, WindowInput, WindowSpec
from functional_loader.pipeline.windows.outputs import DEFAULT_WINDOW, Maps, Summary, WindowStep

_BARREN_SAMPLES, _BARREN_WINDOWS = 2_000_000, 256


class WindowNode(SampleNode):
    what = "a stream or a data-dependent stage, whose samples have no index. Move it above."
    has_needs = True
    window: int
    steps: tuple[WindowStep, ...] = ()

    def __init__(self, site: StageInfo, feed: Feed) -> None:
        self.id, self.feed = site.entry("offset"), feed
        self.endless, self.partition = feed.endless, feed.partition
        self.uneven = feed.partition.count > 1
        self.window = feed.window or feed.default_window or DEFAULT_WINDOW
        self.shape = WindowSpec(self.window, WHOLE)

    @property
    def _stages(self) -> list[WindowStep]:
        return [step for step in self.steps if not isinstance(step, Maps)]

    def through(self, step: WindowStep) -> "WindowNode":
        sharing: list[Any] = [self.feed, *self._stages, step]
        asked = sorted({each.window for each in sharing if each.window})
        if len(asked) > 1:
            raise step.site.refuse(
                f"shares one window with the data-dependent stages above it, which cannot be both "
                f"{asked[0]} and {asked[1]}. Give window= once."
            )
        size = asked[0] if asked else max(each.default_window for each in sharing)
        steps = (*self.steps, *([Maps(self.ops)] if self.ops else []), step)
        other = self.but(steps=steps, ops=(), window=size, shape=WindowSpec(size, self.shape.own))
        if step.lengths is None:
            return other
        if self._stages:
            raise step.site.refuse(
                f"cannot use lengths= below {self._stages[-1].site.label}: the plan cannot tell "
                "which samples reach it. Select the records with a subset, or leave out lengths=."
            )
        return self.feed.planned(other, step)

    def partitioned(self, site: StageInfo, partition: Shard) -> "WindowNode":
        if self._stages:
            raise site.refuse(
                f"would leave {self._stages[0].site.label} to run on every host. Move it above."
            )
        shape = WindowSpec(self.window, partition)
        return self.but(shape=shape, partition=partition, uneven=partition.count > 1)

    def shuffled(self, site: StageInfo, blocks: int | None, lanes: int) -> Node:
        feed = None if self.steps or self.uneven else self.feed.shuffled(site, blocks)
        return super().shuffled(site, blocks, lanes) if feed is None else self.but(feed=feed)

    def members(self) -> Iterator[Any]:
        yield self
        yield from self.feed.members()

    def layouts(self) -> list[int]:
        return self.feed.layouts()

    def why_empty(self) -> str:
        labels = " or ".join(repr(step.site.label) for step in self._stages)
        return f"stage {labels} keeps nothing" if labels else "its parts yield no samples"

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        (offset,) = entry(carry, self.id, (0,), adopt)
        if not self.feed.admit(carry, cursor, self.shape, offset > 0, adopt):
            carry[self.id] = (0,)
        return cursor

    def restart(self, carry: Entries) -> None:
        carry[self.id] = (0,)
        self.feed.restart(carry)

    def _task(self, seed: int, cut: WindowInput) -> Task:
        if not self.steps and self.shape.own == WHOLE and cut.needs and cut.needs[0].pinned:
            return cut.needs[0]  # What the reader gives needs no more work.
        return Task((self.id, *cut.id), self.id, seed, cut.args, cut.needs)

    def take(self, walk: PlanContext, epoch: int, cursor: int, count: int) -> Planning[list[Span]]:
        carry, spans, barren = walk.carry, [], 0
        while count > 0:
            (offset,) = carry[self.id]
            if (cut := self.feed.open(walk.seed, carry, epoch, self.shape, offset > 0)) is None:
                break
            task = self._task(walk.seed, cut)
            summary = walk.results.summary(task)
            walk.results.expect(self.id, task.key, lambda n, cut=cut: self._following(walk, cut, n))  # type: ignore[misc]
            while summary is None:
                yield [task]
                summary = walk.results.summary(task)

            stop, bucket = min(offset + count, summary.size), None
            if summary.groups and offset < summary.size:
                stop, bucket = summary.groups[bisect_right(summary.groups, (offset, 2**62))]
                count = 0  # A bucket's batch is taken whole, and alone.
            # A failure before the offset counts too: it is new, and has shifted what follows.
            if walk.strict and summary.failures and min(summary.failures) < stop:
                raise summary.failures[min(summary.failures)]
            if stop > offset:
                detail = task, offset, bucket, self._shared(task, summary, offset, stop)
                spans.append(Span(epoch, cursor, stop - offset, detail))
                cursor, count, barren = cursor + stop - offset, count - (stop - offset), 0
            elif (barren := barren + 1) >= max(_BARREN_SAMPLES // self.window, _BARREN_WINDOWS):
                raise PipelineError(
                    f"Giving up after {barren * self.window:,} samples in a row: {self.why_empty()}"
                    ". If that is as it should be, leave those records out with a subset."
                )
            carry[self.id] = (stop if stop < summary.size else 0,)
            if stop >= summary.size:
                self.feed.close(carry, cut, summary)
        return spans

    def _following(self, walk: PlanContext, cut: WindowInput, count: int) -> Sequence[Task]:
        cuts = self.feed.following(walk, cut, self.shape, ceil(count * walk.share))
        return [self._task(walk.seed, later) for later in cuts]

    def _shared(self, task: Task, summary: Summary, start: int, stop: int) -> Any:
        """More tasks that these outputs may need."""

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        return (span.detail[0],)

    def compute(self, task: Task, load: LoadContext) -> tuple[Any, Summary]:
        started = perf_counter()
        visits, place = self.feed.load(task.args, self.shape, load)
        for step in self.steps[:-1]:
            visits = step.apply(visits, load)
        outputs = self._last.collect(visits, load)
        # The samples know of time spent in other tasks, and the clock of samples that were dropped.
        here = (perf_counter() - started) / max(outputs.size, 1)
        outputs.place, outputs.seconds = place, max(outputs.seconds, here)
        return outputs, outputs.summary()

    @property
    def _last(self) -> WindowStep:
        return self.steps[-1] if self.steps else WindowStep()

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return run_each(self.ops, self._outputs(span, rows, load), load)

    def _outputs(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        task, offset = span.detail[:2]
        outputs, last = load.inputs[task.key], self._last
        for row in rows:
            yield load.in_hand(last.output(outputs, offset + row, load))

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        task, offset = span.detail[:2]
        return (self._last.records(load.inputs[task.key], offset + row) for row in rows)

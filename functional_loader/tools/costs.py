"""Runs steps in this process and adds up what each stage cost.

A window or a block is paid for at once and used over many steps. Only the part of it that the
measured steps used is counted, so that a short run gives the figures of a long one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from functional_loader.pipeline.core.load import LoadContext, Tally, Workspace
from functional_loader.pipeline.core.plan import Span, Task
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.indexed.reader import SourceReader
from functional_loader.pipeline.run.inline import Inline
from functional_loader.pipeline.run.program import Work
from functional_loader.pipeline.stages.base import Stages
from functional_loader.state import State
from functional_loader.tools.watching import Watched, stage_site

OWN = "own"
"""In place of a site: the loader's own work of planning, ordering and handing over."""

_BOOKING = "booking"


@dataclass
class Cost:
    calls: float = 0.0
    seconds: float = 0.0
    bytes: float = 0.0
    records: float = 0.0
    """For a source: the different records that it read, each counted once an epoch."""
    serial: bool = False
    """Whether one worker must do all of it."""


@dataclass
class _Unit:
    """One step's load, or one task."""

    task: Task | None
    inputs: Sequence[Any]
    outputs: int | None = None
    """A window's. A block has none."""
    costs: defaultdict[str, Cost] = field(default_factory=lambda: defaultdict(Cost))
    decoded: Counter[str] = field(default_factory=Counter)
    """By site: the records in the compressed blocks that it read for itself alone."""


class _Clock(LoadContext):
    def clock(self, site: StageInfo, started: float, output: Any, calls: int = 1) -> float:
        seconds = super().clock(site, started, output, calls)
        booking = self.host.tally.stages.setdefault(_BOOKING, [0, 0.0, 0])
        booking[1] += perf_counter() - started - seconds
        return seconds


class Run(Watched):
    watcher = _Clock

    def __init__(self, stages: Stages) -> None:
        super().__init__(stages)
        self.steps = self.samples = 0
        self._inline, self._planning = Inline(self), 0.0
        self._units: list[_Unit] = []
        self._taken: Counter[Any] = Counter()
        self._origins = {m.id: m for m in self.members.values() if isinstance(m, SourceReader)}
        for origin in self._origins.values():
            self._watch(origin)

    def advance(self, state: State) -> State:
        started = perf_counter()
        _, step = self._inline.step(state)
        self._planning += perf_counter() - started
        self.steps, self.samples = self.steps + 1, self.samples + step.rows
        for task, count in _windows_in(step.work):
            self._taken[task.key] += count
        return step.after

    def load(self, work: Work, inputs: Mapping[Any, Any], host: Workspace) -> Any:
        return self._timed(_Unit(None, list(inputs)), super().load, work, inputs, host)

    def compute(self, task: Task, inputs: Mapping[Any, Any], host: Workspace) -> tuple[Any, Any]:
        unit = _Unit(task, list(inputs))
        result, summary = self._timed(unit, super().compute, task, inputs, host)
        unit.outputs = None if summary is None else summary.size
        return result, summary

    def _timed(
        self, unit: _Unit, call: Callable[..., Any], work: Any, inputs: Any, host: Workspace
    ) -> Any:
        self._units.append(unit)
        host.tally, started = Tally(), perf_counter()
        result = call(work, inputs, host)
        seconds = perf_counter() - started
        self._planning -= seconds
        for site, (calls, own, size) in host.tally.stages.items():
            cost = unit.costs[site]
            cost.calls, cost.seconds, cost.bytes = calls, own, size
            if unit.task and unit.task.pinned:  # A stream gives each record once.
                cost.records, cost.serial = calls, True
        unit.costs[OWN].seconds = max(seconds - sum(c.seconds for c in unit.costs.values()), 0)
        unit.costs.pop(_BOOKING, None)
        return result

    def _watch(self, origin: SourceReader) -> None:
        """Has `origin` note which records it is asked for."""
        seen: defaultdict[int, set[int]] = defaultdict(set)
        latest: list[int] = []

        def noting(read: Callable[..., Any]) -> Callable[..., Any]:
            def noted(indices: Any, epoch: int, positions: Any, load: LoadContext) -> Any:
                started, unit, site = perf_counter(), self._units[-1], origin.site.id
                before, wanted = len(seen[epoch]), np.asarray(indices)
                seen[epoch].update(wanted.tolist())
                unit.costs[site].records += len(seen[epoch]) - before
                if origin.compressed and (blocks := origin.blocks):
                    touched = np.unique(blocks.containing(wanted))
                    starts, stops = blocks.start(touched).tolist(), blocks.start(touched + 1)
                    for start, stop in zip(starts, stops.tolist(), strict=True):
                        if (origin.id, start) not in load.inputs and [start] != latest:
                            unit.decoded[site] += stop - start
                    latest[:] = starts[-1:]  # A reader keeps the block that it decoded last.
                booking = load.host.tally.stages.setdefault(_BOOKING, [0, 0.0, 0])
                booking[1] += perf_counter() - started
                return read(indices, epoch, positions, load)

            return noted

        vars(origin).update(visits=noting(origin.visits), gather=noting(origin.gather))

    def costs(self) -> dict[str, Cost]:
        """By site, and for `OWN`: the totals for the steps so far."""
        totals: defaultdict[str, Cost] = defaultdict(Cost, {OWN: Cost(seconds=self._planning)})
        decoded: defaultdict[str, float] = defaultdict(float)
        blocks: defaultdict[int, list[_Unit]] = defaultdict(list)
        weights: dict[Any, float] = {}
        unfinished = set(self._units[-1].inputs)
        for unit in reversed(self._units):  # So each comes after those that used it.
            weight = 1.0
            if (task := unit.task) and task.key[0] in self._origins:
                blocks[task.key[0]].append(unit)
                continue
            if task and unit.outputs:
                weight = weights.get(task.key, 0.0) if task.pinned else 0.0
                weight = max(weight, self._taken[task.key] / unit.outputs)
            if weight < 1:
                unfinished.update(unit.inputs)
            for key in unit.inputs if task else ():
                weights[key] = weight
            for site, cost in unit.costs.items():
                _add(totals[site], cost, weight)
                decoded[site] += unit.decoded[site] * weight
        for number, origin in self._origins.items():
            cost = totals[site := origin.site.id]
            shared = self._add_blocks(cost, blocks[number], unfinished)
            cost.calls = max(cost.calls, decoded[site] + shared)
        by_stage: defaultdict[str, Cost] = defaultdict(Cost)
        for site, cost in totals.items():
            _add(by_stage[stage_site(self, site)], cost, 1.0)
        return by_stage

    def _add_blocks(self, source: Cost, units: list[_Unit], unfinished: set[Any]) -> float:
        """Adds the used part of a source's shared blocks, and returns its size in records."""
        sizes = [(unit.task.key, unit.task.args - unit.task.key[1]) for unit in units if unit.task]
        if not (whole := sum(size for _, size in sizes)):
            return 0.0
        finished = sum(size for key, size in sizes if key not in unfinished)
        # Each host decodes all of a block, unless lanes or a window give the block to one host.
        shard = self.batches.shard
        alone = self.batches.stream.lanes > 1 or any(u.outputs for u in self._units)
        hosts = self.batches.partition.count * (shard.count if shard and not alone else 1)
        used = min(max(source.records * hosts, finished), whole)
        source.seconds += used / whole * sum(c.seconds for u in units for c in u.costs.values())
        return float(used)


def _add(total: Cost, cost: Cost, weight: float) -> None:
    total.calls += cost.calls * weight
    total.seconds += cost.seconds * weight
    total.bytes += cost.bytes * weight
    total.records += cost.records * weight
    total.serial |= cost.serial


def _windows_in(plan: Any) -> Iterator[tuple[Task, int]]:
    """The windows that a step draws on, each with the number of outputs taken."""
    if isinstance(plan, Span) and plan.detail and isinstance(plan.detail[0], Task):
        yield plan.detail[0], plan.size
    elif isinstance(plan, dict | list | tuple):
        for part in plan.values() if isinstance(plan, dict) else plan:
            yield from _windows_in(part)

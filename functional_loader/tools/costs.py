"""Runs steps in this process and adds up what each stage cost.

A window or a block is paid for at once and used over many steps. Only the part of it that the
measured steps used is counted, so that a short run gives the figures of a long one.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from functional_loader.pipeline.core.observer import Observer
from functional_loader.pipeline.core.plan import Span, Task
from functional_loader.pipeline.core.sample import Sample, bytes_in
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.indexed.compressed import Block
from functional_loader.pipeline.run.inline import Inline
from functional_loader.pipeline.run.program import Program
from functional_loader.pipeline.stages.base import Stages
from functional_loader.pipeline.windows.node import Taken
from functional_loader.state import State
from functional_loader.tensors import Array

OWN = "own"
"""In place of a stage's id: the loader's own work of planning, ordering and handing over."""


@dataclass
class Cost:
    calls: float = 0.0
    seconds: float = 0.0
    bytes: float = 0.0
    records: float = 0.0
    """For a source: the different records that it read, each counted once an epoch."""
    decoded: float = 0.0
    """For a source: the records in the compressed blocks that no task shared."""
    serial: bool = False
    """Whether one worker must do all of it."""

    def add(self, other: "Cost", weight: float) -> None:
        for name in ("calls", "seconds", "bytes", "records", "decoded"):
            setattr(self, name, getattr(self, name) + getattr(other, name) * weight)
        self.serial |= other.serial


class _Unit(Observer):
    """The costs of one step's load, or of one task."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.costs: defaultdict[str, Cost] = defaultdict(Cost)
        self.reads: list[tuple[str, int, Array, set[range]]] = []
        self.task = self.unit if isinstance(self.unit, Task) else None

    def worked(self, info: StageInfo, seconds: float, calls: int, output: Sample | None) -> None:
        serial = bool(self.task and self.task.pinned)  # A stream, which gives each record once.
        size = bytes_in(output.value) if output else 0
        self.costs[info.id].add(Cost(calls, seconds, size, calls * serial, 0, serial), 1)

    def reading(self, info: StageInfo, indices: Array, epoch: int, blocks: set[range]) -> None:
        self.reads.append((info.id, epoch, indices, blocks))

    def finished(self, items: int | None) -> None:
        self.items, self.inputs, self.needs = items, {}, list(self.inputs)
        self.seconds = self.elapsed()
        self.costs[OWN].seconds = self.seconds - sum(cost.seconds for cost in self.costs.values())
        self.tally.findings.append(self)


class Run:
    def __init__(self, stages: Stages) -> None:
        self.program = Program(stages, _Unit)
        self.steps = self.samples = 0
        self._inline, self._seconds = Inline(self.program), 0.0
        self._taken: Counter[Any] = Counter()

    def advance(self, state: State) -> State:
        started = perf_counter()
        _, step = self._inline.step(state)
        self._seconds += perf_counter() - started
        self.steps, self.samples = self.steps + 1, self.samples + step.rows
        self._taken += _outputs_taken(step.work.spans)
        return step.after

    def costs(self) -> dict[str, Cost]:
        """By stage id, and for `OWN`: the totals for the steps so far."""
        units = self._inline.workspace.tally.take(_Unit)
        _count_records(units)
        planning = self._seconds - sum(unit.seconds + unit.overhead for unit in units)
        totals: defaultdict[str, Cost] = defaultdict(Cost, {OWN: Cost(seconds=planning)})
        blocks: defaultdict[tuple[Any, ...], list[_Unit]] = defaultdict(list)
        weights: dict[Any, float] = {}
        unfinished = set(units[-1].needs)
        for unit in reversed(units):  # So each comes after those that used it.
            weight = 1.0
            if (task := unit.task) and isinstance(task.args, Block):
                blocks[task.key[0], task.args.column].append(unit)
                continue
            if task and unit.items and (task.key in self._taken or task.key in weights):
                weight = max(weights.get(task.key, 0.0), self._taken[task.key] / unit.items)
            if weight < 1:
                unfinished.update(unit.needs)
            weights.update(dict.fromkeys(unit.needs if task else (), weight))
            for at, cost in unit.costs.items():
                totals[at].add(cost, weight)
        for cost in totals.values():
            cost.calls = max(cost.calls, cost.decoded)
        for column in blocks.values():
            self._add_blocks(totals[next(iter(column[0].costs))], column, unfinished)
        return totals

    def _add_blocks(self, source: Cost, units: list[_Unit], unfinished: set[Any]) -> None:
        """Adds the used part of the shared blocks of one column of a source."""
        sizes = [(unit.task.key, unit.items or 0) for unit in units if unit.task]
        whole = sum(size for _, size in sizes)
        finished = sum(size for key, size in sizes if key not in unfinished)
        # Each host decodes all of a block, unless lanes or a window give the block to one host.
        batches = self.program.batches
        alone = batches.samples.lanes > 1 or self._taken
        hosts = batches.partition.count * (
            batches.shard.count if batches.shard and not alone else 1
        )
        used = min(max(source.records * hosts, finished), whole)
        source.seconds += used / whole * sum(unit.seconds for unit in units)
        source.calls = max(source.calls, source.decoded + used)


def _count_records(units: list[_Unit]) -> None:
    seen: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    latest: dict[str, set[range]] = {}  # A reader keeps the block that it decoded last.
    for unit in units:
        for at, epoch, indices, blocks in unit.reads:
            unit.costs[at].records += len(new := set(indices.tolist()) - seen[at, epoch])
            seen[at, epoch] |= new
            unit.costs[at].decoded += sum(map(len, blocks - latest.get(at, set())))
            latest[at] = set(sorted(blocks, key=lambda block: block.start)[-1:])


def _outputs_taken(spans: list[Span]) -> Counter[Any]:
    """By the key of each window that a step draws on."""
    taken: Counter[Any] = Counter()
    for span in spans:
        if isinstance(span.detail, Taken):
            taken[span.detail.task.key] += span.size
        elif span.detail:  # Spans of the parts of a mix, a concat or lanes.
            inner = getattr(span.detail, "spans", span.detail)
            taken = sum(
                map(_outputs_taken, inner.values() if isinstance(inner, dict) else [inner]), taken
            )
    return taken

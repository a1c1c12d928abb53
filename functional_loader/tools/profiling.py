"""`profile`: where a pipeline's time goes, stage by stage, and how many workers that calls for.

It runs steps in this process under an observer. A window or a block is computed at once and used
over many steps, so only the share of it that the measured steps used is counted. A short run then
gives the figures of a long one.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from functional_loader._util import text
from functional_loader._util.arguments import amount, integer
from functional_loader._util.tensors import Array
from functional_loader._util.text import progress_bar
from functional_loader.errors import printable
from functional_loader.images import backend, compiled
from functional_loader.pipeline import (
    Block,
    Inline,
    Observer,
    Pipeline,
    Program,
    Sample,
    StageInfo,
    Stages,
    Task,
    bytes_in,
    is_within,
    part_of,
    program_of,
)
from functional_loader.state import State

OWN = "own"
"""In place of a stage's id: the loader's own work of planning, ordering and handing over."""


@dataclass
class Cost:
    """What one stage has done, and the time that it took."""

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


class Measurement:
    """Takes steps under observation, and adds up their costs."""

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
        self._taken += step.window_outputs()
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
        # A task's weight is the share of it that was used. Going backwards, we meet the steps and
        # tasks that used it before the task itself.
        for unit in reversed(units):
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
    """Adds to each source's costs the distinct records that it read, and those it decoded."""
    seen: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    latest: dict[str, set[range]] = {}  # A reader keeps the block that it decoded last.
    for unit in units:
        for at, epoch, indices, blocks in unit.reads:
            new = set(indices.tolist()) - seen[at, epoch]
            unit.costs[at].records += len(new)
            seen[at, epoch] |= new
            unit.costs[at].decoded += sum(map(len, blocks - latest.get(at, set())))
            latest[at] = set(sorted(blocks, key=lambda block: block.start)[-1:])


_STEP_TIMES = (0.01, 0.1, 1.0)
_REPEATED = 1.5
"""Calls per record from which a source deserves a remark."""


class StageProfile(NamedTuple):
    """One stage's own figures. A sample is a row of the batches that were measured."""

    name: str
    part: str
    seconds_per_sample: float
    share: float
    bytes_per_sample: float
    calls_per_record: float

    @property
    def title(self) -> str:
        return printable(f"{self.part}: {self.name}" if self.part else self.name)


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` found. It prints as a table."""

    stages: tuple[StageProfile, ...]
    steps: int
    samples: int
    seconds_per_step: float
    _step_times: tuple[float, ...]
    _serial: float
    """Seconds in each step that no further worker can share."""
    _remarks: tuple[str, ...]

    @property
    def bottleneck(self) -> StageProfile:
        return max(self.stages, key=lambda stage: stage.share)

    def workers_for(self, step_time: float) -> int | None:
        """Workers that give a batch every `step_time` seconds, or `None` if no number will do."""
        if self._serial > amount("step_time", step_time):
            return None
        return max(math.ceil(self.seconds_per_step / step_time), 1)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data."""
        return {
            "steps": self.steps,
            "samples": self.samples,
            "seconds_per_step": self.seconds_per_step,
            "stages": [stage._asdict() for stage in self.stages],
            "bottleneck": self.bottleneck._asdict(),
            "workers": [{"step_time": t, "workers": self.workers_for(t)} for t in self._step_times],
        }

    def __repr__(self) -> str:
        rows = [("stage", "time/sample", "share", "bytes out/sample", "calls/record")]
        for stage in self.stages:
            cells = [text.duration(stage.seconds_per_sample), f"{stage.share:.1%}", "-", "-"]
            if calls := stage.calls_per_record:
                shown = f"{calls:,.2f}" if calls >= 0.01 else f"{calls:.1g}"
                cells[2:] = text.size(stage.bytes_per_sample), shown
            a, b, c, d = cells if stage.seconds_per_sample else "----"
            rows.append((text.shortened(stage.title, 60), a, b, c, d))
        worst = self.bottleneck
        lines = [
            text.table(rows, "<>>>>"),
            "",
            f"{text.counted(self.samples, 'sample')} in {text.counted(self.steps, 'step')}. "
            f"One worker takes {text.duration(self.seconds_per_step)} for a step.",
            *self._remarks,
            f"The bottleneck is {worst.title}, with {worst.share:.0%} of the time.",
        ]
        for step_time in self._step_times:
            need = "is out of reach: one worker reads a stream, and takes "
            need += f"{text.duration(self._serial)} for that"
            if workers := self.workers_for(step_time):
                need = f"needs {text.counted(workers, 'worker')}"
            lines.append(f"A step every {text.duration(step_time)} {need}.")
        return "\n".join(lines)


def profile(
    pipeline: Pipeline,
    steps: int = 20,
    *,
    step_time: float | None = None,
    state: State | None = None,
) -> Profile:
    """Times every stage in this process, after one step to warm up.

    Args:
        pipeline: Needs no `profile` stage.
        steps: How many steps to measure.
        step_time: The seconds that your model takes for a step, to count workers for.
        state: Where to begin. By default `pipeline.init(seed=0)`.

    Returns:
        A result that prints as a table. Each of its `stages` has `name`, `part`,
        `seconds_per_sample`, `share`, `bytes_per_sample` and `calls_per_record`. It also has
        `bottleneck` (one of those), `seconds_per_step`, `workers_for(step_time)` and `to_dict()`.

    `calls_per_record` above 1 means that work is repeated, as by `repeat_each`, or by decoding a
    whole block for a few of its records. A stage that only orders has no time of its own. The count
    of workers assumes a free core for each, and storage that keeps up.

    Examples:
        >>> import time
        >>> import functional_loader as fl
        >>> pipeline = fl.source(range(99)).map(lambda n: time.sleep(0.1), name="nap").batch(2)
        >>> profile(pipeline, steps=3).bottleneck.name
        'nap'
    """
    stages = program_of(pipeline, "profile").stages
    steps = integer("profile's steps", steps)
    step_times = _STEP_TIMES if step_time is None else (amount("step_time", step_time),)
    state = pipeline.init() if state is None else state
    measured, image_calls = Measurement(stages), _image_calls()
    with progress_bar("Profiling", steps + 1, "step") as bar:
        Inline(Program(stages)).step(state)  # Imports and opened files are paid for only once.
        bar.update(1)
        for _ in range(steps):
            state = measured.advance(state)
            bar.update(1)

    costs = measured.costs()
    total = sum(cost.seconds for cost in costs.values())
    rows, remarks = [], []
    names = {at: stage.name or stage.label for at, stage in measured.program.stages_by_id.items()}
    for at, name in {**names, OWN: "(ordering and hand-over)"}.items():
        cost = costs.get(at, Cost())
        records = sum(c.records for s, c in costs.items() if is_within(s, at))
        figures = (
            cost.seconds / measured.samples,
            cost.seconds / total,
            cost.bytes / measured.samples,
        )
        rows.append(StageProfile(name, part_of(at), *figures, cost.calls / (records or 1)))
        if cost.records and (times := rows[-1].calls_per_record) >= _REPEATED:
            remarks.append(f"{rows[-1].title} reads or decodes each record {times:,.1f} times.")
    if _image_calls() > image_calls:
        remarks.append(_image_remark())
    serial = max((cost.seconds for cost in costs.values() if cost.serial), default=0.0) / steps
    return Profile(
        tuple(rows), steps, measured.samples, total / steps, step_times, serial, tuple(remarks)
    )


def _image_calls() -> int:
    """Grows with each decode or resize, also within a function of the user's own."""
    counts = compiled.library.cache_info()
    return counts.hits + counts.misses


def _image_remark() -> str:
    if compiled.library():
        return "Images go through the compiled module."
    return (
        f"Images go through {backend()}. For the faster compiled module, install a C compiler and "
        "libjpeg-turbo's headers, and then this package again."
    )

"""Where a pipeline's time goes, stage by stage, and how many workers that calls for."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from functional_loader import text
from functional_loader.arguments import integer
from functional_loader.errors import PipelineError, printable
from functional_loader.images import backend, compiled
from functional_loader.pipeline.api import Pipeline, program_of
from functional_loader.pipeline.core.site import is_within, part_of
from functional_loader.pipeline.run.inline import Inline
from functional_loader.pipeline.run.program import Program
from functional_loader.progress import progress_bar
from functional_loader.state import State
from functional_loader.tools.costs import OWN, Cost, Run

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
        if self._serial > _seconds(step_time):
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

    Examples:
        >>> import time
        >>> import functional_loader as fl
        >>> pipeline = fl.source(range(99)).map(lambda n: time.sleep(0.1), name="nap").batch(2)
        >>> profile(pipeline, steps=3).bottleneck.name
        'nap'
    """
    stages = program_of(pipeline, "profile").stages
    steps = integer("profile's steps", steps)
    step_times = _STEP_TIMES if step_time is None else (_seconds(step_time),)
    state = pipeline.init() if state is None else state
    run, image_calls = Run(stages), _image_calls()
    with progress_bar("Profiling", steps + 1, "step") as bar:
        Inline(Program(stages)).step(state)  # Imports and opened files are paid for only once.
        bar.update(1)
        for _ in range(steps):
            state = run.advance(state)
            bar.update(1)

    costs = run.costs()
    total = sum(cost.seconds for cost in costs.values())
    rows, remarks = [], []
    names = {at: stage.name or stage.label for at, stage in run.program.stages_by_id.items()}
    for at, name in {**names, OWN: "(ordering and hand-over)"}.items():
        cost = costs.get(at, Cost())
        records = sum(c.records for s, c in costs.items() if is_within(s, at))
        figures = cost.seconds / run.samples, cost.seconds / total, cost.bytes / run.samples
        rows.append(StageProfile(name, part_of(at), *figures, cost.calls / (records or 1)))
        if cost.records and (times := rows[-1].calls_per_record) >= _REPEATED:
            remarks.append(f"{rows[-1].title} reads or decodes each record {times:,.1f} times.")
    if _image_calls() > image_calls:
        remarks.append(_image_remark())
    serial = max((cost.seconds for cost in costs.values() if cost.serial), default=0.0) / steps
    return Profile(
        tuple(rows), steps, run.samples, total / steps, step_times, serial, tuple(remarks)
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


def _seconds(step_time: Any) -> float:
    is_number = isinstance(step_time, Real) and not isinstance(step_time, bool)
    if not is_number or not 1e-9 <= float(step_time) < math.inf:
        raise PipelineError(f"step_time must be a positive number of seconds, not {step_time!r}.")
    return float(step_time)

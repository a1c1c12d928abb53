"""Notes what each stage gives, wherever it runs, so that two runs can be told apart by stage.

A step's load and a task are pure, so each must leave the same trace every time that it runs.
"""

import random
import sys
from typing import Any, NamedTuple

import numpy as np

from functional_loader.pipeline.core.observer import Observer
from functional_loader.pipeline.core.plan import Task
from functional_loader.pipeline.core.sample import Address, Sample
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.tools.contents import digest


class Output(NamedTuple):
    at: str
    """The stage's id."""
    digest: bytes
    address: Address | None
    """The record, if the output is one sample."""
    drew: tuple[tuple[str, int], ...]
    """The global generators that the stage moved, each with a hash of where it left them."""


class Trace(NamedTuple):
    unit: tuple[Any, ...]
    """Names a step's load or a task alike in every run."""
    outputs: list[Output]


def _generators() -> dict[str, int]:
    _, words, *rest = np.random.get_state()
    states = {"random": random.getstate(), "np.random": (np.asarray(words).tobytes(), *rest)}
    if torch := getattr(sys.modules.get("torch"), "default_generator", None):
        states["torch"] = (torch.get_state().numpy().tobytes(),)
    return {name: hash(state) for name, state in states.items()}


class Tracer(Observer):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._generators = _generators()
        # The rest of a key may tell where the run began, and a stream's window is the same anyway.
        name = (
            self.unit.key[:4] if isinstance(self.unit, Task) else ("step", *self.unit.spans[0][:3])
        )
        self.tally.findings.append(trace := Trace(name, []))  # Now, in case the unit fails.
        self._outputs = trace.outputs

    def worked(self, info: StageInfo, seconds: float, calls: int, output: Sample | None) -> None:
        before, self._generators = self._generators, _generators()
        drew = tuple((n, now) for n, now in self._generators.items() if before.get(n, now) != now)
        address = output.records[0] if output and output.records else None
        if output or drew:
            self._outputs.append(Output(info.id, digest(output and output.value), address, drew))


class OneByOne(Tracer):
    """Reads each record alone, as a host does whose shard is one row."""

    one_by_one = True

"""Notes what each stage gives, wherever it runs, so that two runs can be told apart by stage.

A step's load and a task are pure, so each must leave the same trace every time that it runs.
"""

import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from functional_loader.pipeline.core.load import Address, LoadContext, Workspace
from functional_loader.pipeline.core.plan import Task, total
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.run.program import Work
from functional_loader.tools.contents import digest
from functional_loader.tools.watching import Watched, report


class Output(NamedTuple):
    site: str
    digest: bytes
    address: Address | None
    """The record in hand, if one was."""
    drew: tuple[tuple[str, int], ...]
    """The global generators that the stage moved, each with a hash of where it left them."""


class Trace(NamedTuple):
    unit: tuple[Any, ...]
    """Names a step's load or a task alike in every run."""
    outputs: tuple[Output, ...]


def _generators() -> dict[str, int]:
    _, words, *rest = np.random.get_state()
    states = {"random": random.getstate(), "np.random": (np.asarray(words).tobytes(), *rest)}
    if torch := getattr(sys.modules.get("torch"), "default_generator", None):
        states["torch"] = (torch.get_state().numpy().tobytes(),)
    return {name: hash(state) for name, state in states.items()}


class _Notes(Workspace):
    """Stands in for the real host during one unit of work."""

    def __init__(self, host: Workspace, careful: bool) -> None:
        self._host, self.tally, self.careful = host, host.tally, careful or host.careful
        self.address: Address | None = None
        self.generators = _generators()
        self.outputs: list[Output] = []

    def mark(self, address: Address | None) -> None:
        self.address = address
        self._host.mark(address)


class _Noting(LoadContext):
    host: _Notes

    def clock(self, site: StageInfo, started: float, output: Any, calls: int = 1) -> float:
        notes = self.host
        before, notes.generators = notes.generators, _generators()
        drew = tuple((n, now) for n, now in notes.generators.items() if before.get(n, now) != now)
        address = notes.address if calls == 1 else None
        notes.outputs.append(Output(site.id, digest(output), address, drew))
        return 0.0


class Traced(Watched):
    watcher = _Noting
    one_by_one = False

    def load(self, work: Work, inputs: Mapping[Any, Any], host: Workspace) -> Any:
        spans = work[1]
        unit = "step", spans[0].epoch, spans[0].start, total(spans)
        return self._traced(unit, super().load, work, inputs, host)

    def compute(self, task: Task, inputs: Mapping[Any, Any], host: Workspace) -> Any:
        return self._traced(task.key, super().compute, task, inputs, host)

    def _traced(
        self,
        unit: tuple[Any, ...],
        call: Callable[..., Any],
        work: Any,
        inputs: Any,
        host: Workspace,
    ) -> Any:
        notes = _Notes(host, self.one_by_one)
        try:
            return call(work, inputs, notes)
        finally:
            report(host, Trace(unit, tuple(notes.outputs)))


class OneByOne(Traced):
    """Reads each record alone, as a host does whose shard is one row."""

    one_by_one = True

"""The one place where loading is watched. `profile` stages and all the tools work through it.

An ordinary pipeline has no observer, and pays nothing. With one, each step's load and each task
gets an observer of its own, which is told of every stage's work, every read and every failure.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from functional_loader._util.tensors import Array
from functional_loader.pipeline.plan import Task, Work
from functional_loader.pipeline.sample import Catalogue, Sample
from functional_loader.pipeline.site import StageInfo

T = TypeVar("T")


@dataclass(slots=True)
class Tally:
    """What loading has to report, beside its results. Workers send it to the trainer."""

    counts: Counter[str] = field(default_factory=Counter)
    profiles: dict[str, list[float]] = field(default_factory=dict)
    """By the id of a `profile` stage: the seconds spent upstream of it on each item."""
    findings: list[object] = field(default_factory=list)
    """Whatever a tool's observer has noted."""

    def __bool__(self) -> bool:
        return bool(self.counts or self.profiles or self.findings)

    def savepoint(self) -> Callable[[], None]:
        """Returns a function that drops all that is added from now on, for work that is redone."""
        counts, findings = dict(self.counts), len(self.findings)
        lengths = {stage_id: len(seconds) for stage_id, seconds in self.profiles.items()}

        def roll_back() -> None:
            self.counts = Counter(counts)
            self.profiles = {name: self.profiles[name][:n] for name, n in lengths.items()}
            del self.findings[findings:]

        return roll_back

    def take(self, kind: type[T]) -> list[T]:
        """Removes and returns the findings of this kind, in the order in which they arrived."""
        found = [finding for finding in self.findings if isinstance(finding, kind)]
        self.findings = [finding for finding in self.findings if not isinstance(finding, kind)]
        return found


class Timed(NamedTuple):
    """A task's result under an observer, with the seconds that each of its items cost."""

    result: Any
    seconds_each: float


@dataclass
class Observer:
    """Keeps the time for `profile` stages. A tool overrides the methods under "Events"."""

    unit: Work | Task
    inputs: Mapping[Any, Timed]
    tally: Tally
    catalogue: Catalogue

    one_by_one = False
    """Whether to read each record alone, and never in bulk."""

    def __post_init__(self) -> None:
        self._started = perf_counter()
        self._nested = 0.0  # Time of other stages within the current `run`.
        self.overhead = 0.0  # Time spent on watching.
        self._borrowed = 0.0  # Time that other tasks spent on the items that were used here.

    # Events

    def worked(self, info: StageInfo, seconds: float, calls: int, output: Sample | None) -> None:
        """A stage has done some work, of which `seconds` are its own."""

    def reading(self, info: StageInfo, indices: Array, epoch: int, blocks: set[range]) -> None:
        """A source is asked for records. No task has decoded these `blocks` for it."""

    def failed(self, info: StageInfo, sample: Sample, cause: BaseException) -> None:
        """A stage has failed on a sample."""

    def finished(self, items: int | None) -> None:
        """The unit is over. A task's result holds `items`."""

    # Keeping time

    def run(self, info: StageInfo, work: Callable[[], T], calls: int = 1, gives: bool = True) -> T:
        """Times `work()` as this stage's. With `gives`, a `Sample` result is its output."""
        nested_before = self._nested
        self._nested = 0.0
        started = perf_counter()
        result = work()
        ended = perf_counter()
        sample = result if isinstance(result, Sample) else None
        calls = calls * (sample.rows or 1) if sample else 0
        self.worked(info, ended - started - self._nested, calls, sample if gives else None)
        now = perf_counter()
        self.overhead += now - ended
        self._nested = nested_before + now - started
        return result

    def use(self, key: Any, count: int) -> None:
        """Counts the time that `count` items of a task's result took, as if spent here."""
        self._borrowed += count * self.inputs[key].seconds_each

    def elapsed(self) -> float:
        """The seconds since the unit began, without the time spent on watching it."""
        return perf_counter() - self._started - self.overhead

    def spent(self) -> float:
        """`elapsed`, and the time that tasks took for the items that this unit has used."""
        return self.elapsed() + self._borrowed

    def profile(self, info: StageInfo, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Notes each sample's whole cost, including that of any samples dropped just before it."""
        before = self.spent()
        for sample in samples:
            if sample.error is None:
                rows = sample.rows or 1
                each = (self.spent() - before) / rows
                self.tally.profiles.setdefault(info.id, []).extend([each] * rows)
            yield sample
            before = self.spent()

    def watch(
        self, info: StageInfo, samples: Iterator[Sample], calls: int, gives: bool
    ) -> Iterator[Sample]:
        """The samples, with the production of each timed as this stage's work."""
        while sample := self.run(info, partial(next, samples, None), calls, gives):
            yield sample

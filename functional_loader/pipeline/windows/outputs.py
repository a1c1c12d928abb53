"""What a window turns into, and the stages' share in that."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from functional_loader.errors import LoaderError
from functional_loader.order.packing import Rows
from functional_loader.pickled import SharedList
from functional_loader.pipeline.core.load import LoadContext, Op, Sample, kept, run_each
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.tensors import Array

DEFAULT_WINDOW = 256


class Summary(NamedTuple):
    """All that planning needs to know of a window."""

    size: int
    failures: dict[int, LoaderError]
    groups: Sequence[tuple[int, int]] = ()
    """Where each of a bucket's batches ends, and its bucket's number."""
    place: tuple[int, ...] = ()
    """Where a stream's reader stands after this window."""
    continued: Array | None = None
    """For planned rows: the document that each row takes over from the one before, or -1."""


class Samples:
    """Visits at rest. Each worker unpickles only those that it is asked for."""

    def __init__(self, visits: Iterable[Sample]) -> None:
        self._items = SharedList(
            [(v.sample, v.records, v.epoch, v.position, v.draw_path) for v in visits]
        )

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, number: int) -> Sample:
        return Sample(*self._items[number])


@dataclass
class Outputs:
    samples: Any
    """The outputs as `Samples`, or else the documents that `rows` lays out."""
    failures: dict[int, LoaderError] = field(default_factory=dict)
    rows: Rows | None = None
    groups: Sequence[tuple[int, int]] = ()
    place: tuple[int, ...] = ()
    seconds: float = 0.0
    """Time spent on the window, per output."""

    @staticmethod
    def of(visits: Iterable[Sample]) -> "Outputs":
        listed = list(visits)
        failures = {offset: visit.error for offset, visit in enumerate(listed) if visit.error}
        for offset in failures:
            listed[offset].sample = None
        seconds = sum(visit.seconds for visit in listed) / max(len(listed), 1)
        return Outputs(Samples(listed), failures, seconds=seconds)

    @property
    def size(self) -> int:
        return len(self.samples) if self.rows is None else self.rows.size

    def summary(self) -> Summary:
        return Summary(self.size, self.failures, self.groups, self.place)

    def visit(self, offset: int) -> Sample:
        visit: Sample = self.samples[offset]
        visit.error, visit.seconds = self.failures.get(offset), self.seconds
        return visit


class WindowStep:
    """A data-dependent stage's work on the samples of one window. This base keeps them all."""

    site: StageInfo
    window: int | None = None
    """The size that the user asked for."""
    default_window = DEFAULT_WINDOW
    lengths: Any = None
    """The samples' lengths, where the user stated them so that the plan alone can decide."""

    def apply(self, visits: Iterable[Sample], load: LoadContext) -> Iterator[Sample]:
        return map(kept, visits)

    def collect(self, visits: Iterable[Sample], load: LoadContext) -> Outputs:
        """The outputs in the form that is stored. Only a window's last stage is asked."""
        return Outputs.of(self.apply(visits, load))

    def output(self, outputs: Outputs, offset: int, load: LoadContext) -> Sample:
        return outputs.visit(offset)

    def records(self, outputs: Outputs, offset: int) -> Sample:
        """An output's visit, for its records alone."""
        return outputs.visit(offset)


class Maps(WindowStep):
    """The maps that stand between data-dependent stages."""

    def __init__(self, ops: tuple[Op, ...]) -> None:
        self.ops = ops

    def apply(self, visits: Iterable[Sample], load: LoadContext) -> Iterator[Sample]:
        return run_each(self.ops, visits, load)

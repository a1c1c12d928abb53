"""The stages that run on a whole window: `filter`, `flat_map` and `map_many`.

A window is the same on every host and for any number of workers, and so is what these stages see.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from functional_loader._util import trees
from functional_loader.pipeline.failures import FAILURES, Unfit, final, is_about_the_record, verdict
from functional_loader.pipeline.load import LoadContext, Op, run_each
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.sample import Sample, addresses, kept
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.stages.maps import (
    FieldStage,
    UserStage,
    field_of,
    results_of,
    with_field,
)
from functional_loader.pipeline.windows.outputs import WindowStep


class WindowStage(Stage):
    """The base of a stage that acts on a window. A subclass needs only `verb` and `apply`.

    Give it a field `window` if users may choose the size.
    """

    def apply(
        self, samples: Iterator[Sample], info: StageInfo, load: LoadContext
    ) -> Iterator[Sample]:
        """One window's outputs. It must hand failures on, and copy each value that it holds."""
        raise NotImplementedError

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return through(upstream, _Applied(self, info, getattr(self, "window", None)))

    def ordering(self) -> Any:
        return [self.kind]


@dataclass
class _Applied(WindowStep):
    """A `WindowStage` at its place in a pipeline."""

    stage: WindowStage
    info: StageInfo
    window: int | None = None

    def apply(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        return self.stage.apply(samples, self.info, load)


class Filter(UserStage, WindowStage):
    """`filter`, as a stage that expands each sample into one sample or none."""

    window: int | None = None
    verb = "filter"

    def expand(self, value: Any) -> list[tuple[Any, tuple[int, ...]]]:
        """The values that this one becomes, each with what is added to its draw path."""
        return [(trees.fresh(value), ())] if self.fn(trees.fresh(value)) else []

    def apply(
        self, samples: Iterator[Sample], info: StageInfo, load: LoadContext
    ) -> Iterator[Sample]:
        for sample in run_each([_Expand(self, info)], samples, load):
            if sample.error:
                yield sample
                continue
            for value, path in sample.value:
                place = sample.epoch, sample.position, sample.draw_path + path
                yield Sample(value, sample.records, *place, owned=True)


class FlatMap(Filter):
    verb = "flat_map"

    def expand(self, value: Any) -> list[tuple[Any, tuple[int, ...]]]:
        made = self.fn(trees.fresh(value))
        if made is None or isinstance(made, str | bytes | Mapping):
            raise Unfit(f"it must return or yield samples, and gave a {type(made).__name__}.")
        return [(trees.fresh(each), (number,)) for number, each in enumerate(made)]


@dataclass
class _Expand(Op):
    """Replaces a sample's value by the list that `expand` gives."""

    stage: Filter
    info: StageInfo

    def apply(self, sample: Sample, load: LoadContext) -> None:
        sample.value = load.call_user(self.info, sample.place, self.stage.expand, sample.value)


class MapMany(FieldStage, WindowStage):
    """`map_many`: one call for all the samples of a window that have not failed."""

    window: int | None = None
    verb = "map_many"

    def apply(
        self, samples: Iterator[Sample], info: StageInfo, load: LoadContext
    ) -> Iterator[Sample]:
        held = [sample if sample.owned else kept(sample) for sample in samples]
        sound = [sample for sample in held if sample.error is None]
        load.workspace.mark(None)
        cause = self._try(sound, info, load) if sound else None
        if cause:
            self._blame(sound, cause, info, load)
        # After a transient error, fn saw another list than a retry would. Emit the error first.
        yield from sorted(held, key=lambda s: s.error is None or not verdict(s.error).transient)

    def _blame(
        self, samples: list[Sample], cause: BaseException, info: StageInfo, load: LoadContext
    ) -> None:
        """Tries each sample alone, so that only the bad ones fail, and under their own names."""
        for sample in samples if is_about_the_record(cause) else ():
            own_cause = self._try([load.marked(sample)], info, load)
            if own_cause:
                sample.error = load.failure(info, sample, own_cause)
        if not any(sample.error for sample in samples):
            # No record is to blame, so `on_error` must not drop them all.
            together = replace(samples[0], records=addresses(samples))
            error = final(load.failure(info, together, final(cause)))
            for sample in samples:
                sample.error = error

    def _try(
        self, samples: list[Sample], info: StageInfo, load: LoadContext
    ) -> BaseException | None:
        """Replaces the values of all these samples, or of none if it returns a failure."""
        try:
            values = [trees.fresh(field_of(sample.value, self.field)) for sample in samples]
            results = load.call_user(info, samples[0].place, results_of, self.fn, values)
        except FAILURES as cause:
            return cause
        for sample, result in zip(samples, results, strict=True):
            sample.value, sample.owned = with_field(sample.value, self.field, result), True
        return None

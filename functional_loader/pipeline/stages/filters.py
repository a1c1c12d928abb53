"""The stages that turn each sample into any number of samples."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from functional_loader import trees
from functional_loader.pipeline.core.load import (
    LoadContext,
    Op,
    Sample,
    Unfit,
    is_about_the_record,
    run_each,
)
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.maps import UserStage, gave_up, passed_over
from functional_loader.pipeline.windows.outputs import WindowStep


@dataclass(frozen=True, eq=False, repr=False)
class Filter(UserStage):
    window: int | None = None
    verb = "filter"

    def build(self, above: Node, site: StageInfo) -> Node:
        return above.as_stream(site).through(_Expansion(self, site))

    def ordering(self) -> Any:
        return [self.verb]

    def expand(self, sample: Any) -> list[tuple[Any, tuple[int, ...]]]:
        """What becomes of a sample, each with what sets its draws apart from its siblings'."""
        return [(trees.fresh(sample), ())] if self.fn(trees.fresh(sample)) else []


class FlatMap(Filter):
    verb = "flat_map"

    def expand(self, sample: Any) -> list[tuple[Any, tuple[int, ...]]]:
        made = self.fn(trees.fresh(sample))
        if made is None or isinstance(made, str | bytes | Mapping):
            raise Unfit(f"it must return or yield samples, and gave a {type(made).__name__}.")
        return [(trees.fresh(each), (number,)) for number, each in enumerate(made)]


class _Expand(Op):
    def __init__(self, stage: Filter, site: StageInfo) -> None:
        self._stage, self.site = stage, site

    def apply(self, visit: Sample, load: LoadContext) -> None:
        visit.sample = self._stage.expand(visit.sample)


class _Expansion(WindowStep):
    def __init__(self, stage: Filter, site: StageInfo) -> None:
        self.site, self.window, self._op = site, stage.window, _Expand(stage, site)

    def apply(self, visits: Iterable[Sample], load: LoadContext) -> Iterator[Sample]:
        owed = 0.0  # The time spent on dropped samples falls to the next one that is kept.
        for visit in run_each([self._op], visits, load):
            if visit.error:
                yield visit
                continue
            if not visit.sample:
                owed += visit.seconds
                continue
            each, owed = (owed + visit.seconds) / len(visit.sample), 0.0
            for sample, draw_path in visit.sample:
                place = visit.epoch, visit.position, visit.draw_path + draw_path
                yield Sample(sample, visit.records, *place, owned=True, seconds=each)


@dataclass(frozen=True, eq=False, repr=False)
class Skip(Stage):
    limit: int | None = None
    window: int | None = None
    verb = "on_error"

    @property
    def kind(self) -> str:
        return "skip"

    def build(self, above: Node, site: StageInfo) -> Node:
        return above.as_stream(site).through(_Skipping(self, site))

    def ordering(self) -> Any:
        return ["skip"]

    def __repr__(self) -> str:
        return f"on_error('skip'{'' if self.limit is None else f', limit={self.limit}'})"


class _Skipping(WindowStep):
    def __init__(self, stage: Skip, site: StageInfo) -> None:
        self.site, self.window, self._limit = site, stage.window, stage.limit

    def apply(self, visits: Iterable[Sample], load: LoadContext) -> Iterator[Sample]:
        skipped = 0
        for visit in visits:
            if visit.error is None:
                visit.sample, visit.owned = trees.fresh(visit.sample), True
            elif is_about_the_record(visit.error):
                if skipped != self._limit:
                    skipped += 1
                    passed_over(visit, "skipped", load)
                    continue
                why = f"stage {self.site.label!r} met over {self._limit} failures in one window"
                visit.error = gave_up(why, visit.error)
            yield visit

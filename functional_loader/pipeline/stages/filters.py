"""The stages that turn each sample into any number of samples."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from functional_loader import trees
from functional_loader.pipeline.core.failures import Unfit
from functional_loader.pipeline.core.load import LoadContext, Op, run_each
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.stages.maps import UserStage
from functional_loader.pipeline.stages.windowed import WindowStage


class Filter(UserStage, WindowStage):
    window: int | None = None
    verb = "filter"

    def expand(self, value: Any) -> list[tuple[Any, tuple[int, ...]]]:
        """What becomes of a value, each with what sets its draws apart from its siblings'."""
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
    stage: Filter
    info: StageInfo

    def apply(self, sample: Sample, load: LoadContext) -> None:
        sample.value = self.stage.expand(sample.value)

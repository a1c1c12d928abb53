"""The base of a stage that acts on a window: a subclass needs only `verb` and `apply`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.windows.outputs import WindowStep


class WindowStage(Stage):
    """Give it a field `window` if users may choose the size."""

    def apply(
        self, samples: Iterator[Sample], info: StageInfo, load: LoadContext
    ) -> Iterator[Sample]:
        """One window's outputs. It must hand failures on, and copy each value that it holds."""
        raise NotImplementedError

    def build(self, above: Node, info: StageInfo) -> Node:
        return through(above, _Applied(self, info, getattr(self, "window", None)))

    def ordering(self) -> Any:
        return [self.kind]


@dataclass
class _Applied(WindowStep):
    stage: WindowStage
    info: StageInfo
    window: int | None = None

    def apply(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        return self.stage.apply(samples, self.info, load)

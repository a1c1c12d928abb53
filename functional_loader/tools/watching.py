"""What the tools share: a private program that loads as the user's does, and is watched."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.core.load import LoadContext, Workspace
from functional_loader.pipeline.run.program import Program
from functional_loader.pipeline.stages.base import Stages, build
from functional_loader.runtime.loader import Loader

T = TypeVar("T")


class Watched(Program):
    """A timed program with nodes of its own, whose stages report to a subclass of `Load`."""

    watcher = LoadContext

    def __init__(self, stages: Stages, branch: str = "") -> None:
        super().__init__(stages, build(stages, branch), timed=True)
        self._branch = branch

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stages, self._branch)

    def context(self, seed: int, inputs: Mapping[Any, Any], host: Workspace) -> LoadContext:
        plain = super().context(seed, inputs, host)
        return self.watcher(*(getattr(plain, field.name) for field in fields(plain)))

    def as_pipeline(self) -> Pipeline:
        pipeline = Pipeline(self.stages, self._node)
        pipeline._program = self
        return pipeline


def report(host: Workspace, finding: Any) -> None:
    """Sends something hashable to the loader, as a key among the counts that workers send."""
    host.tally.counts[finding] += 1


def reported(loader: Loader, kind: type[T]) -> Iterator[T]:
    """The findings of this kind so far, in the order in which they arrived."""
    findings: list[object] = list(loader._meter.counts)
    return (finding for finding in findings if isinstance(finding, kind))


def checked_pipeline(tool: str, value: Any) -> Pipeline:
    if not isinstance(value, Pipeline):
        raise PipelineError(
            f"{tool} takes a pipeline, not a {type(value).__name__}. "
            "Begin one with fl.source(data)."
        )
    return value


def branch_of(site: str) -> str:
    return site.rpartition(":")[0]


def is_within(branch: str, other: str) -> bool:
    """Whether `branch` is `other`, or one of the parts that feed it."""
    return branch == other or branch.startswith((f"{other}/", f"{other}#"))


def stage_site(program: Program, site: str) -> str:
    """The site of the stage that works at `site`. A source's columns have sites of their own."""
    while site not in program.sites and "#" in site:
        site = f"{site.rpartition('#')[0]}:0"
    return site

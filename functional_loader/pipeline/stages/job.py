"""A stage that runs a function on numbered jobs, so that other work can use a loader's workers.

`fl.cache` builds with it, and so gets the loader's executors, retries and timeouts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from functional_loader.errors import LoaderError
from functional_loader.pipeline.load import LoadContext, Op
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.maps import UserStage


class Job(NamedTuple):
    """One call of the work, on a worker.

    Attributes:
        again: Whether this job has been given out before.
        tick: Tells the loader's `timeout` that the work goes on.
    """

    number: int
    again: bool
    tick: Callable[[], None]


class RunJobs(UserStage):
    """A stage like `map`, whose function gets a `Job` and whose own errors are not wrapped."""

    verb = "cache"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return upstream.each(_Attempt(self.fn, info))


@dataclass
class _Attempt(Op):
    work: Callable[[Job], Any]
    info: StageInfo

    def apply(self, sample: Sample, load: LoadContext) -> None:
        tick = partial(load.workspace.mark, sample.records[0])
        try:
            sample.value = self.work(Job(sample.value, sample.epoch > 0, tick))
        except LoaderError as error:
            sample.error = error  # If raised, it would be reported as this stage's failure.

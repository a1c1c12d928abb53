"""Runs a cache's jobs on a loader's workers, so that a build has its executors and retries."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from functional_loader.errors import FatalRecord, LoaderError, WorkerError
from functional_loader.pipeline.constructors import source
from functional_loader.pipeline.load import LoadContext, Op
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.maps import UserStage
from functional_loader.runtime.loader import Loader

T = TypeVar("T")


@dataclass(frozen=True)
class Jobs:
    """A source of job numbers, with the names by which a loader reports a crash."""

    numbers: Sequence[int]
    name_of: Callable[[int], str]
    remote: bool = False

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> int:
        return self.numbers[index]

    def record_name(self, index: int) -> str:
        return self.name_of(self.numbers[index])


class Job(NamedTuple):
    """One call of the work, on a worker.

    Attributes:
        again: Whether this job has been given out before.
        tick: Tells the loader's `timeout` that the work goes on.
    """

    number: int
    again: bool
    tick: Callable[[], None]


class _Work(UserStage):
    """A stage like `map`, whose function gets a `Job` and whose own errors are not wrapped."""

    verb = "cache"

    def build(self, above: Node, info: StageInfo) -> Node:
        return above.each(_Attempt(self.fn, info))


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


def on_workers(
    work: Callable[[Job], T], jobs: Jobs, again: bool, options: Mapping[str, Any]
) -> list[T]:
    """`work` of each job. With `again`, workers that would be idle then get the jobs again."""
    pipeline = source(jobs)._then(_Work(work, name="cache"))
    with _importers_sent_by_value(), Loader(pipeline, **options) as loader:
        steps = len(jobs)
        if again:
            steps += max(len(jobs), 2 * int(loader.stats()["workers"]))
        try:
            return [result for result, _ in loader.iterate(pipeline.init(), steps=steps)]
        except FatalRecord as error:  # The loader's record is a job, not a record of the user's.
            raise WorkerError(
                f"A worker {error.fate} on {jobs.record_name(error.record)}, so the build has "
                "stopped. If memory ran out, use fewer workers, and if the work is slow, raise "
                "timeout=. To find a bad record, run `functional-loader check` on the pipeline."
                f"\n\n{error.evidence}".rstrip()
            ) from None


def on_one_worker(work: Callable[[], T], options: Mapping[str, Any]) -> T:
    """Calls `work` in this process, or on a worker if the options set workers up differently."""
    if not any(options.get(name) for name in ("worker_init", "worker_env", "ray_options")):
        return work()
    jobs, workers = Jobs([0], lambda _: "the first few samples"), options.get("workers") != 0
    return on_workers(lambda _: work(), jobs, False, {**options, "workers": int(workers)})[0]


@contextlib.contextmanager
def _importers_sent_by_value() -> Iterator[None]:
    """Sends the modules that are now being imported by value.

    One of them has called `fl.cache`, so a worker that imported it would call `fl.cache` too.
    """
    frames = (
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"
    )
    names = {frame.f_globals.get("__name__") for frame in frames} - {"__main__"}
    names -= cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)

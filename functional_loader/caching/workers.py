"""Runs a cache's jobs on a loader's workers, so that a build has its executors and retries."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle

from functional_loader.errors import FatalRecord, WorkerError
from functional_loader.pipeline import Job, RunJobs, source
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


def on_workers(
    work: Callable[[Job], T], jobs: Jobs, again: bool, options: Mapping[str, Any]
) -> list[T]:
    """`work` of each job. With `again`, workers that would be idle then get the jobs again."""
    pipeline = source(jobs)._then(RunJobs(work, name="cache"))
    with importers_sent_by_value(), Loader(pipeline, **options) as loader:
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
def importers_sent_by_value() -> Iterator[None]:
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

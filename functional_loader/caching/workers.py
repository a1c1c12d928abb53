"""Calls a function on a loader's workers, so that every executor, and its retries, can build."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle

from functional_loader.errors import LoaderError
from functional_loader.pipeline.begin import source
from functional_loader.pipeline.core.draws import Context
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
    work: Callable[[int, bool], T], jobs: Jobs, again: bool, options: Mapping[str, Any]
) -> list[T]:
    """`work(job, False)` for each job. With `again`, idle workers then get `work(job, True)`."""

    def attempt(job: int, context: Context) -> T | LoaderError:
        try:
            return work(job, context.epoch > 0)
        except LoaderError as error:
            return error  # Raised, it would be blamed on this stage, with advice that cannot work.

    pipeline, results = source(jobs).map_with_context(attempt, name="cache"), []
    with _importers_sent_by_value(), Loader(pipeline, **options) as loader:
        workers = int(loader.stats()["workers"])
        steps = len(jobs) + again * max(len(jobs), 2 * workers)
        for result, _ in loader.iterate(pipeline.init(), steps=steps):
            if isinstance(result, LoaderError):
                raise result
            results.append(result)
    return results


def on_one_worker(work: Callable[[], T], options: Mapping[str, Any]) -> T:
    """`work()` in this process, unless the options say that workers have what it lacks."""
    if not any(options.get(name) for name in ("worker_init", "worker_env", "ray_options")):
        return work()
    jobs, workers = Jobs([0], lambda _: "the first few samples"), options.get("workers") != 0
    return on_workers(lambda *_: work(), jobs, False, {**options, "workers": int(workers)})[0]


@contextlib.contextmanager
def _importers_sent_by_value() -> Iterator[None]:
    """A module may call `fl.cache` as it is imported, and then no worker may import it."""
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

"""A loader's arguments, checked, with the defaults worked out."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from functional_loader._util.arguments import (
    function,
    integer,
    one_of,
    optional_integer,
    optional_limit,
)
from functional_loader.errors import PipelineError
from functional_loader.pipeline import Program, Shard
from functional_loader.runtime import capacity

_MOST_AUTOMATIC = 32
"""Each worker holds its own imports, so more than this should be asked for."""

_PASSES_DESCRIPTORS = hasattr(os, "setsid")


@dataclass(frozen=True)
class WorkerInfo:
    """What `worker_init` is told.

    Attributes:
        id: From 0 to `count - 1`. A replacement has the id of the worker that it replaces.
        count: How many workers the loader has.
        shard: `index` and `count` of the pipeline's shard or partition, or `(0, 1)`.
    """

    id: int
    count: int
    shard: Shard


class Settings:
    """A loader's arguments after checking, with every default filled in.

    `ray_room(options)` gives how many actors with those options the Ray cluster can hold, or `None`
    if there is no limit.
    """

    def __init__(
        self,
        program: Program,
        workers: int | str,
        executor: str | None,
        prefetch: int | None,
        memory_limit: int | None,
        timeout: float | None,
        worker_init: Callable[[WorkerInfo], object] | None,
        worker_env: Mapping[str, str | None] | None,
        ray_options: Mapping[str, Any] | None,
        ray_room: Callable[[Mapping[str, Any]], int | None],
    ) -> None:
        self.executor = executor = _executor(executor)
        if worker_init is not None:
            function("worker_init", worker_init)
        if ray_options is not None and executor != "ray":
            raise PipelineError('ray_options has no effect without executor="ray".')
        if not isinstance(ray_options, Mapping | None):
            raise PipelineError(f"ray_options must be a dict, not a {type(ray_options).__name__}.")
        if worker_env and executor == "thread":
            raise PipelineError("worker_env has no effect on threads, which share the trainer's.")
        limit = optional_limit("memory_limit", memory_limit, "bytes")
        self.ranks = capacity.ranks()
        self.memory_limit = int(min(limit or capacity.memory() // 4, 2**62))
        # On Ray, every machine would be sent every run of remote records, and use a part of it.
        self.fetch_room = 0 if executor == "ray" else self.memory_limit // 4
        self.stated_limit = limit is not None
        self.prefetch = optional_integer("prefetch", prefetch, 0)
        self.timeout = optional_limit("timeout", timeout, "seconds")
        self.worker_init, self.worker_env = worker_init, _environment(worker_env or {})
        self.ray_options = dict(ray_options or {})
        self.shard = program.batches.shard or program.batches.partition
        self.workers = self._count(program, workers, ray_room)

    def _count(self, program: Program, workers: int | str, ray_room: Callable[..., Any]) -> int:
        """How many workers to start. 0 means that the calling thread loads."""
        stages = program.stages_by_id.values()
        if workers != "auto":
            count = integer('workers, unless "auto",', workers, 0)
        elif any(stage.runs_user_code for stage in stages):
            waits = any(getattr(member, "remote", False) for member in program.members.values())
            count = capacity.cores() * (2 if waits else 1)
            if self.executor == "ray" and (room := ray_room(self.ray_options)) is not None:
                count = room // self.shard.count or 1
            count = min(count, _MOST_AUTOMATIC)
        else:
            count = 0  # Indexing arrays costs less than the message that would ask a worker to.
        # Threads would seed each other's global generators.
        return 0 if self.executor == "thread" and any(s.uses_globals for s in stages) else count

    def info(self, worker: int) -> WorkerInfo:
        return WorkerInfo(worker, self.workers, self.shard)


def _executor(name: str | None) -> str:
    if name is None:
        return "process" if _PASSES_DESCRIPTORS else "thread"
    one_of("executor", name, "process", "thread", "ray")
    if name == "process" and not _PASSES_DESCRIPTORS:
        raise PipelineError(
            'This system cannot pass descriptors to workers. Use executor="thread".'
        )
    return name


def _environment(given: Mapping[str, str | None]) -> dict[str, str | None]:
    if not isinstance(given, Mapping):
        raise PipelineError(f"worker_env must be a dict, not a {type(given).__name__}.")
    for name, value in given.items():
        if not isinstance(name, str) or not isinstance(value, str | None):
            raise PipelineError(f"worker_env[{name!r}] must be a string, or None to unset it.")
    return dict(given)

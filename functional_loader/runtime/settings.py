"""A loader's arguments, checked, with the defaults worked out."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from functional_loader._util.arguments import (
    function,
    integer,
    one_of,
    optional_integer,
    optional_limit,
)
from functional_loader.errors import PipelineError
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.site import Shard

# JOINED: How much of this machine one loader may use, by rule and never by timing.


_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def cores() -> int:
    """This rank's part of the cores that the affinity mask and the cgroup's quota allow."""
    machine = os.cpu_count() or 1
    mask = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    job = min(machine, _number("SLURM_CPUS_ON_NODE") or machine, *_quotas())
    # A launcher's ranks share one mask. Slurm and MPI may have given each a mask of its own.
    return max(min(mask // _launched(), job // ranks()), 1)


def memory() -> int:
    """This rank's part of the bytes that the machine and the cgroup allow."""
    limits = [16 << 30]
    with suppress(AttributeError, ValueError, OSError):
        limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroups("memory"):
        limits += _integers(folder / "memory.max") + _integers(folder / "memory.limit_in_bytes")
    return min(limits) // ranks()


def ranks() -> int:
    """How many trainers share this machine."""
    return max(_launched(), _stated())


def _stated() -> int:
    return next(filter(None, map(_number, _RANKS)), 1)


def _launched() -> int:
    """How many ranks torchrun or Lightning has started here."""
    if count := _number("LOCAL_WORLD_SIZE"):
        return count
    if "LOCAL_RANK" not in os.environ or _stated() > 1:
        return 1
    # Lightning tells only the size of the whole job. It runs at most one rank on each GPU.
    world, cards = _number("WORLD_SIZE"), 0
    if torch := sys.modules.get("torch"):
        cards = torch.cuda.device_count()
        if not world and torch.distributed.is_available() and torch.distributed.is_initialized():
            world = torch.distributed.get_world_size()
    return max(min(world, cards or world), _number("LOCAL_RANK") + 1)


def _number(variable: str) -> int:
    found = re.match(r"\d+", os.environ.get(variable, ""))  # Slurm writes "4(x2),3".
    return int(found[0]) if found else 0


def _quotas() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        first = _integers(folder / "cpu.cfs_quota_us") + _integers(folder / "cpu.cfs_period_us")
        if len(pair := _integers(folder / "cpu.max") or first) == 2:
            yield math.ceil(pair[0] / pair[1])


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, any of which may hold a limit."""
    for line in _text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (own, *own.parents))


def _integers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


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
    """`ray_room` gives how many actors with those options the cluster holds, if that is limited."""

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
        self.ranks = ranks()
        self.memory_limit = int(min(limit or memory() // 4, 2**62))
        self.stated_limit = limit is not None
        self.prefetch = optional_integer("prefetch", prefetch, 0)
        self.timeout = optional_limit("timeout", timeout, "seconds")
        self.worker_init, self.worker_env = worker_init, _environment(worker_env or {})
        self.ray_options = dict(ray_options or {})
        self.shard = program.batches.shard or program.batches.partition
        self.workers = self._count(program, workers, ray_room)

    def _count(self, program: Program, workers: int | str, ray_room: Callable[..., Any]) -> int:
        stages = program.stages_by_id.values()
        if workers != "auto":
            count = integer('workers, unless "auto",', workers, 0)
        elif any(stage.runs_user_code for stage in stages):
            waits = any(getattr(member, "remote", False) for member in program.members.values())
            count = cores() * (2 if waits else 1)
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

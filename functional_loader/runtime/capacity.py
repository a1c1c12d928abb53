"""How many cores and how much memory one loader may use.

The answers come from the machine's limits and the launcher's environment variables, never from
timing. Ranks that share a machine each get an equal part.
"""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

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
    """The ranks on this machine according to torchrun, MPI or Slurm, or 1."""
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
    """The integer with which an environment variable begins, or 0."""
    found = re.match(r"\d+", os.environ.get(variable, ""))  # Slurm writes "4(x2),3".
    return int(found[0]) if found else 0


def _quotas() -> Iterator[int]:
    """The CPU quota of each cgroup that has one, in whole cores."""
    for folder in _cgroups("cpu"):
        version_1 = _integers(folder / "cpu.cfs_quota_us") + _integers(folder / "cpu.cfs_period_us")
        limit = _integers(folder / "cpu.max") or version_1
        if len(limit) == 2:
            quota, period = limit
            yield math.ceil(quota / period)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold a limit."""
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

"""The `sharding` argument: which sharding a field gets, and which rows each process needs."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from functional_loader._util import trees
from functional_loader.errors import PipelineError
from functional_loader.jax.dtypes import field
from functional_loader.pipeline import Padded


class _Default:
    def __repr__(self) -> str:
        return "<the default device>"


DEFAULT = _Default()


def checked(tree: Any) -> Any:
    """Validates the `sharding` argument, and turns each device in it into a sharding."""
    if isinstance(tree, jax.Device):
        make = getattr(jax.sharding, "make_single_device_sharding", None)  # Older JAX lacks it.
        return (make or jax.sharding.SingleDeviceSharding)(tree)
    if tree is None or tree is DEFAULT or _is_usable(tree):
        return tree
    branches = None if isinstance(tree, PartitionSpec) else trees.children(tree)
    if branches is None:
        raise PipelineError(
            "sharding= takes a NamedSharding(mesh, spec) over real devices, a device, None, or a "
            f"dict or tuple of those shaped like the batch. It has {tree!r:.80}."
        )
    return trees.rebuild(tree, {key: checked(branch) for key, branch in branches.items()})


def _is_usable(sharding: Any) -> bool:
    if isinstance(sharding, NamedSharding):
        return isinstance(sharding.mesh, jax.sharding.Mesh)
    return isinstance(sharding, jax.sharding.Sharding) and len(sharding.device_set) == 1


def given_in(tree: Any) -> list[Any]:
    """The shardings among the leaves of `tree`."""
    return [leaf for _, leaf in trees.leaves(tree) if isinstance(leaf, jax.sharding.Sharding)]


def matched(batch: Any, tree: Any, axis: int, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf of `batch` with its path and its sharding. A leaf of `tree` covers a subtree.

    `axis` is the axis of the rows, which a `Padded` batch's `valid` is divided along.
    """
    wanted, branches = trees.children(tree), trees.children(batch)
    if wanted is None:
        yield from ((at, leaf, tree) for at, leaf in trees.leaves(batch, path))
    elif type(batch) is Padded and set(wanted) != set(Padded._fields):
        yield from matched(batch.data, tree, axis, path)
        finest = max(given_in(tree), key=lambda each: runs_along(each, axis), default=None)
        yield trees.join(path, "valid"), batch.valid, finest
    elif branches is None or set(branches) != set(wanted):
        has = "no fields" if branches is None else list(branches)
        raise PipelineError(
            f"sharding= names {list(wanted)}, but {field(path)} has {has}. Name each field, with "
            "None for one that stays on the host."
        )
    else:
        for key, branch in branches.items():
            yield from matched(branch, wanted[key], axis, trees.join(path, key))


def for_rank(sharding: Any, rank: int) -> Any:
    """`sharding` without the axes that an array lacks, so that one can serve every field."""
    if not isinstance(sharding, NamedSharding) or len(sharding.spec) <= rank:
        return sharding
    spec = PartitionSpec(*tuple(sharding.spec)[:rank])
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)


def runs_along(sharding: Any, axis: int) -> int:
    """Into how many runs `sharding` cuts this axis of an array."""
    devices = len(sharding.device_set)
    shape = (devices,) * (axis + 1)
    return int(devices // for_rank(sharding, axis + 1).shard_shape(shape)[axis])


def runs_by_process(shardings: list[Any], axis: int) -> tuple[dict[int, tuple[int, ...]], int]:
    """Cuts an axis into the fewest equal runs such that each process holds whole runs.

    Returns:
        The runs that each process's devices hold, by process index, and the number of runs.
    """
    count = math.lcm(*(runs_along(sharding, axis) for sharding in shardings))
    held: dict[int, set[int]] = {}
    for sharding in shardings:
        shape = (len(sharding.device_set),) * axis + (count,)
        for device, index in for_rank(sharding, axis + 1).devices_indices_map(shape).items():
            held.setdefault(device.process_index, set()).update(range(count)[index[axis]])
    # Join neighbouring runs as far as the edges of all processes' rows allow.
    edges = {edge for runs in held.values() for edge in runs ^ {run + 1 for run in runs}}
    factor = math.gcd(count, *edges)
    joined = {process: {run // factor for run in runs} for process, runs in held.items()}
    return {process: tuple(sorted(runs)) for process, runs in joined.items()}, count // factor

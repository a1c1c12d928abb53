"""Everything that the torch loader asks of `torch.distributed`: ranks, the store, stopping."""

from collections import Counter
from typing import Any

import torch

from functional_loader.errors import PipelineError
from functional_loader.pipeline import Exchange, Program
from functional_loader.runtime.preemption import Preemption


def _world_size(group: Any = None) -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size(group)) if joined else 1


def _default_store() -> Any:
    # torch has no public way to reach the store.
    return torch.distributed.distributed_c10d._get_default_store()


def own_rank() -> int:
    return int(torch.distributed.get_rank()) if _world_size() > 1 else 0


def check_sharded(program: Program) -> None:
    """Refuses a pipeline that would give several ranks the same rows by accident."""
    count = _world_size()
    if count == 1:
        return
    if not program.has("shard", "partition"):
        raise PipelineError(
            f"Nothing shards this pipeline, so all {count} ranks would load the same rows. "
            f"Add .shard(rank, {count}) after batch, or .shard(0, 1) if each rank should get "
            "everything. Neither accelerator.prepare nor a trainer does that for you."
        )


def exchange_for(program: Program) -> Exchange | None:
    """An exchange of lanes through the process group's store, if the program needs one.

    It needs none if all ranks hold the same state, or if the other shards belong to other jobs.
    """
    shard = program.batches.shard
    if not program.has_own_state or not shard or not 1 < shard.count <= _world_size():
        return None
    store = _default_store()
    # `check` comes first because `multi_get` would block on a missing key.
    return Exchange(
        program, store.set, lambda keys: store.multi_get(keys) if store.check(keys) else []
    )


class Agreement:
    """Finds out, without waiting, whether ranks have taken different batches from one place.

    The first rank to move on from a pass writes to the process group's store how many batches it
    took. The others compare when they move on, and now and then while they are still in that pass.
    """

    def __init__(self, program: Program) -> None:
        shard = program.batches.shard or program.batches.partition
        self._count = shard.count
        # Ranks make their loaders in the same order, so this tells apart those of one pipeline.
        kind = f"functional_loader/passes/{program.fingerprint}/{shard.count}"
        _loaders_made[kind] += 1
        self._prefix = f"{kind}/{_loaders_made[kind]}"

    def _store(self) -> Any:
        """`None` if the other shards belong to no other rank."""
        return _default_store() if 1 < self._count <= _world_size() else None

    def move_on(self, start: str, taken: int | None) -> None:
        """Leaves the pass that began at `start`, after `taken` batches or, with `None`, all."""
        store, own = self._store(), "all" if taken is None else str(taken)
        if store is not None:
            first = store.compare_set(f"{self._prefix}/{start}", "", own).decode()
            if first != own:
                raise _out_of_step(first, own)

    def stay(self, start: str, taken: int) -> None:
        """Notes that this rank has taken another batch. It asks the store only at powers of two."""
        store = self._store() if taken.bit_count() == 1 else None
        key = f"{self._prefix}/{start}"
        if store is not None and store.check([key]):
            first = store.get(key).decode()
            if first != "all" and int(first) < taken:
                raise _out_of_step(first, str(taken))


_loaders_made = Counter[str]()


def _out_of_step(other: str, own: str) -> PipelineError:
    return PipelineError(
        f"Another rank went on to a new loop after {other} of this loop's batches, and this rank "
        f"has taken {own}, so their rows no longer fit together. If only some ranks leave a loop "
        "early, or look more than once, call loader.set_epoch(epoch) on all ranks before each "
        "epoch. To look into an endless pipeline, make a second loader of it with .shard(0, 1)."
    )


def should_stop(stop: Preemption, group: Any = None) -> bool:
    """Whether any rank has been told to stop. Every rank must ask on the same steps.

    Args:
        stop: This rank's `fl.Preemption`.
        group: The process group to ask, by default the world. Under NCCL the answer waits for
            the GPU, which a gloo group avoids.
    """
    if _world_size(group) <= 1:
        return bool(stop.requested)
    backends = torch.distributed.get_backend_config(group).split(",")  # As in "cuda:nccl".
    devices = [backend.partition(":")[0] for backend in backends]
    device = "cpu" if "cpu" in devices else devices[0]
    asked = torch.tensor([int(stop.requested)], dtype=torch.int32, device=device)
    torch.distributed.all_reduce(asked, torch.distributed.ReduceOp.MAX, group)
    return bool(asked.item())

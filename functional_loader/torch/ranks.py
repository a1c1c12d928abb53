"""Everything that the torch loader asks of `torch.distributed`: ranks, the store, and stopping."""

from typing import Any

import torch

from functional_loader.errors import PipelineError
from functional_loader.pipeline import Exchange, Program
from functional_loader.runtime.preemption import Preemption


def _world_size(group: Any = None) -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size(group)) if joined else 1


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
    # torch has no public way to reach the store.
    store = torch.distributed.distributed_c10d._get_default_store()
    # `check` comes first because `multi_get` would block on a missing key.
    return Exchange(
        program, store.set, lambda keys: store.multi_get(keys) if store.check(keys) else []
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

"""Accelerate's `prepare`, for a pipeline."""

# ruff: noqa: E402
from functional_loader._util.extras import require

require("accelerate", "accelerate", "functional_loader.accelerate")

from typing import Any, NamedTuple
from weakref import finalize

from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline, program_of
from functional_loader.pipeline.sharding import check_each_record_once, flagged, select
from functional_loader.torch.bookmark import EpochIterator
from functional_loader.torch.library import torch
from functional_loader.torch.loader import DataLoader
from functional_loader.torch.managed import ManagedLoader
from functional_loader.torch.transfer import map_batch

__all__ = ["prepare_loader"]


def prepare_loader(
    accelerator: Any, pipeline: Pipeline, *, evaluation: bool = False, **options: Any
) -> DataLoader:
    """A loader of this process's rows, on its device, which `save_state` and `load_state` include.

    `accumulate` sees its epochs end, and `gather_for_metrics` leaves out its filler rows. It has a
    `len` unless it is endless: after a filter or a pack, asking for that reads the epoch once.

    Args:
        accelerator: An `accelerate.Accelerator`.
        pipeline: Its batch size is the global one. It needs no `shard`.
        evaluation: Keep the loader out of checkpoints, and see that each record counts once. A
            short last batch is filled up for the processes to share.
        **options: Those of `DataLoader`, such as `seed` and `workers`.
    """
    if evaluation:
        check_each_record_once(pipeline)
    shard = flagged(pipeline, *data_rank(accelerator, pipeline), drops=False, fills=evaluation)
    options.setdefault("device", accelerator.device)
    loader = AcceleratedLoader(accelerator, shard, True, **options)
    if not evaluation:
        accelerator.register_for_checkpointing(loader)
    if not isinstance(accelerator.gather_for_metrics, _GatherValid):
        accelerator.gather_for_metrics = _GatherValid(
            accelerator.gather_for_metrics, accelerator.gradient_state, accelerator.device
        )
    return loader


def data_rank(accelerator: Any, pipeline: Pipeline) -> tuple[int, int]:
    config = accelerator.parallelism_config
    has_shard = program_of(pipeline, "A trainer").batches.shard
    if config and config.non_data_parallel_size > 1 and not has_shard:
        raise PipelineError(
            "Under tensor, context or sequence parallelism, several ranks need the same rows. "
            "Add .shard(index, count) after batch, with the data-parallel rank and size."
        )
    return accelerator.process_index, accelerator.num_processes


class _Running:
    """An epoch under way, with what Accelerate reads from the loader that it takes to be active."""

    end_of_dataloader = False
    remainder = 0  # Accelerate could only cut filler from the tail of an epoch's last batch.
    valid: Any = None


class AcceleratedLoader(ManagedLoader):
    def __init__(self, accelerator: Any, pipeline: Pipeline, counts: bool, **options: Any) -> None:
        super().__init__(pipeline, counts, **options)
        self.gradient_state = accelerator.gradient_state
        """Where Accelerate looks for the active loader."""

    def __iter__(self) -> EpochIterator:
        return _Announcing(self)


class _Announcing(EpochIterator):
    def __init__(self, loader: AcceleratedLoader) -> None:
        super().__init__(loader._bookmark, loader._step)
        self._loader, self._running = loader, _Running()
        # A loop that breaks off never reaches the end, but it drops its iterator.
        finalize(self, loader.gradient_state._remove_dataloader, self._running)

    def take(self, skipped: int | None) -> Any:
        loader, running = self._loader, self._running
        loader.gradient_state._remove_dataloader(running)
        batch = super().take(skipped)
        running.end_of_dataloader, running.valid = loader.epoch > self._epoch, loader.valid
        loader.gradient_state._add_dataloader(running)
        return batch


class _GatherValid(NamedTuple):
    gather: Any
    gradient_state: Any
    device: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gathered, running = self.gather(*args, **kwargs), self.gradient_state.active_dataloader
        if not isinstance(running, _Running) or (valid := running.valid) is None:
            return gathered
        valid = self.gather(torch.tensor(valid, dtype=torch.uint8, device=self.device))
        rows = valid.nonzero()[:, 0].tolist()

        def kept(leaf: Any) -> Any:
            has_rows = isinstance(leaf, torch.Tensor) and leaf.shape[:1] == valid.shape
            return select(leaf, rows) if has_rows else leaf

        objects = isinstance(gathered, list) and len(gathered) == len(valid)
        if objects and not all(isinstance(item, torch.Tensor) for item in gathered):
            return select(gathered, rows)
        return map_batch(kept, gathered)

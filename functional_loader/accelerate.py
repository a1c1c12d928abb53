"""`prepare_loader`, which does for a pipeline what Accelerate's `prepare` does for a loader."""

# ruff: noqa: E402
from functional_loader._util.columns import select
from functional_loader._util.extras import require

require("accelerate", "accelerate", "functional_loader.accelerate")

from typing import Any, NamedTuple
from weakref import finalize

import torch

from functional_loader.errors import PipelineError
from functional_loader.pipeline import (
    Padded,
    Pipeline,
    Step,
    check_each_record_once,
    flagged,
    program_of,
)
from functional_loader.state import State
from functional_loader.torch.bookmark import EpochIterator
from functional_loader.torch.loader import PipelineLoader
from functional_loader.torch.managed import ManagedLoader, check_hooks
from functional_loader.torch.packing import is_packed
from functional_loader.torch.transfer import map_batch

__all__ = ["prepare_loader"]

_HOOKS = (
    "gradient_state._add_dataloader",
    "gradient_state._remove_dataloader",
    "gradient_state.active_dataloader",
)


def prepare_loader(
    accelerator: Any,
    pipeline: Pipeline,
    *,
    evaluation: bool = False,
    check_packing: bool = True,
    **options: Any,
) -> PipelineLoader:
    """A loader of this process's rows, on its device, which `save_state` and `load_state` include.

    `accumulate` sees its epochs end, and `gather_for_metrics` leaves out its filler rows. It has a
    `len` unless it is endless: after a filter or a pack, asking for that reads the epoch once.

    Args:
        accelerator: An `accelerate.Accelerator`.
        pipeline: Its batch size is the global one. It needs no `shard`.
        evaluation: Keep the loader out of checkpoints, and see that each record counts once. A
            short last batch is filled up for the processes to share.
        check_packing: Refuse packed rows under context or sequence parallelism, where their
            documents would see each other.
        **options: Those of `PipelineLoader`, such as `seed` and `workers`.

    - After `load_state`, loop over `range(loader.epoch, epochs)`. A restored loader does not skip
      again under `skip_first_batches`.
    - `len` counts global steps. A prepared scheduler takes one step for each process, so multiply
      its length by `num_processes`.
    - `Padded` batches reach your loop as `(data, valid)`. `gather_for_metrics` drops filler from
      values that have an item for each row, so gather by row and sum afterwards.
    - Model parallelism needs what it does under `functional_loader.transformers.Trainer`. For
      DeepSpeed's sequence parallelism, also wrap the loader with
      `accelerator.deepspeed_ulysses_dl_adapter`, and save only after a whole global batch.
    """
    if evaluation:
        check_each_record_once(pipeline)
    shard = flagged(pipeline, *data_rank(accelerator, pipeline), drops=False, fills=evaluation)
    options.setdefault("device", accelerator.device)
    loader = AcceleratedLoader(accelerator, shard, True, check_packing, **options)
    if not evaluation:
        accelerator.register_for_checkpointing(loader)
    if not isinstance(accelerator.gather_for_metrics, _GatherValid):
        accelerator.gather_for_metrics = _GatherValid(
            accelerator.gather_for_metrics, accelerator.gradient_state, accelerator.device
        )
    return loader


def data_rank(accelerator: Any, pipeline: Pipeline) -> tuple[int, int]:
    """The index and count of the shard that this process gets, unless the pipeline has its own."""
    shard = program_of(pipeline, "A trainer").batches.shard
    index, count = accelerator.process_index, accelerator.num_processes
    ranks_with_same_rows = _parallel_size(accelerator, "tp") * _parallel_size(accelerator, "cp")
    if ranks_with_same_rows > 1 and not shard:
        raise PipelineError(
            "Under tensor or context parallelism, several ranks need the same rows. "
            "Add .shard(index, count) after batch, with the data-parallel rank and size."
        )
    is_sequence_parallel = _parallel_size(accelerator, "sp") > 1
    if is_sequence_parallel and shard and shard.count * ranks_with_same_rows < count:
        raise PipelineError(
            "DeepSpeed's sequence parallelism trains on the rows of every rank in turn, so with "
            f"{shard.count} shards for {count} ranks it would repeat them. Leave out shard."
        )
    return index, count


def _parallel_size(accelerator: Any, kind: str) -> int:
    """The number of ranks in a tensor (tp), context (cp) or sequence (sp) parallel group."""
    # There may be no config, and older releases of Accelerate have no sequence parallelism.
    return getattr(accelerator.parallelism_config, f"{kind}_size", 1)


class _Running:
    """Stands in Accelerate's list of active loaders during an epoch, with what it reads there."""

    end_of_dataloader = False
    remainder = 0  # Accelerate's own cut knows only of filler at the end of the last batch.
    valid: Any = None


class AcceleratedLoader(ManagedLoader):
    """A loader that tells Accelerate when its epochs end, as Accelerate's own loaders do."""

    def __init__(
        self,
        accelerator: Any,
        pipeline: Pipeline,
        counts: bool,
        check_packing: bool,
        **options: Any,
    ) -> None:
        check_hooks("accelerate", accelerator, _HOOKS)
        super().__init__(pipeline, counts, **options)
        self.gradient_state = accelerator.gradient_state
        """Where Accelerate looks for the active loader."""
        splits_rows = _parallel_size(accelerator, "cp") * _parallel_size(accelerator, "sp") > 1
        self._refuses_packing = check_packing and splits_rows

    def _step(self, state: State) -> tuple[Any, Step]:
        batch, step = super()._step(state)
        if self._refuses_packing and is_packed(batch.data if isinstance(batch, Padded) else batch):
            raise PipelineError(
                "Under context parallelism the documents of a packed row see each other, and under "
                "sequence parallelism they do unless the model uses flash attention throughout. "
                "Give each document its own row, with bucket in place of pack. To train on such "
                "rows all the same, pass check_packing=False."
            )
        return batch, step

    def __iter__(self) -> EpochIterator:
        return _Announcing(self)


class _Announcing(EpochIterator):
    """Makes its epoch the active one in Accelerate each time it hands out a batch."""

    def __init__(self, loader: AcceleratedLoader) -> None:
        super().__init__(loader._bookmark, loader._step, managed=True)
        self._loader, self._running = loader, _Running()
        # A loop that ends in `break` never exhausts its iterator, but it does drop it.
        finalize(self, loader.gradient_state._remove_dataloader, self._running)

    def take(self, skipped: int | None) -> Any:
        loader, running = self._loader, self._running
        loader.gradient_state._remove_dataloader(running)
        batch = super().take(skipped)
        assert self._pass is not None
        running.end_of_dataloader = loader.epochs.number(self._pass.place) > self._pass.epoch
        running.valid = loader.valid
        loader.gradient_state._add_dataloader(running)
        return batch


class _GatherValid(NamedTuple):
    """Wraps `gather_for_metrics`, and drops the filler rows from what it returns."""

    gather: Any
    gradient_state: Any
    device: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        gathered = self.gather(*args, **kwargs)
        running = self.gradient_state.active_dataloader
        if not isinstance(running, _Running) or running.valid is None:
            return gathered
        valid = self.gather(torch.tensor(running.valid, dtype=torch.uint8, device=self.device))
        rows = valid.nonzero()[:, 0].tolist()

        def kept(leaf: Any) -> Any:
            has_rows = isinstance(leaf, torch.Tensor) and leaf.shape[:1] == valid.shape
            return select(leaf, rows) if has_rows else leaf

        objects = isinstance(gathered, list) and len(gathered) == len(valid)
        if objects and not all(isinstance(item, torch.Tensor) for item in gathered):
            return select(gathered, rows)
        return map_batch(kept, gathered)

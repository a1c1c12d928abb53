"""Loaders that keep Lightning's counts of epochs and batches in step with a pipeline's place."""

from collections.abc import Mapping
from typing import Any

from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.plan import total
from functional_loader.pipeline.program import Step
from functional_loader.pipeline.sharding import flagged, is_padded, sharded
from functional_loader.state import State
from functional_loader.torch.bookmark import EpochIterator
from functional_loader.torch.epochs import Place
from functional_loader.torch.managed import ManagedLoader


class TrainingLoader(ManagedLoader):
    """Where only the data can tell an epoch's steps, it counts them unless `max_steps` is set.

    From a loader without a `len`, Lightning reads a batch ahead, which a checkpoint must not count.
    """

    def __init__(self, trainer: Any, pipeline: Pipeline, options: dict[str, Any]) -> None:
        super().__init__(pipeline, trainer.max_steps == -1, **options)
        self._trainer, self._before = trainer, self.place
        if self._counts and not self.epochs.regular and not self.epochs.endless:
            trainer.reload_dataloaders_every_n_epochs = 1  # Only then does it ask for len again.

    def __len__(self) -> int:
        length = self.length(self._trainer.current_epoch)
        return super().__len__() if length is None else length

    def _is_ahead(self) -> bool:
        return bool(getattr(self._trainer.fit_loop._data_fetcher, "batches", None))

    def _trained(self) -> Place:
        return self._before if self._is_ahead() else self.place

    def __iter__(self) -> EpochIterator:
        if self._is_ahead():  # That batch is about to be thrown away.
            self._bookmark.resume(self._before)
        return _Noting(self)

    def state_dict(self) -> dict[str, Any]:
        return self.saved(self._trained())

    def load_state_dict(self, state_dict: Mapping[str, Any] | State) -> None:
        super().load_state_dict(state_dict)
        self._before = self.place

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls it as each epoch begins, and after it has restored its own counts."""
        _forget_finished_epoch(self._trainer.fit_loop)
        # The batch that was read ahead may have been an epoch's only one.
        if epoch > self.epoch or not self._is_ahead():
            super().set_epoch(epoch)
            self._before = self.place


def reopen_epoch(trainer: Any, loader: TrainingLoader) -> None:
    """Lightning closes an epoch that `max_steps` or `max_time` cuts short. This undoes that."""
    loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops")
    is_limited = isinstance(limit := trainer.limit_train_batches, int) or limit < 1
    if not loops or is_limited or loader.epochs.is_start(loader.place):
        return
    progress = loops["fit_loop"]["epoch_progress"]
    if progress["current"]["processed"] == loader.epoch + 1:
        for counts in progress.values():
            counts["processed"] = counts["completed"] = counts["processed"] - 1


def _forget_finished_epoch(loop: Any) -> None:
    """Resumed between epochs, Lightning would charge the last one's batches to the next."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not loop.restarting or epochs.started > epochs.processed:
        return
    if loop.epoch_loop.restarted_on_train_batch_end:
        batches.current.completed = loop.trainer.num_training_batches  # It then resets them itself.
    else:
        batches.reset_on_run()


class _Noting(EpochIterator):
    def __init__(self, loader: TrainingLoader) -> None:
        super().__init__(loader._bookmark, loader._step)
        self._loader = loader

    def take(self, skipped: int | None) -> Any:
        self._loader._before = self._loader.place
        return super().take(skipped)


class EvaluationLoader(ManagedLoader):
    """The ranks share a short last batch without filler, and one that gets no row ends early."""

    def __init__(self, pipeline: Pipeline, rank: tuple[int, int], options: dict[str, Any]) -> None:
        if is_padded(pipeline):
            super().__init__(sharded(pipeline, *rank), False, **options)
        else:
            super().__init__(flagged(pipeline, *rank, drops=True, fills=True), False, **options)

    def _step(self, state: State) -> tuple[Any, Step]:
        batch, step = super()._step(state)
        if self.valid is None:
            return batch, step
        rows, ranks = total(step.work.spans), self.shard[1]
        if not state.cursor and rows <= len(self.valid) * (ranks - 1):
            raise PipelineError(
                f"An evaluation of {rows} rows leaves some of the {ranks} ranks without a batch, "
                'and the others waiting. Use a smaller batch, or remainder="pad".'
            )
        if not any(self.valid) and step.after.epoch > step.epoch:
            self._bookmark.advance(Place(step.after), step.epoch)
            raise StopIteration
        return batch, step

"""The loaders of `DataModule`, which keep Lightning's counts consistent with a pipeline's place.

Every use of Lightning's private parts is in this module, and `check_lightning` lists them.
"""

from typing import Any

from lightning.pytorch.loops import fetchers

from functional_loader.errors import PipelineError
from functional_loader.pipeline import Pipeline, Step, flagged, is_padded, sharded
from functional_loader.state import State
from functional_loader.torch.bookmark import EpochIterator
from functional_loader.torch.managed import ManagedLoader, check_hooks

_PRIVATE_PARTS = (
    "_checkpoint_connector._loaded_checkpoint",
    "fit_loop._data_fetcher",
    "fit_loop.restarting",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.epoch_loop.restarted_on_train_batch_end",
    "fit_loop.epoch_loop.batch_progress.reset_on_run",
)


def check_lightning(trainer: Any) -> None:
    """Refuses a version of Lightning that lacks something that this module reads or edits."""
    check_hooks("lightning", trainer, _PRIVATE_PARTS)
    check_hooks("lightning", fetchers, ["_PrefetchDataFetcher"])
    check_hooks("lightning", fetchers._PrefetchDataFetcher(), ["batches"])


class TrainingLoader(ManagedLoader):
    """The loader for `fit`.

    If an epoch's length depends on the data, it counts the steps, unless `max_steps` is set. Then
    it has no `len`, so Lightning fetches one batch ahead, which a checkpoint must not count.
    """

    def __init__(self, trainer: Any, pipeline: Pipeline, options: dict[str, Any]) -> None:
        super().__init__(pipeline, counts=trainer.max_steps == -1, **options)
        self._trainer = trainer
        if self._counts and not self.epochs.regular and not self.epochs.endless:
            trainer.reload_dataloaders_every_n_epochs = 1  # Only then does it ask for len again.

    def __len__(self) -> int:
        length = self.length(self._trainer.current_epoch)
        return super().__len__() if length is None else length

    def _is_ahead(self) -> bool:
        """Whether Lightning holds a batch that it has fetched and not yet trained on."""
        # Before the first epoch there is no fetcher, and not every kind of fetcher prefetches.
        return bool(getattr(self._trainer.fit_loop._data_fetcher, "batches", None))

    def __iter__(self) -> EpochIterator:
        if self._is_ahead():  # Lightning is about to throw that batch away.
            self._bookmark.resume(self._bookmark.previous)
        elif not self._bookmark.jumps and self._trainer.current_epoch > self.epoch:
            # The checkpoint has no state of ours. Lightning prefetches before it sets the epoch.
            self._bookmark.set_epoch(self._trainer.current_epoch)
        return EpochIterator(self._bookmark, self._step, managed=True)

    def state_dict(self) -> dict[str, Any]:
        return self.saved(self._bookmark.previous if self._is_ahead() else self.place)

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls it as each epoch begins, and after it has restored its own counts."""
        _forget_finished_epoch(self._trainer.fit_loop)
        # If the prefetched batch was its epoch's last, the place is in the next epoch already.
        # Going back would repeat that epoch.
        if epoch > self.epochs.number(self.place) or not self._is_ahead():
            super().set_epoch(epoch)


def reopen_epoch(trainer: Any, loader: TrainingLoader) -> None:
    """Edits the checkpoint being loaded, so that an epoch that was cut short goes on.

    Lightning counts an epoch as finished when `max_steps` or `max_time` stops it.
    """
    loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops")
    limit = trainer.limit_train_batches
    is_limited = isinstance(limit, int) or limit < 1
    if not loops or is_limited or loader.epochs.is_start(loader.place):
        return
    progress = loops["fit_loop"]["epoch_progress"]
    if progress["current"]["processed"] == loader.epoch + 1:
        for counts in progress.values():
            counts["processed"] = counts["completed"] = counts["processed"] - 1


def _forget_finished_epoch(loop: Any) -> None:
    """After a resume between epochs, keeps the last epoch's batches from counting in the next."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not loop.restarting or epochs.started > epochs.processed:
        return
    if loop.epoch_loop.restarted_on_train_batch_end:
        batches.current.completed = loop.trainer.num_training_batches  # It then resets them itself.
    else:
        batches.reset_on_run()


class EvaluationLoader(ManagedLoader):
    """The loader for `validate`, `test` and `predict`.

    The ranks share a short last batch without filler. A rank that gets none of its rows ends early.
    """

    def __init__(self, pipeline: Pipeline, rank: tuple[int, int], options: dict[str, Any]) -> None:
        if is_padded(pipeline):
            super().__init__(sharded(pipeline, *rank), False, **options)
        else:
            super().__init__(flagged(pipeline, *rank, drops=True, fills=True), False, **options)

    def _step(self, state: State) -> tuple[Any, Step]:
        batch, step = super()._step(state)
        if self.valid is None:
            return batch, step
        rows, ranks = step.work.items, self.shard[1]
        if not state.cursor and rows <= len(self.valid) * (ranks - 1):
            raise PipelineError(
                f"An evaluation of {rows} rows leaves some of the {ranks} ranks without a batch, "
                'and the others waiting. Use a smaller batch, or remainder="pad".'
            )
        if not any(self.valid) and step.after.epoch > step.epoch:
            raise StopIteration
        return batch, step

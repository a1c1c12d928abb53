"""The Trainer takes every epoch to be as long as the first, and counts steps to find its place.

This gives each epoch its own length, and keeps the loader's place in `trainer_state.json`.
"""

import json
import math
from pathlib import Path
from typing import Any

import transformers

from functional_loader.errors import PipelineError
from functional_loader.torch.epochs import Place
from functional_loader.transformers.rows import InputsLoader

_KEY = "loader"


class OwnEpochs(transformers.Trainer):
    _loader: InputsLoader | None = None
    """The training pipeline's, during `train`."""
    _is_restored = False
    _fetched: tuple[int, Place] | None = None
    """The last update whose batches were fetched, and the place before them."""

    def _training_loader(self) -> InputsLoader | None:
        raise NotImplementedError

    def _inner_training_loop(
        self, batch_size: int | None = None, resume_from_checkpoint: Any = None, **kwargs: Any
    ) -> Any:
        run = {"resume_from_checkpoint": resume_from_checkpoint, **kwargs}
        if (loader := self._training_loader()) is None:
            return super()._inner_training_loop(batch_size, **run)
        with loader:
            saved = None if self.args.ignore_data_skip else _saved_in(resume_from_checkpoint)
            if saved:
                loader.load_state_dict(saved)
            self._loader, self._is_restored = loader, bool(saved)
            self._fetched = None
            try:
                return super()._inner_training_loop(batch_size, **run)
            finally:
                self._loader, self._is_restored = None, False

    def _updates(self, steps: int) -> int:
        return math.ceil(steps / int(self.args.gradient_accumulation_steps))

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        loader = self._loader
        if loader is None or args.max_steps > 0 or loader.epochs.regular:
            return super().set_initial_training_values(args, dataloader)
        if loader.epochs.endless:
            raise PipelineError(
                "This pipeline is endless, so num_train_epochs means nothing. Set max_steps, or "
                'give the trainer loader_options={"steps_per_epoch": steps}.'
            )
        *values, _ = super().set_initial_training_values(args, dataloader)
        epochs = range(math.ceil(args.num_train_epochs))
        updates = [self._updates(loader.length(epoch) or 0) for epoch in epochs]
        unused = updates[-1] * (len(epochs) - args.num_train_epochs)
        return (*values, math.ceil(sum(updates) - unused))

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        counted = super()._init_training_state(*args, **kwargs)
        if self._loader is None or not self._is_restored:
            return counted
        return self._loader.epoch, self._loader.steps_done() or 0

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._is_restored:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> Any:
        loader = self._loader
        if loader is not None and not loader.epochs.regular and (steps := loader.length(epoch)):
            kwargs.update(steps_in_epoch=steps, num_update_steps_per_epoch=self._updates(steps))
        return super()._run_epoch(epoch=epoch, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._loader is not None:
            self._fetched = self.state.global_step, self._loader.place
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._loader is not None and self.args.should_save:
            step, before = self._fetched or (None, self._loader.place)
            # On a signal it saves within an update, whose batches are fetched and not yet learnt.
            place = before if step == self.state.global_step else self._loader.place
            self.state.stateful_callbacks[_KEY] = self._loader.saved(place)
        super()._save_checkpoint(*args, **kwargs)


def _saved_in(checkpoint: Any) -> Any:
    if checkpoint is None:
        return None
    state = json.loads(Path(checkpoint, transformers.trainer.TRAINER_STATE_NAME).read_text("utf-8"))
    return (state.get("stateful_callbacks") or {}).get(_KEY)

"""Gives each of the Trainer's epochs its own length, and resumes from the loader's saved place.

The base class assumes that every epoch is as long as the first, and finds its place again by
counting steps. After a filter or a pack, both are wrong. So the loader's place is kept in
`trainer_state.json`, and the counts are taken from the loader.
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
    """The part of our `Trainer` that follows the training loader's epochs."""

    _loader: InputsLoader | None = None
    """The training pipeline's loader, during `train`."""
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

    def _micro_batches(self, steps: int) -> int:
        """The model's steps in so many of the loader's: more under sequence parallelism."""
        return steps * int(self.get_sp_size())

    def _updates(self, steps: int) -> int:
        """The optimiser's steps in so many of the loader's."""
        return math.ceil(self._micro_batches(steps) / int(self.args.gradient_accumulation_steps))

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
        unused = updates[-1] * (len(epochs) - args.num_train_epochs)  # As in 1.5 epochs.
        return (*values, math.ceil(sum(updates) - unused))

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        counted = super()._init_training_state(*args, **kwargs)
        if self._loader is None or not self._is_restored:
            return counted
        return self._loader.epoch, self._micro_batches(self._loader.steps_done() or 0)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._is_restored:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> Any:
        loader = self._loader
        if loader is None:
            return super()._run_epoch(epoch=epoch, **kwargs)
        steps = None if loader.epochs.regular else loader.length(epoch)
        if steps:
            kwargs["steps_in_epoch"] = self._micro_batches(steps)
            kwargs["num_update_steps_per_epoch"] = self._updates(steps)
        if self.get_sp_size() > 1:
            # DeepSpeed's adapter has no set_epoch, and holds on to one iterator of the loader.
            loader.set_epoch(epoch)
            adapt = self.accelerator.deepspeed_ulysses_dl_adapter
            kwargs["train_dataloader"] = adapt(loader, kwargs["model"])
        return super()._run_epoch(epoch=epoch, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._loader is not None:
            self._fetched = self.state.global_step, self._loader.place
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._loader is not None and self.args.should_save:
            step, before = self._fetched or (None, self._loader.place)
            # On a signal, the Trainer saves in the middle of an update. That update's batches have
            # been fetched but not trained on.
            place = before if step == self.state.global_step else self._loader.place
            self.state.stateful_callbacks[_KEY] = self._loader.saved(place)
        super()._save_checkpoint(*args, **kwargs)


def _saved_in(checkpoint: Any) -> Any:
    """The loader's state in a checkpoint folder, if it has one."""
    if checkpoint is None:
        return None
    state = json.loads(Path(checkpoint, transformers.trainer.TRAINER_STATE_NAME).read_text("utf-8"))
    return (state.get("stateful_callbacks") or {}).get(_KEY)

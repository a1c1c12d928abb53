"""`DataModule`, which makes loaders once the rank is known, and closes them after each stage."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lightning import LightningDataModule

from functional_loader.errors import PipelineError
from functional_loader.lightning.loaders import (
    EvaluationLoader,
    TrainingLoader,
    check_lightning,
    reopen_epoch,
)
from functional_loader.pipeline import Pipeline, check_each_record_once, sharded
from functional_loader.torch.loader import PipelineLoader


class DataModule(LightningDataModule):
    """Shards pipelines among the ranks, and keeps the training pipeline's place in checkpoints.

    Args:
        train: For `fit`. Batch sizes are global, and no pipeline needs a `shard`.
        val: For validation: a pipeline, or a list of them.
        test: Likewise, for `test`.
        predict: Likewise, for `predict`.
        steps_per_epoch: As in `PipelineLoader`, for `train` alone.
        **options: Those of `PipelineLoader`, such as `seed` and `workers`, for every loader.

    - `Padded` batches reach your step as `(data, valid)`. On several ranks, training needs a
      `remainder` other than "keep". In evaluation, a rank that gets no row of a short last batch
      takes one step fewer, so use "pad" if every step needs all ranks, as under FSDP.
    - With `limit_train_batches`, each epoch takes the first batches of a new order.
    - Where epochs differ in length, it sets `reload_dataloaders_every_n_epochs=1`, and
      `estimated_stepping_batches` may be a few steps out.
    - Lightning rounds the ranks' mean number of rows down when `self.log` averages. For an exact
      figure, log sums with `reduce_fx="sum"`, or use TorchMetrics.
    - Lightning also takes a `PipelineLoader` that you have sharded. From an epoch's end it then
      restores only the epoch's number, so give the same `seed` again, and under `max_steps` it ends
      the next epoch early. This class has neither fault.
    """

    def __init__(
        self,
        train: Pipeline | None = None,
        val: Pipeline | Sequence[Pipeline] | None = None,
        test: Pipeline | Sequence[Pipeline] | None = None,
        predict: Pipeline | Sequence[Pipeline] | None = None,
        *,
        steps_per_epoch: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._train, self._steps_per_epoch, self._options = train, steps_per_epoch, options
        self._training: TrainingLoader | None = None
        self._evaluating: dict[Pipeline, EvaluationLoader] = {}
        self._saved: Mapping[str, Any] = {}
        # Lightning calls every loader hook that it finds, so only the given pipelines get one.
        if train is not None:
            self.train_dataloader = partial(self._training_loader, train)
        for stage, given in {"val": val, "test": test, "predict": predict}.items():
            if given is not None:
                pipelines = list(given) if isinstance(given, Sequence) else [given]
                for pipeline in pipelines:
                    check_each_record_once(pipeline)
                setattr(self, f"{stage}_dataloader", partial(self._evaluation_loaders, pipelines))

    def _rank(self) -> tuple[int, int]:
        """The data-parallel rank and size, which differ from the world's in model parallelism."""
        sampler = (self.trainer and self.trainer.distributed_sampler_kwargs) or {}
        return sampler.get("rank", 0), sampler.get("num_replicas", 1)

    def _evaluation_loaders(self, pipelines: list[Pipeline]) -> Any:
        for pipeline in pipelines:
            if pipeline not in self._evaluating:
                self._evaluating[pipeline] = EvaluationLoader(pipeline, self._rank(), self._options)
        loaders = [self._evaluating[pipeline] for pipeline in pipelines]
        return loaders[0] if len(loaders) == 1 else loaders

    def setup(self, stage: str) -> None:
        """Makes the training loader. A trainer that has fitted before goes on where it was."""
        if stage != "fit" or self.trainer is None:
            return
        check_lightning(self.trainer)
        if self._train is None:
            raise PipelineError("fit needs a pipeline to train on: DataModule(train=pipeline).")
        options = {**self._options, "steps_per_epoch": self._steps_per_epoch}
        self._training = TrainingLoader(self.trainer, sharded(self._train, *self._rank()), options)
        if self._saved and self.trainer.global_step:
            self._training.load_state_dict(self._saved)

    def _training_loader(self, pipeline: Pipeline) -> PipelineLoader:
        """Outside `fit`, a loader without workers, for a look or for DeepSpeed's batch size."""
        if self._training is not None:
            return self._training
        options = {**self._options, "steps_per_epoch": self._steps_per_epoch, "workers": 0}
        return PipelineLoader(sharded(pipeline, *self._rank()), **options)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was trained on."""
        return dict(self._saved) if self._training is None else self._training.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes to a place from `state_dict`."""
        self._saved = state_dict
        if self._training is not None:
            self._training.load_state_dict(state_dict)
            reopen_epoch(self.trainer, self._training)

    def teardown(self, stage: str) -> None:
        """Ends the workers."""
        self._saved = self.state_dict()
        for loader in (self._training, *self._evaluating.values()):
            if loader is not None:
                loader.close()
        self._training, self._evaluating = None, {}

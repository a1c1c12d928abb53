"""`Trainer`, which takes pipelines where the base class takes datasets, and makes their loaders.

Its base classes each do one further job: `checks.py`, `epochs.py` and `rows.py`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers

from functional_loader.accelerate import data_rank
from functional_loader.errors import PipelineError
from functional_loader.pipeline import Pipeline, check_each_record_once, flagged, is_padded
from functional_loader.torch.managed import check_hooks
from functional_loader.transformers.checks import CheckedBatches
from functional_loader.transformers.epochs import OwnEpochs
from functional_loader.transformers.rows import InputsLoader, UnevenRanks

_DATASETS = ("train_dataset", "eval_dataset")
_HOOKS = (
    "_get_num_items_in_batch",
    "_init_training_state",
    "_inner_training_loop",
    "_prepare_inputs",
    "_run_epoch",
    "_save_checkpoint",
    "get_batch_samples",
    "get_resumed_dataloader",
    "get_sp_size",
    "set_initial_training_values",
)


class Trainer(CheckedBatches, OwnEpochs, UnevenRanks):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be pipelines.

    So may the arguments of `evaluate` and `predict`. A pipeline's batch size is the global one, it
    needs no `shard`, and its seed is `data_seed` or else `seed`. Filler rows never reach a loss or
    a metric. For another kind of trainer, write `class Mine(Trainer, Other)`.

    Args:
        *args: Those of `transformers.Trainer`.
        loader_options: Those of `DataLoader`, such as `workers`. `steps_per_epoch` is for training.
        check_packing: Refuse packed rows unless the model keeps their documents apart. See
            `functional_loader.torch.check_packing`.
        **kwargs: Those of `transformers.Trainer`.

    - The pipeline decides the batch, so give the model only the fields that it takes.
      `remove_unused_columns` and TRL's `max_length` do not apply. `data_collator`, TRL's ways of
      preparing a dataset, `partition` and the loader's `switch` are refused.
    - The state is saved in `trainer_state.json`. `ignore_data_skip=True` leaves it unused.
    - A short batch has the same loss and gradient on any number of ranks. For one shape under
      `torch.compile`, use `remainder="drop"`.
    - An evaluation's pipeline may not be endless, or have a remainder that "drop" or "wrap" would
      change. `eval_loss` is the mean of the batches' losses, weighted by their rows.
    - A run is refused if its first 32 batches, or its whole first epoch, have nothing to learn.
    - Under tensor or context parallelism, add `shard` with the data-parallel rank and size. Under
      DeepSpeed's sequence parallelism, leave it out, and make `gradient_accumulation_steps` a
      multiple of `sp_size`.
    - Context and sequence parallelism refuse packed rows. With sequence parallelism they are safe
      if the model uses flash attention throughout: pass `check_packing=False`.
    """

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        check_packing: bool = True,
        **kwargs: Any,
    ) -> None:
        check_hooks("transformers", transformers.Trainer, _HOOKS)
        bound = inspect.signature(super().__init__).bind(*args, **kwargs)
        given = bound.arguments
        ours = {name: given[name] for name in _DATASETS if _has_pipeline(given.get(name))}
        only_pipelines = all(name in ours or given.get(name) is None for name in _DATASETS)
        if ours and only_pipelines:
            self._refuse_unused(given)
        given.update(dict.fromkeys(ours, self._stand_in()))
        super().__init__(*bound.args, **bound.kwargs)
        for name, pipelines in ours.items():
            setattr(self, name, pipelines)
        self._checks_packing = check_packing
        self._loader_options = dict(loader_options or {})
        self._evaluating: dict[Pipeline, InputsLoader] = {}

    def _stand_in(self) -> Any:
        """A dummy dataset for the base class's constructor to inspect in place of a pipeline."""
        return [{}]

    def _refuse_unused(self, given: Mapping[str, Any]) -> None:
        """Refuses the constructor's arguments that would have no effect on a pipeline."""
        if given.get("data_collator") is not None:
            raise PipelineError(
                "A pipeline makes its own batches, so data_collator would do nothing. "
                "Use .batch(size, collate=collator)."
            )

    def _loader_for(
        self, pipeline: Pipeline, counts: bool, fills: bool = True, **options: Any
    ) -> InputsLoader:
        shard = flagged(pipeline, *data_rank(self.accelerator, pipeline), drops=True, fills=fills)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        options = {"seed": seed, **self._loader_options, **options}
        return InputsLoader(self.accelerator, shard, counts, self._checks_packing, **options)

    def _training_loader(self) -> InputsLoader | None:
        if not isinstance(self.train_dataset, Pipeline):
            return None
        group_size = self.get_sp_size()
        if group_size > 1:
            self._check_sequence_parallelism(self.train_dataset, group_size)
        counts = self.args.max_steps <= 0
        return self._loader_for(self.train_dataset, counts, fills=group_size == 1)

    def _check_sequence_parallelism(self, pipeline: Pipeline, group_size: int) -> None:
        """DeepSpeed gathers a batch from each rank of a group, and then trains on them in turn."""
        if self.args.gradient_accumulation_steps % group_size:
            raise PipelineError(
                f"With sp_size={group_size}, DeepSpeed trains on each global batch in {group_size} "
                "steps, and a checkpoint between them would lose rows. Make "
                f"gradient_accumulation_steps a multiple of {group_size}."
            )
        if is_padded(pipeline):
            raise PipelineError(
                "DeepSpeed's sequence parallelism needs as many rows from every rank, so it cannot "
                'leave out filler. Use remainder="drop" or "wrap".'
            )

    def _evaluation_loader(self, pipeline: Pipeline) -> InputsLoader:
        if pipeline not in self._evaluating:
            check_each_record_once(pipeline)
            self._evaluating[pipeline] = self._loader_for(pipeline, False, steps_per_epoch=None)
        self._evaluating[pipeline].set_epoch(0)
        return self._evaluating[pipeline]

    def _end_evaluation_workers(self) -> None:
        while self._evaluating:
            self._evaluating.popitem()[1].close()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As the base class's. The workers, those for evaluation too, stay until it ends."""
        self._unlabelled = 0 if isinstance(self.train_dataset, Pipeline) else None
        try:
            return super().train(*args, **kwargs)
        finally:
            self._end_evaluation_workers()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """As the base class's. Outside `train`, it ends its workers."""
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            if not self.is_in_train:
                self._end_evaluation_workers()

    def get_train_dataloader(self) -> Any:
        """The training pipeline's loader."""
        return self._loader or self._training_loader() or super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """A loader of one epoch, which is the same in every evaluation."""
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        if isinstance(chosen, Pipeline):
            return self._evaluation_loader(chosen)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """As `get_eval_dataloader`, for `predict`."""
        if isinstance(test_dataset, Pipeline):
            return self._evaluation_loader(test_dataset)
        return super().get_test_dataloader(test_dataset)


def _has_pipeline(given: Any) -> bool:
    each = given.values() if isinstance(given, dict) else [given]
    return any(isinstance(dataset, Pipeline) for dataset in each)

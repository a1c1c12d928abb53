"""Takes pipelines where the Trainer takes datasets, and makes their loaders."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers

from functional_loader.accelerate import data_rank
from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.sharding import check_each_record_once, flagged
from functional_loader.transformers.epochs import OwnEpochs
from functional_loader.transformers.rows import Inputs, InputsLoader, UnevenRanks

_DATASETS = ("train_dataset", "eval_dataset")
_HOOKS = (
    "_get_num_items_in_batch",
    "_init_training_state",
    "_inner_training_loop",
    "_run_epoch",
    "_save_checkpoint",
    "get_batch_samples",
    "get_resumed_dataloader",
    "set_initial_training_values",
)


class Trainer(OwnEpochs, UnevenRanks):
    """A `transformers.Trainer` whose `train_dataset` and `eval_dataset` may be pipelines.

    So may the arguments of `evaluate` and `predict`. A pipeline's batch size is the global one, it
    needs no `shard`, and its seed is `data_seed` or else `seed`. Filler rows never reach a loss or
    a metric. For another kind of trainer, write `class Mine(Trainer, Other)`.

    Args:
        *args: Those of `transformers.Trainer`.
        loader_options: Those of `DataLoader`, such as `workers`. `steps_per_epoch` is for training.
        **kwargs: Those of `transformers.Trainer`.
    """

    def __init__(
        self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        _check_hooks()
        bound = inspect.signature(super().__init__).bind(*args, **kwargs)
        given = bound.arguments
        ours = {name: given[name] for name in _DATASETS if _has_pipeline(given.get(name))}
        if all(name in ours or given.get(name) is None for name in _DATASETS) and ours:
            self._refuse_unused(given)
        given.update(dict.fromkeys(ours, self._stand_in()))
        super().__init__(*bound.args, **bound.kwargs)
        for name, pipelines in ours.items():
            setattr(self, name, pipelines)
        self._loader_options = dict(loader_options or {})
        self._evaluating: dict[Pipeline, InputsLoader] = {}

    def _stand_in(self) -> Any:
        """What the base class gets to inspect in a pipeline's place."""
        return [{}]

    def _refuse_unused(self, given: Mapping[str, Any]) -> None:
        if given.get("data_collator") is not None:
            raise PipelineError(
                "A pipeline makes its own batches, so data_collator would do nothing. "
                "Use .batch(size, collate=collator, seed_globals=True)."
            )

    def _loader_for(self, pipeline: Pipeline, counts: bool, **options: Any) -> InputsLoader:
        shard = flagged(pipeline, *data_rank(self.accelerator, pipeline), drops=True, fills=True)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        options = {"seed": seed, **self._loader_options, **options}
        return InputsLoader(self.accelerator, shard, counts, **options)

    def _training_loader(self) -> InputsLoader | None:
        if not isinstance(self.train_dataset, Pipeline):
            return None
        return self._loader_for(self.train_dataset, counts=self.args.max_steps <= 0)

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

    def _prepare_inputs(self, inputs: Any) -> Any:
        _check_flash_attention(self.model, inputs)
        return super()._prepare_inputs(inputs)


def _check_hooks() -> None:
    """An override of a method that this version lacks would never run, and nothing would tell."""
    if missing := [name for name in _HOOKS if not hasattr(transformers.Trainer, name)]:
        raise PipelineError(
            f"The Trainer of transformers {transformers.__version__} has no {missing[0]}, which "
            'exact resumes need. Install a tested one: pip install "transformers==5.27.*"'
        )


def _has_pipeline(given: Any) -> bool:
    each = given.values() if isinstance(given, dict) else [given]
    return any(isinstance(dataset, Pipeline) for dataset in each)


def _check_flash_attention(model: Any, inputs: Any) -> None:
    """Flash attention reads the documents from `position_ids` only in a batch of one row."""
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None) or ""
    if "flash" not in attention or not isinstance(inputs, Inputs) or "cu_seq_lens_q" in inputs:
        return
    if "attention_mask" not in inputs and len(inputs.get("position_ids", ())) > 1:
        raise PipelineError(
            f"With {attention}, the documents of these packed rows would attend to each other. "
            "Use .map(functools.partial(fl.causal_lm, cu_seqlens=True))."
        )

"""TRL's trainers, with pipelines for their datasets."""

# ruff: noqa: E402
from functional_loader._util.extras import require

require("trl", "trl", "functional_loader.trl")

from collections.abc import Mapping
from typing import Any

import datasets
import trl

from functional_loader.errors import PipelineError
from functional_loader.pipeline import Pipeline
from functional_loader.torch.managed import check_hooks
from functional_loader.transformers import Trainer
from functional_loader.transformers.rows import Inputs

__all__ = ["DPOTrainer", "SFTTrainer"]

check_hooks("trl", trl, ["SFTTrainer._prepare_dataset", "DPOTrainer._prepare_dataset"])

_STAND_IN = datasets.Dataset.from_dict({"input_ids": [[0]]})

# TRL's settings for preparing a dataset, each with its counterpart in a pipeline.
_INSTEAD = {
    "packing": "Use .pack(length).batch(size).map(fl.causal_lm).",
    "padding_free": "Use .pack(length).batch(size).map(fl.causal_lm).",
    "assistant_only_loss": "Give each sample a loss_mask, which fl.causal_lm applies.",
    "completion_only_loss": "Give each sample a loss_mask, which fl.causal_lm applies.",
    "formatting_func": "Format and tokenise in a map.",
    "precompute_ref_log_probs": "Leave it out, or store them in the records.",
}


class _Prepared(Trainer):
    """Keeps TRL from tokenising a pipeline, whose batches are the model's inputs already."""

    def _stand_in(self) -> Any:
        return _STAND_IN

    def _refuse_unused(self, given: Mapping[str, Any]) -> None:
        super()._refuse_unused(given)
        for name, advice in _INSTEAD.items():
            if given.get(name) or getattr(given.get("args"), name, None):
                raise PipelineError(
                    f"TRL does not prepare a pipeline's samples, so {name} would do nothing. "
                    + advice
                )

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is _STAND_IN or isinstance(dataset, Pipeline):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)


class SFTTrainer(_Prepared, trl.SFTTrainer):
    """TRL's, with all that `functional_loader.transformers.Trainer` adds.

    A pipeline's batches have `input_ids`, `labels`, and `position_ids` or an `attention_mask`, as
    those from `fl.causal_lm` do.
    """

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """As the base class's. TRL makes labels in its collator, which a pipeline does not use."""
        if isinstance(inputs, Inputs) and not inputs.keys() & {"labels", "shift_labels"}:
            raise PipelineError(
                f"SFTTrainer needs 'input_ids' and 'labels', but the batch has {list(inputs)}: TRL "
                "does not prepare a pipeline's samples. Tokenise them in a map, and end with "
                ".pack(length).batch(size).map(fl.causal_lm)."
            )
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


class DPOTrainer(_Prepared, trl.DPOTrainer):
    """TRL's, with all that `functional_loader.transformers.Trainer` adds.

    A pipeline's batches come from TRL's `DataCollatorForPreference`, given to `batch`.
    """

"""Refuses runs that would finish without an error and learn the wrong thing, or nothing.

Each check asks all ranks, so that they raise together, and stops asking once it has its answer.
"""

from typing import Any

import torch
import transformers

from functional_loader.errors import PipelineError
from functional_loader.pipeline import IGNORED
from functional_loader.torch.packing import (
    check_flash_attention,
    check_packing,
    is_packed,
    marks_documents,
)
from functional_loader.transformers.rows import Inputs

_UNLABELLED_BATCHES = 32
"""Some batches may have nothing to learn. So many in a row at a run's start are a mistake."""


class CheckedBatches(transformers.Trainer):
    """Checks that packed documents stay apart in the model, and that some token has a label."""

    _checks_packing = True
    _probed: frozenset[frozenset[str]] = frozenset()
    """The sets of fields with which the model has kept documents apart."""
    _unlabelled: int | None = None
    """How many batches of this run had nothing to learn. `None` once one had something."""

    def _on_any_rank(self, flag: bool) -> bool:
        flags = torch.tensor([int(flag)], device=self.args.device)
        return bool(self.accelerator.gather(flags).any())

    def _check_packing(self, inputs: Any) -> None:
        if not self._checks_packing or not isinstance(inputs, Inputs):
            return
        if not marks_documents(inputs):
            return
        check_flash_attention(self.model, inputs)
        fields = frozenset(inputs)
        if fields in self._probed or not self._on_any_rank(is_packed(inputs)):
            return
        try:
            check_packing(self.model, self._prepare_inputs(dict(inputs)))
        except PipelineError as error:
            raise PipelineError(
                f"{error} To train on such rows all the same, give the trainer check_packing=False."
            ) from None
        self._probed |= {fields}

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_packing(inputs)
        return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_packing(inputs)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, item_count = super().get_batch_samples(*args, **kwargs)
        if self._unlabelled is not None and batches:
            if self._on_any_rank(any(map(_has_targets, batches))):
                self._unlabelled = None
            else:
                self._unlabelled += len(batches)
                if self._unlabelled >= _UNLABELLED_BATCHES:
                    raise _nothing_to_learn(self._unlabelled)
        return batches, item_count

    def _run_epoch(self, **kwargs: Any) -> Any:
        result = super()._run_epoch(**kwargs)
        # A resumed run may have only a few batches left, which prove nothing.
        if self._unlabelled and kwargs["resume_from_checkpoint"] is None:
            raise _nothing_to_learn(self._unlabelled)
        return result


def _has_targets(batch: Any) -> bool:
    """False only if the batch has labels or a mask for the loss, and they leave out every token."""
    for name, left_out in [("shift_labels", IGNORED), ("labels", IGNORED), ("completion_mask", 0)]:
        if isinstance(batch.get(name), torch.Tensor):
            return bool((batch[name] != left_out).any())
    return True


def _nothing_to_learn(batches: int) -> PipelineError:
    return PipelineError(
        f"None of this run's first {batches} batches has a token to learn: every label is "
        f"{IGNORED}, or masked. Check that the samples' labels or loss mask mark some tokens, that "
        "the chat template marks the assistant's turns, and that truncation leaves the answers."
    )

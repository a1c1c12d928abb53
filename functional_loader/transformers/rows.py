"""Gives the Trainer's model batches without filler, and the same loss on any number of ranks.

Once the filler is gone, the ranks' shares of a short batch differ in size, and some may be empty.
The base class assumes equal shares when it averages losses and gathers predictions. This module
weights the losses and pads the gathers, so that both equal those of a single process.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers

from functional_loader.accelerate import AcceleratedLoader
from functional_loader.errors import PipelineError
from functional_loader.pipeline import IGNORED, Padded, Step
from functional_loader.state import State
from functional_loader.torch.transfer import map_batch


class Share(NamedTuple):
    """A rank's rows of a global batch. A rank with none still runs the model, on a filler row."""

    rows: int = 1
    total: int = 1
    """The rows of all shards together."""
    shards: int = 1
    is_even: bool = True
    """Whether all shards have the same number of rows."""


class Inputs(dict[str, Any]):
    """A batch from a pipeline, as the model's keyword arguments."""

    rows = 1
    """This rank's rows, not counting filler."""
    shards = 1
    was_padded = False


class InputsLoader(AcceleratedLoader):
    """Yields `Inputs` from a pipeline that drops its filler."""

    def _step(self, state: State) -> tuple[Any, Step]:
        batch, step = super()._step(state)
        batch = batch.data if isinstance(batch, Padded) else batch
        if not isinstance(batch, Mapping):
            raise PipelineError(
                f"The Trainer passes a batch to the model by keywords, so it needs a dict, not a "
                f"{type(batch).__name__}. Make each sample a dict, such as {{'input_ids': ...}}."
            )
        inputs = Inputs(batch)
        inputs.rows = step.rows if self.valid is None else sum(self.valid)
        inputs.shards, inputs.was_padded = self.shard[1], self.valid is not None
        self.valid = None  # No filler is left for gather_for_metrics to drop.
        return inputs, step


class UnevenRanks(transformers.Trainer):
    """Gives a short batch the loss and the metrics that it has in one process."""

    _share = Share()

    def _share_of(self, inputs: Any) -> Share:
        if not isinstance(inputs, Inputs):
            return Share()
        rows_by_rank = [inputs.rows] * inputs.shards
        if inputs.was_padded and self.accelerator.num_processes > 1:
            own = torch.tensor([inputs.rows], device=self.args.device)
            rows_by_rank = self.accelerator.gather(own).tolist()
        # Under tensor parallelism, several ranks hold the same shard.
        total = sum(rows_by_rank) * inputs.shards // len(rows_by_rank)
        is_even = len(set(rows_by_rank)) == 1 and total > 0
        return Share(inputs.rows, total, inputs.shards, is_even)

    @contextmanager
    def _sharing(self, share: Share) -> Iterator[None]:
        """Sets the share for one step.

        TRL gathers a value for each row inside its loss function. So while the shares are uneven,
        `accelerator.gather` is replaced by one that allows for that.
        """
        self._share = share
        if not share.is_even:
            self.accelerator.gather = lambda data: self._gather(data, share)
        try:
            yield
        finally:
            self._share = Share()
            if not share.is_even:
                del self.accelerator.gather

    def _gather(self, data: Any, share: Share) -> Any:
        """`accelerator.gather`, for tensors whose number of rows may differ between ranks."""

        def gather(tensor: Any) -> Any:
            return type(self.accelerator).gather(self.accelerator, tensor)

        def uneven(tensor: Any) -> Any:
            if not tensor.ndim:
                return gather(tensor if share.rows else torch.zeros_like(tensor))
            own = len(tensor) if share.rows else 0
            sizes = gather(torch.tensor([own], device=tensor.device)).tolist()
            padded = tensor.new_zeros((max(sizes), *tensor.shape[1:]))
            padded[:own] = tensor[:own]
            parts = gather(padded).chunk(len(sizes))
            return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

        return gather(data) if share.is_even else map_batch(uneven, data)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        return super()._get_num_items_in_batch(list(map(_uncounted, batch_samples)), device)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._sharing(self._share_of(inputs)):
            return super().training_step(model, inputs, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        found = super().compute_loss(
            model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
        )
        share = self._share
        if share.is_even:
            return found
        # The ranks' losses will be averaged, so each is weighted by its rows. A loss that is
        # already divided by the tokens of all ranks needs no weight.
        by_tokens = num_items_in_batch is not None and self.args.average_tokens_across_devices
        weight = 1 if by_tokens else share.rows * share.shards / max(share.total, 1)
        weight *= share.rows > 0
        return (found[0] * weight, *found[1:]) if return_outputs else found * weight

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, Inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)
        share = self._share_of(inputs)
        with self._sharing(share):
            loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        self._evaluated += share.total
        # The evaluation loop first gathers the loss, repeated per_device_eval_batch_size times.
        # Answer that call with the loss repeated for the rows that the batch really has.
        losses = [] if loss is None else [self.accelerator.gather(loss).mean().repeat(share.total)]
        self.gather_function = lambda data: losses.pop() if losses else self._gather(data, share)
        return loss, logits, labels

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, InputsLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._evaluated, gather = 0, self.gather_function
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function = gather
        return output._replace(num_samples=self._evaluated)


def _uncounted(inputs: Any) -> Any:
    """A filler row's labels must not count among the tokens that the loss is divided by."""
    if not isinstance(inputs, Inputs) or inputs.rows:
        return inputs
    names = inputs.keys() & {"labels", "shift_labels"}
    return {**inputs, **{name: torch.full_like(inputs[name], IGNORED) for name in names}}

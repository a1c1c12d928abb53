"""What other code expects to find as a loader's `.dataset`, `.sampler` and `.batch_sampler`.

Accelerate's `skip_first_batches`, by which the Hugging Face `Trainer` resumes, builds a loader of
torch's own from these and drops the batch sampler's first items. Our items are keys, and a
batch is loaded only when the dataset is indexed with its key. So skipped batches are never read.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from functional_loader.errors import PipelineError
from functional_loader.torch.bookmark import EpochIterator
from functional_loader.torch.epochs import Epochs


class BatchKey(NamedTuple):
    """Stands for the batch with this number in an epoch."""

    batches: EpochIterator
    number: int


class Dataset:
    """Has the length of an epoch, and loads the batch that a key stands for."""

    def __init__(self, samples: int | None) -> None:
        self._samples = samples

    def __len__(self) -> int:
        if self._samples is None:
            raise TypeError("The number of samples in this loader's epochs is not known.")
        return self._samples

    def __getitem__(self, key: BatchKey) -> Any:
        if not isinstance(key, BatchKey):
            raise TypeError(
                "A DataLoader's dataset has only a length. Index what you gave to fl.source."
            )
        return key.batches.take(key.number)


@dataclass(eq=False)
class Sampler:
    """Passes `set_epoch` on to the loader."""

    set_epoch: Callable[[int], None]


@dataclass(eq=False)
class BatchSampler(Sampler):
    """Yields a key for each batch of an epoch."""

    _loader: Any
    _epochs: Epochs
    _has_lengths: bool = False
    """Whether the loader counts each epoch's steps, so that it can skip in any epoch."""

    @property
    def batch_size(self) -> int:
        """This rank's rows in a full batch. Lightning passes it on to DeepSpeed."""
        batches = self._epochs.program.batches
        shards = batches.shard.count if batches.shard else 1
        return max(1, batches.size // shards)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[BatchKey]]:
        epochs = self._epochs
        is_sized = epochs.regular or (self._has_lengths and not epochs.endless)
        if not is_sized and not epochs.endless:
            raise PipelineError(
                "Skipping batches cannot find the place again, since this pipeline's epochs have "
                "no fixed number of steps. Give the DataLoader steps_per_epoch=."
            )
        batches = iter(self._loader)
        for number in range(len(self)) if is_sized else itertools.count():
            yield [BatchKey(batches, number)]

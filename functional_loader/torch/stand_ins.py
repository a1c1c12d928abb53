"""What other code expects to find as a loader's `.dataset`, `.sampler` and `.batch_sampler`.

Accelerate's `skip_first_batches`, by which the Hugging Face `Trainer` resumes, builds a loader of
torch's own from these and drops the batch sampler's first items. Ours are tickets that load
nothing until the dataset redeems them, so skipped batches are never read.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from functional_loader.errors import PipelineError
from functional_loader.torch.bookmark import EpochIterator
from functional_loader.torch.epochs import Epochs


class Ticket(NamedTuple):
    batches: EpochIterator
    number: int


class Dataset:
    def __init__(self, samples: int | None) -> None:
        self._samples = samples

    def __len__(self) -> int:
        if self._samples is None:
            raise TypeError("The number of samples in this loader's epochs is not known.")
        return self._samples

    def __getitem__(self, ticket: Ticket) -> Any:
        if not isinstance(ticket, Ticket):
            raise TypeError(
                "A DataLoader's dataset has only a length. Index what you gave to fl.source."
            )
        return ticket.batches.take(ticket.number)


@dataclass(eq=False)
class Sampler:
    set_epoch: Callable[[int], None]


@dataclass(eq=False)
class BatchSampler(Sampler):
    _loader: Any
    _epochs: Epochs
    _has_lengths: bool = False
    """Whether the loader counts each epoch's steps, so that it can skip in any."""

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Ticket]]:
        epochs = self._epochs
        is_sized = epochs.regular or (self._has_lengths and not epochs.endless)
        if not is_sized and not epochs.endless:
            raise PipelineError(
                "Skipping batches cannot find the place again, since this pipeline's epochs have "
                "no fixed number of steps. Give the DataLoader steps_per_epoch=."
            )
        batches = iter(self._loader)
        for number in range(len(self)) if is_sized else itertools.count():
            yield [Ticket(batches, number)]

"""What the integrations share: a `DataLoader` that knows more of its epochs and its last step."""

from typing import Any

from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.load import log
from functional_loader.pipeline.program import Step
from functional_loader.pipeline.sharding import AttachFlags
from functional_loader.state import State
from functional_loader.torch import stand_ins
from functional_loader.torch.epochs import Place
from functional_loader.torch.loader import DataLoader


class ManagedLoader(DataLoader):
    """With `counts`, it has a `len` even where that takes a pass over the data.

    A plain `DataLoader` has none there, since `list` and progress bars ask for it unbidden.
    """

    valid: list[bool] | None = None
    """Which of this rank's rows in the last step were not filler, if the batch was padded."""

    def __init__(self, pipeline: Pipeline, counts: bool, **options: Any) -> None:
        super().__init__(pipeline, **options)
        self.epochs, self._counts = self._bookmark.epochs, counts
        self.shard = self.epochs.program.batches.shard or (0, 1)
        self._is_flagged = bool(self.epochs.program.find(AttachFlags))
        self._lengths: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        length = self.length(self.epoch)
        return super().__len__() if length is None else length

    def length(self, epoch: int) -> int | None:
        epochs = self.epochs
        if (known := epochs.length(epoch)) is not None or epochs.endless or not self._counts:
            return known
        key = self.place.state.seed, epoch
        if key not in self._lengths:
            log.warning(
                "Reading epoch %d once to count its steps. steps_per_epoch= spares that.", epoch
            )
            self._lengths[key] = epochs.pipeline.count_steps(epochs.start(epoch, self.place).state)
        return self._lengths[key]

    @property
    def batch_sampler(self) -> stand_ins.BatchSampler:
        return stand_ins.BatchSampler(self.set_epoch, self, self.epochs, self._counts)

    def steps_done(self) -> int | None:
        """How many of the current epoch's steps lie behind, if the epoch has a length."""
        place, length = self.place, self.length(self.epoch)
        if length is None:
            return None
        if self.epochs.counted:
            return place.steps % length
        return length - self.epochs.pipeline.count_steps(place.state) if place.state.cursor else 0

    @property
    def place(self) -> Place:
        return self._bookmark.place

    def saved(self, place: Place) -> dict[str, Any]:
        """As `state_dict`, for a trainer that has fetched batches beyond `place`."""
        return self._bookmark.save(place)

    def state_dict(self) -> dict[str, Any]:
        return self.saved(self.place)

    def _step(self, state: State) -> tuple[Any, Step]:
        batch, step = super()._step(state)
        if self._is_flagged:
            batch, flags = batch
            self.valid = flags and [bool(flag) for flag in flags]
        return batch, step

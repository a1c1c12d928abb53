"""What the integrations with Lightning, Accelerate and the Hugging Face Trainer share."""

from collections.abc import Iterable
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from functional_loader.errors import PipelineError
from functional_loader.pipeline import Pipeline, Step, log
from functional_loader.state import State
from functional_loader.torch import stand_ins
from functional_loader.torch.epochs import Place
from functional_loader.torch.loader import PipelineLoader

_TESTED = {"accelerate": "1.16", "lightning": "2.6", "transformers": "5.27", "trl": "1.21"}


def check_hooks(library: str, owner: Any, names: Iterable[str]) -> None:
    """Refuses a version of `library` in which `owner` lacks one of these dotted attributes.

    The integrations use private parts of their libraries. An override of a method that has been
    renamed would never run, and the run would go wrong without an error.
    """
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            raise PipelineError(
                f"{library} {version(library)} has no {name}, which functional_loader's "
                "integration needs. Install a tested version: "
                f'pip install "{library}=={_TESTED[library]}.*"'
            ) from None


class ManagedLoader(PipelineLoader):
    """A loader that also tells a trainer its epochs' lengths and which rows were filler.

    With `counts`, it has a `len` even where that takes a pass over the data. A plain loader
    does not, because `list` and progress bars would start that pass without being asked to.
    """

    valid: list[bool] | None = None
    """Which of this rank's rows in the last step were not filler, if the batch was padded."""

    def __init__(self, pipeline: Pipeline, counts: bool, **options: Any) -> None:
        super().__init__(pipeline, **options)
        self.epochs, self._counts = self._bookmark.epochs, counts
        self.shard = self.epochs.program.batches.shard or (0, 1)
        self._is_flagged = self.epochs.program.has("attach_flags")
        self._lengths: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        length = self.length(self.epoch)
        return super().__len__() if length is None else length

    def length(self, epoch: int) -> int | None:
        """The steps in `epoch`, counted by reading it if that is necessary and allowed."""
        epochs = self.epochs
        known = epochs.length(epoch)
        if known is not None or epochs.endless or not self._counts:
            return known
        key = self.place.state.seed, epoch
        if key not in self._lengths:
            log.warning(
                "Reading epoch %d once to count its steps. steps_per_epoch= avoids that.", epoch
            )
            self._lengths[key] = epochs.pipeline.count_steps(epochs.start(epoch, self.place).state)
        return self._lengths[key]

    @property
    def batch_sampler(self) -> stand_ins.BatchSampler:
        return stand_ins.BatchSampler(self.set_epoch, self, self.epochs, self._counts)

    def steps_done(self) -> int | None:
        """How many of the current epoch's steps have been taken, if the epoch has a length."""
        place, length = self.place, self.length(self.epoch)
        if length is None:
            return None
        if self.epochs.counted:
            return place.steps % length
        return length - self.epochs.pipeline.count_steps(place.state) if place.state.cursor else 0

    @property
    def place(self) -> Place:
        return self._bookmark.place

    def switch(self, pipeline: Pipeline) -> None:
        raise PipelineError(
            "A trainer has planned its epochs by this loader's pipeline, so it cannot switch. "
            "Resume from a checkpoint with the new pipeline."
        )

    def saved(self, place: Place) -> dict[str, Any]:
        """As `state_dict`, for a trainer that has fetched batches beyond `place`."""
        return self._bookmark.save(place)

    def _step(self, state: State) -> tuple[Any, Step]:
        batch, step = super()._step(state)
        if self._is_flagged:
            batch, flags = batch
            self.valid = flags and [bool(flag) for flag in flags]
        return batch, step

"""`PipelineLoader`: a pipeline, its workers and its place, as torch programs expect them."""

import inspect
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, Self

import torch

from functional_loader._util.arguments import integer, optional_integer
from functional_loader.errors import StateMismatch
from functional_loader.pipeline import Pipeline, Step, program_of
from functional_loader.runtime.loader import Loader
from functional_loader.state import State
from functional_loader.torch import stand_ins
from functional_loader.torch.bookmark import Bookmark, EpochIterator
from functional_loader.torch.epochs import epochs_of
from functional_loader.torch.ranks import check_sharded
from functional_loader.torch.transfer import transfer_for

_INSTEAD = {
    "batch_size": "Add .batch(size) to the pipeline.",
    "shuffle": "Add .shuffle() to the pipeline.",
    "drop_last": 'Use .batch(size, remainder="drop").',
    "collate_fn": "Use .batch(size, collate=fn).",
    "sampler": "Order the pipeline with shuffle, sample or a list of indices, and shard it.",
    "batch_sampler": "Use the pipeline's batch or bucket.",
    "generator": "Use seed=.",
    "num_workers": "Use workers=.",
    "prefetch_factor": "Use prefetch=.",
    "worker_init_fn": "Use worker_init=.",
    "persistent_workers": "Workers always stay between epochs.",
}


class PipelineLoader:
    """Yields a pipeline's batches as tensors, one epoch for each `iter`.

    It is what `DataLoader(pipeline, ...)` gives. It does not derive from torch's loader, since
    trainers would then build it anew from a sampler that it does not have.

    After a loop that ends early, the next `iter` gives the next epoch, or goes on if the pipeline
    is endless. A look at `next(iter(loader))` uses nothing up. The workers stay until `close`, and
    are replaced if a dataset or a transform was edited between two epochs.

    Args:
        pipeline: Under several ranks, it must have a `shard` or a `partition`.
        seed: Decides every order and every draw. Give all ranks the same.
        workers: As in `fl.Loader`.
        steps_per_epoch: End an epoch after this many batches, wherever the pipeline's own end.
            It gives a `len` to a loader that would have none.
        pin_memory: Yield tensors in pinned memory.
        device: Yield tensors on this device. A GPU's are copied ahead, through pinned memory.
        **options: Further arguments of `fl.Loader`, such as `prefetch` and `timeout`.

    - Arrays of numbers become tensors on the same memory, and other values stay as they are. After
      an error, `next` tries the same batch again.
    - `len` counts the steps of a whole epoch. It raises `TypeError` if the pipeline is endless, or
      if only the data can tell.
    - If only some ranks leave a loop early, call `set_epoch` on all, or it is an error. A rank that
      takes exactly one batch while the others finish goes unnoticed.
    - `.shard(0, 1)` says that a rank should get everything. With `partition`, save each rank's
      state under a key of its own.
    - With lanes, each rank posts its integers to the process group's store after each step. A rank
      that is over 256 steps ahead of one that saves is an error.
    - The check for edits between epochs skips lists of records, and samples arrays of over 64 MB. A
      dataset that changes its length is an error.
    - `device` copies a batch early only if the workers have it already. An object with its own `to`
      method is moved as you take it, and so is everything on a device without streams.

    Examples:
        >>> import functional_loader as fl
        >>> loader = PipelineLoader(fl.source(range(5)).batch(3), workers=0)
        >>> list(loader), loader.state
        ([tensor([0, 1, 2]), tensor([3, 4])], State(seed=0, epoch=1, cursor=0))
    """

    def __init__(
        self,
        pipeline: Pipeline,
        *,
        seed: int = 0,
        workers: int | Literal["auto"] = "auto",
        steps_per_epoch: int | None = None,
        pin_memory: bool = False,
        device: Any = None,
        **options: Any,
    ) -> None:
        _check_arguments(options)
        check_sharded(program_of(pipeline, "DataLoader"))
        epochs = epochs_of(pipeline, optional_integer("steps_per_epoch", steps_per_epoch))
        self._bookmark = Bookmark(epochs, pipeline.init(seed))
        self._transfer = transfer_for(pin_memory, device)
        self._loader = Loader(pipeline, workers, **options)
        self._loader._follow_edits()

    def __iter__(self) -> EpochIterator:
        check_sharded(self._bookmark.epochs.program)  # The process group may be new by now.
        return EpochIterator(self._bookmark, self._step)

    def _step(self, state: State) -> tuple[Any, Step]:
        if self._bookmark.is_opening and self._loader._follow_edits():
            self._transfer.discard()
        return self._transfer.step(self._loader, state)

    def __len__(self) -> int:
        """The steps in the whole of the current epoch, also after a resume in its middle."""
        length = self._bookmark.epochs.length(self.epoch)
        if length is None:
            raise TypeError(
                "This DataLoader has no len, since its pipeline is endless or the length of "
                "an epoch depends on the data. Give it steps_per_epoch= if it needs one."
            )
        return length

    def __bool__(self) -> bool:
        return True

    @property
    def state(self) -> State:
        """The pipeline's state after the last batch handed out."""
        return self._bookmark.merged(self._bookmark.place.state)

    @property
    def epoch(self) -> int:
        """The epoch that is under way or, between two epochs, the one that comes next."""
        return self._bookmark.epoch

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as plain JSON data.

        It includes the lanes of every rank. It is not a collective: one rank may call it alone.

        Prefer the trainers' integrations to this loader inside a trainer. The Hugging Face Trainer
        resumes it by skipping batches, and does not notice other data. Accelerate does not see its
        epochs end, and `gather_for_metrics` keeps its filler rows.
        """
        return self._bookmark.save(self._bookmark.trained())

    def load_state_dict(self, state_dict: Mapping[str, Any] | State) -> None:
        """Goes to a place from `state_dict`, a `State` or its `to_dict`, and takes over its seed.

        Raises:
            StateError: The state is corrupt or belongs to another pipeline.
        """
        self._bookmark.load(state_dict)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next batches those of `epoch`. Trainers call it; a loop of your own need not.

        Straight after `load_state_dict`, the state's epoch keeps its place and earlier ones are
        empty. An endless pipeline without `steps_per_epoch` ignores it.
        """
        self._bookmark.set_epoch(integer("set_epoch's epoch", epoch, 0))

    def switch(self, pipeline: Pipeline) -> None:
        """Goes on from the same place with another pipeline, as `fl.Loader.switch` does.

        A running loop gets its next batch from it. Call it on all ranks at the same step.

        Raises:
            StateMismatch: The place cannot be kept exactly. The loader keeps its pipeline.
        """
        check_sharded(program_of(pipeline, "switch"))
        epochs = self._bookmark.epochs.of(pipeline)
        self._transfer.discard()
        own = self._bookmark.place.state
        try:
            state = self._loader.switch(pipeline, own)
        except StateMismatch:
            # Added data needs the lanes of every rank. No other switch waits for them.
            merged = self.state
            if merged == own:
                raise
            state = self._loader.switch(pipeline, merged)
        self._bookmark.steer(state, pipeline.adopt, epochs)

    def reweigh(self, weights: Mapping[str, float] | None) -> None:
        """Gives the pipeline's mix these weights from the next batch on, as `Pipeline.reweigh`.

        `state_dict` remembers them. Call it on all ranks at the same step.
        """
        change = partial(self._loader.reweigh, weights=weights)
        self._bookmark.steer(change(self._bookmark.place.state), change, self._bookmark.epochs)

    def stats(self) -> dict[str, float]:
        """As `fl.Loader.stats`."""
        return self._loader.stats()

    def close(self) -> None:
        """Ends the workers. Batches and the state stay valid."""
        self._transfer.close()
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Attributes that other libraries read from torch's loader. They are made on each access: kept,
    # they would form a reference cycle, and a dropped loader would not end its workers at once.

    @property
    def dataset(self) -> stand_ins.Dataset:
        """Has a `len`: the samples in an epoch, over all shards."""
        return stand_ins.Dataset(self._bookmark.epochs.samples)

    @property
    def sampler(self) -> stand_ins.Sampler:
        """Has `set_epoch`."""
        return stand_ins.Sampler(self.set_epoch)

    @property
    def batch_sampler(self) -> stand_ins.BatchSampler:
        """Has `batch_size`. With the attributes that follow, it serves `skip_first_batches`."""
        return stand_ins.BatchSampler(self.set_epoch, self, self._bookmark.epochs)

    collate_fn = operator.itemgetter(0)
    prefetch_factor = None

    @property
    def generator(self) -> Any:
        # Without one, the loader that Accelerate builds from these attributes would draw from the
        # global generator, which would change the model's dropout.
        return torch.Generator()


def _check_arguments(options: Mapping[str, Any]) -> None:
    """Answers the arguments of torch's loader with their counterparts in a pipeline."""
    for name in options:
        if name not in inspect.signature(Loader).parameters:
            advice = _INSTEAD.get(name, "It takes those of fl.Loader besides its own.")
            raise TypeError(f"A pipeline's DataLoader has no argument {name!r}. {advice}")

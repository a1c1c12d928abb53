"""`DataLoader`, which takes the place of torch's, or runs a pipeline.

It derives from torch's class, which checks the arguments, makes the samplers and gives `len`. Only
the iterator is ours, and the saving and loading of its place.
"""

import os
from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader as TorchDataLoader
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe

from functional_loader.errors import StateError, StateMismatch
from functional_loader.pipeline import Pipeline
from functional_loader.torch.dropin import fit_loop, state
from functional_loader.torch.dropin.iterator import DatasetIterator
from functional_loader.torch.dropin.sampling import Samplers, foreign_state
from functional_loader.torch.dropin.seeding import capture
from functional_loader.torch.dropin.state import History, Saved
from functional_loader.torch.loader import PipelineLoader
from functional_loader.torch.ranks import own_rank

T_co = TypeVar("T_co", covariant=True)


class DataLoader(TorchDataLoader[T_co], metaclass=ABCMeta):  # type: ignore[misc]
    """torch's `DataLoader`, with exact resume, workers that are replaced, and shared buffers.

    It takes torch's arguments, with torch's meanings. Given a pipeline in place of the dataset, it
    returns a `PipelineLoader`, and takes the arguments of that class.

    Args:
        snapshot_every_n_steps: After how many of its batches a worker calls the `state_dict` of an
            `IterableDataset`. A resume replays the batches since. 0 replays them all.

    The first iterator that is used takes up a loaded state, so look at a batch before you load one.
    An `IterableDataset` resumes only with the same `num_workers`: by its own `state_dict`, as under
    torchdata, or else by replay.

    Where a library has a subclass of torch's loader, as MONAI and PyTorch Geometric do, derive from
    both, as in `class Loader(monai.data.DataLoader, DataLoader): pass`. Call timm's `create_loader`
    within `unittest.mock.patch("torch.utils.data.DataLoader", DataLoader)`.

    It differs from torch's loader in these ways:

    - Draws in a map-style dataset or its collator follow from torch's seed and the batch. A seed
      from `worker_init_fn`, or in a generator that the dataset holds, has no effect on them.
    - Later epochs of a shuffle do not depend on what the model has drawn meanwhile. Seeding again
      takes effect at the next `iter`.
    - A tensor from a worker is contiguous, and batches come in order whatever `in_order` says.
    - `iter` raises an error from `worker_init_fn`.
    - With a start method other than "fork", your script is not run again. Shared tensors are
      copied, and the locks and queues of `multiprocessing` are refused.
    - DataPipes, and workers on Windows, run on torch's own iterator and do not resume.
    - torchdata's saved states cannot be read, and a map-style dataset's `state_dict` is not called.

    Examples:
        >>> loader = DataLoader(range(6), batch_size=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = DataLoader(range(6), batch_size=2, num_workers=1)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        first = arguments[0] if arguments else options.get("pipeline")
        if cls is DataLoader and isinstance(first, Pipeline):
            return PipelineLoader(*arguments, **options)
        return super().__new__(cls)

    # The arguments are spelled out because Lightning reads them from the signature.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
    ) -> None:
        if isinstance(dataset, Pipeline):
            raise TypeError(
                "A pipeline is not a dataset. Pass it as DataLoader's first positional argument, "
                "or derive your class from functional_loader.torch.PipelineLoader."
            )
        if snapshot_every_n_steps is not None and snapshot_every_n_steps < 0:
            raise ValueError("snapshot_every_n_steps option should be non-negative")
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order  # torch 2.4 does not take it.
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self._history = History()

    def _runs_on_torch(self) -> bool:
        """DataPipes need torch's own sharding, and our workers need POSIX."""
        is_pipe = isinstance(self.dataset, IterDataPipe | MapDataPipe)
        return is_pipe or bool(self.num_workers and not hasattr(os, "setsid"))

    def _get_iterator(self) -> Any:
        if self._runs_on_torch():
            return super()._get_iterator()
        self.check_worker_number_rationality()
        withheld = fit_loop.withheld_state(self)
        if withheld:
            # A run that began with torchdata's loader goes on, as it would with torch's.
            with suppress(StateError):
                self._load(state.from_dict(withheld).finished())
        return DatasetIterator(self)

    def _layout(self) -> dict[str, Any]:
        is_iterable = isinstance(self.dataset, IterableDataset)
        return {
            "batch_size": self.batch_size and int(self.batch_size),
            "an IterableDataset's num_workers": int(self.num_workers) if is_iterable else None,
        }

    def _seeds(self) -> list[int]:
        generators = filter(None, [torch.default_generator, self.generator])
        return [generator.initial_seed() for generator in generators]

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out.

        It is JSON data, apart from what the `state_dict` of a dataset or a sampler has returned.
        """
        history = self._history
        if history.loaded:
            return state.to_dict(history.loaded)
        if self._runs_on_torch():
            return {}
        if history.place is None or history.place.finished:
            history.streams.follow_seeds()
        samplers, streams = Samplers(self), history.streams
        generators = {**capture(samplers.generators()), **streams.states}
        parted = tuple(sorted(streams.parted))
        origin = own_rank(), self._seeds(), self._layout()
        saved = Saved(fit_loop.trained(history), generators, parted, samplers.epochs(), *origin)
        return state.to_dict(saved)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from a `state_dict`, or with `{}` begin a new epoch.

        Raises:
            StateError: The state is corrupt, or belongs to another loader or rank.
        """
        if self._runs_on_torch():
            raise StateError(
                "A DataPipe, or workers on Windows, run on torch's own iterator, which cannot "
                "resume. Leave the loader's state out, and begin a new epoch."
            )
        if isinstance(state_dict, Mapping) and not state_dict:
            self._history.loaded = None
            return
        self._load(state.from_dict(state_dict))

    def _load(self, saved: Saved) -> None:
        is_midway = saved.place is not None and not saved.place.finished
        if self._is_another_ranks(saved):
            if is_midway:
                raise foreign_state(saved.rank, own_rank())
            self._history.loaded = None  # Between epochs, this rank goes on from its own seeds.
            return
        changes = [
            f"{name} was {saved.layout.get(name)} and is {value} now"
            for name, value in self._layout().items()
            if saved.layout.get(name) != value
        ]
        if changes and is_midway:
            raise StateMismatch(
                f"The state was saved in mid-epoch, and {' and '.join(changes)}. Resume with "
                "the same, or leave the loader's state out to begin a new epoch."
            )
        # An epoch that is over leaves only its generators to a loader that differs.
        self._history.loaded = saved._replace(place=None) if changes else saved

    def _is_another_ranks(self, saved: Saved) -> bool:
        """Whether the state would make this rank load the samples of the rank that saved it.

        Lightning gives rank 0's state to all. That is right where only the sampler, or a dataset
        that is replayed, tells the ranks apart.
        """
        if saved.rank == own_rank() or Samplers(self).know_their_rank:
            return False
        marks = saved.place.marks if saved.place else ()
        return saved.seeds != self._seeds() or any(mark.own for mark in marks)


DataLoader.register(PipelineLoader)
DataLoader.__new__.__wrapped__ = DataLoader.__init__  # type: ignore[attr-defined]  # For `help`.

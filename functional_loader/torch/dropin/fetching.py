"""Makes a dataset's batches as torch does, in a worker or in the trainer's process.

A worker gets torch's seeds, `get_worker_info` and `worker_init_fn`. Its own copy of torch is
changed so that batches reach our buffers by the shortest way. The trainer's never is.
"""

import copyreg
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset, TensorDataset, default_collate
from torch.utils.data._utils import worker as torch_worker

from functional_loader._util.generators import global_generators
from functional_loader.pipeline import Lent
from functional_loader.runtime.settings import WorkerInfo
from functional_loader.torch.dropin.reading import Batching, Mark, Reader
from functional_loader.torch.dropin.seeding import BatchDraws, seed_worker

OPEN = -1
"""The number of the request that begins a pass. It gives no batch."""


class Request(NamedTuple):
    """Asks a worker for one batch."""

    serial: int
    """Counts the passes of these workers."""
    number: int
    """Of an `IterableDataset`: counts this worker's batches since the pass was opened."""
    indices: Any = None
    draw: tuple[int, ...] = ()


class Answer(NamedTuple):
    batch: Any = None
    error: Any = None
    """torch's `ExceptionWrapper`."""
    mark: Mark | None = None
    """The worker's place in an `IterableDataset`, unless that is just one step further."""


@dataclass(eq=False)
class Fetcher:
    """A loader's dataset and collator, with the rules for calling them."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    batching: Batching
    every: int
    is_inline: bool

    def __post_init__(self) -> None:
        self._draws: BatchDraws | None = None

    def open_reader(self, mark: Mark | None) -> Reader:
        """Begins or resumes a pass over an `IterableDataset`."""
        reader = Reader(self.dataset, self.batching, global_generators(), self.every)
        reader.open(mark)
        if mark is None:
            reader.take_point()
        else:
            reader.replay(mark)
        return reader

    def fetch(self, indices: Any, draw: tuple[int, ...], lent: Lent | None = None) -> Any:
        """The batch of a map-style dataset for one step of its sampler."""
        gathered = self._gather(indices) if type(self.dataset) is TensorDataset else None
        if gathered is not None:
            return gathered
        if self._draws is None:
            self._draws = BatchDraws((self.dataset, self.collate), self.is_inline)
        return self._draws.call(draw, partial(self._fetch, indices, lent))

    def _gather(self, indices: Any) -> list[Any] | None:
        """A `TensorDataset`'s batch by one indexing of each tensor, where that gives the same."""
        is_stacked = self.is_batched and self.collate is default_collate
        if not is_stacked or type(indices) is not list or not indices:
            return None
        tensors = self.dataset.tensors
        are_dense = all(type(t) is torch.Tensor and t.layout is torch.strided for t in tensors)
        if not are_dense or set(map(type, indices)) != {int} or any(t.is_nested for t in tensors):
            return None
        rows = torch.from_numpy(np.array(indices))
        return [tensor[rows].contiguous() for tensor in tensors]

    def _fetch(self, indices: Any, lent: Lent | None) -> Any:
        dataset = self.dataset
        if not self.is_batched:
            samples = dataset[indices]
        elif getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(indices)
        elif lent and lent.has_crashed:
            samples = [dataset[_marked(index, lent)] for index in indices]
        else:
            samples = [dataset[index] for index in indices]
        # Another collator might keep what it stacks, and the buffer will be used again.
        if lent is None or self.collate is not default_collate:
            return self.collate(samples)
        _Storages.lent = lent
        try:
            return self.collate(samples)
        finally:
            _Storages.lent = None


def _marked(index: Any, lent: Lent) -> Any:
    if isinstance(index, int | np.integer) and 0 <= index < 2**62:
        lent.mark(operator.index(index))
    return index


@dataclass(eq=False)
class DatasetWorker:
    """What a worker does. `start` and `answer` run in the worker.

    Attributes:
        marks: For each worker, where its first pass over an `IterableDataset` resumes.
    """

    fetcher: Fetcher
    base_seed: int
    worker_init_fn: Callable[[int], Any] | None
    marks: Sequence[Mark]

    def start(self, info: WorkerInfo) -> None:
        self._id = info.id
        self._reader: Reader | None = None
        self._serial, self._number = -1, 0
        self._start_error = None
        torch.set_num_threads(1)
        seed_worker(self.base_seed, info.id)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=info.id,
            num_workers=info.count,
            seed=self.base_seed + info.id,
            dataset=self.fetcher.dataset,
        )
        _Storages.install()
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(info.id)
        except Exception:
            self._start_error = self._wrapped_error()

    def _wrapped_error(self) -> Any:
        return ExceptionWrapper(where=f"in DataLoader worker process {self._id}")

    def answer(self, request: Request, lent: Lent) -> Answer:
        if self._start_error is not None:
            return Answer(error=self._start_error)
        try:
            if isinstance(self.fetcher.dataset, IterableDataset):
                return self._read(request)
            if request.number == OPEN:
                return Answer()
            return Answer(self.fetcher.fetch(request.indices, request.draw, lent))
        except Exception:
            return Answer(error=self._wrapped_error())

    def _read(self, request: Request) -> Answer:
        if self._reader is None or request.serial != self._serial:
            if request.serial and request.number != OPEN:
                raise RuntimeError(
                    f"DataLoader worker {self._id} has died, and what its copy of the dataset had "
                    "kept from earlier epochs is lost. Resume from loader.state_dict(). Without "
                    "persistent_workers, such a worker is replaced."
                )
            mark = self.marks[self._id] if self.marks and not request.serial else None
            self._reader = self.fetcher.open_reader(mark)
            self._serial, self._number = request.serial, 0
        reader = self._reader
        if request.number == OPEN:
            return Answer(mark=reader.mark)
        answer = Answer()
        while self._number <= request.number:  # A replacement first catches up.
            self._number += 1
            try:
                answer = Answer(next(reader))
            except StopIteration:
                answer = Answer()
            except Exception:
                answer = Answer(error=self._wrapped_error())
        is_news = reader.mark.ended or not reader.mark.since
        return answer._replace(mark=reader.mark) if is_news else answer


class _Storages:
    """Stands in for torch's shared memory, in a worker.

    Collators that see `get_worker_info` stack into a new shared file for each tensor. That would
    only be copied into our buffer, so they get the buffer itself, or else ordinary memory.
    """

    lent: Lent | None = None

    @classmethod
    def install(cls) -> None:
        torch.UntypedStorage._new_shared = staticmethod(cls._allocate)
        copyreg.pickle(torch.storage.TypedStorage, cls._reduce)

    @classmethod
    def _allocate(cls, size: int, *, device: Any = "cpu") -> Any:
        if cls.lent is None or not size or torch.device(device).type != "cpu":
            return torch.UntypedStorage(size, device=device)
        return torch.from_numpy(cls.lent.empty((size,), np.uint8)).untyped_storage()

    @staticmethod
    def _reduce(storage: Any) -> Any:
        """Sends the storage of a tensor subclass as an array, which needs no `torch.save`."""
        untyped = storage._untyped_storage
        if untyped.device.type != "cpu" or not untyped.nbytes():
            return storage.__reduce__()
        return _typed_storage, (torch.empty(0, dtype=torch.uint8).set_(untyped), storage.dtype)


def _typed_storage(data: Any, dtype: Any) -> Any:
    untyped = data.untyped_storage()
    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)

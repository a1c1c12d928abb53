"""The iterator of a dataset's `DataLoader`: one pass, inline or on workers.

As in torch, batches go to the workers in turn, `prefetch_factor` to each, and an error uses up its
batch. After each batch the iterator writes its place to the loader's `History`, so a state never
includes what was prefetched. A loaded state is used up only by the first `next`.
"""

import multiprocessing
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NoReturn, Self

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from functional_loader.errors import LoaderError
from functional_loader.runtime.read_ahead import DEPTH
from functional_loader.runtime.requests import Ticket, Workers
from functional_loader.torch.dropin.fetching import OPEN, Answer, DatasetWorker, Fetcher, Request
from functional_loader.torch.dropin.reading import Batching, Mark, Reader
from functional_loader.torch.dropin.sampling import SamplerPass, Samplers, check_replay
from functional_loader.torch.dropin.seeding import draw_seed, restore
from functional_loader.torch.dropin.state import History, Place, Saved
from functional_loader.torch.ranks import own_rank
from functional_loader.torch.transfer import pinning_backend


@dataclass(slots=True)
class _Asked:
    """A batch that a worker has been asked for."""

    worker: int
    request: Request
    ticket: Ticket
    place: Place | None = None
    """The place after it, where the sampler decides that."""
    pinning: "Future[Answer] | None" = None


class DatasetIterator:
    """It holds no reference to its loader, so that dropping both ends the workers at once."""

    def __init__(self, loader: Any) -> None:
        self._history: History = loader._history
        self._count, self._timeout = loader.num_workers, loader.timeout
        self._depth = max(loader.prefetch_factor or 0, 1)
        self._generator, self._worker_init_fn = loader.generator, loader.worker_init_fn
        self._is_persistent = bool(loader.persistent_workers and self._count)
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        context = loader.multiprocessing_context
        method = context.get_start_method() if context else _default_start_method()
        self._forks = method == "fork"
        is_batched = loader.batch_sampler is not None
        batching = Batching(loader.batch_size, loader.drop_last, loader.collate_fn)
        every = loader.snapshot_every_n_steps or 0
        self._fetcher = Fetcher(
            loader.dataset, loader.collate_fn, is_batched, batching, every, not self._count
        )
        self._pinner = _Pinner.of(loader)
        self._workers: Workers | None = None
        self._serial = 0
        self._reset(loader)

    # Opening

    def _reset(self, loader: Any) -> None:
        """Begins a pass. torch's loader calls it by this name to reuse persistent workers."""
        self._samplers = Samplers(loader)
        self._stated_length = loader._IterableDataset_len_called
        self._asked: deque[_Asked] = deque()
        self._place: Place | None = None
        self._is_done = False
        # A resume waits for the first `next`: Lightning calls `set_epoch` after `iter`.
        if self._history.loaded is None:
            self._open()

    def _open(self) -> Place:
        history, saved = self._history, self._history.loaded
        if saved is None:
            history.streams.follow_seeds()
            place = self._begin(history.place)
        else:
            place = self._resume(saved)
        self._place = history.place = history.previous = place
        history.loaded = None
        return place

    def _begin(self, last: Place | None) -> Place:
        """Opens a new pass after the one that stopped at `last`."""
        streams = self._history.streams
        if self._workers and not self._workers.is_usable:
            self._shutdown_workers()
        # New workers would repeat the draws of an `IterableDataset` if they got the same seed.
        has_same_draws = self._is_iterable and not self._workers
        kept = last if last and last.keeps_seed and not has_same_draws else None

        def first_place() -> Place:
            if kept:
                return Place(kept.seed, True, kept.repeat + 1, ())
            keeps_seed = self._is_persistent and (self._is_iterable or last is None)
            return Place(draw_seed(self._generator), keeps_seed, 0, ())

        if self._is_iterable:
            return self._start(streams.run(first_place), ())
        self._sampling = SamplerPass(self._samplers, streams)
        streams.run(partial(self._sampling.begin, first_place))
        return self._start(self._sampling.place, ())

    def _resume(self, saved: Saved) -> Place:
        samplers, streams, place = self._samplers, self._history.streams, saved.place
        self._shutdown_workers()
        generators = samplers.generators()
        own = {name: saved.generators[name] for name in ("random", "np.random", "torch")}
        held = {name: generators[name] for name in generators.keys() - own.keys()}
        if place and not place.finished and not samplers.is_past(place.epochs):
            streams.resume(own, saved.parted)
            restore(held, saved.generators)
            if self._is_iterable:
                return self._start(place, place.marks)
            self._sampling = SamplerPass(samplers, streams)
            replay = partial(self._sampling.resume, place, partial(draw_seed, self._generator))
            check_replay(place, streams.run(replay), saved.rank, own_rank())
            return self._start(place, ())
        streams.resume(own, saved.parted)
        if place and all(mark.ended for mark in place.marks):
            self._repeat_ending(place)
            streams.resume(own, saved.parted)
        restore(held, saved.generators)
        samplers.set_epochs(saved.epochs, all_kinds=False)
        return self._begin(place)

    def _repeat_ending(self, place: Place) -> None:
        """Lets a source that outlives its passes end the saved one, and so prepare the next."""
        if self._is_iterable and (self._is_persistent or not self._count):
            self._start(place, place.marks)
        elif not self._is_iterable and place.marks[0].own is not None:
            epochs = self._samplers.epochs()
            sampling = SamplerPass(self._samplers, self._history.streams)
            self._history.streams.run(partial(sampling.resume, place, lambda: None))
            self._samplers.set_epochs(epochs, all_kinds=True)

    def _start(self, place: Place, marks: tuple[Mark, ...]) -> Place:
        """Readies the dataset for the pass, and asks for the first batches."""
        self._asked.clear()
        if self._count:
            return self._start_workers(place, marks)
        if not self._is_iterable:
            return place
        open_reader = partial(self._fetcher.open_reader, marks[0] if marks else None)
        self._reader: Reader = self._history.streams.run(open_reader)
        return place._replace(marks=(self._reader.mark,))

    def _start_workers(self, place: Place, marks: tuple[Mark, ...]) -> Place:
        if self._workers is None:
            each = DatasetWorker(self._fetcher, place.seed, self._worker_init_fn, marks)
            self._workers = Workers(each.answer, self._count, each.start, self._forks)
            self._serial = 0
        else:
            self._serial += 1
        try:
            openings = [self._ask(worker, OPEN) for worker in range(self._count)]
            for number in range(self._depth * self._count):
                if self._is_iterable:
                    worker = (place.turn + number) % self._count
                    self._asked.append(self._ask(worker, number // self._count))
                else:
                    self._ask_next_indices()
            answers = [self._answer_to(opening) for opening in openings]
            for answer in answers:
                if answer.error:
                    answer.error.reraise()
        except BaseException:
            self._shutdown_workers()
            raise
        if not self._is_iterable:
            return place
        return place._replace(marks=tuple(answer.mark for answer in answers if answer.mark))

    # Asking the workers

    def _running(self) -> Workers:
        if self._workers is None:
            raise RuntimeError("This iterator's workers have been shut down. Call iter again.")
        return self._workers

    def _ask(self, worker: int, number: int, *arguments: Any) -> _Asked:
        request = Request(self._serial, number, *arguments)
        return _Asked(worker, request, self._running().send(worker, request))

    def _ask_next_indices(self) -> None:
        try:
            indices, place = self._sampling.next()
        except StopIteration:
            return
        asked = self._ask((place.batches - 1) % self._count, 0, indices, _draw_of(place))
        asked.place = place
        self._asked.append(asked)

    def _answer_to(self, asked: _Asked) -> Answer:
        if asked.pinning:
            return asked.pinning.result()
        workers = self._running()
        # Importing libraries anew may take longer than any batch.
        seconds = self._timeout if self._timeout and asked.request.number != OPEN else None
        try:
            if not workers.wait(asked.ticket, seconds):
                raise RuntimeError(f"DataLoader timed out after {seconds} seconds")
            answer: Answer = workers.open(asked.ticket)
        except LoaderError as error:
            raise RuntimeError(f"DataLoader worker {asked.worker} has failed. {error}") from error
        return self._pinner.pin(answer) if self._pinner else answer

    def _pin_ahead(self, pinner: "_Pinner") -> None:
        workers = self._running()
        workers.collect()
        for asked in islice(self._asked, DEPTH):
            if asked.ticket.done and asked.ticket.error is None and asked.pinning is None:
                asked.pinning = pinner.start(workers.open(asked.ticket))

    # Handing out batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if torch.autograd._profiler_enabled():
            with torch.profiler.record_function(f"enumerate(DataLoader)#{_NAME}.__next__"):
                return self._next()
        return self._next()

    def _next(self) -> Any:
        if self._is_done:
            raise StopIteration
        place = self._place or self._open()
        if not self._count:
            batch = self._read_inline(place) if self._is_iterable else self._fetch_inline()
            batch = pin_memory(batch) if self._pinner else batch
        else:
            answer = self._take_read(place) if self._is_iterable else self._take_fetched()
            if answer.error:
                answer.error.reraise()
            if self._pinner:
                self._pin_ahead(self._pinner)
            batch = answer.batch
        if self._stated_length is not None and place.batches >= self._stated_length:
            self._warn_of_length(place.batches + 1)
        return batch

    def _move_to(self, place: Place) -> None:
        history = self._history
        history.previous, history.place, self._place = self._place, place, place

    def _finish(self, place: Place) -> NoReturn:
        self._move_to(place._replace(finished=True))
        self._is_done = True
        if not self._is_persistent:
            self._shutdown_workers()
        raise StopIteration

    def _fetch_inline(self) -> Any:
        try:
            indices, place = self._sampling.next()
        except StopIteration:
            self._finish(self._sampling.place)
        self._move_to(place)
        return self._fetcher.fetch(indices, _draw_of(place))

    def _read_inline(self, place: Place) -> Any:
        reader = self._reader
        try:
            return self._history.streams.run(reader.__next__, is_midway=True)
        finally:
            if reader.mark.ended:
                self._finish(place._replace(marks=(reader.mark,)))
            self._move_to(place._replace(marks=(reader.mark,), batches=place.batches + 1))

    def _take_fetched(self) -> Answer:
        if not self._asked:
            self._finish(self._sampling.place)
        answer = self._answer_to(self._asked[0])
        place = self._asked.popleft().place
        assert place is not None
        self._move_to(place)
        self._ask_next_indices()
        return answer

    def _take_read(self, place: Place) -> Answer:
        """The next batch of the workers that have not reached their end, which take turns."""
        while self._asked:
            worker = self._asked[0].worker
            answer = self._answer_to(self._asked[0])
            number = self._asked.popleft().request.number
            marks = list(place.marks)
            marks[worker] = answer.mark or marks[worker].later()
            place = place._replace(marks=tuple(marks), turn=(worker + 1) % self._count)
            if marks[worker].ended:
                self._place = place
                self._asked = deque(asked for asked in self._asked if asked.worker != worker)
                continue
            self._asked.append(self._ask(worker, number + self._depth))
            self._move_to(place._replace(batches=place.batches + 1))
            return answer
        return self._finish(place)

    def _warn_of_length(self, batches: int) -> None:
        message = (
            f"Length of IterableDataset {self._fetcher.dataset} was reported to be "
            f"{self._stated_length}, but {batches} samples have been fetched. "
        )
        if self._count:
            message += "For multiprocessing data-loading, this may mean that each worker reads all."
        warnings.warn(message, stacklevel=4)

    def _shutdown_workers(self) -> None:
        """Programs call it by this name on torch's iterator."""
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    def __len__(self) -> int:
        return len(self._samplers.outermost)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("An iterator cannot be pickled. Save loader.state_dict().")


_NAME = DatasetIterator.__name__


def _draw_of(place: Place) -> tuple[int, ...]:
    """What a batch's draws follow from. The indices tell apart ranks that share a seed."""
    return place.seed, place.repeat, place.batches, place.digest


def _default_start_method() -> str:
    """As `multiprocessing.get_start_method`, which would also forbid setting another."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


class _Pinner:
    """Pins batches, and can do so in threads while the model works."""

    def __init__(self, backend: Any) -> None:
        # Without the device, pinning in a thread would open a context on device 0.
        choose_device: Callable[[], None] = partial(backend.set_device, backend.current_device())
        self._threads = ThreadPoolExecutor(DEPTH, "functional_loader-pinning", choose_device)

    @staticmethod
    def of(loader: Any) -> "_Pinner | None":
        backend = pinning_backend() if loader.pin_memory else None
        if loader.pin_memory and backend is None:
            message = "'pin_memory' argument is set as true but no accelerator is found for it."
            warnings.warn(message, stacklevel=5)
        return _Pinner(backend) if backend else None

    def pin(self, answer: Answer) -> Answer:
        return answer._replace(batch=pin_memory(answer.batch))

    def start(self, answer: Answer) -> "Future[Answer]":
        return self._threads.submit(self.pin, answer)

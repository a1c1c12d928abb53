"""Runs a loader's sampler in the trainer's process, and brings it back to a saved place.

A resume sets the generators and the `epoch` attributes that the pass began with, and draws its
indices again, unless the sampler has a state of its own. No sample is read. A checksum of the
indices shows whether the sampler has given the same ones.
"""

import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils import data
from torch.utils.data import BatchSampler, Sampler

from functional_loader._util.generators import Generator, as_generator, global_generators
from functional_loader.errors import StateMismatch
from functional_loader.torch.dropin.reading import Batching, Reader, is_stateful
from functional_loader.torch.dropin.seeding import Streams
from functional_loader.torch.dropin.state import Place

_DRAW_AT_ONCE = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler, list, range),
)
"""These use no global generator after their first index."""


class Samplers:
    """A loader's sampler or batch sampler, with those that it wraps."""

    def __init__(self, loader: Any) -> None:
        self.outermost = loader._index_sampler
        self._generator = loader.generator
        self._all = [self.outermost]
        for sampler in self._all:
            for name, value in _attributes(sampler):
                is_sampler = isinstance(value, Sampler) or name.endswith("sampler")
                if is_sampler and not any(value is known for known in self._all):
                    self._all.append(value)

    def generators(self) -> dict[str, Generator]:
        """The global generators, the loader's own, and those that the samplers hold."""
        held = {"generator": self._generator}
        for number, sampler in enumerate(self._all):
            held |= {f"{number}.{name}": value for name, value in _attributes(sampler)}
        found = dict(global_generators())
        for name, value in held.items():
            generator = as_generator(value)
            if generator and not any(generator.wrapped is each.wrapped for each in found.values()):
                found[name] = generator
        return found

    @property
    def know_their_rank(self) -> bool:
        """Whether one of them takes a rank's share, as `DistributedSampler` does."""
        return any("rank" in dict(_attributes(sampler)) for sampler in self._all)

    def epochs(self) -> tuple[int | None, ...]:
        epochs = (dict(_attributes(sampler)).get("epoch") for sampler in self._all)
        return tuple(epoch if type(epoch) is int else None for epoch in epochs)

    def set_epochs(self, epochs: Iterable[int | None], all_kinds: bool) -> None:
        """Without `all_kinds`, it spares the samplers that the program calls `set_epoch` on."""
        for sampler, old, new in zip(self._all, self.epochs(), epochs, strict=False):
            if old is None or new is None or old == new:
                continue
            if not hasattr(sampler, "set_epoch"):
                sampler.epoch = new
            elif all_kinds:
                sampler.set_epoch(new)

    def is_past(self, epochs: Iterable[int | None]) -> bool:
        """Whether `set_epoch` has asked for a later epoch than these."""
        for sampler, now, then in zip(self._all, self.epochs(), epochs, strict=False):
            if hasattr(sampler, "set_epoch") and None not in (now, then) and now > then:  # type: ignore[operator]
                return True
        return False


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    return iter(getattr(value, "__dict__", {}).items())


class SamplerPass:
    """One pass over a loader's sampler.

    Attributes:
        place: The place after the indices drawn last, which may be ahead of the trainer's.
    """

    def __init__(self, samplers: Samplers, streams: Streams) -> None:
        self._samplers, self._streams = samplers, streams
        source, batching = samplers.outermost, Batching()
        inner = source.sampler if type(source) is BatchSampler else source
        if inner is not source and is_stateful(inner):
            # torch's batch sampler would hide the iterator, which may hold part of the state.
            source, batching = inner, Batching(source.batch_size, source.drop_last)
        self._reader = Reader(source, batching, samplers.generators(), int(is_stateful(source)))
        self._draws_at_once = type(inner) in _DRAW_AT_ONCE

    def begin(self, first_place: Callable[[], Place]) -> None:
        """Opens a new pass. `first_place` draws its seed, which torch does after `iter`."""
        epochs = self._samplers.epochs()
        self._reader.open(None)
        place = first_place()
        self._reader.take_point()
        self.place = place._replace(marks=(self._reader.mark,), epochs=epochs)
        self._epochs_at_open = self._samplers.epochs()

    def resume(self, place: Place, draw_seed: Callable[[], Any]) -> int | None:
        """Goes to `place`. Returns the checksum of the indices, if it has drawn them all again."""
        mark, digest = place.marks[0], 0
        self._samplers.set_epochs(place.epochs, all_kinds=True)
        self._reader.open(mark)
        self._epochs_at_open = self._samplers.epochs()
        if not place.repeat and not mark.ended:
            draw_seed()  # The sampler's draws came after this one.

        def add(indices: Any) -> None:
            nonlocal digest
            digest = _checksum(indices, digest)

        self._reader.replay(mark, add)
        if not mark.since == place.batches > 0:
            self.place = place
            return None
        self.place = place._replace(digest=digest)  # The state may be another rank's.
        return digest

    def next(self) -> tuple[Any, Place]:
        """The next indices, with the place after them."""
        place, reader = self.place, self._reader
        if not place.batches and self._samplers.epochs() != self._epochs_at_open:
            place = place._replace(epochs=self._samplers.epochs())  # Set between iter and next.
        try:
            if place.batches and self._draws_at_once:
                indices = next(reader)
            else:
                indices = self._streams.run(reader.__next__, is_midway=place.batches > 0)
        except StopIteration:
            self.place = place._replace(marks=(reader.mark,), finished=True)
            raise
        seed, keeps_seed, repeat, _, epochs, batches, digest, *_ = place
        digest = _checksum(indices, digest)
        self.place = Place(seed, keeps_seed, repeat, (reader.mark,), epochs, batches + 1, digest)
        return indices, self.place


def check_replay(place: Place, digest: int | None, saved_rank: int, rank: int) -> None:
    """Refuses a resume whose sampler has not given what it should."""
    if digest is None:
        return
    if rank == saved_rank and digest != place.digest:
        raise StateMismatch(
            "The sampler gives other indices than when the state was saved. Resume with the same "
            "dataset, sampler and number of ranks. A sampler that keeps more than an `epoch` and "
            "its generators needs state_dict and load_state_dict. To begin a new epoch instead, "
            "call loader.load_state_dict({})."
        )
    if rank != saved_rank and digest == place.digest:
        raise foreign_state(saved_rank, rank)


def foreign_state(saved_rank: int, rank: int) -> StateMismatch:
    return StateMismatch(
        f"The state is that of rank {saved_rank}, and would make rank {rank} load that rank's "
        "samples. Save and load one state for each rank."
    )


def _checksum(indices: Any, before: int) -> int:
    """Of the integers and texts in a sampler's step. Other objects have no lasting form."""
    if isinstance(indices, str):
        return zlib.crc32(indices.encode(errors="replace"), before)
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    is_sequence = isinstance(indices, list | tuple | range)
    with suppress(TypeError, OverflowError):
        return zlib.crc32(array("q", indices if is_sequence else [indices]), before)
    for part in indices if is_sequence else ():
        before = _checksum(part, before)
    return before

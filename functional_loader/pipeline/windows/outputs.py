"""What a window turns into, and each stage's share in that."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

import numpy as np

from functional_loader._util.hashing import digest_bytes, epoch_key, fold, split
from functional_loader._util.pickling import SharedList
from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError
from functional_loader.order.packing import Arrangement, Piece
from functional_loader.order.permutation import permute
from functional_loader.pipeline.failures import verdict
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.plan import Group, Summary
from functional_loader.pipeline.sample import Sample, addresses, bytes_in, kept
from functional_loader.pipeline.site import StageInfo

DEFAULT_WINDOW = 256


class Store(Protocol):
    def __getitem__(self, number: int, /) -> Sample: ...


class PickledSamples:
    """A `Store` from which each worker unpickles only the samples that it is asked for."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        fields = [(s.value, s.records, s.epoch, s.position, s.draw_path) for s in samples]
        self._items = SharedList(fields)

    def __getitem__(self, number: int) -> Sample:
        return Sample(*self._items[number])


@dataclass
class Outputs:
    """A window's result."""

    size: int
    store: Store = ()
    """The outputs, or else the documents that `arrangement` lays out."""
    failures: dict[int, LoaderError] = field(default_factory=dict)
    arrangement: Arrangement | None = None
    groups: Sequence[Group] = ()
    place: tuple[int, ...] = ()
    bytes: int = 0
    digest: int = 0
    tokens: Array | None = None
    order: Array | None = None
    """Where the arrangement's rows are shuffled: the one that each output is."""

    @staticmethod
    def of(samples: Iterable[Sample]) -> "Outputs":
        listed = list(samples)
        failures = {offset: sample.error for offset, sample in enumerate(listed) if sample.error}
        for offset in failures:
            listed[offset].value = None
        return Outputs(
            len(listed),
            PickledSamples(listed),
            failures,
            bytes=estimated_bytes(listed),
            digest=digest_of(listed),
        )

    def summary(self) -> Summary:
        is_whole = not any(verdict(error).final for error in self.failures.values())
        known = self.size, self.failures, self.groups, self.place, self.bytes
        return Summary(*known, self.digest * is_whole, self.tokens)

    def row(self, offset: int) -> int:
        return offset if self.order is None else int(self.order[offset])

    def pieces(self, offset: int) -> list[Piece]:
        """What an output is made of. Each piece begins with a number in the store."""
        return self.arrangement.row(self.row(offset)) if self.arrangement else [(offset, 0, 0)]

    def sample(self, offset: int) -> Sample:
        sample = self.store[offset]
        sample.error = self.failures.get(offset)
        return sample


def digest_of(samples: Sequence[Sample], *arrays: Array) -> int:
    """32 bits, which keep a state short, and never 0."""
    records = np.fromiter(chain.from_iterable(addresses(samples)), np.uint64)
    data = b"".join(array.astype("<u8").tobytes() for array in (records, *arrays))
    return digest_bytes(data) >> 32 | 1


def estimated_bytes(samples: Sequence[Sample]) -> int:
    some = samples[:: len(samples) // 64 + 1]
    return sum(bytes_in(sample.value) for sample in some) * len(samples) // (len(some) or 1)


def shuffled_outputs(seed: int, first: Sample, salt: int, count: int) -> Array:
    """An order for a window's outputs. The place of the first one tells the windows apart."""
    key = fold(epoch_key(seed, first.epoch), *split(salt), *split(first.position))
    return np.asarray(permute(key, count, np.arange(count)))


class WindowStep:
    """A data-dependent stage's work on the samples of one window. This base keeps them all."""

    info: StageInfo
    window: int | None = None
    """The size that the user asked for."""
    default_window = DEFAULT_WINDOW
    row_length = 0
    """The tokens in each output, if it packs."""

    def apply(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        """The outputs. Each must be a copy if the stages above could reuse its memory."""
        return map(kept, samples)

    def collect(self, samples: Iterator[Sample], load: LoadContext) -> Outputs:
        """The outputs in the form that is stored. Only a window's last step is asked."""
        return Outputs.of(load.until_fatal(self.apply(samples, load)))

    def outputs(
        self, stored: Outputs, offsets: Iterable[int], load: LoadContext
    ) -> Iterator[Sample]:
        return (load.marked(stored.sample(offset)) for offset in offsets)

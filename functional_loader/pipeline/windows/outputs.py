"""`Outputs`, the stored result of one window, and `WindowStep`, one stage's work on a window.

Outputs stay on the worker that computed them, or in shared memory. The planner sees only their
`Summary`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from functional_loader._util.hashing import digest_bytes, epoch_key, fold, split
from functional_loader._util.pickling import Allocate, SharedList
from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError
from functional_loader.order.packing import Arrangement, Piece
from functional_loader.order.permutation import permute
from functional_loader.pipeline.failures import verdict
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.plan import Group, Measures, Summary
from functional_loader.pipeline.sample import Sample, addresses, bytes_in, kept
from functional_loader.pipeline.site import StageInfo

DEFAULT_WINDOW = 256

EarlierRows: TypeAlias = tuple[tuple[int, int], ...]
"""For each row length that a window had before an `adopt`: that length, and the rows it gave."""


class Store(Protocol):
    """The samples that a window holds, by their numbers."""

    def __getitem__(self, number: int, /) -> Sample: ...


class PickledSamples:
    """A `Store` from which each worker unpickles only the samples that it is asked for."""

    def __init__(self, samples: Iterable[Sample], empty: Allocate = np.empty) -> None:
        fields = [(s.value, s.records, s.epoch, s.position, s.draw_path) for s in samples]
        self._items = SharedList(fields, empty)

    def __getitem__(self, number: int) -> Sample:
        return Sample(*self._items[number])


class Documents(NamedTuple):
    """All the documents of a window, as they were measured."""

    lengths: list[Any]
    stored: list[int]
    """The number of each one that the store holds."""
    others: dict[int, Sample]
    """Those that it does not hold, by their numbers."""


@dataclass
class Outputs:
    """A window's result. `Summary` explains the fields that it shares with this class."""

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
    refusal: str = ""
    documents: "Documents | None" = None
    """For packed rows: what is needed besides the store to lay the window out again."""
    measures: Measures | None = None

    @staticmethod
    def of(samples: Iterable[Sample], empty: Allocate = np.empty) -> "Outputs":
        """Stores each sample as one output. `empty` is as for `SharedList`."""
        listed = list(samples)
        failures = {offset: sample.error for offset, sample in enumerate(listed) if sample.error}
        for offset in failures:
            listed[offset].value = None
        return Outputs(
            len(listed),
            PickledSamples(listed, empty),
            failures,
            bytes=estimated_bytes(listed),
            digest=digest_of(listed),
        )

    def summary(self) -> Summary:
        # A final failure has ended the window early, so its digest would say nothing.
        is_whole = not any(verdict(error).final for error in self.failures.values())
        return Summary(
            self.size,
            self.failures,
            self.groups,
            self.place,
            self.bytes,
            digest=self.digest if is_whole else 0,
            tokens=self.tokens,
            refusal=self.refusal,
            measures=self.measures,
        )

    def row(self, offset: int) -> int:
        """The row of the arrangement that is the output at `offset`."""
        return offset if self.order is None else int(self.order[offset])

    def pieces(self, offset: int) -> list[Piece]:
        """What an output is made of: a sample's number in the store, a start and a stop each."""
        return self.arrangement.row(self.row(offset)) if self.arrangement else [(offset, 0, 0)]

    def sample(self, offset: int) -> Sample:
        sample = self.store[offset]
        sample.error = self.failures.get(offset)
        return sample


def digest_of(samples: Sequence[Sample], *arrays: Array) -> int:
    """A digest of the samples' records and the arrays. It has 32 bits, and is never 0."""
    records = np.fromiter(chain.from_iterable(addresses(samples)), np.uint64)
    data = b"".join(array.astype("<u8").tobytes() for array in (records, *arrays))
    return digest_bytes(data) >> 32 | 1


def estimated_bytes(samples: Sequence[Sample]) -> int:
    """The samples' size in memory, from at most 64 of them."""
    some = samples[:: len(samples) // 64 + 1]
    return sum(bytes_in(sample.value) for sample in some) * len(samples) // (len(some) or 1)


def shuffled_outputs(seed: int, first: Sample, salt: int, count: int) -> Array:
    """An order for a window's outputs. The `first` one's position gives each window its own."""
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
    joins = False
    """Whether an output is made of several samples, of which `exclude` can remove one."""
    leaves_out_excluded = False
    """Whether an excluded sample leaves no trace in its output, and so need not be read."""
    has_columns = False
    """Whether `gather` can make many outputs at once."""

    def after_rows(self, earlier: EarlierRows) -> Self:
        """The step for a window that has given these packed rows already. Only `pack` has any."""
        return self

    def apply(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        """The outputs. Each must be a copy if a stage upstream could reuse its memory."""
        return map(kept, samples)

    def collect(self, samples: Iterator[Sample], load: LoadContext) -> Outputs:
        """The outputs in the form that is stored. Only a window's last step is asked."""
        return Outputs.of(load.until_fatal(self.apply(samples, load)), load.workspace.empty)

    def collect_again(self, stored: Outputs, load: LoadContext) -> Outputs:
        """As `collect`, from the same window in rows of another length. Only `pack` can."""
        raise NotImplementedError

    def outputs(
        self, stored: Outputs, offsets: Iterable[int], load: LoadContext
    ) -> Iterator[Sample]:
        """The samples at these offsets of what `collect` gave."""
        return (load.marked(stored.sample(offset)) for offset in offsets)

    def gather(self, stored: Outputs, offsets: list[int], load: LoadContext) -> Iterator[Sample]:
        """As `outputs`, or else one sample that holds them all as columns."""
        return self.outputs(stored, offsets, load)

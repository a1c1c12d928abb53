"""A sample on its way from a source to a batch, and the names of the records that it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from functional_loader._util import trees
from functional_loader.errors import LoaderError, printable

Address: TypeAlias = tuple[int, int]
"""The number of a source within its pipeline, and of a record within that source."""


class Record(NamedTuple):
    """A record as messages and `explain` name it."""

    source: str
    index: int  # type: ignore[assignment]
    name: str | None

    def __str__(self) -> str:
        name = f" ({printable(self.name)})" if self.name else ""
        return f"record {self.index}{name}" + (f" of {self.source!r}" if self.source else "")


Catalogue: TypeAlias = Callable[[Address], Record]
"""Looks up the name of the record at an address."""


@dataclass(slots=True)
class Sample:
    """A value, or the failure that stands in its place, with where it came from."""

    value: Any
    records: tuple[Address, ...]
    """What it was made of. It is empty for a batch, and for columns."""
    epoch: int
    position: int
    draw_path: tuple[int, ...] = ()
    """Tells apart the samples that came from one position, so that their random draws differ."""
    error: LoaderError | None = None
    owned: bool = False
    """Whether nothing else can refer to the value, so that user code needs no copy of it."""
    rows: int = 0
    """If not 0, the value is this many samples that were read together, as columns."""
    valid: bytes | None = None
    """For a padded batch on its way to a trainer: a byte for each row, 0 where it was filler."""

    @property
    def place(self) -> tuple[int, ...]:
        """The numbers from which the generators are seeded when user code gets this sample."""
        return self.epoch, self.position, *self.draw_path, 0

    def describe(self, catalogue: Catalogue) -> str:
        """Names its first few records, for a message."""
        if not self.records:
            return f"the batch at position {self.position} of epoch {self.epoch}"
        named = [str(catalogue(address)) for address in self.records[:3]]
        more = len(self.records) - len(named)
        return ", ".join(named) + (f" and {more} more" if more else "")


def kept(sample: Sample) -> Sample:
    """Copies a value that is to be held: a map may reuse its result's memory for the next one."""
    sample.value = trees.fresh(sample.value)
    return sample


def addresses(samples: Sequence[Sample]) -> tuple[Address, ...]:
    return tuple(address for sample in samples for address in sample.records)


def bytes_in(value: Any) -> int:
    """Roughly how much data a value holds."""
    size = 0
    for _, leaf in trees.leaves(value):
        if isinstance(leaf, list) and leaf and not isinstance(leaf[0], int | float):
            size += sum(map(bytes_in, leaf))
        elif isinstance(leaf, bytes | str | list):
            size += len(leaf) * (8 if isinstance(leaf, list) else 1)
        elif hasattr(leaf, "getbands"):  # A Pillow image.
            size += leaf.width * leaf.height * len(leaf.getbands())
        else:
            size += getattr(leaf, "nbytes", 8)
    return size

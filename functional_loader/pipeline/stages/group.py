"""`group` and `bucket`: both sort a window's samples into batches of one key.

`group` takes the key from a function, and leaves collating to a `batch()` downstream. For `bucket`
the key is the least boundary that a sample's length fits, and it pads the batch to that boundary.
"""

import copy
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from functional_loader._util import trees
from functional_loader.order.packing import Arrangement, Piece, grouped
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collator import Collate
from functional_loader.pipeline.batches.padding import (
    PadToLongest,
    check_axis_is_known,
    check_fields_are_known,
    collate_padded,
)
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Group
from functional_loader.pipeline.sample import Sample, kept
from functional_loader.pipeline.sequences import length_of, lengths_along, shapes_in
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.stages.maps import UserStage
from functional_loader.pipeline.windows.grouping import SKIPPED, Grouping
from functional_loader.pipeline.windows.outputs import Outputs


class Sorting(Grouping):
    """What `group` and `bucket` share. `usable` gives a key, and each output is one sample."""

    makes_batches = True
    size: int | Mapping[Any, int]
    leftovers: Iterable[Any] = ()
    """The keys whose short batches come first. The others come as they first appeared."""
    drop_rare = False
    _passes_over: tuple[Callable[[Sample, LoadContext], bool], ...] = ()

    @property
    def sizes(self) -> list[int]:
        return [self.size] if isinstance(self.size, int) else list(self.size.values())

    def passing_over(self, judge: Callable[[Sample, LoadContext], bool]) -> Self:
        """This step, leaving out of its windows the failed samples for which `judge` is true."""
        other = copy.copy(self)
        other._passes_over += (judge,)
        return other

    def lay_out(
        self, documents: list[Sample], measures: list[Any], load: LoadContext
    ) -> tuple[Outputs, list[int]]:
        remaining = [
            number
            for number, document in enumerate(documents)
            if not document.error or not any(judge(document, load) for judge in self._passes_over)
        ]
        documents, measures = [documents[n] for n in remaining], [measures[n] for n in remaining]
        outputs, numbers = super().lay_out(documents, measures, load)
        if self.remainder == "drop" and not self.drop_rare and not outputs.failures:
            outputs.refusal = self._why_a_key_is_lost([self.usable(measures[n]) for n in numbers])
        return outputs, [remaining[number] for number in numbers]

    def _size_of(self, key: Any) -> int:
        return self.size if isinstance(self.size, int) else self.size[key]

    def _why_a_key_is_lost(self, keys: list[Any]) -> str:
        """An error's text if one of a window's `keys` is too rare to fill a batch, or else ""."""
        counts = Counter(keys)
        lost = [key for key, count in counts.items() if count < self._size_of(key)]
        if not lost:
            return ""
        shown = "; ".join(
            f"{key!r:.60} has {counts[key]} samples for a batch of {self._size_of(key)}"
            for key in lost[:3]
        )
        return (
            f'{self.info.label} with remainder="drop" would keep no sample of {len(lost)} of its '
            f"{len(counts)} keys, which fill no batch in a window of {len(keys):,} samples: "
            f'{shown}. Use remainder="pad", smaller batches or, with more data, a larger window=. '
            "To drop such keys, give drop_rare=True."
        )

    def arrange(self, measures: Sequence[Any]) -> tuple[Arrangement, list[Group]]:
        batches = grouped(measures, {key: self._size_of(key) for key in measures}, self.leftovers)
        rows: list[list[Piece]] = []
        groups = []
        for key, members in batches:
            size = self._size_of(key)
            if len(members) == size or self.remainder != "drop":
                rows += [[(number, 0, 0)] for number in members]
                groups.append(Group(len(rows), size, key))
        return Arrangement.of(rows), groups

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        return replace(documents[0])


class GroupBy(UserStage):
    """The arguments of `Pipeline.group`. Its `fn` is the key."""

    size: int | dict[Any, int]
    remainder: str = "pad"
    window: int | None = None
    drop_rare: bool = False
    verb = "group"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return through(upstream, _ByKey(self, info))

    def ordering(self) -> Any:
        size = self.size
        stated = size if isinstance(size, int) else sorted([str(k), n] for k, n in size.items())
        return ["group", stated, self.remainder == "drop"]


class _ByKey(Sorting):
    """A sample's measure is its key."""

    def __init__(self, stage: GroupBy, info: StageInfo) -> None:
        self._key, self.info, self.window = stage.fn, info, stage.window
        self.size, self.remainder = stage.size, stage.remainder
        self.drop_rare = stage.drop_rare
        # Each key ends a window with half a batch of filler on average, so a window should hold
        # many batches of each. A single size is taken to stand for 8 keys.
        batches = 256 if isinstance(self.size, int) else 32
        self.default_window = max(batches * sum(self.sizes), 1024)

    def measure(self, document: Sample) -> Any:
        return _plain(self._key(trees.fresh(kept(document).value)))

    def usable(self, measure: Any) -> Any:
        if not isinstance(self.size, int) and measure not in self.size:
            raise Unfit(f"its key, {measure!r:.60}, has no size. The keys are {list(self.size)}.")
        return measure


def _plain(key: Any) -> Any:
    """`key` in Python's own types. Equal tensors would be different keys, and so would NaNs."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    key = key.item() if getattr(key, "shape", None) == () else key
    if not isinstance(key, str | int | float | bytes | None) or key != key:
        raise Unfit(f"its key must be a number, text or a tuple of them, not {key!r:.60}.")
    return key


class Bucket(Stage):
    """The arguments of `Pipeline.bucket`."""

    table: dict[int, int]
    """Batch sizes by boundary, sorted."""
    field: tuple[Any, ...] | None = None
    pad: Any = 0
    lengths: Any = None
    window: int | None = None
    axis: int | None = None
    too_long: str = "error"
    remainder: str = "pad"
    collate: Collate | None = None
    drop_rare: bool = False
    verb = "bucket"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        sorting = _ByLength(self, info)
        samples = through(upstream, sorting)
        collate = self.collate or PadToLongest()
        return BatchNode(
            samples,
            1,
            self.remainder,
            info,
            collate,
            group_sizes=sorting.sizes,
            group_collate=sorting.collate,
        )

    def ordering(self) -> Any:
        ordering = ["bucket", list(self.table.items())]
        if self.too_long == "skip":
            ordering.append("skip")
        if self.remainder == "drop":
            ordering.append("drop")
        return ordering

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None


class _ByLength(Sorting):
    """A sample's measure is its length, and its key is the least boundary which that fits."""

    def __init__(self, stage: Bucket, info: StageInfo) -> None:
        self._stage, self.info, self.window, self.lengths = stage, info, stage.window, stage.lengths
        self.size, self.remainder = stage.table, stage.remainder
        self.drop_rare = stage.drop_rare
        self.leftovers = self._boundaries = list(stage.table)
        # Each bucket ends a window with half a batch of filler on average.
        self.default_window = max(32 * sum(self.sizes), 1024)

    def measure(self, document: Sample) -> int:
        stage = self._stage
        shapes = shapes_in(kept(document).value, stage.field or None)
        if not shapes:
            raise Unfit("it needs arrays or lists of numbers to pad, and the sample has none.")
        if stage.lengths is None:  # Stated lengths are checked, and so confirm the axis.
            check_axis_is_known(shapes, stage.axis)
        if not stage.field and len(shapes) > 1:
            check_fields_are_known(lengths_along(shapes, stage.axis or 0), stage.pad, "field")
        return length_of(shapes, stage.axis or 0)

    def usable(self, measure: int) -> Any:
        longest, too_long = self._boundaries[-1], self._stage.too_long
        if measure < 0 or (measure > longest and too_long == "error"):
            raise Unfit(
                f"its length, {measure}, fits no bucket: the last boundary is {longest}. "
                'Add a boundary, or use too_long="truncate" or "skip".'
            )
        if measure > longest and too_long == "skip":
            return SKIPPED
        return self._boundaries[bisect_left(self._boundaries, min(measure, longest))]

    def collate(self, boundary: int, values: list[Any]) -> Any:
        """The batch of one bucket's samples, padded to its boundary."""
        stage = self._stage
        return collate_padded(
            values, stage.field, stage.pad, lambda _: boundary, stage.axis or 0, stage.collate
        )

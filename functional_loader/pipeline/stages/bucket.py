"""Batches of samples of like length, each in one of a few fixed shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from functional_loader import trees
from functional_loader.order.packing import Arrangement, Piece, bucketed
from functional_loader.pipeline.batching.collator import Collate
from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.batching.padding import PadToLongest, collate_padded
from functional_loader.pipeline.core.failures import Unfit
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.plan import Group, Span
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.node import Taken


class Bucket(Stage):
    table: dict[int, int]
    """Batch sizes by boundary, sorted."""
    field: tuple[Any, ...] | None = None
    pad: Any = 0
    lengths: Any = None
    window: int | None = None
    verb = "bucket"

    def build(self, above: Node, info: StageInfo) -> Node:
        return _Buckets(
            through(above, _Sorting(self, info)), 1, "pad", info, PadToLongest(), stage=self
        )

    def ordering(self) -> Any:
        return ["bucket", list(self.table.items())]


class _Sorting(Grouping):
    makes_batches = True

    def __init__(self, stage: Bucket, info: StageInfo) -> None:
        self._stage, self.info = stage, info
        self.window, self.lengths = stage.window, stage.lengths
        self._longest = max(stage.table)
        # Each bucket ends a window with half a batch of filler on average.
        self.default_window = max(32 * sum(stage.table.values()), 1024)

    def measure(self, document: Sample) -> int:
        document.value = trees.fresh(document.value)
        leaves = dict(trees.leaves(document.value))
        names = [str(field) for field in self._stage.field or leaves]
        if unknown := [name for name in names if name not in leaves]:
            raise Unfit(f"there is no field {unknown[0]!r}: the sample has {list(leaves)}.")
        lengths = [len(leaves[name]) for name in names if _is_sequence(leaves[name])]
        if not lengths or (self._stage.field and len(lengths) < len(names)):
            raise Unfit(f"it needs arrays or lists of numbers to pad, and looked at {names}.")
        return max(lengths)

    def usable(self, length: int) -> int:
        if not 0 <= length <= self._longest:
            raise Unfit(
                f"its length, {length}, fits no bucket: the last boundary is {self._longest}. "
                "Add a boundary, or shorten or filter the samples above."
            )
        return length

    def arrange(self, lengths: Sequence[int]) -> tuple[Arrangement, list[Group]]:
        table = self._stage.table
        batches = bucketed(lengths, list(table), list(table.values()))
        rows = Arrangement.of([[(n, 0, lengths[n])] for _, members in batches for n in members])
        ends = accumulate(len(members) for _, members in batches)
        boundaries = [list(table)[bucket] for bucket, _ in batches]
        return rows, [Group(end, table[b], b) for end, b in zip(ends, boundaries, strict=True)]

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        return replace(documents[0])


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return not value or not isinstance(value[0], str | bytes | dict)
    return bool(getattr(value, "ndim", 0))


@dataclass(eq=False, repr=False, kw_only=True)
class _Buckets(BatchNode):
    stage: Bucket

    what = "bucket, since it acts on samples. Put it above."

    def sizes(self) -> Iterable[int]:
        return self.stage.table.values()

    def _full_size(self, spans: list[Span[Taken]]) -> int:
        return _group(spans).size

    def _collator(self, spans: list[Span[Taken]], seed: int) -> Collate:
        stage, boundary = self.stage, _group(spans).key
        return lambda samples: collate_padded(samples, stage.field, stage.pad, lambda _: boundary)


def _group(spans: list[Span[Taken]]) -> Group:
    assert spans[0].detail.group is not None
    return spans[0].detail.group

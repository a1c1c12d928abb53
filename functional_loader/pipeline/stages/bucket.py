"""Batches of samples of like length, each in one of a few fixed shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from functional_loader import trees
from functional_loader.order.packing import Piece, Rows, bucketed
from functional_loader.pipeline.batching.collator import Collate
from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.batching.padding import PadToLongest, collate_padded
from functional_loader.pipeline.core.load import LoadContext, Sample, Unfit
from functional_loader.pipeline.core.node import Node, SampleNode
from functional_loader.pipeline.core.plan import Span
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.windows.grouping import Grouping


@dataclass(frozen=True, eq=False, repr=False)
class Bucket(Stage):
    table: dict[int, int]
    """Batch sizes by boundary, sorted."""
    field: tuple[Any, ...] | None = None
    pad: Any = 0
    lengths: Any = None
    window: int | None = None
    verb = "bucket"

    def build(self, above: Node, site: StageInfo) -> Node:
        return _Buckets(site, above.as_stream(site).through(_Sorting(self, site)), self)

    def ordering(self) -> Any:
        return ["bucket", list(self.table.items())]


class _Sorting(Grouping):
    makes_batches = True

    def __init__(self, stage: Bucket, site: StageInfo) -> None:
        self._stage, self.site = stage, site
        self.window, self.lengths = stage.window, stage.lengths
        self._longest = max(stage.table)
        # Each bucket ends a window with half a batch of filler on average.
        self.default_window = max(32 * sum(stage.table.values()), 1024)

    def measure(self, document: Sample) -> int:
        document.sample = trees.fresh(document.sample)
        leaves = dict(trees.leaves(document.sample))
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

    def arrange(self, lengths: Sequence[int]) -> tuple[Rows, list[tuple[int, int]]]:
        table = self._stage.table
        batches = bucketed(lengths, list(table), list(table.values()))
        rows = Rows.of([[(n, 0, lengths[n])] for _, members in batches for n in members])
        ends = accumulate(len(members) for _, members in batches)
        return rows, [(end, bucket) for end, (bucket, _) in zip(ends, batches, strict=True)]

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        return replace(documents[0])


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return not value or not isinstance(value[0], str | bytes | dict)
    return bool(getattr(value, "ndim", 0))


class _Buckets(BatchNode):
    what = "bucket, since it acts on samples. Put it above."

    def __init__(self, site: StageInfo, stream: SampleNode, stage: Bucket) -> None:
        super().__init__(site, stream, 1, "pad", collate=PadToLongest())
        self._stage, self._table = stage, list(stage.table.items())

    def sizes(self) -> Iterable[int]:
        return self._stage.table.values()

    def _bucket_of(self, spans: list[Span]) -> tuple[int, int]:
        """The boundary and the batch size."""
        number: int = spans[0].detail[2]
        return self._table[number]

    def _full_size(self, spans: list[Span]) -> int:
        return self._bucket_of(spans)[1]

    def _collator(self, spans: list[Span], seed: int) -> Collate:
        stage, boundary = self._stage, self._bucket_of(spans)[0]
        return lambda samples: collate_padded(samples, stage.field, stage.pad, lambda _: boundary)

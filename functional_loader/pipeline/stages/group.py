"""Sorts a window's samples into batches of one key. `group` and `bucket` both do that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from functional_loader import trees
from functional_loader.errors import PipelineError
from functional_loader.order.packing import Arrangement, Piece, grouped
from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.core.failures import Unfit
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.plan import Group, Span
from functional_loader.pipeline.core.sample import Sample, kept
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.stages.maps import UserStage
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.node import Taken


class Sorting(Grouping):
    """A document's measure leads to its key. Each output is one document."""

    makes_batches = True
    size: int | Mapping[Any, int]
    leftovers: Iterable[Any] = ()
    """The keys whose short batches come first. The others come as they first appeared."""

    @property
    def sizes(self) -> list[int]:
        return [self.size] if isinstance(self.size, int) else list(self.size.values())

    def arrange(self, measures: Sequence[Any]) -> tuple[Arrangement, list[Group]]:
        size = self.size
        sizes = dict.fromkeys(measures, size) if isinstance(size, int) else size
        batches = grouped(measures, sizes, self.leftovers)
        if self.remainder == "drop":
            batches = [(key, members) for key, members in batches if len(members) == sizes[key]]
        rows = Arrangement.of([[(n, 0, 0)] for _, members in batches for n in members])
        ends = accumulate(len(members) for _, members in batches)
        return rows, [Group(end, sizes[k], k) for end, (k, _) in zip(ends, batches, strict=True)]

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        return replace(documents[0])


@dataclass(eq=False, repr=False, kw_only=True)
class GroupBatches(BatchNode):
    """Each step is one group. Its `size` is 1, since the window decides what a step takes."""

    sorting: Sorting

    def sizes(self) -> Iterable[int]:
        return self.sorting.sizes

    def check_divides(self, count: int, called: str) -> None:
        if self.remainder == "keep" and count > 1:
            raise PipelineError(
                f'{called} a group\'s short batches. Use remainder="pad" or "drop".'
            )
        super().check_divides(count, called)

    def _full_size(self, spans: list[Span[Taken]]) -> int:
        return group_of(spans).size


def group_of(spans: list[Span[Taken]]) -> Group:
    assert spans[0].detail.group is not None
    return spans[0].detail.group


class GroupBy(UserStage):
    size: int | dict[Any, int]
    remainder: str = "pad"
    window: int | None = None
    verb = "group"

    def build(self, above: Node, info: StageInfo) -> Node:
        return through(above, _ByKey(self, info))

    def ordering(self) -> Any:
        size = self.size
        stated = size if isinstance(size, int) else sorted([str(k), n] for k, n in size.items())
        return ["group", stated, self.remainder == "drop"]


class _ByKey(Sorting):
    def __init__(self, stage: GroupBy, info: StageInfo) -> None:
        self._key, self.info, self.window = stage.fn, info, stage.window
        self.size, self.remainder = stage.size, stage.remainder
        # Each key ends a window with half a batch of filler on average. One size is taken to
        # stand for 8 keys.
        self.default_window = max(
            (256 if isinstance(self.size, int) else 32) * sum(self.sizes), 1024
        )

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

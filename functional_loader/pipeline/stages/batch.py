"""The stages that make batches, and that divide their rows among hosts."""

from functools import partial
from typing import Any

from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collator import Collate
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node, SampleNode
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.site import Lane, Shard, StageInfo
from functional_loader.pipeline.stages.base import Stage, build
from functional_loader.pipeline.stages.compose import as_samples
from functional_loader.pipeline.stages.group import GroupBatches, Sorting
from functional_loader.pipeline.windows.window_node import WindowNode


class Batch(Stage):
    size: int | None
    remainder: str = "keep"
    collate: Collate | None = None
    seed_globals: bool = False
    verb = "batch"
    traceable = True

    def build(self, above: Node, info: StageInfo) -> Node:
        if isinstance(above, WindowNode) and isinstance(sorting := above.last, Sorting):
            if self.size is not None or self.remainder != "keep":
                raise info.refuse("takes its size and remainder from group. Write .batch().")
            settings = sorting.remainder, info, self.collate, self.seed_globals
            return GroupBatches(above, 1, *settings, sorting=sorting)
        samples = as_samples(above, info)
        if self.size is None:
            raise info.refuse("needs a size, unless it stands below group.")
        if self.size % samples.lanes:
            raise info.refuse(f"cannot divide {self.size} rows among {samples.lanes} lanes evenly.")
        if samples.lanes > 1 and not isinstance(samples, IndexedNode):
            samples = LanesNode(
                samples.lanes, partial(_lane, info, samples.lanes, {}), range(samples.lanes)
            )
        node = BatchNode(samples, self.size, self.remainder, info, self.collate, self.seed_globals)
        node.check_not_empty()
        return node

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None


def _lane(info: StageInfo, count: int, shared: dict[Any, Any], index: int) -> SampleNode:
    """The stages above `batch`, built again for one lane."""
    return as_samples(build(info.above, info.branch, Lane(Shard(index, count), shared)), info)


class ShardRows(Stage):
    """Of `count` equal runs of rows, the ones numbered `own`. A JAX mesh may ask for several."""

    own: tuple[int, ...]
    count: int
    verb = "shard"
    traceable = True

    def build(self, above: Node, info: StageInfo) -> Node:
        if not isinstance(above, BatchNode):
            raise info.refuse("must stand directly after batch or bucket, whose rows it divides.")
        return above.sharded(info, self.own, self.count)

    def __repr__(self) -> str:
        return f"shard({self.own[0] if len(self.own) == 1 else list(self.own)}, {self.count})"

"""The stages that make batches, and that divide their rows among hosts."""

from dataclasses import replace

from functional_loader.errors import PipelineError
from functional_loader.pipeline.batching.collator import Collate
from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.site import Shard, StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import as_samples


class Batch(Stage):
    size: int
    remainder: str = "keep"
    collate: Collate | None = None
    seed_globals: bool = False
    verb = "batch"
    traceable = True

    def build(self, above: Node, info: StageInfo) -> Node:
        samples = as_samples(above, info)
        if self.size % samples.lanes:
            raise info.refuse(f"cannot divide {self.size} rows among {samples.lanes} lanes evenly.")
        node = BatchNode(samples, self.size, self.remainder, info, self.collate, self.seed_globals)
        node.check_not_empty()
        return node

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None


class ShardRows(Stage):
    """Of `count` equal runs of rows, the ones numbered `own`. A JAX mesh may ask for several."""

    own: tuple[int, ...]
    count: int
    verb = "shard"
    traceable = True

    def build(self, above: Node, info: StageInfo) -> Node:
        if not isinstance(above, BatchNode) or above.shard or not all(o.passive for o in above.ops):
            raise info.refuse("must stand directly after batch or bucket, whose rows it divides.")
        called = f"shard({self.own[0]}, {self.count}) cannot split"
        if above.partition.count > 1 and self.count > 1:
            raise PipelineError(f"{called} a partition, which is one host's already. Use one.")
        above.check_divides(self.count, called)
        return replace(above, shard=Shard(self.own[0], self.count), runs=self.own)

    def __repr__(self) -> str:
        return f"shard({self.own[0] if len(self.own) == 1 else list(self.own)}, {self.count})"

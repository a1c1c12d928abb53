"""What `shuffle` means below each kind of node."""

import warnings
from dataclasses import replace
from typing import Any

from functional_loader.order.block_shuffle import BlockShuffled
from functional_loader.order.orders import Shuffled
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import as_indexed, cannot_follow
from functional_loader.pipeline.windows.node import WindowNode
from functional_loader.pipeline.windows.stream_feed import StreamFeed


class Shuffle(Stage):
    blocks: int | None = None
    lanes: int = 1
    verb = "shuffle"
    traceable = True

    def build(self, above: Node, info: StageInfo) -> Node:
        if self.lanes > 1 and self.blocks is None:
            raise info.refuse("needs blocks= beside lanes=, since lanes divide the blocks.")
        if isinstance(above, WindowNode):
            return self._of_stream(above, info)
        indexed = as_indexed(above, info)
        if self.blocks is None:
            return replace(indexed, order=Shuffled(indexed.order, info.salt))
        if (stored := indexed.order.blocks) is None:
            raise info.refuse(
                "has no storage blocks to permute: the source offers no `blocks`, or a stage above "
                "has scattered them. Put it above that stage, or leave out blocks=."
            )
        order = BlockShuffled(indexed.order, info.salt, stored, self.blocks, self.lanes)
        return replace(indexed, order=order, lanes=self.lanes)

    def _of_stream(self, above: WindowNode, info: StageInfo) -> Node:
        if above.steps or above.uneven or not isinstance(feed := above.feed, StreamFeed):
            raise cannot_follow(above, info)
        if self.blocks is not None:
            raise info.refuse("cannot use blocks= on a stream. Mix parts with stream(interleave=).")
        parts = replace(feed.parts, salts=(*feed.parts.salts, info.salt))
        return replace(above, feed=replace(feed, parts=parts))

    def ordering(self) -> Any:
        return ["shuffle", self.blocks, self.lanes]


def warn_if_thrashing(above: Node) -> None:
    """For a node that is about to be shuffled in full."""
    for reader, _ in above.leaves if isinstance(above, IndexedNode) else ():
        if reader.has_tasks and reader.blocks and 1 < reader.blocks.count <= reader.size / 2:
            warnings.warn(
                f"shuffle() decompresses a block of about {reader.size // reader.blocks.count} "
                "records for each record that it reads. With shuffle(blocks=32), each block is "
                "decompressed once an epoch.",
                stacklevel=3,
            )
            return

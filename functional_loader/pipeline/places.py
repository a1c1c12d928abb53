"""Reads from a state how far each source of a pipeline has come.

A state has one epoch and cursor, and the carry has those of the parts, lanes and windows. This
module follows them upstream to the nodes that hold records.
"""

from collections.abc import Iterator
from typing import NamedTuple

from functional_loader.order.growth import deliveries_in, write_deliveries
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Entries
from functional_loader.pipeline.routers.concat import SequenceNode
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.skipping import SkippingNode
from functional_loader.pipeline.windows.feeds import RangeFeed
from functional_loader.pipeline.windows.window_node import WindowNode


class NodePlace(NamedTuple):
    """The epoch that a node is in, and how many items it has given in that epoch."""

    node: Node
    epoch: int
    cursor: int


def upstream_places(place: NodePlace, carry: Entries) -> list[NodePlace]:
    """The places of the nodes directly upstream. A window's input is at that window's start."""
    node, epoch, cursor = place
    if isinstance(node, MixNode | LanesNode):
        parts = node.parts.values() if isinstance(node, LanesNode) else node.parts
        places = [(part.node, part.place(carry)) for part in parts]
        return [NodePlace(upstream, own.epoch, own.cursor) for upstream, own in places]
    if isinstance(node, BatchNode):
        own_epoch, own_cursor = carry.get(node.entry_name, (0, 0))
        if own_epoch < epoch and not node.cycles:  # A downstream stage ended the epoch early.
            own_epoch, own_cursor = epoch, 0
        return [NodePlace(node.samples, own_epoch, own_cursor)]
    if isinstance(node, SkippingNode):
        return [NodePlace(node.upstream, epoch, cursor)]
    if isinstance(node, SequenceNode):
        open_part, part_cursor = carry.get(node.info.entry("concat"), (0, cursor))
        if len(node.parts) == 1:
            open_part, part_cursor = 0, cursor
        return [
            NodePlace(part, epoch + (number < open_part), part_cursor * (number == open_part))
            for number, part in enumerate(node.parts)
        ]
    if isinstance(node, WindowNode) and isinstance(node.feed, RangeFeed):
        return [NodePlace(node.inputs()[0], epoch, carry[node.feed.name][0])]
    # Any other node with one input shares that input's cursor, unless it counts groups.
    inputs = node.inputs()
    if len(inputs) == 1 and not node.counts_groups:
        return [NodePlace(inputs[0], epoch, cursor)]
    return []


def source_places(place: NodePlace, carry: Entries) -> Iterator[NodePlace]:
    """The places of the indexed nodes and the streams, from `place` upstream."""
    upstream = upstream_places(place, carry)
    if not upstream and place.node.grown:
        yield place
    for each in upstream:
        yield from source_places(each, carry)


def drop_past_deliveries(trunk: NodePlace, carry: Entries) -> None:
    """Removes from the carry the deliveries whose epochs have ended."""
    for node, epoch, _ in list(source_places(trunk, carry)):
        if node.grown in carry:
            write_deliveries(carry, node.grown, deliveries_in(carry, node.grown, epoch))

"""Decides which node may follow which.

A stage calls one of the `as_` functions for the kind of node that it needs upstream. The function
returns such a node, adapting it where that is possible, or raises an error that says what to write
instead. So a bad pipeline is refused as it is built.
"""

from dataclasses import replace
from functools import partial

from functional_loader.errors import PipelineError
from functional_loader.order.orders import OneLane, Order
from functional_loader.order.permutation import MAX_LENGTH
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.routers.concat import SequenceNode
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.site import WHOLE, StageInfo
from functional_loader.pipeline.stages.stated import cannot_state, check_no_substitutes, with_stated
from functional_loader.pipeline.windows.by_lengths import ByLengthsNode
from functional_loader.pipeline.windows.epoch_groups import EpochGroupsNode
from functional_loader.pipeline.windows.feeds import RangeFeed
from functional_loader.pipeline.windows.grouping import Grouping, Sorting
from functional_loader.pipeline.windows.outputs import WindowStep
from functional_loader.pipeline.windows.window_node import WindowNode


def cannot_follow(upstream: Node, info: StageInfo) -> PipelineError:
    """The error for a stage that cannot act on this kind of node."""
    maker = unsliced(upstream)
    if isinstance(maker, MixNode) and maker.gives_batches:
        return info.refuse(
            "cannot follow a mix of batches, since it acts on samples. Put it in the parts, "
            "upstream of their batch."
        )
    return info.refuse(f"cannot follow {maker.what}")


def as_samples(upstream: Node, info: StageInfo) -> Node:
    """`upstream`, for a stage that acts on single samples."""
    if upstream.gives_batches:
        raise cannot_follow(upstream, info)
    if sorting_of(upstream):
        raise info.refuse("cannot follow group: only maps may, and then batch(). Put it upstream.")
    return upstream


def sorting_of(node: Node) -> Sorting | None:
    """The step that has sorted the node's samples into groups, if a `batch` has yet to follow."""
    if isinstance(node, WindowNode | EpochGroupsNode) and isinstance(node.last, Sorting):
        return node.last
    return None


def as_indexed(upstream: Node, info: StageInfo) -> IndexedNode:
    """`upstream`, for a stage that needs random access by position."""
    if not isinstance(upstream, IndexedNode) or upstream.lanes > 1:
        raise cannot_follow(upstream, info)
    return upstream


def in_lane(upstream: Node, info: StageInfo) -> Node:
    """`upstream`, with only its own lane's records if it is being built for a lane."""
    samples = as_samples(upstream, info)
    if not isinstance(samples, IndexedNode) or samples.lanes == 1:
        return samples
    if samples.partition != WHOLE:
        raise info.refuse("cannot follow the lanes of a partition. Use one of the two.")
    if samples.length < samples.lanes:
        raise info.refuse(
            f"has {samples.length} records for {samples.lanes} lanes. Use fewer lanes."
        )
    if info.lane is None:
        return samples
    order = OneLane(samples.order, *info.lane.own)
    return replace(
        samples,
        info=replace(samples.info, lane=info.lane),
        order=order,
        lanes=1,
        stride=info.lane.own,
    )


def without_lanes(upstream: Node, info: StageInfo) -> Node:
    """`upstream`, for a stage that must see all the samples in their order."""
    samples = as_samples(upstream, info)
    if samples.lanes > 1:
        raise info.refuse(
            "cannot follow shuffle(lanes=), since no host knows what the other lanes give. "
            "Leave out lanes=."
        )
    return samples


def as_items(upstream: Node, info: StageInfo) -> Node:
    """`upstream`, for a slice or a `batch`, which count batches as they count samples."""
    if not upstream.gives_batches:
        return as_samples(upstream, info)
    if not isinstance(upstream, BatchNode):
        return upstream
    if isinstance(upstream.samples, LanesNode):
        raise info.refuse(
            "cannot follow the batches of lanes, which are endless and whose states differ by "
            "host. Iterate by steps=, or leave out shuffle's lanes=."
        )
    return replace(upstream, is_nested=True)


def as_batches(node: Node) -> BatchNode:
    """The node that cuts a finished pipeline into steps.

    If the pipeline does not end in a batch node, each of its items is a step as it is.
    """
    if isinstance(node, BatchNode):
        return node
    if sorting_of(node):
        raise PipelineError("group needs .batch() downstream of it, which collates each group.")
    if node.lanes > 1 and not isinstance(node, IndexedNode):
        raise PipelineError("Lanes are shares of a batch. Add .batch(size).")
    info = StageInfo("", 0, "step", 0, WHOLE)
    maker = unsliced(node)
    if isinstance(maker, BatchNode | MixNode) and maker.gives_batches:
        info = maker.info  # So that `with_shard` finds the stage whose rows are to be divided.
    return BatchNode(
        node, 1, "keep", info, shard=node.shard, own_shards=node.own_shards, collates=False
    )


def unsliced(node: Node) -> Node:
    """The node upstream of any slices of batches: the batch node, or the mix of batches."""
    while isinstance(node, SequenceNode) and node.gives_batches:
        node = node.parts[0]
    return node


def reordered(upstream: IndexedNode, info: StageInfo, order: Order) -> IndexedNode:
    """`upstream`, with its records in another order."""
    if order.length > MAX_LENGTH:
        raise info.refuse(f"gives {order.length} samples an epoch. The limit is 2**62.")
    return replace(upstream, order=order)


def as_windows(upstream: Node, info: StageInfo, mark: str = "") -> WindowNode:
    """`upstream`, cut into windows if it is not yet. `mark` ends the names of their entries."""
    samples = in_lane(upstream, info)
    if isinstance(samples, WindowNode):
        return samples
    # Windows on both sides of a slice are in one branch, so their entries need different names.
    while isinstance(samples, SequenceNode) and info.entry(f"offset{mark}") in samples.entries:
        mark += "+"
    feed = RangeFeed(info.entry(f"window{mark}"), _weighted_by_window(samples))
    return WindowNode(info.entry(f"offset{mark}"), feed, chosen=info.chosen(f"window{mark}"))


def _weighted_by_window(node: Node, outermost: bool = True) -> Node:
    """Makes a mix's weights hold for a whole window, unless it is an inner one with a schedule."""
    if not isinstance(node, MixNode) or (len(node.schedule) > 1 and not outermost):
        return node
    mix = node.with_inputs(partial(_weighted_by_window, outermost=False))
    return replace(mix, by_window=True)


def _packed(feed: RangeFeed) -> RangeFeed:
    """Tells a mix that a `pack` counts the tokens for its schedule."""
    mix = feed.upstream
    return (
        replace(feed, upstream=replace(mix, is_packed=True)) if isinstance(mix, MixNode) else feed
    )


def through(upstream: Node, step: WindowStep) -> WindowNode:
    """`upstream`, followed by a data-dependent stage. Consecutive ones share one window."""
    info = step.info
    windows = as_windows(upstream, info)
    if isinstance(windows, ByLengthsNode):
        stating = windows.grouping
        raise info.refuse(
            f"would need every row of {stating.info.label} on every host, which is what "
            f"{stating.stated_as} avoids. {stating.stated_advice}"
        )
    if isinstance(step, Grouping) and step.makes_batches:
        without_lanes(windows, info)
    if step.row_length and isinstance(windows.feed, RangeFeed):
        windows = replace(windows, feed=_packed(windows.feed))
    steps = (*windows.steps, (windows.ops, step))
    if not isinstance(step, Grouping) or step.stated is None:
        return replace(windows, steps=steps, ops=())
    if windows.steps:
        raise cannot_state(
            step,
            f"after {windows.last.info.label}: the plan cannot tell which samples reach it, as "
            "it could if you selected the records with a subset",
        )
    feed = windows.feed
    if not isinstance(feed, RangeFeed):
        raise cannot_state(step, "on samples that have no index")
    if not step.measures_lengths:
        check_no_substitutes(step)
    measured = replace(feed, upstream=with_stated(feed.upstream, step, step.stated))
    return ByLengthsNode(windows.id, measured, steps, windows.own, windows.chosen)

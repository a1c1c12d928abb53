"""Which node may follow which. A stage asks here for what it needs of the node above it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from functional_loader.errors import PipelineError
from functional_loader.order.orders import OneLane, Order
from functional_loader.order.permutation import MAX_LENGTH
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node, SampleNode
from functional_loader.pipeline.routers.concat import SequenceNode
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.site import WHOLE, StageInfo
from functional_loader.pipeline.windows.by_lengths import ByLengthsNode
from functional_loader.pipeline.windows.feeds import RangeFeed
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.outputs import WindowStep
from functional_loader.pipeline.windows.window_node import WindowNode


def cannot_follow(above: Node, info: StageInfo) -> PipelineError:
    maker = unsliced(above)
    if isinstance(maker, MixNode) and maker.gives_batches:
        return info.refuse(
            "cannot follow a mix of batches, since it acts on samples. Put it in the parts, "
            "upstream of their batch."
        )
    return info.refuse(f"cannot follow {maker.what}")


def as_samples(above: Node, info: StageInfo) -> SampleNode:
    if not isinstance(above, SampleNode) or above.gives_batches:
        raise cannot_follow(above, info)
    if _is_grouped(above):
        raise info.refuse("cannot follow group: only maps may, and then batch(). Put it upstream.")
    return above


def _is_grouped(node: Node) -> bool:
    return (
        isinstance(node, WindowNode) and isinstance(node.last, Grouping) and node.last.makes_batches
    )


def as_indexed(above: Node, info: StageInfo) -> IndexedNode:
    if not isinstance(above, IndexedNode) or above.lanes > 1:
        raise cannot_follow(above, info)
    return above


def in_lane(above: Node, info: StageInfo) -> SampleNode:
    """`above`, with only its own lane's records if it is being built for a lane."""
    samples = as_samples(above, info)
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


def without_lanes(above: Node, info: StageInfo) -> SampleNode:
    if (samples := as_samples(above, info)).lanes > 1:
        raise info.refuse(
            "cannot follow shuffle(lanes=), since no host knows what the other lanes give. "
            "Leave out lanes=."
        )
    return samples


def as_items(upstream: Node, info: StageInfo) -> SampleNode:
    """`upstream`, for a slice or a `batch`, which count batches as they count samples."""
    if not isinstance(upstream, SampleNode) or not upstream.gives_batches:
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
    assert isinstance(node, SampleNode)
    if _is_grouped(node):
        raise PipelineError("group needs .batch() downstream of it, which collates each group.")
    if node.lanes > 1 and not isinstance(node, IndexedNode):
        raise PipelineError("Lanes are shares of a batch. Add .batch(size).")
    info = StageInfo("", 0, "step", 0, WHOLE)
    if isinstance(maker := unsliced(node), BatchNode | MixNode) and maker.gives_batches:
        info = maker.info
    return BatchNode(node, 1, "keep", info, shard=node.shard, runs=node.runs, collates=False)


def unsliced(node: Node) -> Node:
    """The node upstream of any slices of batches: the batch node, or the mix of batches."""
    while isinstance(node, SequenceNode) and node.gives_batches:
        node = node.parts[0]
    return node


def reordered(above: IndexedNode, info: StageInfo, order: Order) -> IndexedNode:
    if order.length > MAX_LENGTH:
        raise info.refuse(f"gives {order.length} samples an epoch. The limit is 2**62.")
    return replace(above, order=order)


def as_windows(above: Node, info: StageInfo, mark: str = "") -> WindowNode:
    """`above`, cut into windows if it is not yet. `mark` sets their entries' names apart."""
    samples = in_lane(above, info)
    if isinstance(samples, WindowNode):
        return samples
    # Windows above and below a slice share a branch, and need entries of their own.
    while isinstance(samples, SequenceNode) and info.entry(f"offset{mark}") in samples.entries:
        mark += "+"
    return WindowNode(
        info.entry(f"offset{mark}"), RangeFeed(info.entry(f"window{mark}"), _pinned(samples))
    )


def _pinned(node: SampleNode, outermost: bool = True) -> SampleNode:
    """Makes a mix's weights hold for a whole window, unless it is an inner one with a schedule."""
    if not isinstance(node, MixNode) or (len(node.schedule) > 1 and not outermost):
        return node
    return replace(node.with_parts(lambda part: _pinned(part.node, False)), pinned=True)


def through(above: Node, step: WindowStep) -> WindowNode:
    """`above`, with a data-dependent stage below it. Such stages share one window."""
    windows, info = as_windows(above, step.info), step.info
    if isinstance(windows, ByLengthsNode):
        raise info.refuse(
            f"would need every row of {windows.last.info.label} on every host, which is what "
            "lengths= avoids. Leave out lengths=."
        )
    if isinstance(step, Grouping) and step.makes_batches:
        without_lanes(windows, info)
    steps = (*windows.steps, (windows.ops, step))
    if not isinstance(step, Grouping) or step.lengths is None:
        return replace(windows, steps=steps, ops=())
    if windows.steps:
        raise info.refuse(
            f"cannot use lengths= below {windows.last.info.label}: the plan cannot tell "
            "which samples reach it. Select the records with a subset, or leave out lengths=."
        )
    if not isinstance(feed := windows.feed, RangeFeed):
        raise _no_lengths(info)
    measured = replace(feed, above=_measured(feed.above, info, step.lengths))
    return ByLengthsNode(windows.id, measured, steps, windows.own)


def _no_lengths(info: StageInfo) -> PipelineError:
    return info.refuse("cannot use lengths= on samples that have no index. Leave out lengths=.")


def _measured(above: SampleNode, info: StageInfo, lengths: Any) -> SampleNode:
    """`above`, with `survey` giving the lengths that the user stated."""
    if isinstance(above, MixNode):
        names = [part.name for part in above.parts]
        if lengths is not True and (not isinstance(lengths, Mapping) or set(lengths) != set(names)):
            raise info.refuse(f"follows a mix, so lengths= must be True or a dict for {names}.")
        return above.with_parts(
            lambda p: _measured(p.node, info, lengths is True or lengths[p.name])
        )
    if not isinstance(indexed := above, IndexedNode):
        raise _no_lengths(info)
    if lengths is True and (lengths := info.once(indexed.offered_lengths, indexed.info.id)) is None:
        raise info.refuse(
            "has lengths=True, but a source above it offers no `lengths`. Give an array of them."
        )
    as_array = partial(np.asarray, None if isinstance(lengths, Mapping) else lengths)
    table = info.once(as_array, indexed.info.id, "array")
    if table.shape != (indexed.firsts[-1],) or table.dtype.kind not in "iu":
        raise info.refuse(
            f"needs lengths= to be True, or one integer for each of the {indexed.firsts[-1]} "
            f"records in the sources above it. It has {table.dtype}{list(table.shape)}."
        )
    return replace(indexed, lengths=table)

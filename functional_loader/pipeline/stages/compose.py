"""Which node may follow which. A stage asks here for what it needs of the node above it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from functional_loader.errors import PipelineError
from functional_loader.order.orders import Order
from functional_loader.order.permutation import MAX_LENGTH
from functional_loader.pipeline.batching.node import BatchNode, Singles
from functional_loader.pipeline.core.node import Node, SampleNode
from functional_loader.pipeline.core.site import WHOLE, StageInfo
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.indexed.reader import SourceReader
from functional_loader.pipeline.mixing.node import MixNode
from functional_loader.pipeline.mixing.part import MixPart
from functional_loader.pipeline.windows.by_lengths import ByLengthsNode
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.node import WindowNode
from functional_loader.pipeline.windows.outputs import WindowStep
from functional_loader.pipeline.windows.range_feed import RangeFeed


def cannot_follow(above: Node, info: StageInfo) -> PipelineError:
    return info.refuse(f"cannot follow {above.what}")


def as_samples(above: Node, info: StageInfo) -> SampleNode:
    if not isinstance(above, SampleNode):
        raise cannot_follow(above, info)
    return above


def as_indexed(above: Node, info: StageInfo) -> IndexedNode:
    if not isinstance(above, IndexedNode) or above.lanes > 1:
        raise cannot_follow(above, info)
    return above


def as_batches(node: Node) -> BatchNode:
    """The node that cuts a finished pipeline's steps."""
    if isinstance(node, SampleNode):
        return Singles(node, 1, "keep", StageInfo("", 0, "step", 0, WHOLE))
    assert isinstance(node, BatchNode)
    return node


def reordered(above: IndexedNode, info: StageInfo, order: Order) -> IndexedNode:
    if order.length > MAX_LENGTH:
        raise info.refuse(f"gives {order.length} samples an epoch. The limit is 2**62.")
    return replace(above, order=order)


def as_windows(above: Node, info: StageInfo) -> WindowNode:
    if isinstance(above, WindowNode):
        return above
    return WindowNode(info, RangeFeed(info, _under_windows(above, info)))


def _under_windows(above: Node, info: StageInfo) -> SampleNode:
    if not isinstance(above, MixNode):
        return as_indexed(above, info)

    def of_part(part: MixPart) -> SampleNode:
        said = f"cannot follow a mix whose part {part.name!r}"
        if isinstance(part.node, WindowNode):
            raise info.refuse(f"{said} is data-dependent or a stream. Move it into the parts.")
        if isinstance(part.node, MixNode) and len(part.node.schedule) > 1:
            raise info.refuse(f"{said} has a schedule of its own. Give it to the outer mix.")
        return _under_windows(part.node, info)

    return replace(above.with_parts(of_part), pinned=True)


def through(above: Node, step: WindowStep) -> WindowNode:
    """`above`, with a data-dependent stage below it. Such stages share one window."""
    windows, info = as_windows(above, step.info), step.info
    if isinstance(windows, ByLengthsNode):
        raise info.refuse(
            f"would need every row of {windows.last.info.label} on every host, which is what "
            "lengths= avoids. Leave out one of the two."
        )
    steps = (*windows.steps, (windows.ops, step))
    if not isinstance(step, Grouping) or step.lengths is None:
        return replace(windows, steps=steps, ops=())
    if windows.steps:
        raise info.refuse(
            f"cannot use lengths= below {windows.last.info.label}: the plan cannot tell "
            "which samples reach it. Select the records with a subset, or leave out lengths=."
        )
    if not isinstance(feed := windows.feed, RangeFeed):
        raise info.refuse("cannot use lengths= on a stream, whose records have no index.")
    measured = _measured(feed.above, info, step.lengths)
    return ByLengthsNode(windows.info, feed, steps, windows.own, above=measured, grouping=step)


def _measured(above: SampleNode, info: StageInfo, lengths: Any) -> SampleNode:
    """`above`, with `survey` giving the lengths that the user stated."""
    if isinstance(above, MixNode):
        names = [part.name for part in above.parts]
        if lengths is not True and (not isinstance(lengths, Mapping) or set(lengths) != set(names)):
            raise info.refuse(f"follows a mix, so lengths= must be True or a dict for {names}.")
        return above.with_parts(
            lambda p: _measured(p.node, info, lengths is True or lengths[p.name])
        )
    indexed = as_indexed(above, info)
    if lengths is True:
        readers = (leaf.reader for leaf in indexed.leaves)
        offered: list[Any] = [
            r.offers.lengths if isinstance(r, SourceReader) else None for r in readers
        ]
        if any(found is None for found in offered):
            raise info.refuse("has lengths=True, but a source above it offers no `lengths`.")
        lengths = offered[0] if len(offered) == 1 else np.concatenate(offered)
    table = np.asarray(None if isinstance(lengths, Mapping) else lengths)
    if table.shape != (indexed.firsts[-1],) or table.dtype.kind not in "iu":
        raise info.refuse(
            f"needs lengths= to be True, or one integer for each of the {indexed.firsts[-1]} "
            f"records in the sources above it. It has {table.dtype}{list(table.shape)}."
        )
    return replace(indexed, lengths=table)

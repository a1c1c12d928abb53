"""What `shuffle` means below each kind of node.

Samples with no index are shuffled in two places: the records above them, where nothing has done
that yet, and the outputs of each window. So no shuffle is weaker than it looks.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from functional_loader._util.hashing import digest
from functional_loader.order.block_shuffle import BlockShuffled, Regrouped
from functional_loader.order.orders import InPlace, Joined, Order, Shuffled
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node, SampleNode, every_node
from functional_loader.pipeline.routers.concat import SequenceNode
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.sample import Sample, kept
from functional_loader.pipeline.site import WHOLE, StageInfo
from functional_loader.pipeline.stages.base import Stage, Stages
from functional_loader.pipeline.stages.compose import (
    as_indexed,
    as_samples,
    as_windows,
    in_lane,
    through,
)
from functional_loader.pipeline.streams import StreamFeed
from functional_loader.pipeline.windows.feeds import RangeFeed
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.outputs import WindowStep, shuffled_outputs
from functional_loader.pipeline.windows.window_node import WindowNode

_LONGEST_SLICE = 2**16
_MOST_REGROUPED = 2**28


class Shuffle(Stage):
    blocks: int | None = None
    lanes: int = 1
    verb = "shuffle"
    traceable = True

    def build(self, above: Node, info: StageInfo) -> Node:
        is_divided = above.partition != WHOLE and not isinstance(above, IndexedNode)
        if self.lanes > 1 and (as_samples(above, info).lanes > 1 or is_divided):
            raise info.refuse("cannot divide lanes or a partition into lanes. Use one of the two.")
        if isinstance(above, IndexedNode):
            return self._of_records(as_indexed(above, info), info, self.blocks)
        if isinstance(above, WindowNode) and not above.steps and self.blocks is not None:
            raise info.refuse("cannot use blocks= on a stream. Mix parts with stream(interleave=).")
        return self._below(as_samples(above, info), info, direct=True)

    def ordering(self) -> Any:
        return ["shuffle", self.blocks, self.lanes]

    def _below(self, above: SampleNode, info: StageInfo, direct: bool = False) -> SampleNode:
        if isinstance(above, IndexedNode):
            has_blocks = above.order.blocks or _storage(above).blocks
            blocks = self.blocks if has_blocks else None
            gathers = blocks and above.order.scatters and above.lanes == 1 and not info.lane
            if above.order.shuffled and self.lanes == 1 and not gathers:
                return above
            return in_lane(self._of_records(above, info, blocks), info)
        if isinstance(above, MixNode):
            mixed = above.with_parts(lambda part: self._below(part.node, _within(info, part.name)))
            return replace(mixed, shuffled=True)
        if isinstance(above, WindowNode):
            return self._of_windows(above, info, direct)
        assert isinstance(above, SequenceNode)
        limit = above.limit
        if self.lanes > 1:
            raise info.refuse(
                "cannot divide a concat or a slice that has no index into lanes. Use fl.mix."
            )
        if limit is None or limit > _LONGEST_SLICE:
            raise info.refuse(
                f"cannot mix the samples of a concat, or of a slice of over {_LONGEST_SLICE:,}, "
                "that has no index. Use fl.mix in place of the concat, or shuffle above the slice."
            )
        # Shuffling the records above the slice would change which ones it keeps.
        # A window that goes between other nodes must not take the name of one of theirs.
        windows = above if direct else as_windows(above, above.info, "*")
        return through(windows, _Shuffling(info, limit))

    def _of_windows(self, above: WindowNode, info: StageInfo, direct: bool) -> WindowNode:
        if above.own.count > 1:
            raise info.refuse("would give hosts the same samples. Put it upstream of partition.")
        feed = above.feed
        if isinstance(feed, StreamFeed):
            parts, divides = feed.parts, self.lanes > 1
            if divides or not parts.salts or (direct and not above.steps):
                parts = replace(parts, salts=(*parts.salts, info.salt))
            if divides and info.lane:
                parts, divides = replace(parts, lane=info.lane.own), False
            feed = replace(feed, parts=parts, lanes=self.lanes if divides else feed.lanes)
        elif isinstance(feed, RangeFeed) and not _shuffles_a_slice(above):
            feed = replace(feed, above=self._below(feed.above, info))
        windows = replace(above, feed=feed)
        if isinstance(windows.last, Grouping):  # Its rows are made only when they are loaded.
            *earlier, (ops, _) = windows.steps
            return replace(windows, steps=(*earlier, (ops, windows.last.shuffled(info.salt))))
        return through(windows, _Shuffling(info)) if windows.steps else windows

    def _of_records(self, above: IndexedNode, info: StageInfo, blocks: int | None) -> IndexedNode:
        if self.lanes > 1 and above.has_tasks and (above.order.blocks or _storage(above).blocks):
            blocks = blocks or 1  # So that a lane decodes only its own.
        order = info.once(partial(self._order, above, info, blocks), info.salt)
        return replace(above, order=order, lanes=self.lanes)

    def _order(self, above: IndexedNode, info: StageInfo, blocks: int | None) -> Order:
        if blocks is None:
            return Shuffled(above.order, info.salt)
        if stored := above.order.blocks:
            return BlockShuffled(above.order, info.salt, stored, blocks, self.lanes)
        _check_regroups(above, info)
        return Regrouped(above.order, _storage(above), info.salt, blocks, self.lanes)


def in_one_lane(stages: Stages) -> Stages:
    """The same samples for a tool that wants them all, epoch by epoch."""
    stages = tuple(stage.with_parts(in_one_lane) for stage in stages)
    return tuple(replace(s, lanes=1) if isinstance(s, Shuffle) else s for s in stages)


def _shuffles_a_slice(windows: WindowNode) -> bool:
    return any(isinstance(step, _Shuffling) for _, step in windows.steps[:1])


def _within(info: StageInfo, part: str) -> StageInfo:
    """Equally long parts must not get one permutation."""
    return replace(info, salt=digest(info.salt, part))


def _storage(above: IndexedNode) -> Order:
    """All the records beneath a subset, in their blocks."""
    readers = [leaf.reader for leaf in above.leaves]
    return Joined([InPlace(r.size, r.blocks) for r in readers], [r.size for r in readers])


def _check_regroups(above: IndexedNode, info: StageInfo) -> None:
    if _storage(above).blocks is None:
        raise info.refuse(
            "has no storage blocks to permute: a source offers no `blocks`, or a side of a zip is "
            "out of their order. Leave out blocks=."
        )
    if above.length > _MOST_REGROUPED:
        raise info.refuse(
            f"would have to list the {above.length:,} records of a subset, and the limit is 2**28. "
            "Take the subset by a slice, or by choosing files."
        )


@dataclass
class _Shuffling(WindowStep):
    info: StageInfo
    default_window: int = 0

    def apply(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        listed = list(map(kept, samples))
        yield from (sample for sample in listed if sample.error)
        if good := [sample for sample in listed if sample.error is None]:
            order = shuffled_outputs(load.seed, good[0], self.info.salt, len(good))
            yield from map(good.__getitem__, order.tolist())


def warn_of_repeated_decoding(node: Node, by_shuffle: bool) -> None:
    """Of orders that scatter their reads over compressed blocks: full shuffles, or the others."""
    for above in every_node(node):
        if not isinstance(above, IndexedNode) or not above.order.scatters:
            continue
        for reader, _ in above.leaves if isinstance(above.order, Shuffled) == by_shuffle else ():
            count = reader.blocks.count if reader.has_tasks and reader.blocks else 0
            if 1 < count <= min(reader.size, above.length) / 2:
                what = "shuffle()" if by_shuffle else "This order"
                warnings.warn(
                    f"{what} decompresses or fetches a block of about {reader.size // count} "
                    "records for each record that it reads. With shuffle(blocks=32) "
                    f"{'in its place' if by_shuffle else 'below it'}, each block is read once an "
                    "epoch.",
                    stacklevel=3,
                )
                return

"""The `shuffle` stage, which acts according to the kind of node upstream of it.

Records with an index get a new order. Samples with no index are shuffled in two places: the records
that they are made from, unless something has shuffled those already, and the outputs of each
window. So a shuffle mixes the whole data set wherever it stands, and not just a buffer.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from functional_loader._util.hashing import digest
from functional_loader.order.block_shuffle import BlockShuffled, Regrouped, Unseeded
from functional_loader.order.orders import InPlace, Joined, Order, Shuffled
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node, every_node
from functional_loader.pipeline.readers import SourceReader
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
"""A slice with no index is shuffled as one window, which must fit in memory."""
_MOST_REGROUPED = 2**28
"""A block shuffle of a subset holds a table with an entry for each of the subset's records."""


class Shuffle(Stage):
    """A new order in each epoch. `docs/formats.md` defines it for each kind of node."""

    blocks: int | None = None
    lanes: int = 1
    verb = "shuffle"
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        is_divided = upstream.partition != WHOLE and not isinstance(upstream, IndexedNode)
        if self.lanes > 1 and (as_samples(upstream, info).lanes > 1 or is_divided):
            raise info.refuse("cannot divide lanes or a partition into lanes. Use one of the two.")
        if isinstance(upstream, IndexedNode):
            return self._of_records(as_indexed(upstream, info), info, self.blocks)
        if isinstance(upstream, WindowNode) and not upstream.steps and self.blocks is not None:
            raise info.refuse("cannot use blocks= on a stream. Mix parts with stream(interleave=).")
        return self._of_samples(as_samples(upstream, info), info, direct=True)

    def ordering(self) -> Any:
        return ["shuffle", self.blocks, self.lanes]

    def _of_samples(self, upstream: Node, info: StageInfo, direct: bool = False) -> Node:
        """Shuffles a node on the way from this stage to the sources.

        `direct` says that it is the node directly upstream of this stage.
        """
        if isinstance(upstream, IndexedNode):
            return self._of_feeding_records(upstream, info)
        if isinstance(upstream, MixNode):
            mixed = upstream.with_parts(
                lambda part: self._of_samples(part.node, _within(info, part.name))
            )
            return replace(mixed, shuffled=True)
        if isinstance(upstream, WindowNode):
            return self._of_windows(upstream, info, direct)
        assert isinstance(upstream, SequenceNode)
        return self._of_slice(upstream, info, direct)

    def _of_feeding_records(self, upstream: IndexedNode, info: StageInfo) -> Node:
        """Shuffles the records that feed a mix or a window, unless they are shuffled already."""
        blocks = self.blocks if _has_blocks(upstream) else None
        # `blocks=` is still worth applying to a shuffled order that scatters its reads.
        gathers_reads = blocks and upstream.order.scatters and upstream.lanes == 1 and not info.lane
        if upstream.order.shuffled and self.lanes == 1 and not gathers_reads:
            return upstream
        return in_lane(self._of_records(upstream, info, blocks), info)

    def _of_slice(self, upstream: SequenceNode, info: StageInfo, direct: bool) -> WindowNode:
        """Shuffles within a slice. Shuffling its records would change which ones it keeps."""
        limit = upstream.limit
        if self.lanes > 1:
            raise info.refuse(
                "cannot divide a concat or a slice that has no index into lanes. Use fl.mix."
            )
        if limit is None or limit > _LONGEST_SLICE:
            raise info.refuse(
                f"cannot mix the samples of a concat, or of a slice of over {_LONGEST_SLICE:,}, "
                "that has no index. Use fl.mix in place of the concat, or shuffle before the slice."
            )
        # Windows that are inserted between other nodes get a mark, so that their entries in the
        # carry cannot take the names of those downstream.
        windows = upstream if direct else as_windows(upstream, upstream.info, "*")
        return through(windows, _Shuffling(info, limit))

    def _of_windows(self, upstream: WindowNode, info: StageInfo, direct: bool) -> WindowNode:
        """Shuffles what feeds the windows, and the outputs of each."""
        if upstream.own.count > 1:
            raise info.refuse("would give hosts the same samples. Put it upstream of partition.")
        feed = upstream.feed
        if isinstance(feed, StreamFeed):
            feed = self._of_stream(feed, info, direct=direct and not upstream.steps)
        elif isinstance(feed, RangeFeed) and not _shuffles_a_slice(upstream):
            feed = replace(feed, upstream=self._of_samples(feed.upstream, info))
        windows = replace(upstream, feed=feed)
        if isinstance(windows.last, Grouping):
            # Its rows are assembled only when they are loaded, so it permutes their layout instead.
            *earlier, (ops, _) = windows.steps
            return replace(windows, steps=(*earlier, (ops, windows.last.shuffled(info.salt))))
        return through(windows, _Shuffling(info)) if windows.steps else windows

    def _of_stream(self, feed: StreamFeed, info: StageInfo, direct: bool) -> StreamFeed:
        """Shuffles a stream. If it is shuffled already, only if `direct` or for lanes."""
        parts = feed.parts
        if self.lanes > 1 or direct or not parts.salts:
            parts = replace(parts, salts=(*parts.salts, info.salt))
        if self.lanes == 1:
            return replace(feed, parts=parts)
        if info.lane:
            return replace(feed, parts=replace(parts, lane=info.lane.own))
        return replace(feed, parts=parts, lanes=self.lanes)  # `batch` will build each lane.

    def _of_records(
        self, upstream: IndexedNode, info: StageInfo, blocks: int | None
    ) -> IndexedNode:
        if blocks is None and _has_blocks(upstream):
            blocks = chosen_blocks(upstream, "blocks", self.lanes)
        if self.lanes > 1 and upstream.has_block_tasks and _has_blocks(upstream):
            blocks = blocks or 1  # Lanes then get whole blocks, and each decodes only its own.
        order = info.once(partial(self._order, upstream, info, blocks), info.salt)
        return replace(upstream, order=order, lanes=self.lanes)

    def _order(self, upstream: IndexedNode, info: StageInfo, blocks: int | None) -> Order:
        if blocks is None:
            return Shuffled(upstream.order, info.salt)
        if stored := upstream.order.blocks:
            return BlockShuffled(upstream.order, info.salt, stored, blocks, self.lanes)
        _check_regroups(upstream, info)
        return Regrouped(upstream.order, _storage(upstream), info.salt, blocks, self.lanes)


class BlockQuestion(NamedTuple):
    """What a choice of blocks would apply to."""

    records: IndexedNode
    lanes: int


def chosen_blocks(records: IndexedNode, kind: str, lanes: int = 1) -> int | None:
    """How many blocks of these records `init` chose to mix, if any."""
    if not records.order.blocks and records.length > _MOST_REGROUPED:
        return None
    return records.info.chosen(kind, BlockQuestion(records, lanes))


def in_chosen_blocks(subset: IndexedNode, info: StageInfo) -> IndexedNode:
    """A part of a split or, if `init` chose so, its records in one fixed block shuffle."""
    earlier = sum(getattr(stage, "is_split", False) for stage in info.upstream)
    blocks = chosen_blocks(subset, "split" + "+" * earlier) if _has_blocks(subset) else None
    if blocks is None:
        return subset
    return replace(subset, order=Unseeded(Regrouped(subset.order, _storage(subset), 0, blocks, 1)))


def in_one_lane(stages: Stages) -> Stages:
    """The stages without lanes, for a tool that needs every sample once, epoch by epoch."""
    stages = tuple(stage.with_parts(in_one_lane) for stage in stages)
    return tuple(replace(s, lanes=1) if isinstance(s, Shuffle) else s for s in stages)


def _shuffles_a_slice(windows: WindowNode) -> bool:
    """Whether `_of_slice` made these windows, so that what feeds them must stay as it is."""
    if not windows.steps:
        return False
    _, first_step = windows.steps[0]
    return isinstance(first_step, _Shuffling)


def _within(info: StageInfo, part: str) -> StageInfo:
    """`info` with a salt for this part of a mix, so that equally long parts get other orders."""
    return replace(info, salt=digest(info.salt, part))


def _has_blocks(records: IndexedNode) -> bool:
    return bool(records.order.blocks or _storage(records).blocks)


def _storage(upstream: IndexedNode) -> Order:
    """All the records of the node's sources, in stored order and with their blocks."""
    readers = [leaf.reader for leaf in upstream.leaves]
    return Joined([InPlace(r.size, r.blocks) for r in readers], [r.size for r in readers])


def _check_regroups(upstream: IndexedNode, info: StageInfo) -> None:
    """Raises unless the node's records can be sorted back into their storage blocks."""
    if _storage(upstream).blocks is None:
        raise info.refuse(
            "has no storage blocks to permute: a source offers no `blocks`, or a side of a zip is "
            "out of their order. Leave out blocks=, its first argument: a full shuffle needs no "
            "buffer size, and its seed is the one given to init or to the loader."
        )
    if upstream.length > _MOST_REGROUPED:
        raise info.refuse(
            f"would have to list the {upstream.length:,} records of a subset, and the limit is "
            "2**28. Take the subset by a slice, or by choosing files."
        )


@dataclass
class _Shuffling(WindowStep):
    """Permutes a window's samples. Failures come first, so that they are raised first."""

    info: StageInfo
    default_window: int = 0

    def apply(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        listed = list(map(kept, samples))
        yield from (sample for sample in listed if sample.error)
        good = [sample for sample in listed if sample.error is None]
        if good:
            order = shuffled_outputs(load.seed, good[0], self.info.salt, len(good))
            yield from map(good.__getitem__, order.tolist())


def warn_of_repeated_decoding(node: Node) -> None:
    """Warns once if an order decodes or fetches a block for each record that it reads.

    That remains where `init` may not choose another order: for the user's own indices, for
    `sample`, and for files at a URL, which must come in the order that they have on a disk.
    """
    for upstream in every_node(node):
        if not isinstance(upstream, IndexedNode) or not upstream.order.scatters:
            continue
        is_full_shuffle = isinstance(upstream.order, Shuffled)
        for reader in upstream.members():
            if not isinstance(reader, SourceReader) or not reader.has_block_tasks or reader.is_kept:
                continue
            is_fetched = not any(leaf.is_compressed for leaf in reader.offers.leaves)
            count = reader.blocks.count if reader.blocks else 0
            if 1 < count <= min(reader.size, upstream.length) / 2:
                advice = "shuffle(blocks=32)" if is_fetched or is_full_shuffle else "shuffle()"
                advice += " in its place" if is_full_shuffle else " after it"
                warnings.warn(
                    f"This order decompresses or fetches a block of about {reader.size // count} "
                    f"records for each record that it reads. With {advice}, each block is read "
                    "once an epoch.",
                    stacklevel=3,
                )
                return

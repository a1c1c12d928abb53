"""The stages that only decide which record stands at which position.

These are subsets, `split`, `sample`, `repeat_each` and `partition`. On data with an index, each
wraps the upstream order in another, and reads nothing. `shuffle` has a module of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from fractions import Fraction
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from functional_loader._util.arguments import integer
from functional_loader._util.hashing import digest, digest_bytes
from functional_loader._util.tensors import Array, to_numpy
from functional_loader.errors import PipelineError
from functional_loader.order import orders
from functional_loader.order.strata import stratified
from functional_loader.order.weighted import Weighted, thresholds
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node, every_node
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.routers.concat import SequenceNode
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.routers.once import OnceNode
from functional_loader.pipeline.sample import Sample, kept
from functional_loader.pipeline.site import Shard, StageInfo
from functional_loader.pipeline.stages.base import Stage, Stages, every_stage
from functional_loader.pipeline.stages.compose import (
    as_indexed,
    as_items,
    as_windows,
    reordered,
    without_lanes,
)
from functional_loader.pipeline.stages.filters import WindowStage
from functional_loader.pipeline.stages.on_error import Substitute, substituting_among
from functional_loader.pipeline.stages.shuffle import in_chosen_blocks
from functional_loader.pipeline.windows.window_node import WindowNode

_MOST_CHECKED = 2**23
"""About how many positions `split` searches for copies of a record."""


def unseeded(upstream: Node, info: StageInfo) -> IndexedNode:
    """`upstream`, for a stage that must pick the same records for every seed and epoch."""
    indexed = as_indexed(upstream, info)
    if indexed.order.seeded:
        raise info.refuse(
            "cannot follow shuffle or sample: it would pick other records for each seed and epoch. "
            "Shuffle downstream of it instead."
        )
    return _without_substitutes(indexed, info)


def _without_substitutes(indexed: IndexedNode, info: StageInfo) -> IndexedNode:
    if any(isinstance(op, Substitute) for leaf in indexed.leaves for op in leaf.ops):
        raise info.refuse(
            'cannot follow on_error("replace"), whose substitutes would come from outside a '
            "subset, or differ between the sides of a zip. Put on_error downstream of it."
        )
    return indexed


class Slice(Stage):
    """`pipeline[a:b:c]`, of data with an index."""

    picked: range
    verb = "subset"
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        # After a shuffle, `[:n]` shortens each epoch. Any other slice there is most likely meant
        # to hold records out, and would leak them, since each epoch has a new permutation.
        if self.picked.start == 0 and self.picked.step == 1:
            indexed = _without_substitutes(as_indexed(upstream, info), info)
        else:
            indexed = unseeded(upstream, info)
        return reordered(indexed, info, orders.Sliced(indexed.order, self.picked))

    def ordering(self) -> Any:
        return ["slice", self.picked.start, self.picked.step, len(self.picked)]


class Pick(Stage):
    """`pipeline[indices]`. A mask, and each part of a stratified split, become one too."""

    indices: Array
    is_split: bool = field(default=False, repr=False)
    """Whether `split` made the indices, so that their order is not the user's."""
    verb = "subset"
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        indexed = unseeded(upstream, info)
        picked = reordered(indexed, info, orders.Listed(indexed.order, self.indices))
        return in_chosen_blocks(picked, info) if self.is_split else picked

    def ordering(self) -> Any:
        return ["pick", digest_bytes(self.indices.astype("<i8", copy=False).data)]


class First(Stage):
    """`pipeline[:n]`, of batches or of samples that have no index."""

    count: int
    verb = "subset"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        items = (
            as_items(upstream, info) if upstream.gives_batches else without_lanes(upstream, info)
        )
        if items.endless:
            length = "a length=" if isinstance(items, BatchNode) else f"length={self.count}"
            raise info.refuse(f"cannot cut an endless mix. Give the mix {length}.")
        return SequenceNode(info, (items,), self.count)

    def ordering(self) -> Any:
        return ["first", self.count]


def refuse_slices_that_repeat(node: Node) -> None:
    """Refuses a `[:n]` that can end an epoch within a window that is cut from a mix.

    A mix's parts run on from epoch to epoch, but they move only when a window closes. So the next
    epoch would draw that window's samples again, and a short slice would never get past them.
    Stored states depend on that order, so this is called only for a run's first step.
    """
    for each in every_node(node):
        if isinstance(each, SequenceNode) and each.limit is not None and _rewinds_a_mix(each):
            raise PipelineError(
                f"[:{each.limit}] would end each epoch within a window of a mix's samples, and the "
                "next epoch would give that window's samples again. Leave the slice out, and "
                "shorten the epoch with the mix's length= or stop with iterate(steps=). Or slice "
                "directly after the mix, or move the data-dependent stages into its parts."
            )


def _rewinds_a_mix(node: Node, in_window: bool = False) -> bool:
    """Whether `node.restart` can drop a window of samples that a mix would then draw again."""
    if isinstance(node, MixNode) and not isinstance(node, OnceNode):
        return in_window  # Its parts are not restarted, so their own windows stay open.
    in_window |= isinstance(node, WindowNode)
    return any(_rewinds_a_mix(upstream, in_window) for upstream in node.inputs())


def subset(index: Any, upstream: Node, info: StageInfo) -> Stage:
    """The stage for `pipeline[index]`."""
    if not isinstance(upstream, IndexedNode):
        if not isinstance(index, slice) or index.start or index.step not in (None, 1):
            raise info.refuse(
                "can take only the first items, as in [:1000], of those that have no index. Take "
                "any other subset upstream of the batch, the mix or the data-dependent stage, or "
                "choose by filter."
            )
        return First(integer("The end of a slice of items that have no index", index.stop))
    length = as_indexed(upstream, info).length
    if isinstance(index, slice):
        try:
            return Slice(range(length)[index])
        except (TypeError, ValueError) as error:
            raise PipelineError(f"A pipeline cannot be sliced by {index}: {error}.") from None
    return Pick(_indices(index, length))


def _indices(index: Any, length: int) -> Array:
    """The positions, from 0 up, that a list of indices or a mask picks among `length`."""
    try:
        indices = to_numpy(index)
    except ValueError:  # Ragged lists.
        indices = np.array(None)
    if indices.dtype == bool and indices.ndim == 1 and indices.size:
        if len(indices) != length:
            raise PipelineError(
                f"The mask has {len(indices)} booleans, for {length} records. Give it one for "
                "each, and put it upstream of any other subset."
            )
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise PipelineError(
            f"A subset is a slice, a list of indices or a mask of {length} booleans, not "
            f"{index!r:.60}. To look at one record, step pipeline[[index]]."
        )
    outside = indices[(indices >= length) | (indices.astype(np.int64) < -length)]
    if outside.size:
        raise PipelineError(f"The subset has the index {outside[0]}, among {length} records.")
    return indices.astype(np.int64) % max(length, 1)


class Split(Stage):
    """One part of a `split`: places `start` to `stop` of the permutation that `key` names."""

    start: int
    stop: int
    key: int = 0
    verb = "split"
    is_split = True
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        indexed = unseeded(upstream, info)
        # No branch in the salt: a split keeps its records when it becomes part of a mix.
        order = orders.Dealt(indexed.order, digest("split", self.key), self.start, self.stop)
        return in_chosen_blocks(reordered(indexed, info, order), info)

    def ordering(self) -> Any:
        return ["split", self.start, self.stop, self.key]


def check_no_copies(records: IndexedNode, stages: Stages, info: StageInfo) -> None:
    """Refuses to split the `records` that `stages` give, if any of their data comes twice."""
    readers = (member for member in records.members() if isinstance(member, SourceReader))
    if any(reader.offers.overlaps for reader in readers):
        raise info.refuse(
            "would put the same rows in different subsets, since the source's windows or patches "
            "overlap. Use the source's own split, as in windows.split([0.8, 0.2]), whose parts "
            "share none. To accept shared rows, give allow_overlap=True."
        )
    # Leaves that read one source, as in a concat of a data set and its augmented copy.
    first_of: dict[int, int] = {}
    shifts = []
    for (reader, _), first in zip(records.leaves, records.firsts, strict=False):
        source = reader.offers.source if isinstance(reader, SourceReader) else reader
        shifts.append(first - first_of.setdefault(id(source), first))
    may_repeat = any(isinstance(stage, Pick | RepeatEach) for _, stage in every_stage(stages))
    if not may_repeat and not any(shifts):
        return
    # Half the positions checked are the first ones, and half are spread over the rest.
    half = _MOST_CHECKED // 2
    spread = np.arange(half, records.length, records.length // half or 1)
    found = records.locate(0, 0, np.append(np.arange(min(half, records.length)), spread))
    leaves = np.searchsorted(records.firsts, found, "right") - 1
    found = found - np.array(shifts)[leaves]
    if len(np.unique(found)) < len(found):
        raise info.refuse(
            "would put copies of one record in different subsets, since records come more than "
            "once upstream of it. Split first, and then repeat or concat. To accept such copies, "
            "give allow_overlap=True."
        )


def split_edges(fractions: Sequence[float], length: int) -> list[int]:
    """Where each part of a split begins, followed by `length`. The arithmetic is exact."""
    values = _weights("split's fractions", fractions)
    if abs(values.sum() - 1) > 1e-6:
        raise PipelineError(f"split's fractions must add up to 1, not to {values.sum():g}.")
    running = list(accumulate(map(Fraction, values.tolist()), initial=Fraction(0)))
    return [round(length * total / running[-1]) for total in running]


def strata(labels: Any, edges: list[int], key: int, length: int) -> list[Array]:
    """Each part's records, in a stratified split of the first `edges[-1]` of `length` records."""
    classes = to_numpy(labels)
    if classes.dtype.kind == "O" and all(isinstance(label, str) for label in classes.flat):
        classes = classes.astype(str)
    if classes.shape != (length,) or classes.dtype.kind not in "biufUS":
        raise PipelineError(
            f"split's stratify must hold a number or a string for each of the {length:,} "
            f"records, not {labels!r:.60}. After a subset, pass that subset's labels."
        )
    return stratified(classes[: edges[-1]], edges, digest("split", key))


class WeightedSample(Stage):
    """`length` draws with replacement in each epoch."""

    ends: Array
    """The running sum of the weights, as integers: a row of high words and one of low words."""
    length: int
    verb = "sample"
    traceable = True

    @staticmethod
    def of(weights: Any, length: int, name: str | None) -> "WeightedSample":
        return WeightedSample(thresholds(_weights("sample's weights", weights)), length, name=name)

    def build(self, upstream: Node, info: StageInfo) -> Node:
        indexed = as_indexed(upstream, info)
        if self.ends.shape[1] != indexed.length:
            raise info.refuse(f"has {self.ends.shape[1]} weights for {indexed.length} records.")
        if indexed.order.seeded:
            raise info.refuse(
                "cannot follow shuffle or sample, which would move the records under the weights. "
                "Leave out the shuffle: its draws are random already."
            )
        indexed = substituting_among(indexed, cache(partial(self._weighted_records, indexed)))
        return reordered(indexed, info, Weighted(indexed.order, info.salt, self.ends, self.length))

    def _weighted_records(self, upstream: IndexedNode) -> Array:
        """The records that can be drawn, which are the only fit substitutes for a failed one."""
        has_weight = (np.diff(self.ends, prepend=0) != 0).any(axis=0)
        return np.unique(upstream.locate(0, 0, np.flatnonzero(has_weight)))

    def ordering(self) -> Any:
        return ["sample", self.length, digest_bytes(self.ends.astype("<u4", copy=False).data)]

    def __repr__(self) -> str:
        return f"sample({self.ends.shape[1]:,} weights, {self.length})"


def _weights(what: str, weights: Any) -> Array:
    try:
        values = to_numpy(weights).astype(np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not values.any() or not (np.isfinite(values) & (values >= 0)).all():
        raise PipelineError(f"{what} must be a list of finite numbers, none negative, not all 0.")
    return values


class RepeatEach(WindowStage):
    """Each sample `count` times in a row: by an order, or without an index in windows."""

    count: int
    verb = "repeat_each"
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        # An order would deal a sample's repeats to different lanes. A window keeps them together.
        if not isinstance(upstream, IndexedNode) or upstream.lanes > 1:
            return super().build(upstream, info)
        return reordered(upstream, info, orders.Repeated(upstream.order, self.count))

    def apply(
        self, samples: Iterator[Sample], info: StageInfo, load: LoadContext
    ) -> Iterator[Sample]:
        for sample in map(kept, samples):
            for number in range(self.count):
                yield replace(sample, draw_path=(*sample.draw_path, number), owned=False)

    def ordering(self) -> Any:
        return ["repeat_each", self.count]


class Partition(Stage):
    """Every `count`-th sample from `index` on, for one host alone."""

    index: int
    count: int
    verb = "partition"
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        if upstream.partition.count > 1:
            raise info.refuse("cannot follow another partition. Use one, with the product of both.")
        own = Shard(self.index, self.count)
        without_lanes(upstream, info)
        if isinstance(upstream, IndexedNode):
            length = as_indexed(upstream, info).length
            order = orders.Sliced(upstream.order, range(length)[own.index :: own.count])
            return replace(upstream, order=order, stride=own, uneven=length % own.count > 0)
        windows = as_windows(upstream, info)
        if windows.steps:
            _, first = windows.steps[0]
            raise info.refuse(
                f"would leave {first.info.label} to run on every host. Move it upstream."
            )
        return replace(windows, own=own)

    def ordering(self) -> Any:
        return ["partition", self.index, self.count]

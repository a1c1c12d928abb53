"""`group` and `bucket`: both sort a window's samples into batches of one key.

`group` takes the key from a function or an array, and leaves collating to a `batch()` downstream.
For `bucket` the key is the least boundary that a sample's length fits, and it pads the batch to it.
"""

from bisect import bisect_left
from functools import cached_property
from itertools import compress
from math import prod
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader.errors import PipelineError
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collator import Collate
from functional_loader.pipeline.batches.padding import (
    PadToLongest,
    check_axis_is_known,
    check_fields_are_known,
    collate_padded,
)
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.sample import Sample, kept
from functional_loader.pipeline.sequences import length_of, lengths_along, shapes_in
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through, without_lanes
from functional_loader.pipeline.stages.stated import check_no_substitutes, columns_for, entries
from functional_loader.pipeline.windows.epoch_groups import EpochGroupsNode, Keys
from functional_loader.pipeline.windows.grouping import SKIPPED, Sorting


class GroupBy(Stage):
    """The arguments of `Pipeline.group`."""

    key: Any
    """A function, or the records' keys as `function_or_arrays` gives them."""
    size: int | dict[Any, int]
    remainder: str = "pad"
    window: int | None = None
    drop_rare: bool = False
    verb = "group"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        sorting = _ByKey(self, info)
        if callable(self.key) or self.window or not isinstance(upstream, IndexedNode):
            return through(upstream, sorting)
        without_lanes(upstream, info)
        check_no_substitutes(sorting)
        columns_for(upstream, sorting, self.key)
        keys = self._keys
        records = upstream.order.every_epoch()
        codes = keys.codes if records is None else keys.codes[records]
        counts = np.bincount(codes, minlength=len(keys.distinct))
        for key in compress(keys.distinct, counts):
            if not sorting.size_of(key):
                raise info.refuse(f"has no size for the key {key!r:.60}, only for {self.size}.")
        return EpochGroupsNode(upstream, sorting, keys, None if records is None else counts)

    @cached_property
    def _keys(self) -> Keys:
        """The stated keys, numbered in the order in which they first come."""
        arrays = [array for _, array in trees.leaves(self.key)]
        codes = np.zeros(len(arrays[0]), np.int64)
        try:
            for array in arrays:
                for column in array.reshape(len(array), prod(array.shape[1:])).T:
                    values, own = np.unique(column, return_inverse=True)
                    codes = np.unique(codes * len(values) + own, return_inverse=True)[1]
            firsts = np.unique(codes, return_index=True)[1]
            distinct = list(map(_stated_key, entries(self.key, np.sort(firsts))))
        except (TypeError, Unfit) as cause:  # Sorting fails on values of mixed types.
            raise PipelineError(
                f"{self.label}'s keys must be all numbers or all text, with no None or NaN."
            ) from cause
        ranks = np.argsort(np.argsort(firsts)).astype(np.min_scalar_type(len(firsts)))
        return Keys(distinct, ranks[codes])

    def ordering(self) -> Any:
        size = self.size
        stated = size if isinstance(size, int) else sorted([str(k), n] for k, n in size.items())
        return ["group", stated, self.remainder == "drop"]

    @property
    def label(self) -> str:
        if not callable(self.key):
            return self.verb
        return f"{self.verb}({getattr(self.key, '__name__', type(self.key).__name__)})"

    @property
    def runs_user_code(self) -> bool:
        return callable(self.key)


class _ByKey(Sorting):
    """A sample's measure is its key."""

    def __init__(self, stage: GroupBy, info: StageInfo) -> None:
        self._key, self.info, self.window = stage.key, info, stage.window
        self.stated = None if callable(stage.key) else stage.key
        self.size, self.remainder = stage.size, stage.remainder
        self.drop_rare = stage.drop_rare
        # Each key ends a window with half a batch of filler on average, so a window should hold
        # many batches of each. A single size is taken to stand for 8 keys.
        batches = 256 if isinstance(self.size, int) else 32
        self.default_window = max(batches * sum(self.sizes), 1024)

    def measure(self, document: Sample) -> Any:
        value = kept(document).value
        return _plain(self._key(trees.fresh(value))) if self.stated is None else None

    def usable(self, measure: Any) -> Any:
        if self.stated is not None:
            measure = _stated_key(measure)
        if not isinstance(self.size, int) and measure not in self.size:
            raise Unfit(f"its key, {measure!r:.60}, has no size. The keys are {list(self.size)}.")
        return measure


def _stated_key(entry: Any) -> Any:
    """The key for an entry of stated arrays. Several arrays, or several columns, give a tuple."""
    if isinstance(entry, dict | list):
        return tuple(map(_stated_key, entry.values() if isinstance(entry, dict) else entry))
    return _plain(entry)


def _plain(key: Any) -> Any:
    """`key` in Python's own types. Equal tensors would be different keys, and so would NaNs."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    key = key.item() if getattr(key, "shape", None) == () else key
    if not isinstance(key, str | int | float | bytes | None) or key != key:
        raise Unfit(f"its key must be a number, text or a tuple of them, not {key!r:.60}.")
    return key


class Bucket(Stage):
    """The arguments of `Pipeline.bucket`."""

    table: dict[int, int]
    """Batch sizes by boundary, sorted."""
    field: tuple[Any, ...] | None = None
    pad: Any = 0
    lengths: Any = None
    window: int | None = None
    axis: int | None = None
    too_long: str = "error"
    remainder: str = "pad"
    collate: Collate | None = None
    drop_rare: bool = False
    verb = "bucket"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        sorting = _ByLength(self, info)
        samples = through(upstream, sorting)
        collate = self.collate or PadToLongest()
        return BatchNode(
            samples,
            1,
            self.remainder,
            info,
            collate,
            group_sizes=sorting.sizes,
            group_collate=sorting.collate,
        )

    def ordering(self) -> Any:
        ordering = ["bucket", list(self.table.items())]
        if self.too_long == "skip":
            ordering.append("skip")
        if self.remainder == "drop":
            ordering.append("drop")
        return ordering

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None


class _ByLength(Sorting):
    """A sample's measure is its length, and its key is the least boundary which that fits."""

    measures_lengths = True

    def __init__(self, stage: Bucket, info: StageInfo) -> None:
        self._stage, self.info, self.window, self.stated = stage, info, stage.window, stage.lengths
        self.size, self.remainder = stage.table, stage.remainder
        self.drop_rare = stage.drop_rare
        self.measured_fields = stage.field or ()
        self.leftovers = self._boundaries = list(stage.table)
        # Each bucket ends a window with half a batch of filler on average.
        self.default_window = max(32 * sum(self.sizes), 1024)

    def measure(self, document: Sample) -> int:
        stage = self._stage
        shapes = shapes_in(kept(document).value, stage.field or None)
        if not shapes:
            raise Unfit("it needs arrays or lists of numbers to pad, and the sample has none.")
        if stage.lengths is None:  # Stated lengths are checked, and so confirm the axis.
            check_axis_is_known(shapes, stage.axis)
        if not stage.field and len(shapes) > 1:
            check_fields_are_known(lengths_along(shapes, stage.axis or 0), stage.pad, "field")
        return length_of(shapes, stage.axis or 0)

    def usable(self, measure: int) -> Any:
        longest, too_long = self._boundaries[-1], self._stage.too_long
        if measure < 0 or (measure > longest and too_long == "error"):
            raise Unfit(
                f"its length, {measure}, fits no bucket: the last boundary is {longest}. "
                'Add a boundary, or use too_long="truncate" or "skip".'
            )
        if measure > longest and too_long == "skip":
            return SKIPPED
        return self._boundaries[bisect_left(self._boundaries, min(measure, longest))]

    def collate(self, boundary: int, values: list[Any]) -> Any:
        """The batch of one bucket's samples, padded to its boundary."""
        stage = self._stage
        return collate_padded(
            values, stage.field, stage.pad, lambda _: boundary, stage.axis or 0, stage.collate
        )

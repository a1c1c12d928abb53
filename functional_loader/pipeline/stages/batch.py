"""The stages that make batches, and that divide their rows among hosts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collator import Collate
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node, misplaced_shard
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.site import Lane, Shard, StageInfo
from functional_loader.pipeline.stages.balance import Balance
from functional_loader.pipeline.stages.base import Stage, Stages, build
from functional_loader.pipeline.stages.compose import as_items, as_samples, sorting_of
from functional_loader.pipeline.windows.grouping import Sorting

_MOST_ROWS = 2**31
"""The numbers of this many records alone take 16 GiB, so a larger batch can only be a mistake."""


class Batch(Stage):
    """Collates samples, the groups that `group` has formed, or the batches of another `batch`."""

    size: int | None
    remainder: str = "keep"
    collate: Collate | None = None
    seed_globals: bool = False
    microbatches: int | None = None
    balance: Callable[[Any], Any] | None = None
    verb = "batch"
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        sorting = sorting_of(upstream)
        if sorting:
            return self._of_groups(upstream, sorting, info)
        items = as_items(upstream, info)
        if self.size is None:
            raise info.refuse("needs a size, unless it follows group.")
        if items.gives_batches:
            self._check_batches(items, info)
        lanes = items.lanes
        if self.size % lanes:
            raise info.refuse(f"cannot divide {self.size} rows among {lanes} lanes evenly.")
        balance = Balance(self.balance, items, info) if self.balance else None
        if lanes > 1 and not isinstance(items, IndexedNode):
            build_lane = partial(_build_lane, info, items.lanes, {})
            items = LanesNode(items.lanes, build_lane, range(items.lanes))
        node = BatchNode(
            items,
            self.size,
            self.remainder,
            info,
            self.collate,
            self.seed_globals,
            microbatches=self.microbatches,
            lane_count=lanes,
            balance=balance,
        )
        node.check_not_empty()
        _check_size(node)
        _check_microbatches(node)
        return node

    def _of_groups(self, groups: Node, sorting: Sorting, info: StageInfo) -> BatchNode:
        if self.size is not None or self.remainder != "keep":
            raise info.refuse("takes its size and remainder from group. Write .batch().")
        if self.balance:
            raise info.refuse("cannot balance a group's rows, which are alike. Leave out balance=.")
        if self.microbatches:
            raise info.refuse(
                "cannot divide a group's batches into microbatches. Give group the size of one "
                "microbatch, and accumulate over steps."
            )
        return BatchNode(
            groups,
            1,
            sorting.remainder,
            info,
            self.collate,
            self.seed_globals,
            group_sizes=sorting.sizes,
        )

    def _check_batches(self, batches: Node, info: StageInfo) -> None:
        """Refuses now what would otherwise fail only at the end of an epoch, or on many hosts."""
        if batches.shard:
            raise info.refuse("cannot follow shard. Put shard after the last batch.")
        if not isinstance(batches, BatchNode) or self.size == 1:
            return
        is_stacked = not (self.collate or batches.collate or batches.ops)
        if is_stacked and batches.may_end_short(batches.size):
            raise info.refuse(
                "cannot stack batches of which the last may be short. Give the first batch "
                'remainder="drop", "wrap" or "pad", or this one collate=list.'
            )

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None or self.balance is not None


def _check_size(batches: BatchNode) -> None:
    """Refuses batches that would have too many rows. A huge `size` may just mean a whole epoch."""
    rows = batches.size
    if batches.remainder == "keep" and not batches.samples.endless:
        rows = min(rows, batches.samples.length or 0)
    if rows > _MOST_ROWS:
        raise batches.info.refuse(
            f"would make batches of {rows:,} rows, and the limit is 2**31. Use a smaller size."
        )


def _check_microbatches(batches: BatchNode) -> None:
    """Refuses a batch whose rows the microbatches, and the lanes in each, cannot share equally."""
    count, lanes = batches.microbatches or 1, batches.lane_count
    if count == 1:
        return
    multiple = count * lanes
    described = f"{count} microbatches" + (f" of {lanes} lanes" if lanes > 1 else "")
    if batches.size % multiple:
        raise batches.info.refuse(
            f"cannot divide {batches.size} rows into {described}. Use a size that is a multiple of "
            f"{multiple}."
        )
    if batches.may_end_short(multiple):
        raise batches.info.refuse(
            f"may be unable to divide an epoch's last batch into {described}. Use "
            'remainder="drop", "wrap" or "pad".'
        )


def _build_lane(info: StageInfo, count: int, shared: dict[Any, Any], index: int) -> Node:
    """The stages upstream of `batch`, built again for one lane."""
    lane = Lane(Shard(index, count), shared)
    return as_samples(build(info.upstream, info.branch, lane, info.choices), info)


def never_short(stage: Stage) -> Stage:
    """A stage that followed something endless, for use where epochs end. Its batches stay full."""
    if isinstance(stage, Batch) and stage.size and stage.remainder == "keep":
        return replace(stage, remainder="wrap")
    return stage


def without_outer_batches(stages: Stages) -> Stages:
    """The stages upstream of the first `batch` that takes batches, or all if there is none."""
    for number, stage in enumerate(stages):
        if isinstance(stage, Batch) and build(stages[:number]).gives_batches:
            return stages[:number]
    return stages


class ShardRows(Stage):
    """Keeps, of the `count` shards of each batch, those numbered `own`.

    `Pipeline.shard` keeps one. The devices of a JAX process may hold several.
    """

    own: tuple[int, ...]
    count: int
    verb = "shard"
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        if not upstream.gives_batches:
            raise misplaced_shard(info)
        return upstream.sharded(info, self.own, self.count)

    def __repr__(self) -> str:
        return f"shard({self.own[0] if len(self.own) == 1 else list(self.own)}, {self.count})"

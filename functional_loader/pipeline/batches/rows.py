"""Decides which item stands in each row of a batch, and which of the rows are this host's.

The items are first sorted by lane. A *slot* is a place in that order. Each microbatch takes an
equal run of every lane's slots, and a shard takes the same columns of every microbatch. So a host
reads the same lanes with microbatches as without. A full batch is never listed whole: the work
grows with a host's own rows, and not with the number of hosts.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import StateError
from functional_loader.pipeline.node import Rows
from functional_loader.pipeline.plan import Span, total


class OwnRows(NamedTuple):
    """This host's rows of a batch, as items of the batch's spans."""

    rows: Rows
    valid: Array | None = None
    """With `remainder="pad"`: false for each row that is filler."""


def own_slots(size: int, microbatches: int, lanes: int, runs: Sequence[int], shards: int) -> Rows:
    """The slots of a host that has these `runs` of `shards`, microbatch after microbatch."""
    each, over = divmod(size, microbatches * shards)
    if over or (microbatches > 1 and size % (microbatches * lanes)):
        among = f"{shards} shards" if microbatches == 1 else "its microbatches and shards"
        raise StateError(
            f"From this state the epoch's last batch has {size} rows, which {among} cannot split. "
            'Use another remainder than "keep".'
        )
    ranges = [range(run * each, (run + 1) * each) for run in runs]
    columns = ranges[0] if len(ranges) == 1 else list(chain(*ranges))
    if microbatches == 1:
        return columns
    width = size // microbatches // lanes  # One lane's rows in one microbatch.
    lane, offset = np.divmod(columns, width)
    microbatch = np.arange(microbatches)[:, None]
    slots: list[int] = ((lane * microbatches + microbatch) * width + offset).ravel().tolist()
    return slots


def items_at(slots: Rows, spans: list[Span], size: int, lanes: int) -> Rows:
    """The items in these slots of a batch of `size` rows. Those past the spans' end are filler."""
    if lanes == 1:
        return slots
    if len(spans) == 1 and size % lanes == 0:
        lane, turn = np.divmod(slots, size // lanes)
        return list((turn * lanes + (lane - spans[0].start) % lanes).tolist())
    # Only at the end of an epoch do the lanes have unequal shares. Such a batch has no filler.
    positions = [np.arange(span.start, span.start + span.size) for span in spans]
    by_lane = np.argsort(np.concatenate(positions) % lanes, kind="stable")
    return list(by_lane[np.asarray(slots)].tolist())


def with_filler(items: Rows, spans: list[Span], size: int, lanes: int) -> OwnRows:
    """`items`, in which filler repeats the batch's first slot that is not filler."""
    count = total(spans)
    valid = np.asarray(items) < count
    if valid.all():
        return OwnRows(items, valid)
    first = next(item for item in items_at(range(size), spans, size, lanes) if item < count)
    return OwnRows(np.where(valid, items, first).tolist(), valid)

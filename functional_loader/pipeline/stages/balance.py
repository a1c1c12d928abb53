"""`batch(balance=)`: orders rows so that a batch's halves, quarters and so on cost nearly the same.

The costs come from the plan, which every host makes for itself, so hosts exchange nothing. The
order does not depend on the number of shards. Rows stay within their lane, since a host plans and
reads only its own lanes.
"""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.rows import items_at
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node, Rows
from functional_loader.pipeline.plan import Span, total
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.router import Router
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.skipping import SkippingNode
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.window_node import WindowNode


class Balance:
    """Moves the rows of planned batches. It is refused unless the plan can measure `rows`."""

    def __init__(self, cost: Callable[[Any], Any], rows: Node, info: StageInfo) -> None:
        self._cost, self._info = cost, info
        self._lengths: dict[str, Array] = {}  # Of each indexed node's records, by the node's id.
        self._check(rows)

    def _check(self, node: Node) -> None:
        if isinstance(node, Router) and not node.gives_batches:
            for part in node.inputs():
                self._check(part)
            return
        if isinstance(node, WindowNode) and isinstance(node.last, Grouping):
            return
        lengths = node.offered_lengths() if isinstance(node, IndexedNode) else None
        if lengths is None:
            raise self._info.refuse(
                "cannot balance rows whose lengths the plan does not know. They must come from "
                "pack or combine, with only maps, shuffles and mixes downstream of that, or from "
                "sources that offer `lengths`."
            )
        assert isinstance(node, IndexedNode)
        self._lengths[node.info.id] = np.asarray(lengths)

    def __call__(
        self, batches: BatchNode, seed: int, spans: list[Span], slots: Rows, size: int
    ) -> Rows:
        """The slots whose items move into these `slots` of a batch of `size` rows."""
        measures = self._by_item(batches.samples, seed, spans)
        width = size // math.gcd(size, batches.lane_count)
        moved: dict[int, int] = {}
        for first in sorted({slot - slot % width for slot in slots}):
            lane = range(first, first + width)
            items = items_at(lane, spans, size, batches.samples.lanes)
            costs = self._costs([measures.get(item, []) for item in items])  # Filler has none.
            order = balanced(costs, batches.microbatches or 1) + first
            moved.update(zip(lane, order.tolist(), strict=True))
        return [moved[slot] for slot in slots]

    def _by_item(self, node: Node, seed: int, spans: list[Span]) -> dict[int, list[Any]]:
        """The measures of each of a batch's items that this host has planned."""
        if not isinstance(node, LanesNode):
            return dict(enumerate(self._measures(node, seed, spans)))
        by_item: dict[int, list[Any]] = {}
        for lane, own in spans[0].detail.items():
            by_item.update(
                enumerate(self._measures(node.node_of(lane), seed, own), lane * total(own))
            )
        return by_item

    def _measures(self, node: Node, seed: int, spans: list[Span]) -> Iterator[list[Any]]:
        """For each item of the spans, the measures of the samples that it is made of."""
        for span in spans:
            rows = range(span.size)
            if isinstance(node, Router):
                by_part = {
                    part: self._measures(node.node_of(part), seed, own)
                    for part, own in node.spans_by_part(span).items()
                }
                yield from (next(by_part[part]) for part in node.route(seed, span, rows).owners)
            elif isinstance(node, SkippingNode):
                upstream = list(self._measures(node.upstream, seed, span.detail.spans))
                yield from (upstream[row] for row in span.detail.rows.tolist())
            elif isinstance(node, IndexedNode):
                lengths = self._lengths[node.info.id][node.records(seed, span, rows)]
                yield from ([length] for length in lengths.tolist())
            else:
                taken = span.detail
                yield from (taken.summary.measures.of(taken.offset + row) for row in rows)

    def _costs(self, rows: list[list[Any]]) -> Array:
        costs = [self._cost_of(measures) for measures in rows]
        # Hosts that disagreed about the costs would lose and repeat rows, with no other sign.
        if self._cost_of(rows[0]) != costs[0]:
            raise self._info.refuse(
                "has a balance= that gave two costs for one row, so hosts would disagree about "
                "the order. Make it depend on its argument alone."
            )
        return np.array(costs)

    def _cost_of(self, measures: list[Any]) -> float:
        if not measures:
            return 0.0
        are_numbers = all(type(measure) in (int, float) for measure in measures)
        try:
            cost = self._cost(np.array(measures) if are_numbers else trees.fresh(measures))
        except Exception as error:
            raise PipelineError(
                f"{self._info.label}'s balance= failed on a row that has the measures "
                f"{measures!r:.80}: {error!r}"
            ) from error
        number = cost.item() if getattr(cost, "shape", None) == () else cost
        if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
            raise self._info.refuse(
                f"needs balance= to give one number from 0 up for a row, not {cost!r:.60}. Add "
                "up the costs of the row's samples."
            )
        return float(number)


def balanced(costs: Array, microbatches: int = 1) -> Array:
    """For each place, the row to put there.

    Rows of like cost share a microbatch, so that the costliest rows run at the same time.
    """
    costliest_first = np.argsort(-costs, kind="stable")
    return np.concatenate([_paired(own, costs) for own in np.split(costliest_first, microbatches)])


def _paired(rows: Array, costs: Array) -> Array:
    """`rows`, which come costliest first, in an order that is balanced at every power of two."""
    most_shards = len(rows) & -len(rows)
    # First the rows of each of the smallest shards. In each round, the cheapest picks first.
    rounds = rows.reshape(-1, most_shards)
    shards = np.empty((most_shards, len(rounds)), np.int64)
    totals = np.zeros(most_shards)
    for number, dealt in enumerate(rounds):
        cheapest_first = np.argsort(totals, kind="stable")
        shards[cheapest_first, number] = dealt
        totals[cheapest_first] += costs[dealt]
    # Then the costliest shard joins the cheapest, and so on, until one is left.
    while len(shards) > 1:
        ranked = np.argsort(-totals, kind="stable")
        costly, cheap = np.split(ranked, 2)
        shards = np.concatenate([shards[costly], shards[cheap[::-1]]], axis=1)
        totals = totals[costly] + totals[cheap[::-1]]
    return shards.ravel()

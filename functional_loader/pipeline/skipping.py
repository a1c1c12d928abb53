"""The node behind `exclude(skip=True)`, which passes over the excluded records as it plans.

It stands where samples are taken for a batch or by a mix, downstream of all windows. Its cursor is
the upstream node's, so it counts the positions that were passed over too, and it keeps nothing in
the carry. That is why a state fits any list of records.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.order.orders import Repeated
from functional_loader.pipeline.indexed import IndexedNode, Zipped
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node, Read, Rows
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Task,
    total,
)
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.record_sets import Excluded
from functional_loader.pipeline.routers.router import Router
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.windows.window_node import Taken, WindowNode

_LONGEST_LOOK = 2**16
"""The most positions that are examined at a time."""
_LEAST_PATIENCE, _PATIENCE_PER_RECORD = 2**18, 64
"""An endless stream that has nothing else to give is given up after so many positions."""


class Kept(NamedTuple):
    """The detail of a span: some rows of the upstream node's spans."""

    spans: list[Span]
    rows: Array
    passed: int
    """The upstream positions that the span uses up."""


@dataclass(eq=False, repr=False)
class SkippingNode(Node):
    """The samples of `upstream` that hold no excluded record, in their order."""

    upstream: Node
    excluded: Excluded

    def __post_init__(self) -> None:
        self.endless, self.uneven = self.upstream.endless, self.upstream.uneven
        # Looking further than needed would compute windows, and raise their errors too early.
        self._looks_ahead = not any(isinstance(each, WindowNode) for each in self.members())

    def inputs(self) -> Sequence[Node]:
        return [self.upstream]

    @cached_property
    def has_columns(self) -> bool:
        return self.upstream.has_columns

    def why_empty(self) -> str:
        if not self.excluded:
            return self.upstream.why_empty()
        return "exclude(skip=True) passes over all its records"

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        return self.upstream.admit(carry, cursor, adopt)

    def restart(self, carry: Entries) -> None:
        self.upstream.restart(carry)

    def passed(self, spans: list[Span[Kept]]) -> int:
        return sum(span.detail.passed for span in spans)

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[Kept]]]:
        spans: list[Span] = []
        rows: list[Array] = []
        passed = held = in_vain = 0
        wanted = look = count
        while wanted:
            trial = replace(context, carry=dict(context.carry)) if look > wanted else context
            found = yield from self.upstream.take(trial, epoch, cursor + passed, look)
            own = np.flatnonzero(~self._is_excluded(self.upstream, context.seed, found))[:wanted]
            if len(own) == wanted:
                look = int(own[-1]) + 1
            if trial is not context:
                found = yield from self.upstream.take(context, epoch, cursor + passed, look)
            size = total(found)
            passed += self.upstream.passed(found)
            wanted -= len(own)
            in_vain = 0 if len(own) else in_vain + size
            if len(own):
                spans += found
                rows.append(own + held)
                held += size
            if size < look:
                break
            self._check_patience(in_vain)
            # Enough for twice as many as are wanted, at the rate that has been seen.
            likely = 2 * wanted * passed // max(count - wanted, count // 16, 1)
            look = max(wanted, min(likely, _LONGEST_LOOK)) if self._looks_ahead else wanted
        if not spans:
            return []
        return [Span(epoch, cursor, count - wanted, Kept(spans, np.concatenate(rows), passed))]

    def _check_patience(self, in_vain: int) -> None:
        if self.endless and in_vain > _LEAST_PATIENCE + _PATIENCE_PER_RECORD * len(self.excluded):
            raise PipelineError(
                f"Giving up after {in_vain:,} samples in a row: {self.why_empty()}. Exclude fewer "
                "records, or give the other parts of the mix more weight."
            )

    def _is_excluded(self, node: Node, seed: int, spans: list[Span]) -> Array:
        """For each row of these spans of `node`, whether it holds an excluded record."""
        found = [self._in_span(node, seed, span) for span in spans]
        return np.concatenate(found) if found else np.zeros(0, bool)

    def _in_span(self, node: Node, seed: int, span: Span) -> Array:
        if isinstance(node, IndexedNode):
            return self._in_indexed(node, seed, span)
        if isinstance(node, SkippingNode):
            return np.asarray(
                self._is_excluded(node.upstream, seed, span.detail.spans)[span.detail.rows]
            )
        if isinstance(node, Router):
            found = np.zeros(span.size, bool)
            owners = np.array(node.route(seed, span, range(span.size)).owners)
            for part, spans in node.spans_by_part(span).items():
                found[owners == part] = self._is_excluded(node.node_of(part), seed, spans)
            return found
        if isinstance(span.detail, Taken):
            return self._in_window(span)
        return np.zeros(span.size, bool)

    def _in_indexed(self, node: IndexedNode, seed: int, span: Span) -> Array:
        times = node.order._times if isinstance(node.order, Repeated) and not span.detail else 1
        if times == 1:
            return self._in_records(node, node.records(seed, span, range(span.size)))
        # Locating is most of a step's cost, so it is done once for all the copies of a record.
        early = span.start % times
        firsts = np.arange(span.start - early, span.start + span.size, times)
        found = self._in_records(node, node.locate(seed, span.epoch, firsts))
        return found.repeat(times)[early : early + span.size]

    def _in_records(self, node: IndexedNode, records: Array) -> Array:
        found = np.zeros(len(records), bool)
        for first, (reader, _) in zip(node.firsts, node.leaves, strict=False):
            is_own = (records >= first) & (records < first + reader.size)
            own = records[is_own] - first
            if isinstance(reader, SourceReader):
                found[is_own] = self.excluded.holds(reader.id, own)
            elif isinstance(reader, Zipped):
                for side in reader.parts:
                    found[is_own] |= self._in_records(side, side.locate(0, 0, own))
        return found

    def _in_window(self, span: Span[Taken]) -> Array:
        assert span.detail.summary and span.detail.summary.origins
        origins = span.detail.summary.origins.between(span.detail.offset, span.size)
        found = np.zeros(span.size, bool)
        for source in self.excluded.by_source.keys() & origins.sources.tolist():
            is_hit = (origins.sources == source) & self.excluded.holds(source, origins.indices)
            found[origins.outputs[is_hit] - span.detail.offset] = True
        return found

    def _needs(self, seed: int, span: Span[Kept], rows: Rows, results: Results) -> tuple[Task, ...]:
        return self.upstream.needs(seed, *_upstream_rows(span, rows), results)

    @cached_property
    def reads_ranges(self) -> bool:
        return self.upstream.reads_ranges

    def _reads(self, seed: int, span: Span[Kept], rows: Rows) -> Iterator[Read]:
        return self.upstream.reads(seed, *_upstream_rows(span, rows))

    def _load(self, span: Span[Kept], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self.upstream.load(*_upstream_rows(span, rows), load)

    def _gather(self, span: Span[Kept], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self.upstream.gather(*_upstream_rows(span, rows), load)

    def _survey(self, span: Span[Kept], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self.upstream.survey(*_upstream_rows(span, rows), load)


def _upstream_rows(span: Span[Kept], rows: Rows) -> tuple[list[Span], Rows]:
    return span.detail.spans, span.detail.rows[np.asarray(rows, np.int64)].tolist()

"""A short cut for the steps that cost least: a bare array source, in the middle of an epoch.

Such a step is one gather, and planning and loading it in full would take half as long again. It
gives what they would, and leaves anything else to them: an epoch's end, a new state, a failure.
"""

from typing import Any

from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.core.failures import FAILURES
from functional_loader.pipeline.core.plan import Span, Work
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.indexed.reader import are_collated
from functional_loader.pipeline.run.program import Program, Step
from functional_loader.sources.adapters.description import Description
from functional_loader.state import State


class Gathers:
    def __init__(self, program: Program, node: IndexedNode, arrays: Description) -> None:
        self._program, self._records, self._size = program, node.records, program.batches.size
        self._join, self._reads = arrays.join, [c.source.__getitems__ for c in arrays.leaves]
        self._rows = program.batches.own_rows([Span(0, 0, self._size, None)]).rows
        self._last_cursor = node.length - 2 * self._size

    @staticmethod
    def of(program: Program) -> "Gathers | None":
        batches, node = program.batches, program.batches.samples
        if program.observer or type(batches) is not BatchNode:
            return None
        if batches.collate or batches.ops or batches.remainder == "pad":
            return None
        if not isinstance(node, IndexedNode) or not node.arrays or node.lanes > 1:
            return None
        return Gathers(program, node, node.arrays)

    def step(self, state: State) -> tuple[Any, Step] | None:
        if state is not self._program.trusted or state.carry or state.cursor > self._last_cursor:
            return None
        span = Span(state.epoch, state.cursor, self._size, None)
        records = self._records(state.seed, span, self._rows)
        try:
            columns = [read(records) for read in self._reads]
        except FAILURES:
            return None
        if not are_collated(columns):
            self._last_cursor = -1  # Its records are text or objects, which need collating.
            return None
        after = self._program.state(state.seed, state.epoch, state.cursor + self._size, {})
        step = Step(state, after, state.epoch, len(self._rows), Work(state.seed, [span]), ())
        return self._join(iter(columns)), step

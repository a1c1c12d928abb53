"""A short cut for the steps that cost least: a bare array source, in the middle of an epoch.

Such a step is one gather, and planning and loading it in full would take half as long again. It
gives what they would, and leaves anything else to them: an epoch's end, a new state, a failure.
"""

from typing import Any

from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.core.load import FAILURES
from functional_loader.pipeline.core.plan import Span
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.indexed.reader import SourceReader, stacked
from functional_loader.pipeline.run.program import Program, Step
from functional_loader.state import State


class Gathers:
    def __init__(self, program: Program, stream: IndexedNode, origin: SourceReader) -> None:
        self._program, self._records = program, stream.records
        self._read, self._size = origin.source.__getitems__, program.batches.size
        self._rows = program.batches.layout([Span(0, 0, self._size)]).rows
        self._last_cursor = stream.length - 2 * self._size

    @staticmethod
    def of(program: Program) -> "Gathers | None":
        batches, stream = program.batches, program.batches.stream
        if type(program) is not Program or program.timed or type(batches) is not BatchNode:
            return None
        if batches.collate or batches.ops or batches.remainder == "pad":
            return None
        if not isinstance(stream, IndexedNode) or not stream.is_bare or stream.lanes > 1:
            return None
        origin = stream.leaves[0].reader
        return (
            Gathers(program, stream, origin)
            if type(origin) is SourceReader and origin.gathers
            else None
        )

    def step(self, state: State) -> tuple[Any, Step] | None:
        if state is not self._program.trusted or state.carry or state.cursor > self._last_cursor:
            return None
        span = Span(state.epoch, state.cursor, self._size)
        try:
            batch = stacked(self._read(self._records(state.seed, span, self._rows)))
        except FAILURES:
            return None
        if batch is None:
            self._last_cursor = -1  # Its records are text or objects, which need collating.
            return None
        after = self._program.state(state.seed, state.epoch, state.cursor + self._size, {})
        return batch, Step(state, after, state.epoch, len(self._rows), (state.seed, [span]), ())

"""`find`: the reverse of `explain`. It lists the steps and rows in which some records come.

Where no stage depends on the data, each order is inverted to give the records' positions, and the
steps that hold those positions are found by bisection with `skip`. Otherwise every step is planned
in turn. Either way a result is read from `explain`, so the two always agree.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from functional_loader._util.arguments import is_integer
from functional_loader._util.hashing import epoch_key
from functional_loader._util.text import table
from functional_loader.errors import PipelineError
from functional_loader.order.growth import deliveries_in
from functional_loader.order.inverse import positions_of
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.explain import surveyed
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.node import Jumps, every_node
from functional_loader.pipeline.places import NodePlace, source_places
from functional_loader.pipeline.plan import Entries
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.sample import Address
from functional_loader.pipeline.stages.exclude import Exclude, excluded_by
from functional_loader.state import State

Visits: TypeAlias = list[tuple[int, int]]
"""The epochs and positions at which an indexed node gives a wanted record, in order."""


class Found(NamedTuple):
    """A record in a row of a batch. Step 0 is the one that the searched state gives."""

    row: int
    source: str
    index: int  # type: ignore[assignment]
    name: str | None
    step: int


class Findings(tuple[Found, ...]):
    """A tuple of what was found, by step and row, that prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        lines = [("step", "row", "source", "record", "name")]
        for row, source, index, name, step in self:
            lines.append((str(step), str(row), source, str(index), name or ""))
        return table(lines, ">><><")


def find(
    program: Program, inline: Inline, records: Iterable[Any], state: State, steps: int
) -> Findings:
    """Where the records come in the `steps` steps from `state`."""
    program = program.for_state(state)
    wanted = _addresses(program, records)
    search = _Search(program, inline, wanted)
    state = search.skip(state, 0)
    if search.can_bisect:
        return Findings(search.by_bisection(state, steps))
    return Findings(search.by_replay(state, steps))


def _addresses(program: Program, records: Iterable[Any]) -> set[Address]:
    """The addresses of `find`'s records. Where there is one source, a number is enough."""
    members = program.members.values()
    titles = {member.title or "source" for member in members if member.title is not None}
    listed = (
        records if isinstance(records, Iterable) and not isinstance(records, str) else [records]
    )
    if len(titles) == 1 and not isinstance(listed, Mapping):
        listed = [(*titles, each) if is_integer(each, 0) else each for each in listed]
    try:
        named = excluded_by({":0": Exclude.of(listed, False, members, None)}, members)
    except PipelineError as error:
        raise PipelineError(f"find takes records as exclude does. {error}") from None
    return {(id, n) for id, (own,) in named.by_source.items() for n in own.numbers().tolist()}


class _Search:
    def __init__(self, program: Program, inline: Inline, wanted: set[Address]) -> None:
        self._program, self._inline, self._wanted = program, inline, wanted

    @property
    def can_bisect(self) -> bool:
        """Whether `skip` is arithmetic, and the wanted records stand in indexed nodes' orders."""
        nodes = list(every_node(self._program.batches.samples))
        leaves = [leaf for node in nodes if isinstance(node, IndexedNode) for leaf in node.leaves]
        # The records of a zip's sides, and those that `attach` draws, have no place in any of them.
        placed = {leaf.reader.id for leaf in leaves if isinstance(leaf.reader, SourceReader)}
        are_placed = all(source in placed for source, _ in self._wanted)
        known = IndexedNode | MixNode | BatchNode
        return are_placed and all(isinstance(n, known) and isinstance(n, Jumps) for n in nodes)

    def skip(self, state: State, steps: int) -> State:
        return self._inline.drive(self._program.skip(state, steps, self._inline.cache))

    def by_replay(self, state: State, steps: int, first: int = 0) -> Iterator[Found]:
        """Plans each step. `first` is the number of the step from `state`."""
        for step in range(first, first + steps):
            rows, state = surveyed(self._program, self._inline, state)
            for row, (sample, valid) in enumerate(rows):
                for address in sample.records if valid else ():
                    if address in self._wanted:
                        source, index, name = self._program.record(address)
                        yield Found(row, source or "source", index, name, step)

    def by_bisection(self, state: State, steps: int) -> Iterator[Found]:
        end = self.skip(state, steps)
        carry = dict(state.carry)
        visits = [
            self._visits(state.seed, start, stop, carry)
            for start, stop in zip(self._places(state), self._places(end), strict=True)
        ]
        return self._between(state, end, range(steps), visits)

    def _between(
        self, state: State, end: State, steps: range, visits: list[Visits]
    ) -> Iterator[Found]:
        """What is found in `steps`, which lead from `state` to `end`."""
        places = zip(visits, self._places(state), self._places(end), strict=True)
        count = sum(
            bisect_left(own, stop[1:]) - bisect_left(own, start[1:]) for own, start, stop in places
        )
        if not count:
            return
        if len(steps) <= count:
            yield from self.by_replay(state, len(steps), steps.start)
            return
        half = len(steps) // 2
        middle = self.skip(state, half)
        yield from self._between(state, middle, steps[:half], visits)
        yield from self._between(middle, end, steps[half:], visits)

    def _places(self, state: State) -> list[NodePlace]:
        trunk = NodePlace(self._program.batches.samples, state.epoch, state.cursor)
        return list(source_places(trunk, dict(state.carry)))

    def _visits(self, seed: int, start: NodePlace, stop: NodePlace, carry: Entries) -> Visits:
        node = start.node
        assert isinstance(node, IndexedNode)
        numbers = [
            first + index
            for (reader, _), first in zip(node.leaves, node.firsts, strict=False)
            for source, index in self._wanted
            if isinstance(reader, SourceReader) and reader.id == source
        ]
        visits: Visits = []
        for epoch in range(start.epoch, stop.epoch + 1) if numbers else ():
            order = node.in_epoch(epoch, deliveries_in(carry, node.grown, epoch)).order
            positions = positions_of(order, epoch_key(seed, epoch), np.array(numbers))
            visits += [(epoch, position) for position in sorted(positions.tolist())]
        return visits

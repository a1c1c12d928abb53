"""`explain`: lists the records in the batch that a state gives, without loading the batch."""

from collections.abc import Iterator
from typing import NamedTuple

from functional_loader._util.text import table
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.sample import Sample
from functional_loader.state import State


class Placed(NamedTuple):
    """A record in a row of the batch. `valid` is false for filler and for an excluded record."""

    row: int
    source: str
    index: int  # type: ignore[assignment]
    name: str | None
    valid: bool


class Explanation(tuple[Placed, ...]):
    """A tuple of records in row order that prints as a table. A packed row has several."""

    __slots__ = ()

    def __repr__(self) -> str:
        lines = [("row", "source", "record", "name")]
        for number, (row, source, index, name, valid) in enumerate(self):
            first = not number or self[number - 1].row != row
            label = (name or "") + ("" if valid else " (filler)")
            lines.append((str(row) if first else "", source, str(index), label.strip(" ")))
        return table(lines, "><><")


def surveyed(
    program: Program, inline: Inline, state: State
) -> tuple[Iterator[tuple[Sample, bool]], State]:
    """The rows of the step from `state`, as `Program.survey` gives them, and the next state."""
    step = inline.drive(program.plan(state, inline.cache))
    # Planning has run every task that decides where records go. The tasks that it left undone
    # only read data, which a survey does not need.
    entries = inline.cache.claim(step.needs)
    inputs = {entry.task.key: entry.result for entry in entries if entry.done}
    return program.survey(step.work, inputs), step.after


def explain(program: Program, inline: Inline, state: State) -> Explanation:
    """The records of the step from `state`. `inline` runs any windows that decide them."""
    rows, _ = surveyed(program, inline, state)
    placed = []
    for row, (sample, valid) in enumerate(rows):
        for source, index, name in map(program.record, sample.records):
            placed.append(Placed(row, source or "source", index, name, valid))
    return Explanation(placed)

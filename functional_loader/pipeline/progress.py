"""How far each part has come, from a state alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from functional_loader._util.text import table
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.node import SampleNode, every_node
from functional_loader.pipeline.plan import Entries
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.routers.router import CyclingPart
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.state import State


class PartProgress(NamedTuple):
    """Counts since `init`. `None` where the state cannot tell."""

    samples: int | None
    epochs: float
    """With a fraction where an epoch's length is known."""
    tokens: int | None
    """Those in a packed part's rows, padding aside."""


class Progress(dict[str, PartProgress]):
    """By part, with `""` for the whole pipeline. It prints as a table."""

    def __repr__(self) -> str:
        def shown(count: int | None) -> str:
            return "-" if count is None else f"{count:,}"

        lines = [("part", "samples", "epochs", "tokens")]
        for name, (samples, epochs, tokens) in self.items():
            lines.append((name or "(all)", shown(samples), f"{epochs:,.2f}", shown(tokens)))
        return table(lines, "<>>>")


def progress(program: Program, state: State) -> Progress:
    program.check(state)
    node, carry = program.batches.samples, dict(state.carry)
    starts = [(node, state.epoch, state.cursor)]
    if isinstance(node, LanesNode):  # All those that the state has, which a merged one may exceed.
        lanes = replace(node, own=[n for n in range(node.count) if f"@{n}" in carry] or node.own)
        starts = [_start(part, carry) for part in lanes.parts.values()]
    found: dict[str, list[PartProgress]] = {}
    for start in starts:
        for name, counts in _parts("", *start, carry):
            found.setdefault(name, []).append(counts)
    return Progress({name: _joined(lanes) for name, lanes in found.items()})


def _start(part: CyclingPart, carry: Entries) -> tuple[SampleNode, int, int]:
    _, epoch, cursor, _ = carry.get(part.key, (0, 0, 0, 0))
    return part.node, epoch, cursor


def _parts(
    name: str, node: SampleNode, epoch: int, cursor: int, carry: Entries
) -> Iterator[tuple[str, PartProgress]]:
    while isinstance(node, BatchNode):  # Count the samples that have entered the batches.
        epoch, cursor = carry.get(node.entry_name, (0, 0))
        node = node.samples
    samples = epoch * (node.length or 0) + cursor if node.length or not epoch else None
    tokens = None
    if isinstance(node, WindowNode) and (note := node.note(carry)):
        samples, tokens = note.outputs, note.tokens if node.last.row_length else None
    yield name, PartProgress(samples, epoch + (cursor / node.length if node.length else 0), tokens)
    mix = next((above for above in every_node(node) if isinstance(above, MixNode)), None)
    for part in mix.parts if mix else ():
        yield from _parts(f"{name}/{part.name}".lstrip("/"), *_start(part, carry), carry)


def _joined(lanes: list[PartProgress]) -> PartProgress:
    samples, epochs, tokens = zip(*lanes, strict=True)
    totals = (None if None in counts else sum(counts) for counts in (samples, tokens))
    return PartProgress(next(totals), sum(epochs) / len(lanes), next(totals))

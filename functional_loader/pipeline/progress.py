"""`progress`: counts what each part of a pipeline has given, from a state alone."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from functional_loader._util.text import table
from functional_loader.order.growth import deliveries_in, lacked_note
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Entries
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.routers.once import OnceNode
from functional_loader.pipeline.routers.router import CyclingPart
from functional_loader.pipeline.skipping import SkippingNode
from functional_loader.pipeline.windows.mixed import Given, given_by
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.state import State


class PartProgress(NamedTuple):
    """Counts since `init`. `None` where the state cannot tell."""

    samples: int | None
    epochs: float
    """With a fraction where an epoch's length is known."""
    tokens: int | None
    """Those in packed rows, padding aside."""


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
    """The counts of the whole pipeline and of each part of its mixes, summed over the lanes."""
    program = program.for_state(state)
    program.check(state)
    node, carry = program.batches.samples, dict(state.carry)
    starts = [(node, state.epoch, state.cursor)]
    if isinstance(node, LanesNode):
        # A merged state has more lanes than this host reads, and all of them count.
        stored = [lane for lane in range(node.count) if f"@{lane}" in carry]
        lanes = replace(node, own=stored or node.own)
        starts = [_start(part, carry) for part in lanes.parts.values()]
    found: dict[str, list[PartProgress]] = {}
    for start in starts:
        for name, counts in _parts("", *start, carry):
            found.setdefault(name, []).append(counts)
    return Progress({name: _joined(lanes) for name, lanes in found.items()})


def _start(part: CyclingPart, carry: Entries) -> tuple[Node, int, int]:
    """The node that gives a part's samples, with its epoch and cursor."""
    _, epoch, cursor, _ = carry.get(part.key, (0, 0, 0, 0))
    return part.node, epoch, cursor


def _parts(
    name: str,
    node: Node,
    epoch: int,
    cursor: int,
    carry: Entries,
    given: Given | None = None,
    is_packed: bool = False,
) -> Iterator[tuple[str, PartProgress]]:
    """The counts of `node`, and then those of the parts of any mix upstream of it.

    `given` is what `node` has given through windows that are cut from its mix, and
    `is_packed` says that those make packed rows.
    """
    while isinstance(node, BatchNode):  # Count the samples that have entered the batches.
        epoch, cursor = carry.get(node.entry_name, (0, 0))
        node = node.samples
    node = node.upstream if isinstance(node, SkippingNode) else node
    in_window = given.samples if given else 0
    cursor += in_window
    samples: int | None = None
    tokens, epochs = None, float(epoch)
    if node.length:
        samples = _samples_before(node, epoch, carry) + cursor
        epochs = _epochs(node, epoch, cursor, carry)
    elif not epoch:
        samples = cursor
    if node.counts_groups:
        samples = None
    note = node.note(carry) if isinstance(node, WindowNode) else None
    if isinstance(node, WindowNode) and note:
        samples = note.outputs + in_window
        tokens = note.tokens if node.last.row_length else None
    if given and is_packed:
        tokens = given.tokens
    parts = []
    for mix in _nearest_mixes(node):
        for part in mix.parts:
            title = f"{name}/{part.name}" if name else part.name
            own, in_rows = given_by(part, carry), is_packed or mix.is_packed
            parts.append(list(_parts(title, *_start(part, carry), carry, own, in_rows)))
    of_parts = [found[0][1] for found in parts] if isinstance(node, MixNode) else []
    if tokens is None and of_parts:
        tokens = _total(tuple(part.tokens for part in of_parts))
    if node.gives_batches:  # Its cursor counts batches, so only a mix's parts know their samples.
        samples = _total(tuple(part.samples for part in of_parts)) if of_parts else None
    yield name, PartProgress(samples, epochs, tokens)
    yield from chain(*parts)


def _nearest_mixes(node: Node) -> list[MixNode]:
    """`node` or else the first mix on each way upstream from it. A concat may have several."""
    if isinstance(node, MixNode):
        return [node]
    return [mix for upstream in node.inputs() for mix in _nearest_mixes(upstream)]


def _shorter_epochs(node: Node, epoch: int, carry: Entries) -> list[int]:
    """The length of each epoch from `epoch` on that lacks records which a later one will have."""
    if not isinstance(node, IndexedNode):
        return []
    deliveries = deliveries_in(carry, node.grown, epoch)
    latest = max((delivery.epoch for delivery in deliveries), default=epoch)
    return [node.in_epoch(each, deliveries).length for each in range(epoch, latest)]


def _samples_before(node: Node, epoch: int, carry: Entries) -> int:
    """The samples in the epochs before `epoch`, which were shorter if the data has grown since."""
    assert node.length
    if isinstance(node, OnceNode):
        return sum(_samples_before(part.node, epoch, carry) for part in node.parts)
    lacked = sum(carry.get(lacked_note(node.grown), ())) if node.grown else 0
    # The note also counts epochs that have not ended yet.
    lacked -= sum(node.length - length for length in _shorter_epochs(node, epoch, carry))
    return epoch * node.length - max(lacked, 0)


def _epochs(node: Node, epoch: int, cursor: int, carry: Entries) -> float:
    """The place in epochs. With an open window's samples, `cursor` may lie past its epoch's end."""
    assert node.length
    for length in _shorter_epochs(node, epoch, carry):
        if cursor < length:
            return epoch + cursor / length
        epoch, cursor = epoch + 1, cursor - length
    return epoch + cursor / node.length


def _joined(lanes: list[PartProgress]) -> PartProgress:
    """One part's counts in all lanes: the sums of samples and tokens, and the mean epoch."""
    samples, epochs, tokens = zip(*lanes, strict=True)
    return PartProgress(_total(samples), sum(epochs) / len(lanes), _total(tokens))


def _total(counts: tuple[Any, ...]) -> int | None:
    return None if None in counts else sum(counts)

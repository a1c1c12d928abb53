"""Carries a state over to data that has grown, so that every record still comes once an epoch.

The open windows must keep their contents. So the new records join from each source's *frontier*:
the place that it has reached once all open windows have been planned. That is found with the nodes
of the earlier pipeline, and is written to the carry as a `Delivery`.

Lanes divide one order among them, so all must take the new records into the same epoch. That is
the latest one that any of them has reached.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from functional_loader.errors import PipelineError
from functional_loader.order.growth import (
    Delivery,
    deliveries_in,
    lacked_note,
    unshuffled_size,
    write_deliveries,
)
from functional_loader.pipeline.data_checks import SIZES, is_data_note, is_file_sizes_note
from functional_loader.pipeline.earlier import Earlier
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.node import Node, every_node, has_other_data, has_other_ordering
from functional_loader.pipeline.places import NodePlace, source_places, upstream_places
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    summary_of,
)
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.site import part_scope, without_lane
from functional_loader.pipeline.stages.base import without
from functional_loader.pipeline.stages.batch import ShardRows
from functional_loader.pipeline.streams import StreamFeed
from functional_loader.pipeline.windows.feeds import RangeFeed, WindowInput
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.state import State

_COMPARED = 1024
"""At so many positions, the old records must be found where the earlier order had them."""

_NO_NOTES = (
    "If data was only added, this state is too old to say how much there was. Pass it through the "
    "adopt of the pipeline with the old data first."
)
_UNFIT_ORDER = (
    "New records cannot join an epoch downstream of sample, of a concat of shuffled parts, of a "
    "slice or a partition of a shuffle, or of a group by an array. Adopt where an epoch begins."
)


class TakenIn(NamedTuple):
    state: State
    reasons: list[str]
    """Why other data that differs is not simply the old with more at its end."""
    costs: list[str]
    """What is not exact even where an epoch begins."""


class _NotExact(Exception):
    """Its message is a sentence that says why the new data cannot join exactly."""


class _Frontier(NamedTuple):
    """How far a source has come with all open windows, and the carry that goes with that."""

    place: NodePlace
    carry: Entries


def take_in_new_data(program: Program, state: State) -> TakenIn:
    """Gives the state the deliveries and the fingerprints of the data that has grown."""
    carry = dict(state.carry)
    if SIZES not in carry:
        is_other_data = state.fingerprint and has_other_data(state.fingerprint, program.fingerprint)
        return TakenIn(state, [_NO_NOTES] if is_other_data else [], [])
    earlier = Earlier(program.stages, carry)
    reasons = list(filter(None, earlier.obstacles.values()))
    scopes = set(map(part_scope, earlier.grown)) - earlier.obstacles.keys()
    unchanged = TakenIn(state, reasons, earlier.leaks)
    if not scopes:
        return unchanged
    try:
        old = Program(without(earlier.stages, ShardRows)).with_choices(program.choices)
    except PipelineError:
        return unchanged  # A stage, such as `sample`, has an argument for each record.
    try:
        return unchanged._replace(state=_grow(program, old, state, scopes))
    except _NotExact as why:
        return unchanged._replace(reasons=[*reasons, str(why)])


def _grow(program: Program, old: Program, state: State, scopes: set[str]) -> State:
    """Takes in the new data of those of the `scopes` whose ordering is otherwise the same."""
    carry, old_state, new_state = dict(state.carry), old.adopt(state), program.adopt(state)
    _check_all_lanes(old, state)
    old_carry, new_carry = dict(old_state.carry), dict(new_state.carry)
    parts = [name for name in new_carry if name in carry and _is_part(name)]
    stored = {name: carry[name][0] for name in parts} | {"": state.fingerprint}
    earlier = {name: old_carry[name][0] for name in parts} | {"": old_state.fingerprint}
    reordered = (name for name in stored if has_other_ordering(stored[name], earlier[name]))
    scopes = scopes - set(map(without_lane, reordered))
    # A mix that is shuffled downstream has its parts' blocks in its own fingerprint.
    fitting = {n for n in stored if without_lane(n) in scopes or stored[n] == earlier[n]}
    for name in fitting - {""}:
        carry[name] = new_carry[name][0], *carry[name][1:]
    for name, note in new_carry.items():
        is_about_files = is_data_note(name) or is_file_sizes_note(name)
        if is_about_files and _scope_of(name) in scopes:
            carry[name] = note
    nodes = {n.grown: n for n in every_node(program.node) if _scope_of(n.grown) in scopes}
    nodes.pop("", None)
    if _sources(old) - _sources(program):
        raise _NotExact("The new part of concat has no index, and the old ones have one.")
    _deliver(old, old_state, nodes, carry)
    fingerprint = program.fingerprint if "" in fitting else state.fingerprint
    return replace(state, carry=tuple(sorted(carry.items())), fingerprint=fingerprint)


def _sources(program: Program) -> set[str]:
    return {without_lane(node.grown) for node in every_node(program.node)} - {""}


def _is_part(entry: str) -> bool:
    """Whether this entry of the carry is the place of a mix's part."""
    return "/" in entry and ":" not in entry


def _scope_of(entry: str) -> str:
    """The trunk or the mix's part that an entry of the carry belongs to, in whichever lane."""
    branch = entry.removeprefix("~").rpartition(":")[0]
    return part_scope(without_lane(branch))


def _check_all_lanes(old: Program, state: State) -> None:
    lanes, carry = old.batches.samples, dict(state.carry)
    if not isinstance(lanes, LanesNode) or not state.cursor:
        return
    if any(part.key not in carry for part in lanes.parts.values()):
        raise _NotExact(
            "All lanes must agree on the epoch that new records join, and this state has only one "
            "host's. Adopt fl.State.merge of all the hosts' states."
        )


def _deliver(old: Program, state: State, nodes: dict[str, Node], carry: Entries) -> None:
    """Adds to `carry` a delivery for each of these nodes that has grown. `state` fits `old`."""
    inline = Inline(old)
    inline.cache.plan_with(old.choices)
    trunk = NodePlace(old.batches.samples, state.epoch, state.cursor)
    frontiers = {
        frontier.place.node.grown: frontier
        for frontier in _frontiers(trunk, dict(state.carry), state.seed, inline)
    }
    starts: dict[str, list[NodePlace]] = defaultdict(list)
    ends: dict[str, list[NodePlace]] = defaultdict(list)
    for place in source_places(trunk, dict(state.carry)):
        starts[without_lane(place.node.grown)].append(place)
    for name, frontier in frontiers.items():
        ends[without_lane(name)].append(frontier.place)

    for old_node in every_node(old.node):
        name, source = old_node.grown, without_lane(old_node.grown)
        if name not in nodes or _is_unchanged(old_node, nodes[name]):
            continue
        epoch = max((place.epoch for place in ends[source]), default=state.epoch)
        places = starts[source] + ends[source] or [trunk]
        if isinstance(old_node, WindowNode):
            _add_slots(nodes[name], carry)
        else:
            _note_lacked(old_node, nodes[name], epoch, carry)
        if all(place[1:] == (epoch, 0) for place in places):
            continue  # Its epoch has not begun, so the new order will do as it is.
        if name not in frontiers:
            raise _NotExact(_UNFIT_ORDER)
        delivery = _delivery(frontiers[name], nodes[name], epoch, state.seed, inline)
        write_deliveries(carry, name, (*deliveries_in(carry, name), delivery))


def _note_lacked(old: Node, new: Node, epoch: int, carry: Entries) -> None:
    """Notes for `progress` that the epochs before `epoch` lack the new records."""
    if isinstance(old, IndexedNode) and isinstance(new, IndexedNode):
        lacked = epoch * (new.length - old.length)
        if lacked > 0:
            name = lacked_note(new.grown)
            carry[name] = (sum(carry.get(name, ())) + lacked,)


def _is_unchanged(old: Node, new: Node) -> bool:
    """Whether an indexed node or a stream is sure to give the same records as before."""
    if isinstance(old, IndexedNode) and isinstance(new, IndexedNode):
        size = unshuffled_size(old.order)
        return size is not None and size == unshuffled_size(new.order)
    if isinstance(old, IndexedNode) or isinstance(new, IndexedNode):
        return False
    return len(_feed(old).parts.inputs) == len(_feed(new).parts.inputs)


def _feed(node: Node) -> StreamFeed:
    assert isinstance(node, WindowNode) and isinstance(node.feed, StreamFeed)
    return node.feed


def _add_slots(node: Node, carry: Entries) -> None:
    """A stream with more parts may have more of them open at once."""
    feed = _feed(node)
    place = carry.get(feed.entry_name, ())
    carry[feed.entry_name] = place + feed.first_place[len(place) :]


def _open_window(
    node: WindowNode, carry: Entries, seed: int, epoch: int, inline: Inline
) -> WindowInput | None:
    context = PlanContext(seed, dict(carry), inline.cache, strict=False)
    return inline.drive(node.feed.open(context, epoch, node.open_spec(carry), True))


def _frontiers(place: NodePlace, carry: Entries, seed: int, inline: Inline) -> Iterator[_Frontier]:
    node, epoch, _ = place
    if isinstance(node, WindowNode) and isinstance(node.feed, RangeFeed) and node.has_begun(carry):
        window = _open_window(node, carry, seed, epoch, inline)
        carry = carry | window.after if window else carry
    upstream = upstream_places(place, carry)
    if not upstream and node.grown:
        yield _Frontier(place, carry)
    for each in upstream:
        yield from _frontiers(each, carry, seed, inline)


def _delivery(frontier: _Frontier, new: Node, epoch: int, seed: int, inline: Inline) -> Delivery:
    """The delivery that joins `epoch`, which is the frontier's own or a later one."""
    (node, own_epoch, cursor), carry = frontier
    if isinstance(node, IndexedNode):
        assert isinstance(new, IndexedNode)
        return Delivery(epoch, cursor if own_epoch == epoch else 0, _old_size(node, new, seed))
    assert isinstance(node, WindowNode)
    feed = _feed(node)
    if own_epoch < epoch:
        return Delivery(epoch, 0, len(feed.parts.inputs))
    place = carry[feed.entry_name]
    if node.has_begun(carry):
        window = _open_window(node, carry, seed, epoch, inline)
        place = inline.drive(summary_of(window.args, inline.cache)).place if window else place
    number, _, opened, *_ = place
    return Delivery(epoch, opened, len(feed.parts.inputs), number)


def _old_size(old: IndexedNode, new: IndexedNode, seed: int) -> int:
    """The old node's size, once it is clear that the new node can give its order."""
    size, new_size = unshuffled_size(old.order), unshuffled_size(new.order)
    if size is None or new_size is None or not 0 < size < new_size:
        raise _NotExact(_UNFIT_ORDER)
    stand_in = new.in_epoch(0, (Delivery(1, 0, size),))
    positions = np.arange(0, old.length, -(-old.length // _COMPARED))
    if not np.array_equal(old.locate(seed, 0, positions), stand_in.locate(seed, 0, positions)):
        raise _NotExact("The new records change the order of the old ones.")
    return size

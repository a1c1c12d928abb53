"""Makes a state fit a pipeline that has changed, and works out what that may cost."""

import re
from dataclasses import replace
from typing import NamedTuple

from functional_loader.errors import LoaderError, StateMismatch
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.node import every_node, has_other_data
from functional_loader.pipeline.plan import Entries
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.routers.router import PartPlace
from functional_loader.pipeline.site import branch_of
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.state import State

_LANE = re.compile(r"@\d+")


class _Change(NamedTuple):
    """A trunk, a lane or a mix's part whose fingerprint differs from the state's."""

    cursor: int
    other_data: bool


def adopt(program: Program, inline: Inline, state: State) -> tuple[State, list[str]]:
    """The state that fits, and a sentence for each way in which it is not exact."""
    fitted, carry, costs = program.adopt(state), dict(state.carry), list[str]()
    changes, ramps = _changes(state, fitted), set()
    windows = [n for n in every_node(program.node) if isinstance(n, WindowNode)]
    for node in (node for node in windows if node.id in carry):
        scope = branch_of(node.id)
        if (repeated := _change_row_length(node, carry, scope in changes)) is not None:
            ramps.add(scope)
            costs += [f"{_named(scope)} repeats {repeated} of its open window."] * bool(repeated)
    for scope, (cursor, other_data) in changes.items():
        if cursor and (other_data or scope not in ramps):
            costs.append(
                f"{_named(scope)} goes on at cursor {cursor:,} of another order, so up to that "
                "many samples of this epoch may be repeated, and as many lost."
            )
    if new := [
        n for n, _ in fitted.carry if state.cursor and _LANE.fullmatch(n) and n not in carry
    ]:
        costs.append(f"{len(new)} lanes begin afresh, and repeat all that they had given.")
    if not changes and (opened := sum(carry.get(node.id, (0,))[0] for node in windows)):
        try:
            inline.drive(program.plan(state, inline.cache))
        except StateMismatch:
            costs.append(
                f"Up to {opened:,} outputs of open windows may be repeated, and as many lost."
            )
        except LoaderError:
            pass  # The first step will raise it.
    return program.adopt(replace(state, carry=tuple(sorted(carry.items())))), costs


def _changes(state: State, fitted: State) -> dict[str, _Change]:
    """By what the names of their entries begin with."""
    changes, old = {}, dict(state.carry)
    trunk = (state.fingerprint or fitted.fingerprint, state.epoch, state.cursor, 0)
    for scope, now in [("", (fitted.fingerprint,)), *fitted.carry]:
        if not scope or (scope == branch_of(scope) and len(old.get(scope, ())) == len(trunk)):
            place = PartPlace(*old.get(scope, trunk))
            if _LANE.fullmatch(scope):
                place, now = place._replace(fingerprint=trunk[0]), (fitted.fingerprint,)
            if place.fingerprint != now[0]:
                changes[scope] = _Change(place.cursor, has_other_data(place.fingerprint, now[0]))
    if any(map(_LANE.fullmatch, changes)):
        del changes[""]
    return changes


def _named(scope: str) -> str:
    return f"The part {scope.lstrip('/')!r}" if scope else "The pipeline"


def _change_row_length(node: WindowNode, carry: Entries, changed: bool) -> str | None:
    """Moves the place in an open window of packed rows of another length, so that none is lost.

    Returns what is repeated, or `None` if the rows are as they were.
    """
    (offset,), note = carry[node.id], node.note(carry)
    resized = note.row_length != node.row_length if note else changed and offset
    if not node.row_length or not resized:
        return None
    if not offset:
        return ""
    last = node.last
    if note and note.row_length and isinstance(last, Grouping) and last.splits and not last.salts:
        rows, over = divmod(offset * note.row_length, node.row_length)
        carry[node.id] = (rows,)
        if rows and note.window != node.window:
            carry[node.resized] = (note.window,)
        return f"{over:,} tokens" if over else ""
    carry[node.id] = (0,)  # Which tokens have been given is not known, so all come again.
    return f"{offset:,} rows"

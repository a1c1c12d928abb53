"""`adopt`: makes a state fit a pipeline that has changed, and finds out whether that is exact.

A change is exact if no sample is repeated or lost by it. A new row length in `pack` is exact,
since the state records the rows that the open window has given, and what is left of that window is
packed again. So is data that has grown: see `growth.py`. For a change that is not exact, this
module gives a sentence that says what it costs.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from functional_loader.errors import LoaderError, PipelineError, StateMismatch
from functional_loader.pipeline.choosing import with_new_windows
from functional_loader.pipeline.data_checks import differ, is_data_note, is_file_sizes_note
from functional_loader.pipeline.growth import take_in_new_data
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.node import every_node, has_other_data
from functional_loader.pipeline.plan import Entries
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.routers.router import PartPlace
from functional_loader.pipeline.site import branch_of
from functional_loader.pipeline.stages.base import Stage, Stages
from functional_loader.pipeline.stages.pack import Pack
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.state import State, choices_in

_LANE = re.compile(r"@\d+")


class _Change(NamedTuple):
    """A trunk, a lane or a mix's part whose fingerprint differs from the state's."""

    cursor: int
    other_data: bool


def adopt(program: Program, inline: Inline, state: State) -> tuple[State, list[str]]:
    """The state that fits, and a sentence for each way in which it is not exact."""
    program = program.for_state(state)
    if state.fingerprint == program.with_choices(choices_in(state.carry)).fingerprint:
        state = replace(state, fingerprint=program.fingerprint)  # A new part's choices alter it.
    state, reasons, leaks = take_in_new_data(program, state)
    fitted, carry = program.adopt(state), dict(state.carry)
    changes = _changes(state, fitted)
    nodes = every_node(program.node)
    windows = [node for node in nodes if isinstance(node, WindowNode) and node.id in carry]
    repacked = [node for node in windows if _has_new_row_length(node, carry)]
    costs = _file_costs(state, fitted) + _lane_costs(state, fitted)
    if not changes:
        costs += _open_window_costs(program, inline, state, windows)
    elif not repacked or not _differs_only_in_row_length(program, state, repacked):
        costs += _order_costs(changes, windows, carry)
    for node in repacked:
        costs += _change_row_length(node, windows, carry)
    costs = leaks + reasons + costs if costs else leaks
    adopted = program.adopt(replace(state, carry=tuple(sorted(carry.items()))))
    return with_new_windows(program, state, adopted), costs


def _changes(state: State, fitted: State) -> dict[str, _Change]:
    """The changes by scope, which is what the names of their entries in the carry begin with."""
    stored = dict(state.carry)
    trunk = PartPlace(state.fingerprint or fitted.fingerprint, state.epoch, state.cursor, 0)
    compared = {"": (trunk, fitted.fingerprint)}
    for name, numbers in fitted.carry:
        if name != branch_of(name) or len(stored.get(name, ())) != len(trunk):
            continue
        place = PartPlace(*stored[name])
        if _LANE.fullmatch(name):
            # A lane is a copy of the trunk, and its cursor says more than the trunk's.
            compared.pop("", None)
            compared[name] = place._replace(fingerprint=trunk.fingerprint), fitted.fingerprint
        else:
            compared[name] = place, numbers[0]
    return {
        scope: _Change(place.cursor, has_other_data(place.fingerprint, fingerprint))
        for scope, (place, fingerprint) in compared.items()
        if place.fingerprint != fingerprint
    }


def _order_costs(
    changes: dict[str, _Change], windows: list[WindowNode], carry: Entries
) -> list[str]:
    """The costs of other data or another order. May move `carry` to the start of open windows."""
    # A state without notes does not say which row length it had, so that may be what changed.
    unknown = [node for node in windows if node.row_length and not node.note(carry)]
    costs = []
    for scope, (cursor, other_data) in changes.items():
        begun = [n for n in unknown if branch_of(n.id) == scope and n.has_begun(carry)]
        for node in begun:
            costs += _start_window_again(node, carry)
        if cursor and (other_data or not begun):
            costs.append(
                f"{_named(scope)} goes on at cursor {cursor:,} of another order, so up to that "
                "many samples of this epoch may be repeated, and as many lost."
            )
    return costs


def _lane_costs(state: State, fitted: State) -> list[str]:
    stored = dict(state.carry)
    new = [name for name, _ in fitted.carry if _LANE.fullmatch(name) and name not in stored]
    if not new or not state.cursor:
        return []
    return [f"{len(new)} lanes begin afresh, and repeat all that they had given."]


def _file_costs(state: State, fitted: State) -> list[str]:
    """The costs of files whose sizes or checksums differ from the state's notes of them."""
    stored = dict(state.carry)
    costs = []
    for name, note in fitted.carry:
        saved = stored.get(name, note)
        is_resized = is_file_sizes_note(name) and saved != note
        if is_resized or (is_data_note(name) and differ(saved, note)):
            scope = branch_of(name)
            cursor = PartPlace(*stored[scope]).cursor if scope in stored else state.cursor
            if cursor:
                costs.append(
                    f"{_named(scope)} reads files that have changed, so samples of this epoch may "
                    "be repeated or lost."
                )
    return list(dict.fromkeys(costs))


def _open_window_costs(
    program: Program, inline: Inline, state: State, windows: list[WindowNode]
) -> list[str]:
    """The cost of open windows that now have other outputs, as after an edit to a filter."""
    carry = dict(state.carry)
    given = sum(carry[node.id][0] for node in windows)
    if not given or _goes_on(program, inline, state):
        return []
    return [f"Up to {given:,} outputs of open windows may be repeated, and as many lost."]


def _goes_on(program: Program, inline: Inline, state: State) -> bool:
    """Whether `program` takes the state as it is. This computes the open windows."""
    try:
        if (state.seed, state.epoch, state.cursor) in program.vouched:
            program.check(state)
        else:
            inline.drive(program.plan(state, inline.cache))
    except StateMismatch:
        return False
    except LoaderError:
        pass  # The first step will raise it.
    return True


def _has_new_row_length(node: WindowNode, carry: Entries) -> bool:
    note = node.note(carry)
    return bool(note and note.row_length and node.row_length not in (0, note.row_length))


def _differs_only_in_row_length(program: Program, state: State, repacked: list[WindowNode]) -> bool:
    """Whether the state fits this pipeline once its packs have their old lengths back."""
    carry = dict(state.carry)
    old_packs: dict[Stage, Stage] = {}
    for node in repacked:
        step = [step for _, step in node.steps if step.row_length][-1]
        pack, note = program.stages_by_id[step.info.id], node.note(carry)
        assert isinstance(pack, Pack) and note
        if isinstance(pack.length, dict):
            return False
        window = note.window if pack.window else None
        old_packs[pack] = replace(pack, length=note.row_length, window=window)

    def with_old_packs(stages: Stages) -> Stages:
        return tuple(old_packs.get(stage) or stage.with_parts(with_old_packs) for stage in stages)

    try:
        old = Program(with_old_packs(program.stages)).with_choices(program.choices)
    except PipelineError:
        return False
    old.vouched = program.vouched
    return _goes_on(old, Inline(old), state)


def _named(scope: str) -> str:
    return f"The part {scope.lstrip('/')!r}" if scope else "The pipeline"


def _change_row_length(node: WindowNode, windows: list[WindowNode], carry: Entries) -> list[str]:
    """Moves the place in the open window so that no token is lost. Returns what that costs."""
    downstream = [other for other in windows if other is not node and node in every_node(other)]
    costs = [
        f"{_named(branch_of(other.id))} has an open window of rows of the old length, so up to "
        f"{carry[other.id][0]:,} of them may be repeated or lost."
        for other in downstream
        if other.has_begun(carry)
    ]
    if not node.has_begun(carry):
        return costs
    last, note = node.last, node.note(carry)
    if downstream or not last.row_length:  # A later stage has changed which rows were given.
        return costs + _start_window_again(node, carry)
    assert note and isinstance(last, Grouping)
    if last.separate_fields:  # The note has only the sum of the old lengths.
        return _start_window_again(node, carry)
    (given,), earlier = carry[node.id], carry.get(node.resized, ())[1:]
    rows, spare_tokens = divmod(given * note.row_length, node.row_length)
    if spare_tokens or last.salts or not last.fills_rows:
        # The tokens that were given are not simply the first rows of the new length.
        rows, earlier = 0, (*earlier, note.row_length, given) if given else earlier
    carry[node.id] = (rows,)
    if earlier or note.window != node.window:
        carry[node.resized] = note.window, *earlier
    else:
        carry.pop(node.resized, None)
    return []


def _start_window_again(node: WindowNode, carry: Entries) -> list[str]:
    """For when it is not known which tokens of the open window have been given."""
    (given,) = carry[node.id]
    carry[node.id] = (0,)
    carry.pop(node.resized, None)
    return [f"{_named(branch_of(node.id))} repeats {given:,} rows of its open window."]

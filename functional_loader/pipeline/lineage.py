"""Works out what a loader can keep when it switches from one pipeline to another.

The result of a task stays valid if all the stages that decide it are the same in both pipelines.
Two stages are the same if they are one object, or were made from the same arguments. A user's
object, such as a data set or a tokenizer, is the same only as itself, and is taken to be unchanged.
Where it is in doubt, the stages count as different, which costs time and changes no batch.
"""

import io
import pickle
from dataclasses import replace
from functools import cache, partial
from math import inf
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from functional_loader._util.pickling import SharedList
from functional_loader.pipeline.node import Member
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.site import leads_to, without_lane
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.exclude import Exclude
from functional_loader.pipeline.stages.mix import Mix
from functional_loader.pipeline.stages.ordering import First
from functional_loader.pipeline.stages.pack import Pack
from functional_loader.pipeline.streams import StreamFeed
from functional_loader.pipeline.windows.window_node import WindowNode

_LOCAL = frozenset(
    {"batch", "shard", "mix", "pack", "filter", "flat_map", "map_many", "note_filler"}
    | {"map", "random_map", "map_with_context", "attach_flags"}
)
"""The verbs of stages that change no task upstream of them, as `shuffle` may."""
_GLOBAL = frozenset({"on_error", "profile"})
"""The verbs of stages that change all tasks, wherever they stand."""

_PLAIN = (type(None), bool, int, float, complex, range, slice, CodeType, CellType)
_CONTAINERS = (str, bytes, tuple, list, dict, set, frozenset)
_MOST_ITEMS, _MOST_BYTES = 10_000, 4096
"""Larger containers and arrays are compared by identity, so that comparing stays cheap."""
_READERS = (
    "functional_loader.sources.",
    "functional_loader.caching.",
    "functional_loader.storage.",
)
_ADAPTERS = "functional_loader.sources.adapters."


class Handover(NamedTuple):
    """The members of a new program that can use the tasks of the previous one, by their ids."""

    kept: frozenset[Any]
    """Their tasks give the same results."""
    repacked: frozenset[Any]
    """Their windows hold the same documents, in rows of another length."""
    is_whole: bool
    """Whether that covers every window and stream."""
    has_same_code: bool
    """Whether the stages that run user code are the very same objects."""


class _Signature(NamedTuple):
    data: bytes
    held: list[Any]
    """The objects that `data` names by their addresses, which must stay theirs."""


class Lineage:
    """The programs of one loader. It notes what each stage is made of when it first meets it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._first: dict[Any, _Signature] = {}
        self._previous: dict[Any, _Signature] = {}
        self._known: dict[Any, _Signature] = {}
        self._sign_all(program)
        self._first = self._known

    def move_to(self, program: Program) -> Handover:
        """Makes `program` the present one, and says what it can keep of the last."""
        before = self._views()
        has_same_code = _with_user_code(program) == _with_user_code(self._program)
        self._program, self._previous, self._known = program, self._known, {}
        self._sign_all(program)
        now = self._views()
        alike = {id for id in now.keys() & before.keys() if now[id][0] == before[id][0]}
        kept = frozenset(id for id in alike if now[id][1] == before[id][1])
        repacked = frozenset(
            id for id in alike - kept if type(now[id][1]) is type(before[id][1]) is int
        )
        return Handover(kept, repacked, now.keys() == kept | repacked, has_same_code)

    def signature(self, stage: Stage) -> bytes | None:
        """Equal for stages that can replace each other. `None` if no other can replace this one."""
        if isinstance(stage, Pack | Exclude) or stage.parts(""):
            return None
        return self._signature(stage)

    def _sign_all(self, program: Program) -> None:
        for stage in program.stages_by_id.values():
            if not isinstance(stage, Exclude):
                self._signature(stage)

    def _signature(self, value: Any) -> bytes:
        """Of a stage or a function. A stage's leaves out what `_view` compares by itself."""
        found = self._known.get(value) or self._first.get(value) or self._previous.get(value)
        if found is None:
            found = self._known[value] = _Signature(b"%d" % id(value), [value])  # If it recurs.
            file = io.BytesIO()
            pickler = _Signer(file, self, value)
            try:
                pickler.dump(_bare(value) if isinstance(value, Stage) else value)
                found = _Signature(file.getvalue(), pickler.held)
            except Exception:
                pass  # A user's object may fail in any way. It is then the same only as itself.
        self._known[value] = found
        return found.data

    def _views(self) -> dict[Any, tuple[Any, Any]]:
        """For each member that has tasks: what decides their results, and its own row length."""
        program, view, views = self._program, cache(self._view), {}
        for member in program.members.values():
            if member.has_tasks:
                branch, last, pack = _extent(member, program)
                stage = program.stages_by_id.get(pack)
                views[member.id] = view(branch, last, pack), getattr(stage, "length", None)
        return views

    def _view(self, branch: str, last: float, own_pack: str) -> list[Any]:
        """All that decides the tasks that run the stages of `branch` up to number `last`."""
        program = self._program
        # A window's key holds the weights of the outermost mix, unless a slice is between the two.
        weights_count = any(isinstance(stage, First) for stage in program.stages)
        view: list[Any] = [program.needs_origins, program.observer]
        for at, stage in program.stages_by_id.items():
            own_branch, _, number = at.rpartition(":")
            is_later = own_branch == branch and int(number) > last
            is_upstream = leads_to(own_branch, branch) and not is_later
            reaches_upstream = leads_to(branch, own_branch) and stage.verb not in _LOCAL
            if isinstance(stage, Exclude):
                continue
            if is_upstream or reaches_upstream or stage.verb in _GLOBAL:
                view += own_branch, self._signature(stage)
            if is_upstream and isinstance(stage, Pack) and at != own_pack:
                view += stage.length, stage.window
            if is_upstream and isinstance(stage, Mix) and (own_branch or weights_count):
                view.append(stage.schedule)
        return view


def _with_user_code(program: Program) -> list[Stage]:
    return [stage for stage in program.stages_by_id.values() if stage.runs_user_code]


def _bare(stage: Stage) -> Stage:
    """The stage without its parts, a pack's sizes or a mix's weights."""
    stage = stage.with_parts(lambda _: ())
    if isinstance(stage, Mix):
        return replace(stage, schedule=(), tokens=None)
    return replace(stage, length=0, window=None) if isinstance(stage, Pack) else stage


def _extent(member: Member, program: Program) -> tuple[str, float, str]:
    """A member's branch, the last stage there that its tasks run, and its id if that is a pack."""
    if not isinstance(member, WindowNode):
        return member.info.branch, 0, ""  # type: ignore[attr-defined]
    branch = without_lane(member.id.rpartition(":")[0])
    if not member.steps or member.last.info.branch != branch:
        is_bare_stream = isinstance(member.feed, StreamFeed) and not member.steps
        return branch, 0 if is_bare_stream else inf, ""
    info = member.last.info
    return branch, info.number, info.id if isinstance(program.stages_by_id[info.id], Pack) else ""


class _Signer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles plain data, lambdas and the package's own objects. All else goes by its address."""

    def __init__(self, file: io.BytesIO, lineage: Lineage, subject: Any) -> None:
        super().__init__(file, 5)
        self._lineage, self._subject = lineage, subject
        self.held: list[Any] = []
        self._met = 0

    def persistent_id(self, value: Any) -> bytes | None:
        kind = type(value)
        self._met += 1
        if self._met > 4 * _MOST_ITEMS:
            raise pickle.PicklingError("It is too large to compare.")
        if value is self._subject or kind in _PLAIN or kind in (partial, MethodType):
            return None
        if kind in _CONTAINERS and len(value) <= _MOST_ITEMS:
            return None
        if kind is FunctionType and "<" in value.__qualname__:
            # A lambda or an inner function is made anew each time, so it goes by its contents.
            signature = self._lineage._signature(value)
            self.held.append(self._lineage._known[value])
            return signature
        home = kind.__module__
        is_reader = home.startswith(_READERS) and not home.startswith(_ADAPTERS)
        if home.startswith("functional_loader.") and not is_reader and kind is not SharedList:
            return None
        self.held.append(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            where = value.tobytes() if value.nbytes <= _MOST_BYTES else value.ctypes.data
            return repr((where, value.dtype, value.shape, value.strides)).encode()
        return b"%d" % id(value.items if kind is SharedList else value)


def hand_over(old: Program, new: Program, kept: frozenset[Any]) -> None:
    """Gives the kept streams of `new` the open readers that they have in `old`."""
    for variant in old.variants():
        streams = [
            m for m in variant.members.values() if isinstance(m, StreamFeed) and m.id in kept
        ]
        members = new.with_choices(variant.choices).members if streams else {}
        for stream in streams:
            successor = members[stream.id]
            assert isinstance(successor, StreamFeed)
            successor.take_over(stream)

"""Makes user code that draws from global or held generators exact, at almost no cost to other code.

The guarantee: every call of user code gives what it would give if all the generators within its
reach had been seeded from the sample's place, and afterwards they are as they were before. The
*global* generators are those of `random`, NumPy and torch. A *held* one is any other that a stage's
function or source refers to. A `draw` is the bytes, hashed from a sample's place, that seed them.

Seeding is slow, and changes nothing for a call that draws nothing. So it is left out until a stage
is known to draw. A *unit* is one step's load or one task. The generators are compared before and
after each unit. If one has moved, the unit is done again *carefully*: each call is seeded and
compared on its own, which shows who draws from what. From then on, that generator is seeded for
that stage. A stage's first call is careful too, so most stages that draw never repeat a unit.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

from functional_loader._util.generator_search import search
from functional_loader._util.generators import Generator, Snapshot, global_generators, seeded
from functional_loader.pipeline.failures import FAILURES
from functional_loader.pipeline.observer import Tally
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.v2_transforms import refusing_arrays

T = TypeVar("T")

Name: TypeAlias = str | int
"""A global generator's name, or a held generator's number within its stage."""

_CAREFUL_TRIES = 3
"""A careful try is repeated if it has imported a module, or has made a generator."""

_TRIES_OFF_THE_MAIN_THREAD = 3
"""How many plain tries come before a careful one. Off the main thread, it is more likely the
trainer that moved a generator, and seeding would disturb the trainer's own draws."""

_lock = threading.RLock()
"""Held during a seeded call, so that two threads that step inline do not seed at once."""


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class StageDraws:
    """What this process has learnt about one stage. It affects speed only, never a result."""

    def __init__(self, stage: Any) -> None:
        self.held, has_outside_code = search(stage)
        # Only code from outside this package draws from these generators.
        self.can_draw = has_outside_code or stage.uses_globals
        self.draws_from: set[Name] = set()
        """The generators that are seeded for each of its calls."""
        if stage.uses_globals:
            self.draws_from = {"random", "np.random", "torch"}
        self.was_called = False
        """Whether a call of it has returned."""
        self.is_settled = False
        """Whether it has been searched again after its first use."""

    def generators(self) -> dict[Name, Generator]:
        """All that it might draw from."""
        found: dict[Any, Generator] = dict(global_generators())
        found.update(enumerate(self.held))
        return found

    def settle(self, stage: Any) -> bool:
        """Looks for generators that the stage made on first use, and tells whether it made any."""
        held, known = search(stage).generators, self.held
        self.is_settled = True
        if [id(each.wrapped) for each in held] == [id(each.wrapped) for each in known]:
            return False
        self.held = held
        # The held generators have new numbers, so only what is known of the global ones stays.
        self.draws_from = {name for name in self.draws_from if isinstance(name, str)}
        return True


_known: WeakKeyDictionary[Any, StageDraws] = WeakKeyDictionary()
"""By stage, so that all the pipelines that share a stage search it once."""


@dataclass(slots=True)
class Seeding:
    """How one try at a unit calls user code."""

    stages: Mapping[str, StageDraws]
    """The stages that need more than a plain call, by id."""
    may_seed: bool = True
    """False in a worker thread, which shares the generators with other threads."""
    may_probe: bool = True
    """Whether a stage's first call is careful."""
    is_careful: bool = False
    """Whether every call is seeded and compared."""
    is_spoilt: bool = False
    """Whether an import may have drawn within a seeded call, and so shifted that call's draws."""
    used: set[str] = field(default_factory=set)
    """The stages that have read in bulk, or whose call has returned."""

    def wants_single_calls(self, info: StageInfo) -> bool:
        """Whether a source must read each record alone, so that each read can be seeded."""
        stage = self.stages.get(info.id) if self.stages else None
        if stage is None:
            return False
        self.used.add(info.id)
        return self.is_careful or bool(stage.draws_from)

    def call(self, stage_id: str, draw: bytes, fn: Callable[..., T], *arguments: Any) -> T:
        """`fn(*arguments)` for one of `stages`, with `draw` as the source of any seeds."""
        stage = self.stages[stage_id]
        if stage.was_called and not self.is_careful:
            self.used.add(stage_id)
            return self._call(stage, draw, False, fn, arguments)
        # A first call also checks for torchvision transforms that would silently ignore arrays.
        with refusing_arrays():
            result = self._call(stage, draw, self.is_careful or self.may_probe, fn, arguments)
        stage.was_called = True
        self.used.add(stage_id)
        return result

    def _call(
        self, stage: StageDraws, draw: bytes, careful: bool, fn: Callable[..., T], arguments: Any
    ) -> T:
        if not self.may_seed or not (careful or stage.draws_from):
            return fn(*arguments)
        generators = stage.generators()
        if not careful:
            generators = {n: each for n, each in generators.items() if n in stage.draws_from}
        modules = len(sys.modules)
        with _lock, seeded(generators, draw):
            start = Snapshot(generators.values() if careful else ())
            try:
                return fn(*arguments)
            finally:
                moved = start.moved()
                may_have_drawn = moved or not careful  # Only a careful call is compared.
                if len(sys.modules) != modules and may_have_drawn:
                    self.is_spoilt = True
                else:
                    stage.draws_from.update(n for n, each in generators.items() if each in moved)


UNSEEDED = Seeding({})
"""For a pipeline with no user code."""


class Watch:
    """Runs a pipeline's units so that they keep this module's guarantee."""

    def __init__(self, stages: Mapping[str, Any]) -> None:
        self._stages = stages

    @cached_property
    def _watched(self) -> dict[str, StageDraws]:
        """The stages that might draw, by id. They are searched only in a process that loads."""
        watched = {}
        for stage_id, stage in self._stages.items():
            if stage.runs_user_code:
                if stage not in _known:
                    _known[stage] = StageDraws(stage)
                if _known[stage].can_draw:
                    watched[stage_id] = _known[stage]
        return watched

    def drawing(self) -> list[str]:
        """The ids of the stages that are known to draw."""
        return [stage_id for stage_id, stage in self._watched.items() if stage.draws_from]

    def snapshot(self) -> Snapshot:
        """A snapshot of every generator that the pipeline might draw from."""
        if not self._watched:
            return Snapshot(())
        held = (generator for stage in self._watched.values() for generator in stage.held)
        return Snapshot([*global_generators().values(), *held])

    def run(self, unit: Callable[[Seeding], T], tally: Tally) -> T:
        """Gives `unit(seeding)`, and repeats it until no unseeded draw can have changed its result.

        The first try is plain, and the later ones are careful. Only the last try leaves anything
        in `tally`.
        """
        if not self._watched:
            return unit(UNSEEDED)
        is_main = threading.current_thread() is threading.main_thread()
        plain_tries = 1 if is_main else _TRIES_OFF_THE_MAIN_THREAD
        last_try = plain_tries + _CAREFUL_TRIES - 1
        first = before = self.snapshot()
        drew_before = self._count_draws()
        retries, roll_back = 0, tally.savepoint()
        while True:
            is_careful = retries >= plain_tries
            seeding = Seeding(self._not_plain(is_careful), may_probe=is_main, is_careful=is_careful)
            global_count = len(global_generators())
            result, error = _outcome(unit, seeding)
            has_new_generators = self._settle(seeding) or global_count != len(global_generators())
            # In a careful try every call is seeded, so whatever else moved is another thread's.
            moved = [] if is_careful else before.moved()
            if retries == last_try or not (moved or has_new_generators or seeding.is_spoilt):
                break
            roll_back()
            retries += 1
            before = self.snapshot()
        # Undo the draws of the discarded tries. Off the main thread, do so only if a stage was
        # found to draw, since the generators may otherwise have been moved by the trainer.
        if retries and (is_main or self._count_draws() != drew_before):
            first.restore(first.moved())
        if error is not None:
            try:
                raise error
            finally:
                del error  # Or this frame and the error's traceback would keep each other alive.
        return result  # type: ignore[no-any-return]

    def run_unseeded(self, unit: Callable[[Seeding], T]) -> T:
        """For a worker thread, which must never seed. Its executor compares snapshots instead."""
        seeding = Seeding(self._not_plain(False), may_seed=False)
        try:
            return unit(seeding)
        finally:
            self._settle(seeding)

    def count_generators(self) -> int:
        """How many generators a snapshot covers. It grows if a unit imports torch or makes one."""
        held = sum(len(stage.held) for stage in self._watched.values())
        return held + len(global_generators()) if self._watched else 0

    def _count_draws(self) -> int:
        return sum(len(stage.draws_from) for stage in self._watched.values())

    def _not_plain(self, is_careful: bool) -> dict[str, StageDraws]:
        """The stages that need more than a plain call: they draw, or are not yet known not to."""
        return {
            stage_id: stage
            for stage_id, stage in self._watched.items()
            if is_careful or stage.draws_from or not (stage.is_settled and stage.was_called)
        }

    def _settle(self, seeding: Seeding) -> bool:
        """Searches the stages that have had their first use. Tells if any has new generators."""
        changed = False
        for stage_id in seeding.used:
            stage = self._watched[stage_id]
            if not stage.is_settled:
                changed |= stage.settle(self._stages[stage_id])
        return changed


def _outcome(unit: Callable[[Seeding], Any], seeding: Seeding) -> tuple[Any, BaseException | None]:
    """A unit's result or its failure. A failure may come from a draw, just as a result may."""
    try:
        return unit(seeding), None
    except FAILURES as error:
        return None, error

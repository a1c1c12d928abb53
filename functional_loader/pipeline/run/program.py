"""A built pipeline as its drivers see it: states in, opaque work out, and that work's results."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from functional_loader.errors import StateError, StateMismatch
from functional_loader.order.permutation import MAX_LENGTH
from functional_loader.pipeline.core.load import Address, LoadContext, Record, Sample, Workspace
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.plan import Entries, PlanContext, Planning, Results, Span, Task
from functional_loader.pipeline.core.site import branch_of
from functional_loader.pipeline.stages.base import (
    Stage,
    Stages,
    build,
    difference,
    every_stage,
    fingerprint,
)
from functional_loader.state import State, damaged

Work = tuple[int, list[Span]]


class Step(NamedTuple):
    state: State
    after: State
    epoch: int
    """The epoch in which the batch begins: the state's own, unless that has no batch left."""
    rows: int
    work: Work
    needs: tuple[Task, ...]


class Program:
    """Pickled, it is its stages alone, and builds itself again where it arrives."""

    strict = True
    """Whether planning raises the failures that it finds in windows."""

    def __init__(self, stages: Stages, node: Node | None = None, timed: bool = False) -> None:
        self.stages, self._node = stages, node or build(stages)
        self.batches = self._node.as_batches()
        self.sites: dict[str, Stage] = dict(every_stage(stages))
        self.timed = timed or any(stage.times for stage in self.sites.values())
        self.members = {member.id: member for member in self._node.members()}
        self.trusted: State | None = None
        """The state that this program made last, which needs no checking."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stages, None, self.timed)

    @cached_property
    def fingerprint(self) -> int:
        return fingerprint(self.stages, self._node)

    def adopt(self, state: State) -> State:
        cursor, carry = self._admit(state, adopt=True)
        own: Entries = {}
        self.batches.stream.admit(own, 0, adopt=True)
        # A part that is gone keeps its place. A window that is gone would only grow stale.
        branches = {"", *own}
        carry = {n: carry[n] for n in carry if n in own or branch_of(n) not in branches}
        return self.state(int(state.seed), int(state.epoch), cursor, carry)

    def check(self, state: State) -> None:
        """Raises `StateError` unless this pipeline can step from `state`."""
        self._admit(state)

    def state(self, seed: int, epoch: int, cursor: int, carry: Entries) -> State:
        entries = tuple(sorted(carry.items())) if carry else ()
        self.trusted = state = State(seed, epoch, cursor, entries, self.fingerprint)
        return state

    def _admit(self, state: State, adopt: bool = False) -> tuple[int, Entries]:
        """The state's cursor and carry, checked against this pipeline."""
        if not isinstance(state, State):
            raise StateError(
                f"Expected a State, not a {type(state).__name__}. Get one from pipeline.init(seed) "
                "or from fl.State.from_dict(data)."
            )
        State.from_dict(state.to_dict())
        if state.fingerprint not in (self.fingerprint, 0) and not adopt:
            raise StateMismatch(
                f"The state comes from {difference(state.fingerprint, self.fingerprint)}. "
                "To go on from its place all the same, use pipeline.adopt(state)."
            )
        adopt = adopt or state == State(state.seed)
        carry = {name: tuple(map(int, numbers)) for name, numbers in state.carry}
        if max(state.epoch, state.cursor, *chain(*carry.values())) > MAX_LENGTH:
            raise damaged("it has counted past 2**62")
        return self.batches.stream.admit(carry, int(state.cursor), adopt), carry

    def _start(self, state: State, results: Results) -> tuple[PlanContext, int, int]:
        results.forget()
        if state is self.trusted:
            return (
                PlanContext(state.seed, dict(state.carry), results, 1.0, self.strict),
                state.epoch,
                state.cursor,
            )
        cursor, carry = self._admit(state)
        return (
            PlanContext(int(state.seed), carry, results, 1.0, self.strict),
            int(state.epoch),
            cursor,
        )

    def plan(self, state: State, results: Results) -> Planning[Step]:
        walk, epoch, cursor = self._start(state, results)
        spans, epoch, cursor = yield from self.batches.plan(walk, epoch, cursor)
        needs: tuple[Task, ...] = ()
        if (stream := self.batches.stream).has_needs:
            needs = stream.needs(walk.seed, spans, self.batches.layout(spans).rows, results)
        after = self.state(walk.seed, epoch, cursor, walk.carry)
        return Step(
            state, after, spans[0].epoch, self.batches.own_rows(spans), (walk.seed, spans), needs
        )

    def skip(self, state: State, steps: int, results: Results) -> Planning[State]:
        walk, epoch, cursor = self._start(state, results)
        if steps and self.batches.can_jump:
            epoch, cursor = yield from self.batches.jump(walk, epoch, cursor, steps)
        else:
            for _ in range(steps):
                results.forget()
                _, epoch, cursor = yield from self.batches.plan(walk, epoch, cursor)
        return self.state(walk.seed, epoch, cursor, walk.carry)

    def context(self, seed: int, inputs: Mapping[Any, Any], host: Workspace) -> LoadContext:
        return LoadContext(seed, inputs, host, self.members, self.timed)

    def load(self, work: Work, inputs: Mapping[Any, Any], host: Workspace) -> Any:
        """A step's batch. `inputs` has the results of the step's needs, by key."""
        return self.batches.load(work[1], self.context(work[0], inputs, host))

    def compute(self, task: Task, inputs: Mapping[Any, Any], host: Workspace) -> tuple[Any, Any]:
        """A task's result, and its summary for the planner."""
        member = self.members[task.key[0]]
        return member.compute(task, self.context(task.seed, inputs, host))  # type: ignore[no-any-return]

    def survey(self, work: Work, inputs: Mapping[Any, Any]) -> Iterator[tuple[Sample, bool]]:
        """Each of this host's rows with nothing read, and whether it is valid."""
        rows, valid = self.batches.layout(work[1])
        visits = self.batches.stream.survey(
            work[1], rows, self.context(work[0], inputs, Workspace())
        )
        return zip(visits, [True] * len(rows) if valid is None else valid.tolist(), strict=True)

    def record(self, address: Address) -> Record:
        return self.members[address[0]].record(address[1])  # type: ignore[no-any-return]

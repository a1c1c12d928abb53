"""A built pipeline as the runtime, the adapters and the tools see it.

It turns states into opaque work, and work into results. They need nothing else of the nodes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeVar

from functional_loader.errors import PipelineError, StateError, StateMismatch
from functional_loader.order.permutation import MAX_LENGTH
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collator import is_built_in
from functional_loader.pipeline.data_checks import DataChecks
from functional_loader.pipeline.failures import is_about_the_record
from functional_loader.pipeline.load import LoadContext, Workspace
from functional_loader.pipeline.node import WEIGHTS, Node, Rows, difference, every_node
from functional_loader.pipeline.observer import Observer, Timed
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Summary,
    Task,
    Work,
)
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.sample import Address, Record, Sample, kept
from functional_loader.pipeline.seeding import Seeding, Watch
from functional_loader.pipeline.site import branch_of
from functional_loader.pipeline.stages.base import Stage, Stages, build, every_stage, fingerprint_of
from functional_loader.pipeline.stages.compose import as_batches
from functional_loader.pipeline.stages.exclude import Exclude, check_excludable
from functional_loader.pipeline.stages.maps import Profile
from functional_loader.pipeline.stages.mix import Mix
from functional_loader.pipeline.stages.on_error import Replace, Skip
from functional_loader.pipeline.stages.ordering import First
from functional_loader.pipeline.stages.sources import FromSource
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.sources.adapters.description import describe
from functional_loader.state import State, damaged

# JOINED: Cuts a step's rows into pieces, which several workers can load at once.
#
# A piece is a task that gives samples. The step then collates them as it would have its own, so the
# batch is the same however it is cut.


PIECES = "pieces"
"""Their track."""


class Piece(NamedTuple):
    spans: list[Span]
    rows: Rows
    share: float
    """Of the step's rows."""


def can_cut(batches: BatchNode) -> bool:
    """Not where a batch is one gather, and not for a collator, which could tell the copies."""
    samples = batches.samples
    is_plain = batches.is_plain and is_built_in(batches.collate) and not samples.gives_batches
    return is_plain and not samples.has_columns and not samples.has_tasks


def cut(batches: BatchNode, work: Work, sizes: Sequence[int]) -> list[Task[Piece]]:
    """Pieces in about the proportions of `sizes`, or none if the step is better left whole."""
    rows, valid = batches.own_rows(work.spans)
    edges = sorted({len(rows) * edge // sum(sizes) for edge in accumulate(sizes, initial=0)})
    if len(edges) < 3 or (valid is not None and not valid.all()):
        return []
    place = PIECES, work.spans[0].epoch, work.spans[0].start
    return [
        Task((*place, a), PIECES, work.seed, Piece(work.spans, rows[a:b], (b - a) / len(rows)))
        for a, b in pairwise(edges)
    ]


def load_piece(batches: BatchNode, piece: Piece, load: LoadContext) -> list[Sample]:
    samples = []
    for sample in batches.samples.load(piece.spans, piece.rows, load):
        if sample.error:
            raise sample.error
        samples.append(kept(sample))
    return samples


T = TypeVar("T")
S = TypeVar("S", bound=Stage)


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
    """Whether failures in windows, and records that kill or hang workers, are raised."""

    def __init__(
        self,
        stages: Stages,
        observer: Callable[..., Observer] | None = None,
        branch: str = "",
        node: Node | None = None,
    ) -> None:
        self.stages, self.branch, self.node = stages, branch, node or build(stages, branch)
        self.batches = as_batches(self.node)
        self.stages_by_id: dict[str, Stage] = dict(every_stage(stages, branch))
        self.draws = Watch(self.stages_by_id)
        self.observer = observer or (Observer if self.find(Profile) else None)
        self.members = {member.id: member for member in self.node.members()}
        self._windows = sum(isinstance(each, WindowNode) for each in self.members.values())
        self.excluded = frozenset(
            address
            for at, stage in self.find(Exclude).items()
            for address in stage.addresses(self.members.values(), at)
        )
        if self.excluded:
            check_excludable(self.node)
        self.trusted: State | None = None
        """The state that this program made last, which needs no checking."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stages, self.observer, self.branch)

    def find(self, kind: type[S]) -> dict[str, S]:
        """The stages of this kind by their ids, those in the parts included."""
        return {at: stage for at, stage in self.stages_by_id.items() if isinstance(stage, kind)}

    @property
    def has_own_state(self) -> bool:
        """Whether this host's states hold its own lanes only, so that saving must merge them."""
        return isinstance(self.batches.samples, LanesNode)

    @cached_property
    def fingerprint(self) -> int:
        return fingerprint_of(self.stages, self.node)

    @cached_property
    def _data_checks(self) -> DataChecks:
        return DataChecks(self.stages_by_id)

    def adopt(self, state: State) -> State:
        cursor, carry = self._admit(state, adopt=True)
        nodes = list(every_node(self.node))
        own = {
            *self.batches.samples.entries,
            *(n.resized for n in nodes if isinstance(n, WindowNode)),
        }
        own |= {WEIGHTS} if isinstance(self.stages[0], Mix) else set()
        # A part that is gone keeps its place. A window that is gone would only grow stale.
        branches = {"", *own}
        carry = {n: carry[n] for n in carry if n in own or branch_of(n) not in branches}
        if not self.has_own_state:  # So would the lanes of a pipeline that no longer has any.
            carry = {n: carry[n] for n in carry if not branch_of(n).startswith("@")}
        carry |= self._data_checks.notes()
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
                f"{self._resume_advice()}To go on from its place all the same, use "
                "pipeline.adopt(state)."
            )
        adopt = adopt or state == State(state.seed)
        carry = {name: tuple(map(int, numbers)) for name, numbers in state.carry}
        if max(state.epoch, state.cursor, *chain(*carry.values())) > MAX_LENGTH:
            raise damaged("it has counted past 2**62")
        saved = dict(carry)
        cursor = self.batches.samples.admit(carry, int(state.cursor), adopt)
        carry |= self._data_checks.notes() if adopt else self._data_checks.check(saved)
        return cursor, carry

    def _resume_advice(self) -> str:
        """What the sources say of arguments that give the records of an earlier release."""
        stages = [stage for stage in self.stages_by_id.values() if isinstance(stage, FromSource)]
        leaves = [leaf for stage in stages for leaf in describe(stage.source).leaves]
        advice = [getattr(leaf.source, "_resume_advice", None) for leaf in leaves]
        return "".join(f"{text} " for text in advice if isinstance(text, str))

    def _start(self, state: State, results: Results) -> tuple[PlanContext, int, int]:
        results.forget()
        is_own = state is self.trusted
        cursor, carry = (state.cursor, dict(state.carry)) if is_own else self._admit(state)
        context = PlanContext(int(state.seed), carry, results, self.strict, self._windows)
        return context, int(state.epoch), cursor

    def plan(self, state: State, results: Results) -> Planning[Step]:
        context, epoch, cursor = self._start(state, results)
        spans, epoch, cursor = yield from self.batches.plan(context, epoch, cursor)
        seed, (batches, own) = context.seed, self.batches.resolve(spans)
        needs = batches.batch_needs(seed, own, results)
        after = self.state(seed, epoch, cursor, context.carry)
        return Step(state, after, spans[0].epoch, batches.count_rows(own), Work(seed, spans), needs)

    def skip(self, state: State, steps: int, results: Results) -> Planning[State]:
        context, epoch, cursor = self._start(state, results)
        epoch, cursor = yield from self.batches.skip(context, epoch, cursor, steps)
        return self.state(context.seed, epoch, cursor, context.carry)

    def count_steps(self, state: State, results: Results) -> Planning[int]:
        context, epoch, cursor = self._start(state, results)
        if self.batches.arithmetic:
            return self.batches.arithmetic.steps_until(cursor, 1)
        if self.batches.samples.endless:
            raise PipelineError("This pipeline is endless, so its epoch has no last step.")
        steps, now = 0, epoch
        while now == epoch:
            results.forget()
            spans, now, cursor = yield from self.batches.plan(context, now, cursor)
            steps += spans[0].epoch == epoch
        return steps

    def reweigh(self, state: State, weights: Any) -> State:
        mix = self.stages[0]
        if not isinstance(mix, Mix) or any(isinstance(stage, First) for stage in self.stages):
            raise PipelineError(
                "reweigh needs a pipeline that begins with fl.mix, and has no slice below it."
            )
        if isinstance(state, State):  # The weights that it has need not fit, since they go.
            state = replace(state, carry=tuple(e for e in state.carry if e[0] != WEIGHTS))
        self.check(state)
        entry = () if weights is None else ((WEIGHTS, mix.reweighed(weights)),)
        return replace(state, carry=tuple(sorted(state.carry + entry)))

    def next_epoch(self, state: State) -> State:
        """The next epoch's first state, for one that has no batch left in its own."""
        self.batches.samples.restart(carry := dict(state.carry))
        return self.state(state.seed, state.epoch + 1, 0, carry)

    def _context(
        self, unit: Work | Task, inputs: Mapping[Any, Any], workspace: Workspace
    ) -> LoadContext:
        loads_rows = isinstance(unit, Work) or unit.track == PIECES
        excluded = self.excluded if loads_rows else frozenset()
        if self.observer is None:
            return LoadContext(
                unit.seed, inputs, workspace, self.record, self.can_skip, None, excluded
            )
        observer = self.observer(unit, inputs, workspace.tally, self.record)
        results = {key: timed.result for key, timed in inputs.items()}
        return LoadContext(
            unit.seed, results, workspace, self.record, self.can_skip, observer, excluded
        )

    def load(self, work: Work, inputs: Mapping[Any, Any], workspace: Workspace) -> Any:
        """A step's batch. `inputs` has the results of the step's needs, by key."""
        return self._run(self._load, work, inputs, workspace)

    def _run(
        self,
        do: Callable[[Any, LoadContext], T],
        unit: Work | Task,
        inputs: Mapping[Any, Any],
        workspace: Workspace,
    ) -> T:
        """`do(unit, load)`, again if need be, so that the draws of user code are exact."""

        def attempt(seeding: Seeding) -> T:
            load = self._context(unit, inputs, workspace)
            load.seeding = seeding
            return do(unit, load)

        if workspace.shares_generators:
            return self.draws.run_unseeded(attempt)
        return self.draws.run(attempt, workspace.tally)

    def _load(self, work: Work, load: LoadContext) -> Any:
        if work.pieces:
            load.loaded = [sample for key in work.pieces for sample in load.inputs[key]]
        try:
            return self._batch(work.spans, load)
        finally:
            if load.observer:
                load.observer.finished(None)

    def _batch(self, spans: list[Span], load: LoadContext) -> Any:
        return self.batches.value(spans, load)

    def compute(
        self, task: Task, inputs: Mapping[Any, Any], workspace: Workspace
    ) -> tuple[Any, Summary]:
        """A task's result, and its summary for the planner."""
        return self._run(self._compute, task, inputs, workspace)

    def _compute(self, task: Task, load: LoadContext) -> tuple[Any, Summary]:
        if task.track == PIECES:
            return load_piece(self.batches, task.args, load), Summary(len(task.args.rows), {})
        result, summary = self.members[task.key[0]].compute(task, load)
        if load.observer:
            result = Timed(result, load.observer.spent() / max(summary.size, 1))
            load.observer.finished(summary.size)
        return result, summary

    def survey(self, work: Work, inputs: Mapping[Any, Any]) -> Iterator[tuple[Sample, bool]]:
        """Each of this host's rows with nothing read, and whether it is valid."""
        batches, spans = self.batches.resolve(work.spans)
        rows, valid = batches.own_rows(spans)
        samples = batches.samples.survey(spans, rows, self._context(work, inputs, Workspace()))
        for sample, counts in zip(
            samples, [True] * len(rows) if valid is None else valid.tolist(), strict=True
        ):
            yield sample, counts and self.excluded.isdisjoint(sample.records)

    def can_skip(self, error: BaseException) -> bool:
        stages: list[Skip | Replace] = [*self.find(Skip).values(), *self.find(Replace).values()]
        return not self.strict or any(is_about_the_record(error, s.errors) for s in stages)

    def record(self, address: Address) -> Record:
        return self.members[address[0]].record(address[1])

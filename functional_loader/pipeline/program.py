"""A built pipeline as the runtime, the adapters and the tools see it.

`Program.plan` turns a state into a step: opaque work, the tasks that it needs, and the next state.
`Program.compute` and `Program.load` turn tasks and work into results. They are pure, and every
executor calls these same methods, which is why execution changes no byte.

A state may hold choices that `init` made, which change how the stages build. The program of a
pipeline is built with none. It hands each such state, and the work planned from it, to a copy of
itself that is built with those choices.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self, TypeVar, cast

from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, StateError, StateMismatch
from functional_loader.order.growth import lacked_note
from functional_loader.order.permutation import MAX_LENGTH
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.data_checks import SIZES, DataChecks
from functional_loader.pipeline.failures import is_about_the_record
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import LoadContext, Workspace
from functional_loader.pipeline.node import (
    PROMPTLY,
    WEIGHTS,
    Node,
    difference,
    every_node,
    growth_advice,
)
from functional_loader.pipeline.observer import Observer, Timed
from functional_loader.pipeline.places import NodePlace, drop_past_deliveries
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
from functional_loader.pipeline.portions import can_divide, divide, load_portion
from functional_loader.pipeline.record_sets import NOTHING
from functional_loader.pipeline.routers.concat import SequenceNode
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import Drawn
from functional_loader.pipeline.sample import Address, Record, Sample
from functional_loader.pipeline.seeding import Seeding, Watch
from functional_loader.pipeline.site import (
    Choices,
    as_entries,
    branch_of,
    branch_of_stage,
    is_chosen_for,
)
from functional_loader.pipeline.skipping import Kept
from functional_loader.pipeline.stages.attach import every_member
from functional_loader.pipeline.stages.base import Stage, Stages, build, every_stage, fingerprint_of
from functional_loader.pipeline.stages.compose import as_batches
from functional_loader.pipeline.stages.exclude import (
    Exclude,
    check_excludable,
    excluded_by,
    with_skips,
)
from functional_loader.pipeline.stages.maps import Profile
from functional_loader.pipeline.stages.mix import Mix
from functional_loader.pipeline.stages.on_error import Replace, Skip
from functional_loader.pipeline.stages.ordering import First, refuse_slices_that_repeat
from functional_loader.pipeline.stages.sources import FromSource
from functional_loader.pipeline.streams import StreamFeed
from functional_loader.pipeline.windows.origins import origins_of
from functional_loader.pipeline.windows.outputs import Outputs
from functional_loader.pipeline.windows.window_node import Taken, WindowNode
from functional_loader.sources.adapters.description import describe, unchunked
from functional_loader.state import Carry, State, choices_in, corrupt_state, is_choice
from functional_loader.storage.held_bytes import fetched_among, holding

T = TypeVar("T")
S = TypeVar("S", bound=Stage)


class Step(NamedTuple):
    """A planned step from `state` to `after`."""

    state: State
    after: State
    epoch: int
    """The epoch in which the batch begins: the state's own, unless that has no batch left."""
    rows: int
    """How many rows this host's batch has, filler included."""
    work: Work
    needs: tuple[Task, ...]
    """The tasks whose results `Program.load` must be given."""

    def window_outputs(self) -> Counter[Any]:
        """How many outputs the step takes from each window, by the key of the window's task."""
        return _window_outputs(self.work.spans)


def _window_outputs(spans: list[Span]) -> Counter[Any]:
    taken: Counter[Any] = Counter()
    for span in spans:
        detail = span.detail.spans if isinstance(span.detail, Drawn | Kept) else span.detail
        if isinstance(detail, Taken):
            taken[detail.task.key] += span.size
        elif isinstance(detail, dict):  # A router's spans, by part.
            taken += _window_outputs(list(chain(*detail.values())))
        elif isinstance(detail, list):  # A batch's spans.
            taken += _window_outputs(detail)
    return taken


def _streams_at_once(node: Node) -> int:
    """How many streams the node may have open. A concat reads its parts one after another."""
    if isinstance(node, WindowNode) and isinstance(node.feed, StreamFeed):
        return 1
    counts = map(_streams_at_once, node.inputs())
    return max(counts) if isinstance(node, SequenceNode) else sum(counts)


class Program:
    """Plans and loads a pipeline's steps. A pickle holds only its stages, and builds them again.

    Args:
        stages: The pipeline's.
        observer: Makes an `Observer` for each step's load and each task.
        branch: Where the stages stand, if they are a part of a larger pipeline.
        node: What the stages build, if the caller has it already.
    """

    vouched: Sequence[tuple[int, int, int]] = ()
    """The seed, epoch and cursor of states that a loader has switched to it, with windows whose
    documents are known to be the same. `adopt` need not compute those to find out."""
    strict = True
    """Whether failures in windows, and records that kill or hang workers, are raised."""

    def __init__(
        self,
        stages: Stages,
        observer: Callable[..., Observer] | None = None,
        branch: str = "",
        node: Node | None = None,
    ) -> None:
        self.stages = stages
        self.branch = branch
        self.stages_by_id: dict[str, Stage] = dict(every_stage(stages, branch))
        self._fresh_choices: dict[str, Carry] = {}  # Caches one value for all its copies.
        self.draws = Watch(self.stages_by_id)
        self.observer = observer or (Observer if self.stages_of(Profile) else None)
        self._use(node or build(stages, branch), ())

    def _use(self, node: Node, choices: Carry) -> None:
        """Sets all that depends on the choices."""
        self.node, self.choices = node, choices
        self.members = {each.id: each for each in every_member(self.stages, node, self.branch)}
        members, excludes = self.members.values(), self.stages_of(Exclude)
        self._reads_ranges = any(member.names_ranges for member in members)
        skips = {at: stage for at, stage in excludes.items() if stage.skip}
        self.skipped = excluded_by(skips, members)
        self.excluded = excluded_by({at: excludes[at] for at in excludes.keys() - skips}, members)
        if self.skipped and self.skipped.by_source.keys() - {each.id for each in node.members()}:
            raise PipelineError(
                "exclude(skip=True) cannot pass over records that attach draws. Leave out "
                "skip=True, and other records are drawn in their place."
            )
        if self.excluded:
            check_excludable(node)
        self.batches = cast(BatchNode, with_skips(as_batches(node), skips))
        windows = (each for each in every_node(node) if isinstance(each, WindowNode))
        self.needs_origins = bool(skips) or any(each.mixed for each in windows)
        """Whether the plan must know which records each output of a window is made of."""
        self._streams = _streams_at_once(node) or 1
        self._growth_entries = {each.grown for each in every_node(node)}
        self._copies: dict[Carry, Self] = {}
        self.trusted: State | None = None
        """The state that this program made last, which needs no checking."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stages, self.observer, self.branch)

    def with_choices(self, choices: Carry) -> Self:
        """The program for the same stages that is built with these choices."""
        if choices is self.choices or choices == self.choices:
            return self
        if choices not in self._copies:
            other = copy.copy(self)
            other._use(build(self.stages, self.branch, choices=Choices(choices)), choices)
            self._copies.setdefault(choices, other)
        return self._copies[choices]

    def variants(self) -> list[Self]:
        """Itself, and the copies of it that have been built with other choices so far."""
        return [self, *self._copies.values()]

    def __copy__(self) -> Self:
        # The default copy would go through `__reduce__`, and build all the nodes again.
        other = object.__new__(type(self))
        vars(other).update(vars(self), _data_checks=self._data_checks)
        vars(other).pop("fingerprint", None)
        return other

    def for_state(self, state: State) -> Self:
        """The program that is built with the state's choices. Only its nodes can read the carry."""
        if state is self.trusted:
            return self
        for other in tuple(self._copies.values()):
            if state is other.trusted:
                return other
        if not isinstance(state, State):
            raise StateError(
                f"Expected a State, not a {type(state).__name__}. Get one from pipeline.init(seed) "
                "or from fl.State.from_dict(data)."
            )
        checked = State.from_dict(state.to_dict())  # Raises if a field has the wrong type or range.
        choices = choices_in(checked.carry)
        if not choices and self._fits_only_unchunked(checked):
            return self.with_choices(self._unchunked)
        return self.with_choices(tuple(sorted(choices + self._for_new_parts(checked, choices))))

    @cached_property
    def _unchunked(self) -> Carry:
        """The choice `unchunked`, for each source whose blocks it changes."""
        names = [
            Choices.name(branch_of_stage(at), "unchunked")
            for at, stage in self.stages_of(FromSource).items()
            if unchunked(stage.source) is not stage.source
        ]
        return as_entries(dict.fromkeys(names, 1))

    def _fits_only_unchunked(self, state: State) -> bool:
        """Whether the state's order is that of release 0.2, which saw no blocks in netCDF4."""
        if not self._unchunked:
            return False
        return not self._fits(state, ()) and self._fits(state, self._unchunked)

    def _fits(self, state: State, choices: Carry) -> bool:
        try:
            self.with_choices(choices)._admit(state)
        except (StateError, PipelineError):  # The stages may not even build with these choices.
            return False
        return True

    def _for_new_parts(self, state: State, choices: Carry) -> Carry:
        """What `init` would choose for the parts that join a mix in a run that has choices."""
        mixes = self.stages_of(Mix)
        has_only_choices = len(choices) == len(state.carry)  # `init` is still making this state.
        if not mixes or not choices or has_only_choices:
            return ()
        # A part's entry is named by its branch, such as "/web". Cut off any lane in front of that.
        known = {name[name.find("/") :] for name, _ in state.carry}
        parts: list[str] = []
        for stage_id, mix in mixes.items():
            parts += mix.parts(branch_of_stage(stage_id))
        new = [part for part in parts if part[part.find("/") :] not in known]
        choose = next(iter(mixes.values())).choose
        if not new or choose is None:
            return ()
        if "all" not in self._fresh_choices:
            self._fresh_choices["all"] = choose(self.with_choices(()))
        return tuple(
            entry
            for entry in self._fresh_choices["all"]
            if entry[0] not in dict(choices) and any(is_chosen_for(entry[0], p) for p in new)
        )

    def first_state(self, seed: int, choices: Carry) -> State:
        """The state before the first batch of a run with this seed and these choices."""
        return self.adopt(State(seed, carry=choices))

    def stages_of(self, kind: type[S]) -> dict[str, S]:
        """The stages of this kind by their ids, those in the parts included."""
        return {at: stage for at, stage in self.stages_by_id.items() if isinstance(stage, kind)}

    def has(self, *verbs: str) -> bool:
        """Whether any stage, in the parts too, was made by one of these methods or functions."""
        return any(stage.verb in verbs for stage in self.stages_by_id.values())

    @property
    def sources(self) -> list[Any]:
        """The data of every `fl.source`, those in the parts included."""
        return [stage.source for stage in self.stages_of(FromSource).values()]

    @property
    def profiles(self) -> dict[str, tuple[str, int]]:
        """By the id of each `profile` stage: its label, and the items in one measurement."""
        return {
            at: (stage.title or stage.name or "", stage.iters_per_measurement)
            for at, stage in self.stages_of(Profile).items()
        }

    def block_edges(self) -> Array | None:
        """For indexed, compressed data: the positions where blocks begin, and then the length."""
        node = self.node
        if isinstance(node, IndexedNode) and node.order.blocks and node.has_block_tasks:
            return node.order.blocks.all_edges()
        return None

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
        """`state`, with the entries that this pipeline lacks added and stale ones removed."""
        return self.for_state(state)._adopt(state)

    def _adopt(self, state: State) -> State:
        cursor, carry = self._admit(state, adopt=True)
        own = set(self.batches.samples.entries)
        own.update(node.resized for node in every_node(self.node) if isinstance(node, WindowNode))
        own.update(map(lacked_note, self._growth_entries))
        if isinstance(self.stages[0], Mix):
            own.update((WEIGHTS, PROMPTLY))
        # A part that has left the mix keeps its entries, so that it can come back. Those of a
        # stage or of lanes that are gone would only grow stale.
        for name in carry.keys() - own:
            if is_choice(name):
                continue
            branch = branch_of(name)  # A part's own entry is named by its branch.
            is_of_lost_lane = branch.startswith("@") and not self.has_own_state
            is_of_lost_stage = not branch or branch in own  # The trunk or its part is still here.
            if is_of_lost_stage or is_of_lost_lane:
                del carry[name]
        carry |= self._data_checks.notes()
        return self.state(int(state.seed), int(state.epoch), cursor, carry)

    def check(self, state: State) -> None:
        """Raises `StateError` unless this pipeline can step from `state`."""
        self.for_state(state)._admit(state)

    def state(self, seed: int, epoch: int, cursor: int, carry: Entries) -> State:
        """A state of this pipeline. The next step from it is spared the checks."""
        if not self._growth_entries.isdisjoint(carry):
            drop_past_deliveries(NodePlace(self.batches.samples, epoch, cursor), carry)
        entries = tuple(sorted(carry.items())) if carry else ()
        self.trusted = state = State(seed, epoch, cursor, entries, self.fingerprint)
        return state

    def _admit(self, state: State, adopt: bool = False) -> tuple[int, Entries]:
        """The state's cursor and carry, checked against this pipeline, which has its choices."""
        # The choices for a mix's new parts may change the fingerprint, so they are left out.
        fingerprint = self.with_choices(choices_in(state.carry)).fingerprint
        if state.fingerprint not in (fingerprint, self.fingerprint, 0) and not adopt:
            raise StateMismatch(
                f"The state comes from {difference(state.fingerprint, fingerprint)}. "
                f"{growth_advice(state.fingerprint, self.fingerprint)}{self._resume_advice(state)}"
                "To go on from its place all the same, use pipeline.adopt(state, inexact=True)."
            )
        adopt = adopt or state == State(state.seed)  # A bare seed begins any pipeline.
        carry = {name: tuple(map(int, numbers)) for name, numbers in state.carry}
        if max(state.epoch, state.cursor, *chain(*carry.values())) > MAX_LENGTH:
            raise corrupt_state("it has counted past 2**62")
        saved = dict(carry)
        carry.update(self.choices)
        try:
            cursor = self.batches.samples.admit(carry, int(state.cursor), adopt)
        except StateMismatch as error:  # A mix's part has a fingerprint of its own.
            raise StateMismatch(f"{error} {self._resume_advice(state)}".rstrip()) from None
        carry |= self._data_checks.notes() if adopt else self._data_checks.check(saved)
        return cursor, carry

    def _resume_advice(self, state: State) -> str:
        """What the sources say of arguments that give the records of an earlier release."""
        if SIZES in dict(state.carry):  # No release that read files otherwise wrote this note.
            return ""
        advice = [text for source in self.sources for text in describe(source).resume_advice()]
        return "".join(f"{text} " for text in dict.fromkeys(advice))

    def _start(self, state: State, results: Results) -> tuple[PlanContext, int, int]:
        """The context for a plan from `state`, and the epoch and the cursor that it starts at."""
        results.plan_with(self.choices)
        results.forget()
        if state is self.trusted:
            cursor, carry = state.cursor, dict(state.carry)
        else:
            cursor, carry = self._admit(state)
        context = PlanContext(int(state.seed), carry, results, self.strict)
        return context, int(state.epoch), cursor

    def plan(self, state: State, results: Results) -> Planning[Step]:
        """Plans the step from `state`."""
        if (other := self.for_state(state)) is not self:
            return (yield from other.plan(state, results))
        context, epoch, cursor = self._start(state, results)
        if not epoch and not cursor:
            refuse_slices_that_repeat(self.batches)
        spans, epoch, cursor = yield from self.batches.plan(context, epoch, cursor)
        seed = context.seed
        batches, own = self.batches.resolve(spans)  # In a mix of batches, these are a part's.
        needs = batches.batch_needs(seed, own, results)
        after = self.state(seed, epoch, cursor, context.carry)
        work = Work(seed, spans, (), self.choices)
        return Step(state, after, spans[0].epoch, batches.count_rows(own), work, needs)

    def skip(self, state: State, steps: int, results: Results) -> Planning[State]:
        """Plans the state `steps` steps later."""
        if (other := self.for_state(state)) is not self:
            return (yield from other.skip(state, steps, results))
        context, epoch, cursor = self._start(state, results)
        epoch, cursor = yield from self.batches.skip(context, epoch, cursor, steps)
        return self.state(context.seed, epoch, cursor, context.carry)

    def count_steps(self, state: State, results: Results) -> Planning[int]:
        """Counts the steps that are left in the state's epoch."""
        if (other := self.for_state(state)) is not self:
            return (yield from other.count_steps(state, results))
        context, epoch, cursor = self._start(state, results)
        if self.batches.arithmetic:
            return self.batches.arithmetic.steps_until(cursor, epochs=1)
        if self.batches.samples.endless:
            raise PipelineError("This pipeline is endless, so its epoch has no last step.")
        steps, now = 0, epoch
        while now == epoch:
            results.forget()
            spans, now, cursor = yield from self.batches.plan(context, now, cursor)
            if spans[0].epoch == epoch:
                steps += 1
        return steps

    def reweigh(self, state: State, weights: Any) -> State:
        """`state`, with an entry that replaces the outermost mix's weights, or without one."""
        mix = self.stages[0]
        if not isinstance(mix, Mix) or any(isinstance(stage, First) for stage in self.stages):
            raise PipelineError(
                "reweigh needs a pipeline that begins with fl.mix, and has no slice after it."
            )
        if isinstance(state, State):  # Its present weights are replaced, so they need not fit.
            state = replace(state, carry=tuple(e for e in state.carry if e[0] != WEIGHTS))
        self.check(state)
        choices = Choices(self.for_state(state).choices)
        entry = () if weights is None else ((WEIGHTS, mix.reweighed(weights, choices)),)
        carry = dict(state.carry + entry)
        if any(isinstance(each, WindowNode) and each.mixed for each in self.members.values()):
            carry[PROMPTLY] = (1,)
        return replace(state, carry=tuple(sorted(carry.items())))

    def next_epoch(self, state: State, results: Results) -> Planning[State]:
        """Plans the next epoch's first state.

        It passes over the batches that are left, and the samples that are dropped after them, as
        steps would. So the parts of a mix move on too.
        """
        if (other := self.for_state(state)) is not self:
            return (yield from other.next_epoch(state, results))
        context, epoch, cursor = self._start(state, results)
        while epoch == state.epoch:
            results.forget()
            planning = self.batches.plan(context, epoch, cursor, this_epoch_only=True)
            _, epoch, cursor = yield from planning
        return self.state(context.seed, epoch, cursor, context.carry)

    @property
    def can_divide_steps(self) -> bool:
        """Whether several workers may each load a *portion* of one step. See `portions`."""
        return self.strict and not self.observer and can_divide(self.batches)

    def portions(self, work: Work, sizes: Sequence[int]) -> list[Task]:
        """Tasks that load a step's samples, in about the proportions of `sizes`. There may be none.

        The work must then be loaded with their keys as its `portions`.
        """
        tasks = divide(self.with_choices(work.choices).batches, work, sizes)
        return [replace(task, choices=work.choices) for task in tasks]

    def _context(
        self, unit: Work | Task, inputs: Mapping[Any, Any], workspace: Workspace
    ) -> LoadContext:
        # Other tasks must not know of exclusions, or windows would change with them.
        loads_rows = isinstance(unit, Work) or unit.is_portion
        excluded = (self.excluded, self.skipped) if loads_rows else (NOTHING, NOTHING)
        if self.observer is None:
            return LoadContext(
                unit.seed, inputs, workspace, self.record, self.can_skip, None, *excluded
            )
        observer = self.observer(unit, inputs, workspace.tally, self.record)
        results = {key: timed.result for key, timed in inputs.items()}
        return LoadContext(
            unit.seed, results, workspace, self.record, self.can_skip, observer, *excluded
        )

    def load(self, work: Work, inputs: Mapping[Any, Any], workspace: Workspace) -> Any:
        """A step's batch. `inputs` has the results of the step's needs, by key."""
        return self._run(self.with_choices(work.choices)._load, work, inputs, workspace)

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
            if not self._reads_ranges:
                return do(unit, load)
            with holding(fetched_among(load.inputs.values())):
                return do(unit, load)

        if workspace.shares_generators:
            return self.draws.run_unseeded(attempt)
        return self.draws.run(attempt, workspace.tally)

    def _load(self, work: Work, load: LoadContext) -> Any:
        if work.portions:
            load.loaded = [sample for key in work.portions for sample in load.inputs[key]]
        try:
            return self._batch(work.spans, load)
        finally:
            if load.observer:
                load.observer.finished(None)

    def _batch(self, spans: list[Span], load: LoadContext) -> Any:
        """The collated batch. The program that only checks records overrides this."""
        return self.batches.value(spans, load)

    def compute(
        self, task: Task, inputs: Mapping[Any, Any], workspace: Workspace
    ) -> tuple[Any, Summary]:
        """A task's result, and its summary for the planner."""
        return self._run(self.with_choices(task.choices)._compute, task, inputs, workspace)

    def _compute(self, task: Task, load: LoadContext) -> tuple[Any, Summary]:
        if task.is_portion:
            return load_portion(self.batches, task.args, load), Summary(len(task.args.rows), {})
        member, load.streams = self.members[task.key[0]], self._streams
        result, summary = member.compute(task, load)
        if self.needs_origins and isinstance(result, Outputs):
            samples = (
                member.samples_of(task, result, load)
                if isinstance(member, WindowNode)
                else result.store
            )
            summary = summary._replace(origins=origins_of(result, samples))
        if load.observer:
            result = Timed(result, load.observer.spent() / max(summary.size, 1))
            load.observer.finished(summary.size)
        return result, summary

    def survey(self, work: Work, inputs: Mapping[Any, Any]) -> Iterator[tuple[Sample, bool]]:
        """Each of this host's rows with nothing read, and whether it is valid."""
        batches, spans = self.with_choices(work.choices).batches.resolve(work.spans)
        rows, valid = batches.own_rows(spans)
        samples = batches.samples.survey(spans, rows, self._context(work, inputs, Workspace()))
        flags = [True] * len(rows) if valid is None else valid.tolist()
        for sample, is_valid in zip(samples, flags, strict=True):
            yield sample, is_valid and self.excluded.isdisjoint(sample.records)

    def pause_streams(self) -> None:
        """Drops what streams have prefetched in this process, since nobody will read on soon."""
        for variant in self.variants():
            for member in variant.members.values():
                if isinstance(member, StreamFeed):
                    member.pause()

    def can_skip(self, error: BaseException) -> bool:
        """Whether any `on_error` of the pipeline might pass over this failure."""
        stages: list[Skip | Replace] = [
            *self.stages_of(Skip).values(),
            *self.stages_of(Replace).values(),
        ]
        return not self.strict or any(is_about_the_record(error, s.errors) for s in stages)

    def record(self, address: Address) -> Record:
        """How users see the record at this address."""
        return self.members[address[0]].record(address[1])

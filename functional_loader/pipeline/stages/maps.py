"""The stages that act on one sample, or one batch, at a time: the maps, and `profile`.

Each adds an `Op` to the node upstream. A map's function always gets a value that it may edit.
"""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from datetime import date
from itertools import islice
from typing import Any, Self

from functional_loader._util import trees
from functional_loader._util.arguments import function
from functional_loader._util.hashing import entropy
from functional_loader.errors import PipelineError
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.draws import Context, generator
from functional_loader.pipeline.failures import FAILURES, Unfit, final, verdict
from functional_loader.pipeline.load import LoadContext, Op, log, run
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.sample import Sample, kept
from functional_loader.pipeline.site import Shard, StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.state import corrupt_state

_MOST_IN_A_CALL = 256
"""Samples for one call of a batched map. It bounds memory, and changes no result."""
_PREPARED_TOGETHER = 64
"""Samples whose generators are made in one loop."""


class UserStage(Stage):
    """The base of the stages that call a function of the user's."""

    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        function(f"{self.verb}'s fn", self.fn)

    @property
    def label(self) -> str:
        return f"{self.verb}({getattr(self.fn, '__name__', type(self.fn).__name__)})"

    @property
    def runs_user_code(self) -> bool:
        return True


class FieldStage(UserStage):
    """A stage whose function gets a whole sample, or the one `field` of it."""

    field: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.field, Hashable):
            raise PipelineError(
                f"{self.verb}'s field must be one key, not {self.field!r:.60}. Add a {self.verb} "
                "for each field, or leave out field= to get the whole sample."
            )


class Map(FieldStage):
    """`map`. The other maps differ only in `arguments` or `call`."""

    seed_globals: bool = False
    verb = "map"

    @property
    def kind(self) -> str:
        # Stored runs count the maps with seed_globals apart, so their salts depend on this.
        return "seeded map" if self.seed_globals and self.verb == "map" else self.verb

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return upstream.each(_Call(self, info, upstream.shard))

    def arguments(self, op: "_Call", sample: Sample, seed: int) -> tuple[Any, ...]:
        """What the function gets after the value."""
        return ()

    @property
    def call(self) -> Callable[..., Any]:
        """What is called for one sample."""
        return self.fn


class RandomMap(Map):
    verb = "random_map"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        kind = _Call if upstream.gives_batches else _PreparedCall
        return upstream.each(kind(self, info, upstream.shard))

    def arguments(self, op: "_Call", sample: Sample, seed: int) -> tuple[Any, ...]:
        return (generator(op.draw(sample, seed, op.spawn)),)


class MapWithContext(Map):
    verb = "map_with_context"

    def arguments(self, op: "_Call", sample: Sample, seed: int) -> tuple[Any, ...]:
        draws = op.draw(sample, seed, ()), op.draw(sample, seed, op.spawn)
        return (Context(sample.epoch, sample.position, op.shard, *draws),)


class BatchedFunction:
    """The base of the package's functions that `map` calls with lists, without being told to.

    Such a function edits no sample and returns a list of new values, so neither is copied for it.
    """


class DatedFunction:
    """The base of the package's functions whose results may hold the date.

    `init` writes `day` into the state, and a map gives the function the state's day. So a run that
    is resumed on a later day gives the same results.
    """

    day: date | None = None
    """None if the results hold no date."""

    def for_run(self, info: StageInfo) -> Self:
        """The function with the day that the state has for this stage, if it has one."""
        number = info.chosen("day") if self.day else None
        if number is None:
            return self
        if number > date.max.toordinal():
            raise corrupt_state(f"there is no day with the number {number}")
        other = copy.copy(self)
        other.day = date.fromordinal(number)
        return other


class BatchedMap(Map):
    """`map(batched=True)`. It has a plain map's kind, so it changes no order and no draw."""

    batched: bool = False

    def build(self, upstream: Node, info: StageInfo) -> Node:
        if upstream.gives_batches:
            raise info.refuse(
                "takes lists of samples, and downstream of batch a map gets one whole batch. Move "
                "it upstream of batch, or use a function of a batch and leave out batched=True."
            )
        return upstream.each(_BatchedCall(self, info, upstream.shard))

    @property
    def call(self) -> Callable[..., Any]:
        return self._call_alone

    def _call_alone(self, value: Any) -> Any:
        return results_of(self.fn, [value])[0]


class _Call(Op):
    """Calls a map's function on a sample, or on one field of it."""

    def __init__(self, stage: Map, info: StageInfo, shard: Shard | None) -> None:
        self._stage, self.info, self._call = stage, info, stage.call
        if isinstance(self._call, DatedFunction):
            self._call = self._call.for_run(info)
        self.shard = shard or info.partition
        # After `shard`, each host has other rows, and so needs other draws.
        self.spawn = tuple(shard) if shard and shard.count > 1 else ()

    def draw(self, sample: Sample, seed: int, spawn: tuple[int, ...]) -> bytes:
        return entropy(
            seed, self.info.salt, sample.epoch, sample.position, *sample.draw_path, *spawn
        )

    def apply(self, sample: Sample, load: LoadContext) -> None:
        self._apply(sample, load, self._stage.arguments(self, sample, load.seed))

    def _apply(self, sample: Sample, load: LoadContext, arguments: tuple[Any, ...]) -> None:
        field, whole = self._stage.field, sample.value
        is_in_data = type(whole) is Padded and field is not None and field not in Padded._fields
        holder = whole.data if is_in_data else whole
        value = holder if field is None else field_of(holder, field)
        if not sample.owned:
            value = trees.fresh(value)
        try:
            if load.seeding.stages:
                place = sample.epoch, sample.position, *sample.draw_path, *self.spawn, 0
                result = load.call_user(self.info, place, self._call, value, *arguments)
            else:  # The usual case, which need not work out the place.
                result = self._call(value, *arguments)
        except (TypeError, AttributeError) as error:
            if advice := _advice_for(self._stage.fn, self._stage.verb, value):
                error.add_note(advice)
            raise
        if field is not None:
            result = with_field(holder, field, result)
        sample.value = Padded(result, whole.valid) if is_in_data else result
        sample.owned = False  # The function may have returned something that it keeps.


class _PreparedCall(_Call):
    """Makes the generators of many samples in one loop, and then calls the function on each.

    Taking turns thrashes the processor's caches, which on small samples costs a sixth of the time.
    """

    batched = True

    def over(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        prepare, seed = self._stage.arguments, load.seed
        while held := _next_that_can_wait(samples, 1 if load.one_by_one else _PREPARED_TOGETHER):
            prepared = [prepare(self, sample, seed) for sample in held]
            for sample, arguments in zip(held, prepared, strict=True):
                if len(held) > 1:
                    load.marked(sample)
                if sample.error is None:
                    try:
                        self._apply(sample, load, arguments)
                    except FAILURES as cause:
                        sample.error = load.failure(self.info, sample, cause)
                yield sample


def _next_that_can_wait(samples: Iterator[Sample], most: int) -> list[Sample]:
    """The next samples, up to the first whose memory a stage upstream may use again."""
    held: list[Sample] = []
    for sample in islice(samples, most):
        if not sample.owned:
            return [*held, kept(sample) if held else sample]
        held.append(sample)
    return held


class _BatchedCall(_Call):
    """Calls a batched map's function on the samples that a step or a task loads together.

    Which samples those are depends on the shard and the worker, and must not show. So wherever
    company could matter, each sample gets a call of its own: after a failure, and if `fn` draws.
    """

    batched = True

    def observed(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        return load.watched(self.info, self.over(samples, load))

    def over(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        while not (load.one_by_one or load.seeding.wants_single_calls(self.info)):
            # Copied on arrival, since a stage upstream may use its memory again for the next one.
            held = [s if s.owned else kept(s) for s in islice(samples, _MOST_IN_A_CALL)]
            if not held:
                return
            yield from self._together(held, load)
        for sample in samples:
            yield run((self,), sample, load)

    def _together(self, held: list[Sample], load: LoadContext) -> Iterator[Sample]:
        sound = [sample for sample in held if sample.error is None]
        if len(sound) < 2:
            return self._singly(held, None, load)
        field = self._stage.field
        load.workspace.mark(None)
        try:
            values = [field_of(sample.value, field) for sample in sound]
            results = load.call_user(self.info, sound[0].place, self._results, values)
        except FAILURES as cause:
            if not verdict(cause).final:
                return self._singly(held, cause, load)
            error = final(load.failure(self.info, sound[0], cause))
            for sample in sound:
                sample.error = error
            return iter(held)
        if load.seeding.wants_single_calls(self.info):  # That call has shown that it draws.
            return self._singly(held, None, load)
        for sample, result in zip(sound, results, strict=True):
            sample.value, sample.owned = with_field(sample.value, field, result), True
        return map(load.marked, held)

    def _results(self, values: list[Any]) -> Any:
        fn = self._stage.fn
        if isinstance(fn, BatchedFunction):
            return fn(values)
        # The samples must stay as they are, in case each needs a call of its own.
        return results_of(fn, list(map(trees.fresh, values)))

    def _singly(
        self, held: list[Sample], cause: BaseException | None, load: LoadContext
    ) -> Iterator[Sample]:
        """Gives each sample a call of its own. `cause` is the failure of their call together."""
        for sample in held:
            was_sound = sample.error is None
            run((self,), load.marked(sample), load)
            if was_sound and sample.error:
                cause = None
            if cause and sample is held[-1]:
                log.warning(
                    "stage %r failed on a list of samples but on none of them alone, so it was "
                    "called for each, which is slow: %r",
                    *(self.info.label, cause),
                )
            yield sample


def results_of(fn: Callable[[list[Any]], Any], values: list[Any]) -> list[Any]:
    """Copies of what `fn` gives for a list, since it may use their memory again. One for each."""
    count = len(values)  # Before the call, which may edit the list.
    made = fn(values)
    wanted = f"it must return a list with a result for each of its {count} samples"
    if isinstance(made, str | bytes | Mapping) or not isinstance(made, Iterable):
        raise final(Unfit(f"{wanted}, and gave a {type(made).__name__}."))
    results = list(map(trees.fresh, made))
    if len(results) != count:
        raise final(Unfit(f"{wanted}, and gave {len(results)}."))
    return results


def field_of(value: Any, field: Any) -> Any:
    """One field of a sample, or all of it if `field` is None."""
    if field is None:
        return value
    branches = trees.children(value)
    if branches is None or field not in branches:
        raise no_field(field, value)
    return branches[field]


def with_field(value: Any, field: Any, result: Any) -> Any:
    """A sample with `result` in place of what `field_of` gives."""
    if field is None:
        return result
    return trees.rebuild(value, {**(trees.children(value) or {}), field: result})


def _advice_for(fn: Any, verb: str, value: Any) -> str | None:
    """What may explain a `TypeError` or an `AttributeError` of a map's function."""
    try:
        inspect.signature(fn).bind(*[None] * (1 if verb == "map" else 2))
    except ValueError:  # A builtin may have no signature.
        pass
    except TypeError:
        return "map calls fn(sample), and random_map calls fn(sample, rng). Use the one that fits."
    if type(value) is Padded:
        return "This batch is a Padded(data, valid). Give the map a field=, or unpack it."
    return None


def no_field(field: Any, value: Any) -> Unfit:
    """The error for a sample that lacks `field`."""
    branches: Mapping[Any, Any] | None = trees.children(value)
    has = f"is a {type(value).__name__}" if branches is None else f"has {list(branches)}"
    return Unfit(f"there is no field {field!r}: the sample {has}.")


class Profile(Stage):
    """`profile`. A program with this stage has an observer, which does the timing."""

    title: str | None = None
    iters_per_measurement: int = 1
    verb = "profile"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return upstream.each(_Timing(info))


class _Timing(Op):
    passive = True

    def __init__(self, info: StageInfo) -> None:
        self.info = info

    def observed(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        assert load.observer is not None
        return load.observer.profile(self.info, samples)

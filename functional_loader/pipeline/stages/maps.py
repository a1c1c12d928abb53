"""The stages that act on one sample, or one batch, at a time: the three maps, and `profile`.

Each adds an `Op` to the node upstream. A map's function always gets a value that it may edit.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from functional_loader._util import trees
from functional_loader._util.arguments import function
from functional_loader.errors import PipelineError
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.draws import Context, entropy, generator
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.load import LoadContext, Op
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import Shard, StageInfo
from functional_loader.pipeline.stages.base import Stage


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
    """`map`. The other maps differ only in `call`."""

    seed_globals: bool = False
    verb = "map"

    @property
    def kind(self) -> str:
        # Stored runs count the maps with seed_globals apart, so their salts depend on this.
        return "seeded map" if self.seed_globals and self.verb == "map" else self.verb

    def build(self, above: Node, info: StageInfo) -> Node:
        return above.each(_Call(self, info, above.shard))

    def call(self, value: Any, op: "_Call", sample: Sample, seed: int) -> Any:
        return self.fn(value)


class RandomMap(Map):
    verb = "random_map"

    def call(self, value: Any, op: "_Call", sample: Sample, seed: int) -> Any:
        return self.fn(value, generator(op.draw(sample, seed, op.spawn)))


class MapWithContext(Map):
    verb = "map_with_context"

    def call(self, value: Any, op: "_Call", sample: Sample, seed: int) -> Any:
        draws = op.draw(sample, seed, ()), op.draw(sample, seed, op.spawn)
        return self.fn(value, Context(sample.epoch, sample.position, op.shard, *draws))


class _Call(Op):
    """Calls a map's function on a sample, or on one field of it."""

    def __init__(self, stage: Map, info: StageInfo, shard: Shard | None) -> None:
        self._stage, self.info = stage, info
        self.shard = shard or info.partition
        # After `shard`, each host has other rows, and so needs other draws.
        self.spawn = tuple(shard) if shard and shard.count > 1 else ()

    def draw(self, sample: Sample, seed: int, spawn: tuple[int, ...]) -> bytes:
        return entropy(
            seed, self.info.salt, sample.epoch, sample.position, *sample.draw_path, *spawn
        )

    def apply(self, sample: Sample, load: LoadContext) -> None:
        field, value = self._stage.field, sample.value
        if field is None:
            sample.value = self._call(value, sample, load)
        elif type(value) is Padded and field not in Padded._fields:
            sample.value = Padded(self._on_field(value.data, sample, load), value.valid)
        else:
            sample.value = self._on_field(value, sample, load)
        sample.owned = False  # The function may have returned something that it keeps.

    def _on_field(self, value: Any, sample: Sample, load: LoadContext) -> Any:
        field, branches = self._stage.field, trees.children(value)
        if branches is None or field not in branches:
            raise no_field(field, value)
        return trees.rebuild(value, {**branches, field: self._call(branches[field], sample, load)})

    def _call(self, value: Any, sample: Sample, load: LoadContext) -> Any:
        if not sample.owned:
            value = trees.fresh(value)
        call = self._stage.call
        try:
            if not load.seeding.stages:  # The usual case, which need not work out the place.
                return call(value, self, sample, load.seed)
            place = sample.epoch, sample.position, *sample.draw_path, *self.spawn, 0
            return load.call_user(self.info, place, call, value, self, sample, load.seed)
        except (TypeError, AttributeError) as error:
            if advice := _advice_for(self._stage.fn, self._stage.verb, value):
                error.add_note(advice)
            raise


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

    def build(self, above: Node, info: StageInfo) -> Node:
        return above.each(_Timing(info))


class _Timing(Op):
    passive = True

    def __init__(self, info: StageInfo) -> None:
        self.info = info

    def observed(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        assert load.observer is not None
        return load.observer.profile(self.info, samples)

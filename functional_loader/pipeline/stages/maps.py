"""The stages that act on one sample, or one batch, at a time."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from functional_loader import trees
from functional_loader.errors import SampleError
from functional_loader.pipeline.batching.collate import Padded
from functional_loader.pipeline.core.draws import Context, entropy, generator
from functional_loader.pipeline.core.load import (
    LoadContext,
    Op,
    Sample,
    Unfit,
    final,
    is_about_the_record,
)
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.seeded_globals import with_seeded_globals
from functional_loader.pipeline.core.site import Shard, StageInfo, function
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.stages.base import Stage

log = logging.getLogger("functional_loader")


@dataclass(frozen=True, eq=False, repr=False)
class UserStage(Stage):
    fn: Callable[..., Any]

    def __post_init__(self) -> None:
        function(f"{self.verb}'s fn", self.fn)

    @property
    def label(self) -> str:
        return f"{self.verb}({getattr(self.fn, '__name__', type(self.fn).__name__)})"

    @property
    def runs_user_code(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False)
class Map(UserStage):
    field: Any = None
    seed_globals: bool = False
    verb = "map"

    @property
    def kind(self) -> str:
        # A plain map draws nothing, so adding one must not renumber those that do.
        return "seeded map" if self.seed_globals and self.verb == "map" else self.verb

    def build(self, above: Node, site: StageInfo) -> Node:
        return above.each(_Call(self, site, getattr(above, "shard", None)))

    def call(self, value: Any, op: "_Call", visit: Sample, seed: int) -> Any:
        return self.fn(value)


class RandomMap(Map):
    verb = "random_map"

    def call(self, value: Any, op: "_Call", visit: Sample, seed: int) -> Any:
        return self.fn(value, generator(op.draw(visit, seed, op.spawn)))


class MapWithContext(Map):
    verb = "map_with_context"

    def call(self, value: Any, op: "_Call", visit: Sample, seed: int) -> Any:
        draws = op.draw(visit, seed, ()), op.draw(visit, seed, op.spawn)
        return self.fn(value, Context(visit.epoch, visit.position, op.shard, *draws))


class _Call(Op):
    def __init__(self, stage: Map, site: StageInfo, shard: Shard | None) -> None:
        self._stage, self.site = stage, site
        self.shard = shard or site.partition
        self.spawn = tuple(shard) if shard and shard.count > 1 else ()

    def draw(self, visit: Sample, seed: int, spawn: tuple[int, ...]) -> bytes:
        return entropy(seed, self.site.salt, visit.epoch, visit.position, *visit.draw_path, *spawn)

    def apply(self, visit: Sample, load: LoadContext) -> None:
        field, sample = self._stage.field, visit.sample
        if field is None:
            visit.sample = self._call(sample, visit, load)
        elif type(sample) is Padded and field not in Padded._fields:
            visit.sample = Padded(self._on_field(sample.data, visit, load), sample.valid)
        else:
            visit.sample = self._on_field(sample, visit, load)
        visit.owned = False  # The function may have returned something that it keeps.

    def _on_field(self, sample: Any, visit: Sample, load: LoadContext) -> Any:
        field, branches = self._stage.field, trees.children(sample)
        if branches is None or field not in branches:
            raise no_field(field, sample)
        return trees.rebuild(sample, {**branches, field: self._call(branches[field], visit, load)})

    def _call(self, value: Any, visit: Sample, load: LoadContext) -> Any:
        if not visit.owned:
            value = trees.fresh(value)
        if not self._stage.seed_globals:
            return self._stage.call(value, self, visit, load.seed)
        draw = self.draw(visit, load.seed, (*self.spawn, 0))
        return with_seeded_globals(draw, lambda: self._stage.call(value, self, visit, load.seed))


def no_field(field: Any, sample: Any) -> Unfit:
    branches: Mapping[Any, Any] | None = trees.children(sample)
    has = f"is a {type(sample).__name__}" if branches is None else f"has {list(branches)}"
    return Unfit(f"there is no field {field!r}: the sample {has}.")


@dataclass(frozen=True, eq=False, repr=False)
class Replace(Stage):
    limit: int
    verb = "on_error"

    def build(self, above: Node, site: StageInfo) -> Node:
        if not isinstance(above, IndexedNode):
            raise site.refuse(
                'can "replace" only in an indexed stream, where a substitute can be drawn. Move it '
                'above the mix, the batch or the data-dependent stage, or use "skip".'
            )
        return above.each(_Substitute(above, site, self.limit))

    def __repr__(self) -> str:
        return f"on_error('replace', limit={self.limit})"


class _Substitute(Op):
    substitutes = True

    def __init__(self, above: IndexedNode, site: StageInfo, limit: int) -> None:
        self._above, self.site, self._limit = above, site, limit

    def recover(self, visit: Sample, load: LoadContext) -> None:
        first, epoch = visit.error, visit.epoch
        for attempt in range(self._limit):
            if not is_about_the_record(visit.error):
                return
            passed_over(visit, "replaced", load)
            draw = entropy(load.seed, self.site.salt, epoch, visit.position, attempt)
            position = int.from_bytes(draw[:16], "little") % self._above.length
            records = self._above.locate(load.seed, epoch, np.array([position])).tolist()
            other = next(self._above.visits(records, epoch, [visit.position], load))
            visit.sample, visit.records, visit.error = other.sample, other.records, other.error
            visit.owned = other.owned
            visit.seconds += other.seconds
            if visit.error is None:
                return
        if is_about_the_record(visit.error):
            why = f"stage {self.site.label!r} tried {self._limit} substitutes, and they failed too"
            visit.error = gave_up(why, first)


def passed_over(visit: Sample, how: str, load: LoadContext) -> None:
    load.host.tally.counts[how] += 1
    log.warning("%s %s: %s", how, load.describe(visit), str(visit.error).partition("\n")[0])


def gave_up(why: str, example: Any) -> SampleError:
    error = SampleError(f"{why}. Mend the data, or raise limit=. One failure: {example}")
    error.stage, error.record = getattr(example, "stage", None), getattr(example, "record", None)
    return final(error)


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Stage):
    title: str | None = None
    iters_per_measurement: int = 1
    verb = "profile"

    def build(self, above: Node, site: StageInfo) -> Node:
        return above.each(_Watch(site))

    @property
    def times(self) -> bool:
        return True


class _Watch(Op):
    passive = True

    def __init__(self, site: StageInfo) -> None:
        self.site = site

    def apply(self, visit: Sample, load: LoadContext) -> None:
        load.host.tally.profiles.setdefault(self.site.id, []).append(visit.seconds)

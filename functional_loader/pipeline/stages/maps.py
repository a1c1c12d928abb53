"""The stages that act on one sample, or one batch, at a time."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from functional_loader import trees
from functional_loader.errors import PipelineError, SampleError
from functional_loader.pipeline.batching.collate import Padded
from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.core.draws import Context, entropy, generator, with_seeded_globals
from functional_loader.pipeline.core.failures import Unfit, final, is_about_the_record
from functional_loader.pipeline.core.load import LoadContext, Op, log
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import Shard, StageInfo, function
from functional_loader.pipeline.indexed.node import IndexedNode, Leaf
from functional_loader.pipeline.stages import traps
from functional_loader.pipeline.stages.base import Stage
from functional_loader.tensors import Array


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


class Map(UserStage):
    field: Any = None
    seed_globals: bool = False
    verb = "map"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.field, Hashable):
            raise PipelineError(
                f"{self.verb}'s field must be one key, not {self.field!r:.60}. Add a {self.verb} "
                "for each field, or leave out field= to get the whole sample."
            )
        traps.warn_if_unseeded(self.fn, self.label)

    @property
    def kind(self) -> str:
        # A plain map draws nothing, so adding one must not renumber those that do.
        return "seeded map" if self.seed_globals and self.verb == "map" else self.verb

    def build(self, above: Node, info: StageInfo) -> Node:
        return above.each(_Call(self, info, above.shard if isinstance(above, BatchNode) else None))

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
    def __init__(self, stage: Map, info: StageInfo, shard: Shard | None) -> None:
        self._stage, self.info = stage, info
        self.shard = shard or info.partition
        self.spawn = tuple(shard) if shard and shard.count > 1 else ()
        self._is_suspect = traps.may_ignore_arrays(stage.fn)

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
        if not self._stage.seed_globals:
            return self._run(value, sample, load.seed)
        draw = self.draw(sample, load.seed, (*self.spawn, 0))
        return with_seeded_globals(draw, lambda: self._run(value, sample, load.seed))

    def _run(self, value: Any, sample: Sample, seed: int) -> Any:
        if not self._is_suspect:
            return self._stage.call(value, self, sample, seed)
        images = traps.images_in(value)  # Before the call, which may edit the sample.
        result = self._stage.call(value, self, sample, seed)
        traps.warn_if_ignored(images, result, self._stage.label)
        return result


def no_field(field: Any, value: Any) -> Unfit:
    branches: Mapping[Any, Any] | None = trees.children(value)
    has = f"is a {type(value).__name__}" if branches is None else f"has {list(branches)}"
    return Unfit(f"there is no field {field!r}: the sample {has}.")


class Replace(Stage):
    limit: int
    errors: tuple[type, ...] = ()
    verb = "on_error"

    def build(self, above: Node, info: StageInfo) -> Node:
        if not isinstance(above, IndexedNode):
            raise info.refuse(
                'can "replace" only in an indexed stream, where a substitute can be drawn. Move it '
                'above the mix, the batch or the data-dependent stage, or use "skip".'
            )
        return above.each(Substitute(info, self, above))

    def __repr__(self) -> str:
        return f"on_error('replace', limit={self.limit})"


@dataclass(eq=False)
class Substitute(Op):
    info: StageInfo
    stage: Replace
    above: IndexedNode
    allowed: Array | None = None
    """The records that have a weight, sorted, where a `sample` below gives others none."""

    def recover(self, sample: Sample, load: LoadContext) -> None:
        first, limit, errors = sample.error, self.stage.limit, self.stage.errors
        for attempt in range(limit):
            if sample.error is None or not is_about_the_record(sample.error, errors):
                return
            passed_over(sample, "replaced", load)
            records = self._draw(load.seed, sample, attempt)
            if load.excluded and load.excludes(self.above.addresses(records.item())):
                continue
            other = next(self.above.samples(records, sample.epoch, [sample.position], load, False))
            sample.value, sample.records, sample.error = other.value, other.records, other.error
            sample.owned = other.owned
        if sample.error and is_about_the_record(sample.error, errors):
            why = f"stage {self.info.label!r} tried {limit} substitutes, and they failed too"
            sample.error = gave_up(why, first)

    def _draw(self, seed: int, sample: Sample, attempt: int) -> Array:
        draw = entropy(seed, self.info.salt, sample.epoch, sample.position, attempt)
        number = int.from_bytes(draw[:16], "little")
        records = self.above.locate(seed, sample.epoch, np.array([number % self.above.length]))
        if self.allowed is None or records[0] in self.allowed:
            return records
        return self.allowed[[number % len(self.allowed)]]


def substituting_among(node: IndexedNode, records: Callable[[], Array]) -> IndexedNode:
    """`node`, with its substitutes confined to these sorted records."""
    changed: dict[int, Op] = {}
    for leaf, first in zip(node.leaves, node.firsts, strict=False):
        for op in leaf.ops:  # An op's own node begins with the first leaf that holds it.
            if isinstance(op, Substitute) and id(op) not in changed:
                own = records() - first
                own = own[(own >= 0) & (own < op.above.firsts[-1])]
                above = substituting_among(op.above, own.view)
                changed[id(op)] = replace(op, above=above, allowed=own)
    leaves = (
        Leaf(reader, tuple(changed.get(id(op), op) for op in ops)) for reader, ops in node.leaves
    )
    return replace(node, leaves=tuple(leaves))


def passed_over(sample: Sample, how: str, load: LoadContext) -> None:
    load.workspace.tally.counts[how] += 1
    log.warning("%s %s: %s", how, load.describe(sample), str(sample.error).partition("\n")[0])


def gave_up(why: str, example: Any) -> SampleError:
    error = SampleError(f"{why}. Mend the data, or raise limit=. One failure: {example}")
    error.stage, error.record = getattr(example, "stage", None), getattr(example, "record", None)
    return final(error)


class Profile(Stage):
    title: str | None = None
    iters_per_measurement: int = 1
    verb = "profile"

    def build(self, above: Node, info: StageInfo) -> Node:
        return above.each(_Watch(info))


class _Watch(Op):
    passive = True

    def __init__(self, info: StageInfo) -> None:
        self.info = info

    def observed(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        assert load.observer is not None
        return load.observer.profile(self.info, samples)

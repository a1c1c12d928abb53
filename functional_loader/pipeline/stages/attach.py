"""`attach`: adds samples of a second, indexed pipeline to each sample.

The sample's place alone decides which records it gets, so nothing is kept in the state and every
host and worker draws the same. Within an epoch the draws go through one permutation of the other
pipeline after another, so its records come equally often.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.hashing import entropy, epoch_key, fold, split
from functional_loader._util.tensors import Array
from functional_loader.order.permutation import permute
from functional_loader.pipeline.failures import Unfit, final
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import LoadContext, Op
from functional_loader.pipeline.node import Member, Node
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import WHOLE, StageInfo, branch_below, branch_of_stage
from functional_loader.pipeline.stages.base import Stage, Stages, build, every_stage

_AT_ONCE = 256
"""Draws are located this many at a time, which costs hardly more than locating one."""


class Attach(Stage):
    """`attach`. The other pipeline is a part of this stage, whose branch is named as in a mix."""

    key: str
    other: Stages = field(repr=False)
    count: int | None = None
    verb = "attach"

    @property
    def label(self) -> str:
        return f"attach({self.key!r})"

    def parts(self, branch: str) -> dict[str, Stages]:
        return {branch_below(branch, self.key): self.other}

    def with_parts(self, change: Callable[[Stages], Stages]) -> Stage:
        return replace(self, other=change(self.other))

    def build(self, upstream: Node, info: StageInfo) -> Node:
        if upstream.gives_batches:
            raise info.refuse("acts on samples. Put it upstream of batch.")
        other = info.once(partial(self._build_other, info))
        return upstream.each(_Attaching(self, info, other))

    def _build_other(self, info: StageInfo) -> IndexedNode:
        branch = branch_below(info.branch, self.key)
        if any(branch in stage.parts(info.branch) for stage in info.upstream):
            raise info.refuse(
                "has the name of a part of the mix, or of an attach, upstream. Use another name."
            )
        other = build(self.other, branch, choices=info.choices)
        if not isinstance(other, IndexedNode):
            raise info.refuse(
                "needs a pipeline with an index: sources, ordering stages and maps. To pass over "
                'its bad records, use on_error("replace") in it, and to select some, a subset.'
            )
        if other.lanes > 1 or other.partition != WHOLE:
            raise info.refuse(
                "draws from the whole of the other pipeline. Leave out its lanes= or partition."
            )
        if not other.length:
            raise info.refuse("has nothing to draw, since the other pipeline is empty.")
        return other


def every_member(stages: Stages, node: Node, branch: str = "") -> Iterator[Member]:
    """The members of `node`, which `stages` built, and the readers of all attached pipelines."""
    yield from node.members()
    for at, stage in every_stage(stages, branch):
        if isinstance(stage, Attach):
            own_branch = branch_below(branch_of_stage(at), stage.key)
            yield from build(stage.other, own_branch).members()


class _Attaching(Op):
    """Loads a sample's draws from `other`. One that fails gives the sample its error and record."""

    def __init__(self, stage: Attach, info: StageInfo, other: IndexedNode) -> None:
        self._stage, self.info, self._other = stage, info, other
        self._located = lru_cache(16)(self._locate)

    def _locate(self, seed: int, epoch: int, path: tuple[int, ...], first: int) -> Array:
        """The records of the draws from number `first` on, up to the end of its permutation."""
        length = self._other.length
        cycle, start = divmod(first, length)
        key = epoch_key(seed, epoch)
        for number in (self.info.salt, cycle, *path):
            key = fold(key, *split(number))
        places = np.arange(start, min(start + _AT_ONCE, length))
        return self._other.locate(seed, epoch, np.asarray(permute(key, length, places)))

    def _draws(self, sample: Sample, load: LoadContext) -> Iterator[tuple[int, int]]:
        """For each of the sample's draws: its record, and the position at which that is loaded."""
        count, path = self._stage.count or 1, (*sample.draw_path, *load.attempts)
        for number in range(sample.position * count, (sample.position + 1) * count):
            offset = number % self._other.length % _AT_ONCE
            record = self._located(load.seed, sample.epoch, path, number - offset).item(offset)
            # The other pipeline's maps draw by position, so no two draws may share one.
            draw = entropy(load.seed, self.info.salt, sample.epoch, number, *path)
            yield record, int.from_bytes(draw[:7], "little")

    def apply(self, sample: Sample, load: LoadContext) -> None:
        why = self._why_unfit(sample.value)
        if why:  # It would hold for every sample, so `on_error` must not pass over it.
            sample.error = final(load.failure(self.info, sample, Unfit(why)))
            return
        # The value is held while others are read, and those may come from the same source.
        value = sample.value if sample.owned else trees.fresh(sample.value)
        values, records = [], sample.records
        for record, position in self._draws(sample, load):
            if load.excluded:
                record = self._other.substitute(record, sample.epoch, load)
            drawn = self._other.samples(np.array([record]), sample.epoch, [position], load, False)
            attached = next(drawn)
            if attached.error:
                sample.error, sample.records = attached.error, attached.records
                return
            values.append(attached.value if attached.owned else trees.fresh(attached.value))
            records += attached.records
        sample.value = {**value, self._stage.key: values if self._stage.count else values[0]}
        sample.records, sample.owned = records, True
        load.marked(sample)

    def _why_unfit(self, value: Any) -> str:
        if not isinstance(value, Mapping):
            return f"the sample is a {type(value).__name__}. Make it a dict in a map upstream."
        if self._stage.key in value:
            return "the sample has a field of that name already. Use another name."
        return ""

    def survey(self, sample: Sample, load: LoadContext) -> None:
        for record, position in self._draws(sample, load):
            sample.records += self._other.surveyed(record, sample.epoch, position, load).records

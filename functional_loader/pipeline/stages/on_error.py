"""`on_error`: a failed sample is left out, or another record takes its place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array
from functional_loader.errors import SampleError
from functional_loader.pipeline.draws import entropy
from functional_loader.pipeline.failures import final, is_about_the_record
from functional_loader.pipeline.indexed import IndexedNode, Leaf
from functional_loader.pipeline.load import LoadContext, Op, log
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.filters import WindowStage


class Skip(WindowStage):
    limit: int | None = None
    errors: tuple[type, ...] = ()
    verb = "on_error"

    @property
    def kind(self) -> str:
        return "skip"

    def apply(
        self, samples: Iterator[Sample], info: StageInfo, load: LoadContext
    ) -> Iterator[Sample]:
        skipped = 0
        for sample in samples:
            if sample.error is None:
                sample.value, sample.owned = trees.fresh(sample.value), True
            elif is_about_the_record(sample.error, self.errors):
                if skipped != self.limit:
                    skipped += 1
                    _passed_over(sample, "skipped", load)
                    continue
                why = f"stage {info.label!r} met over {self.limit} failures in one window"
                sample.error = _gave_up(why, sample.error)
            yield sample

    def __repr__(self) -> str:
        return f"on_error('skip'{'' if self.limit is None else f', limit={self.limit}'})"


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
            _passed_over(sample, "replaced", load)
            records = self._draw(load.seed, sample, attempt)
            if load.excluded and load.excludes(self.above.addresses(records.item())):
                continue
            other = next(self.above.samples(records, sample.epoch, [sample.position], load, False))
            sample.value, sample.records, sample.error = other.value, other.records, other.error
            sample.owned = other.owned
        if sample.error and is_about_the_record(sample.error, errors):
            why = f"stage {self.info.label!r} tried {limit} substitutes, and they failed too"
            sample.error = _gave_up(why, first)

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


def _passed_over(sample: Sample, how: str, load: LoadContext) -> None:
    load.workspace.tally.counts[how] += 1
    log.warning("%s %s: %s", how, load.describe(sample), str(sample.error).partition("\n")[0])


def _gave_up(why: str, example: Any) -> SampleError:
    error = SampleError(f"{why}. Mend the data, or raise limit=. One failure: {example}")
    error.stage, error.record = getattr(example, "stage", None), getattr(example, "record", None)
    return final(error)

"""`on_error`: a failed sample is left out, or another record takes its place.

Skipping is a data-dependent stage, like a filter. A substitute is drawn by the failed sample's
position, so every host and every retry draws the same one. Downstream of `group` the batches are
already laid out, so there a substitute comes from the samples that have the same key.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, ClassVar

import numpy as np

from functional_loader._util import trees
from functional_loader._util.hashing import entropy
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SampleError
from functional_loader.pipeline.failures import final, is_about_the_record
from functional_loader.pipeline.indexed import IndexedNode, Leaf
from functional_loader.pipeline.load import LoadContext, Op, log, run_each
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import sorting_of
from functional_loader.pipeline.stages.filters import WindowStage
from functional_loader.pipeline.windows.grouping import Sorting
from functional_loader.pipeline.windows.window_node import FILLER, GroupOp, Peers, WindowNode

_SUBSTITUTES = 16
"""How many substitutes are tried for one sample, by default."""


class Skip(WindowStage):
    """`on_error("skip")`, anywhere but downstream of `group`."""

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
                sample.error = _gave_up(f"{why}. Mend the data, or raise limit=", sample.error)
            yield sample

    def __repr__(self) -> str:
        return f"on_error('skip'{'' if self.limit is None else f', limit={self.limit}'})"


class Replace(Stage):
    """`on_error("replace")`."""

    limit: int
    errors: tuple[type, ...] = ()
    verb = "on_error"
    skips: ClassVar[bool] = False
    """Whether a substitute is only filler, which keeps the shape of its batch."""

    def build(self, upstream: Node, info: StageInfo) -> Node:
        if isinstance(upstream, WindowNode) and isinstance(upstream.last, Sorting):
            *earlier, (ops, _) = upstream.steps
            sorting = upstream.last.passing_over(self._leaves_out)
            grouped = replace(upstream, steps=(*earlier, (ops, sorting)))
            return grouped.each(SubstituteInGroup(info, self))
        if sorting_of(upstream):  # Its keys are stated, so every sample has one.
            return upstream.each(SubstituteInGroup(info, self))
        if not isinstance(upstream, IndexedNode):
            raise info.refuse(
                'can "replace" only in an indexed stream or downstream of group, where a '
                "substitute can be drawn. Move it upstream of the mix, the batch or the "
                'data-dependent stage, or use "skip".'
            )
        return upstream.each(Substitute(info, self, upstream))

    def _leaves_out(self, failed: Sample, load: LoadContext) -> bool:
        """A sample that failed before it had a key belongs to no batch, and needs no substitute."""
        if not failed.error or not is_about_the_record(failed.error, self.errors):
            return False
        _passed_over(failed, "skipped", load)
        return True

    def __repr__(self) -> str:
        return f"on_error('replace', limit={self.limit})"


class SkipInGroup(Replace):
    """`on_error("skip")` downstream of `group`. The batch drops the row, or marks it invalid."""

    skips = True

    def __repr__(self) -> str:
        return "on_error('skip')"


def on_error(
    upstream: Node, action: str, limit: int | None, errors: tuple[type, ...], name: str | None
) -> Stage:
    """The stage for `Pipeline.on_error` downstream of this node."""
    if action == "replace":
        return Replace(limit or _SUBSTITUTES, errors, name=name)
    if not sorting_of(upstream):
        return Skip(limit, errors, name=name)
    if limit is not None:
        raise PipelineError(
            'on_error("skip") cannot count a window\'s failures downstream of group, where each '
            "host loads only its own rows. Leave out limit=."
        )
    return SkipInGroup(_SUBSTITUTES, errors, name=name)


@dataclass(eq=False)
class _Recovery(Op):
    """Puts the first substitute that loads in a failed sample's place."""

    info: StageInfo
    stage: Replace

    def substitutes(self, failed: Sample, load: LoadContext) -> Iterator[Sample | None]:
        """Loads one substitute for each attempt, or gives None where it is excluded."""
        raise NotImplementedError

    def recover(self, sample: Sample, load: LoadContext) -> None:
        first_error, stage = sample.error, self.stage
        if not first_error or not is_about_the_record(first_error, stage.errors):
            return
        tried = 0
        for other in islice(self.substitutes(replace(sample), load), stage.limit):
            tried += 1
            if other is None:
                continue
            _passed_over(sample, "skipped" if stage.skips else "replaced", load)
            sample.value, sample.records, sample.error = other.value, other.records, other.error
            sample.owned = other.owned
            if stage.skips:
                sample.valid = FILLER
            if not sample.error or not is_about_the_record(sample.error, stage.errors):
                return
        if tried == stage.limit:
            why = f"tried {tried} substitutes, and they failed too. Mend the data, or raise limit="
        else:
            why = (
                "finds no other sound sample with this key in the window. Mend the data, or leave "
                "the record out with a filter upstream of group"
            )
        sample.error = _gave_up(f"stage {self.info.label!r} {why}", first_error)

    def _number(self, failed: Sample, attempt: int, load: LoadContext) -> int:
        draw = entropy(load.seed, self.info.salt, failed.epoch, failed.position, attempt)
        return int.from_bytes(draw[:16], "little")


@dataclass(eq=False)
class Substitute(_Recovery):
    """Draws substitutes from the indexed stream upstream of it."""

    upstream: IndexedNode
    allowed: Array | None = None
    """The records that have a weight, sorted, where a `sample` downstream gives others none."""

    def substitutes(self, failed: Sample, load: LoadContext) -> Iterator[Sample | None]:
        upstream = self.upstream
        for attempt in count():
            number = self._number(failed, attempt, load)
            records = upstream.locate(load.seed, failed.epoch, np.array([number % upstream.length]))
            if self.allowed is not None and records[0] not in self.allowed:
                records = self.allowed[[number % len(self.allowed)]]
            if load.excludes(upstream.addresses(records.item())):
                yield None
            else:
                retry = replace(load, attempts=(*load.attempts, attempt))
                yield next(upstream.samples(records, failed.epoch, [failed.position], retry, False))


@dataclass(eq=False)
class SubstituteInGroup(_Recovery, GroupOp):
    """Draws substitutes from the window's samples that have the failed one's key."""

    peers: Peers | None = None
    upstream_ops: tuple[Op, ...] = ()

    def __post_init__(self) -> None:
        self.skips_rows = self.stage.skips

    def in_group(self, peers: Peers, upstream: tuple[Op, ...]) -> Op:
        return replace(self, peers=peers, upstream_ops=upstream)

    def substitutes(self, failed: Sample, load: LoadContext) -> Iterator[Sample | None]:
        assert self.peers
        for attempt, peer in enumerate(self.peers(self._number(failed, 0, load), load)):
            if peer.records != failed.records and not load.excludes(peer.records):
                # It makes the draws that the failed sample would have made.
                peer.epoch, peer.position = failed.epoch, failed.position
                peer.draw_path = failed.draw_path
                retry = replace(load, attempts=(*load.attempts, attempt))
                yield next(run_each(self.upstream_ops, [peer], retry))


def substituting_among(node: IndexedNode, records: Callable[[], Array]) -> IndexedNode:
    """`node`, with its substitutes confined to these sorted records."""
    changed: dict[int, Op] = {}
    for leaf, first in zip(node.leaves, node.firsts, strict=False):
        for op in leaf.ops:  # The op numbers records from the first leaf that holds it.
            if isinstance(op, Substitute) and id(op) not in changed:
                own = records() - first
                own = own[(own >= 0) & (own < op.upstream.firsts[-1])]
                upstream = substituting_among(op.upstream, own.view)
                changed[id(op)] = replace(op, upstream=upstream, allowed=own)
    leaves = (
        Leaf(reader, tuple(changed.get(id(op), op) for op in ops)) for reader, ops in node.leaves
    )
    return replace(node, leaves=tuple(leaves))


def _passed_over(sample: Sample, how: str, load: LoadContext) -> None:
    load.workspace.tally.counts[how] += 1
    log.warning("%s %s: %s", how, load.describe(sample), str(sample.error).partition("\n")[0])


def _gave_up(why: str, example: Any) -> SampleError:
    """An error that no further `on_error` can pass over, with one failure as its `example`."""
    error = SampleError(f"{why}. One failure: {example}")
    error.stage, error.record = getattr(example, "stage", None), getattr(example, "record", None)
    return final(error)

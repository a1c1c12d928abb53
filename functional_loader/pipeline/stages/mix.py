"""The stage that begins a mix, and the checks on its weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Real
from typing import Any

from functional_loader._util.arguments import integer
from functional_loader.errors import PipelineError
from functional_loader.order import mixture
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node, SampleNode
from functional_loader.pipeline.plan import Entries, PlanContext, Planning, Span, entry
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import (
    Drawn,
    MixNode,
    MixPart,
    Schedule,
    Shares,
    names_digest,
)
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo, branch_below
from functional_loader.pipeline.stages.base import Stage, Stages, build, fingerprint_of
from functional_loader.pipeline.stages.compose import in_lane

# JOINED: A mix of batched parts: each step is a whole batch of one part.


@dataclass(eq=False, repr=False)
class WholeBatches(SampleNode):
    """A part's batches, as the endless items that a mix draws. It only plans.

    Its entry in the carry is the epoch and the cursor of the part's own steps.
    """

    batches: BatchNode

    endless = True

    def __post_init__(self) -> None:
        self.name = self.batches.info.entry("batch")

    def inputs(self) -> Sequence[Node]:
        return [self.batches]

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        epoch, own = entry(carry, self.name, (0, 0), adopt)
        carry[self.name] = epoch, self.batches.samples.admit(carry, own, adopt)
        return cursor

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[list[Span]]]]:
        taken = []
        for position in range(cursor, cursor + count):
            spans, own_epoch, own_cursor = yield from self.batches.plan(
                context, *context.carry[self.name]
            )
            context.carry[self.name] = own_epoch, own_cursor
            taken.append(Span(epoch, position, 1, spans))
        return taken

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        epoch, cursor = context.carry[self.name]
        context.carry[self.name] = yield from self.batches.skip(context, epoch, cursor, count)


@dataclass(eq=False, repr=False)
class MixedBatches(BatchNode):
    samples: MixNode

    what = "a mix of batches, since it acts on samples. Put it in the parts, above their batch."

    def __post_init__(self) -> None:
        super().__post_init__()
        nodes = (part.node for part in self.samples.parts)
        self._parts = [node.batches for node in nodes if isinstance(node, WholeBatches)]
        if len(self._parts) < len(self.samples.parts):
            raise self.info.refuse("has parts with batch and parts without. Batch all or none.")
        if len({(part.shard, part.runs) for part in self._parts}) > 1:
            raise self.info.refuse("has parts that are sharded differently. Shard below the mix.")
        self.shard, self.runs = self._parts[0].shard, self._parts[0].runs

    def _drawn(self, spans: list[Span[Drawn]]) -> tuple[BatchNode, list[Span]]:
        """The one part that a step draws, and the spans of that part's batch."""
        ((number, (item,)),) = spans[0].detail.spans.items()
        return self._parts[number], item.detail

    def resolve(self, spans: list[Span[Drawn]]) -> tuple[BatchNode, list[Span]]:
        part, own = self._drawn(spans)
        return part.resolve(own)

    def check_divides(self, count: int, called: str) -> None:
        for part in self._parts:
            part.check_divides(count, called)

    def sharded(self, info: StageInfo, runs: tuple[int, ...], count: int) -> BatchNode:
        self.check_shardable(info)
        if any(not op.passive for part in self._parts for op in part.ops):
            raise info.refuse("cannot follow the maps below a part's batch. Shard in each part.")
        shards = iter([WholeBatches(part.sharded(info, runs, count)) for part in self._parts])
        return replace(self, samples=self.samples.with_parts(lambda _: next(shards)))

    def _collated(self, spans: list[Span[Drawn]], load: LoadContext) -> Iterator[Sample]:
        part, own = self._drawn(spans)
        yield Sample(part.load(own, load), (), spans[0].epoch, spans[0].start)


class Mix(Stage):
    pipelines: dict[str, Stages]
    """Sorted by name, so that the order in which the user wrote them changes nothing."""
    schedule: Schedule
    length: int | None
    tokens: tuple[float, ...] | None = None
    """Each part's mean length, where the weights were shares of tokens."""
    verb = "mix"

    def parts(self, branch: str) -> dict[str, Stages]:
        return {branch_below(branch, name): part for name, part in self.pipelines.items()}

    def with_parts(self, change: Callable[[Stages], Stages]) -> Stage:
        return replace(self, pipelines={name: change(p) for name, p in self.pipelines.items()})

    def build(self, above: Node, info: StageInfo) -> Node:
        parts = tuple(_part(name, stages, info) for name, stages in self.pipelines.items())
        lanes = info.lane.own.count if info.lane else 1  # A schedule counts all lanes' samples.
        schedule = tuple((-(-start // lanes), shares) for start, shares in self.schedule)
        node = MixNode(info, parts, schedule, self.length)
        if odd := [part.name for part in parts if part.node.lanes != node.lanes]:
            raise info.refuse(f"needs shuffle(lanes={node.lanes}) in the part {odd[0]!r} too.")
        if any(isinstance(part.node, WholeBatches) for part in parts):
            return MixedBatches(node, 1, "keep", info)
        return node

    def reweighed(self, weights: Any) -> tuple[int, ...]:
        """The carry's entry for these weights: a digest of the parts' names, and their shares."""
        names = list(self.pipelines)
        (_, shares), *later = schedule_of(names, weights, self.tokens)
        if later:
            raise PipelineError(
                "reweigh takes one weight for each part. Give a schedule to fl.mix."
            )
        return names_digest(names), *shares

    def ordering(self) -> Any:
        return ["mix", self.length]

    def __repr__(self) -> str:
        shares = zip(self.pipelines, self.schedule[0][1], strict=True)
        shown = [f"{name}={share / mixture.TICKETS:.3g}" for name, share in shares]
        shown[6:] = [f"{len(shown) - 6} more"] if len(shown) > 6 else []
        shown += [f"{len(self.schedule)} phases"] * (len(self.schedule) > 1)
        shown += [f"length={self.length}"] * (self.length is not None)
        return f"mix({', '.join(shown)})"


def _part(name: str, stages: Stages, info: StageInfo) -> MixPart:
    branch = branch_below(info.branch, name)
    try:
        built = build(stages, branch, info.lane)
        node = WholeBatches(built) if isinstance(built, BatchNode) else in_lane(built, info)
    except PipelineError as error:
        raise PipelineError(f"In the part {name!r}: {error}") from None
    if isinstance(built, BatchNode) and isinstance(built.samples, LanesNode):
        raise info.refuse(f"cannot take the batches of lanes in {name!r}. Batch below the mix.")
    digest = cache(partial(fingerprint_of, stages, built))
    part = MixPart(name, branch_below(info.scope, name), node, digest, info.lane is not None)
    if node.length == 0:
        raise part.empty()
    return part


def schedule_of(names: list[str], weights: Any, tokens: Sequence[float] | None = None) -> Schedule:
    """Checks `mix`'s weights. In a schedule, a phase may leave out a part that it does not draw."""
    if not isinstance(weights, Mapping) or not weights:
        raise PipelineError(f"mix's weights must be a dict with a weight for each of {names}.")
    phases = weights if all(isinstance(w, Mapping) for w in weights.values()) else {0: weights}
    starts = {integer("A key of mix's schedule", start, 0): w for start, w in phases.items()}
    if 0 not in starts:
        raise PipelineError(f"mix's schedule must begin at sample 0, not at {min(starts)}.")
    weighted = {name for phase in starts.values() for name in phase}
    if unknown := weighted - set(names):
        raise PipelineError(f"mix has a weight for {unknown.pop()!r}, but its parts are {names}.")
    if missing := set(names) - weighted:
        raise PipelineError(f"mix has no weight for the part {min(missing)!r}. It may be 0.")
    return tuple((start, _shares(names, starts[start], tokens)) for start in sorted(starts))


def _shares(names: list[str], weights: Mapping[str, Any], tokens: Sequence[float] | None) -> Shares:
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise PipelineError(f"mix's weight for {name!r} is {weight!r}, not a number from 0 up.")
    if not any(weights.values()):
        raise PipelineError("mix's weights are all 0, so it has nothing to draw.")
    each = zip(names, tokens or [1] * len(names), strict=True)
    return mixture.shares([float(weights.get(name, 0)) / mean for name, mean in each])

"""A mix of batched parts: each step is a whole batch of one part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Node, SampleNode
from functional_loader.pipeline.core.plan import Entries, PlanContext, Planning, Span, entry
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.mixing.node import Drawn, MixNode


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

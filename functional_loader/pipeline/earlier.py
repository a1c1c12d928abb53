"""Works out, from a state's notes, the pipeline as it was before its data grew.

A source has *grown* if it has more records or parts than the state's note `~sizes` says, and the
first ones are still those that the other notes describe. Any other change gets a sentence that says
what happened. Data in memory has no checksum, so its first records are taken to be the old ones.
"""

import copy
from dataclasses import replace
from typing import Any

from functional_loader.order.orders import InPlace
from functional_loader.pipeline.data_checks import Size, SourceNotes, differ, sizes_in
from functional_loader.pipeline.indexed import IndexedNode, Leaf
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Entries
from functional_loader.pipeline.site import StageInfo, branch_of_stage, part_scope
from functional_loader.pipeline.stages.base import Stage, Stages, build, every_stage
from functional_loader.pipeline.stages.grown_split import GrownSplit
from functional_loader.pipeline.stages.ordering import Slice
from functional_loader.pipeline.stages.sources import Concat, FromSource, FromStream
from functional_loader.sources.adapters.description import describe

_NOT_AT_THE_END = (
    "has files that were inserted, renamed or removed, not just added at the end. New files must "
    "be listed after all the old ones."
)
_REWRITTEN = "has old files or records that have changed. New records must go into new files."


class _FirstRecords(FromSource):
    """A source of which only the first `size` records count. They keep their numbers."""

    size: int = 0

    def build(self, upstream: Node, info: StageInfo) -> Node:
        node = super().build(upstream, info)
        assert isinstance(node, IndexedNode)
        reader = copy.copy(node.leaves[0].reader)
        reader.blocks = reader.blocks and reader.blocks.sliced(range(self.size))
        return replace(node, leaves=(Leaf(reader),), order=InPlace(self.size, reader.blocks))


class Earlier:
    """The stages that a state was made with, as far as they differ by added data.

    Attributes:
        stages: The pipeline's, with only the old records of each source that has grown.
        grown: The branches of those sources.
        obstacles: By the trunk or the mix's part that it is in, why growth there is not exact.
        leaks: A sentence for each `split` whose records would change sides.
    """

    def __init__(self, stages: Stages, carry: Entries) -> None:
        self._carry, self._sizes = carry, sizes_in(carry)
        self.grown: list[str] = []
        self.obstacles: dict[str, str] = {}
        self.leaks: list[str] = []
        self.stages = self._of_branch(stages, "")

    def _of_branch(self, stages: Stages, branch: str) -> Stages:
        earlier: Stages = ()
        grown_before = len(self.grown)
        for stage in stages:
            if isinstance(stage, FromSource | FromStream):
                stage = self._of_source(stage, branch)
            elif not earlier:  # An attached pipeline is a part too, but decides no order.
                stage = self._of_parts(stage, branch)
            elif len(self.grown) > grown_before:
                stage = self._of_subset(stage, earlier, branch)
            earlier += (stage,)
        return earlier

    def _of_parts(self, stage: Stage, branch: str) -> Stage:
        parts = stage.parts(branch)
        if isinstance(stage, Concat):
            stage = self._without_new_parts(stage, branch)
            parts = stage.parts(branch)
        grown_before, has_grown, earlier = len(self.grown), [], []
        for own, stages in parts.items():
            earlier.append(self._of_branch(stages, own))
            has_grown.append(len(self.grown) > grown_before)
        is_inserted = isinstance(stage, Concat) and any(has_grown[:-1])
        if is_inserted and isinstance(build((stage,), branch), IndexedNode):
            self.obstacles[part_scope(branch)] = (
                "Records were added to a part of concat that is not its last, so they are inserted "
                "among the old ones. Give the new records a last part of their own."
            )
        remaining = iter(earlier)
        return stage.with_parts(lambda _: next(remaining))

    def _without_new_parts(self, concat: Concat, branch: str) -> Stage:
        """A concat without the parts at its end that the state does not know."""
        known = 0
        for number, (own, stages) in enumerate(concat.parts(branch).items(), 1):
            branches = (branch_of_stage(at) for at, _ in every_stage(stages, own))
            if any(Size.key(each) in self._sizes for each in branches):
                known = number
        if known in (0, len(concat.pipelines)):
            return concat
        self.grown.append(f"{branch}#{known}")
        return replace(concat, pipelines=concat.pipelines[:known])

    def _of_source(self, stage: FromSource | FromStream, branch: str) -> Stage:
        notes = SourceNotes(branch, stage)
        then, now = self._sizes.get(Size.key(branch)), notes.size
        if then is None or then == now:
            return stage
        checksums = self._carry.get(notes.name, ())
        if now.count < then.count:
            why: str | None = f"has fewer records or files: {now.count:,}, not {then.count:,}."
        elif isinstance(stage, FromStream):
            why = _why_not_more_parts(stage, then, checksums)
        else:
            why = _why_not_more_records(stage.source, then, checksums)
        if why:
            self.obstacles[part_scope(branch)] = f"{stage!r:.200} {why}"
            return stage
        self.grown.append(branch)
        if isinstance(stage, FromStream):
            return stage.with_first_parts(then.count)
        return _FirstRecords(stage.source, stage.seed_globals, then.count, name=stage.name)

    def _of_subset(self, stage: Stage, upstream: Stages, branch: str) -> Stage:
        """A stage downstream of data that has grown. Slices and splits depend on its length."""
        is_split = getattr(stage, "is_split", False)
        if not (is_split or isinstance(stage, Slice)) or part_scope(branch) in self.obstacles:
            return stage
        node = build(upstream, branch)
        assert isinstance(node, IndexedNode)
        if isinstance(stage, Slice):
            start, stop, step = stage.picked.start, stage.picked.stop, stage.picked.step
            return replace(stage, picked=range(start, min(stop, node.length), step))
        if isinstance(stage, GrownSplit):
            return stage.before(node.length)
        self.leaks.append(
            f"split would move old records to another side. Give it grown_from={node.length}, "
            "here and wherever else this data is split, and leave that in the script."
        )
        self.obstacles[part_scope(branch)] = ""
        return stage


def _why_not_more_parts(stream: FromStream, then: Size, saved: tuple[int, ...]) -> str | None:
    earlier = SourceNotes("", stream.with_first_parts(then.count))
    if earlier.size != then:
        return _NOT_AT_THE_END
    return _REWRITTEN if differ(saved, earlier.note) else None


def _why_not_more_records(source: Any, then: Size, saved: tuple[int, ...]) -> str | None:
    offers = describe(source)
    if saved:
        found = offers.earlier_checksums(saved[::3], then.count)
        if found is None:
            return "has changed, and cannot tell whether its first records are the old ones."
        if tuple(checksum[1] for checksum in found) != saved[1::3]:
            return _NOT_AT_THE_END
        return None if tuple(checksum[2] for checksum in found) == saved[2::3] else _REWRITTEN
    identities = [
        leaf.earlier_identities().get(then.count, identity)
        for leaf in offers.leaves
        for identity in leaf.identities
    ]
    if Size.of([then.count, *identities]) != then:
        return "has another identity, so it is not the old data with records added at the end."
    return None

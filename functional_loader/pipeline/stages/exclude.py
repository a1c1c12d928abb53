"""`exclude`: the listed records are never given, and a state fits any list of them.

Windows are computed as if nothing were excluded. By default every other sample keeps its place, and
the records matter only when a batch is loaded: `pack` makes padding of them, `combine` leaves them
out of their lists, and other nodes load a substitute in their rows. With `skip`, the other samples
close up. `with_skips` then adds the nodes that pass over the records as a step is planned.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util.arguments import integer
from functional_loader._util.tensors import Array, to_numpy
from functional_loader.errors import PipelineError
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.node import Member, Node, every_node
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.record_sets import Excluded, RecordSet
from functional_loader.pipeline.routers.lanes import LanesNode
from functional_loader.pipeline.routers.mix_node import MixNode
from functional_loader.pipeline.routers.router import Router
from functional_loader.pipeline.site import (
    StageInfo,
    branch_of_stage,
    is_within,
    leads_to,
    without_lane,
)
from functional_loader.pipeline.skipping import SkippingNode
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.streams import StreamFeed
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.window_node import WindowNode

_Source: TypeAlias = SourceReader | StreamFeed

_TAKES = (
    'exclude takes what explain lists, (source, record) pairs such as ("source", 12), an array of '
    "record numbers or a mask, or a dict of such arrays by source"
)


class Exclude(Stage):
    """Adds no node. The `Program` collects the records, for its loads and for `with_skips`."""

    records: dict[str, RecordSet]
    """By the branch of their source, as seen from this stage's own."""
    skip: bool = False
    verb = "exclude"

    @staticmethod
    def of(records: Any, skip: bool, members: Iterable[Member], name: str | None) -> "Exclude":
        """The stage for the arguments of `Pipeline.exclude`. It refuses unknown records."""
        sources = _Sources(members)
        if isinstance(records, Mapping):
            found: dict[str, RecordSet] = {}
            for title, numbers in records.items():
                found |= _from_array(numbers, sources.named(str(title)))
            return Exclude(found, skip, name=name)
        is_array = hasattr(records, "dtype") and getattr(records, "ndim", 0) == 1
        if is_array and to_numpy(records).dtype.kind != "O":
            return Exclude(_from_array(records, sources.only()), skip, name=name)
        if not isinstance(records, Iterable):
            raise PipelineError(f"{_TAKES}, not {records!r:.60}.")
        listed = list(records)
        if listed and isinstance(listed[0], int | np.integer | np.bool_):
            return Exclude(_from_array(listed, sources.only()), skip, name=name)
        return Exclude(_from_pairs(listed, sources), skip, name=name)

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return upstream

    def within(self, part: str, parts: Iterable[str]) -> "Exclude":
        """This stage, moved from downstream of a mix into one of the branches `parts`."""
        records = {}
        for branch, own in self.records.items():
            if leads_to(branch, part):
                records[branch.removeprefix(part)] = own
            elif not any(leads_to(branch, other) for other in parts):
                records[branch] = own  # They are attached downstream of the mix.
        return replace(self, records=records)

    def __repr__(self) -> str:
        count = sum(map(len, self.records.values()))
        return f"exclude({count:,} records{', skip=True' if self.skip else ''})"


class _Sources:
    """The sources upstream of an `exclude`, by the names that users know. Lanes count once."""

    def __init__(self, members: Iterable[Member]) -> None:
        by_branch = {each.info.branch: each for each in members if isinstance(each, _Source)}
        self._by_title: dict[str, list[_Source]] = {}
        for source in by_branch.values():
            self._by_title.setdefault(source.title or "source", []).append(source)

    def named(self, title: str) -> list[_Source]:
        if title not in self._by_title:
            raise PipelineError(
                f"exclude names the source {title!r}, but there are only {sorted(self._by_title)}."
            )
        return self._by_title[title]

    def only(self) -> list[_Source]:
        if len(self._by_title) > 1:
            raise PipelineError(
                "exclude cannot tell which source these records are of. Give a dict of them by "
                f"source, with keys from {sorted(self._by_title)}."
            )
        return next(iter(self._by_title.values()))


def _from_array(given: Any, namesakes: list[_Source]) -> dict[str, RecordSet]:
    """The records that a mask or a collection of numbers names, for each of these sources."""
    records: Array = np.asarray(
        list(given) if isinstance(given, set | frozenset) else to_numpy(given)
    )
    if records.ndim != 1 or (records.size and records.dtype.kind not in "biu"):
        raise PipelineError(f"{_TAKES}, not {records.dtype}{list(records.shape)}.")
    if records.dtype == bool:
        sizes = [source.size for source in namesakes if isinstance(source, SourceReader)]
        if len(records) not in sizes:
            has = f"has {max(sizes):,} records" if sizes else "is a stream"
            raise PipelineError(
                f"exclude has a mask of {len(records):,} entries, but its source {has}. Give the "
                "numbers of the records instead, as np.flatnonzero(mask) does."
            )
    elif records.size:
        integer("An excluded record", records.min().item(), 0)
        namesakes = _having(namesakes, records.max().item(), None)
    else:
        records = np.zeros(0, bool)
    shared = RecordSet(records)
    return {source.info.branch: shared for source in namesakes}


def _from_pairs(listed: list[Any], sources: _Sources) -> dict[str, RecordSet]:
    numbers: dict[str, list[int]] = defaultdict(list)
    for record in listed:
        if isinstance(record, tuple | list) and len(record) == 5:
            record = record[1:4]  # From `explain`, perhaps by way of JSON.
        if not isinstance(record, tuple | list) or len(record) not in (2, 3):
            raise PipelineError(f"{_TAKES}, not {record!r:.60}.")
        title, index, part = (*record, None)[:3]
        index = integer("An excluded record", index, 0)
        for source in _having(sources.named(str(title)), index, part):
            numbers[source.info.branch].append(source.address(index, part)[1])
    return {branch: RecordSet(np.array(own, np.int64)) for branch, own in numbers.items()}


def _having(namesakes: list[_Source], index: int, part: str | None) -> list[_Source]:
    """Those of the sources that have this record. At least one must."""
    found, refusals = [], []
    for source in namesakes:
        try:
            source.address(index, part)
            found.append(source)
        except PipelineError as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[0]
    return found


def excluded_by(stages: Mapping[str, Exclude], members: Iterable[Member]) -> Excluded:
    """The records that these stages, which are given by their ids, name in these sources."""
    by_branch = defaultdict(list)
    for at, stage in stages.items():
        for branch, records in stage.records.items():
            by_branch[branch_of_stage(at) + branch].append(records)
    branches = {each.id: each.info.branch for each in members if isinstance(each, _Source)}
    return Excluded((id, own) for id, branch in branches.items() for own in by_branch[branch])


def with_skips(node: Node, stages: Mapping[str, Exclude]) -> Node:
    """`node`, passing over the records of these stages, which are given by their ids.

    A stage acts where the samples of its branch are next taken for a batch, or by a mix that feeds
    no window. Further upstream, it would change what the numbers in a state mean.
    """
    if not stages:
        return node
    if isinstance(node, BatchNode):
        skipping = replace(node, samples=with_skips(node.samples, stages))
        if node.shard:
            skipping.check_divides(node.shard.count, "With exclude(skip=True), shards cannot split")
        return skipping
    if isinstance(node, LanesNode):
        lanes = node
        return replace(lanes, build=lambda lane: with_skips(lanes.node_of(lane), stages))
    if isinstance(node, MixNode):
        own = {at: stage for at, stage in stages.items() if is_within(node.info.id, at)}
        shared = own if node.gives_batches else {}
        node = node.with_parts(lambda part: with_skips(part.node, shared | _in(part.key, stages)))
        return node if node.gives_batches or not own else _skipping(node, own)
    if isinstance(node, Router) and node.gives_batches:
        return node.with_inputs(lambda part: with_skips(part, stages))
    return _skipping(node, stages)


def _in(scope: str, stages: Mapping[str, Exclude]) -> dict[str, Exclude]:
    """Those of the stages that stand in a mix's part. Its scope may begin with a lane."""
    part = without_lane(scope)
    return {at: stage for at, stage in stages.items() if leads_to(branch_of_stage(at), part)}


def _skipping(node: Node, stages: Mapping[str, Exclude]) -> Node:
    for upstream in every_node(node):
        steps = [step for _, step in upstream.steps] if isinstance(upstream, WindowNode) else []
        laid_out = [step.info.label for step in steps if isinstance(step, Grouping)]
        if upstream.counts_groups:
            laid_out = ["group"]
        if laid_out and (upstream is node or excluded_by(stages, upstream.members())):
            raise PipelineError(
                f"exclude(skip=True) cannot close up what {laid_out[0]} has laid out, since a "
                "state would then fit only one list. Leave out skip=True, and the records still "
                "never come."
            )
    return SkippingNode(node, excluded_by(stages, node.members()))


def check_excludable(node: Node) -> None:
    """Refuses a pipeline in which a data-dependent stage is downstream of a `pack` or `combine`.

    A document can be taken only out of rows that are assembled when their batch is loaded.
    """
    for windows in _window_nodes(node):
        steps = [step for each in _window_nodes(windows) for _, step in each.steps]
        for step in steps:
            if step.joins and step is not windows.last:
                raise PipelineError(
                    f"exclude would change rows of {step.info.label} on which a stage downstream "
                    "depends, so other samples would move. Put that stage upstream of "
                    f"{step.info.label}."
                )


def _window_nodes(node: Node) -> list[WindowNode]:
    return [each for each in every_node(node) if isinstance(each, WindowNode)]

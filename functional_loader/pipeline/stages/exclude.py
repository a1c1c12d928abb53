"""`exclude`: the listed records are never given, and every other sample keeps its place.

Windows are computed as if nothing were excluded, so no state changes. The records matter only when
a batch is loaded: `pack` makes padding of them, `combine` leaves them out of their lists, and
other nodes load a substitute in their rows.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from functional_loader._util.arguments import integer
from functional_loader.errors import PipelineError
from functional_loader.pipeline.node import Member, Node, every_node
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.sample import Address
from functional_loader.pipeline.site import StageInfo, is_within, part_of
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.streams import StreamFeed
from functional_loader.pipeline.windows.window_node import WindowNode


class Exclude(Stage):
    """Adds no node. The `Program` collects the addresses, and passes them to every load."""

    records: tuple[tuple[str, int, str | None], ...]
    """Each one's source, index and, in a stream, its part's name."""
    verb = "exclude"

    @staticmethod
    def of(records: Iterable[Any], name: str | None) -> "Exclude":
        """The stage for the argument of `Pipeline.exclude`."""
        listed = []
        for record in records if isinstance(records, Iterable) else [records]:
            if isinstance(record, tuple | list) and len(record) == 5:
                record = record[1:4]  # From `explain`, perhaps by way of JSON.
            if not isinstance(record, tuple | list) or len(record) not in (2, 3):
                raise PipelineError(
                    "exclude takes what explain lists, or (source, record) pairs such as "
                    f'("source", 12), not {record!r:.60}.'
                )
            source, index, part = (*record, None)[:3]
            listed.append((str(source), integer("An excluded record", index, 0), part))
        return Exclude(tuple(listed), name=name)

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return upstream

    def addresses(self, members: Iterable[Member], at: str) -> Iterator[Address]:
        """The records' addresses in the sources upstream of this stage, whose id is `at`."""
        sources: dict[str, list[Member]] = {}
        for member in members:
            if isinstance(member, SourceReader | StreamFeed) and is_within(member.info.id, at):
                # A source with no name is called by its branch, which begins with this stage's.
                own = member.title.removeprefix(part_of(at)).lstrip("/")
                for title in {member.title or "source", own or "source"}:
                    sources.setdefault(title, []).append(member)
        for source, index, name in self.records:
            if source not in sources:
                raise PipelineError(
                    f"exclude names the source {source!r}, but there are only {sorted(sources)}."
                )
            yield from _addresses_in(sources[source], index, name)

    def __repr__(self) -> str:
        return f"exclude({len(self.records):,} records)"


def _addresses_in(sources: list[Member], index: int, name: str | None) -> list[Address]:
    """The record's address in each of these namesakes that has it. At least one must."""
    found, refusals = [], []
    for source in sources:
        try:
            found.append(source.address(index, name))
        except PipelineError as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[0]
    return found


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

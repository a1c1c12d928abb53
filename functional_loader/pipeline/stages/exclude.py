"""Records that are never trained on, although nothing else moves.

Windows are computed as if nothing were excluded. Only the loading of a batch knows the records:
`pack` makes padding of them, and other nodes load a substitute in their rows.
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
    records: tuple[tuple[str, int, str | None], ...]
    """Each one's source, index and, in a stream, its part's name."""
    verb = "exclude"

    @staticmethod
    def of(records: Iterable[Any], name: str | None) -> "Exclude":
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

    def build(self, above: Node, info: StageInfo) -> Node:
        return above

    def addresses(self, members: Iterable[Member], at: str) -> Iterator[Address]:
        """`at` is this stage's id. Only the sources above it count, whatever others are called."""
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
            yield from (member.address(index, name) for member in sources[source])

    def __repr__(self) -> str:
        return f"exclude({len(self.records):,} records)"


def check_excludable(node: Node) -> None:
    """A document can become padding only in rows that are made when their batch is loaded."""
    for windows in (each for each in every_node(node) if isinstance(each, WindowNode)):
        above = (each for each in every_node(windows) if isinstance(each, WindowNode))
        for step in (step for each in above for _, step in each.steps):
            if step.row_length and step is not windows.last:
                raise PipelineError(
                    f"exclude would change rows of {step.info.label} on which a stage below it "
                    "depends, so other samples would move. Put that stage above the pack."
                )

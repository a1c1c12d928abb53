"""The stages that begin an indexed pipeline: `source`, `concat` and `zip`."""

from dataclasses import dataclass, field, replace
from typing import Any

from functional_loader.errors import PipelineError
from functional_loader.order.orders import Joined
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.indexed.reader import SourceReader
from functional_loader.pipeline.indexed.zipped import Zipped
from functional_loader.pipeline.stages.base import (
    Stage,
    Stages,
    brief,
    build,
    identities,
    orderings,
)
from functional_loader.pipeline.stages.ordering import unseeded
from functional_loader.sources.adapters.arrays import Columns


@dataclass(frozen=True, eq=False, repr=False)
class FromSource(Stage):
    source: Any
    seed_globals: bool = False
    verb = "source"

    def build(self, above: Node, site: StageInfo) -> Node:
        return self._read(self.source, site, self.name or site.branch.lstrip("/"))

    def _read(self, source: Any, site: StageInfo, title: str) -> IndexedNode:
        if not isinstance(source, Columns) or not _has_blocks(source):
            return IndexedNode.of(site, SourceReader(source, site, title, self.seed_globals))
        # Each column has blocks of its own to decode and to share.
        parts = [
            self._read(column, replace(site, branch=f"{site.branch}#{number}"), title)
            for number, column in enumerate(source.columns)
        ]
        return IndexedNode.of(site, Zipped(source.tree, parts))

    def identity(self) -> Any:
        return [len(self.source), *_identities(self.source)]

    @property
    def runs_user_code(self) -> bool:
        return not getattr(self.source, "_is_array", False)

    def __repr__(self) -> str:
        shown = brief(self.source)
        if type(self.source).__name__ == "SharedList":
            shown = f"list of {len(self.source):,}"
        return f"source({shown}{f', name={self.name!r}' if self.name else ''})"


def _has_blocks(source: Any) -> bool:
    if isinstance(source, Columns):
        return any(map(_has_blocks, source.columns))
    return getattr(source, "blocks", None) is not None


def _identities(source: Any) -> list[str]:
    if isinstance(source, Columns):
        return [found for column in source.columns for found in _identities(column)]
    identity = getattr(source, "identity", None)
    return [identity] if isinstance(identity, str) else []


@dataclass(frozen=True, eq=False, repr=False)
class _Combination(Stage):
    pipelines: tuple[Stages, ...] = field(repr=False)

    def parts(self, branch: str) -> dict[str, Stages]:
        return {f"{branch}#{number}": part for number, part in enumerate(self.pipelines)}

    def identity(self) -> Any:
        return [identities(part) for part in self.pipelines]

    def ordering(self) -> Any:
        return [self.verb, *(orderings(part) for part in self.pipelines)]

    def _built(self, site: StageInfo) -> list[IndexedNode]:
        if not self.pipelines:
            raise site.refuse("needs at least one part.")
        parts = []
        for number, (branch, stages) in enumerate(self.parts(site.branch).items()):
            try:
                parts.append(build(stages, branch).as_indexed(site))
            except PipelineError as error:
                raise site.refuse(
                    f"takes finite indexed parts only, and part {number} is not one: {error}"
                ) from None
            if parts[-1].partition.count > 1:
                raise site.refuse("cannot take a partitioned part. Put partition below it.")
        return parts


class Concat(_Combination):
    verb = "concat"

    def build(self, above: Node, site: StageInfo) -> Node:
        parts = self._built(site)
        order = Joined([part.order for part in parts], [part.firsts[-1] for part in parts])
        return IndexedNode(site, [leaf for part in parts for leaf in part.leaves], order)


@dataclass(frozen=True, eq=False, repr=False)
class Zip(_Combination):
    keys: tuple[Any, ...]
    verb = "zip"

    def build(self, above: Node, site: StageInfo) -> Node:
        parts = [unseeded(part, site) for part in self._built(site)]
        lengths = {key: part.length for key, part in zip(self.keys, parts, strict=True)}
        if len(set(lengths.values())) > 1:
            raise site.refuse(f"needs equally long parts, and these have the lengths {lengths}.")
        return IndexedNode.of(site, Zipped(dict.fromkeys(self.keys), parts))

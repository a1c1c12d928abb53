"""The stages that begin a pipeline: `source`, `stream`, `concat` and `zip`."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np

from functional_loader._util.display import brief
from functional_loader._util.hashing import digest
from functional_loader._util.pickling import SharedList
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.order.orders import Joined
from functional_loader.pipeline.indexed import IndexedNode, Zipped
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.routers.concat import SequenceNode
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import (
    Stage,
    Stages,
    build,
    identities,
    orderings,
)
from functional_loader.pipeline.stages.compose import (
    as_indexed,
    reordered,
    without_lanes,
)
from functional_loader.pipeline.stages.ordering import unseeded
from functional_loader.pipeline.streams import StreamFeed, StreamParts
from functional_loader.pipeline.windows.window_node import WindowNode
from functional_loader.sources.adapters.description import describe, unchunked, yielding_failures

N = TypeVar("N", bound=Node)


class FromSource(Stage):
    """`fl.source`. Its `source` has been adapted to the `Source` protocol already."""

    source: Any
    seed_globals: bool = False
    verb = "source"
    traceable = True

    def build(self, upstream: Node, info: StageInfo) -> Node:
        title = self.name or info.branch.lstrip("/")
        source = unchunked(self.source) if info.chosen("unchunked") else self.source
        reader = SourceReader(describe(source), info, title)
        return IndexedNode.of(info, reader)

    def identity(self) -> Any:
        return [len(self.source), *describe(self.source).identities]

    @property
    def runs_user_code(self) -> bool:
        return not describe(self.source).is_array

    def __repr__(self) -> str:
        shown = brief(self.source)
        if isinstance(self.source, SharedList):
            shown = f"list of {len(self.source):,}"
        return f"source({shown}{f', name={self.name!r}' if self.name else ''})"


class FromStream(Stage):
    """`fl.stream`. Its `inputs` are the parts that `read` takes."""

    inputs: Sequence[Any]
    read: Callable[[Any], Iterable[Any]]
    interleave: int | None = None
    window: int | None = None
    seed_globals: bool = False
    names: Sequence[str] | None = field(default=None, repr=False)
    """The parts' names, where a listing has given them."""
    sizes: int | None = field(default=None, repr=False)
    """A digest of the parts' sizes, where they are files."""
    files: Any = field(default=None, repr=False)
    """The parts as a `FileSet`, where they are known to be files."""
    verb = "stream"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        read, dealing = yielding_failures(self.read), info.chosen("dealing")
        listed = self._listed if self._has_urls else None
        parts = StreamParts(
            info, self.inputs, read, self.name_of, lambda: self.part_sizes, listed, dealing
        )
        title = self.name or info.branch.lstrip("/")
        feed = StreamFeed(parts, self.interleave, self.window, title, self.sizes)
        return WindowNode(info.entry("offset"), feed, chosen=info.chosen("window"))

    @cached_property
    def _has_urls(self) -> bool:
        return any(isinstance(part, str) and "://" in part for part in self.inputs)

    def _listed(self, number: int) -> Any:
        """A part's size and version, if the stream was given a folder or a glob."""
        return None if self.files is None else self.files.stat(number)

    def with_first_parts(self, count: int) -> "FromStream":
        """The stream as it was before its later parts were added."""
        names = None if self.names is None else self.names[:count]
        files = None if self.files is None else self.files.only(range(count))
        sizes = None if files is None else digest(files.sizes.tolist()) >> 12
        return replace(self, inputs=self.inputs[:count], names=names, sizes=sizes, files=files)

    @property
    def has_our_reader(self) -> bool:
        """Whether its parts must be files. A user's own `read` may take any other URL."""
        return str(getattr(self.read, "__module__", "")).startswith("functional_loader.")

    @cached_property
    def part_sizes(self) -> Array | None:
        """Each part's bytes, where the parts are known to be files."""
        if self.files is not None:
            return np.asarray(self.files.sizes)
        from functional_loader.storage.listing import list_files
        from functional_loader.storage.locations import is_url

        are_urls = all(isinstance(part, str) and is_url(part) for part in self.inputs)
        return list_files(self.inputs).sizes if are_urls and self.has_our_reader else None

    def name_of(self, number: int) -> str:
        """What a part is called, wherever it is stored and with no secret of its URL."""
        if self.names is not None:
            return self.names[number]
        part = self.inputs[number]
        if isinstance(part, str | os.PathLike):
            path = os.fsdecode(part)
            return PurePath(path.partition("?")[0] if "://" in path else path).name[:200]
        return f"part {part if isinstance(part, int | np.integer) else number}"

    def identity(self) -> Any:
        return [len(self.inputs), digest([self.name_of(n) for n in range(len(self.inputs))])]

    def ordering(self) -> Any:
        return ["stream", self.interleave or 1]

    @property
    def runs_user_code(self) -> bool:
        return True


class _Combination(Stage):
    """A stage that begins a pipeline from a numbered list of other pipelines."""

    pipelines: tuple[Stages, ...] = field(repr=False)
    traceable = True

    def parts(self, branch: str) -> dict[str, Stages]:
        return {f"{branch}#{number}": part for number, part in enumerate(self.pipelines)}

    def with_parts(self, change: Callable[[Stages], Stages]) -> Stage:
        return replace(self, pipelines=tuple(map(change, self.pipelines)))

    def identity(self) -> Any:
        return [identities(part) for part in self.pipelines]

    def ordering(self) -> Any:
        return [self.verb, *(orderings(part) for part in self.pipelines)]

    def _built(self, info: StageInfo, kind: Callable[[Node, StageInfo], N]) -> list[N]:
        """The parts' nodes. `kind` checks that each is of the kind that this stage can take."""
        if not self.pipelines:
            raise info.refuse("needs at least one part.")
        parts = []
        for number, (branch, stages) in enumerate(self.parts(info.branch).items()):
            try:
                parts.append(kind(build(stages, branch, choices=info.choices), info))
            except PipelineError as error:
                raise info.refuse(f"cannot take part {number}: {error}") from None
            if parts[-1].partition.count > 1:
                raise info.refuse("cannot take a partitioned part. Put partition after it.")
            if parts[-1].endless:
                raise info.refuse(f"would never get past part {number}. Give its mix a length=.")
        return parts


class Concat(_Combination):
    """`fl.concat`. If every part has an index, their orders are joined into one."""

    verb = "concat"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        nodes = self._built(info, without_lanes)
        if not all(isinstance(node, IndexedNode) for node in nodes):
            return SequenceNode(info, tuple(nodes))
        parts = [as_indexed(node, info) for node in nodes]
        order = Joined([part.order for part in parts], [part.firsts[-1] for part in parts])
        leaves = tuple(leaf for part in parts for leaf in part.leaves)
        return reordered(IndexedNode(info, leaves, order), info, order)


class Zip(_Combination):
    """`fl.zip`. `keys` names its parts."""

    keys: tuple[Any, ...]
    verb = "zip"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        parts = [unseeded(part, info) for part in self._built(info, as_indexed)]
        lengths = {key: part.length for key, part in zip(self.keys, parts, strict=True)}
        if len(set(lengths.values())) > 1:
            raise info.refuse(f"needs equally long parts, and these have the lengths {lengths}.")
        return IndexedNode.of(info, Zipped(dict(zip(self.keys, parts, strict=True))))

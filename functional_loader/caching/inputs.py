"""Runs a pipeline on a run of its inputs.

The inputs are a stream's samples, or the positions of the indexed stages at the pipeline's top.
"""

import os
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from functional_loader import trees
from functional_loader.caching.stages import divide
from functional_loader.errors import LoaderError, PipelineError, SourceError
from functional_loader.pipeline.api import Pipeline, program_of
from functional_loader.pipeline.core.failures import Unfit
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.stages.base import Stages
from functional_loader.pipeline.stages.on_error import Skip
from functional_loader.pipeline.stages.pack import Pack
from functional_loader.pipeline.stages.sources import FromSource, FromStream
from functional_loader.sources.adapters.description import describe
from functional_loader.sources.formats.cached_samples import Unstorable, encode, length_of
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.listing import list_files
from functional_loader.sources.storage.locations import is_url
from functional_loader.tensors import Array

Encoded = tuple[bytes, int]
"""A sample as it is stored, and its length."""

_BATCH = 64


class Inputs:
    """A pipeline, cut into the stages that give its inputs and those that run on them.

    Attributes:
        stream: The pipeline's first stage, if that is a stream.
        length: The number of positions or, for a stream, of parts.
        unit: What a run must start at a multiple of, so that `pack` keeps its windows.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        program = program_of(pipeline, "fl.cache")
        top, self._rest = divide(program.stages)
        self._top = Pipeline(top)
        self.stream = top[0] if isinstance(top[0], FromStream) else None
        # Adding a skip changes no chunk that was built without it, so a failed build may go on.
        counted = [stage for stage in self._rest if not isinstance(stage, Skip)]
        self.fingerprint = Pipeline((*top, *counted)).init().fingerprint
        self.length = len(self.stream.inputs) if self.stream else self._top.steps_per_epoch or 0
        packs = any(isinstance(stage, Pack) for stage in self._rest)
        self.unit = (packs and program.node.window) or 1

    def of_positions(self, start: int, stop: int) -> Iterator[Encoded]:
        return _encoded((*self._top[start:stop]._stages, *self._rest))

    def of_samples(self, part: int, start: int, samples: Iterable[Any]) -> Iterator[Encoded]:
        """What becomes of `samples`, which are those of a part from its sample `start` on."""
        assert self.stream
        name = self.name_of(part) + f", counted from its sample {start}" * (start > 0)
        stream = replace(self.stream, inputs=[part], read=lambda _: samples, names=[name])
        return _encoded((stream, *self._rest))

    def read(self, part: int) -> Iterator[Any]:
        """A part's samples. Failures get their message here, since no stage sees those skipped."""
        assert self.stream
        try:
            yield from self.stream.read(trees.fresh(self.stream.inputs[part]))
        except LoaderError:
            raise
        except Exception as cause:
            lines = traceback.format_exception(cause)
            raise SourceError(
                f"The stream's read failed on {self.name_of(part)}: {lines[-1]}\n{''.join(lines)}"
            ) from cause

    def name_of(self, part: int) -> str:
        assert self.stream
        return self.stream.name_of(part)

    def block_edges(self) -> Array | None:
        """The positions at which compressed blocks begin, and then the length."""
        node = program_of(self._top, "fl.cache").node
        assert isinstance(node, IndexedNode)
        is_compressed = any(leaf.reader.has_tasks for leaf in node.leaves)
        return node.order.blocks.all_edges() if is_compressed and node.order.blocks else None

    def files(self) -> list[FileSet]:
        """The files that the package's own readers and listings know of."""
        if self.stream:
            is_files = all(_is_file(part, self.stream) for part in self.stream.inputs)
            return [list_files(self.stream.inputs)] if is_files else []
        stages = program_of(self._top, "fl.cache").find(FromSource).values()
        leaves = [leaf for stage in stages for leaf in describe(stage.source).leaves]
        found = [getattr(leaf.source, "_files", None) for leaf in leaves]
        return [files for files in found if isinstance(files, FileSet)]


def _is_file(part: Any, stream: FromStream) -> bool:
    """A user's own `read` may take a URL that is no file, or that needs its own client."""
    if not isinstance(part, str | os.PathLike):
        return False
    is_ours = str(getattr(stream.read, "__module__", "")).startswith("functional_loader.")
    return os.path.isfile(part) or (is_url(str(part)) and (is_ours or bool(stream.names)))


def _encoded(stages: Stages) -> Iterator[Encoded]:
    pipeline = Pipeline(stages).map(_encode, name="cache").batch(_BATCH, collate=list)
    try:
        for batch, _ in pipeline.iterate(pipeline.init(), epochs=1):
            yield from batch
    except PipelineError as error:
        if "epoch is empty" not in str(error):  # A filter may well keep nothing of one run.
            raise


def _encode(sample: Any) -> Encoded:
    try:
        return encode(sample), length_of(sample)
    except Unstorable as error:
        raise Unfit(str(error)) from None

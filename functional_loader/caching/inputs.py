"""Runs a pipeline on a run of its inputs, and refuses the pipelines for which that is not exact.

The *inputs* are a stream's samples, or the positions of the indexed stages that begin the pipeline.
A pipeline can be cached if it gives the same samples for every seed and host, and whether it runs
on all its inputs at once or on one run after another.
"""

import os
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat, takewhile
from typing import Any

from functional_loader._util import trees
from functional_loader._util.arrays import ArrayRows, Columns
from functional_loader._util.pickling import SharedList
from functional_loader._util.tensors import Array
from functional_loader.caching.format import Unstorable, encode, length_of
from functional_loader.errors import EmptyEpoch, LoaderError, PipelineError, SourceError
from functional_loader.pipeline import (
    FromSource,
    FromStream,
    Pipeline,
    Program,
    Stage,
    Stages,
    Unfit,
    program_of,
)
from functional_loader.sources.adapters.description import describe
from functional_loader.state import State
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import list_files
from functional_loader.storage.locations import is_url

Encoded = tuple[bytes, int]
"""A sample as it is stored, and its length."""

_BATCH = 64
# Stages, by the method or function that makes them.
_INDEXED = {"source", "concat", "zip", "subset", "split", "repeat_each", "map", "profile"}
_DIVISIBLE = {"map", "map_many", "filter", "flat_map", "on_error", "repeat_each", "profile", "pack"}
SEEDED = {"shuffle", "sample", "random_map", "map_with_context", "exclude", "attach"}
_DOWNSTREAM = "Put it downstream of fl.cache, on the pipeline that this returns."


def divide(program: Program) -> tuple[Stages, Stages]:
    """The stages that give the inputs, and those that run on them."""
    for stage in program.stages_by_id.values():
        _check_unseeded(stage)
    stages = program.stages
    is_stream = isinstance(stages[0], FromStream)
    head = stages[:1] if is_stream else tuple(takewhile(lambda s: s.verb in _INDEXED, stages))
    if (getattr(stages[0], "interleave", None) or 1) > 1:
        why = "it stores one part after another"
        raise _refuse("stream(interleave=)", why, "Leave that out, and shuffle the cache.")
    if not is_stream and (not head or Pipeline(head).steps_per_epoch is None):
        why = "each of its parts must be built on its own"
        raise _refuse(stages[0].label, why, "Cache each part at its own path, and join those.")
    for stage in stages[len(head) :]:
        if stage.verb == "pack" and is_stream:
            raise _refuse(
                "pack downstream of a stream", "its windows would cross the parts", _DOWNSTREAM
            )
        if stage.verb not in _DIVISIBLE:
            raise _refuse(
                stage.label, "a cache holds single samples, built in any order", _DOWNSTREAM
            )
    return head, stages[len(head) :]


def _check_unseeded(stage: Stage) -> None:
    why = "the samples would depend on the seed"
    if stage.verb in SEEDED:
        raise _refuse(stage.label, why, _DOWNSTREAM)
    if stage.verb == "mix":
        raise _refuse("mix", why, "Cache each part at its own path, and mix those.")
    if stage.verb == "on_error" and stage.kind != "skip":
        raise _refuse('on_error("replace")', why, 'Use on_error("skip").')
    if stage.uses_globals:
        advice = "If it draws nothing, pass seed_globals=False. Otherwise draw after fl.cache."
        raise _refuse(f"{stage.label} with seed_globals", why, advice)


def _refuse(what: str, why: str, advice: str) -> PipelineError:
    return PipelineError(f"fl.cache cannot store {what}: {why}. {advice}")


class Inputs:
    """A pipeline, cut into the stages that give its inputs and those that run on them.

    Attributes:
        stream: The pipeline's first stage, if that is a stream.
        length: The number of positions or, for a stream, of parts.
        unit: What a run must start at a multiple of, so that `pack` keeps its windows.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        program = program_of(pipeline, "fl.cache")
        head, self._rest = divide(program)
        self._head = Pipeline(head)
        self.stream = head[0] if isinstance(head[0], FromStream) else None
        # Adding a skip changes no chunk that was built without it, so a failed build may go on.
        counted = [stage for stage in self._rest if stage.kind != "skip"]
        self._counted = *head, *counted
        self.fingerprint = Program(self._counted).fingerprint
        self.length = len(self.stream.inputs) if self.stream else self._head.steps_per_epoch or 0
        packs = any(stage.verb == "pack" for stage in self._rest)
        self._window = program.node.window
        self.unit = (self._window or 1) if packs else 1

    def check_can_append(self) -> None:
        """Raises unless new records come after all the old inputs, and leave those as they are."""
        for stage in self._head._stages:
            if stage.verb not in ("source", "stream", "map", "profile"):
                raise PipelineError(
                    f"fl.cache cannot append to a cache of {stage.label}, since new records could "
                    "move the old ones. Cache each source by itself, and put that stage downstream."
                )

    def earlier_fingerprint(self, parts: int) -> int:
        """A stream's `fingerprint` when it had only its first parts."""
        first, *rest = self._counted
        return Program((earlier_stage(first, parts), *rest)).fingerprint

    def of_positions(self, start: int, stop: int) -> Iterator[Encoded]:
        """The samples that these positions give."""
        return _encoded((*self._head[start:stop]._stages, *self._rest))

    def of_samples(self, part: int, start: int, samples: Iterable[Any]) -> Iterator[Encoded]:
        """What the stages make of `samples`, which begin at sample `start` of a part."""
        assert self.stream
        name = self.name_of(part) + f", counted from its sample {start}" * (start > 0)
        read = _Rereadable(samples, self._window)
        stream = replace(self.stream, inputs=[part], read=read.read, names=[name], files=None)
        return _encoded((stream, *self._rest))

    def read(self, part: int) -> Iterator[Any]:
        """A part's samples."""
        assert self.stream
        name = self.name_of(part)
        read = partial(_read_part, self.stream.read, name)
        inputs = [self.stream.inputs[part]]
        alone = replace(
            self.stream, inputs=inputs, read=read, names=[name], files=None, window=_BATCH
        )
        return _samples_of(Pipeline((alone,)))

    def name_of(self, part: int) -> str:
        assert self.stream
        return self.stream.name_of(part)

    def block_edges(self) -> Array | None:
        """The positions at which compressed blocks begin, and then the length."""
        return program_of(self._head, "fl.cache").block_edges()

    def files(self) -> list[FileSet]:
        """The files that the package's own readers and listings know of."""
        if self.stream:
            return stream_files(self.stream)
        return source_files(program_of(self._head, "fl.cache"))


def source_files(program: Program) -> list[FileSet]:
    """The files of the package's own readers among the program's sources."""
    leaves = [leaf for source in program.sources for leaf in describe(source).leaves]
    found = [getattr(leaf.source, "_files", None) for leaf in leaves]
    return [files for files in found if isinstance(files, FileSet)]


def stream_files(stream: FromStream) -> list[FileSet]:
    """The stream's parts as one set of files, unless any of them is something else."""
    is_files = all(_is_file(part, stream) for part in stream.inputs)
    return [list_files(stream.inputs)] if is_files else []


def earlier_stage(first: Stage, count: int) -> Stage:
    """A pipeline's first stage with only `count` parts or, if they are in memory, records."""
    if isinstance(first, FromStream):
        return first.with_first_parts(count)
    assert isinstance(first, FromSource)
    return replace(first, source=_first_records(first.source, count))


def _first_records(source: Any, count: int) -> Any:
    if isinstance(source, Columns):
        return Columns(trees.map_leaves(partial(_first_records, count=count), source.tree))
    if isinstance(source, SharedList):
        return SharedList(source._items[:count])
    if isinstance(source, ArrayRows):
        return ArrayRows(source.array[:count])
    return source[:count] if isinstance(source, range) else source


def _is_file(part: Any, stream: FromStream) -> bool:
    """Whether a part is a file that can be listed.

    A user's own `read` may take a URL that is no file, or that needs its own client.
    """
    if not isinstance(part, str | os.PathLike):
        return False
    read = stream.read.func if isinstance(stream.read, partial) else stream.read
    is_ours = str(getattr(read, "__module__", "")).startswith("functional_loader.")
    return os.path.isfile(part) or (is_url(str(part)) and (is_ours or bool(stream.names)))


def _read_part(read: Callable[[Any], Iterable[Any]], name: str, part: Any) -> Iterator[Any]:
    """Gives failures their message here, since the pipeline's own stream stage never sees them."""
    try:
        yield from read(part)
    except LoaderError:
        raise
    except Exception as cause:
        lines = traceback.format_exception(cause)
        raise SourceError(
            f"The stream's read failed on {name}: {lines[-1]}\n{''.join(lines)}"
        ) from cause


class _Rereadable:
    """Lets a stream read an iterator's latest window again, as it does to see if a stage draws."""

    def __init__(self, samples: Iterable[Any], window: int | None) -> None:
        self._samples = iter(samples)
        self._latest: deque[Any] = deque(maxlen=window)
        self._taken = 0

    def read(self, _: Any) -> Iterator[Any]:
        yield from repeat(None, self._taken - len(self._latest))  # The stream skips these.
        yield from list(self._latest)
        for sample in self._samples:
            self._latest.append(sample)
            self._taken += 1
            yield sample


def _encoded(stages: Stages) -> Iterator[Encoded]:
    return _samples_of(Pipeline(stages).map(_encode, name="cache"))


def _samples_of(samples: Pipeline) -> Iterator[Any]:
    """One epoch of the samples. It raises before it gives any that a stage has drawn for."""
    pipeline = samples.batch(_BATCH, collate=_listed)
    try:
        # A bare state has the fixed windows, so every release packs the same rows.
        for batch, _ in pipeline.iterate(State(0), epochs=1):
            _check_nothing_drew(pipeline)
            yield from batch
    except EmptyEpoch:
        pass  # A filter may well keep nothing of one run.
    _check_nothing_drew(pipeline)


def _listed(samples: list[Any]) -> list[Any]:
    """Unlike `list`, this is known not to draw, so the generators need no watching for it."""
    return samples


def _check_nothing_drew(pipeline: Pipeline) -> None:
    program = program_of(pipeline, "fl.cache")
    for stage_id in program.draws.drawing():
        stage = program.stages_by_id[stage_id]
        raise _refuse(
            stage.name or stage.label,
            "it draws random numbers, so every epoch would get the same draws",
            "Draw downstream of fl.cache. If one fixed draw is meant, or the numbers only time a "
            "retry, take them from a generator made within the call, such as random.Random(0).",
        )


def _encode(sample: Any) -> Encoded:
    try:
        return encode(sample), length_of(sample)
    except Unstorable as error:
        raise Unfit(str(error)) from None

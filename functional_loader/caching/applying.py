"""`fl.cache(apply=)`: workers make the batches, and the caller stores what `apply` makes of them.

Chunk `j` holds the rows of `j + 1` steps. So a small job has chunks to share among hosts, and a
large one has few files, although its length may not be known beforehand.

An accelerator may round differently each time, so two hosts that write one chunk may disagree. Each
therefore writes under a name of its own, and then offers a *receipt* that names its file. Only the
first receipt is kept. A receipt also holds the state after its chunk, from which a resume goes on.
"""

import contextlib
import json
import random
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arguments import checked_seed, function
from functional_loader._util.tensors import is_tensor
from functional_loader._util.text import progress_bar
from functional_loader.caching.chunks import CLAIM, NOTES, ChunkFiles, rows_note
from functional_loader.caching.finishing import Built, finish, is_finished
from functional_loader.caching.format import CHUNKS, Unstorable, encode, length_of, to_json
from functional_loader.caching.inputs import (
    SEEDED,
    Encoded,
    source_files,
    stream_files,
)
from functional_loader.caching.origin import ORIGIN, Present
from functional_loader.caching.recipe import (
    RECIPE,
    Arguments,
    Recipe,
    file_sizes,
    is_unused,
    read_recipe,
    stale,
    why_different,
)
from functional_loader.caching.workers import importers_sent_by_value, on_one_worker
from functional_loader.errors import PipelineError, SourceError
from functional_loader.pipeline import (
    FromStream,
    Horizon,
    Padded,
    Pipeline,
    Program,
    Stage,
    check_each_record_once,
    program_of,
)
from functional_loader.runtime.loader import Loader
from functional_loader.state import State, choices_in
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import PathLike
from functional_loader.storage.writing import Folder, open_folder

_FIRST_EPOCH = Horizon(epoch=1)


class _Apply(Stage):
    """Stands for the user's function among the stages whose code and values are compared."""

    fn: Callable[[Any], Any]
    verb = "apply"


class _Receipt(NamedTuple):
    chunk: str
    after: State


class _Overtaken(Exception):
    """Another host has finished the chunk that this one is computing."""


def apply_and_store(
    pipeline: Pipeline,
    path: PathLike,
    fn: Callable[[Any], Any],
    seed: int | None,
    arguments: Arguments,
) -> Folder:
    """Builds what is missing of a cache of the rows of `fn(batch)`."""
    function("fl.cache's apply", fn)
    seed = None if seed is None else checked_seed(seed)
    program = program_of(pipeline, "fl.cache")
    _check_can_apply(pipeline, program, arguments)
    streams = [
        files for stream in program.stages_of(FromStream).values() for files in stream_files(stream)
    ]
    present = Present([*program.stages_by_id.values(), _Apply(fn)], streams)
    folder = open_folder(path, private=not present.is_public())
    recipe = _agree_on_recipe(folder, pipeline, source_files(program) + streams, seed, arguments)
    present.check(folder, arguments.allow_change)
    if is_finished(folder, recipe.digest):
        return folder
    first = program.first_state(seed or 0, State.from_dict(recipe.cuts["choices"]).carry)
    with importers_sent_by_value(), Loader(pipeline, **arguments.options) as loader:
        builder = _Builder(folder, recipe, pipeline, loader, fn, present)
        names = builder.build(first)
    finish(folder, recipe.digest, [Built(0, builder, names)])
    return folder


def _check_can_apply(pipeline: Pipeline, program: Program, arguments: Arguments) -> None:
    if arguments.append:
        raise PipelineError(
            "fl.cache cannot append with apply=. Give each delivery of data a path of its own, and "
            "join the caches with fl.concat."
        )
    if not program.batches.gives_batches:
        raise PipelineError("fl.cache's apply= takes batches. End the pipeline with .batch(size).")
    if program.has("shard", "partition"):
        raise PipelineError(
            "The hosts that call fl.cache share its work by themselves. Leave out shard and "
            "partition, and give batch the size for one host."
        )
    check_each_record_once(pipeline)


def _check_unseeded(pipeline: Pipeline) -> None:
    """Raises if a stage depends on the seed, or draws during the first step."""
    program = program_of(pipeline, "fl.cache")
    stages = program.stages_by_id
    seeded = [at for at, stage in stages.items() if stage.verb in {*SEEDED, "mix"} - {"exclude"}]
    if not seeded:
        pipeline.step(pipeline.init())
        seeded = program.draws.drawing()
    if seeded:
        stage = stages[seeded[0]]
        raise PipelineError(
            f"{stage.name or stage.label} draws random numbers, and fl.cache would store one draw "
            "for good. If that is meant, give it a seed=."
        )


def _agree_on_recipe(
    folder: Folder,
    pipeline: Pipeline,
    file_sets: list[FileSet],
    seed: int | None,
    arguments: Arguments,
) -> Recipe:
    """The folder's recipe, if the pipeline fits it. One with no result yet gets the pipeline's."""
    program = program_of(pipeline, "fl.cache")
    sizes, settings = file_sizes(file_sets), {"batch": program.batches.size, "seed": seed}
    if not is_unused(folder):
        stored = read_recipe(folder)
        why = why_different(stored, arguments.version, sizes, program.fingerprint)
        why = why or _other_setting(stored, settings)
        if not why:
            return stored
        # A first batch that does not fit the accelerator must leave the user free to change it.
        if folder.exists(ORIGIN) or any(name.endswith(".msgpack") for name in folder.names()):
            raise stale(folder, why)
    if seed is None:
        on_one_worker(partial(_check_unseeded, pipeline), arguments.options)
    choices = replace(State(0), carry=choices_in(pipeline.init().carry)).to_dict()
    made = Recipe(
        arguments.version, program.fingerprint, sizes, [], settings | {"choices": choices}
    )
    folder.write(RECIPE, to_json(made._asdict()))
    return made


def _other_setting(stored: Recipe, settings: Mapping[str, Any]) -> str | None:
    if not isinstance(stored.cuts, dict):
        return "it was built without apply="
    for name, value in settings.items():
        if stored.cuts[name] != value:
            return f"it was begun with a {name} of {stored.cuts[name]}, not {value}"
    return None


class _Builder(ChunkFiles):
    """One host's share of the work."""

    def __init__(
        self,
        folder: Folder,
        recipe: Recipe,
        pipeline: Pipeline,
        loader: Loader,
        fn: Callable[[Any], Any],
        present: Present,
    ) -> None:
        super().__init__(folder, recipe.digest)
        self._pipeline, self._loader, self._fn, self._present = pipeline, loader, fn, present
        self._has_origin = folder.exists(ORIGIN)

    def build(self, state: State) -> list[str]:
        """Builds the missing chunks, and returns the names of all chunks in order.

        A first pass builds what no other host has claimed. A second builds the rest too, since
        their hosts may have died.
        """
        names: dict[int, str] = {}
        passed: list[tuple[int, State]] = []
        with progress_bar("Applying", self._pipeline.steps_per_epoch, "batch") as bar:
            for job in count():
                receipt = self._receipt(job) or self._build_if_free(job, state)
                if receipt:
                    names[job], state = receipt
                else:
                    passed.append((job, state))
                    state = self._after(job, state)
                bar.update(job + 1 if bar.total is None else min(job + 1, bar.total - bar.n))
                if state.epoch:
                    break
        random.Random().shuffle(passed)  # Hosts then seldom compute the same chunk.
        for job, start in passed:
            names[job] = self._build(job, start, is_claimed=False).chunk
        return [names[job] for job in sorted(names)]

    def _after(self, job: int, state: State) -> State:
        """The state after a chunk that another host has claimed."""
        if self._pipeline.steps_per_epoch is not None:
            return self._pipeline.skip(state, job + 1)
        # `skip` would compute the windows in this process, which is slower than the workers.
        for _ in range(job + 1):
            if not state.epoch:
                state = self._loader._step(state, _FIRST_EPOCH)[1].after
        return state

    def _receipt(self, job: int) -> _Receipt | None:
        """The receipt of a finished chunk. One whose file has been deleted is deleted too."""
        name = _receipt_note(job)
        if not self.folder.exists(name):
            return None
        chunk, after = json.loads(self._read_note(name).tobytes())
        if self.folder.exists(CHUNKS + chunk):
            return _Receipt(chunk, State.from_dict(after))
        self.folder.delete([name])
        return None

    def _build_if_free(self, job: int, state: State) -> _Receipt | None:
        claim = f"{NOTES}{job:06}{CLAIM}"
        if not self.folder.create(claim):
            return None
        try:  # Its writer may have finished, and dropped its claim, since the first look.
            return self._receipt(job) or self._build(job, state, is_claimed=True)
        finally:
            with contextlib.suppress(SourceError):  # A claim that stays only costs time.
                self.folder.delete([claim])

    def _build(self, job: int, state: State, is_claimed: bool) -> _Receipt:
        """Writes a chunk. Returns the receipt that counts, which may be another host's."""
        name, note = f"{job:06}-{uuid.uuid4().hex[:12]}.msgpack", _receipt_note(job)

        def results() -> Iterator[Encoded]:
            nonlocal state
            for _ in range(job + 1):
                if not is_claimed and self.folder.exists(note):
                    raise _Overtaken
                batch, step = self._loader._step(state, _FIRST_EPOCH)
                yield from self._apply(batch, step.rows)
                state = step.after
                if state.epoch:
                    return

        try:
            self._write(name, results())
            data = json.dumps([name, state.to_dict()]).encode()
            self.folder.write_once(note, data + self._digest(note, data))
        except (_Overtaken, SourceError):
            # A host that finishes the cache deletes the partial files of those that it overtook.
            if not self.folder.exists(note):
                raise
        receipt = self._receipt(job)
        if receipt is None:
            raise SourceError(
                f"{self.folder.shown(note)} is missing, although it was just written. Call "
                "fl.cache again."
            )
        if receipt.chunk != name:
            with contextlib.suppress(SourceError):  # Credentials may not allow deleting.
                self.folder.delete([CHUNKS + name, rows_note(name)])
        return receipt

    def _apply(self, batch: Any, count: int) -> Iterator[Encoded]:
        """The rows of the function's result, without those of filler."""
        valid = batch.valid.tolist() if isinstance(batch, Padded) else [True] * count
        rows = _rows(self._fn(batch), count)
        try:
            encoded = [(encode(row), length_of(row)) for row in rows]
        except Unstorable as error:
            raise PipelineError(f"In a row of the result of fl.cache's apply, {error}") from None
        if not self._has_origin:
            # Only now can it tell which variables the function itself changes.
            self.folder.write_once(ORIGIN, self._present.origin())
            self._has_origin = True
        return (row for row, is_valid in zip(encoded, valid, strict=True) if is_valid)


def _receipt_note(job: int) -> str:
    return f"{NOTES}{job:06}.receipt"


def _rows(result: Any, count: int, path: str = "") -> list[Any]:
    """The `count` rows of a list, of an array on any device, or of a dict or tuple of such."""
    if isinstance(result, Padded):
        return _rows(result.data, count, path)
    if isinstance(result, Mapping) and result:
        columns = [_rows(value, count, trees.join(path, key)) for key, value in result.items()]
        return [dict(zip(result, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(result, tuple) and result:
        columns = [_rows(value, count, trees.join(path, key)) for key, value in enumerate(result)]
        return list(zip(*columns, strict=True))
    if is_tensor(result):
        result = result.detach().cpu()
    elif hasattr(result, "__array__"):
        result = np.asarray(result)
    has_rows = isinstance(result, list) or getattr(result, "ndim", 0) > 0
    if not has_rows or len(result) != count:
        what = f"field {path!r} of its result" if path else "its result"
        found = f"has {len(result)}" if has_rows else f"is {result!r:.40}"
        raise PipelineError(
            f"fl.cache's apply must return a row for each of the batch's {count}, but {what} "
            f"{found}. Return a list, an array, or a dict or tuple of such."
        )
    return list(result)

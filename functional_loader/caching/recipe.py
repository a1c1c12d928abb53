"""The recipe says what a cache is built from, and how the work is divided into jobs.

The first builder stores it, and every later call is compared with it. It holds only what is the
same on every machine, so builders on different hosts agree on it. `origin` checks the rest.

A cache holds one *delivery* of inputs, and one more for each time that it was appended to. Each has
a recipe, whose files and fingerprint are those of the whole pipeline at that time. So a call is
compared with the last recipe alone.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from functional_loader.caching.format import ADDED, delivery_folder, from_json, to_json
from functional_loader.caching.inputs import Inputs, earlier_stage
from functional_loader.caching.origin import ORIGIN, Present
from functional_loader.caching.workers import on_one_worker
from functional_loader.errors import PipelineError
from functional_loader.pipeline import Stage, difference, has_other_ordering
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.local import PARTIAL
from functional_loader.storage.writing import Folder

RECIPE = "recipe.json"

RUN = 8192
"""Inputs for one chunk: a trade between the number of files and the work that a kill loses."""

_FEWEST_CHUNKS, _MOST_CHUNKS = 64, 4096
_FEWEST_OF_BLOCKS = 16  # With fewer blocks than this, chunks split blocks to keep workers busy.
_PROBED = 16, 128, 1024, 8192  # The sizes that a probe grows through.


class Recipe(NamedTuple):
    """What tells one cache's pipeline from another, and how its work is divided.

    Attributes:
        files: The source files' sizes, by name.
        probes: For a few runs of inputs: the position or part at which each begins, its number of
            inputs, and a digest of its samples.
        cuts: The positions at which chunks begin, and then the length. For a stream, the number of
            a part's samples that go to one chunk. With `apply`, see `applying.py`.
    """

    version: str
    fingerprint: int
    files: dict[str, int]
    probes: list[tuple[int, int, str]]
    cuts: Any

    @property
    def digest(self) -> str:
        return hashlib.sha256(to_json(self._asdict())).hexdigest()


class Delivery(NamedTuple):
    """The positions, or the stream's parts, from `start` to `stop`, and their recipe."""

    start: int
    stop: int
    recipe: Recipe


class Arguments(NamedTuple):
    """The arguments of `fl.cache` that decide whether a stored cache will do."""

    version: str
    allow_change: str | bool
    append: bool
    options: Mapping[str, Any]


def agree_on_recipes(
    folder: Folder, inputs: Inputs, stages: Sequence[Stage], present: Present, arguments: Arguments
) -> list[Delivery]:
    """The folder's deliveries, if the pipeline fits them. Inputs that it lacks become a new one."""
    if is_unused(folder):
        begun = _begin_delivery(folder, 0, inputs, present, arguments)
        if begun:
            return [begun]
    found = [re.fullmatch(rf"{ADDED}(\d+)/{RECIPE}", name) for name in folder.names()]
    starts = sorted([0, *(int(match[1]) for match in found if match)])
    recipes = [read_recipe(folder, start) for start in starts]
    stop = _check_fit(folder, recipes[-1], inputs, arguments)
    deliveries = list(map(Delivery, starts, [*starts[1:], stop], recipes))
    origin = delivery_folder(starts[-1]) + ORIGIN
    if stop == inputs.length:
        _check_probes(folder, deliveries[-1], inputs, arguments.options)
        present.check(folder, arguments.allow_change, origin)
        return deliveries
    earlier_stages = [earlier_stage(stages[0], stop), *stages[1:]]
    earlier = Present(earlier_stages, inputs.files() if inputs.stream else (), has_grown=True)
    _check_probes(folder, deliveries[-1], inputs, arguments.options)
    earlier.check(folder, arguments.allow_change, origin)
    begun = _begin_delivery(folder, stop, inputs, present, arguments)
    if begun:
        return [*deliveries, begun]
    return agree_on_recipes(folder, inputs, stages, present, arguments)


def _begin_delivery(
    folder: Folder, start: int, inputs: Inputs, present: Present, arguments: Arguments
) -> Delivery | None:
    """Stores the recipe for the inputs from `start` on, unless another builder is faster."""
    probes = on_one_worker(partial(_first_probes, inputs, start), arguments.options)
    sizes, cuts = file_sizes(inputs.files()), _cuts(inputs, start)
    made = Recipe(arguments.version, inputs.fingerprint, sizes, probes, cuts)
    origin, own = present.origin(), delivery_folder(start)
    if folder.exists(own + RECIPE):
        return None
    folder.write(own + ORIGIN, origin)
    folder.write(own + RECIPE, to_json(made._asdict()))
    return Delivery(start, inputs.length, made)


def read_recipe(folder: Folder, start: int = 0) -> Recipe:
    name = delivery_folder(start) + RECIPE
    advice = "Restore it, or delete its folder to build it again."
    return Recipe(**from_json(folder.read(name), Recipe._fields, folder.shown(name), advice))


def is_unused(folder: Folder) -> bool:
    """Whether no build has begun there. Raises if the folder holds something that is no cache."""
    if folder.exists(RECIPE):
        return False
    others = {name for name in folder.names() - {ORIGIN} if not name.endswith(PARTIAL)}
    # A listing that ran while another builder began may show its chunks and miss its recipe.
    if others and RECIPE not in others and not folder.exists(RECIPE):
        raise PipelineError(
            f"{folder.shown()} holds {min(others)}, but no {RECIPE}, so it is not a cache. "
            "Give fl.cache a new or an empty folder."
        )
    return not others


def stale(folder: Folder, why: str) -> PipelineError:
    return PipelineError(
        f"The cache at {folder.shown()} does not fit this pipeline: {why}. Give fl.cache another "
        "path, or delete that folder to build it again. To read a finished cache as it is, use "
        "fl.source(fl.sources.Cache(path))."
    )


def why_different(
    stored: Recipe, version: str, sizes: dict[str, int], fingerprint: int
) -> str | None:
    """How a pipeline differs from the stored recipe, or None if it fits."""
    if stored.version != version:
        return f"it has version {stored.version!r}, not {version!r}"
    why = _other_file(stored.files, sizes)
    if why:
        return f"it was built from other source files ({why})"
    if stored.fingerprint != fingerprint:
        return f"it was built from {difference(stored.fingerprint, fingerprint)}"
    return None


def _check_fit(folder: Folder, stored: Recipe, inputs: Inputs, arguments: Arguments) -> int:
    """Raises unless the cache fits, or may be appended to. Returns how many inputs it covers."""
    if isinstance(stored.cuts, dict):
        raise stale(folder, "it was built with apply=")
    file_sets = inputs.files()
    sizes = file_sizes(file_sets)
    why = why_different(stored, arguments.version, sizes, inputs.fingerprint)
    if not why:
        return inputs.length
    old_sizes = {name: size for name, size in sizes.items() if name in stored.files}
    if stored.version != arguments.version:
        raise stale(folder, why)
    changed = _other_file(stored.files, old_sizes or sizes)
    if changed:
        raise stale(folder, why if changed in why else f"{why}, and {changed}")
    inserted = _inserted_file(stored.files, file_sets)
    if inserted:
        raise stale(
            folder,
            f"{why}. append=True needs new files to be listed after all the old ones, and "
            f"{inserted} is inserted before some, so rename it",
        )
    covered = _covered_inputs(stored, inputs, has_new_files=len(sizes) > len(old_sizes))
    if covered is None:
        raise stale(folder, why)
    inputs.check_can_append()
    if not arguments.append:
        raise PipelineError(
            f"The cache at {folder.shown()} lacks data that was added at the end: {why}. To "
            "compute only what is new, give fl.cache append=True. To read it as it is, use "
            "fl.source(fl.sources.Cache(path))."
        )
    return covered


def _inserted_file(stored: dict[str, int], file_sets: list[FileSet]) -> str | None:
    """A new file that is listed before an old one."""
    for sizes in _sizes_by_source(file_sets):
        old = sum(name in stored for name in sizes)
        for name in islice(sizes, old):
            if name not in stored:
                return name
    return None


def _covered_inputs(stored: Recipe, inputs: Inputs, has_new_files: bool) -> int | None:
    """How many inputs the recipe had, if the pipeline differs from it only by further ones."""
    if has_other_ordering(stored.fingerprint, inputs.fingerprint):
        return None
    if inputs.stream:
        counts = [len(stored.files)] if stored.files else range(inputs.length - 1, 0, -1)
        fitting = (n for n in counts if inputs.earlier_fingerprint(n) == stored.fingerprint)
        return next(fitting, None)
    if stored.files and not has_new_files:
        return None  # The reader's arguments have changed.
    old_length: int = stored.cuts[-1]
    return old_length if old_length <= inputs.length - (not has_new_files) else None


def _check_probes(
    folder: Folder, delivery: Delivery, inputs: Inputs, options: Mapping[str, Any]
) -> None:
    probes = delivery.recipe.probes
    again = on_one_worker(lambda: [_probe(inputs, *p[:2], delivery.stop) for p in probes], options)
    for (start, count, digest), found in zip(probes, again, strict=True):
        if found != digest:
            where = f"of {inputs.name_of(start)}" if inputs.stream else f"from position {start}"
            raise stale(
                folder,
                f"the first {count} inputs {where} now give other samples, so a function or the "
                "data has changed, or a function is not deterministic",
            )


def _other_file(stored: dict[str, int], found: dict[str, int]) -> str | None:
    if not stored or not found:
        return None
    for name in sorted(stored | found):
        if name not in found or name not in stored:
            return f"{name} is {'new' if name in found else 'gone'}"
        if stored[name] != found[name]:
            return f"{name} had {stored[name]} bytes, and has {found[name]}"
    return None


def file_sizes(file_sets: list[FileSet]) -> dict[str, int]:
    """The size of each source file, by its name."""
    sizes = (pair for own in _sizes_by_source(file_sets) for pair in own.items())
    return dict(sorted(sizes))


def _sizes_by_source(file_sets: list[FileSet]) -> list[dict[str, int]]:
    """For each source, the sizes of its files in the order in which they are read."""
    found = []
    for number, files in enumerate(file_sets):
        suffix = f" of source {number}" if len(file_sets) > 1 else ""
        found.append({name + suffix: size for name, size in files.stored_sizes().items()})
    return found


def _first_probes(inputs: Inputs, first: int) -> list[tuple[int, int, str]]:
    """Probes at a delivery's start, middle and end. Each grows until the filters keep a sample."""
    last = max(inputs.length - (1 if inputs.stream else _PROBED[0]), first)
    probes = []
    for start in sorted({first, (first + last) // 2, last}):
        for count in _PROBED:
            digest = _probe(inputs, start, count, inputs.length)
            if digest:
                break
        probes.append((start, count, digest))
    return probes


def _probe(inputs: Inputs, start: int, count: int, end: int) -> str:
    """A digest of what these inputs give, or "" if they give no sample. Positions stop at `end`."""
    if inputs.stream:
        samples = inputs.of_samples(start, 0, islice(inputs.read(start), count))
    else:
        samples = inputs.of_positions(start, min(start + count, end))
    digest, data = hashlib.sha256(), None
    for data, _ in samples:
        digest.update(data)
    return "" if data is None else digest.hexdigest()


def _cuts(inputs: Inputs, first: int) -> list[int] | int:
    """The `cuts` of the delivery that begins with the input `first`."""
    if inputs.stream:
        return RUN
    length, blocks = inputs.length - first, inputs.block_edges()
    if blocks is not None:
        blocks = np.append(0, blocks[blocks > first] - first)
    # Each chunk decodes the blocks that it touches, so chunks keep to whole blocks where they can.
    chunks = min(max(-(-length // RUN), _FEWEST_CHUNKS), _MOST_CHUNKS)
    if blocks is not None and len(blocks) <= _FEWEST_OF_BLOCKS:
        chunks, blocks = _FEWEST_OF_BLOCKS, None
    starts = np.arange(0, length, -(-length // chunks))
    if blocks is not None:
        starts = blocks[blocks.searchsorted(starts, "right") - 1]
    return [*(first + np.unique(starts - starts % inputs.unit)).tolist(), inputs.length]

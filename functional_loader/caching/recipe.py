"""The recipe says what a cache is built from, and how the work is divided into jobs.

The first builder stores it, and every later call is compared with it. It holds only what is the
same on every machine, so builders on different hosts agree on it. `origin` checks the rest.
"""

import hashlib
from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from functional_loader.caching.format import from_json, to_json
from functional_loader.caching.inputs import Inputs
from functional_loader.caching.origin import ORIGIN, Present
from functional_loader.caching.workers import on_one_worker
from functional_loader.errors import PipelineError
from functional_loader.pipeline import difference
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
            a part's samples that go to one chunk.
    """

    version: str
    fingerprint: int
    files: dict[str, int]
    probes: list[tuple[int, int, str]]
    cuts: Any

    @property
    def digest(self) -> str:
        return hashlib.sha256(to_json(self._asdict())).hexdigest()


def agree_on_recipe(
    folder: Folder, inputs: Inputs, present: Present, version: str, options: Mapping[str, Any]
) -> Recipe:
    """The folder's recipe, if the pipeline fits it. An empty folder gets the pipeline's."""
    if not folder.exists(RECIPE) and _is_unused(folder):
        probes = on_one_worker(partial(_first_probes, inputs), options)
        made = Recipe(version, inputs.fingerprint, _sizes(inputs), probes, _cuts(inputs))
        origin = present.origin()
        if not folder.exists(RECIPE):  # Another builder may have been faster.
            folder.write(ORIGIN, origin)
            folder.write(RECIPE, to_json(made._asdict()))
            return made
    where, advice = folder.shown(RECIPE), "Restore it, or delete its folder to build it again."
    stored = Recipe(**from_json(folder.read(RECIPE), Recipe._fields, where, advice))
    why = _difference(stored, inputs, version, options)
    if why:
        raise stale(folder, why)
    return stored


def _is_unused(folder: Folder) -> bool:
    """Whether no build has begun there. Raises if the folder holds something that is no cache."""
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


def _difference(
    stored: Recipe, inputs: Inputs, version: str, options: Mapping[str, Any]
) -> str | None:
    """How the pipeline differs from the stored recipe, or None if it fits."""
    if stored.version != version:
        return f"it has version {stored.version!r}, not {version!r}"
    why = _other_file(stored.files, _sizes(inputs))
    if why:
        return f"it was built from other source files ({why})"
    if stored.fingerprint != inputs.fingerprint:
        return f"it was built from {difference(stored.fingerprint, inputs.fingerprint)}"
    again = on_one_worker(lambda: [_probe(inputs, *probe[:2]) for probe in stored.probes], options)
    for (start, count, digest), found in zip(stored.probes, again, strict=True):
        if found != digest:
            where = f"of {inputs.name_of(start)}" if inputs.stream else f"from position {start}"
            return (
                f"the first {count} inputs {where} now give other samples, so a function or the "
                "data has changed, or a function is not deterministic"
            )
    return None


def _other_file(stored: dict[str, int], found: dict[str, int]) -> str | None:
    if not stored or not found:
        return None
    for name in sorted(stored | found):
        if name not in found or name not in stored:
            return f"{name} is {'new' if name in found else 'gone'}"
        if stored[name] != found[name]:
            return f"{name} had {stored[name]} bytes, and has {found[name]}"
    return None


def _sizes(inputs: Inputs) -> dict[str, int]:
    """The size of each source file, by its name."""
    sources = inputs.files()
    sizes = {
        name + f" of source {number}" * (len(sources) > 1): size
        for number, files in enumerate(sources)
        for name, size in files.stored_sizes().items()
    }
    return dict(sorted(sizes.items()))


def _first_probes(inputs: Inputs) -> list[tuple[int, int, str]]:
    """Probes at the start, the middle and the end. Each grows until the filters keep a sample."""
    last = max(inputs.length - (1 if inputs.stream else _PROBED[0]), 0)
    probes = []
    for start in sorted({0, last // 2, last}):
        for count in _PROBED:
            digest = _probe(inputs, start, count)
            if digest:
                break
        probes.append((start, count, digest))
    return probes


def _probe(inputs: Inputs, start: int, count: int) -> str:
    """A digest of what these inputs give, or "" if they give no sample."""
    if inputs.stream:
        samples = inputs.of_samples(start, 0, islice(inputs.read(start), count))
    else:
        samples = inputs.of_positions(start, start + count)
    digest, data = hashlib.sha256(), None
    for data, _ in samples:
        digest.update(data)
    return "" if data is None else digest.hexdigest()


def _cuts(inputs: Inputs) -> list[int] | int:
    """The recipe's `cuts`."""
    if inputs.stream:
        return RUN
    length, blocks = inputs.length, inputs.block_edges()
    # Each chunk decodes the blocks that it touches, so chunks keep to whole blocks where they can.
    chunks = min(max(-(-length // RUN), _FEWEST_CHUNKS), _MOST_CHUNKS)
    if blocks is not None and len(blocks) <= _FEWEST_OF_BLOCKS:
        chunks, blocks = _FEWEST_OF_BLOCKS, None
    starts = np.arange(0, length, -(-length // chunks))
    if blocks is not None:
        starts = blocks[blocks.searchsorted(starts, "right") - 1]
    return [*np.unique(starts - starts % inputs.unit).tolist(), length]

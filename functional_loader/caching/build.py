"""`fl.cache`: checks the pipeline, builds the missing chunks, and opens the result.

Once all chunks exist, their rows are joined into the index. The manifest is written last, and marks
the cache as finished. Every step can be repeated, by any number of hosts at once.
"""

import contextlib
import hashlib
import inspect
import random
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any

from functional_loader._util.tensors import Array
from functional_loader._util.text import progress_bar
from functional_loader.caching.chunks import CLAIM, Chunks
from functional_loader.caching.format import CHUNKS, INDEX, MANIFEST, Manifest
from functional_loader.caching.inputs import Inputs
from functional_loader.caching.origin import Present
from functional_loader.caching.read import Cache
from functional_loader.caching.recipe import agree_on_recipe, stale
from functional_loader.caching.workers import Jobs, on_workers
from functional_loader.errors import PipelineError, SourceError
from functional_loader.pipeline import Pipeline, program_of, source
from functional_loader.runtime.loader import Loader
from functional_loader.storage.listing import PathLike
from functional_loader.storage.local import PARTIAL
from functional_loader.storage.locations import is_url
from functional_loader.storage.writing import Folder, open_folder

_BLOCK_BYTES = 2**20
_READ_AT_ONCE = 16


def cache(
    pipeline: Pipeline,
    path: PathLike,
    *,
    version: str,
    accept: str | bool = False,
    **loader_options: Any,
) -> Pipeline:
    """Stores the pipeline's samples once, and returns an indexed pipeline of them, with `lengths`.

    It computes only what is missing at `path`. All hosts that call it at once share that work,
    and a call that was killed loses only the chunks that it was writing. If the pipeline's code or
    data has changed since the cache was begun, it raises.

    Args:
        pipeline: One that does not depend on the seed, and has no `batch`.
        path: A folder of its own: local, or in a bucket.
        version: A name for what is stored. A cache of another version is an error.
        accept: The key that an error gives for a change that leaves the samples as they are, such
            as a new Python. It accepts that change alone. `True` accepts every edit of code, and
            every edit of a file that keeps its size.
        **loader_options: For the `Loader` that builds it, such as `workers` or `executor`.

    Raises:
        PipelineError: The pipeline cannot be stored, or is not the one that `path` holds.
        SourceError: A file cannot be read or written, or is corrupt.

    Examples:
        >>> import functional_loader as fl
        >>> odd = fl.source(range(10)).filter(lambda n: n % 2)
        >>> stored = fl.cache(odd, "odd", version="1", workers=0).batch(3)
        >>> stored.steps_per_epoch, stored.step(stored.init())[0]
        (2, array([1, 3, 5]))
    """
    if not isinstance(version, str):
        raise PipelineError(f'version must be a string, such as "gpt2", not {version!r}.')
    if not isinstance(accept, str | bool):
        raise PipelineError(f"accept must be the key that an error gave, or True, not {accept!r}.")
    # A finished cache needs no Loader, and a misspelt option must be an error then too.
    inspect.signature(Loader).bind(pipeline, **loader_options)
    inputs = Inputs(pipeline)
    present = Present(inputs, program_of(pipeline, "fl.cache").stages_by_id.values())
    folder = open_folder(path, private=not present.is_public())
    recipe = agree_on_recipe(folder, inputs, present, version, loader_options)
    present.check(folder, accept)
    if not _is_finished(folder, recipe.digest):
        chunks = Chunks(folder, inputs, recipe)
        with _showing_progress(chunks):
            names = _build(chunks, loader_options)
        _finish(chunks, names, recipe.digest)
    return source(Cache(folder.root))


def _build(chunks: Chunks, options: Mapping[str, Any]) -> list[str]:
    """Builds the missing chunks, and returns the names of all chunks in order.

    A first pass builds what no other builder has claimed. A second builds the rest too, since their
    builders may have died, and waiting for them would be no faster.
    """
    found: list[list[str] | None] = [None] * chunks.jobs
    remote = is_url(chunks.folder.root) or any(files.remote for files in chunks.inputs.files())
    missing = _unfinished_jobs(chunks, found)
    for force in False, True:
        if missing:
            random.Random().shuffle(missing)  # Hosts then seldom try to claim the same chunk.
            share_parts = bool(chunks.inputs.stream) and not force
            jobs = Jobs(missing, chunks.describe, remote)
            on_workers(partial(chunks.build, force=force), jobs, share_parts, options)
            missing = _unfinished_jobs(chunks, found)
    if missing:
        raise SourceError(
            f"{chunks.folder.shown()} lacks {chunks.describe(missing[0])}, although it was just "
            "written. Call fl.cache again."
        )
    return [name for names in found for name in names or ()]


def _unfinished_jobs(chunks: Chunks, found: list[list[str] | None]) -> list[int]:
    """The jobs that lack a chunk. The chunks' names of the other jobs are entered in `found`."""
    unknown = [job for job, names in enumerate(found) if names is None]
    look = partial(chunks.of_job, stored=chunks.folder.names())
    for job, names in zip(unknown, chunks.folder.each(look, unknown), strict=True):
        found[job] = names
    return [job for job in unknown if found[job] is None]


@contextlib.contextmanager
def _showing_progress(chunks: Chunks) -> Iterator[None]:
    """Shows a bar that counts the chunks in the folder, so that it covers other hosts' work."""
    total = None if chunks.inputs.stream else chunks.jobs
    over = threading.Event()

    def watch() -> None:
        pause = 1.0
        while not over.wait(pause):
            started = monotonic()
            with contextlib.suppress(SourceError):  # The builders will meet it too.
                names = chunks.folder.names()
                if total is None:
                    ended = sum(name.endswith(".end") for name in names)
                    bar.set_postfix_str(f"{ended} of {chunks.jobs} parts", refresh=False)
                bar.update(sum(name.endswith(".msgpack") for name in names) - bar.n)
            pause = max(10 * (monotonic() - started), 1.0)

    with progress_bar("Caching", total, "chunk") as bar:
        watcher = threading.Thread(target=watch, name="functional_loader.cache", daemon=True)
        if not bar.disable:
            watcher.start()
        try:
            yield
        finally:
            over.set()


def _is_finished(folder: Folder, recipe: str) -> bool:
    """Whether the manifest exists, and every file that it names."""
    manifest = _stored_manifest(folder, recipe)
    if manifest is None:
        return False
    return folder.names() >= {INDEX, *(CHUNKS + name for name, _, _ in manifest.chunks)}


def _finish(chunks: Chunks, names: list[str], recipe: str) -> None:
    """Joins the chunks' rows into the index, writes the manifest, and deletes leftover files."""
    folder, digest, listed = chunks.folder, hashlib.sha256(), []
    records, size, has_lengths = 0, 0, True
    with folder.writing(INDEX) as file:
        for name, rows in zip(names, _rows_of(chunks, names), strict=True):
            chunk_size = int(rows["stop"].max(initial=0))
            listed.append((name, len(rows), chunk_size))
            rows["stop"] += size
            digest.update(rows.data)
            file.write(rows.data)
            records, size = records + len(rows), size + chunk_size
            has_lengths &= bool((rows["length"] >= 0).all())
        if not records:
            raise PipelineError("The pipeline gives no samples, so there is nothing to cache.")
        earlier = _stored_manifest(folder, recipe)
        if earlier and earlier.digest != digest.hexdigest():
            raise stale(folder, "a chunk that was built again has other samples than before")
    block = max(_BLOCK_BYTES * records // size, 1)
    manifest = Manifest(recipe, digest.hexdigest(), block, has_lengths, listed)
    folder.write(MANIFEST, manifest.to_bytes())
    with contextlib.suppress(SourceError):  # Credentials may allow writing but not deleting.
        folder.delete(name for name in folder.names() if name.endswith((CLAIM, PARTIAL)))


def _rows_of(chunks: Chunks, names: list[str]) -> Iterator[Array]:
    """A writable copy of each chunk's rows. Only a few are in memory at a time."""
    for at in range(0, len(names), _READ_AT_ONCE):
        for rows in chunks.folder.each(chunks.rows, names[at : at + _READ_AT_ONCE]):
            yield rows.copy()


def _stored_manifest(folder: Folder, recipe: str) -> Manifest | None:
    if not folder.exists(MANIFEST):
        return None
    manifest = Manifest.of(folder.read(MANIFEST), folder.shown(MANIFEST))
    if manifest.recipe != recipe:
        raise stale(folder, "two different pipelines began to build it at once")
    return manifest

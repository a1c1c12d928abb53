"""`fl.cache`: finds what is missing, has it built, and opens the result."""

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
from functional_loader.caching.read import Cache
from functional_loader.caching.recipe import agree_on_recipe, stale
from functional_loader.caching.workers import Jobs, on_workers
from functional_loader.errors import PipelineError, SourceError
from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.constructors import source
from functional_loader.runtime.loader import Loader
from functional_loader.storage.listing import PathLike
from functional_loader.storage.local import PARTIAL
from functional_loader.storage.locations import is_url
from functional_loader.storage.writing import Folder, open_folder

# JOINED: Joins the chunks' rows into the index, and then writes the manifest, which marks the
# end.


_BLOCK_BYTES = 2**20
_READ_AT_ONCE = 16


def is_finished(folder: Folder, recipe: str) -> bool:
    if (manifest := _stored_manifest(folder, recipe)) is None:
        return False
    return folder.names() >= {INDEX, *(CHUNKS + name for name, _, _ in manifest.chunks)}


def finish(chunks: Chunks, names: list[str], recipe: str) -> None:
    folder, digest, listed = chunks.folder, hashlib.sha256(), []
    records, size, has_lengths = 0, 0, True
    with folder.writing(INDEX) as file:
        for name, rows in zip(names, _rows_of(chunks, names), strict=True):
            listed.append((name, len(rows), own := int(rows["stop"].max(initial=0))))
            rows["stop"] += size
            digest.update(rows.data)
            file.write(rows.data)
            records, size = records + len(rows), size + own
            has_lengths &= bool((rows["length"] >= 0).all())
        if not records:
            raise PipelineError("The pipeline gives no samples, so there is nothing to cache.")
        if (earlier := _stored_manifest(folder, recipe)) and earlier.digest != digest.hexdigest():
            raise stale(folder, "a chunk that was built again has other samples than before")
    block = max(_BLOCK_BYTES * records // size, 1)
    manifest = Manifest(recipe, digest.hexdigest(), block, has_lengths, listed)
    folder.write(MANIFEST, manifest.to_bytes())
    with contextlib.suppress(SourceError):  # Credentials may allow writing but not deleting.
        folder.delete(name for name in folder.names() if name.endswith((CLAIM, PARTIAL)))


def _rows_of(chunks: Chunks, names: list[str]) -> Iterator[Array]:
    """Copies that can be edited, a few at a time, so that the index is never whole in memory."""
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


def cache(pipeline: Pipeline, path: PathLike, *, version: str, **loader_options: Any) -> Pipeline:
    """Stores the pipeline's samples once, and returns an indexed pipeline of them, with `lengths`.

    It computes only what is missing at `path`. All hosts that call it at once share that work,
    and a call that was killed loses only the chunks in hand.

    Args:
        pipeline: One that does not depend on the seed, and has no `batch`.
        path: A folder of its own: local, or in a bucket.
        version: Change it, and the path, when you change what the pipeline's functions do.
        **loader_options: For the `Loader` that builds it, such as `workers` or `executor`.

    Raises:
        PipelineError: The pipeline cannot be stored, or is not the one that `path` holds.
        SourceError: A file cannot be read or written, or is damaged.

    Examples:
        >>> import functional_loader as fl
        >>> odd = fl.source(range(10)).filter(lambda n: n % 2)
        >>> stored = fl.cache(odd, "odd", version="1", workers=0).batch(3)
        >>> stored.steps_per_epoch, stored.step(stored.init())[0]
        (2, array([1, 3, 5]))
    """
    if not isinstance(version, str):
        raise PipelineError(f'version must be a string, such as "gpt2", not {version!r}.')
    # A finished cache needs no Loader, and a misspelt option must be an error then too.
    inspect.signature(Loader).bind(pipeline, **loader_options)
    inputs = Inputs(pipeline)
    folder = open_folder(path, private=not all(files.are_public() for files in inputs.files()))
    recipe = agree_on_recipe(folder, inputs, version, loader_options)
    if not is_finished(folder, recipe.digest):
        chunks = Chunks(folder, inputs, recipe)
        with _showing_progress(chunks):
            names = _build(chunks, loader_options)
        finish(chunks, names, recipe.digest)
    return source(Cache(folder.root))


def _build(chunks: Chunks, options: Mapping[str, Any]) -> list[str]:
    """The names of all chunks, in order, once they exist.

    What others have claimed is built too, but last: they may have died, and waiting gains nothing.
    """
    found: list[list[str] | None] = [None] * chunks.pieces
    waits = is_url(chunks.folder.root) or any(files.remote for files in chunks.inputs.files())
    for force in False, True:
        if missing := _survey(chunks, found):
            random.Random().shuffle(missing)  # Hosts then seldom reach for the same claim.
            jobs, again = Jobs(missing, chunks.describe, waits), chunks.inputs.stream and not force
            on_workers(partial(chunks.build, force=force), jobs, bool(again), options)
    if missing and (missing := _survey(chunks, found)):
        raise SourceError(
            f"{chunks.folder.shown()} lacks {chunks.describe(missing[0])}, although it was just "
            "written. Call fl.cache again."
        )
    return [name for names in found for name in names or ()]


def _survey(chunks: Chunks, found: list[list[str] | None]) -> list[int]:
    """Enters the chunks of the pieces that are now done in `found`, and returns the others."""
    unknown = [piece for piece, names in enumerate(found) if names is None]
    look = partial(chunks.of_piece, stored=chunks.folder.names())
    for piece, names in zip(unknown, chunks.folder.each(look, unknown), strict=True):
        found[piece] = names
    return [piece for piece in unknown if found[piece] is None]


@contextlib.contextmanager
def _showing_progress(chunks: Chunks) -> Iterator[None]:
    """Counts the chunks in the folder, so that other hosts' work shows, and a long part's too."""
    total, over = None if chunks.inputs.stream else chunks.pieces, threading.Event()

    def watch() -> None:
        pause = 1.0
        while not over.wait(pause):
            started = monotonic()
            with contextlib.suppress(SourceError):  # The builders will meet it too.
                names = chunks.folder.names()
                if total is None:
                    ended = sum(name.endswith(".end") for name in names)
                    bar.set_postfix_str(f"{ended} of {chunks.pieces} parts", refresh=False)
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

"""`fl.cache`: checks the pipeline, builds the missing chunks, and opens the result.

Every step can be repeated, by any number of hosts at once.
"""

import contextlib
import inspect
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any

from functional_loader._util.arguments import switch
from functional_loader._util.text import progress_bar
from functional_loader.caching.applying import apply_and_store
from functional_loader.caching.chunks import Chunks
from functional_loader.caching.finishing import Built, finish, is_finished
from functional_loader.caching.inputs import Inputs
from functional_loader.caching.origin import Present
from functional_loader.caching.read import Cache
from functional_loader.caching.recipe import Arguments, agree_on_recipes
from functional_loader.caching.workers import Jobs, on_workers
from functional_loader.errors import PipelineError, SourceError
from functional_loader.pipeline import Pipeline, program_of, source
from functional_loader.runtime.loader import Loader
from functional_loader.storage.listing import PathLike
from functional_loader.storage.locations import is_url
from functional_loader.storage.writing import Folder, open_folder


def cache(
    pipeline: Pipeline,
    path: PathLike,
    *,
    version: str,
    allow_change: str | bool = False,
    append: bool = False,
    apply: Callable[[Any], Any] | None = None,
    seed: int | None = None,
    **loader_options: Any,
) -> Pipeline:
    """Stores the pipeline's samples once, and returns an indexed pipeline of them, with `lengths`.

    It computes only what is missing at `path`. All hosts that call it at once share that work,
    and a call that was killed loses only the chunks that it was writing. If the pipeline's code or
    data has changed since the cache was begun, it raises.

    Args:
        pipeline: One that does not depend on the seed, and has no `batch`, except with `apply`.
        path: A folder of its own: local, or in a bucket.
        version: A name for what is stored. A cache of another version is an error.
        allow_change: The key that an error gives for a change that leaves the samples as they are,
            such as a new Python. It allows that change alone. `True` allows every edit of code,
            and every edit of a file that keeps its size.
        append: Where files or records have been added at the end, compute those alone. The old
            records keep their numbers.
        apply: For offline inference. Workers make the pipeline's batches, and this process calls
            `apply(batch)` for each. The rows of its results are stored in place of the samples.
        seed: With `apply`, lets the pipeline shuffle and draw, as it does for `init(seed)`.
        **loader_options: For the `Loader` that builds it, such as `workers` or `executor`.

    Raises:
        PipelineError: The pipeline cannot be stored, or is not the one that `path` holds.
        SourceError: A file cannot be read or written, or is corrupt.

    **What can be stored.** A sample is a tree of dicts, lists and tuples around arrays, tensors,
    numbers, text, bytes and None. Return arrays rather than lists of integers, which are slow to
    read. Without `apply`, a stage that shuffles, draws or batches is refused, and so are `mix`,
    `partition`, `exclude`, `on_error("replace")` and a `pack` of a stream or with `keep`. Put those
    downstream of the cache.

    **Changes.** A cache is never rebuilt unasked. Another `version`, other names or sizes of files,
    another ordering, or other results for 16 of the inputs need another path. Those results must
    agree bit for bit, so where another machine rounds differently, open `sources.Cache(path)`
    instead. These changes may be harmless, so their error gives a key that allows them:

    - the bytecode of your functions and of those that they call, but not of installed libraries;
    - the globals, closures, defaults and attributes that they read, and data in memory;
    - the contents of the source files, smallest first, up to 256 MiB in all, and the modification
      times or ETags of the rest.

    A file that your own code opens is not compared, and of an array store only a few records are.
    Change `version` when you edit those.

    **Building.** A chunk of samples appears whole or not at all. After a failed record, add
    `on_error("skip")` and call again. After a corrupt chunk, delete its file and call again. In a
    bucket, the keys must allow listing, reading and writing, and each worker needs room for one
    chunk in the temporary folder. On Ray, all nodes must see `path`. `timeout` covers 64 samples, a
    window or an upload. For hundreds of hosts, build the cache beforehand. A local cache can be
    read by its owner only, unless every user may read all its source files.

    **With `append`,** the pipeline must begin with one stream or source, and new files must be
    listed after the old ones. Readers that are open keep the records that they had.

    **With `apply`,** the pipeline ends in `batch` and has no `shard`, and every rank makes the same
    call. The function returns a list, an array or a tensor, or a dict or tuple of those, with one
    row for each of the batch's. Filler rows are not stored. Two ranks may compute the same chunk,
    and the first to finish counts. Downstream of a stream or a data-dependent stage, each rank's
    workers make all the batches. A local folder must allow hard links, and `append` does not apply.

    Examples:
        >>> import functional_loader as fl
        >>> odd = fl.source(range(10)).filter(lambda n: n % 2)
        >>> stored = fl.cache(odd, "odd", version="1", workers=0).batch(3)
        >>> stored.steps_per_epoch, stored.step(stored.init())[0]
        (2, array([1, 3, 5]))
    """
    if not isinstance(version, str):
        raise PipelineError(f'version must be a string, such as "gpt2", not {version!r}.')
    if not isinstance(allow_change, str | bool):
        raise PipelineError(
            f"allow_change must be the key that an error gave, or True, not {allow_change!r}."
        )
    # A finished cache needs no Loader, and a misspelt option must be an error then too.
    inspect.signature(Loader).bind(pipeline, **loader_options)
    arguments = Arguments(
        version, allow_change, switch("fl.cache's append", append), loader_options
    )
    if apply is not None:
        folder = apply_and_store(pipeline, path, apply, seed, arguments)
    elif seed is None:
        folder = _store(pipeline, path, arguments)
    else:
        raise PipelineError(
            "fl.cache takes a seed only with apply=. To store a pipeline that draws, end it with "
            "batch(64, collate=list), and give apply=list."
        )
    return source(Cache(folder.root))


def _store(pipeline: Pipeline, path: PathLike, arguments: Arguments) -> Folder:
    """Builds what is missing of a cache of the pipeline's samples."""
    inputs, program = Inputs(pipeline), program_of(pipeline, "fl.cache")
    if arguments.append:
        inputs.check_can_append()
    present = Present(program.stages_by_id.values(), inputs.files() if inputs.stream else ())
    folder = open_folder(path, private=not present.is_public())
    deliveries = agree_on_recipes(folder, inputs, program.stages, present, arguments)
    recipe = deliveries[0].recipe.digest
    if is_finished(folder, recipe, len(deliveries)):
        return folder
    built, first_job = [], 0
    for delivery in deliveries:
        chunks = Chunks(folder, inputs, delivery, first_job)
        with _showing_progress(chunks):
            built.append(Built(delivery.start, chunks, _build(chunks, arguments.options)))
        first_job = chunks.jobs.stop
    finish(folder, recipe, built)
    return folder


def _build(chunks: Chunks, options: Mapping[str, Any]) -> list[str]:
    """Builds the missing chunks, and returns the names of all chunks in order.

    A first pass builds what no other builder has claimed. A second builds the rest too, since their
    builders may have died, and waiting for them would be no faster.
    """
    found: dict[int, list[str] | None] = dict.fromkeys(chunks.jobs)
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
    return [name for names in found.values() for name in names or ()]


def _unfinished_jobs(chunks: Chunks, found: dict[int, list[str] | None]) -> list[int]:
    """The jobs that lack a chunk. The chunks' names of the other jobs are entered in `found`."""
    unknown = [job for job, names in found.items() if names is None]
    look = partial(chunks.of_job, stored=chunks.folder.names())
    for job, names in zip(unknown, chunks.folder.each(look, unknown), strict=True):
        found[job] = names
    return [job for job in unknown if found[job] is None]


@contextlib.contextmanager
def _showing_progress(chunks: Chunks) -> Iterator[None]:
    """Shows a bar that counts the chunks in the folder, so that it covers other hosts' work."""
    total = None if chunks.inputs.stream else chunks.jobs.stop
    over = threading.Event()

    def watch() -> None:
        pause = 1.0
        while not over.wait(pause):
            started = monotonic()
            with contextlib.suppress(SourceError):  # The builders will meet it too.
                names = chunks.folder.names()
                if total is None:
                    ended = sum(name.endswith(".end") for name in names)
                    bar.set_postfix_str(f"{ended} of {chunks.jobs.stop} parts", refresh=False)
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

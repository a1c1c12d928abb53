"""The functions that begin a pipeline: `source`, `stream`, `concat`, `zip` and `mix`.

Each checks its arguments, and returns a `Pipeline` with a single stage.
"""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from functional_loader._util.arguments import function, one_of, optional_integer
from functional_loader._util.hashing import digest
from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.choosing import choose
from functional_loader.pipeline.mean_length import fixed_means, mean_tokens
from functional_loader.pipeline.stages.base import Stages
from functional_loader.pipeline.stages.mix import ByTokens, Mix, schedule_of
from functional_loader.pipeline.stages.sources import Concat, FromSource, FromStream, Zip
from functional_loader.sources.adapters.adapt import as_source


def source(data: Any, *, seed_globals: bool = False, name: str | None = None) -> Pipeline:
    """A pipeline of the records of `data`, in their order.

    Args:
        data: An array or memmap; a dict or tuple of columns; a data frame or Arrow table; or any
            `Source`, such as a list, a torch or Hugging Face dataset, or a class of `sources`.
        seed_globals: Seed the global generators for every record, and not only once the source
            has been seen to draw. Draws are exact without it.
        name: What errors and `explain` call this source.

    The records of an xarray data set lie along the first dimension of the variable that has the
    most, and all variables must have that dimension. Use `transpose` for another. An
    `IterableDataset` has no index and is refused: give its reading code to `stream`.
    """
    if isinstance(data, Pipeline):
        raise PipelineError("This is a pipeline already, and needs no fl.source around it.")
    records = as_source(data)
    return Pipeline((FromSource(records, bool(seed_globals), name=name),))


def stream(
    parts: Iterable[Any] | str | os.PathLike[str],
    read: Callable[[Any], Iterable[Any]],
    interleave: int | None = None,
    *,
    window: int | None = None,
    seed_globals: bool = False,
    name: str | None = None,
) -> Pipeline:
    """A pipeline of data that has no index.

    Args:
        parts: A list of anything that `read` takes, or a file, folder or glob.
        read: Yields a part's samples, the same each time. A resume reads the open parts again.
        interleave: How many parts are open at once, each giving a sample in turn. By default one,
            or up to 8 if the stream is shuffled.
        window: Samples read at a time, within which `shuffle` mixes. By default 1,024, or
            fewer if they are large.
        seed_globals: As for `source`.
        name: What errors and `explain` call this stream.
    """
    function("stream's read", read)
    names, sizes, files = None, None, None
    if isinstance(parts, str | os.PathLike):
        from functional_loader.storage import checksums
        from functional_loader.storage.listing import list_files
        from functional_loader.storage.selection import suffixes_of

        files = list_files(parts, suffixes_of(read))
        checksums.share(files, checksums.of_files)
        names = [files.name(number) for number in range(len(files))]
        sizes = files.sizes.tolist()
        parts = [files.location(number) for number in range(len(files))]
    if isinstance(parts, set | frozenset) or not isinstance(parts, Iterable):
        raise PipelineError(
            f"stream's parts must have an order, as a list has, not be {parts!r:.60}."
        )
    listed = list(parts)
    if not listed:
        raise PipelineError("stream has no parts to read.")
    if sizes is None and all(map(_is_local_file, listed)):
        from functional_loader.storage.file_set import FileSet

        files = FileSet("", list(map(os.path.abspath, listed)), None, None).stored()
        sizes = files.sizes.tolist()
    stage = FromStream(
        listed,
        read,
        files=files,
        interleave=optional_integer("interleave", interleave),
        window=optional_integer("window", window),
        seed_globals=seed_globals,
        names=names,
        sizes=digest(sizes) >> 12 if sizes else None,  # Short enough for any JSON reader.
        name=name,
    )
    return Pipeline((stage,))


def _is_local_file(part: Any) -> bool:
    return isinstance(part, str | os.PathLike) and os.path.isfile(part)


def concat(parts: Sequence[Pipeline], *, name: str | None = None) -> Pipeline:
    """Finite pipelines, one after another. If all have an index, so has the result."""
    if not isinstance(parts, Iterable) or isinstance(parts, Pipeline | Mapping):
        raise PipelineError("concat takes a list of pipelines.")
    return Pipeline((Concat(_stages_of("concat", dict(enumerate(parts))), name=name),))


def zip(parts: Mapping[Any, Pipeline], *, name: str | None = None) -> Pipeline:
    """Equally long indexed pipelines, side by side: each sample is a dict with the same keys."""
    return Pipeline((Zip(_stages_of("zip", parts), tuple(parts), name=name),))


def mix(
    parts: Mapping[str, Pipeline],
    weights: Mapping[str, float] | Mapping[int, Mapping[str, float]],
    length: int | Literal["once"] | None = None,
    *,
    by: Literal["samples", "tokens"] = "samples",
    schedule_by: Literal["samples", "tokens"] | None = None,
    name: str | None = None,
) -> Pipeline:
    """Samples drawn from several pipelines, each of which cycles through its own epochs.

    A state keeps each part's place by name, so weights may change and parts be added at a resume.

    Args:
        parts: Pipelines by name. If they all have `batch`, each step is a batch of one part.
        weights: Each part's relative weight, or a schedule of such dicts, keyed by the number of
            samples or tokens since `init` at which each takes over.
        length: Samples in an epoch. Without it, the mix is endless. With `"once"`, an epoch is one
            pass over every part, and a part that has run out waits for the next.
        by: What the weights are shares of. For `"tokens"` they are divided by each part's mean
            length, from its sources' `lengths` or else from up to 8,192 samples, read now.
            A state remembers those means.
        schedule_by: What a schedule's keys count, over all hosts. Tokens are rows times their
            length, whether the pack is in the parts or after the mix. By default samples, but
            with `by="tokens"` it must be given.
        name: What errors call this stage.

    A part of weight 0 waits where it is, and a new part starts at its beginning. With
    `by="tokens"`, the length of a dict is that of its longest sequence of numbers, so drop a long
    vector of fixed size, such as an embedding, in each part.
    """
    _stages_of("mix", parts)
    if not parts or not all(isinstance(key, str) and key for key in parts):
        raise PipelineError(f"mix needs parts with strings for names, and has {list(parts)}.")
    names = sorted(parts)
    stages = {key: parts[key]._stages for key in names}
    if length != "once":
        length = optional_integer("""mix's length, unless "once",""", length)
    one_of("mix's by", by, "samples", "tokens")
    schedule = schedule_of(names, weights)  # Checks the weights before any data is read.
    if schedule_by is not None:
        one_of("mix's schedule_by", schedule_by, "samples", "tokens")
    elif by == "tokens" and len(schedule) > 1:
        raise PipelineError(
            "mix has weights by tokens, and cannot tell what the keys of its schedule count. Give "
            'schedule_by="tokens" or schedule_by="samples".'
        )
    tokens = None
    if by == "tokens":
        means = {key: mean_tokens(stages[key], key) for key in names}
        tokens = ByTokens(copy.deepcopy(weights), means, partial(fixed_means, stages))
        schedule = schedule_of(names, weights, tokens.present)
    return Pipeline(
        (Mix(stages, schedule, length, tokens, choose, schedule_by == "tokens", name=name),)
    )


def _stages_of(verb: str, parts: Mapping[Any, Pipeline]) -> tuple[Stages, ...]:
    """The stages of each part. It raises unless `parts` is a dict of pipelines."""
    if not isinstance(parts, Mapping):
        raise PipelineError(f"{verb} takes a dict of pipelines, not a {type(parts).__name__}.")
    for key, part in parts.items():
        if not isinstance(part, Pipeline):
            raise PipelineError(
                f"{verb}'s part {key!r} is a {type(part).__name__}, not a pipeline. "
                "Wrap it in fl.source."
            )
    return tuple(part._stages for part in parts.values())

"""Loads one batch, and writes what it holds as a page or a picture."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from functional_loader._util import trees
from functional_loader.errors import PipelineError
from functional_loader.pipeline import (
    Observer,
    Padded,
    PadToLongest,
    Pipeline,
    Placed,
    Program,
    Record,
    Sample,
    StageInfo,
    Stages,
    pipeline_of,
    program_of,
)
from functional_loader.state import State
from functional_loader.tools.previews.html import page
from functional_loader.tools.previews.png import pillow, poster
from functional_loader.tools.previews.sheet import sheet_of

_RENDERERS = {".html": page, ".htm": page, ".png": poster}


class _Failures(Observer):
    """Notes the records that failed, so that a substitute is not shown under their names."""

    def failed(self, info: StageInfo, sample: Sample, cause: BaseException) -> None:
        self.tally.findings += map(self.catalogue, sample.records)


def preview(
    pipeline: Pipeline, path: str | os.PathLike[str], *, state: State | None = None
) -> Path:
    """Writes a page or a picture of one batch, up to its first 64 rows, and returns the path.

    Images appear as a labelled grid, clips as strips of frames and sounds as spectrograms. Packed
    rows are coloured by segment, and every field has its shape, dtype and range.

    Args:
        pipeline: What to load.
        path: Ends in `.html`, or in `.png`, which needs the `images` extra.
        state: The batch to show. By default that of `pipeline.init(seed=0)`.

    A field is drawn if its rows are encoded images, Pillow images, or arrays of at least 8 x 8 with
    no channels or with 1, 3 or 4, first or last. Values that are neither bytes nor from 0 to 1 are
    stretched over the field's range, and NaN and infinity are magenta. A sound is a field of over
    4,096 floats from -4 to 4, in one or two channels.
    """
    samples: list[Any] = []
    program = Program(_recording(program_of(pipeline, "preview").stages, samples), _Failures)
    path = Path(path)
    render = _RENDERERS.get(path.suffix.lower())
    if render is None:
        raise PipelineError(f"preview writes .html and .png files, and {str(path)!r} is neither.")
    if render is poster:
        pillow("Image")  # Before the batch is loaded, which may take long.
    state = pipeline.init() if state is None else state
    observed = pipeline_of(program)
    with observed._inline() as inline:  # `explain` then finds the step's windows computed.
        batch, step = inline.step(state)

    placed = observed.explain(state)
    several = len({record.source for record in placed}) > 1
    rows: list[list[str]] = [[] for _ in range(step.rows)]
    failed = {(r.source or "source", r.index) for r in inline.workspace.tally.take(Record)}
    for record in placed:
        rows[record.row].append(_name(record, several, (record.source, record.index) in failed))
    counts = {maker.microbatches for maker in program.batches.makers()} - {None}
    if counts:
        batch = trees.map_leaves(partial(_joined, counts, step.rows), batch)
    if type(batch) is Padded and isinstance(batch.data, dict) and "valid" not in batch.data:
        batch = {**batch.data, "valid": batch.valid}
    title = f"Seed {state.seed}, epoch {state.epoch}, cursor {state.cursor:,}"
    if len(samples) != len(rows):
        samples = []
    if samples and _is_tuple_of_columns(batch, samples):
        batch = tuple(batch)
    single = not program.batches.gives_batches
    content = render(sheet_of(batch, rows, title, repr(pipeline), single, samples))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _recording(stages: Stages, samples: list[Any]) -> Stages:
    """The stages, with each collator of the user's copying what it is given into `samples`."""

    def record(collate: Callable[[list[Any]], Any], given: list[Any]) -> Any:
        samples[:] = trees.fresh(given)
        return collate(given)

    changed = []
    for stage in stages:
        collate = getattr(stage, "collate", None)
        if collate and type(collate) is not PadToLongest:
            change: dict[str, Any] = {"collate": partial(record, collate)}
            stage = replace(stage, **change)
        changed.append(stage.with_parts(partial(_recording, samples=samples)))
    return tuple(changed)


def _joined(counts: set[int | None], rows: int, field: Any) -> Any:
    """A field with its microbatches end to end, if it has one of these `counts` of them."""
    if isinstance(field, list):
        is_divided = len(field) in counts and all(isinstance(own, list) for own in field)
        return [row for own in field for row in own] if is_divided else field
    shape: tuple[int, ...] = tuple(getattr(field, "shape", ()))
    is_divided = len(shape) > 1 and shape[0] in counts and shape[0] * shape[1] == rows
    return field.reshape(rows, *shape[2:]) if is_divided else field


def _is_tuple_of_columns(batch: Any, samples: list[Any]) -> bool:
    """Whether a list has an item for each field of tuples, as torch's own collator makes it."""
    if not isinstance(batch, list) or not isinstance(samples[0], tuple):
        return False
    are_columns = all(getattr(item, "shape", ())[:1] == (len(samples),) for item in batch)
    return are_columns and len(batch) == len(samples[0])


def _name(record: Placed, several: bool, failed: bool) -> str:
    name = record.name or f"record {record.index}"
    name = f"{record.source}: {name}" if several else name
    if failed:
        name += " (replaced)"
    return name if record.valid else f"{name} (filler)"

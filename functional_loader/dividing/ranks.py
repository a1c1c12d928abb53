"""Adds a `shard`, and what a trainer needs to share short batches among its ranks."""

from dataclasses import replace
from typing import Any

from functional_loader.dividing.filler import AttachFlags, CollateLate, Collator, NoteFiller
from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline, program_of
from functional_loader.pipeline.batching.node import BatchNode, Singles
from functional_loader.pipeline.run.program import Program
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.batch import ShardRows


def sharded(pipeline: Pipeline, rank: int, count: int) -> Pipeline:
    """With a `shard` between its batch and the maps below, unless it has one of its own."""
    program = _batched(pipeline)
    if program.batches.shard:
        return pipeline
    stages, below = program.stages, program.batches.info.number + 1
    return Pipeline((*stages[:below], ShardRows((rank,), count), *stages[below:]))


def flagged(pipeline: Pipeline, rank: int, count: int, *, drops: bool, fills: bool) -> Pipeline:
    """As `sharded`, and where batches may have filler, with `AttachFlags` at its end.

    Args:
        drops: Take the filler out, so that the ranks may have different numbers of rows.
        fills: Fill up a short last batch, which `shard` would refuse.
    """
    program = _batched(pipeline)
    batches, stages, at = program.batches, list(program.stages), program.batches.info.number
    fills = fills and count > 1 and _ends_short(batches)
    if not fills and not is_padded(pipeline):
        return sharded(pipeline, rank, count)
    changes: dict[str, Any] = {"remainder": "pad"} if fills else {}
    added: list[Stage] = [NoteFiller(drops, unwraps=fills)]
    if drops and (collate := getattr(stages[at], "collate", None)):
        # A collator need not give a row for each sample, so it runs once the filler is gone.
        changes["collate"] = list
        added.append(CollateLate(Collator(collate), None, batches.seed_globals, name="collate"))
    stages[at] = replace(stages[at], **changes)
    if not batches.shard:
        stages.insert(at + 1, ShardRows((rank,), count))
    below = 1 + max(n for n, stage in enumerate(stages) if n == at or isinstance(stage, ShardRows))
    return Pipeline((*stages[:below], *added, *stages[below:], AttachFlags()))


def is_padded(pipeline: Pipeline) -> bool:
    """Whether any batch may be a `Padded`."""
    stages = _batched(pipeline).stages_by_id.values()
    return any(getattr(stage, "remainder", None) == "pad" for stage in stages)


def _ends_short(batches: BatchNode) -> bool:
    is_plain = type(batches) is BatchNode and not batches.shard
    return is_plain and batches.remainder == "keep" and not batches.samples.endless


def check_each_record_once(pipeline: Pipeline) -> None:
    batches = _batched(pipeline).batches
    if batches.samples.endless:
        raise PipelineError(
            "This pipeline is endless, so an evaluation of it would never finish. Evaluate each "
            "part of a mix by itself or give the mix a length=, and leave out shuffle's lanes=."
        )
    length = batches.samples.length
    if batches.remainder in ("drop", "wrap") and (length is None or length % batches.size):
        raise PipelineError(
            f'With remainder="{batches.remainder}", an evaluation would not count each record '
            'once. Use remainder="pad".'
        )


def _batched(pipeline: Pipeline) -> Program:
    program = program_of(pipeline, "A trainer")
    if type(program.batches) is Singles:
        raise PipelineError(
            "The pipeline decides a trainer's batches. Add .batch(size), with the size for all "
            "ranks together."
        )
    if program.batches.partition.count > 1:
        raise PipelineError(
            "A trainer saves one state, and each partition has its own. Leave out partition. For "
            "each rank to read only its share, use shuffle(lanes=)."
        )
    return program

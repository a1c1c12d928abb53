"""Adds a `shard`, and what a trainer needs to share short batches among its ranks."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from functional_loader._util import trees
from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline, program_of
from functional_loader.pipeline.batches.batch_node import BatchNode, Singles
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.load import LoadContext, Op
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.batch import ShardRows
from functional_loader.pipeline.stages.maps import Map

# JOINED: Two stages around the user's maps of whole batches, which tell a loader what rows were
# filler.
#
# Those maps may give anything, so the flags cannot travel through them.


_valid: ContextVar[bytes | None] = ContextVar("valid")
"""Of the batch in hand, which passes all its stages in one thread. Bytes stay off the device."""


class _BatchStage(Stage):
    def build(self, above: Node, info: StageInfo) -> Node:
        return above.each(_Change(self, info))

    def changed(self, batch: Any) -> Any:
        raise NotImplementedError


class _Change(Op):
    def __init__(self, stage: _BatchStage, info: StageInfo) -> None:
        self._stage, self.info = stage, info

    def apply(self, sample: Sample, load: LoadContext) -> None:
        sample.value = self._stage.changed(sample.value)


class NoteFiller(_BatchStage):
    drops: bool
    """Whether to take the filler out. A rank that has nothing else keeps one row of it."""
    unwraps: bool
    """Whether the maps below were written for batches that are not `Padded`."""
    verb = "note_filler"

    def changed(self, batch: Any) -> Any:
        if not isinstance(batch, Padded):  # In a mix of batches, only some parts' may be.
            _valid.set(None)
            return batch
        data, valid = batch
        _valid.set(valid.tobytes())
        if self.drops and not valid.all():
            rows = valid.nonzero()[0].tolist() or [0]
            data = trees.map_leaves(lambda column: _rows_of(column, rows, len(valid)), data)
            valid = valid[rows]
        return data if self.unwraps else Padded(data, valid)


class AttachFlags(_BatchStage):
    """Makes each batch a pair of itself and a byte for each row, or `None` if it was not padded."""

    verb = "attach_flags"

    def changed(self, batch: Any) -> Any:
        return batch, _valid.get()


class CollateLate(Map):
    @property
    def kind(self) -> str:
        return "late collate"  # Of its own, so that the draws of the maps below stay as they are.


@dataclass(frozen=True)
class Collator:
    collate: Any

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, Padded):
            return Padded(self.collate(batch.data), batch.valid)
        return self.collate(batch)


def select(column: Any, rows: list[int]) -> Any:
    return [column[row] for row in rows] if isinstance(column, list) else column[rows]


def _rows_of(column: Any, rows: list[int], count: int) -> Any:
    if not isinstance(column, list) and not getattr(column, "ndim", 0):
        return column
    if len(column) != count:
        raise Unfit(
            f"a field has {len(column)} items for {count} rows, so its filler cannot be told. "
            'Use remainder="drop" in the parts of the mix.'
        )
    return select(column, rows)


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

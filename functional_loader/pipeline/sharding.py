"""Divides a pipeline among ranks, for a trainer or a JAX loader that was given it whole.

`with_shard` is the one place where a `shard` is inserted. `flagged` also lets ranks share a short
batch: the batch is padded, and a flag for each row tells the trainer which rows were filler. The
user's maps of whole batches may return anything, so the flags travel beside the batch's value, in
`Sample.valid`.
"""

from dataclasses import dataclass, replace
from typing import Any

from functional_loader._util import trees
from functional_loader._util.columns import select
from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline, program_of
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.load import LoadContext, Op
from functional_loader.pipeline.node import Node, every_node
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage, Stages
from functional_loader.pipeline.stages.batch import ShardRows
from functional_loader.pipeline.stages.compose import as_batches, unsliced
from functional_loader.pipeline.stages.maps import Map


def with_shard(program: Program, own_shards: tuple[int, ...], count: int) -> Stages:
    """The program's stages, with a `shard` directly after its batch unless it has one already."""
    if program.batches.shard:
        return program.stages
    after_batch = program.batches.info.number + 1
    stages = program.stages
    return *stages[:after_batch], ShardRows(own_shards, count), *stages[after_batch:]


def sharded(pipeline: Pipeline, rank: int, count: int) -> Pipeline:
    """This rank's share of a trainer's pipeline."""
    program = _trainable(pipeline)
    if program.batches.shard:
        return pipeline
    return Pipeline(with_shard(program, (rank,), count))


def flagged(pipeline: Pipeline, rank: int, count: int, *, drops: bool, fills: bool) -> Pipeline:
    """As `sharded`. If batches may have filler, the pipeline also ends in `AttachFlags`.

    Args:
        drops: Take the filler out, so that the ranks may have different numbers of rows.
        fills: Pad a short last batch, which `shard` would otherwise refuse.
    """
    program = _trainable(pipeline)
    batches = _last_batch(program)
    fills = fills and count > 1 and _may_end_short(batches)
    if not fills and not is_padded(pipeline):
        return sharded(pipeline, rank, count)
    _check_filler_is_in_rows(program)
    if any(maker.microbatches for maker in program.batches.makers()):
        raise PipelineError(
            "A trainer cannot leave out the filler of microbatches. Leave out microbatches=, and "
            'let the trainer accumulate gradients, or use remainder="drop".'
        )

    stages = list(with_shard(program, (rank,), count))
    at = batches.info.number
    added: list[Stage] = [NoteFiller(drops, unwraps=fills)]
    changes: dict[str, Any] = {"remainder": "pad"} if fills else {}
    collate = getattr(stages[at], "collate", None)
    if drops and collate:
        # A collator need not give a row for each sample, so it must run after the filler is gone.
        changes["collate"] = list
        added.append(CollateLate(Collator(collate), None, batches.seed_globals, name="collate"))
    stages[at] = replace(stages[at], **changes)

    # In a mix of batches that are sharded in its parts, the trunk has no shard stage.
    shards = [number for number, stage in enumerate(stages) if isinstance(stage, ShardRows)]
    after_shard = max([at, *shards]) + 1
    return Pipeline((*stages[:after_shard], *added, *stages[after_shard:], AttachFlags()))


def is_padded(pipeline: Pipeline) -> bool:
    """Whether any batch may be a `Padded`."""
    stages = _trainable(pipeline).stages_by_id.values()
    return any(getattr(stage, "remainder", None) == "pad" for stage in stages)


def check_each_record_once(pipeline: Pipeline) -> None:
    """Raises unless an epoch counts each record exactly once, as an evaluation must."""
    program = _trainable(pipeline)
    if program.batches.samples.endless:
        raise PipelineError(
            "This pipeline is endless, so an evaluation of it would never finish. Evaluate each "
            "part of a mix by itself or give the mix a length=, and leave out shuffle's lanes=."
        )
    for node in every_node(program.batches):
        if not isinstance(node, BatchNode) or node.cycles:
            continue
        length = node.samples.length
        may_have_remainder = node.group_sizes or length is None or length % node.size
        if node.remainder in ("drop", "wrap") and may_have_remainder:
            raise PipelineError(
                f'With remainder="{node.remainder}", an evaluation would not count each record '
                'once. Use remainder="pad".'
            )


def _trainable(pipeline: Pipeline) -> Program:
    program = program_of(pipeline, "A trainer")
    if not program.batches.gives_batches:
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


def _last_batch(program: Program) -> BatchNode:
    """The node whose rows the ranks divide."""
    return as_batches(unsliced(program.node))


def _may_end_short(batches: BatchNode) -> bool:
    keeps_short = batches.is_plain and batches.remainder == "keep"
    return keeps_short and not batches.shard and not batches.samples.endless


def _check_filler_is_in_rows(program: Program) -> None:
    """A flag stands for a whole row, so it cannot mark filler inside a row that is a batch."""
    for outer in every_node(program.node):
        if not isinstance(outer, BatchNode) or not outer.collates:
            continue
        for inner in every_node(outer.samples):
            if isinstance(inner, BatchNode) and inner.remainder == "pad":
                raise PipelineError(
                    "A trainer cannot leave out the filler of batches that are batched again. Give "
                    f'the first {inner.info.label} remainder="drop".'
                )


class _BatchStage(Stage):
    """A stage that the package adds to act on each batch. Users never write one."""

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return upstream.each(_BatchOp(self, info))

    def apply(self, batch: Sample) -> None:
        raise NotImplementedError


class _BatchOp(Op):
    def __init__(self, stage: _BatchStage, info: StageInfo) -> None:
        self._stage, self.info = stage, info

    def apply(self, sample: Sample, load: LoadContext) -> None:
        self._stage.apply(sample)


class NoteFiller(_BatchStage):
    """Saves a padded batch's flags in `Sample.valid`, before the user's maps can lose them."""

    drops: bool
    """Whether to take the filler out. A rank that has nothing else keeps one row of it."""
    unwraps: bool
    """Whether the downstream maps were written for batches that are not `Padded`."""
    verb = "note_filler"

    def apply(self, batch: Sample) -> None:
        if not isinstance(batch.value, Padded):  # In a mix of batches, only some parts may pad.
            return
        data, valid = batch.value
        batch.valid = valid.tobytes()  # Bytes, since a loader would move an array to the device.
        if self.drops and not valid.all():
            rows = valid.nonzero()[0].tolist() or [0]
            data = trees.map_leaves(lambda column: _rows_of(column, rows, len(valid)), data)
            valid = valid[rows]
        batch.value = data if self.unwraps else Padded(data, valid)


class AttachFlags(_BatchStage):
    """Makes each batch a pair of itself and a byte for each row, or `None` if it was not padded."""

    verb = "attach_flags"

    def apply(self, batch: Sample) -> None:
        batch.value = batch.value, batch.valid


class CollateLate(Map):
    """The user's collator, run as a map once the filler has been taken out."""

    @property
    def kind(self) -> str:
        return "late collate"  # A kind of its own leaves the downstream maps' draws unchanged.


@dataclass(frozen=True)
class Collator:
    """Collates a list of samples, inside its `Padded` if it has one."""

    collate: Any

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, Padded):
            return Padded(self.collate(batch.data), batch.valid)
        return self.collate(batch)


def _rows_of(column: Any, rows: list[int], count: int) -> Any:
    """These of the `count` rows of a batch's field. A scalar field stays as it is."""
    if not isinstance(column, list) and not getattr(column, "ndim", 0):
        return column
    if len(column) != count:
        raise Unfit(
            f"a field has {len(column)} items for {count} rows, so its filler cannot be told. "
            'Use remainder="drop" in the parts of the mix.'
        )
    return select(column, rows)

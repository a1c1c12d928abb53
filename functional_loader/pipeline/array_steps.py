"""Reduces a pipeline of arrays and ordering stages to an order and whole columns.

That is all that `jax.traceable` needs to run its steps on a device. Any other pipeline is refused,
with the name of the stage that prevents it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.order.orders import Order
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.indexed import IndexedNode, Zipped
from functional_loader.pipeline.plan import Span
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.stages.base import Stage, Stages, info_of
from functional_loader.pipeline.stages.shuffle import Shuffle
from functional_loader.pipeline.stages.sources import FromSource

_LONGEST = 2**30
"""Positions are int32 on the device, and an order may add two of them."""

Unfitness: TypeAlias = Callable[[Any], str | None]
"""Says why a device cannot hold a source, as the end of a sentence, or `None` if it can."""


class ArraySteps(NamedTuple):
    """Steps that gather `rows` of each `size` positions of `order` from `columns`."""

    order: Order
    size: int
    remainder: str
    rows: Array
    """This host's rows of a batch. Without `batch` it is the scalar 0."""
    columns: Any

    @staticmethod
    def of(program: Program, unfit: Unfitness) -> "ArraySteps":
        """Raises `PipelineError` for the first stage that is not arithmetic on positions."""
        _check_stages(program.stages, unfit)
        batches, node = program.batches, program.batches.samples
        if not isinstance(node, IndexedNode):
            raise _refusal(batches.info.label, "follows another batch. Reshape a larger one.")
        batches.check_not_empty()
        size = _fixed_size(batches, node.length)
        rows = batches.own_rows([Span(0, 0, size, None)]).rows if batches.collates else 0
        own = np.array(rows)
        if batches.microbatches:
            own = own.reshape(batches.microbatches, -1)
        return ArraySteps(node.order, size, batches.remainder, own, _columns_of(node))


def _check_stages(stages: Stages, unfit: Unfitness, branch: str = "") -> None:
    """Refuses the first stage that cannot run on a device, here or in a part of a concat or zip."""
    node: Any = None
    for number, stage in enumerate(stages):
        info = info_of(stages[:number], stage, node, branch)
        why = _obstacle(stage, unfit)
        if why:
            raise _refusal(info.label, why)
        for part_branch, part in stage.parts(branch).items():
            _check_stages(part, unfit, part_branch)
        node = stage.build(node, info)
        if isinstance(node, IndexedNode) and max(node.length, node.firsts[-1]) > _LONGEST:
            raise _refusal(info.label, "has over 2**30 samples. Use functional_loader.jax.Loader.")


def _refusal(label: str, why: str) -> PipelineError:
    return PipelineError(f"Stage {label!r} cannot be traced: it {why}")


def _obstacle(stage: Stage, unfit: Unfitness) -> str | None:
    """Why `stage` cannot be traced, as the end of a sentence, or `None` if it can."""
    if isinstance(stage, FromSource):
        return unfit(stage.source)
    if stage.runs_user_code:
        return (
            "calls Python for each step. Do that work on the batch in your jitted function, or "
            "use functional_loader.jax.Loader."
        )
    if isinstance(stage, Shuffle) and stage.lanes > 1:
        return "has lanes, which serve only to divide reads among hosts. Leave out lanes=."
    if not stage.traceable:
        return (
            "runs on the host. A traceable pipeline has only arrays, concat, zip, ordering "
            "stages, batch and shard. Use functional_loader.jax.Loader."
        )
    return None


def _columns_of(node: IndexedNode) -> Any:
    """All records of `node`'s sources, as a tree of arrays that is indexed by record number."""
    parts = [_records(leaf.reader) for leaf in node.leaves if leaf.reader.size]
    if len(parts) == 1:
        return parts[0]
    flat = [dict(trees.leaves(part)) for part in parts]
    kinds = [{p: f"{a.dtype}{list(a.shape[1:])}" for p, a in part.items()} for part in flat]
    for other in kinds:
        if other != kinds[0]:
            raise _refusal(
                "concat",
                f"joins records that differ: {kinds[0].get('', kinds[0])} and "
                f"{other.get('', other)}. Give all parts the same fields, types and shapes.",
            )
    joined = [np.concatenate([part[path] for part in flat]) for path in flat[0]]
    return trees.with_leaves(parts[0], joined)


def _records(reader: Any) -> Any:
    if isinstance(reader, Zipped):
        return dict(zip(reader.keys, map(_in_order, reader.parts), strict=True))
    return reader.offers.join(_array(column.source) for column in reader.offers.leaves)


def _in_order(part: IndexedNode) -> Any:
    """The columns of one side of a zip, in that side's order."""
    records = part.locate(0, 0, np.arange(part.length))
    return trees.map_leaves(lambda column: column[records], _columns_of(part))


def _array(source: Any) -> Any:
    if isinstance(source, range):
        return np.arange(source.start, source.stop, source.step)
    return source.array


def _fixed_size(batches: BatchNode, length: int) -> int:
    """The rows of every batch. Traced code has one shape, so a short last batch is refused."""
    if batches.remainder != "keep":
        return batches.size
    if length > batches.size and length % batches.size:
        raise _refusal(
            batches.info.label,
            f"ends an epoch on a batch of {length % batches.size}, and traced code has one shape. "
            'Use remainder="drop", "wrap" or "pad".',
        )
    return min(batches.size, length)

"""Decides whether a pipeline can run on a device, and lays out its records as whole columns."""

from typing import Any

import numpy as np

from functional_loader import trees
from functional_loader.errors import PipelineError
from functional_loader.jax.dtypes import field, is_numeric
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.indexed.zipped import Zipped
from functional_loader.pipeline.stages.base import Stage, Stages, info_of
from functional_loader.pipeline.stages.shuffle import Shuffle
from functional_loader.pipeline.stages.sources import FromSource
from functional_loader.sources.adapters.arrays import ArrayRows, Columns

LONGEST = 2**30
"""Positions are int32 on the device, and an order may add two of them."""


def check_stages(stages: Stages, branch: str = "") -> None:
    node: Any = None
    for number, stage in enumerate(stages):
        info = info_of(stages[:number], stage, node, branch)
        if why := _obstacle(stage):
            raise refusal(info.label, why)
        for below, part in stage.parts(branch).items():
            check_stages(part, below)
        node = stage.build(node, info)
        if isinstance(node, IndexedNode) and max(node.length, node.firsts[-1]) > LONGEST:
            raise refusal(info.label, "has over 2**30 samples. Use functional_loader.jax.Loader.")


def refusal(label: str, why: str) -> PipelineError:
    return PipelineError(f"Stage {label!r} cannot be traced: it {why}")


def _obstacle(stage: Stage) -> str | None:
    if isinstance(stage, FromSource):
        return _unfit(stage.source, "")
    if stage.runs_user_code:
        return (
            "calls Python for each step. Do that work on the batch in your jitted function, or "
            "use functional_loader.jax.Loader."
        )
    if isinstance(stage, Shuffle) and stage.lanes > 1:
        return "has lanes, which only spare hosts their reads. Leave out lanes=."
    if not stage.traceable:
        return (
            "runs on the host. A traceable pipeline has only arrays, concat, zip, ordering "
            "stages, batch and shard. Use functional_loader.jax.Loader."
        )
    return None


def _unfit(source: Any, path: str) -> str | None:
    if isinstance(source, Columns):
        columns = trees.leaves(source.tree, path)
        return next(filter(None, (_unfit(column, at) for at, column in columns)), None)
    where = f" in {field(path)}" if path else ""
    if isinstance(source, ArrayRows):
        dtype = source.array.dtype
        return None if is_numeric(dtype) else f"has {dtype}{where}, which no device can hold."
    if isinstance(source, range):
        return None
    return (
        f"has no array{where}. Read the records into arrays, or use functional_loader.jax.Loader."
    )


def columns_of(node: IndexedNode) -> Any:
    """Every record beneath `node`, by its number: a tree of arrays with a row for each."""
    parts = [_records(leaf.reader) for leaf in node.leaves if leaf.reader.size]
    if len(parts) == 1:
        return parts[0]
    flat = [dict(trees.leaves(part)) for part in parts]
    kinds = [{p: f"{a.dtype}{list(a.shape[1:])}" for p, a in part.items()} for part in flat]
    for other in kinds:
        if other != kinds[0]:
            raise refusal(
                "concat",
                f"joins records that differ: {kinds[0].get('', kinds[0])} and "
                f"{other.get('', other)}. Give all parts the same fields, types and shapes.",
            )
    return trees.with_leaves(parts[0], [np.concatenate([f[p] for f in flat]) for p in flat[0]])


def _records(reader: Any) -> Any:
    if isinstance(reader, Zipped):
        return dict(zip(reader.keys, map(_in_order, reader.parts), strict=True))
    return reader.offers.join(_array(column.source) for column in reader.offers.leaves)


def _in_order(part: IndexedNode) -> Any:
    records = part.locate(0, 0, np.arange(part.length))
    return trees.map_leaves(lambda column: column[records], columns_of(part))


def _array(source: Any) -> Any:
    if isinstance(source, range):
        return np.arange(source.start, source.stop, source.step)
    return source.array

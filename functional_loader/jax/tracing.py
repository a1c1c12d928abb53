"""`traceable`: a pipeline's `step` as a function that runs on the device, under `jit`.

It checks that every stage is arithmetic on positions, and copies the records to the device as whole
columns. A step then gathers the rows that `planning.py` picks, which are those of `pipeline.step`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_loader._util import trees
from functional_loader._util.arrays import ArrayRows, Columns
from functional_loader.errors import PipelineError, StateError
from functional_loader.jax.dtypes import field, is_numeric, narrowed
from functional_loader.jax.planning import Plan, in_32_bits
from functional_loader.jax.pytree import check_shape, decode, leaf_of, state_of
from functional_loader.pipeline.api import Pipeline, program_of
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.indexed import IndexedNode, Zipped
from functional_loader.pipeline.plan import Span
from functional_loader.pipeline.stages.base import Stage, Stages, info_of
from functional_loader.pipeline.stages.shuffle import Shuffle
from functional_loader.pipeline.stages.sources import FromSource
from functional_loader.state import State

LONGEST = 2**30
"""Positions are int32 on the device, and an order may add two of them."""


def check_stages(stages: Stages, branch: str = "") -> None:
    """Refuses the first stage that cannot run on a device, here or in a part of a concat or zip."""
    node: Any = None
    for number, stage in enumerate(stages):
        info = info_of(stages[:number], stage, node, branch)
        why = _obstacle(stage)
        if why:
            raise refusal(info.label, why)
        for part_branch, part in stage.parts(branch).items():
            check_stages(part, part_branch)
        node = stage.build(node, info)
        if isinstance(node, IndexedNode) and max(node.length, node.firsts[-1]) > LONGEST:
            raise refusal(info.label, "has over 2**30 samples. Use functional_loader.jax.Loader.")


def refusal(label: str, why: str) -> PipelineError:
    return PipelineError(f"Stage {label!r} cannot be traced: it {why}")


def _obstacle(stage: Stage) -> str | None:
    """Why `stage` cannot be traced, as the end of a sentence, or `None` if it can."""
    if isinstance(stage, FromSource):
        return _unfit(stage.source, "")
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


def _unfit(source: Any, path: str) -> str | None:
    """Why a device cannot hold `source`, or `None` if it can."""
    if isinstance(source, Columns):
        reasons = (_unfit(column, at) for at, column in trees.leaves(source.tree, path))
        return next(filter(None, reasons), None)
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
    """All records of `node`'s sources, as a tree of arrays that is indexed by record number."""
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
    joined = [np.concatenate([part[path] for part in flat]) for path in flat[0]]
    return trees.with_leaves(parts[0], joined)


def _records(reader: Any) -> Any:
    if isinstance(reader, Zipped):
        return dict(zip(reader.keys, map(_in_order, reader.parts), strict=True))
    return reader.offers.join(_array(column.source) for column in reader.offers.leaves)


def _in_order(part: IndexedNode) -> Any:
    """The columns of one side of a zip, in that side's order."""
    records = part.locate(0, 0, np.arange(part.length))
    return trees.map_leaves(lambda column: column[records], columns_of(part))


def _array(source: Any) -> Any:
    if isinstance(source, range):
        return np.arange(source.start, source.stop, source.step)
    return source.array


class TraceableStep:
    """What `traceable` returns: call it with a state. As a pytree, its leaves are the data."""

    def __init__(self, plan: Plan, columns: Any, tables: list[Any]) -> None:
        self._plan, self._columns, self._tables = plan, columns, tables

    def __call__(self, state: State) -> tuple[Any, State]:
        if not isinstance(state, State):
            raise StateError(
                f"Expected a State, not a {type(state).__name__}. Get one from pipeline.init(seed)."
            )
        words = leaf_of(state)
        check_shape(words)
        batch, words = _step(self, words)
        if not isinstance(words, jax.core.Tracer):
            decode(words)  # Outside jit, an unfit state can raise at once.
        return batch, state_of(words)

    def __repr__(self) -> str:
        return f"<traceable step over {self._plan.order.length:,} samples an epoch>"


jax.tree_util.register_pytree_node(
    TraceableStep,
    lambda step: ((step._columns, step._tables), step._plan),
    lambda plan, branches: TraceableStep(plan, *branches),
)


def _gather(step: TraceableStep, words: Any) -> tuple[Any, Any]:
    records, valid, after = step._plan.step(words, step._tables)
    batch = jax.tree.map(lambda column: jnp.take(column, records, 0, mode="clip"), step._columns)
    return Padded(batch, valid) if step._plan.remainder == "pad" else batch, after


_step = jax.jit(_gather)


def traceable(pipeline: Pipeline) -> TraceableStep:
    """Puts the pipeline's arrays on the device, and returns a `step` for `jit` and `lax.scan`.

    `step(state)` gives the batches and states of `pipeline.step`. It is a pytree: pass it to a
    jitted function as an argument, since JAX compiles into a function all that it closes over.

    Args:
        pipeline: Arrays, with `concat`, `zip`, ordering stages, `batch` and `shard`.

    Raises:
        PipelineError: A stage cannot be traced, or a field does not fit JAX's types.

    Examples:
        >>> import functional_loader as fl
        >>> pipeline = fl.source(np.arange(6)).batch(2)
        >>> @jax.jit
        ... def sums(step, state):
        ...     def body(state, _):
        ...         batch, state = step(state)
        ...         return state, batch.sum()
        ...     return jax.lax.scan(body, state, length=4)
        >>> sums(traceable(pipeline), pipeline.init(seed=0))
        (State(seed=0, epoch=1, cursor=2), Array([1, 5, 9, 1], dtype=int32))
    """
    program = program_of(pipeline, "traceable")
    check_stages(program.stages)
    batches, node = program.batches, program.batches.samples
    if not isinstance(node, IndexedNode):
        raise refusal(batches.info.label, "follows another batch. Reshape a larger one instead.")
    batches.check_not_empty()
    size = _fixed_size(batches, node.length)
    rows = np.array(batches.own_rows([Span(0, 0, size, None)]).rows if batches.collates else 0)
    plan = Plan(node.order, size, batches.remainder, rows, program.fingerprint)
    columns = columns_of(node)
    arrays = [narrowed(column, path, PipelineError) for path, column in trees.leaves(columns)]
    tables = [in_32_bits(table) for table in plan.tables]
    return TraceableStep(plan, *jax.device_put((trees.with_leaves(columns, arrays), tables)))


def _fixed_size(batches: BatchNode, length: int) -> int:
    """The rows of every batch. Traced code has one shape, so a short last batch is refused."""
    if batches.remainder != "keep":
        return batches.size
    if length > batches.size and length % batches.size:
        raise refusal(
            batches.info.label,
            f"ends an epoch on a batch of {length % batches.size}, and traced code has one shape. "
            'Use remainder="drop", "wrap" or "pad".',
        )
    return min(batches.size, length)

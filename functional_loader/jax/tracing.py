"""`traceable`: a pipeline's `step` as a function that runs on the device, under `jit`.

It checks that every stage is arithmetic on positions, and copies the records to the device as whole
columns. A step then gathers the rows that `planning.py` picks, which are those of `pipeline.step`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from functional_loader._util import trees
from functional_loader._util.arrays import ArrayRows, Columns
from functional_loader.errors import PipelineError, StateError
from functional_loader.jax.dtypes import field, is_numeric, narrowed
from functional_loader.jax.planning import Plan, in_32_bits
from functional_loader.jax.pytree import check_shape, decode, leaf_of, state_of
from functional_loader.pipeline import ArraySteps, Padded, Pipeline, program_of
from functional_loader.state import State


def _unfit(source: Any, path: str = "") -> str | None:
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

    It takes up to 2**30 records, no `collate`, and no short last batch. A subset copies its whole
    source. Make the step once, since each new one compiles again. `jax.device_put` replicates its
    data over a mesh.

    Traced code cannot raise. Given a state that does not fit, the step gives meaningless batches,
    and states that raise a `StateError` when you read them. To know beforehand, call it once
    outside `jit`. It refuses the rest of an epoch in which the data has grown.

    Examples:
        >>> import numpy as np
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
    order, size, remainder, rows, columns = ArraySteps.of(program, _unfit)
    plan = Plan(order, size, remainder, rows, program.fingerprint)
    arrays = [narrowed(column, path, PipelineError) for path, column in trees.leaves(columns)]
    tables = [in_32_bits(table) for table in plan.tables]
    return TraceableStep(plan, *jax.device_put((trees.with_leaves(columns, arrays), tables)))

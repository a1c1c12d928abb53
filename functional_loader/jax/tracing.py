"""A pipeline's `step` as a pytree that runs on the device. Its leaves are all of its arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_loader import trees
from functional_loader.errors import PipelineError, StateError
from functional_loader.jax.dtypes import narrowed
from functional_loader.jax.planning import Plan, in_32_bits
from functional_loader.jax.pytree import check_shape, decode, leaf_of, state_of
from functional_loader.jax.resident import check_stages, columns_of, refusal
from functional_loader.pipeline.api import Pipeline, program_of
from functional_loader.pipeline.batching.collate import Padded
from functional_loader.pipeline.batching.node import BatchNode, Singles
from functional_loader.pipeline.core.plan import Span
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.state import State


class TraceableStep:
    """What `traceable` returns: call it with a state."""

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
            decode(words)  # Untraced, a state that was refused can raise at once.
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
    assert isinstance(node, IndexedNode)
    batches.check_not_empty()
    size = _fixed_size(batches, node.length)
    rows = np.array(
        0 if type(batches) is Singles else batches.own_rows([Span(0, 0, size, None)]).rows
    )
    plan = Plan(node.order, size, batches.remainder, rows, program.fingerprint)
    columns = columns_of(node)
    arrays = [narrowed(column, path, PipelineError) for path, column in trees.leaves(columns)]
    tables = [in_32_bits(table) for table in plan.tables]
    return TraceableStep(plan, *jax.device_put((trees.with_leaves(columns, arrays), tables)))


def _fixed_size(batches: BatchNode, length: int) -> int:
    if batches.remainder != "keep":
        return batches.size
    if length > batches.size and length % batches.size:
        raise refusal(
            batches.info.label,
            f"ends an epoch on a batch of {length % batches.size}, and traced code has one shape. "
            'Use remainder="drop", "wrap" or "pad".',
        )
    return min(batches.size, length)

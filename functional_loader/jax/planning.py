"""Plans a step in `jax.numpy`: which records make the batch, and what the next state is.

The results equal those of the planner on the host. Only 32-bit integers are used, so it works
without `jax_enable_x64`. A state is the array of words that `pytree.py` describes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functional_loader._util.hashing import Words, key_of, split
from functional_loader._util.tensors import Array
from functional_loader.jax.pytree import CARRY, CURSOR, EPOCH, FINGERPRINT, SEED, Refusal
from functional_loader.order.arithmetic import Arithmetic, Integers
from functional_loader.order.growth import GROWN
from functional_loader.order.orders import Order
from functional_loader.state import FORMAT

_FEW_RANKS = 256


class OnDevice(Arithmetic):
    """Lets the orders of `order/` run under `jit`. `find` gives a host table's traced copy."""

    xp = jnp

    def __init__(self, find: Callable[[Array], Any]) -> None:
        self._find = find

    def table(self, array: Array) -> Any:
        return self._find(array)

    def words(self, numbers: tuple[int, ...]) -> tuple[Words, ...]:
        return tuple(map(jnp.uint32, numbers))

    def ranked(self, hashes: Words, ranks: Integers) -> Integers:
        if ranks.size > _FEW_RANKS:
            return jnp.argsort(hashes)[ranks]
        # XLA sorts bare values ten times as fast as it sorts values with their indices.
        wanted = jax.lax.sort(hashes, is_stable=False)[ranks]
        return jnp.where(wanted[:, None] == hashes[None], jnp.arange(len(hashes))[None], 0).sum(1)

    def update(
        self, into: Integers, where: Any, values: Integers, fn: Callable[..., Integers]
    ) -> Integers:
        return jnp.where(where, fn(jnp.where(where, values, 0)), into)

    def walk(self, step: Callable[[Integers], Integers], values: Integers, limit: int) -> Integers:
        return jax.lax.while_loop(
            lambda now: (now >= limit).any(),
            lambda now: jnp.where(now >= limit, step(now), now),
            step(values),
        )


def in_32_bits(table: Array) -> Array:
    return table.astype(np.int32) if table.dtype == np.int64 else table


@dataclass(frozen=True, eq=False)
class Plan:
    """The part of a traceable step that is fixed at compile time."""

    order: Order
    size: int
    remainder: str
    rows: Array
    """This host's rows of the batch. It is a scalar if the pipeline has no `batch`."""
    fingerprint: int

    @cached_property
    def tables(self) -> list[Array]:
        """The arrays that the order looks things up in, found by tracing it once."""
        found: dict[int, Array] = {}

        def note(table: Array) -> Any:
            found[id(table)] = table
            return jnp.zeros(table.shape, in_32_bits(table[:0]).dtype)

        jax.eval_shape(lambda words: self._step(words, OnDevice(note)), np.zeros(CARRY, np.uint32))
        return list(found.values())

    def step(self, words: Any, tables: list[Any]) -> tuple[Any, Any, Any]:
        """The record in each row, whether the row is valid, and the next state's leaf."""
        given = dict(zip(map(id, self.tables), tables, strict=True))
        return self._step(words, OnDevice(lambda table: jnp.asarray(given[id(table)])))

    def _step(self, words: Any, on: OnDevice) -> tuple[Any, Any, Any]:
        length, size = self.order.length, self.size
        rows = jnp.asarray(self.rows.reshape(-1), jnp.int32)
        # Clamped, because a permutation may loop for ever on a position that is out of range.
        start = jnp.minimum(words[CURSOR], length).astype(jnp.int32)

        def locate(epochs: Any, positions: Any) -> Any:
            """The records at `positions`, so many `epochs` after the state's."""
            key = key_of(words[SEED], words[SEED + 1], *_epoch_after(words, epochs))
            return self.order.locate(key, positions, on)

        if self.remainder == "wrap":
            # A batch may span several epochs, each with its own order.
            count = size
            epochs, cursor = jnp.divmod(start + size, length)
            ahead, positions = jnp.divmod(start + rows, length)
            touched = jnp.arange((length + size - 1) // length + 1)
            locate_in = jax.vmap(locate, (0, None))
            if size <= length:
                records = locate_in(touched, positions)[ahead, jnp.arange(len(rows))]
            else:
                every_position = jnp.arange(length, dtype=jnp.int32)
                records = locate_in(touched, every_position)[ahead, positions]
        else:
            last_start = length - (size if self.remainder == "drop" else 1)
            spent = start > last_start  # The state's epoch has no batch left.
            start = jnp.where(spent, 0, start)
            count = jnp.minimum(size, length - start)
            records = locate(spent, start + jnp.where(rows < count, rows, 0))
            ends_epoch = start + count > last_start
            epochs = spent.astype(jnp.int32) + ends_epoch.astype(jnp.int32)
            cursor = jnp.where(ends_epoch, 0, start + count)

        moved = *_epoch_after(words, epochs), cursor.astype(jnp.uint32), jnp.uint32(0)
        after = words.at[EPOCH:CARRY].set(jnp.stack([*moved, *on.words(split(self.fingerprint))]))
        short = (count < size) & (self.remainder == "keep")
        valid = (rows < count).reshape(self.rows.shape)
        return records.reshape(self.rows.shape), valid, self._checked(words, after, short)

    def _checked(self, words: Any, after: Any, short: Any) -> Any:
        """`after` if the step was valid, and otherwise a state that is marked with a `Refusal`.

        Traced code cannot raise. The mark passes through all later steps, and raises on the host.
        """
        expected = jnp.asarray(np.array(split(self.fingerprint), np.uint32))
        found = words[FINGERPRINT:CARRY]
        foreign = (found != expected).any() & found.any()
        beyond = (words[CURSOR] > self.order.length) | (words[CURSOR + 1] > 0)
        why = jnp.where(beyond, Refusal.CURSOR.value, Refusal.SHORT_BATCH.value)
        grown = _has_deliveries(words)
        why = jnp.where(grown, Refusal.GROWN.value, why)
        why = jnp.where(foreign, Refusal.FINGERPRINT.value, why).astype(jnp.uint32)
        refused = words.at[0].set(why).at[SEED:EPOCH].set(expected)
        is_unfit = foreign | beyond | short | grown
        return jnp.where(words[0] == FORMAT, jnp.where(is_unfit, refused, after), words)


def _has_deliveries(words: Any) -> Any:
    """Whether the leaf's carry has the entry `grown`, whose name takes two words."""
    first, second = np.frombuffer(GROWN.encode().ljust(8, b"\0"), "<u4")
    carry = words[CARRY:]
    return ((carry[:-1] == first) & (carry[1:] == second)).any()


def _epoch_after(words: Any, epochs: Any) -> tuple[Any, Any]:
    """The state's 64-bit epoch plus `epochs`, as a low and a high word."""
    low = words[EPOCH] + epochs.astype(jnp.uint32)
    return low, words[EPOCH + 1] + (low < words[EPOCH]).astype(jnp.uint32)

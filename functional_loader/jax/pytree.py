"""`State` as a pytree of one `uint32` leaf. Checkpoints hold it, so its layout is fixed.

The leaf holds the whole state. So all states have the same tree structure, and a restored state
takes nothing from its template.

Its words are:

1. the format's version;
2. the seed, the epoch, the cursor and the fingerprint, each as a low and a high word;
3. for each entry of the carry: the length of its name in bytes, the count of its integers, the name
   in UTF-8 padded to whole words, and the integers, two words each.
"""

import struct
from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import StateError, StateMismatch
from functional_loader.pipeline import difference
from functional_loader.state import FORMAT, State, check_format, corrupt_state, deferred

SEED, EPOCH, CURSOR, FINGERPRINT, CARRY = 1, 3, 5, 7, 9
"""Where each field begins in the leaf."""

_HEAD, _ENTRY = struct.Struct("<I4Q"), struct.Struct("<II")
_KEY = jax.tree_util.GetAttrKey("words")


class Refusal(IntEnum):
    """Replaces the version word when traced code, which cannot raise, meets an unfit state.

    The seed's words then hold the fingerprint that was expected.
    """

    FINGERPRINT = 0x7FFFFFF0
    CURSOR = 0x7FFFFFF1
    SHORT_BATCH = 0x7FFFFFF2
    GROWN = 0x7FFFFFF3


class Unmerged:
    """The placeholder leaf of a state that has yet to fetch the other processes' lanes."""

    def __init__(self, merge: Callable[[], State]) -> None:
        self._merge = cache(merge)

    def merged(self) -> State:
        return self._merge()

    def __reduce__(self) -> tuple[Any, ...]:
        return Unmerged, (partial(replace, self.merged()),)


def leaf_of(state: State) -> Any:
    """The leaf that `state` was made from, which may be a tracer, or else its encoding."""
    held = vars(state)
    has_leaf = "_leaf" in held and not isinstance(held["_leaf"], Unmerged)
    return held["_leaf"] if has_leaf else _encode(State.from_dict(state.to_dict()))


def state_of(leaf: Any) -> State:
    """A state that decodes `leaf` when one of its fields is first read."""
    return deferred(leaf, decode)


def _encode(state: State) -> Array:
    data = bytearray(_HEAD.pack(FORMAT, state.seed, state.epoch, state.cursor, state.fingerprint))
    for name, numbers in state.carry:
        text = name.encode("utf-8", "surrogatepass")
        data += _ENTRY.pack(len(text), len(numbers)) + text + bytes(-len(text) % 4)
        data += struct.pack(f"<{len(numbers)}Q", *numbers)
    return np.frombuffer(data, "<u4").astype(np.uint32)


def check_shape(leaf: Any) -> None:
    if leaf.dtype != np.uint32 or leaf.ndim != 1 or leaf.size < CARRY:
        raise StateError(
            f"The state's leaf is {leaf.dtype}{list(leaf.shape)}, not a row of at least {CARRY} "
            "uint32. Leave the state out when you cast, stack or replicate a tree's leaves."
        )


def decode(leaf: Any) -> State:
    """The state in `leaf`. It waits for a leaf that is on a device."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(
            "A state's fields are Python integers, so traced code cannot read them. Read them "
            "outside jit, and step inside it with functional_loader.jax.traceable(pipeline)."
        )
    if not isinstance(leaf, np.ndarray | jax.Array):
        raise TypeError(f"This state has no fields: its leaf is a {type(leaf).__name__}.")
    check_shape(leaf)
    data = np.asarray(leaf).astype("<u4").tobytes()
    version, seed, epoch, cursor, fingerprint = _HEAD.unpack_from(data)
    if version in list(Refusal):
        raise _refused(Refusal(version), cursor, fingerprint, expected=seed)
    check_format(version)
    carry, at = {}, _HEAD.size
    try:
        while at < len(data):
            size, count = _ENTRY.unpack_from(data, at)
            at += _ENTRY.size
            name = data[at : at + size].decode("utf-8", "surrogatepass")
            at += size + -size % 4
            carry[name] = struct.unpack_from(f"<{count}Q", data, at)
            at += 8 * count
    except (struct.error, UnicodeDecodeError):
        raise corrupt_state("its leaf's carry is truncated or corrupt") from None
    if "" in carry:
        raise corrupt_state("its leaf was padded with zeros")
    return State(seed, epoch, cursor, tuple(sorted(carry.items())), fingerprint)


def _refused(why: Refusal, cursor: int, fingerprint: int, expected: int) -> StateError:
    if why is Refusal.FINGERPRINT:
        return StateMismatch(
            f"A traceable step was given a state from {difference(fingerprint, expected)}, so its "
            "batches are void. To go on from that state all the same, use "
            "pipeline.adopt(state, inexact=True)."
        )
    if why is Refusal.GROWN:
        return StateError(
            "A traceable step cannot follow an epoch in which the data has grown, so its batches "
            "are void. Finish that epoch with pipeline.step or a loader."
        )
    if why is Refusal.CURSOR:
        return corrupt_state(
            f"a traceable step found its cursor, {cursor}, past the end of an epoch"
        )
    return StateError(
        f"From cursor {cursor} the epoch's last batch is short, and a traceable step has one "
        'shape, so its batches from there on are void. Use another remainder than "keep".'
    )


jax.tree_util.register_pytree_with_keys(
    State,
    lambda state: ([(_KEY, leaf_of(state))], None),
    lambda _, leaves: state_of(*leaves),
    lambda state: ([leaf_of(state)], None),
)

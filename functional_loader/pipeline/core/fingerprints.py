"""The number by which a state knows its pipeline: half for the data, and half for the ordering."""

from typing import Any

from functional_loader.hashing import digest
from functional_loader.pipeline.core.node import Node

_HALF = 26  # Bits. The two halves still fit the integers that any JSON reader keeps.


def fingerprint(identities: list[Any], orderings: list[Any], node: Node) -> int:
    halves = digest(identities), digest(orderings, node.window, node.layouts())
    data, order = (half % ((1 << _HALF) - 1) + 1 for half in halves)
    return data << _HALF | order


def has_other_data(found: int, expected: int) -> bool:
    return found >> _HALF != expected >> _HALF


def difference(found: int, expected: int) -> str:
    """What two fingerprints disagree about."""
    data, order = divmod(found ^ expected, 2**_HALF)
    other_data = "other data (a source's length or names differ)"
    other_order = "another ordering (an ordering stage, its settings or its blocks differ)"
    return " and ".join([other_data] * bool(data) + [other_order] * bool(order))

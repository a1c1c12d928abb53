"""What counts as a sequence in a sample, and what a sample's length is.

`pack`, `bucket`, `PadToLongest` and `mix(by="tokens")` all measure samples with these functions.
A sequence is an array with at least one axis, or a list of numbers, which may be nested. Text is
never one.
"""

from collections.abc import Sequence
from numbers import Number
from typing import Any, TypeAlias

from functional_loader._util import trees
from functional_loader.pipeline.failures import Unfit

Shape: TypeAlias = tuple[int, ...]


class PerSegment(list[Any]):
    """A kept field of a packed row, with a value for each segment.

    It is never stacked or padded, so that a batch's form does not depend on whether its rows happen
    to have equally many segments.
    """

    __slots__ = ()


def shape_of(value: Any) -> Shape:
    """The shape of a sequence, or `()` for any other value. A list is judged by its first item."""
    if not isinstance(value, list):
        holds_text = getattr(getattr(value, "dtype", None), "kind", "f") in "OSTU"
        return () if holds_text or not getattr(value, "ndim", 0) else tuple(value.shape)
    if type(value) is PerSegment:
        return ()
    if not value or value[0] is None:  # Collating reports a null, with its record.
        return (len(value),)
    first = list(value[0]) if isinstance(value[0], tuple) else value[0]
    inner = shape_of(first)
    is_number = isinstance(first, Number) or getattr(first, "shape", None) == ()
    if isinstance(first, str | bytes) or not (inner or is_number):
        return ()
    return (len(value), *inner)


def shapes_in(sample: Any, fields: Sequence[Any] | None = None) -> dict[str, Shape]:
    """The shapes of the sample's sequences by their dotted paths, or of just these `fields`.

    Raises:
        Unfit: One of `fields` is missing or is no sequence.
    """
    leaves = dict(trees.leaves(sample))
    if fields is None:
        shapes = {path: shape_of(leaf) for path, leaf in leaves.items()}
        return {path: shape for path, shape in shapes.items() if shape}
    shapes = {}
    for path in map(str, fields):
        if path not in leaves:
            raise Unfit(f"there is no field {path!r}: the sample has {list(leaves)}.")
        shapes[path] = shape_of(leaves[path])
        if not shapes[path]:
            raise Unfit(f"field {path!r} is no array or list of numbers.")
    return shapes


def lengths_along(shapes: dict[str, Shape], axis: int) -> dict[str, int]:
    """Each sequence's length along `axis`. Raises `Unfit` if one has no such axis."""
    for path, shape in shapes.items():
        if not -len(shape) <= axis < len(shape):
            raise Unfit(
                f"field {path!r} has the shape {list(shape)}, so it has no axis {axis}. Give "
                "another axis=, or name only the fields that have this one."
            )
    return {path: shape[axis] for path, shape in shapes.items()}


def length_of(shapes: dict[str, Shape], axis: int = 0) -> int:
    """A sample's length: that of its longest sequence along `axis`."""
    return max(lengths_along(shapes, axis).values())

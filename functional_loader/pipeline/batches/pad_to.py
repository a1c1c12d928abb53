"""`PadTo`, a map that gives fields of one sample a fixed length.

The result depends on the sample alone, so every host and every step gets the same shapes. Pad
values follow the rules of `padding.py`.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arguments import integer, one_of, refusal, switch
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.pipeline.batches.collate import Mismatch, as_numbers, common_dtype
from functional_loader.pipeline.batches.padding import LEAST_AXIS, checked_pad, pad_value
from functional_loader.pipeline.failures import Unfit


@dataclass(frozen=True)
class PadTo:
    """A map that pads fields of one sample at their ends, so that all batches have one shape.

    Args:
        lengths: The length of each field. A nested field is named as `"objects.boxes"`. Give the
            whole shape, such as `(100, 4)`, for a field of several axes that may be an empty list.
        axis: The axis to pad.
        value: What to pad with, as for `PadToLongest`: one value, or a dict of them by field.
            Python's lists become floats if the value is a float.
        too_long: What becomes of a field that is longer. A sample that raises can be passed over
            by `on_error`.
        mask: Add `<field>_mask`, with a boolean for each place on `axis`: false on padding.

    Examples:
        >>> padded = PadTo({"classes": 3}, value=-1, mask=True)({"classes": [7, 2]})
        >>> padded["classes"].tolist(), padded["classes_mask"].tolist()
        ([7, 2, -1], [True, True, False])
    """

    lengths: Mapping[Any, int | tuple[int, ...]]
    _: KW_ONLY
    axis: int = 0
    value: Any = 0
    too_long: Literal["error", "truncate"] = "error"
    mask: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.lengths, Mapping) or not self.lengths:
            raise refusal("PadTo's lengths", self.lengths, 'a dict such as {"boxes": 100}')
        integer("PadTo's axis", self.axis, LEAST_AXIS)
        one_of("PadTo's too_long", self.too_long, "error", "truncate")
        switch("PadTo's mask", self.mask)
        lengths = {str(path): self._checked(path, size) for path, size in self.lengths.items()}
        value = checked_pad("PadTo's value", self.value)
        if isinstance(value, Mapping):
            value = {str(path): each for path, each in value.items()}
            unknown = sorted(value.keys() - lengths.keys())
            if unknown:
                raise PipelineError(f"PadTo has a value for {unknown[0]!r}, but no length.")
        object.__setattr__(self, "lengths", lengths)
        object.__setattr__(self, "value", value)

    def _checked(self, path: Any, size: Any) -> int | tuple[int, ...]:
        what = f"PadTo's length for {path!r}"
        if not isinstance(size, tuple | list):
            return integer(what, size)
        if not -len(size) <= self.axis < len(size):
            raise refusal(what, size, f"an integer, or a shape that has an axis {self.axis}")
        return tuple(integer(what, each) for each in size)

    def __call__(self, sample: Any) -> Any:
        paths = [path for path, _ in trees.leaves(sample)]
        for path in self.lengths:
            if path not in paths:
                has = f"is a {type(sample).__name__}" if paths == [""] else f"has {paths}"
                raise Unfit(f"there is no field {path!r} to pad: the sample {has}.")
        return self._within(sample, "")

    def _within(self, node: Any, path: str) -> Any:
        """`node`, which stands at `path` in the sample, with its fields padded."""
        branches = trees.children(node)
        if branches is None:
            return node
        padded = dict(branches)
        for key, branch in branches.items():
            field = trees.join(path, key)
            if field not in self.lengths:
                padded[key] = self._within(branch, field)
                continue
            padded[key], is_data = self._padded(field, branch)
            if not self.mask:
                continue
            if not isinstance(node, Mapping) or f"{key}_mask" in node:
                why = "it has one already" if isinstance(node, Mapping) else "it is not in a dict"
                raise Unfit(f"cannot add {field}_mask, since {why}. Leave out mask=True.")
            padded[f"{key}_mask"] = is_data
        return trees.rebuild(node, padded)

    def _padded(self, field: str, value: Any) -> tuple[Array, Array]:
        """A field's padded array, and its mask."""
        array, wanted = self._array(field, value), self.lengths[field]
        length = wanted if isinstance(wanted, int) else wanted[self.axis]
        if isinstance(wanted, tuple) and array.shape == (0,):
            empty = list(wanted)
            empty[self.axis] = 0
            array = array.reshape(empty)
        if not -array.ndim <= self.axis < array.ndim:
            raise Unfit(f"field {field!r} has the shape {array.shape}, with no axis {self.axis}.")
        shape = list(array.shape)
        found, shape[self.axis] = shape[self.axis], length
        if isinstance(wanted, tuple) and tuple(shape) != wanted:
            raise Unfit(
                f"field {field!r} has the shape {array.shape}, which padding axis {self.axis} "
                f"cannot make {wanted}."
            )
        if found > length and self.too_long == "error":
            raise Unfit(
                f"field {field!r} has the length {found}, which is over {length}. Give PadTo a "
                'greater length, or too_long="truncate".'
            )
        padded = np.full(shape, pad_value(self.value, field, array.dtype))
        within = tuple(slice(min(sizes)) for sizes in zip(array.shape, shape, strict=True))
        padded[within] = array[within]
        return padded, np.arange(length) < found

    def _array(self, field: str, value: Any) -> Array:
        """A field as an array, with the dtype that collating would give it."""
        try:
            array = as_numbers(value, field, 0)
        except Mismatch as mismatch:
            raise Unfit(mismatch.between(lambda _: "this sample")) from None
        if array is None:
            raise Unfit(
                f"field {field!r} is {value!r:.40}, and only arrays and lists of numbers can be "
                "padded. Convert it in a map upstream."
            )
        pad = self.value.get(field, 0) if isinstance(self.value, Mapping) else self.value
        # JSON writes 5.0 as 5, and an empty list has no type, so such lists follow the pad value.
        is_python_list = isinstance(value, list) and common_dtype([value], [array]) is not None
        return array.astype(np.float64) if is_python_list and isinstance(pad, float) else array

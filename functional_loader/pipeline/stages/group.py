"""Sorts a window's samples into batches of one key. `group` and `bucket` both do that."""

import warnings
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader.order.packing import Arrangement, Piece, grouped
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collator import Collate
from functional_loader.pipeline.batches.padding import PadToLongest, collate_padded
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Group
from functional_loader.pipeline.sample import Sample, kept
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.stages.maps import UserStage
from functional_loader.pipeline.windows.grouping import SKIPPED, Grouping


class Sorting(Grouping):
    """A document's measure leads to its key. Each output is one document."""

    makes_batches = True
    size: int | Mapping[Any, int]
    leftovers: Iterable[Any] = ()
    """The keys whose short batches come first. The others come as they first appeared."""

    @property
    def sizes(self) -> list[int]:
        return [self.size] if isinstance(self.size, int) else list(self.size.values())

    def arrange(self, measures: Sequence[Any]) -> tuple[Arrangement, list[Group]]:
        size = self.size
        sizes = dict.fromkeys(measures, size) if isinstance(size, int) else size
        batches = grouped(measures, sizes, self.leftovers)
        if self.remainder == "drop":
            batches = [(key, members) for key, members in batches if len(members) == sizes[key]]
        rows = Arrangement.of([[(n, 0, 0)] for _, members in batches for n in members])
        ends = accumulate(len(members) for _, members in batches)
        return rows, [Group(end, sizes[k], k) for end, (k, _) in zip(ends, batches, strict=True)]

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        return replace(documents[0])


class GroupBy(UserStage):
    size: int | dict[Any, int]
    remainder: str = "pad"
    window: int | None = None
    verb = "group"

    def build(self, above: Node, info: StageInfo) -> Node:
        return through(above, _ByKey(self, info))

    def ordering(self) -> Any:
        size = self.size
        stated = size if isinstance(size, int) else sorted([str(k), n] for k, n in size.items())
        return ["group", stated, self.remainder == "drop"]


class _ByKey(Sorting):
    def __init__(self, stage: GroupBy, info: StageInfo) -> None:
        self._key, self.info, self.window = stage.fn, info, stage.window
        self.size, self.remainder = stage.size, stage.remainder
        # Each key ends a window with half a batch of filler on average. One size is taken to
        # stand for 8 keys.
        self.default_window = max(
            (256 if isinstance(self.size, int) else 32) * sum(self.sizes), 1024
        )

    def measure(self, document: Sample) -> Any:
        return _plain(self._key(trees.fresh(kept(document).value)))

    def usable(self, measure: Any) -> Any:
        if not isinstance(self.size, int) and measure not in self.size:
            raise Unfit(f"its key, {measure!r:.60}, has no size. The keys are {list(self.size)}.")
        return measure


def _plain(key: Any) -> Any:
    """`key` in Python's own types. Equal tensors would be different keys, and so would NaNs."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    key = key.item() if getattr(key, "shape", None) == () else key
    if not isinstance(key, str | int | float | bytes | None) or key != key:
        raise Unfit(f"its key must be a number, text or a tuple of them, not {key!r:.60}.")
    return key


# JOINED: Batches of samples of like length, each in one of a few fixed shapes.


_MUCH_SHORTER = 8


class Bucket(Stage):
    table: dict[int, int]
    """Batch sizes by boundary, sorted."""
    field: tuple[Any, ...] | None = None
    pad: Any = 0
    lengths: Any = None
    window: int | None = None
    axis: int | None = None
    too_long: str = "error"
    remainder: str = "pad"
    collate: Collate | None = None
    verb = "bucket"

    def build(self, above: Node, info: StageInfo) -> Node:
        samples = through(above, sorting := _ByLength(self, info))
        collate = self.collate or PadToLongest()
        return BatchNode(
            samples,
            1,
            self.remainder,
            info,
            collate,
            group_sizes=sorting.sizes,
            group_collate=sorting.collate,
        )

    def ordering(self) -> Any:
        changes = ["skip"] * (self.too_long == "skip") + ["drop"] * (self.remainder == "drop")
        return ["bucket", list(self.table.items()), *changes]

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None

    def sequences(self, value: Any) -> dict[str, Any]:
        """The fields of a sample that are measured and padded."""
        leaves = dict(trees.leaves(value))
        names = [str(field) for field in self.field or leaves]
        if unknown := [name for name in names if name not in leaves]:
            raise Unfit(f"there is no field {unknown[0]!r}: the sample has {list(leaves)}.")
        found = {name: leaves[name] for name in names if _is_sequence(leaves[name])}
        if not found or (self.field and len(found) < len(names)):
            raise Unfit(f"it needs arrays or lists of numbers to pad, and looked at {names}.")
        return found


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return not value or not isinstance(value[0], str | bytes | dict)
    return bool(getattr(value, "ndim", 0))


class _ByLength(Sorting):
    def __init__(self, stage: Bucket, info: StageInfo) -> None:
        self._stage, self.info, self.window, self.lengths = stage, info, stage.window, stage.lengths
        self.size, self.remainder = stage.table, stage.remainder
        self.leftovers = self._boundaries = list(stage.table)
        # Each bucket ends a window with half a batch of filler on average.
        self.default_window = max(32 * sum(self.sizes), 1024)

    def measure(self, document: Sample) -> int:
        found, axis = self._stage.sequences(kept(document).value), self._stage.axis
        if not axis:
            return max(map(len, found.values()))
        if flat := [
            name for name, each in found.items() if not -np.ndim(each) <= axis < np.ndim(each)
        ]:
            raise Unfit(f"field {flat[0]!r} has no axis {axis}. Name those that have, in field=.")
        return max(int(np.shape(each)[axis]) for each in found.values())

    def usable(self, measure: int) -> Any:
        longest, too_long = self._boundaries[-1], self._stage.too_long
        if measure < 0 or (measure > longest and too_long == "error"):
            raise Unfit(
                f"its length, {measure}, fits no bucket: the last boundary is {longest}. "
                'Add a boundary, or use too_long="truncate" or "skip".'
            )
        if measure > longest and too_long == "skip":
            return SKIPPED
        return self._boundaries[bisect_left(self._boundaries, min(measure, longest))]

    def collate(self, boundary: int, values: list[Any]) -> Any:
        """The batch of one bucket's samples, padded to its boundary."""
        stage = self._stage
        self._warn_of_traps(values)
        padding = stage.field, stage.pad, lambda _: boundary, stage.axis or 0
        return collate_padded(values, *padding, then=stage.collate)

    def _warn_of_traps(self, values: list[Any]) -> None:
        """The defaults measure the first axis of every sequence, which may not be what is meant."""
        stage, label = self._stage, self.info.label
        rows = [stage.sequences(value) for value in values]
        for name in rows[0] if stage.axis is None else ():
            shapes: set[tuple[int, ...]] = {getattr(row.get(name), "shape", ()) for row in rows}
            is_one_row = all(len(shape) > 1 and shape[0] == 1 < shape[-1] for shape in shapes)
            if is_one_row or len({shape[1:] for shape in shapes}) > 1:
                warnings.warn(
                    f"Stage {label!r} measures and pads the first axis of {name or 'a sample'!r}, "
                    "but its length seems to lie in another. Give axis=-1 for features or sound "
                    "with time last, or axis=0 to keep this.",
                    stacklevel=1,
                )
        longest = {name: max(len(row.get(name, ())) for row in rows) for name in rows[0]}
        short, long = (pick(longest, key=longest.__getitem__) for pick in (min, max))
        if (
            not stage.field
            and not stage.axis
            and 0 < longest[short] * _MUCH_SHORTER < longest[long]
        ):
            warnings.warn(
                f"Stage {label!r} pads {short!r} to the boundary that the much longer {long!r} "
                f"needs. Give field={long!r} and collate=fl.PadToLongest(), or name both in "
                "field= to keep this.",
                stacklevel=1,
            )

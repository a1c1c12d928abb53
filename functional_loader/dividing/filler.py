"""Two stages around the user's maps of whole batches, which tell a loader what rows were filler.

Those maps may give anything, so the flags cannot travel through them.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from functional_loader import trees
from functional_loader.pipeline.batching.collate import Padded
from functional_loader.pipeline.core.failures import Unfit
from functional_loader.pipeline.core.load import LoadContext, Op
from functional_loader.pipeline.core.node import Node
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.maps import Map

_valid: ContextVar[bytes | None] = ContextVar("valid")
"""Of the batch in hand, which passes all its stages in one thread. Bytes stay off the device."""


class _BatchStage(Stage):
    def build(self, above: Node, info: StageInfo) -> Node:
        return above.each(_Change(self, info))

    def changed(self, batch: Any) -> Any:
        raise NotImplementedError


class _Change(Op):
    def __init__(self, stage: _BatchStage, info: StageInfo) -> None:
        self._stage, self.info = stage, info

    def apply(self, sample: Sample, load: LoadContext) -> None:
        sample.value = self._stage.changed(sample.value)


class NoteFiller(_BatchStage):
    drops: bool
    """Whether to take the filler out. A rank that has nothing else keeps one row of it."""
    unwraps: bool
    """Whether the maps below were written for batches that are not `Padded`."""
    verb = "note_filler"

    def changed(self, batch: Any) -> Any:
        if not isinstance(batch, Padded):  # In a mix of batches, only some parts' may be.
            _valid.set(None)
            return batch
        data, valid = batch
        _valid.set(valid.tobytes())
        if self.drops and not valid.all():
            rows = valid.nonzero()[0].tolist() or [0]
            data = trees.map_leaves(lambda column: _rows_of(column, rows, len(valid)), data)
            valid = valid[rows]
        return data if self.unwraps else Padded(data, valid)


class AttachFlags(_BatchStage):
    """Makes each batch a pair of itself and a byte for each row, or `None` if it was not padded."""

    verb = "attach_flags"

    def changed(self, batch: Any) -> Any:
        return batch, _valid.get()


class CollateLate(Map):
    @property
    def kind(self) -> str:
        return "late collate"  # Of its own, so that the draws of the maps below stay as they are.


@dataclass(frozen=True)
class Collator:
    collate: Any

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, Padded):
            return Padded(self.collate(batch.data), batch.valid)
        return self.collate(batch)


def select(column: Any, rows: list[int]) -> Any:
    return [column[row] for row in rows] if isinstance(column, list) else column[rows]


def _rows_of(column: Any, rows: list[int], count: int) -> Any:
    if not isinstance(column, list) and not getattr(column, "ndim", 0):
        return column
    if len(column) != count:
        raise Unfit(
            f"a field has {len(column)} items for {count} rows, so its filler cannot be told. "
            'Use remainder="drop" in the parts of the mix.'
        )
    return select(column, rows)

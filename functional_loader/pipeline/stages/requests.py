"""A first stage whose batches the caller orders one by one, in place of a plan.

A torch sampler is arbitrary code that runs in the trainer, so no state of integers can stand for
its order. Its index lists travel as requests, in the place of a planned span's detail.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from functional_loader._util.tensors import Array
from functional_loader.pipeline.load import LoadContext, Workspace
from functional_loader.pipeline.node import Member, Node, Rows
from functional_loader.pipeline.plan import Span, Work
from functional_loader.pipeline.sample import Record, Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage

_SOURCE_ID = 1


class Lent(NamedTuple):
    """What the worker lends to the function that answers a request."""

    workspace: Workspace

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Memory that reaches the caller without a copy. Only this answer may refer to it."""
        return self.workspace.empty(shape, dtype)

    @property
    def has_crashed(self) -> bool:
        """Whether this request has cost a worker before, so that its records should be marked."""
        return self.workspace.careful

    def mark(self, index: int) -> None:
        """Notes the record in hand, so that a crash can be traced to it."""
        self.workspace.mark((_SOURCE_ID, index))


class FromRequests(Stage):
    """Each batch is `answer(request, lent)`. That function sees to its own random draws."""

    answer: Callable[[Any, Lent], Any]
    verb = "requests"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        return _RequestNode(info, self.answer)

    @staticmethod
    def work(request: Any) -> Work:
        """What a worker is sent to answer `request`."""
        return Work(0, [Span(0, 0, 1, request)])


@dataclass(eq=False, repr=False)
class _RequestNode(Node, Member):
    info: StageInfo
    answer: Callable[[Any, Lent], Any]

    id = _SOURCE_ID
    endless = True
    has_tasks = False

    @property
    def gives_batches(self) -> bool:
        return True

    def members(self) -> Iterator[Member]:
        yield self

    def record(self, index: int) -> Record:
        return Record("", index, None)

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        value = self.answer(span.detail, Lent(load.workspace))
        return iter([Sample(value, (), span.epoch, span.start, owned=True)])

"""What windows are cut from. A feed keeps the open window's place in the carry."""

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, Protocol

from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Member, SampleNode
from functional_loader.pipeline.core.plan import Entries, Own, PlanContext, Planning, Summary, Task
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import Shard


class WindowInput(NamedTuple, Generic[Own]):
    key: tuple[int, ...]
    """Tells this window from all others of its feed."""
    args: Own
    """What the feed's `load` needs."""
    needs: tuple[Task, ...]
    after: Entries
    """The carry's entries once the window has closed, as far as the plan alone can tell."""


class WindowSpec(NamedTuple):
    """How windows are cut: their size, and which of their samples are this partition's."""

    size: int
    own: Shard

    def rows(self, start: int, count: int) -> range:
        return range((self.own.index - start) % self.own.count, count, self.own.count)


class Feed(Protocol[Own]):
    window: int | None
    default_window: int
    endless: bool
    lanes: int
    partition: Shard

    def admit(
        self, carry: Entries, cursor: int, spec: WindowSpec, begun: bool, adopt: bool
    ) -> bool:
        """Checks or mends the feed's entries. Returns whether the open window still stands."""

    def restart(self, carry: Entries) -> None: ...

    def open(
        self, context: PlanContext, epoch: int, spec: WindowSpec, begun: bool
    ) -> Planning[WindowInput[Own] | None]:
        """The window that the carry names, or `None` after the epoch's last."""

    def close(self, carry: Entries, window: WindowInput[Own], summary: Summary) -> None: ...

    def following(
        self, context: PlanContext, window: WindowInput[Own], spec: WindowSpec, count: int
    ) -> tuple[list[WindowInput[Own]], list[Task]]:
        """Up to `count` windows after the open one, and what keeps it from naming more."""

    def load(
        self, args: Own, spec: WindowSpec, load: LoadContext
    ) -> tuple[Iterator[Sample], tuple[int, ...]]:
        """A window's samples, and the place that `close` will find in its summary."""

    def inputs(self) -> Sequence[SampleNode]: ...

    def members(self) -> Iterator[Member]: ...

    def layouts(self) -> list[int]: ...

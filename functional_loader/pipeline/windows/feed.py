"""What windows are cut from. A feed keeps the open window's place in the carry."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from functional_loader.pipeline.core.load import LoadContext, Sample
from functional_loader.pipeline.core.plan import Entries, PlanContext, Task
from functional_loader.pipeline.core.site import WHOLE, Shard, StageInfo
from functional_loader.pipeline.windows.outputs import Summary, WindowStep

if TYPE_CHECKING:
    from functional_loader.pipeline.windows.node import WindowNode


class WindowInput(NamedTuple):
    """One window's input."""

    id: tuple[int, ...]
    args: Any
    needs: tuple[Task, ...]
    after: Any = None


class WindowSpec(NamedTuple):
    """How windows are cut: their size, and which of their samples are this partition's."""

    size: int
    own: Shard

    def rows(self, start: int, count: int) -> range:
        return range((self.own.index - start) % self.own.count, count, self.own.count)


class Feed:
    window: int | None = None
    default_window = 0
    endless = False
    partition = WHOLE

    def admit(
        self, carry: Entries, cursor: int, shape: WindowSpec, begun: bool, adopt: bool
    ) -> bool:
        """Checks or mends the feed's entries. Returns whether the open window still stands."""
        raise NotImplementedError

    def restart(self, carry: Entries) -> None:
        raise NotImplementedError

    def open(
        self, seed: int, carry: Entries, epoch: int, shape: WindowSpec, begun: bool
    ) -> WindowInput | None:
        """The window that the carry names, or `None` after the epoch's last."""
        raise NotImplementedError

    def close(self, carry: Entries, cut: WindowInput, summary: Summary) -> None:
        raise NotImplementedError

    def following(
        self, walk: PlanContext, cut: WindowInput, shape: WindowSpec, count: int
    ) -> list[WindowInput]:
        raise NotImplementedError

    def load(
        self, args: Any, shape: WindowSpec, load: LoadContext
    ) -> tuple[Iterator[Sample], tuple[int, ...]]:
        """A window's samples, and the place that `close` will want."""
        raise NotImplementedError

    def members(self) -> Iterator[Any]:
        raise NotImplementedError

    def layouts(self) -> list[int]:
        return []

    def shuffled(self, site: StageInfo, blocks: int | None) -> "Feed | None":
        return None

    def planned(self, windows: "WindowNode", step: WindowStep) -> "WindowNode":
        raise step.site.refuse("cannot use lengths= on a stream, whose records have no index.")

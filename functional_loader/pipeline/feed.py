"""What windows are cut from. A feed keeps the open window's place in the carry."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from functional_loader.pipeline.load import Load, Visit
from functional_loader.pipeline.outputs import Summary, WindowStep
from functional_loader.pipeline.site import WHOLE, Shard, Site
from functional_loader.pipeline.tasks import Entries, Task, Walk

if TYPE_CHECKING:
    from functional_loader.pipeline.windows import Windows


class Cut(NamedTuple):
    """One window's input."""

    id: tuple[int, ...]
    args: Any
    needs: tuple[Task, ...]
    after: Any = None


class Shape(NamedTuple):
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

    def admit(self, carry: Entries, cursor: int, shape: Shape, begun: bool, adopt: bool) -> bool:
        """Checks or mends the feed's entries. Returns whether the open window still stands."""
        raise NotImplementedError

    def restart(self, carry: Entries) -> None:
        raise NotImplementedError

    def open(self, seed: int, carry: Entries, epoch: int, shape: Shape, begun: bool) -> Cut | None:
        """The window that the carry names, or `None` after the epoch's last."""
        raise NotImplementedError

    def close(self, carry: Entries, cut: Cut, summary: Summary) -> None:
        raise NotImplementedError

    def following(self, walk: Walk, cut: Cut, shape: Shape, count: int) -> list[Cut]:
        raise NotImplementedError

    def load(self, args: Any, shape: Shape, load: Load) -> tuple[Iterator[Visit], tuple[int, ...]]:
        """A window's samples, and the place that `close` will want."""
        raise NotImplementedError

    def members(self) -> Iterator[Any]:
        raise NotImplementedError

    def layouts(self) -> list[int]:
        return []

    def shuffled(self, site: Site, blocks: int | None) -> "Feed | None":
        return None

    def planned(self, windows: "Windows", step: WindowStep) -> "Windows":
        raise step.site.refuse("cannot use lengths= on a stream, whose records have no index.")

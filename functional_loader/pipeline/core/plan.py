"""The vocabulary of plans.

Planning is integer arithmetic, except that only the data can tell how many outputs a window has.
So a plan is a generator: it yields the tasks that it waits for, and whoever drives it runs them,
inline or on workers, and resumes it.
"""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

Entries: TypeAlias = dict[str, tuple[int, ...]]
"""A state's carry, while a step is being planned."""


@dataclass(frozen=True, slots=True, eq=False)
class Task:
    """Pure work whose result several steps share: a block, a window, a stretch of a stream."""

    key: tuple[Any, ...]
    """Equal keys mean equal results. The first item names the node that computes it."""
    track: str
    """Tasks that follow each other share a track. A result is kept until the track moves on."""
    seed: int = 0
    args: Any = None
    needs: tuple["Task", ...] = ()
    pinned: bool = False
    """Whether the track's tasks go in order to one worker, which keeps a reader open for them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.key, self.track, self.seed, self.args)  # Workers get inputs, not needs.


Planning: TypeAlias = Generator[list[Task], None, T]


class Span(NamedTuple):
    """Consecutive items of one epoch of a stream. Only that stream can read `detail`."""

    epoch: int
    start: int
    size: int
    detail: Any = None


def total(spans: Sequence[Span]) -> int:
    return spans[0].size if len(spans) == 1 else sum(span.size for span in spans)


class Results:
    """What a plan may ask of its driver. This base serves plans that wait for nothing."""

    further_epochs: float = 0
    """How many epochs after the present one the caller may go on to."""

    def summary(self, task: Task) -> Any:
        """What the task told the planner, or `None` if it has not run."""
        raise NotImplementedError

    def forget(self) -> None:
        """Says that the summaries asked for so far will not be asked for again."""

    def expect(
        self, track: str, current: Hashable, following: Callable[[int], Sequence[Task]]
    ) -> None:
        """Says that `track` is at `current`, and that `following(n)` gives the next n units."""


@dataclass(slots=True)
class PlanContext:
    """One step's progress through the carry."""

    seed: int
    carry: Entries
    results: Results
    share: float = 1.0
    """The part of the pipeline's samples that the stream in hand provides."""
    strict: bool = True
    """Whether reaching a failed sample raises."""


def together(plans: dict[int, Planning[T]]) -> Planning[dict[int, T]]:
    """Runs plans side by side, so that their tasks can run side by side too."""
    finished = {}
    while True:
        waiting = []
        for number, plan in plans.items():
            if number not in finished:
                try:
                    waiting += next(plan)
                except StopIteration as end:
                    finished[number] = end.value
        if not waiting:
            return finished
        yield waiting


def at_once(plan: Planning[T]) -> T:
    """The result of a plan that waits for no task."""
    try:
        next(plan)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("the plan waits for a task")

"""The vocabulary of plans.

Planning is integer arithmetic, except that only the data can tell how many outputs a window has.
So a plan is a generator: it yields the tasks that it waits for, and whoever drives it runs them,
inline or on workers, and resumes it.
"""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError
from functional_loader.state import damaged

T = TypeVar("T")
if TYPE_CHECKING:
    import typing_extensions

    Own = typing_extensions.TypeVar("Own", default=Any)
    """Data that only the node which made it can read."""
else:
    Own = TypeVar("Own")

Entries: TypeAlias = dict[str, tuple[int, ...]]
"""A state's carry, while a step is being planned."""


def entry(carry: Entries, name: str, first: tuple[int, ...], adopt: bool) -> tuple[int, ...]:
    """The carry's entry `name`. To adopt a state, one that is missing or unfit becomes `first`."""
    if len(carry.get(name, ())) != len(first):
        if not adopt:
            raise damaged(f"its carry lacks the {len(first)} integers of the entry {name!r}")
        carry[name] = first
    return carry[name]


@dataclass(frozen=True, slots=True, eq=False)
class Task(Generic[Own]):
    """Pure work whose result several steps share: a block, a window, a stretch of a stream."""

    key: tuple[Any, ...]
    """Equal keys mean equal results. The first item is the id of what computes it."""
    track: str
    """Tasks that follow each other share a track. A result is kept until the track moves on."""
    seed: int
    args: Own
    needs: tuple["Task", ...] = ()
    pinned: bool = False
    """Whether the track's tasks go in order to one worker, which keeps a reader open for them."""
    kept_with: tuple[Any, ...] | None = None
    """The key of a task that is needed with this one, and for whose life its result is kept."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.key, self.track, self.seed, self.args)  # Workers get inputs, not needs.


Planning: TypeAlias = Generator[list[Task], None, T]


class Group(NamedTuple):
    """Outputs of a window that make one batch."""

    stop: int
    """The number of the output after its last."""
    size: int
    """The rows in a full batch of its kind."""
    key: Any = None


class Summary(NamedTuple):
    """All that the planner is told of a task's result. The result itself may stay on a worker."""

    size: int
    failures: dict[int, LoaderError]
    groups: Sequence[Group] = ()
    place: tuple[int, ...] = ()
    """Where a stream's reader stands after this window."""
    bytes: int = 0
    """About how much memory the result takes."""
    digest: int = 0
    """Stands for the records in each output, or is 0 if a failure has cut the window short."""
    tokens: Array | None = None
    """For packed rows: the tokens before each, and then in all."""
    cut: Array | None = None
    """With `lengths=`, for each row: the documents that go on in the rows on either side, or -1."""
    refusal: str = ""
    """Why no run may begin with this window. A run that has begun goes on regardless."""


class Span(NamedTuple, Generic[Own]):
    """Consecutive items of one epoch of a node."""

    epoch: int
    start: int
    size: int
    detail: Own


def total(spans: Sequence[Span]) -> int:
    return spans[0].size if len(spans) == 1 else sum(span.size for span in spans)


class Work(NamedTuple):
    """A planned step, as it is sent to whoever loads it."""

    seed: int
    spans: list[Span]
    pieces: tuple[Hashable, ...] = ()
    """The keys of tasks that have loaded its samples, if it was shared among workers."""


class Barren(NamedTuple):
    """Windows in a row with no output. A rare filter has so many that only this much is kept."""

    first: tuple[Any, ...]
    """The key of the first one's task."""
    windows: int
    after: Entries


class Ahead(NamedTuple):
    """Tasks that will be needed soon."""

    tasks: Sequence[Task]
    awaited: Sequence[Task] = ()
    """What must be done before further ones can be named."""


class Results:
    """What a plan may ask of its driver. This base serves plans that wait for nothing."""

    further_epochs: float = 0
    """How many epochs after the present one the caller may go on to."""

    def summary(self, task: Task) -> Summary | None:
        """What the task told the planner, or `None` if it has not run."""
        raise NotImplementedError

    def passed(self, task: Task, barren: Barren) -> None:
        """Says that the task's window is the last of `barren`, which stands for it from now on."""

    def barren(self, task: Task) -> Barren | None:
        """The run that this task's window begins, if a recent plan has passed it."""

    def forget(self) -> None:
        """Says that the summaries asked for so far will not be asked for again."""

    def expect(
        self, track: str, current: Hashable, following: Callable[[int], Ahead]
    ) -> list[Task]:
        """Says that `track` is at `current`, and that `following(n)` gives its next n tasks.

        Returns the tasks after which it is worth saying this again.
        """
        return []


@dataclass(slots=True)
class PlanContext:
    """All that the planning of one step can use. Nodes edit `carry` as they move on."""

    seed: int
    carry: Entries
    results: Results
    strict: bool = True
    """Whether reaching a failed sample raises."""
    windows: int = 1
    """How many nodes of the pipeline hold windows."""
    below_windows: bool = False
    """Whether the samples go into another window, which takes failures as it does samples."""
    share: float = 1.0
    """The part of the pipeline's samples that the node being planned provides."""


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

"""The types that planning is written in: spans, tasks, summaries, and the context of a plan.

Planning is integer arithmetic, except that only the data can tell how many outputs a window has.
So a plan is a generator. It yields the tasks that it waits for. Its driver runs them, inline or on
workers, and resumes it. The plan then reads their summaries, and never their results.
"""

import math
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError
from functional_loader.state import Carry, corrupt_state

T = TypeVar("T")
if TYPE_CHECKING:
    import typing_extensions

    Own = typing_extensions.TypeVar("Own", default=Any)
    """Data that only the node which made it can read."""
else:
    Own = TypeVar("Own")

Entries: TypeAlias = dict[str, tuple[int, ...]]
"""A state's carry, while a step is being planned."""

PORTIONS = "portions"
"""The track of the tasks that each load some of one step's rows. See `portions.py`."""


def entry(carry: Entries, name: str, first: tuple[int, ...], adopt: bool) -> tuple[int, ...]:
    """The carry's entry `name`. With `adopt`, it becomes `first` unless it has that length."""
    if len(carry.get(name, ())) != len(first):
        if not adopt:
            raise corrupt_state(f"its carry lacks the {len(first)} integers of the entry {name!r}")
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
    """The tasks whose results it is computed from."""
    pinned: bool = False
    """Whether the track's tasks go in order to one worker, which keeps a reader open for them."""
    kept_with: tuple[Any, ...] | None = None
    """The key of a task that is needed with this one. This result is kept as long as that one."""
    choices: Carry = ()
    """Those of the state that it was planned from. `ResultCache` fills them in."""
    reuses: tuple[Any, ...] | None = None
    """The key of a result from before a switch, which it is given in place of its needs."""
    documents: tuple[Any, ...] | None = None
    """For a window of packed rows: the part of its key that decides its documents."""
    keeps_needs: bool = False
    """Whether new weights may void it, so that other tasks then need the same results."""

    @property
    def is_portion(self) -> bool:
        return self.track == PORTIONS

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker is sent the results of the needs, so it has no use for the tasks themselves.
        unsent = (), False, None
        return Task, (
            self.key,
            self.track,
            self.seed,
            self.args,
            *unsent,
            self.choices,
            self.reuses,
        )


class Fetch(NamedTuple):
    """The arguments of a task that fetches records' stored bytes. See `fetches.py`."""

    ranges: tuple[tuple[int, int], ...]
    """The first record of each run, and the one after its last."""
    size: int
    """About how many bytes they take."""
    is_last: bool = False
    """Whether the epoch ends with the positions that need it. Its track may never move on."""


Planning: TypeAlias = Generator[list[Task], None, T]
"""A plan: it yields the tasks that it waits for, and then returns its result."""


class Group(NamedTuple):
    """Outputs of a window that make one batch."""

    stop: int
    """The number of the output after its last."""
    size: int
    """The rows in a full batch of its kind."""
    key: Any = None


class Measures(NamedTuple):
    """The lengths or measures of the samples in each output of a window."""

    values: Array | list[Any]
    """One for each segment or sample, row after row, as the rows were before any shuffle."""
    edges: Array
    """Where each row's values begin, and then their total."""
    order: Array | None
    """If the rows are shuffled, the row of each output."""

    def of(self, offset: int) -> list[Any]:
        """Those of one output. An output that is a failure has none."""
        row = offset if self.order is None else self.order[offset]
        values = self.values[self.edges[row] : self.edges[row + 1]]
        return values if isinstance(values, list) else list(values.tolist())


class Origins(NamedTuple):
    """The records that a window's outputs are made of. Each array has an entry for each of them."""

    outputs: Array
    """The number of the output that holds it, in ascending order."""
    positions: Array
    """Its sample's position in what the window is cut from."""
    sources: Array
    indices: Array
    tokens: Array
    """How many of its tokens the output holds, where that is a packed row."""
    is_new: Array
    """Whether it is the first entry with its position."""

    def between(self, offset: int, count: int) -> "Origins":
        """The entries of the `count` outputs from `offset` on."""
        start, stop = self.outputs.searchsorted([offset, offset + count])
        return Origins(*(array[start:stop] for array in self))


class Summary(NamedTuple):
    """All that the planner is told of a task's result. The result itself may stay on a worker."""

    size: int
    """How many outputs the result has."""
    failures: dict[int, LoaderError]
    """The errors that stand in the place of outputs, by the output's number."""
    groups: Sequence[Group] = ()
    place: tuple[int, ...] = ()
    """Where a stream's reader stands after this window."""
    bytes: int = 0
    """About how much memory the result takes."""
    digest: int = 0
    """A digest of which records are in each output, or 0 if a failure ended the window early."""
    tokens: Array | None = None
    """For packed rows: how many tokens come before each row, followed by the total."""
    cut: Array | None = None
    """With `lengths=`, for each row: the documents that cross its start and its end, or -1."""
    refusal: str = ""
    """An error to raise if this is the first window after `init`. A resume ignores it."""
    origins: Origins | None = None
    """Only in a pipeline whose plan needs them."""
    measures: Measures | None = None
    """For the outputs of `pack`, `combine`, `bucket` and `group`."""


class Span(NamedTuple, Generic[Own]):
    """Consecutive items of one epoch of a node."""

    epoch: int
    start: int
    size: int
    detail: Own
    """What the node needs to load them, such as the spans that they take from its parts."""


def total(spans: Sequence[Span]) -> int:
    """The number of items in all the spans."""
    return spans[0].size if len(spans) == 1 else sum(span.size for span in spans)


class Work(NamedTuple):
    """A planned step, as it is sent to whoever loads it."""

    seed: int
    spans: list[Span]
    portions: tuple[Hashable, ...] = ()
    """The keys of the tasks that have loaded its samples, if it was divided among workers."""
    choices: Carry = ()
    """Those of the state that it was planned from, so that a worker builds the same nodes."""

    @property
    def items(self) -> int:
        """How many items the step takes, over all hosts and without filler."""
        return total(self.spans)


class Barren(NamedTuple):
    """Consecutive windows that gave no output.

    A filter that keeps few samples has too many of these to hold each one's result, so a later plan
    passes over them all by this record of them.
    """

    first: tuple[Any, ...]
    """The key of the first one's task."""
    windows: int
    after: Entries
    """The entries of the carry once they have been passed."""


class Ahead(NamedTuple):
    """Tasks that will be needed soon."""

    tasks: Sequence[Task]
    awaited: Sequence[Task] = ()
    """Tasks that must finish before further ones can be named."""


class Results:
    """What a plan may ask of its driver. This base serves plans that wait for nothing."""

    further_epochs: float = 0
    """How many epochs after the present one the caller may go on to. It may be infinite."""
    share: float = 1.0
    """While a node names its needs: the fraction of its positions that this host loads."""
    room: float = math.inf
    """The bytes that all fetches together may take."""

    def room_on(self, track: str) -> float:
        """This track's part of `room`."""
        return math.inf

    @contextmanager
    def loading(self, share: float) -> Iterator[None]:
        """Sets `share` within the block."""
        outer, self.share = self.share, share
        try:
            yield
        finally:
            self.share = outer

    def summary(self, task: Task) -> Summary | None:
        """What the task told the planner, or `None` if it has not run."""
        raise NotImplementedError

    def passed(self, task: Task, barren: Barren) -> None:
        """Notes that the task's window is the last of `barren`, so that its result can be freed."""

    def barren(self, task: Task) -> Barren | None:
        """The empty windows that begin with this task's, if a recent plan has passed them."""

    def plan_with(self, choices: Carry) -> None:
        """Names the choices of the plans from now on. Results under other choices are void."""

    def forget(self) -> None:
        """Marks the start of a new plan, so that what earlier ones looked at can be freed."""

    def expect(
        self, track: str, current: Hashable, following: Callable[[int], Ahead]
    ) -> list[Task]:
        """Asks for prefetching: `track` is at `current`, and `following(n)` names its next n tasks.

        Returns the tasks that must finish before another call could name more.
        """
        return []


class WithoutPrefetch(Results):
    """For naming what a task needs. The task is prefetched as a whole, with its needs."""

    def __init__(self, results: Results, share: float = 1.0) -> None:
        self._results, self.share, self.room = results, share, results.room

    def room_on(self, track: str) -> float:
        return self._results.room_on(track)


@dataclass(slots=True)
class PlanContext:
    """All that the planning of one step can use. Nodes edit `carry` as they move on."""

    seed: int
    carry: Entries
    results: Results
    strict: bool = True
    """Whether reaching a failed sample raises."""
    feeds_window: bool = False
    """Whether the samples go into another window, which takes failures as it does samples."""
    share: float = 1.0
    """The fraction of the pipeline's samples that come from this node. It scales prefetching."""


def summary_of(task: Task, results: Results) -> Planning[Summary]:
    """Waits for the task, and gives its summary."""
    while (summary := results.summary(task)) is None:
        yield [task]
    return summary


def together(plans: dict[int, Planning[T]]) -> Planning[dict[int, T]]:
    """Runs plans side by side, so that their tasks can run side by side too."""
    finished = {}
    while True:
        waiting = []
        for number, plan in plans.items():
            if number in finished:
                continue
            try:
                waiting += next(plan)
            except StopIteration as end:
                finished[number] = end.value
        if not waiting:
            return finished
        yield waiting

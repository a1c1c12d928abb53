"""The base class of nodes, which are what stages build, and the fingerprint of a built pipeline.

A node gives items, epoch after epoch: samples, or batches of them. Its work has two halves. `take`
plans, on integers alone, and returns spans. `load` turns some rows of those spans into samples,
and is pure, so it may run anywhere. Whoever takes from a node keeps the epoch and the cursor, and
the node keeps anything else that it must remember in the state's carry.

A node never changes once it is built, except for its caches. `stages/compose.py` decides which node
may follow which.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NamedTuple,
    Protocol,
    Self,
    TypeAlias,
    cast,
    runtime_checkable,
)

import numpy as np

from functional_loader._util.hashing import digest
from functional_loader.errors import PipelineError
from functional_loader.pipeline.load import LoadContext, Op, join_parts
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Summary,
    Task,
    total,
)
from functional_loader.pipeline.sample import Address, Record, Sample
from functional_loader.pipeline.site import WHOLE, Shard, StageInfo
from functional_loader.state import corrupt_state

if TYPE_CHECKING:
    from functional_loader.storage.file_set import StoredRanges

Rows: TypeAlias = Sequence[int]
"""Which items of some spans are wanted, counted from the first span's start."""

WEIGHTS = "weights"
"""The entry of the carry in which `reweigh` puts the shares of the outermost mix."""
PROMPTLY = "weights:promptly"
"""The entry by which `reweigh` lets the windows that are cut from that mix end early."""

_HALF = 26
"""The bits in each half of a fingerprint. Both together fit the integers of any JSON reader."""


class Read(NamedTuple):
    """What one leaf of a source will read from remote files. See `storage/prefetching.py`."""

    info: StageInfo
    ranges: Iterator["StoredRanges"]


class Member:
    """A reader or a window node: something that tasks and addresses refer to by its `id`."""

    id: int | str
    has_tasks = True
    remote = False
    """Whether its reads go over the network."""
    names_ranges = False
    """Whether it can name the remote ranges that it reads, so that they can be fetched early."""
    title: str | None = None
    """What errors and `explain` call it, if it is a source of records."""

    def compute(self, task: Task, load: LoadContext) -> tuple[Any, Summary]:
        """The result of one of its tasks, and the summary of it that the planner sees."""
        raise NotImplementedError

    def record(self, index: int) -> Record:
        """How users see its record with this index."""
        raise NotImplementedError

    def address(self, index: int, name: str | None) -> Address:
        """The reverse of `record`."""
        raise NotImplementedError


@dataclass(eq=False, repr=False, kw_only=True)
class Node:
    """Gives items, and answers what a stage may ask of the node upstream of it.

    A subclass provides `take`, and `_needs`, `_load` and `_survey` for a single span.
    """

    ops: tuple[Op, ...] = ()
    """The maps directly downstream of it, which run on its items as they are loaded."""

    length = cast(int | None, None)  # With an annotation, it would be a field of every node.
    """The items in an epoch, or `None` if only the data can tell, or there are no epochs."""
    endless = False
    """Whether its first epoch never ends."""
    uneven = False
    """Whether another host's epoch may have another length."""
    lanes = 1
    """How many lanes a `shuffle` has asked for. The next `batch` divides its rows among them."""
    counts_groups = False
    """Whether its cursor and `length` count groups. Each span then has one group's samples."""
    grown = ""
    """For a node that holds records: the name of the carry's entry that lists added records."""

    what: ClassVar[str]
    """Completes the error "... cannot follow ", with advice on what to do instead."""

    def each(self, op: Op) -> Self:
        """This node, with one more map."""
        return replace(self, ops=(*self.ops, op))

    def inputs(self) -> Sequence["Node"]:
        """The nodes directly upstream of it."""
        return ()

    @property
    def partition(self) -> Shard:
        """The partition that its items belong to. If its inputs differ, the least of theirs."""
        partitions = {node.partition for node in self.inputs()} - {WHOLE}
        return min(partitions, default=WHOLE)

    @property
    def gives_batches(self) -> bool:
        """Whether its items are batches. Maps, `shard`, `[:n]`, `batch` and a mix take those."""
        return False

    @property
    def shard(self) -> Shard | None:
        """The shard that its batches are divided by, if they are."""
        return None

    @property
    def own_shards(self) -> tuple[int, ...]:
        """Which of a batch's `shard.count` shards are this host's. JAX may ask for several."""
        return (0,)

    @property
    def window(self) -> int | None:
        """The size of the windows that its items come from, for the fingerprint."""
        return None

    def members(self) -> Iterator[Member]:
        """All the readers and the window nodes upstream of it, and itself if it is one."""
        for node in self.inputs():
            yield from node.members()

    def layouts(self) -> list[int]:
        """Numbers that decide its order although no stage states them, for the fingerprint.

        The main kind is a digest of the storage blocks that a block shuffle permutes.
        """
        return []

    @cached_property
    def has_columns(self) -> bool:
        """Whether nothing acts on single samples, and all the sources can be read as columns."""
        return False

    @cached_property
    def has_tasks(self) -> bool:
        """Whether loading its items may need the results of tasks."""
        has_own = any(member.has_tasks for member in self.members())
        return has_own or any(node.has_tasks for node in self.inputs())

    @cached_property
    def reads_ranges(self) -> bool:
        """Whether loading its items reads remote ranges, which `reads` then names."""
        return False

    @cached_property
    def entries(self) -> list[str]:
        """The names that its entries in the carry may have, with those of all upstream nodes."""
        carry: Entries = {}
        self.admit(carry, 0, adopt=True)  # Adopting an empty carry makes every entry.
        return [*carry, *(node.grown for node in every_node(self) if node.grown)]

    def for_shard(self, own_shards: tuple[int, ...], count: int) -> Self:
        """This node, for a host that gets these of the `count` shards of each batch."""
        return self

    # Only for a node that gives batches

    def sharded(self, info: StageInfo, own_shards: tuple[int, ...], count: int) -> Self:
        """This node, giving only these of the `count` shards of each batch."""
        raise misplaced_shard(info)

    def check_divides(self, count: int, called: str) -> None:
        """Raises, with a message that starts with `called`, unless all its batches split evenly."""

    def origin(self, span: Span) -> tuple["Node", list[Span]]:
        """For a span of one batch: the node that collates it, and the spans that it collates."""
        raise NotImplementedError

    # Planning

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span]]:
        """The next `count` items, or fewer where the epoch ends."""
        raise NotImplementedError

    def passed(self, spans: list[Span]) -> int:
        """How far these spans, which `take` gave, move the cursor."""
        return total(spans)

    def restart(self, carry: Entries) -> None:
        """Readies the carry for a new epoch."""

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        """Checks a state's cursor and this node's entries, or with `adopt` makes them fit.

        Returns the cursor to go on from.
        """
        if self.length is None or cursor <= self.length:
            return cursor
        if adopt:
            return self.length
        raise corrupt_state(
            f"its cursor, {cursor}, lies past the {self.length} samples of an epoch"
        )

    def needs(self, seed: int, spans: list[Span], rows: Rows, results: Results) -> tuple[Task, ...]:
        """The tasks whose results `load` uses."""
        if len(spans) == 1:
            return self._needs(seed, spans[0], rows, results)
        _, rows_by_span = _divide(spans, rows)
        tasks = {}
        for number, own in rows_by_span.items():
            for task in self._needs(seed, spans[number], own, results):
                tasks[task.key] = task
        return tuple(tasks.values())

    def why_empty(self) -> str:
        """The likely cause, for the error that is raised if an epoch has no items."""
        return "it has no records"

    # Loading

    def load(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """The samples in these rows, each loaded only when it is asked for."""
        return _across(self._load, spans, rows, load)

    def gather(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """As `load`, or else one sample that holds all the rows, if they can be read as columns."""
        if len(spans) == 1:
            return self._gather(spans[0], rows, load)
        if self.has_columns:
            owners, rows_by_span = _divide(spans, rows)

            def read(number: int, _: object) -> Iterator[Sample]:
                return self._gather(spans[number], rows_by_span[number], load)

            joined = join_parts(np.array(owners), read, spans[0].epoch, spans[0].start, load)
            if joined:
                return iter([joined])
        return self.load(spans, rows, load)

    def survey(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """As `load`, but reads nothing: each sample only names its records.

        Where `lengths=` is given, a sample's value is its stated length.
        """
        return _across(self._survey, spans, rows, load)

    def reads(self, seed: int, spans: list[Span], rows: Rows) -> Iterator[Read]:
        """The records that `load` will read from remote ranges, to be fetched at once."""
        rows_by_span = {0: rows} if len(spans) == 1 else _divide(spans, rows)[1]
        for number, own in rows_by_span.items():
            yield from self._reads(seed, spans[number], own)

    # The same for one span, which is what a subclass provides

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        raise NotImplementedError

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        raise NotImplementedError

    def _reads(self, seed: int, span: Span, rows: Rows) -> Iterator[Read]:
        raise NotImplementedError

    def _gather(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self.load([span], rows, load)

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        raise NotImplementedError


@runtime_checkable
class Jumps(Protocol):
    """A node that can pass over items without planning each of them."""

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        """Moves the carry past `count` items."""


@runtime_checkable
class Weighs(Protocol):
    """A node whose samples depend on weights, which the user may change at a resume.

    A window must be the same whenever it is computed, so the carry holds its weights.
    """

    def open_window(self, carry: Entries) -> int | None:
        """Writes a new window's weights to the carry. Returns for how many items they hold."""

    def has_parts_of_window(self, carry: Entries) -> bool:
        """Whether the node still has every part that the open window draws on."""


def every_node(node: Node) -> Iterator[Node]:
    """`node`, and all the nodes upstream of it."""
    yield node
    for upstream in node.inputs():
        yield from every_node(upstream)


def misplaced_shard(info: StageInfo) -> PipelineError:
    return info.refuse("must stand directly after batch or bucket, whose rows it divides.")


def _divide(spans: list[Span], rows: Rows) -> tuple[list[int], dict[int, list[int]]]:
    """The number of each row's span, and each such span's rows, counted from its start."""
    starts = list(accumulate((span.size for span in spans), initial=0))
    owners = [bisect_right(starts, row) - 1 for row in rows]
    own: dict[int, list[int]] = {}
    for owner, row in zip(owners, rows, strict=True):
        own.setdefault(owner, []).append(row - starts[owner])
    return owners, own


def _across(
    of_span: Callable[[Span, Rows, LoadContext], Iterator[Sample]],
    spans: list[Span],
    rows: Rows,
    load: LoadContext,
) -> Iterator[Sample]:
    """Calls `of_span` once for each span, and gives the samples in the order of `rows`."""
    if len(spans) == 1:
        return of_span(spans[0], rows, load)
    owners, rows_by_span = _divide(spans, rows)
    samples = {number: of_span(spans[number], own, load) for number, own in rows_by_span.items()}
    return interleave(owners, samples)


def interleave(owners: Sequence[int], samples: dict[int, Iterator[Sample]]) -> Iterator[Sample]:
    """For each owner in turn, the next of that owner's samples."""
    return map(next, map(samples.__getitem__, owners))


def fingerprint(identities: list[Any], orderings: list[Any], node: Node) -> int:
    """The number by which a state knows its pipeline.

    Its high half stands for the data and its low half for the ordering, so that an error can say
    which differs. Neither half is ever 0, since the fingerprint 0 fits any pipeline.
    """
    halves = digest(identities), digest(orderings, node.window, node.layouts())
    data, order = (half % ((1 << _HALF) - 1) + 1 for half in halves)
    return data << _HALF | order


def has_other_data(found: int, expected: int) -> bool:
    return found >> _HALF != expected >> _HALF


def has_other_ordering(found: int, expected: int) -> bool:
    return bool((found ^ expected) % 2**_HALF)


def growth_advice(found: int, expected: int) -> str:
    """A sentence for a state with another fingerprint, if data that has grown could explain it."""
    if not has_other_data(found, expected):
        return ""
    return "If records or files were added at the end, pipeline.adopt(state) goes on exactly. "


def difference(found: int, expected: int) -> str:
    """What two fingerprints disagree about, in words."""
    data_differs, order_differs = divmod(found ^ expected, 2**_HALF)
    differences = []
    if data_differs:
        differences.append("other data (a source's length or names differ)")
    if order_differs:
        differences.append(
            "another ordering (an ordering stage, its settings or its blocks differ)"
        )
    return " and ".join(differences)

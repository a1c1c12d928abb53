"""Where a stage stands in its pipeline.

That place gives the stage its salt for random draws, the names of its entries in the carry, and its
name in errors. A *branch* is a path from the trunk into the parts: "/web" for a mix's part, "#0"
for that of a concat or a zip. A stage's *id* is its branch, a colon, and its number in the branch.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from functional_loader._util.arguments import integer
from functional_loader.errors import PipelineError
from functional_loader.state import Carry, corrupt_state

T = TypeVar("T")


class Shard(NamedTuple):
    """Number `index` of `count` equal shares: a host's rows, a partition or a lane."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]


WHOLE = Shard(0, 1)


class Lane(NamedTuple):
    """The lane that a copy of a pipeline is built for."""

    own: Shard
    shared: dict[Any, Any]
    """What is equal in all lanes, so that it is built and held once however many there are."""


class Choices:
    """The settings that `init` chose, as a state holds them. `choosing/` makes them.

    Each is one positive integer, named by its branch and its kind, and all lanes share it. Where
    a state has none, a stage must use the fixed default that docs/formats.md gives.
    """

    def __init__(self, entries: Carry = ()) -> None:
        self.entries = entries
        self._values = dict(entries)
        for name, numbers in entries:
            if len(numbers) != 1 or not numbers[0]:
                raise corrupt_state(f"its entry {name!r} is not one positive integer")

    @staticmethod
    def name(branch: str, kind: str) -> str:
        return f"={branch}:{kind}" if branch else f"={kind}"

    def get(self, name: str, subject: Any = None) -> int | None:
        """The choice, if there is one. `subject` tells `choosing/` what it would apply to."""
        found = self._values.get(name)
        return int(found[0]) if found else None


NO_CHOICES = Choices()


def as_entries(chosen: dict[str, int]) -> Carry:
    """Choices by name, in the form that a state holds."""
    return tuple((name, (chosen[name],)) for name in sorted(chosen))


@dataclass(frozen=True, slots=True)
class StageInfo:
    """What a stage is told about its place when it builds its node."""

    branch: str
    """The path through mixes, concats and zips, such as "/web". The trunk's is empty."""
    number: int
    """How many stages stand upstream of this one in its branch."""
    label: str
    """What errors and profiles call the stage."""
    salt: int
    """Sets this stage's draws apart from others'. Adding a stage of another kind keeps it."""
    partition: Shard
    lane: Lane | None = None
    upstream: tuple[Any, ...] = ()
    """The stages upstream of it in its branch."""
    choices: Choices = NO_CHOICES

    @property
    def id(self) -> str:
        return f"{self.branch}:{self.number}"

    @property
    def scope(self) -> str:
        """What the names of its entries in the carry begin with."""
        return f"@{self.lane.own.index}{self.branch}" if self.lane else self.branch

    def entry(self, name: str) -> str:
        """The full name of its entry `name` in the carry."""
        return f"{self.scope}:{name}" if self.scope else name

    def chosen(self, kind: str, subject: Any = None) -> int | None:
        """What `init` chose for this branch. Ask only where the user gave no argument."""
        return self.choices.get(Choices.name(self.branch, kind), subject)

    def once(self, make: Callable[[], T], *key: object) -> T:
        """`make()`, or what it gave for this stage in another lane."""
        shared = self.lane.shared if self.lane else {}
        key = self.id, *key
        if key not in shared:
            shared[key] = make()
        return shared[key]  # type: ignore[no-any-return]

    def refuse(self, why: str) -> PipelineError:
        """The error that says the stage's label, and then `why`."""
        return PipelineError(f"{self.label} {why}")


def branch_below(branch: str, name: str) -> str:
    """The branch of the part `name` of a mix that stands in `branch`."""
    for character in "%/:#":
        name = name.replace(character, f"%{ord(character):02X}")
    return f"{branch}/{name}"


def branch_of_stage(stage_id: str) -> str:
    return stage_id.rpartition(":")[0]


def leads_to(branch: str, other: str) -> bool:
    """Whether a branch is the other one, or that of a part which feeds it."""
    return branch == other or branch.startswith((f"{other}/", f"{other}#"))


def is_within(stage_id: str, other_id: str) -> bool:
    """Whether a stage stands in the other's branch, or in one of the parts that feed it."""
    return leads_to(branch_of_stage(stage_id), branch_of_stage(other_id))


def is_chosen_for(name: str, branch: str) -> bool:
    """Whether a choice is for a mix's part with this branch, or for one of the parts within it."""
    return name.startswith((f"={branch}:", f"={branch}/", f"={branch}#"))


def part_of(stage_id: str) -> str:
    """The part that a stage stands in, as users see it. It is empty in the trunk."""
    return branch_of_stage(stage_id).lstrip("/")


def branch_of(entry: str) -> str:
    """The branch, with its lane if it has one, that an entry of the carry belongs to."""
    entry = entry.removeprefix("~")
    return entry.partition(":")[0] if entry.startswith(("/", "@")) else ""


def without_lane(name: str) -> str:
    """A branch, or the name of an entry, as it is outside the lanes."""
    return re.sub(r"^@\d+:?", "", name)


def part_scope(branch: str) -> str:
    """The branch of the trunk or the mix's part whose fingerprint covers this branch."""
    return re.sub(r"(#\d+)+$", "", branch)


def checked_shard(stage: str, index: Any, count: Any) -> Shard:
    shard = Shard(integer(f"{stage}'s index", index, 0), integer(f"{stage}'s count", count))
    if shard.index >= shard.count:
        raise PipelineError(f"{stage}({index}, {count}): the index must be below the count.")
    return shard

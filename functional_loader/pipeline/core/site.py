"""Where a stage stands in its pipeline, which gives it its keys and its name in errors."""

import contextlib
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from functional_loader.errors import PipelineError


class Shard(NamedTuple):
    """One of `count` equal parts of a job."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]


WHOLE = Shard(0, 1)


@dataclass(frozen=True, slots=True)
class StageInfo:
    branch: str
    """The path through mixes, concats and zips, such as "/web". The trunk's is empty."""
    number: int
    """How many stages stand above this one in its branch."""
    label: str
    salt: int
    """Sets this stage's draws apart. Stages of other kinds do not affect it."""
    partition: Shard

    @property
    def id(self) -> str:
        return f"{self.branch}:{self.number}"

    def entry(self, name: str) -> str:
        """The name of one of this branch's entries in the carry."""
        return f"{self.branch}:{name}" if self.branch else name

    def refuse(self, why: str) -> PipelineError:
        return PipelineError(f"{self.label} {why}")


def branch_below(branch: str, name: str) -> str:
    for character in "%/:#":
        name = name.replace(character, f"%{ord(character):02X}")
    return f"{branch}/{name}"


def is_within(stage_id: str, other_id: str) -> bool:
    """Whether a stage stands in the other's branch, or in one of the parts that feed it."""
    branch, other = stage_id.rpartition(":")[0], other_id.rpartition(":")[0]
    return branch == other or branch.startswith((f"{other}/", f"{other}#"))


def part_of(stage_id: str) -> str:
    """The part that a stage stands in, as users see it. It is empty in the trunk."""
    return stage_id.rpartition(":")[0].lstrip("/")


def branch_of(entry: str) -> str:
    """The branch that an entry of the carry belongs to."""
    return entry.partition(":")[0] if entry.startswith("/") else ""


def integer(what: str, value: Any, least: int = 1) -> int:
    """`value` as a Python integer, or an error about `what`, as in "batch's size"."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise PipelineError(f"{what} must be an integer of at least {least}, not {value!r}.")


def optional_integer(what: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else integer(what, value, least)


def one_of(what: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise PipelineError(f"{what} must be one of {listed}, not {value!r}.")


def function(what: str, value: Any) -> None:
    if not callable(value):
        raise PipelineError(f"{what} must be a function, not {value!r:.80}.")


def checked_shard(stage: str, index: Any, count: Any) -> Shard:
    shard = Shard(integer(f"{stage}'s index", index, 0), integer(f"{stage}'s count", count))
    if shard.index >= shard.count:
        raise PipelineError(f"{stage}({index}, {count}): the index must be below the count.")
    return shard

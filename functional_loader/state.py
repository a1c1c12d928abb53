"""A place in a pipeline's stream, and its stored form."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from functional_loader.errors import StateError

FORMAT = 1

Carry: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]

_NUMBERS = ("seed", "epoch", "cursor", "fingerprint")


@dataclass(frozen=True, repr=False, eq=False)
class State:
    """All that a resume needs. `Pipeline.init` makes the first one, and `step` each next one.

    Attributes:
        seed: Decides every order and every draw.
        epoch: Counts from 0.
        cursor: How many items of the global stream have entered `batch` in this epoch.
        carry: A few integers for each mix part, window and stream, sorted by name. Those
            whose names begin with `~` are checks and counts. They do not change what follows, and
            `==` leaves them out. Those that begin with `=` are what `init` chose, such as the
            size of a window.
        fingerprint: Stands for the data and the ordering. 0 fits any pipeline.

    Examples:
        >>> state = State(seed=7, epoch=2, cursor=640)
        >>> State.from_dict(state.to_dict()) == state
        True
    """

    # Factories, since plain defaults would be class attributes and hide `__getattr__`.
    seed: int
    epoch: int = field(default_factory=int)
    cursor: int = field(default_factory=int)
    carry: Carry = field(default_factory=tuple)
    fingerprint: int = field(default_factory=int)

    def _place(self) -> tuple[Any, ...]:
        carry = tuple(entry for entry in self.carry if not is_note(entry[0]))
        return self.seed, self.epoch, self.cursor, carry, self.fingerprint

    def __eq__(self, other: object) -> bool:
        return self._place() == other._place() if isinstance(other, State) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._place())

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, which `from_dict` of this and every later release reads."""
        return {
            "format": FORMAT,
            "seed": self.seed,
            "epoch": self.epoch,
            "cursor": self.cursor,
            "carry": {name: list(numbers) for name, numbers in self.carry},
            "fingerprint": self.fingerprint,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "State":
        """Reads what `to_dict` gave.

        Raises:
            StateError: The data is corrupt, or in a newer format.
        """
        if not isinstance(data, Mapping):
            raise corrupt_state(f"it is a {type(data).__name__}, not the dict that to_dict() gives")
        if "format" in data:
            check_format(_number("format", data["format"]))
        expected = {"format", "carry", *_NUMBERS}
        if missing := expected - data.keys():
            raise corrupt_state(f"it has no {min(missing)!r}")
        if unknown := data.keys() - expected:
            raise corrupt_state(f"it has the unknown key {min(map(str, unknown))!r}")
        numbers = {name: _number(name, data[name]) for name in _NUMBERS}
        return cls(carry=_carry(data["carry"]), **numbers)

    @classmethod
    def merge(cls, states: Iterable["State"]) -> "State":
        """The state that any number of hosts can resume from, given every host's after one step.

        Hosts' states differ only where lanes are upstream of a data-dependent stage or a mix: each
        then holds its own lanes. Equal states merge to themselves.

        Raises:
            StateError: The states are of different steps, runs or pipelines.
        """
        listed = list(states)
        if not listed or not all(isinstance(state, State) for state in listed):
            raise StateError("merge takes a list of states. Read stored ones with State.from_dict.")
        first, carry = listed[0], dict[str, tuple[int, ...]]()
        for state in listed:
            differing = [n for n in _NUMBERS if getattr(state, n) != getattr(first, n)]
            differing += [
                n for n, own in state.carry if carry.setdefault(n, own) != own and not is_note(n)
            ]
            one_sided = dict(state.carry).keys() ^ dict(first.carry).keys()
            differing += [n for n in one_sided if not is_note(n) and not n.startswith("@")]
            if differing:
                raise StateError(
                    f"These states differ in {differing[0]!r}, so they are not of one step of one "
                    "run. Take every host's state after the same batch."
                )
        return replace(first, carry=tuple(sorted(carry.items())))

    def __repr__(self) -> str:
        if "_leaf" in vars(self) and "seed" not in vars(self):
            try:
                _ = self.seed
            except (TypeError, StateError):  # A tracer, a shape or a sharding.
                return f"State({vars(self)['_leaf']!r})"
        entries = {name: own for name, own in self.carry if not is_note(name)}
        choices = [name for name, own in entries.items() if is_choice(name) and len(own) == 1]
        chosen = {name[1:]: entries.pop(name)[0] for name in choices}
        shown = f"seed={self.seed}, epoch={self.epoch}, cursor={self.cursor}"
        shown += f", carry={entries}" if entries else ""
        shown += f", chosen={chosen}" if chosen else ""
        return f"State({shown})"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            held = vars(self)
            if "_leaf" not in held or name not in self.__dataclass_fields__:
                raise AttributeError(f"'State' object has no attribute {name!r}")
            held.update(vars(held["_decode"](held["_leaf"])))
            return held[name]


def is_note(name: str) -> bool:
    """Whether an entry of the carry only checks or counts. A state may lack such entries."""
    return name.startswith("~")


def is_choice(name: str) -> bool:
    """Whether an entry of the carry is a setting that `init` chose. No step changes it."""
    return name.startswith("=")


def choices_in(carry: Carry) -> Carry:
    return tuple(entry for entry in carry if is_choice(entry[0]))


def deferred(leaf: Any, decode: Callable[[Any], State]) -> State:
    """A state whose fields come from `decode(leaf)` when first read, as a pytree node needs."""
    state = object.__new__(State)
    vars(state).update(_leaf=leaf, _decode=decode)
    return state


def corrupt_state(why: str) -> StateError:
    return StateError(f"The state is corrupt: {why}. Resume from another checkpoint.")


def check_format(number: int) -> None:
    if number > FORMAT:
        raise StateError(
            f"The state has the newer format {number}, and this release of functional_loader "
            f"reads format {FORMAT}. Upgrade the package."
        )
    if number < 1:
        raise corrupt_state(f"there is no format {number}")


def _number(name: str, value: Any) -> int:
    # Checkpoint libraries hand integers back as NumPy scalars or as tensors of no dimensions.
    number = value.item() if getattr(value, "shape", None) == () else value
    if type(number) is not int or not 0 <= number < 2**64:
        raise corrupt_state(f"{name!r} is {value!r:.60}, not an integer from 0 to 2**64 - 1")
    return number


def _carry(data: Any) -> Carry:
    if isinstance(data, list):  # Pairs, for checkpoint libraries that would flatten a dict.
        data = _from_pairs(data)
    if not isinstance(data, Mapping):
        raise corrupt_state(f"'carry' is a {type(data).__name__}, not a dict")
    for name, numbers in data.items():
        if not isinstance(name, str) or not isinstance(numbers, list | tuple):
            raise corrupt_state(f"the carry's entry {name!r} is not a named list of integers")
    return tuple((name, tuple(_number(name, n) for n in data[name])) for name in sorted(data))


def _from_pairs(pairs: list[Any]) -> dict[Any, Any]:
    with contextlib.suppress(TypeError, ValueError):
        if len(entries := dict(pairs)) == len(pairs):
            return entries
    raise corrupt_state("'carry' is a list, but not of [name, integers] pairs with distinct names")

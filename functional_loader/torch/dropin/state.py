"""Where a dataset's `DataLoader` stands, and the form in which that is saved.

The saved form always has the same keys and no nested dict, because torch.distributed.checkpoint
loads only the keys that a new loader's state has. docs/formats.md defines it.
"""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from functional_loader._util.generators import state_from_json, state_to_json
from functional_loader.errors import StateError
from functional_loader.state import corrupt_state
from functional_loader.torch.dropin.reading import Mark
from functional_loader.torch.dropin.seeding import States, Streams

_FORMAT = 1


class Place(NamedTuple):
    """A place in one pass."""

    seed: int
    """torch's base seed, from which the workers' seeds and the batches' draws follow."""
    keeps_seed: bool
    """Whether the next pass has the same seed, as it does with persistent workers."""
    repeat: int
    """How many earlier passes had this seed."""
    marks: tuple[Mark, ...]
    """The sampler's place or, of an `IterableDataset`, that of each worker."""
    epochs: tuple[int | None, ...] = ()
    """The `epoch` attributes of the samplers when the pass began."""
    batches: int = 0
    digest: int = 0
    """A checksum of the indices so far."""
    turn: int = 0
    """The worker whose part of an `IterableDataset` gives the next batch."""
    finished: bool = False


class Saved(NamedTuple):
    """All that a state holds."""

    place: Place | None
    generators: States
    """The loader's streams, and the generators that it and its samplers hold."""
    parted: tuple[str, ...]
    epochs: tuple[int | None, ...]
    """The `epoch` attributes of the samplers when it was saved."""
    rank: int
    seeds: list[int]
    """What torch's global generator and the loader's own were seeded with."""
    layout: dict[str, Any]
    """What must be the same in the loader that resumes."""

    def finished(self) -> "Saved":
        """The state with the rest of its pass left out."""
        return self._replace(place=self.place and self.place._replace(finished=True))


@dataclass
class History:
    """The mutable part of a loader, which its iterators share."""

    streams: Streams = field(default_factory=Streams)
    place: Place | None = None
    """After the last batch handed out."""
    previous: Place | None = None
    """Before that batch, for a trainer that fetches one ahead."""
    loaded: Saved | None = None
    """A state that no iterator has gone on from yet."""


def to_dict(saved: Saved) -> dict[str, Any]:
    place, marks = saved.place, saved.place.marks if saved.place else ()
    data = saved._replace(generators=state_to_json(saved.generators))._asdict()
    if place:
        plain_marks = [[state_to_json(mark.generators), mark.since, mark.ended] for mark in marks]
        data["place"] = {**place._asdict(), "marks": plain_marks}
    return {
        "format": _FORMAT,
        "batches": place.batches if place else 0,
        "loader": json.dumps(data, sort_keys=True, separators=(",", ":")),
        "own": tuple(mark.own and tuple(pickle.loads(mark.own)) for mark in marks),
    }


def from_dict(state: Any) -> Saved:
    """The reverse of `to_dict`, which also takes its tuples as lists."""
    if not isinstance(state, Mapping) or not {"format", "loader", "own"} <= state.keys():
        raise StateError(
            "This is not the state_dict() of a dataset's DataLoader from functional_loader. The "
            "states of pipelines and of torchdata cannot be read: leave this one out, and begin "
            "a new epoch."
        )
    if state["format"] != _FORMAT:
        raise StateError(
            f"The state has format {state['format']!r:.20}, which needs a newer functional_loader."
        )
    try:
        return _read(json.loads(state["loader"]), state["own"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise corrupt_state(f"{type(error).__name__}: {error}") from error


def _read(data: dict[str, Any], own: Any) -> Saved:
    place = None
    if data["place"] is not None:
        marks = []
        for (generators, since, ended), states in zip(data["place"]["marks"], own, strict=True):
            pickled = None if states is None else pickle.dumps(states, 5)
            marks.append(Mark(state_from_json(generators), pickled, since, ended))
        place = Place(**data["place"])
        place = place._replace(marks=tuple(marks), epochs=tuple(place.epochs))
        counts = [place.seed, place.repeat, place.batches, place.digest, place.turn]
        counts += [mark.since for mark in marks]
        if not marks or not all(type(count) is int and 0 <= count < 2**63 for count in counts):
            raise ValueError("a count is not a whole number from 0")
    generators = state_from_json(data["generators"])
    if not {"random", "np.random", "torch"} <= generators.keys():
        raise ValueError("a global generator is missing")
    parted, epochs = tuple(data["parted"]), tuple(data["epochs"])
    return Saved(
        place, generators, parted, epochs, data["rank"], data["seeds"], dict(data["layout"])
    )

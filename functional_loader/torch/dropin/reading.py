"""Iterates a sampler or an `IterableDataset`, and finds a place in it again.

A place is a `Mark`: a point at which the generators were saved, and the steps since. A source with
`state_dict` and `load_state_dict`, or with an iterator that has them, gets a new point after each
step. For any other the point is the start, and a resume replays the steps.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple

from functional_loader._util.generators import Generator
from functional_loader.errors import StateMismatch
from functional_loader.torch.dropin.seeding import States, capture, restore


class Mark(NamedTuple):
    """A reader's place."""

    generators: States
    own: bytes | None = None
    """The states of the source and of its iterator. They are pickled, so later steps spare them."""
    since: int = 0
    ended: bool = False

    def later(self) -> "Mark":
        return Mark(self.generators, self.own, self.since + 1)


class Batching(NamedTuple):
    """How a source's items become steps."""

    size: int | None = None
    """The items in a list, or `None` if each is a step."""
    drop_last: bool = False
    collate: Callable[[Any], Any] | None = None


def is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class Reader:
    """One pass over a source. A step that raises counts as taken, as it does in torch.

    Args:
        source: What to iterate.
        batching: Makes its steps.
        generators: Those that the source may draw from.
        every: The steps between two calls of its `state_dict`, or 0 to rely on replay.
    """

    def __init__(
        self, source: Any, batching: Batching, generators: Mapping[str, Generator], every: int
    ) -> None:
        self._source, self._batching, self._generators = source, batching, generators
        self._every = every
        self._items: Iterator[Any] = iter(())
        self._is_exhausted = False
        self.mark = Mark({})

    def open(self, mark: Mark | None) -> None:
        """Calls `iter` on the source, at its start or at a mark's point. `replay` must follow."""
        if mark is None:
            self.mark = Mark(capture(self._generators))
            self._items = iter(self._source)
            return
        restore(self._generators, mark.generators)
        self.mark = Mark(mark.generators, mark.own)
        if mark.own is None:
            self._items = iter(() if mark.ended else self._source)
            return
        of_source, of_iterator = pickle.loads(mark.own)
        if of_source is not None:
            self._source.load_state_dict(of_source)
        items: Any = iter(self._source)
        if of_iterator is not None:
            items.load_state_dict(of_iterator)
        self._items = items

    def replay(self, mark: Mark, each: Callable[[Any], None] | None = None) -> None:
        """Goes from the mark's point to its place, and gives `each` the steps in between."""
        if mark.own is not None:
            restore(self._generators, mark.generators)  # Opening may have drawn.
        for taken in range(mark.since):
            try:
                step = next(self)
            except StopIteration:
                raise StateMismatch(
                    f"{type(self._source).__name__} ends after {taken} batches, but had given "
                    f"{mark.since} when the state was saved. Resume with the same data."
                ) from None
            except Exception:
                continue  # It has been raised before, and the program went on.
            if each:
                each(step)
        if mark.ended:
            next(self, None)  # Sources prepare their next epoch as they end.

    def __next__(self) -> Any:
        if self.mark.ended:
            raise StopIteration
        before, self.mark = self.mark, self.mark.later()
        try:
            step = self._read()
        except StopIteration:
            # Replaying a whole pass would be of no use: only its last draws matter.
            last = before if before.own is not None else Mark(capture(self._generators))
            self.mark = last._replace(ended=True)
            raise
        # A source that has reached its end may have reset itself, so its state is no place.
        if self._every and self.mark.since >= self._every and not self._is_exhausted:
            self.take_point()
        return step

    def _read(self) -> Any:
        size, drop_last, collate = self._batching
        if size is None:
            step = next(self._items)
        else:
            step = [] if self._is_exhausted else list(map(next, repeat(self._items, size)))
            self._is_exhausted = len(step) < size
            if not step or (drop_last and self._is_exhausted):
                raise StopIteration
        return collate(step) if collate else step

    def take_point(self) -> None:
        """Makes this place the mark's point, if the source can say where it is."""
        parts: Any = None if self._items is self._source else self._source, self._items
        if self._every and any(map(is_stateful, parts)):
            # torch never calls `state_dict`, so one that needs arguments must not stop a run.
            with suppress(Exception):
                states = [part.state_dict() if is_stateful(part) else None for part in parts]
                if any(state is not None for state in states):
                    self.mark = Mark(capture(self._generators), pickle.dumps(states, 5))
                return
        self._every = 0

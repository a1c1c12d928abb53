"""All that changes in a `DataLoader`: its place, and the rules for where the next epoch begins.

An iterator takes its place from the bookmark at its first batch, not when it is made: Lightning
makes iterators that it never uses, and calls `set_epoch` after `iter`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from functional_loader.pipeline.exchange import Exchange
from functional_loader.pipeline.program import Step
from functional_loader.state import State, damaged
from functional_loader.torch.epochs import Epochs, Place
from functional_loader.torch.ranks import exchange_for


class Bookmark:
    def __init__(self, epochs: Epochs, state: State) -> None:
        self.epochs = epochs
        self.place = self._start = Place(state)
        self.resumed = False
        """Whether a state was loaded, and no batch has been handed out since."""
        self.jumps = 0
        self._finished: int | None = None
        self._whole = state
        """The state that was given last. It has every lane, or lacks them on every rank."""
        self._exchange: Exchange | None = None

    @property
    def epoch(self) -> int:
        return self.epochs.number(self.place)

    def _post(self, state: State) -> Exchange | None:
        """Tells the other ranks of a state, if it holds only this rank's lanes."""
        # Not made with the bookmark, since the ranks may meet later.
        self._exchange = self._exchange or exchange_for(self.epochs.program)
        if self._exchange:
            self._exchange.post(state)
        return self._exchange

    def merged(self, state: State) -> State:
        exchange = None if state is self._whole else self._post(state)
        return exchange.merged(state) if exchange else state

    def save(self, place: Place) -> dict[str, Any]:
        data = self.merged(place.state).to_dict()
        # torch.distributed.checkpoint restores only the keys that a new loader's dicts have.
        data["carry"] = [list(entry) for entry in data["carry"].items()]
        return {**data, "steps": place.steps} if self.epochs.counted else data

    def load(self, saved: Any) -> None:
        place = self._place_of(saved) if isinstance(saved, State) else _read(saved)
        self.epochs.program.check(place.state)
        self._whole = place.state
        self.resume(place)

    def _place_of(self, state: State) -> Place:
        """A state has no count of steps. One from `reweigh` has not moved, and keeps this one's."""
        here = self.place.state
        is_here = (state.seed, state.epoch, state.cursor) == (here.seed, here.epoch, here.cursor)
        return Place(state, self.place.steps if is_here else 0)

    def resume(self, place: Place) -> None:
        self._jump(place)
        self.resumed = True
        if not self.epochs.is_start(place):
            self._start = Place(self.epochs.pipeline.init(place.state.seed))

    def set_epoch(self, epoch: int) -> None:
        self._finished = None
        if epoch == self.epoch or (self.epochs.endless and not self.epochs.counted):
            return
        if self.resumed and epoch < self.epoch:
            self._finished = epoch  # A trainer that saved on its last batch goes back to end it.
        else:
            self._jump(self.epochs.start(epoch, self.place))

    def _jump(self, place: Place) -> None:
        self.place = self._start = place
        self.resumed, self._finished = False, None
        self.jumps += 1
        self._post(place.state)

    def open(self, skipped: int | None) -> tuple[Place, int]:
        """Where an iterator begins, and the epoch that it is to give."""
        if self._finished is not None:
            epoch, self._finished = self._finished, None
            return self.place, epoch
        if self.resumed or (self.epochs.endless and skipped is None):
            return self.place, self.epoch
        if self.epochs.number(self._start) != self.epoch:
            self._start = self.epochs.start(self.epoch, self.place)
        state, steps = self._start
        if skipped:
            state, steps = self.epochs.pipeline.skip(state, skipped), steps + skipped
        return Place(state, steps), self.epoch

    def advance(self, place: Place, epoch: int) -> None:
        """Notes the place after a batch of `epoch`."""
        self.place, self.resumed = place, False
        self._post(place.state)
        if self.epochs.number(place) > epoch:
            self._start = place


class EpochIterator:
    """An iterator over one epoch. After an error, it tries the same batch again."""

    def __init__(self, bookmark: Bookmark, step: Callable[[State], tuple[Any, Step]]) -> None:
        self._bookmark, self._step = bookmark, step
        self._jumps: int | None = None
        self._ended = False

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        return self.take(None)

    def take(self, skipped: int | None) -> Any:
        """The next batch. If it is the first, `skipped` says how many of the epoch's precede it."""
        bookmark, epochs = self._bookmark, self._bookmark.epochs
        if self._jumps != bookmark.jumps and not self._ended:
            self._place, self._epoch = bookmark.open(skipped)
            self._jumps = bookmark.jumps
        if self._ended or epochs.number(self._place) > self._epoch:
            self._ended = True
            raise StopIteration
        batch, step = self._step(self._place.state)
        if step.epoch > self._epoch and not epochs.counted:
            # A new batch size, or `adopt`, has left this epoch without a batch.
            bookmark.advance(Place(epochs.program.next_epoch(self._place.state)), self._epoch)
            self._ended = True
            raise StopIteration
        self._place = Place(step.after, self._place.steps + 1)
        bookmark.advance(self._place, self._epoch)
        return batch


def _read(saved: Any) -> Place:
    if not isinstance(saved, Mapping):
        raise damaged(f"it is a {type(saved).__name__}, not the dict that state_dict() gives")
    data = dict(saved)
    steps = data.pop("steps", 0)
    if type(steps) is not int or steps < 0:
        raise damaged(f"'steps' is {steps!r:.60}, not a count")
    return Place(State.from_dict(data), steps)

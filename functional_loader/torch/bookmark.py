"""The mutable part of a `DataLoader`: its place, and the rules for where each iterator begins.

A *pass* is what one iterator hands out. It opens at the iterator's first batch and not in `iter`,
because Lightning makes iterators that it never uses, and calls `set_epoch` after `iter`.

| the previous pass | the next one begins |
|---|---|
| reached its epoch's end, or was left early | at the start of the next epoch |
| was a *look*: one batch and no more, as in `next(iter(loader))` | where the look began |
| was followed by `set_epoch` with its own epoch | where that pass began |

An endless pipeline goes on from its place. There, only the first pass after a jump can be a look.
Taking an epoch's only batch is a whole pass. So is taking the last batch of a resumed epoch in a
loop, which `call_sites.py` tells from a look.
Unless `set_epoch` says where passes begin, all ranks must leave a pass after as many batches.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from functional_loader.errors import PipelineError, StateMismatch
from functional_loader.pipeline import Exchange, Step
from functional_loader.state import State, corrupt_state
from functional_loader.torch.call_sites import CallSite, call_site, is_in_no_loop
from functional_loader.torch.epochs import Epochs, Place
from functional_loader.torch.ranks import Agreement, exchange_for

# How many looks in a row leave the place as it is. There must be a limit, or a loop that trains on
# `next(iter(loader))` would get one batch for ever. It is higher where moving on would give up the
# rest of a resumed epoch.
_LOOKS = 1
_LOOKS_IN_MID_EPOCH = 3


@dataclass(eq=False)
class Pass:
    """One iterator's progress through one epoch."""

    start: Place
    place: Place
    epoch: int
    looks_left: int
    interrupted: "Pass | None" = None
    """The pass whose loop this one was opened in, until this one takes a second batch."""
    taken: int = 0
    ended: bool = False
    """Whether the iterator has raised `StopIteration`."""
    dropped: bool = False
    """Whether the iterator has been garbage-collected."""
    calls: tuple[CallSite, CallSite] | None = None
    """Where the program made the iterator, and where it asked for the first batch."""
    repeat: bool = False
    """Whether `set_epoch` has asked for this pass's epoch again."""


class Bookmark:
    """A loader's place in its pipeline, which its iterators move and checkpoints hold."""

    def __init__(self, epochs: Epochs, state: State) -> None:
        self.epochs = epochs
        self._place = Place(state)
        self.previous = self._place
        """The place before the last batch, for a trainer that fetches one batch ahead."""
        self.jumps = 0
        """How often the place was set from outside. A running iterator follows each jump."""
        self.epochs_set = 0
        """The calls of `set_epoch` since the loader was made or a state was loaded."""
        self.is_read_ahead = False
        """Whether the caller has shown that it fetches one batch more than it has trained on."""
        self._pass: Pass | None = None
        """The pass that moved last, unless there has been a jump since."""
        self._resumed = False
        """Whether a state was loaded, and nothing but looks has followed."""
        self._empty_epoch: int | None = None
        """An epoch before the resumed one that `set_epoch` asked for. Its pass has no batches."""
        self._whole = state
        """The state that the caller gave last, which needs no other rank's lanes."""
        self._exchange: Exchange | None = None
        self._agreement = Agreement(epochs.program)

    def _last_pass(self) -> Pass | None:
        """The pass that decides the place. A look from inside a loop gives way to that loop."""
        last = self._pass
        if last and last.dropped and last.interrupted and not last.interrupted.dropped:
            return last.interrupted
        return last

    @property
    def place(self) -> Place:
        """The place after the last batch that was handed out."""
        last = self._last_pass()
        return last.place if last else self._place

    @property
    def epoch(self) -> int:
        last = self._last_pass()
        if last and self._is_look(last):
            return last.epoch
        return self.epochs.number(self.place)

    @property
    def is_opening(self) -> bool:
        """Whether the batch being loaded is the first of its pass."""
        return self._pass is not None and not self._pass.taken

    # Saving and loading

    def _post(self, state: State) -> Callable[[], State]:
        """Publishes this rank's lanes. Returns a function that merges them with the others'."""
        # It is made this late because the process group may be newer than the loader.
        self._exchange = self._exchange or exchange_for(self.epochs.program)
        return self._exchange.post(state) if self._exchange else lambda: state

    def merged(self, state: State) -> State:
        """`state` with the lanes of every rank."""
        if state is self._whole:
            return state
        merge = self._post(state)
        return merge()

    def trained(self) -> Place:
        """The place after the last batch that the caller has used, and not just fetched."""
        last = self._last_pass()
        holds_a_batch = self.is_read_ahead and last is not None and not last.ended
        return self.previous if holds_a_batch else self.place

    def save(self, place: Place) -> dict[str, Any]:
        data = self.merged(place.state).to_dict()
        # A list, because torch.distributed.checkpoint restores only the dict keys that a new
        # loader's state has, and the carry's keys vary.
        data["carry"] = [list(entry) for entry in data["carry"].items()]
        return {**data, "steps": place.steps} if self.epochs.counted else data

    def load(self, saved: Any) -> None:
        """Goes to a `State`, or to a dict from `save` or `State.to_dict`."""
        if isinstance(saved, State):
            # A state has no count of steps. One from `reweigh` has not moved, so the count stays.
            place = Place(saved, self.place.steps if self._is_at(saved) else 0)
        else:
            place = _read(saved)
        self.epochs.program.check(place.state)
        if self._exchange and not self._is_at(place.state):
            self._exchange.restart()
        # Not posted: a slower rank may still need this rank's earlier post for the same step.
        self._whole = place.state
        self.epochs_set = 0
        self.resume(place)

    def steer(self, state: State, change: Callable[[State], State], epochs: Epochs) -> None:
        """Stays at its place, with new weights or a new pipeline. A running pass goes on.

        `state` is `change` of the present one.
        """
        last = self._last_pass()
        if last and (last.taken < 2 or self.epochs.is_start(last.start)):
            # A look or `set_epoch` may go back there. One rank's lanes cannot take in added data,
            # so such a start stays as it is, and a step from it raises.
            with suppress(StateMismatch):
                last.start = last.start._replace(state=change(last.start.state))
        place = self.place._replace(state=state)
        if last:
            last.place = place
        self._place, self.epochs = place, epochs
        self._exchange = None  # A new one posts this step again, under a key of its own.
        self._post(state)

    def _is_at(self, state: State) -> bool:
        here = self.place.state
        return (state.seed, state.epoch, state.cursor) == (here.seed, here.epoch, here.cursor)

    def resume(self, place: Place) -> None:
        self._jump(place)
        self._resumed = True

    def _jump(self, place: Place) -> None:
        self._place = self.previous = place
        self._pass, self._resumed, self._empty_epoch = None, False, None
        self.jumps += 1

    # Epochs

    def set_epoch(self, epoch: int) -> None:
        self.epochs_set += 1
        self._empty_epoch = None
        last, current = self._last_pass(), self.epochs.number(self.place)
        if self.epochs.endless and not self.epochs.counted:
            if last and self.epochs_set > 1:
                last.looks_left = 0  # A pass between two calls was one of the caller's epochs.
            return
        is_again = last is not None and last.epoch == epoch
        if last and is_again and not last.ended and (current == epoch or last.taken < 2):
            # No jump, so that an iterator which has begun this epoch already can go on.
            last.repeat = last.taken < 2 or not self.epochs.endless
        elif epoch == current and not is_again:
            if last:
                last.looks_left, last.repeat = 0, False
        elif self._resumed and epoch < current:
            # A trainer that saved on an epoch's last batch returns to that epoch to finish it.
            self._empty_epoch = epoch
        elif self._resumed and last and last.repeat and not last.dropped and epoch > current:
            # Lightning has begun the resumed epoch and ended it, with its first batch still unused.
            raise _needs_data_module(f"The trainer is about to skip epoch {current}")
        else:
            self._jump(self.epochs.start(epoch, self.place))
            self._post(self.place.state)

    def _is_look(self, last: Pass) -> bool:
        if last.taken != 1 or last.ended or not last.looks_left:
            return False
        if self.epochs.number(last.place) == last.epoch:
            return True
        return self._resumed and last.calls is not None and is_in_no_loop(*last.calls)

    def _name_of(self, current: Pass) -> str | None:
        """What all ranks call a pass that begins where this one did, if they must agree on it."""
        if self.epochs_set and (self.epochs.counted or not self.epochs.endless):
            return None
        state = current.start.state
        return f"{self.jumps}/{state.seed}/{state.epoch}/{state.cursor}"

    def _move_on(self, last: Pass) -> None:
        name = self._name_of(last)
        if name and last.taken:
            is_whole = last.ended or self.epochs.number(last.place) > last.epoch
            self._agreement.move_on(name, None if is_whole else last.taken)

    def _looks_at(self, place: Place) -> int:
        loses_nothing = self.epochs.endless or self.epochs.is_start(place)
        return _LOOKS if loses_nothing else _LOOKS_IN_MID_EPOCH

    def _next_start(self, last: Pass | None) -> tuple[Place, int]:
        """Where the pass after `last` begins, and how many looks are allowed there."""
        if last is None:
            return self.place, self._looks_at(self.place)
        if last.repeat or not last.taken:
            return last.start, self._looks_at(last.start)
        if self._is_look(last):
            return last.start, last.looks_left - 1
        if not last.ended:
            self._move_on(last)
        self._resumed = False
        if self.epochs.endless:
            return last.place, 0
        looks = _LOOKS if last.taken > 1 or last.ended else 0
        if self.epochs.number(last.place) > last.epoch:
            return last.place, looks
        return self.epochs.start(last.epoch + 1, last.place), looks

    def open(self, skipped: int | None) -> Pass:
        """Begins a pass.

        Args:
            skipped: How many of the epoch's batches Accelerate's `skip_first_batches` has passed
                over. A loader that was resumed from a state is past them already.
        """
        last = self._last_pass()
        if self._empty_epoch is not None:
            epoch, self._empty_epoch = self._empty_epoch, None
            return Pass(self.place, self.place, epoch, 0)
        start, looks = self._next_start(last)
        epoch = self.epochs.number(start)
        if skipped is not None:
            looks = 0  # Accelerate takes just the batches that are left, even if that is one.
        if skipped is not None and not self._resumed:
            if not self.epochs.is_start(start):
                start = self.epochs.start(epoch, start)
            start = Place(self.epochs.pipeline.skip(start.state, skipped), start.steps + skipped)
        is_in_loop = last is not None and not last.ended and not last.dropped
        self._pass = Pass(start, start, epoch, looks, last if is_in_loop else None)
        self.previous = start
        return self._pass

    def advance(self, current: Pass, place: Place) -> None:
        """Records that `current` has handed out a batch, after which it is at `place`."""
        self.previous, current.place = current.place, place
        current.taken += 1
        current.repeat = False
        if current.taken > 1:
            self._resumed, current.interrupted = False, None
        self._pass = current
        self._post(place.state)
        name = self._name_of(current) if current.taken > 1 else None
        if name:
            self._agreement.stay(name, current.taken)

    def end(self, current: Pass) -> None:
        """Records that `current` has no more batches."""
        current.ended, current.repeat = True, False
        if current.taken:
            self._resumed = False
        self._move_on(current)


class EpochIterator:
    """An iterator over one epoch. After an error, it tries the same batch again."""

    def __init__(
        self, bookmark: Bookmark, step: Callable[[State], tuple[Any, Step]], managed: bool = False
    ) -> None:
        """`managed` says that an integration keeps the trainer's counts right by itself."""
        self._bookmark, self._step = bookmark, step
        self._pass: Pass | None = None
        self._made_at = call_site()
        self._jumps = bookmark.jumps
        self._awaits_first_epoch = not bookmark.epochs_set and not managed

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        return self.take(None)

    def take(self, skipped: int | None) -> Any:
        """The next batch. If it is the first, `skipped` says how many of the epoch's precede it."""
        bookmark, current = self._bookmark, self._pass
        if current is not None and current.ended:
            raise StopIteration
        if self._awaits_first_epoch and bookmark.epochs_set:
            self._awaits_first_epoch = False
            self._adapt_to_lightning()
        if current is None or self._jumps != bookmark.jumps:
            if current is not None:
                current.dropped = True
            current = self._pass = bookmark.open(skipped)
            current.calls = self._made_at, call_site()
            self._jumps = bookmark.jumps
        try:
            return self._next_batch(current)
        except StopIteration:
            bookmark.end(current)
            raise

    def _next_batch(self, current: Pass) -> Any:
        bookmark, epochs = self._bookmark, self._bookmark.epochs
        if epochs.number(current.place) > current.epoch:
            raise StopIteration
        batch, step = self._step(current.place.state)
        if step.epoch > current.epoch and not epochs.counted:
            # A new batch size, or `adopt`, has left this epoch without a batch.
            bookmark.advance(current, Place(epochs.next_epoch(current.place.state)))
            raise StopIteration
        bookmark.advance(current, Place(step.after, current.place.steps + 1))
        return batch

    def _adapt_to_lightning(self) -> None:
        """Called when an iterator that is older than the first `set_epoch` is used after it.

        That is Lightning's order of calls. It takes all epochs to be as long as the first, and
        from a loader without a `len` it fetches one batch ahead, beginning within `iter`.
        """
        bookmark, epochs = self._bookmark, self._bookmark.epochs
        if epochs.length(0) is None and self._pass is not None and self._pass.taken == 1:
            if self._jumps != bookmark.jumps:
                raise _needs_data_module(f"The trainer holds a batch of epoch {self._pass.epoch}")
            bookmark.is_read_ahead = True
        elif epochs.length(0) is not None and not epochs.regular and self._pass is None:
            raise PipelineError(
                "This DataLoader's epochs differ in their number of steps, and a trainer that "
                "asks for len once would cut the longer ones short. Give it steps_per_epoch=, or "
                "use functional_loader.lightning.DataModule. In a loop of your own, call "
                "set_epoch before iter."
            )

    def __del__(self) -> None:
        if self._pass is not None:
            self._pass.dropped = True


def _needs_data_module(what: str) -> PipelineError:
    return PipelineError(
        f"{what}: from an epoch's end, Lightning cannot resume a loader that has no len. In place "
        "of this DataLoader, use functional_loader.lightning.DataModule(pipeline, seed=seed)."
    )


def _read(saved: Any) -> Place:
    """The place in a dict from `state_dict` or `State.to_dict`."""
    if not isinstance(saved, Mapping):
        raise corrupt_state(f"it is a {type(saved).__name__}, not the dict that state_dict() gives")
    data = dict(saved)
    steps = data.pop("steps", 0)
    if type(steps) is not int or steps < 0:
        raise corrupt_state(f"'steps' is {steps!r:.60}, not a count")
    return Place(State.from_dict(data), steps)

"""Which results stay in memory: one rule for inline steps and for the scheduler.

A result lives exactly as long as something refers to its entry: a step or a task that needs it,
or its track, which holds what it last used and what it expects next. So memory is bounded by the
number of tracks, and no task runs twice while the stream moves forward.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from functional_loader.pipeline.core.plan import Ahead, Barren, Results, Summary, Task


class Entry:
    """A task and its result. `kept` holds the entries that must live as long as this one."""

    def __init__(self, task: Task, inputs: list["Entry"]) -> None:
        self.task, self.inputs = task, inputs
        self.started = self.done = self.looked_past = False
        self.kept: list[Entry] = []
        self.result: Any = None
        self.summary: Summary | None = None
        self.error: BaseException | None = None

    def finish(self, result: Any, summary: Any, error: BaseException | None = None) -> None:
        self.result, self.summary, self.error = result, summary, error
        self.inputs, self.done = [], True


class Expected(NamedTuple):
    current: Hashable
    entries: list[Entry]
    awaited: list[Entry]
    consulted: list[Entry]
    """What a further try at naming the entries will look at again."""


class ResultCache(Results):
    def __init__(self, ahead: int = 0) -> None:
        self._ahead = ahead
        self._entries: WeakValueDictionary[Hashable, Entry] = WeakValueDictionary()
        self._used: dict[str, list[Entry]] = {}
        self._latest: tuple[tuple[Task, ...], list[Entry]] = (), []
        self._consulted: dict[Hashable, Entry] = {}
        self._open: dict[str, Entry] = {}
        self._earlier: dict[Hashable, Entry] = {}
        self._barren: dict[Hashable, Barren] = {}
        self._barren_earlier: dict[Hashable, Barren] = {}
        self.expected: dict[str, Expected] = {}

    def forget(self) -> None:
        self._barren, self._barren_earlier = {}, self._barren
        # The last plan may have looked ahead into a window. Keep it for one more plan to claim.
        self._earlier, self._consulted = self._consulted, {}

    def passed(self, task: Task, barren: Barren) -> None:
        self._consulted.pop(task.key, None)
        self._barren[barren.first] = barren

    def barren(self, task: Task) -> Barren | None:
        return self._barren.get(task.key) or self._barren_earlier.get(task.key)

    def entry(self, task: Task) -> Entry:
        entry = self._entries.get(task.key)
        if entry is None:
            entry = self._entries[task.key] = Entry(task, self.claim(task.needs))
            if task.kept_with:
                self._entries[task.kept_with].kept.append(entry)
        return entry

    def claim(self, tasks: tuple[Task, ...]) -> list[Entry]:
        """The entries of `tasks`, which become what their tracks last used."""
        if not tasks:
            return []
        if tasks is not self._latest[0]:
            entries = [self.entry(task) for task in tasks]
            used: dict[str, list[Entry]] = {}
            for entry in entries:
                used.setdefault(entry.task.track, []).append(entry)
            self._used.update(used)
            self._latest = tasks, entries
        return self._latest[1]

    def summary(self, task: Task) -> Summary | None:
        entry = self._consulted[task.key] = self.entry(task)
        # A mix's part may go many steps before one of this host's rows claims its window.
        self._open[task.track] = entry
        if entry.error is not None:
            raise entry.error
        return entry.summary

    def expect(
        self, track: str, current: Hashable, following: Callable[[int], Ahead]
    ) -> list[Task]:
        if not self._ahead:
            return []
        known, window = self.expected.get(track), self._entries.get(current)
        if known and known.current == current:
            if not any(entry.done for entry in known.awaited):
                return [entry.task for entry in known.awaited]
        elif window and window.looked_past:
            return []  # A plan has looked further already, and that must not be undone.
        if window:
            window.looked_past = True
        tasks, awaited = following(self._ahead)
        entries = [self.entry(task) for task in (*tasks, *awaited)]
        consulted = list(self._consulted.values()) if awaited else []
        self.expected[track] = Expected(current, entries, entries[len(tasks) :], consulted)
        return list(awaited)

"""Which results stay in memory: one rule for inline steps and for the scheduler.

A result lives exactly as long as something refers to its entry: a step or a task that needs it,
or its track, which holds what it last used and what it expects next. So memory is bounded by the
number of tracks, and no task runs twice while the stream moves forward.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from functional_loader.pipeline.plan import Ahead, Barren, Results, Summary, Task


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


class ResultCache(Results):
    def __init__(self, ahead: int = 0) -> None:
        self._ahead = ahead
        self._entries: WeakValueDictionary[Hashable, Entry] = WeakValueDictionary()
        self._used: dict[str, list[Entry]] = {}
        self._latest: tuple[tuple[Task, ...], list[Entry]] = (), []
        # By track: what this plan has looked at, and what the last one did that looked there. A
        # plan may look ahead, and a mix's part may wait many steps before it gets that far.
        self._seen: defaultdict[str, dict[Hashable, Entry | Barren]] = defaultdict(dict)
        self._earlier: dict[str, dict[Hashable, Entry | Barren]] = {}
        self.expected: dict[str, Expected] = {}
        # What was expected until this plan. Its step may need those, and claims them only later.
        self._replaced: list[Entry] = []

    def forget(self) -> None:
        if self._seen or self._replaced:
            self._earlier.update(self._seen)
            self._seen.clear()
            self._replaced.clear()

    def passed(self, task: Task, barren: Barren) -> None:
        self._seen[task.track].pop(task.key, None)
        self._seen[task.track][barren.first] = barren

    def barren(self, task: Task) -> Barren | None:
        seen = self._seen[task.track]
        found = seen.get(task.key) or self._earlier.get(task.track, {}).get(task.key)
        if not isinstance(found, Barren):
            return None
        seen[task.key] = found
        return found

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
        entry = self._seen[task.track][task.key] = self.entry(task)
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
        self._replaced += known.entries if known else ()
        self.expected[track] = Expected(current, entries, entries[len(tasks) :])
        return list(awaited)

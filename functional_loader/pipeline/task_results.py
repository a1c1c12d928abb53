"""Decides which task results stay in memory, by one rule for inline steps and for the scheduler.

A result lives exactly as long as something refers to its entry. That is a step or a task that needs
it, or its track, which holds what it used last and what it expects next. So memory is bounded by
the number of tracks, and no task runs twice while the pipeline moves forward. When prefetched steps
are dropped, as after new weights or a switch, each track holds its results until it is past.

Fetches are optional, and can be large. One gets an entry only if all that are alive then fit in the
cache's room.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import replace
from itertools import chain, count
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

from functional_loader.pipeline.plan import Ahead, Barren, Fetch, Results, Summary, Task
from functional_loader.pipeline.readers import Block
from functional_loader.state import Carry

_serials = count()
_FEW_OUTPUTS, _LARGE_BYTES = 8, 2**20


class Entry:
    """A task and, once it has run, its result.

    Attributes:
        inputs: The entries of the tasks that it needs. They are released when it finishes.
        kept: Entries that must live as long as this one.
        serial: Rises with each new entry, so it puts a track's entries in their order.
        looked_past: Whether the tasks that follow it on its track have been prefetched.
    """

    def __init__(self, task: Task, inputs: list["Entry"]) -> None:
        self.task, self.inputs = task, inputs
        self.started = self.done = self.looked_past = False
        self.serial = next(_serials)
        self.kept: list[Entry] = []
        self.result: Any = None
        self.summary: Summary | None = None
        self.error: BaseException | None = None

    def finish(self, result: Any, summary: Any, error: BaseException | None = None) -> None:
        self.result, self.summary, self.error = result, summary, error
        self.inputs, self.done = [], True


def windows_among(entries: Iterable[Entry]) -> list[Entry]:
    """The entries that are worth holding in case of a jump."""
    return [entry for entry in entries if _is_worth_holding(entry)]


def _is_worth_holding(entry: Entry) -> bool:
    """Blocks and fetches take too much memory. So does a window of a few large, indexed samples.

    Such a window is used up by a step or two, so holding it would double the memory of each
    prefetched batch, and computing it again costs no more than that batch does.
    """
    task, summary = entry.task, entry.summary
    if task.is_portion or isinstance(task.args, Block | Fetch):
        return False
    if summary is None or task.pinned or task.needs:
        return True
    return summary.size > _FEW_OUTPUTS or summary.bytes < _LARGE_BYTES


class Expected(NamedTuple):
    """The tasks to prefetch on one track."""

    current: Hashable
    """Where the track stood when they were named."""
    entries: list[Entry]
    awaited: list[Entry]
    """Those among `entries` that must finish before further tasks can be named."""


class ResultCache(Results):
    """The entries of one caller's tasks. It runs nothing itself.

    Args:
        ahead: How many tasks to prefetch on each track.
        room: The bytes that the results of fetches may take in all.
    """

    def __init__(self, ahead: int = 0, room: int = 0) -> None:
        self._ahead, self._room = ahead, room
        # Without room no fetch is admitted, but plans may be shared with callers that have some.
        self.room = room or inf
        self._fetches: WeakSet[Entry] = WeakSet()
        self._begin(())

    def _begin(self, choices: Carry) -> None:
        self._choices = choices
        self._entries: WeakValueDictionary[Hashable, Entry] = WeakValueDictionary()
        # By track: the entries that the latest step or task to use that track needed.
        self._used: dict[str, list[Entry]] = {}
        # The latest argument and result of `claim`. Consecutive steps often need the same tasks.
        self._latest: tuple[tuple[Task, ...], list[Entry]] = (), []
        # By track: what the current plan has looked at, and what the previous plan on that track
        # did. A plan may look ahead, and a mix's part may wait many steps before it gets that far.
        self._seen: defaultdict[str, dict[Hashable, Entry | Barren]] = defaultdict(dict)
        self._earlier: dict[str, dict[Hashable, Entry | Barren]] = {}
        self.expected: dict[str, Expected] = {}
        # Prefetched entries that the current plan has replaced. Its step may yet claim them.
        self._replaced: list[Entry] = []
        # By track: the entries that were alive at the last jump, and that it has yet to pass.
        self._spare: dict[str, list[Entry]] = {}
        self._fetch_tracks: set[str] = set()
        self._newest: dict[str, int] = {}  # By track: the highest serial so far.
        # By their documents: the spare windows whose rows have the length from before a switch.
        self._to_repack: WeakValueDictionary[Hashable, Entry] = WeakValueDictionary()

    def jump(self, dropped: Iterable[Entry]) -> None:
        """Holds all that is alive until its track has passed it, since plans now start elsewhere.

        `dropped` has the entries of steps that will not be taken after all. Without them, windows
        would be computed twice, and a stream's reader would have to start its open parts again.
        """
        seen = [
            e for track in (*self._seen.values(), *self._earlier.values()) for e in track.values()
        ]
        waiting = [*dropped, *self._replaced, *(e for e in seen if isinstance(e, Entry))]
        waiting += chain(*self._used.values(), *(each.entries for each in self.expected.values()))
        for track, spare in self._spare.items():
            # Where other windows have been planned since, those for old weights would pile up.
            is_outdated = self._newest.get(track, -1) > max(entry.serial for entry in spare)
            for entry in spare:
                waiting += entry.kept if entry.task.keeps_needs and is_outdated else [entry]
        found: set[Entry] = set()
        while waiting:
            entry = waiting.pop()
            if entry not in found:
                found.add(entry)
                waiting += entry.inputs + entry.kept
        self._spare = {}
        self.expected.clear()
        for entry in found:
            entry.looked_past = False
            self._spare.setdefault(entry.task.track, []).append(entry)

    def switch(self, kept: Container[Any], repacked: Container[Any]) -> None:
        """After a `jump`: forgets all results but those of these members. See `Handover`."""
        spare, waiting = self._spare, set(self._to_repack.values())
        self._begin(self._choices)
        for entry in sorted(chain(*spare.values()), key=attrgetter("serial")):
            task = entry.task
            if entry.error is not None or not (entry.started or entry.done):
                continue
            if task.key[0] in kept and entry not in waiting:
                self._entries[task.key] = entry
            elif task.documents and (task.key[0] in kept or task.key[0] in repacked):
                self._to_repack[task.documents] = entry
            else:
                continue
            self._spare.setdefault(task.track, []).append(entry)

    def plan_with(self, choices: Carry) -> None:
        if choices is not self._choices and choices != self._choices:
            self._begin(choices)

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
        earlier = self._earlier.get(task.track, {})
        found = seen.get(task.key) or earlier.get(task.key)
        if not isinstance(found, Barren):
            return None
        seen[task.key] = found
        return found

    def entry(self, task: Task) -> Entry:
        """The task's entry. The caller must hold it, or it is forgotten."""
        entry = self._entries.get(task.key)
        if entry is None:
            if self._choices:
                task = replace(task, choices=self._choices)
            entry = self._entries[task.key] = self._new_entry(task)
            if type(task.args) is Fetch:
                self._fetches.add(entry)
            if task.kept_with:
                self._entries[task.kept_with].kept.append(entry)
        return entry

    def _new_entry(self, task: Task) -> Entry:
        earlier = self._to_repack.get(task.documents) if task.documents else None
        if earlier and earlier.error is None:
            entry = Entry(replace(task, reuses=earlier.task.key), [earlier])
            entry.serial, entry.kept = earlier.serial, list(earlier.kept)
            return entry
        entry = Entry(task, self.claim(task.needs))
        self._newest[task.track] = entry.serial
        if task.keeps_needs and self._ahead:
            entry.kept += windows_among(entry.inputs)
        return entry

    def claim(self, tasks: tuple[Task, ...]) -> list[Entry]:
        """The entries of `tasks`, which their tracks then hold in place of the previous ones.

        Fetches that do not fit are left out.
        """
        if not tasks:
            return []
        if tasks is not self._latest[0]:
            entries = self._admitted(tasks)
            used: dict[str, list[Entry]] = {}
            for entry in entries:
                used.setdefault(entry.task.track, []).append(entry)
            if self._fetches:
                self._release_fetches(tasks, used)
            self._used.update(used)
            for track in used.keys() & self._spare.keys():
                latest = max(entry.serial for entry in used[track])
                self._spare[track] = [e for e in self._spare[track] if e.serial > latest]
                if not self._spare[track]:
                    del self._spare[track]
            self._latest = tasks, entries
        return self._latest[1]

    def room_on(self, track: str) -> float:
        self._fetch_tracks.add(track)
        return self.room / len(self._fetch_tracks)

    def _admitted(self, tasks: Iterable[Task], track: str | None = None) -> list[Entry]:
        """The tasks' entries, without new fetches that do not fit.

        To prefetch for a `track`, they must fit in its own part of the room too.
        """
        entries, free = [], None
        for task in tasks:
            if type(task.args) is Fetch and task.key not in self._entries:
                free = self._free_room(track) if free is None else free
                if task.args.size >= free:
                    continue
                free -= task.args.size
            entries.append(self.entry(task))
        return entries

    def _free_room(self, track: str | None) -> float:
        alive = [entry.task for entry in self._fetches]
        free: float = self._room - sum(task.args.size for task in alive)
        if track is not None:
            own = sum(task.args.size for task in alive if task.track == track)
            free = min(free, self.room_on(track) - own)
        return free

    def _release_fetches(self, tasks: tuple[Task, ...], used: dict[str, list[Entry]]) -> None:
        """Lets go of the earlier fetches on these tasks' tracks, even if no new one was admitted.

        A track holds nothing after its epoch's end, since a concat may never return to it.
        """
        for task in tasks:
            if type(task.args) is Fetch:
                self._used.pop(task.track, None)
                self._spare.pop(task.track, None)
                if task.args.is_last:
                    used.pop(task.track, None)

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
        known = self.expected.get(track)
        window = self._entries.get(current)  # For blocks, `current` is no task's key.
        if known and known.current == current:
            if not any(entry.done for entry in known.awaited):
                return [entry.task for entry in known.awaited]  # Nothing new can be named yet.
        elif window and window.looked_past:
            return []  # A plan has moved past this window. Keep what it has prefetched.
        if window:
            window.looked_past = True
        tasks, awaited = following(self._ahead)
        entries = self._admitted(tasks, track)
        waited_for = [self.entry(task) for task in awaited]
        if known:
            self._replaced += known.entries
        self.expected[track] = Expected(current, entries + waited_for, waited_for)
        return list(awaited)

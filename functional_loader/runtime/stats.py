"""What a loader counts as it runs, and the plain data that it makes of that."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from functional_loader._util.text import table
from functional_loader.pipeline import Tally


class Stats(dict[str, float]):
    """A flat dict of numbers that prints as a table."""

    def __repr__(self) -> str:
        return table(((name, _readable(name, value)) for name, value in self.items()), "<>")


def _readable(name: str, value: float) -> str:
    if name.endswith("_share"):
        return f"{value:.1%}"
    if name.endswith("_bytes"):
        return f"{value / 1e6:,.1f} MB"
    if name.endswith("seconds"):
        return f"{value:,.2f} s" if value >= 1 or not value else f"{value * 1e3:.3g} ms"
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


@dataclass
class _Measurements:
    """One `profile` stage's. Each is the mean over `iters` items."""

    label: str
    iters: int
    count: int = 0
    total: float = 0.0
    last: float = 0.0
    most: float = 0.0
    open: list[float] = field(default_factory=list)

    def add(self, seconds: list[float]) -> None:
        items, iters = self.open + seconds, self.iters
        whole = len(items) - len(items) % iters
        means = items
        if iters > 1:
            means = [sum(items[n : n + iters]) / iters for n in range(0, whole, iters)]
        self.open = items[whole:]
        if means:
            self.count += len(means)
            self.total += sum(means)
            self.last, self.most = means[-1], max(self.most, *means)


class Meter:
    """Adds up a loader's counts and times, and the measurements of its `profile` stages."""

    def __init__(self, timers: Mapping[str, tuple[str, int]]) -> None:
        self.steps = self.samples = self.restarts = 0
        self.waited = self.busy = self.began = self.ended = 0.0
        self.tally = Tally()
        self._profiles: dict[str, _Measurements] = {}
        self.follow(timers)

    def follow(self, timers: Mapping[str, tuple[str, int]]) -> None:
        """Measures these `profile` stages from now on. A known label goes on counting."""
        known = {(each.label, each.iters): each for each in self._profiles.values()}
        labels = {at: label for at, (label, _) in timers.items()}
        shared = Counter(labels.values())
        self._profiles = {}
        for number, (at, (_, items)) in enumerate(timers.items()):
            label = labels[at] or str(number)
            label += f".{number}" if labels[at] and shared[label] > 1 else ""
            self._profiles[at] = known.get((label, items)) or _Measurements(label, items)

    def add(self, busy: float, tally: Tally | None) -> None:
        self.busy += busy
        if tally is None:
            return
        self.tally.counts.update(tally.counts)
        self.tally.findings += tally.findings
        for at, seconds in tally.profiles.items():
            if at in self._profiles:  # Otherwise it was measured before a switch.
                self._profiles[at].add(seconds)

    def stats(self, workers: int, buffer_bytes: int) -> Stats:
        seconds = self.ended - self.began
        per_second = 1 / seconds if seconds > 0 else 0.0
        stats = Stats(
            steps=self.steps,
            samples=self.samples,
            seconds=seconds,
            samples_per_second=self.samples * per_second,
            wait_share=min(self.waited * per_second, 1.0),
            workers=workers,
            worker_busy_share=min(self.busy * per_second / workers, 1.0) if workers else 0.0,
            buffer_bytes=buffer_bytes,
            restarts=self.restarts,
            replaced=self.tally.counts["replaced"],
            skipped=self.tally.counts["skipped"],
        )
        for each in self._profiles.values():
            stats[f"profile/{each.label}/measurements"] = each.count
            stats[f"profile/{each.label}/mean_seconds"] = each.total / max(each.count, 1)
            stats[f"profile/{each.label}/last_seconds"] = each.last
            stats[f"profile/{each.label}/max_seconds"] = each.most
        return stats

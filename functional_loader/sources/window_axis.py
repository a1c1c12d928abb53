"""Where windows lie along one axis. `TimeWindows` has one such axis, and `Patches` has several.

An axis holds episodes: runs of rows that no window may cross. A gap in a time coordinate cuts an
episode into segments, which no window crosses either. Windows are numbered in the order of their
own rows, and everything here is arithmetic whose memory grows only with the number of segments.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import arguments, hashing
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.storage.file_source import RecordLayout

NO_GAPS = np.zeros(0, np.int64)


class Spacing(NamedTuple):
    """Which rows of a segment are the own rows of windows.

    Attributes:
        before: The rows that the segment must have before a window's own row.
        after: The rows that it must have after that row.
        stride: The distance from one own row to the next.
        at_least: The windows that a segment has even if it is too short, unless it is empty.
    """

    before: int
    after: int
    stride: int
    at_least: int = 0


class WindowAxis:
    """The windows within some episodes.

    Attributes:
        firsts: Each episode's first row, in ascending order.
        stops: The row after each episode's last.
        gaps: The rows that follow a gap in time.
    """

    def __init__(self, firsts: Any, stops: Any, spacing: Spacing, gaps: Array = NO_GAPS) -> None:
        self.firsts, self.stops = np.asarray(firsts, np.int64), np.asarray(stops, np.int64)
        self.spacing, self.gaps = spacing, gaps
        episodes = (self.firsts.searchsorted(gaps) - 1).clip(0)
        cuts = gaps[(self.firsts[episodes] < gaps) & (gaps < self.stops[episodes])]
        self._firsts = np.sort(np.concatenate([self.firsts, cuts]))
        self._stops = np.sort(np.concatenate([self.stops, cuts]))
        lengths = self._stops - self._firsts
        counts = _divide_up(lengths - spacing.before - spacing.after, spacing.stride)
        self._layout = RecordLayout(np.maximum(counts, spacing.at_least * (lengths > 0)))

    def __len__(self) -> int:
        return len(self._layout)

    def places(self, indices: Sequence[int] | Array) -> tuple[Array, Array, Array]:
        """Each of these windows' own row, its segment's first row, and its segment's stop."""
        segment, place = self._layout.locate_all(indices)
        first = self._firsts[segment]
        own = first + self.spacing.before + place * self.spacing.stride
        return own, first, self._stops[segment]

    def count_before(self, rows: Array) -> Array:
        """How many windows have an own row that comes before each of these rows."""
        segment = (self._firsts.searchsorted(rows, "right") - 1).clip(0)
        within = _divide_up(rows - self._firsts[segment] - self.spacing.before, self.spacing.stride)
        counts: Array = self._layout.bounds[segment] + within.clip(0, self._layout.counts[segment])
        return counts

    def count_short(self) -> int:
        """The number of episodes that have rows but no window."""
        has_none = self.count_before(self.firsts) == self.count_before(self.stops)
        return int(np.count_nonzero(has_none & (self.stops > self.firsts)))

    def segments(self) -> Array:
        """The first row and the stop of each segment that has rows."""
        return np.stack([self._firsts, self._stops], axis=1)[self._stops > self._firsts]

    def only(self, episodes: Array) -> "WindowAxis":
        """The windows of these episodes alone."""
        return WindowAxis(self.firsts[episodes], self.stops[episodes], self.spacing, self.gaps)

    def share(self, low: float, high: float) -> "WindowAxis":
        """The windows within this share of each episode, where 0 is its start and 1 its end."""
        lengths = self.stops - self.firsts
        firsts, stops = (self.firsts + np.rint(lengths * at).astype(np.int64) for at in (low, high))
        return WindowAxis(firsts, stops, self.spacing, self.gaps)


def _divide_up(numbers: Array, divisor: int) -> Array:
    return -(-numbers // divisor)


def split_into(fractions: Any, part_between: Callable[[float, float], Any]) -> Any:
    """A tuple or a dict, as `fractions` is, of `part_between(low, high)` for consecutive shares."""
    if isinstance(fractions, Mapping):
        return dict(zip(fractions, split_into(list(fractions.values()), part_between), strict=True))
    if not isinstance(fractions, Sequence | np.ndarray):
        raise arguments.refusal("split's fractions", fractions, "a list or a dict of numbers")
    shares = [arguments.amount("Each of split's fractions", share) for share in fractions]
    if abs(sum(shares) - 1) > 1e-6:
        raise PipelineError(f"split's fractions must add up to 1, not to {sum(shares):g}.")
    edges = [0.0, *itertools.accumulate(shares[:-1]), 1.0]
    return tuple(itertools.starmap(part_between, itertools.pairwise(edges)))


def dealt(count: int, low: float, high: float, key: int, what: str) -> Array:
    """The episodes or volumes, of `count`, that fall to this share in the order drawn by `key`."""
    key = arguments.integer("split's key", key, 0)
    order = sorted(range(count), key=lambda number: hashing.digest("split", key, number))
    chosen = order[round(low * count) : round(high * count)]
    if not chosen:
        raise PipelineError(
            f"A share of {high - low:g} of {count} {what}s is none of them. Make it larger, or "
            f"cut every {what} by passing along=."
        )
    return np.sort(chosen)


def time_coordinate(data: Any, dim: Any) -> Array | None:
    """The coordinate of an xarray variable's dimension, if it has one that holds times."""
    if dim not in getattr(data, "coords", ()):
        return None
    coordinate = data.coords[dim]
    values: Array = coordinate.values
    if values.dtype == object:  # Dates in a climate model's calendar.
        return values if len(values) and hasattr(values[0], "calendar") else None
    attributes = coordinate.attrs
    is_named = str(dim).lower() == "time" or attributes.get("axis") == "T"
    is_counted = is_named or " since " in str(attributes.get("units"))
    is_time = values.dtype.kind in "mM" or (is_counted and values.dtype.kind in "iuf")
    return values if is_time else None


def gaps_in(times: Array | None, firsts: Array, gaps: str, name: Any) -> Array:
    """The rows at which windows must be cut, by the argument `gaps`.

    A gap is a step in time, within an episode, that goes backwards or is over one and a half times
    the median step. So months of unequal length have none, and a single missing step is one.

    Args:
        times: Each row's time, if that is known.
        firsts: Each episode's first row.
        name: What an error calls the times.
    """
    arguments.one_of("gaps", gaps, "error", "split", "ignore")
    if times is None and gaps == "split":
        raise PipelineError(
            'gaps="split" needs a time coordinate of xarray, a DatetimeIndex, or a table with '
            "one column of dates. Otherwise, mark the gaps with episodes=."
        )
    if times is None or gaps == "ignore":
        return NO_GAPS
    steps = _steps(times)
    steps[firsts[(firsts > 0) & (firsts < len(times))] - 1] = 0
    moves = np.sort(steps[np.isfinite(steps) & (steps != 0)])
    if not len(moves):
        return NO_GAPS
    if moves[len(moves) // 2] < 0:  # The times descend.
        steps, moves = -steps, -moves[::-1]
    forward = moves[moves > 0]
    usual = forward[(len(forward) - 1) // 2]
    rows = 1 + np.flatnonzero(~((steps >= 0) & (steps <= 1.5 * usual)))
    if len(rows) and gaps == "error":
        raise PipelineError(
            f"The times in {name!r} have {len(rows):,} gap(s), the first from {times[rows[0] - 1]} "
            f"to {times[rows[0]]} at row {rows[0]:,}, and a window across one would join distant "
            'times. Pass gaps="split" to leave those windows out, or gaps="ignore" to keep them. '
            "If separate series follow one another, give TimeWindows their episodes=."
        )
    return rows


def _steps(times: Array) -> Array:
    """The differences of neighbouring times as floats, in any unit. NaN beside a missing time."""
    if times.dtype == object:
        pairs = itertools.pairwise(times)
        steps = np.array([None if a is None or b is None else b - a for a, b in pairs], "m8[us]")
    else:
        steps = np.diff(times.astype(np.int64) if times.dtype.kind == "u" else times)
    is_missing = np.isnat(steps) if steps.dtype.kind == "m" else False
    return np.where(is_missing, np.nan, steps.astype(np.float64))

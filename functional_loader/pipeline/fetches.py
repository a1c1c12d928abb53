"""Plans the tasks that fetch runs of uncompressed records from an object store.

A request costs as much as many records, so where an order reads neighbours at about the same time
(file order, or a block shuffle), a *fetch* gets their stored bytes together. Steps share its result
as they share a decoded block. A fetch is never required: a record that none holds is requested
when it is read. So `ResultCache` may decline one for lack of memory, and how the records are
divided among fetches changes no batch.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from functional_loader._util.hashing import Key
from functional_loader.order.orders import Lanes, Order, Ranges
from functional_loader.pipeline.load import log
from functional_loader.pipeline.plan import Ahead, Fetch, Results, Task
from functional_loader.pipeline.readers import Run

_MOST_BYTES = 2**26
"""In one fetch. Its requests are concurrent, so a worker waits as long as for a single one."""
_MOST_RECORDS, _MOST_BLOCKS = 2**14, 2**8
"""In one stretch. More would save few requests, and would slow the planning or the first batch."""
_FEWEST_RECORDS = 32
"""In an epoch's first stretch, unless memory is short. Later ones double up to the full size."""
_STRETCHES_AHEAD, _STRETCHES_KEPT = 4, 32
_LEAST_HELD = 1 / 8
"""Of a group. With less in memory, fetches save too few requests."""
_MOST_WASTED = 2**17
"""For each record that is read, the bytes of unread records that cost less than a request."""


class FetchPlanner:
    """Names the fetches for the positions of one order.

    It cuts the positions into *stretches* of about one fetch's bytes, and asks the order which
    records each stretch needs at hand. Under a block shuffle, many stretches need the same ones.

    Args:
        runs_in: Gives the runs that a range of the order's records consists of.
        bytes_each: The mean stored size of a record.
        block: The mean number of records in a block.
    """

    def __init__(
        self,
        order: Order,
        runs_in: Callable[[int, int], Iterator[Run]],
        bytes_each: float,
        block: float,
        track: str,
    ) -> None:
        self._order, self._runs_in, self.track = order, runs_in, track
        self._bytes_each, self._block = bytes_each, block
        # The latest stretches that were planned, each with the fetch of each of its runs.
        self._planned: dict[tuple[Key, Lanes, int, range], dict[Run, Task[Fetch]]] = {}
        self._lock, self._has_warned = threading.Lock(), False
        self._density = order.density
        # How many consecutive positions a block shuffle mixes. Only such an order has layouts.
        self._group = min(order.reach, order.length) if order.layouts() else 0

    def pays(self, share: float) -> bool:
        """Whether fetches beat a request a record, for a host that reads this share of the rows."""
        if self._order.shuffled and self._block < 2:
            return False
        used = self._density * share
        return self._bytes_each * (1 - used) <= _MOST_WASTED * used

    def fits(self, room: float, of_lanes: float) -> bool:
        """Whether `room` holds a useful part of a group, for a host with this share of the lanes.

        It warns once unless that is two groups, since the steps under way may need both.
        """
        needed = self._group / self._density * of_lanes * self._bytes_each
        if 2 * needed > room and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A shuffle mixes about %.0f MB of remote records at a time, but only %.0f MB may "
                "be fetched ahead, so some are requested one by one. That is slower. Use fewer "
                "blocks=, or a Loader with a memory_limit of at least %.0f MB.",
                *(needed / 1e6, room / 1e6, 12 * needed / 1e6),
            )
        return needed * _LEAST_HELD <= room

    def needs(
        self, key: Key, next_key: Key, start: int, stop: int, lanes: Lanes, results: Results
    ) -> tuple[Task, ...]:
        """The fetches for positions `start` to `stop`. It asks `results` to prefetch the next."""
        order = self._order
        size = _power_of_two(min(results.room_on(self.track) / 4, _MOST_BYTES))
        current = self._stretch(stop - 1, size)

        def following(_: int) -> Ahead:
            # From the start of one group, this reaches into the next, and no further.
            ahead = max(_STRETCHES_AHEAD * len(current), self._group - 2 * len(current))
            end = current.stop + ahead
            tasks = self._tasks(key, current.stop, end, lanes, size)
            if end > order.length and results.further_epochs:
                tasks += self._tasks(next_key, 0, end - order.length, lanes, size)
            return Ahead(tasks)

        tasks = self._tasks(key, start, stop, lanes, size)
        results.expect(self.track, (key, current), following)
        if stop >= order.length:
            return tuple(replace(task, args=task.args._replace(is_last=True)) for task in tasks)
        return tasks

    def _stretch(self, position: int, size: int) -> range:
        """The positions around this one that are planned together, for fetches of `size` bytes."""
        count = min(size / self._bytes_each * self._density, _MOST_RECORDS)
        if self._group:
            count = max(min(count, _MOST_BLOCKS * self._block), self._group / 8)
        length = min(_power_of_two(count), _power_of_two(max(position, _FEWEST_RECORDS)))
        start = position - position % length
        return range(start, start + length)

    def _tasks(self, key: Key, start: int, stop: int, lanes: Lanes, size: int) -> tuple[Task, ...]:
        """The fetches of the stretches that hold these positions."""
        tasks: dict[Task, None] = {}
        with self._lock:
            while start < min(stop, self._order.length):
                stretch = self._stretch(start, size)
                name = key, lanes, size, stretch
                if name not in self._planned:
                    self._planned[name] = self._plan(*name)
                    if len(self._planned) > _STRETCHES_KEPT:
                        del self._planned[next(iter(self._planned))]
                tasks.update(dict.fromkeys(self._planned[name].values()))
                start = stretch.stop
        return tuple(tasks)

    def _plan(self, key: Key, lanes: Lanes, size: int, stretch: range) -> dict[Run, Task[Fetch]]:
        """The fetch of each of a stretch's runs. One that an earlier stretch has keeps its own."""
        known: dict[Run, Task[Fetch]] = {}
        for (own_key, *_), planned in self._planned.items():
            if own_key == key:
                known |= planned
        stop = min(stretch.stop, self._order.length)
        runs = self._cut(self._order.neighbourhood(key, stretch.start, stop, lanes), size)
        new = [run for run in runs if run not in known]
        for bundle in _bundles(new, runs, size):
            reader = bundle[0].reader
            ranges = tuple((run.start, run.stop) for run in bundle)
            fetch = Fetch(ranges, sum(runs[run] for run in bundle))
            known |= dict.fromkeys(bundle, Task((reader.id, "fetch", ranges), self.track, 0, fetch))
        return {run: known[run] for run in runs}

    def _cut(self, ranges: Ranges, size: int) -> dict[Run, int]:
        """These records as runs of about `size` bytes at most, each with its bytes."""
        runs = {}
        for records in ranges:
            for reader, start, stop in self._runs_in(*records):
                count = min(-(-reader.stored_bytes(start, stop) // size), stop - start)
                for number in range(count):
                    first = start + (stop - start) * number // count
                    last = start + (stop - start) * (number + 1) // count
                    runs[Run(reader, first, last)] = reader.stored_bytes(first, last)
        return runs


def _bundles(runs: list[Run], sizes: dict[Run, int], size: int) -> Iterator[list[Run]]:
    """Divides runs among fetches of one source each, so that short ones are fetched concurrently.

    They are sorted, so data that is a single group has the same fetches in every epoch.
    """
    bundle: list[Run] = []
    filled = 0
    for run in sorted(runs, key=lambda run: (run.reader.id, sizes[run], run.start)):
        if bundle and (run.reader is not bundle[0].reader or filled + sizes[run] > size):
            yield bundle
            bundle, filled = [], 0
        bundle.append(run)
        filled += sizes[run]
    if bundle:
        yield bundle


def _power_of_two(number: float) -> int:
    """The greatest that is at most `number`, or 1."""
    return 1 << max(int(number).bit_length() - 1, 0)

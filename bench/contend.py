"""Runs one contender in this process, and prints what it measured as a line of JSON."""

import contextlib
import importlib
import json
import sys
import time

from bench.contenders import CORES, stolen_seconds

_SLICE, _STOLEN = 0.5, 0.05


def main() -> None:
    name, number, data, launched, warm_up, seconds = json.loads(sys.argv[1])
    workload = importlib.import_module(f"bench.workloads.{name}")
    batches = iter(workload.CONTENDERS[number].batches(data))
    workload.consume(next(batches))
    first = time.monotonic() - launched

    # Long enough to drain whatever was prefetched while the first batch was on its way.
    until = time.monotonic() + warm_up
    while time.monotonic() < until:
        workload.consume(next(batches))

    # A virtual machine's host may take its cores away. Such slices say nothing about a loader.
    before = _counters(workload)
    wanted, slices = round(seconds / _SLICE) or 1, []
    while sum(each[0] <= _STOLEN for each in slices) < wanted and len(slices) < 3 * wanted:
        slices.append(_slice(workload.consume, batches))
    items = sum(each[3] for each in slices)
    costs = {name: (count - before[name]) / items for name, count in _counters(workload).items()}
    stolen, elapsed, useful, total = map(
        sum, zip(*sorted(slices, key=lambda s: s[0])[:wanted], strict=True)
    )

    result = {"rate": useful / elapsed, "first": first, "padding": 1 - useful / total}
    result["stolen"] = stolen / wanted
    result |= {f"{name} each": cost for name, cost in costs.items()}
    print(json.dumps({**result, "memory": _memory_of_the_tree()}), flush=True)


def _counters(workload) -> dict[str, float]:
    """What the workload counts, if anything, and then the CPU time of all our processes too."""
    if not hasattr(workload, "counters"):
        return {}
    import psutil

    seconds = 0.0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])  # With its children that have ended.
    return {"CPU µs": seconds * 1e6, **workload.counters()}


def _slice(consume, batches) -> tuple[float, float, int, int]:
    """The share of the cores that was stolen, the seconds, the useful items, and all items."""
    useful = total = 0
    stolen, started = stolen_seconds(), time.monotonic()
    while (elapsed := time.monotonic() - started) < _SLICE:
        counts = consume(next(batches))
        useful, total = useful + counts[0], total + counts[1]
    return (stolen_seconds() - stolen) / elapsed / CORES, elapsed, useful, total


def _memory_of_the_tree() -> int:
    import psutil

    sizes = []
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # A zombie counts as none.
            sizes.append(process.memory_full_info())
    return sum(getattr(size, "pss", size.uss) for size in sizes)


if __name__ == "__main__":
    main()

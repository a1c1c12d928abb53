"""Runs one contender in this process, and prints what it measured as a line of JSON."""

import importlib
import json
import sys
import time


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

    useful = total = 0
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        counts = workload.consume(next(batches))
        useful, total = useful + counts[0], total + counts[1]

    result = {"rate": useful / elapsed, "first": first, "padding": 1 - useful / total}
    print(json.dumps({**result, "memory": _memory_of_the_tree()}), flush=True)


def _memory_of_the_tree() -> int:
    import psutil

    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sizes = [each.memory_full_info() for each in tree if each.status() != psutil.STATUS_ZOMBIE]
    return sum(getattr(size, "pss", size.uss) for size in sizes)


if __name__ == "__main__":
    main()

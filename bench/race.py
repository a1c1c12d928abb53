"""Runs a workload's contenders in turn, round after round, each in processes of its own."""

import importlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bench.contenders import Contender

_LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
_WARM_UP = 1.0
_ROUNDS_FOR_ALL = 3


def race(name: str, data: dict[str, str], rounds: int, seconds: float, only: str) -> list[Any]:
    """For each contender: its name and role, and each figure's median, least and greatest."""
    workload = importlib.import_module(f"bench.workloads.{name}")
    contenders = workload.CONTENDERS
    chosen = [n for n, each in enumerate(contenders) if not n or only in each.name]
    times = getattr(workload, "WARM_UP", _WARM_UP), seconds
    runs: dict[int, list[dict[str, float]]] = {number: [] for number in chosen}
    for done in tqdm(range(rounds), name, leave=False, disable=None):
        if done == _ROUNDS_FOR_ALL:
            chosen = _without_slow_peers(contenders, runs)
        for number in chosen:
            for key in getattr(workload, "FILES", ()):
                _bring_into_the_page_cache(data[key])
            runs[number].append(_run(name, number, contenders[number], data, times))
    return [
        {"name": contenders[number].name, "role": contenders[number].role}
        | {figure: spread([run[figure] for run in own]) for figure in own[0]}
        for number, own in runs.items()
    ]


def _without_slow_peers(contenders: list[Contender], runs: dict[int, Any]) -> list[int]:
    """Leaves out each peer whose fastest run was slower than every run of another peer."""
    peers = [number for number in runs if contenders[number].role == "peer"]
    rates = {number: [run["rate"] for run in runs[number]] for number in peers}
    to_beat = max(map(min, rates.values()), default=0)
    return [number for number in runs if number not in peers or max(rates[number]) >= to_beat]


def _bring_into_the_page_cache(location: str) -> None:
    """Some systems evict idle pages within a minute."""
    for path in [Path(location), *Path(location).rglob("*")][:5000]:
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass


def spread(values: list[float]) -> list[float]:
    return [statistics.median(values), min(values), max(values)]


def _run(name: str, number: int, who: Contender, data: Any, times: Any) -> dict[str, float]:
    order = json.dumps([name, number, data, time.monotonic(), *times])
    command = [*(_LOOPBACK_ONLY if who.isolated else []), sys.executable, "-m", "bench.contend"]
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[1]
    copies = [subprocess.Popen([*command, order], cwd=root, **pipes) for _ in range(who.copies)]
    results = []
    for copy in copies:
        output, errors = copy.communicate()
        lines = [line for line in output.splitlines() if line.startswith('{"rate"')]
        if not lines:
            raise RuntimeError(f"{who.name} failed on {name}:\n{errors}")
        results.append(json.loads(lines[0]))
    return {**results[0], "rate": sum(result["rate"] for result in results)}

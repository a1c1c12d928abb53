"""What it costs to import the package, to resume, and to open files."""

import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import tracemalloc
from pathlib import Path

import functional_loader as fl
from bench.data import add
from functional_loader.sources import JsonLines, Tar


def imports(rounds=15):
    timed = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    seconds = {"numpy": [], "functional_loader": []}
    for name in list(seconds) * rounds:
        seconds[name].append(
            float(subprocess.check_output([sys.executable, "-c", timed.format(name)]))
        )
    return {f"import {name}": {"ms": 1e3 * statistics.median(s)} for name, s in seconds.items()}


def resumes(rounds=15):
    """From a saved state to its batch, on a pipeline that has not stepped yet."""
    seconds = {0: [], 10**9: []}
    for step in list(seconds) * rounds:
        pipeline = fl.source(range(10**12)).shuffle().batch(256)
        saved = pipeline.skip(pipeline.init(), step).to_dict()
        started = time.perf_counter()
        pipeline.step(fl.State.from_dict(saved))
        seconds[step].append(time.perf_counter() - started)
    return {f"resume at step {n:,}": {"ms": 1e3 * statistics.median(s)} for n, s in seconds.items()}


def write_lines(path, count):
    path.write_text("".join(f'{{"id": {n}, "text": "{"word " * 20}"}}\n' for n in range(count)))


def write_tar(path, count):
    with tarfile.open(path, "w") as archive:
        for number in range(count):
            add(archive, f"{number}.txt", b"word " * 20)


def opening(reader, path, folder):
    """Memory is traced in an opening of its own, since tracing slows it."""
    figures = {}
    for figure in "ms", "peak MB":
        os.environ["FUNCTIONAL_LOADER_CACHE"] = str(folder / figure)
        for case in "", "again, ":
            if figure == "peak MB":
                tracemalloc.start()
            started = time.perf_counter()
            reader(path)
            seconds, peak = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            figures[case + figure] = 1e3 * seconds if figure == "ms" else peak / 1e6
    return figures


def run():
    figures, cache = imports() | resumes(), os.environ["FUNCTIONAL_LOADER_CACHE"]
    with tempfile.TemporaryDirectory() as folder:
        cases = (JsonLines, write_lines, "jsonl", 10**5), (Tar, write_tar, "tar", 10**4)
        for reader, write, suffix, least in cases:
            for count in least, 10 * least:
                write(path := Path(folder, f"{count}.{suffix}"), count)
                name = f"open {reader.__name__}, {count:,} records"
                figures[name] = opening(reader, path, Path(folder))
    os.environ["FUNCTIONAL_LOADER_CACHE"] = cache
    return figures

"""The most memory, in MB, that building a cache takes in all its processes, at two sizes."""

import contextlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

import functional_loader as fl
from bench.contenders import CORES

KINDS = {
    "indexed": lambda n: fl.source(range(n)),
    "a stream of one part": lambda n: fl.stream([n], range),
}
SIZES = 100_000, 1_000_000


def peak(kind, count):
    with tempfile.TemporaryDirectory() as folder:
        builder = psutil.Popen([sys.executable, "-m", __name__, kind, str(count), folder])
        most = 0
        while builder.poll() is None:
            with contextlib.suppress(psutil.Error):  # A process may end as it is measured.
                tree = [builder, *builder.children(recursive=True)]
                most = max(most, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.05)
    if builder.returncode:
        raise subprocess.CalledProcessError(builder.returncode, builder.args)
    return most / 1e6


def run():
    figures = {}
    for kind in KINDS:
        small, large = (peak(kind, count) for count in SIZES)
        figures[kind] = {
            f"{SIZES[0]:,} samples": small,
            f"{SIZES[1]:,}": large,
            "ratio": large / small,
        }
    return figures


if __name__ == "__main__":
    pipeline = KINDS[sys.argv[1]](int(sys.argv[2])).map(
        lambda n: np.full(500, n % 50_000, np.uint16)
    )
    fl.cache(pipeline, sys.argv[3], version="1", workers=CORES)

"""Tokens a second, shuffled and packed into rows of 2,048, from a cache and from `Documents`."""

import statistics
import struct
import tempfile
import time
from pathlib import Path

import numpy as np

import functional_loader as fl
from bench import data
from bench.contenders import CORES

DOCUMENTS, LENGTH, BATCH = 100_000, 2048, 32


def write_documents(prefix):
    """A Megatron pair, with lengths like those of web pages."""
    lengths = np.random.default_rng(0).lognormal(6, 1, DOCUMENTS).astype("<i4") + 1
    data.tokens(int(lengths.sum())).tofile(f"{prefix}.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, DOCUMENTS, DOCUMENTS + 1)
    tables = lengths, 2 * (lengths.cumsum(dtype="<i8") - lengths), np.arange(DOCUMENTS + 1)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    return prefix


def rate(documents, workers, seconds=1.5):
    rows = documents.shuffle().pack(LENGTH, split=True, lengths=True).batch(BATCH, "wrap")
    with fl.Loader(rows, workers) as loader:
        batches = loader.iterate(rows.init())
        for duration in 1.0, seconds:  # The first is for the workers to start.
            steps, started = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - started) < duration:
                next(batches)
                steps += 1
    return steps * BATCH * LENGTH / elapsed


def run(rounds=7):
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        documents = fl.source(fl.sources.Documents(write_documents(f"{folder}/web")))
        sources = {"Cache": fl.cache(documents, f"{folder}/c", version="1"), "Documents": documents}
        for workers in 0, CORES:
            rates = {name: [] for name in sources}
            for name in list(sources) * rounds:
                rates[name].append(rate(sources[name], workers))
            row = {name: statistics.median(found) for name, found in rates.items()}
            figures[f"{workers} workers"] = row | {"ratio": row["Cache"] / row["Documents"]}
    return figures

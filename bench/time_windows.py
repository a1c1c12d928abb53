"""Milliseconds for a shuffled batch of 256 windows of 96 + 24 rows, inline, beside a gather."""

import tempfile
import time
from pathlib import Path

import numpy as np

ROWS, BATCH = 400_000, 256
OFFSETS = {"past": np.arange(-95, 1), "future": np.arange(1, 25)}


def milliseconds(steps):
    started = time.perf_counter()
    count = sum(1 for _ in steps)
    return 1000 * (time.perf_counter() - started) / count


def run(rows=ROWS):
    import pyarrow as pa
    import pyarrow.parquet as pq

    import functional_loader as fl
    from functional_loader.sources import Parquet, TimeWindows

    rng = np.random.default_rng(0)
    columns = {name: rng.random(rows, np.float32) for name in OFFSETS}
    batches = rng.integers(95, rows - 24, (rows // BATCH, BATCH, 1))
    gathers = ([columns[name][own + at] for name, at in OFFSETS.items()] for own in batches)
    times = {"a NumPy gather": milliseconds(gathers)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "series.parquet")
        pq.write_table(pa.table(columns), path, row_group_size=rows // 8)
        for name, source, blocks in ("arrays", columns, None), ("Parquet", Parquet(path), 4):
            pipeline = fl.source(TimeWindows(source, OFFSETS)).shuffle(blocks).batch(BATCH)
            times[name] = milliseconds(pipeline.iterate(pipeline.init(0), epochs=1))
    gather = times["a NumPy gather"]
    return {name: {"ms": own, "times the gather": own / gather} for name, own in times.items()}

"""Records mapped and CPU time for a step of one host among many, beside Zephon.

Documents are shuffled, mapped, filtered and packed to 1,024 tokens. A host has 8 rows a step, and
loads inline. Each figure is over the 300 steps after the first, and the median of five runs.
Many hosts without lanes are so slow that they take fewer steps.
"""

import json
import statistics
import tempfile
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path
from time import process_time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import functional_loader as fl
from functional_loader.sources import JsonLines, Parquet, read_json_lines

FILES, LINES, ROW_GROUP = 256, 2048, 512
LENGTH, ROWS, SHORTEST, STEPS, RUNS = 1024, 8, 50, 300, 5
HOSTS = (1, 64, 1024)
CALLS = Counter()


def write(folder):
    rng, letters = np.random.default_rng(0), "".join(chr(97 + n % 26) for n in range(500))
    for kind in ("lines", "tables"):
        (folder / kind).mkdir()
    for number in range(FILES):
        texts = [letters[:length] for length in rng.integers(1, 500, LINES)]
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"lines/{number:03}.jsonl").write_text(lines)
        pq.write_table(pa.table({"text": texts}), folder / f"tables/{number:03}.parquet", ROW_GROUP)


def tokenize(record):
    CALLS["map"] += 1
    return np.frombuffer(record["text"].encode(), np.uint8).astype(np.int32)


def is_kept(tokens):
    return len(tokens) >= SHORTEST


def counted(tokens):
    CALLS["map"] += 1
    return tokens


def sharded(rows, hosts):
    pipeline = rows.batch(ROWS * hosts, "drop").shard(hosts // 2, hosts)
    return pipeline.iterate(pipeline.init())


def computed(records, hosts, lanes=True, blocks=None):
    shuffled = records.shuffle(blocks, hosts if lanes else 1)
    return sharded(shuffled.map(tokenize).filter(is_kept).pack(LENGTH), hosts)


def cached(documents, hosts, lanes=True):
    shuffled = documents.shuffle(lanes=hosts if lanes else 1)
    return sharded(shuffled.map(counted).pack(LENGTH, lengths=True), hosts)


def zephon(folder, hosts):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    def transform(record):
        return {"input_ids": tokens} if is_kept(tokens := tokenize(record)) else None

    dataset = Dataset.from_path("web", str(folder / "lines"))
    work = StaticMixtureWorkSource(
        [dataset], {"web": 1.0}, shuffle_within_shard=True, exhausted_policy="repeat"
    )
    rows = Pipeline(work).map_transform(transform).pack_flat(LENGTH, num_bins=32, pad_token_id=0)
    place = {"world_size": hosts, "global_rank": hosts // 2, "canonical_replicas": hosts}
    place |= {"dp_degree": hosts, "dp_group_id": hosts // 2, "aggregate_dir": str(folder / "run")}
    return iter(rows.batch(ROWS).options(runner="inline", **place))


def costs(batches, steps):
    next(batches)
    CALLS.clear()
    started = process_time()
    taken = sum(1 for _ in islice(batches, steps))
    return CALLS["map"] / taken, (process_time() - started) * 1e3 / taken


def run():
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        lines = fl.source(JsonLines(folder / "lines"))
        tokens = fl.cache(lines.map(tokenize).filter(is_kept), folder / "cache", version="bytes")
        contenders = {
            "JsonLines, lanes": partial(computed, lines),
            "JsonLines, blocks=4, lanes": partial(computed, lines, blocks=4),
            "a stream, lanes": partial(computed, fl.stream(folder / "lines", read_json_lines)),
            "Parquet, lanes": partial(computed, fl.source(Parquet(folder / "tables")), blocks=4),
            "fl.cache, lanes": partial(cached, tokens),
            "fl.cache, no lanes": partial(cached, tokens, lanes=False),
            "JsonLines, no lanes": partial(computed, lines, lanes=False),
            "Zephon": partial(zephon, folder),
        }
        figures = {name: {} for name in contenders}
        for hosts in HOSTS:
            runs = {name: [] for name in contenders}
            for name in list(contenders) * RUNS:
                steps = STEPS if hosts == 1 or "no lanes" not in name else 1280 // hosts + 2
                runs[name].append(costs(contenders[name](hosts), steps))
            for name, own in runs.items():
                records, ms = map(statistics.median, zip(*own, strict=True))
                figures[name] |= {f"records, 1 of {hosts}": records, f"ms, 1 of {hosts}": ms}
    return figures

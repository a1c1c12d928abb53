"""What one of 1,024 hosts pays for a step, in CPU time, and a check of all 1,024 hosts' plans.

The records cost nothing to read, so the figures are the loader's own.
"""

import json
import statistics
from collections import Counter
from time import process_time

import numpy as np

import functional_loader as fl
from functional_loader.pipeline.explain import explain
from functional_loader.pipeline.inline import Inline

HOSTS, ROWS_EACH, RECORDS = 1024, 8, 10**12
BATCH = HOSTS * ROWS_EACH
ROW, BLOCK, STATED = 2048, 4096, 10**7
"""Tokens in a packed row, records in a block, and documents where `lengths=` needs an array."""

READS = Counter()


class Numbers:
    def __len__(self):
        return RECORDS

    def __getitem__(self, index):
        READS["records"] += 1
        return index


class Compressed(Numbers):
    blocks = BLOCK

    def read_block(self, start, stop):
        READS["records"] += stop - start
        return np.arange(start, stop)


class Documents:
    """From 1 to 1,023 tokens, so that about four make a row."""

    def __init__(self, count):
        self.count, self.tokens = count, np.zeros(1024, np.uint16)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        READS["records"] += 1
        return self.tokens[: index % 1023 + 1]


def pipelines():
    """Functions that build each unsharded pipeline afresh, with nothing cached."""
    lengths = np.arange(STATED, dtype=np.int32) % 1023 + 1
    weights = {f"part {n}": n + 1 for n in range(8)}

    def packed(count, **options):
        return fl.source(Documents(count)).shuffle().pack(ROW, split=True, **options)

    streams = {
        "indexed": lambda: fl.source(Numbers()).shuffle(),
        "mixed": lambda: fl.mix({n: fl.source(Numbers()).shuffle() for n in weights}, weights),
        "lanes": lambda: fl.source(Compressed()).shuffle(blocks=4, lanes=HOSTS),
        "packed_with_lengths": lambda: packed(STATED, lengths=lengths),
        "packed": lambda: packed(RECORDS),
    }
    return {name: lambda s=s: s().batch(BATCH, remainder="drop") for name, s in streams.items()}


class Clocked(Inline):
    """Counts apart the time spent on windows and blocks, which workers would do."""

    in_tasks = 0.0

    def _complete(self, entry):
        started, before = process_time(), self.in_tasks
        result = super()._complete(entry)
        self.in_tasks = before + process_time() - started
        return result


def first_batch_ms(build, saved=None):
    started = process_time()
    pipeline = build().shard(HOSTS // 2, HOSTS)
    pipeline.step(fl.State.from_dict(json.loads(saved)) if saved else pipeline.init())
    return (process_time() - started) * 1e3


def costs(build, steps, far):
    pipeline = build().shard(HOSTS // 2, HOSTS)
    program = pipeline._program
    inline = Clocked(program)
    state = inline.step(pipeline.skip(pipeline.init(), far))[1].after
    READS.clear()
    planning, began = 0.0, process_time()
    for _ in range(steps):
        started, inline.in_tasks = process_time(), 0.0
        step = inline.drive(program.plan(state, inline.cache))
        planning += process_time() - started - inline.in_tasks
        program.load(step.work, inline._inputs(inline.cache.claim(step.needs)), inline.workspace)
        state = step.after
    loading, records = process_time() - began - planning, READS["records"]
    saved = json.dumps(state.to_dict())
    return state, {
        "plan_ms": planning / steps * 1e3,
        "load_ms": loading / steps * 1e3,
        "records_read": records / steps,
        "state_bytes": len(saved),
        "start_ms": statistics.median(first_batch_ms(build) for _ in range(3)),
        "resume_ms": statistics.median(first_batch_ms(build, saved) for _ in range(3)),
        "resumed_at_step": far + 1 + steps,
    }


def check_shards(build, state, own_blocks=False):
    """Raises unless the shards' rows join to the whole batch and all reach the same state.

    Each host would compute the same windows, so here they are computed once.
    """
    whole = build()
    inline = Inline(whole._program)
    expected = [(p.row, p.source, p.index) for p in explain(whole._program, inline, state)]
    after = inline.drive(whole._program.plan(state, inline.cache)).after
    joined, blocks = [], Counter()
    for index in range(HOSTS):
        program = whole.shard(index, HOSTS)._program
        step = inline.drive(program.plan(state, inline.cache))
        if step.after != after or step.rows != ROWS_EACH:
            raise AssertionError(f"Shard {index} takes another step than the whole pipeline.")
        blocks.update(task.key for task in step.needs)
        listed = explain(program, inline, state)
        joined += [(index * ROWS_EACH + p.row, p.source, p.index) for p in listed]
    if joined != expected or len({row for row, _, _ in joined}) != BATCH:
        raise AssertionError("The shards' rows do not join to the whole batch.")
    if own_blocks and max(blocks.values()) > 1:
        raise AssertionError("Two hosts read the same block.")
    return HOSTS


def run() -> dict:
    """For each kind of pipeline: costs by step, state size, and the time to a first batch."""
    # Steps to measure, and where they begin. Only the data can tell where packed rows are.
    reach = {"lanes": (BLOCK * 4 // ROWS_EACH, 10**8), "packed_with_lengths": (8, 8)}
    reach["packed"] = 4, 2
    figures = {}
    for name, build in pipelines().items():
        state, figures[name] = costs(build, *reach.get(name, (200, 10**8)))
        figures[name]["shards_checked"] = check_shards(build, state, own_blocks=name == "lanes")
    return figures

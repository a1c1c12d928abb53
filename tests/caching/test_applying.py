"""`apply=`: offline inference."""

import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.sources import Cache
from tests.caching.support import inline, samples

NUMBERS = fl.source(np.arange(103))


def doubled(batch):
    return 2 * (batch.data if isinstance(batch, fl.Padded) else batch)


@pytest.mark.parametrize("remainder", ["keep", "pad"])
@pytest.mark.parametrize(
    "records", [NUMBERS, NUMBERS.filter(lambda n: n % 3), fl.stream([40, 7, 50], range)]
)
def test_each_result_is_stored_once_and_in_order_from_full_batches(tmp_path, records, remainder):
    sizes = []

    def model(batch):
        sizes.append(len(doubled(batch)))
        return doubled(batch)

    for _ in range(2):
        stored = inline(records.batch(8, remainder), tmp_path, apply=model)
        assert samples(stored) == [2 * n for n in samples(records)]
        assert len(sizes) == -(-len(samples(records)) // 8) and set(sizes[:-1]) == {8}


def test_rows_are_taken_from_dicts_tuples_lists_and_arrays(tmp_path):
    def model(batch):
        return {"pair": (batch, np.eye(2)[batch % 2]), "text": list(map(str, batch))}

    row = samples(inline(NUMBERS.batch(8), tmp_path, apply=model))[9]
    assert (row["pair"][0], row["pair"][1].tolist(), row["text"]) == (9, [0, 1], "9")


@pytest.mark.parametrize(
    ("pipeline", "options", "why"),
    [
        (NUMBERS, {}, "End the pipeline with .batch"),
        (NUMBERS.batch(8, "drop"), {}, "each record once"),
        (NUMBERS.batch(8, "pad").shard(0, 2), {}, "Leave out shard"),
        (NUMBERS.shuffle().batch(8), {}, "give it a seed="),
        (NUMBERS.map(lambda n: np.random.rand()).batch(8), {}, "give it a seed="),
        (NUMBERS.batch(8), {"append": True}, "cannot append"),
        (NUMBERS.batch(8), {"apply": np.sum}, "a row for each of the batch's 8"),
        (NUMBERS.batch(8), {"apply": lambda b: {"x": b[:3]}}, "field 'x' of its result has 3"),
        (NUMBERS.batch(8), {"apply": lambda b: [object()] * 8}, "is a object"),
        (NUMBERS, {"apply": None, "seed": 1}, "seed only with apply="),
    ],
)
def test_what_would_not_give_each_result_once_is_refused(tmp_path, pipeline, options, why):
    with pytest.raises(fl.PipelineError, match=why):
        inline(pipeline, tmp_path, **{"apply": doubled} | options)


def test_with_a_seed_the_pipeline_may_draw(tmp_path):
    pipeline = NUMBERS.shuffle().random_map(lambda n, rng: n + rng.random()).batch(8)
    batches = [batch for batch, _ in pipeline.iterate(pipeline.init(5), epochs=1)]
    stored = inline(pipeline, tmp_path, apply=doubled, seed=5)
    assert samples(stored) == (2 * np.concatenate(batches)).tolist()
    with pytest.raises(fl.PipelineError, match="a seed of 5, not 6"):
        inline(pipeline, tmp_path, apply=doubled, seed=6)


def test_other_weights_are_noticed(tmp_path):
    def scaled(weights):
        return inline(NUMBERS.batch(8), tmp_path, apply=lambda batch: batch * weights[0])

    scaled(np.ones(3))
    with pytest.raises(fl.PipelineError, match=r"may be stale: weights, .* has changed"):
        scaled(np.zeros(3))
    with pytest.raises(fl.PipelineError, match="built with apply="):
        inline(NUMBERS, tmp_path)


def test_a_first_batch_that_is_too_large_may_be_made_smaller(tmp_path):
    def model(batch):
        if len(batch) > 8:
            raise MemoryError
        return batch

    with pytest.raises(MemoryError):
        inline(NUMBERS.batch(64), tmp_path, apply=model)
    assert samples(inline(NUMBERS.batch(8), tmp_path, apply=model)) == list(range(103))


@pytest.mark.parametrize("records", [NUMBERS, fl.stream([103], range)])
def test_two_hosts_whose_results_differ_agree_on_one_cache(tmp_path, records):
    def host(number):
        def model(batch):
            if number == 0 and batch[0] == 32:  # The other host does all the rest meanwhile.
                others.append(samples(host(1)))
            return [(int(n), number) for n in batch]

        return inline(records.batch(8), tmp_path, apply=model, allow_change=True)

    others = []
    found = samples(host(0))
    assert found == others[0] == [(n, int(n >= 24)) for n in range(103)]
    assert len(list((tmp_path / "chunks").iterdir())) == 5


SCRIPT = """
import os, sys
import functional_loader as fl

def model(batch):
    if str(batch[0]) == os.environ["DIES_AT"]:
        os.kill(os.getpid(), 9)
    print(batch[0], flush=True)
    return batch * 2

pipeline = fl.source(range(400)).map(abs).batch(4)
fl.cache(pipeline, sys.argv[1], version="1", apply=model, workers=1)
"""


def test_killed_hosts_lose_only_the_chunks_that_they_were_writing(tmp_path, monkeypatch):
    def run(hosts, dies_at):
        monkeypatch.setenv("DIES_AT", dies_at)
        command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
        started = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(hosts)]
        output = b" ".join(process.communicate()[0] for process in started)
        return Counter(map(int, re.findall(rb"\d+", output))), [p.returncode for p in started]

    first, codes = run(2, "200")
    assert codes == [-9, -9]
    second, codes = run(1, "")
    assert codes == [0] and samples(fl.source(Cache(tmp_path))) == list(range(0, 800, 2))
    assert len(first | second) == 100 and second == Counter(range(180, 220, 4))

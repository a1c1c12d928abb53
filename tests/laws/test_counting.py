"""Law 5 with workers and prefetch, counted through files that the workers append to."""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.material import Log, document

RECORDS = 240
EVERY = list(range(RECORDS))
LENGTHS = [len(document(number)["tokens"]) or 1 for number in EVERY]
PACK = {"fields": ["tokens"], "window": 25}
PROCESSES = {"workers": 2, "prefetch": 6}
THREADS = {"workers": 4, "executor": "thread", "prefetch": 9}


@dataclass
class Chunks:
    """Numbers in compressed blocks of 10. Reading one record alone decodes its whole block."""

    log: Log
    blocks = 10

    def __len__(self):
        return RECORDS

    def __getitem__(self, index):
        return self.read_block(index // 10 * 10, index // 10 * 10 + 10)[index % 10]

    def read_block(self, start, stop):
        self.log.add(start // 10)
        return list(range(start, stop))


def decoder(log):
    def decode(number):
        log.add(number)
        return {"id": number, "tokens": np.full(LENGTHS[number], number)}

    return decode


def run(pipeline, options, **limits):
    """Begins from a bare state, since `init` loads a few records of its own."""
    with fl.Loader(pipeline, **options) as loader:
        return [batch for batch, _ in loader.iterate(fl.State(0), **limits or {"epochs": 1})]


def odd(sample):
    return sample["id"] % 2


STAGES = {
    "batch": lambda p: p.batch(7, "pad", list),
    "filter": lambda p: p.filter(odd, window=25).batch(7, "drop", list),
    "rare filter": lambda p: p.filter(lambda x: x["id"] % 40 == 0, window=5).batch(2, "drop", list),
    "flat_map": lambda p: p.flat_map(lambda x: [x["id"]] * 3, window=25).batch(7),
    "map_many": lambda p: p.map_many(list, window=25).batch(7, "keep", list),
    "skip": lambda p: p.on_error("skip").batch(7, "keep", list),
    "pack": lambda p: p.pack(16, **PACK).batch(2),
    "pack, split": lambda p: p.pack(4, split=True, **PACK).batch(3),
    "pack, lengths": lambda p: p.pack(16, lengths=LENGTHS, **PACK).batch(2),
    "pack, split, lengths": lambda p: p.pack(2, split=True, lengths=LENGTHS, **PACK).batch(2),
    "bucket": lambda p: p.bucket({4: 6, 9: 4}, window=25),
    "bucket, lengths": lambda p: p.bucket({4: 6, 9: 4}, lengths=LENGTHS, window=25),
    "pack below a mix": lambda p: fl.mix({"a": p}, {"a": 1}, RECORDS).pack(16, **PACK).batch(2),
}


@pytest.mark.parametrize("options", [PROCESSES, THREADS], ids=["processes", "threads"])
@pytest.mark.parametrize("stage", STAGES)
def test_each_block_is_read_and_each_record_decoded_once(stage, options, tmp_path):
    blocks, decoded = Log(tmp_path / "blocks"), Log(tmp_path / "decoded")
    run(STAGES[stage](fl.source(Chunks(blocks)).shuffle(blocks=4).map(decoder(decoded))), options)
    assert decoded.numbers() == EVERY
    assert blocks.numbers() == list(range(RECORDS // 10))


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("group", [None, 1, 5, 99])
def test_a_block_is_read_once_an_epoch_whatever_the_workers_and_the_group(group, workers, tmp_path):
    source = fl.source(Chunks(log := Log(tmp_path / "blocks")))
    pipeline = (source.shuffle(blocks=group) if group else source).batch(7)
    run(pipeline, {"workers": workers, "executor": "thread"}, epochs=2)
    reads = Counter(log.numbers())
    assert len(reads) == RECORDS // 10
    assert max(reads.values()) <= 2  # A block that is still at hand serves the next epoch too.


@pytest.mark.parametrize(("group", "size"), [(None, 10), (None, 15), (2, 20)])
def test_a_block_that_was_read_ahead_is_kept_for_a_step_that_uses_all_of_it(group, size, tmp_path):
    source = fl.source(Chunks(log := Log(tmp_path / "blocks")))
    pipeline = (source.shuffle(blocks=group) if group else source).batch(size)
    with fl.Loader(pipeline, 3, "thread", prefetch=1) as loader:
        for _ in loader.iterate(pipeline.init(), epochs=1):
            time.sleep(0.01)  # The workers finish the next block before its step is planned.
    assert log.numbers() == list(range(RECORDS // 10))


@pytest.mark.parametrize("options", [PROCESSES, THREADS], ids=["processes", "threads"])
def test_a_stream_opens_each_part_once_and_maps_each_sample_once(options, tmp_path):
    opened, decoded = Log(tmp_path / "opened"), Log(tmp_path / "decoded")

    def read(part):
        opened.add(part)
        yield from range(30 * part, 30 * part + 30)

    stream = fl.stream(range(8), read, 3, window=25).shuffle().map(decoder(decoded))
    run(stream.filter(odd).batch(7, "keep", list), options)
    assert opened.numbers() == list(range(8))
    assert decoded.numbers() == EVERY


@pytest.mark.parametrize("options", [{"workers": 0}, PROCESSES], ids=["inline", "processes"])
def test_a_rarely_drawn_part_keeps_its_window_while_other_hosts_get_its_rows(options, tmp_path):
    decoded = Log(tmp_path / "decoded")
    rare = fl.source(EVERY).map(decoder(decoded)).filter(odd, window=25).map(odd)
    mix = fl.mix({"rare": rare, "usual": fl.source([0])}, {"rare": 1, "usual": 15})
    run(mix.batch(4).shard(3, 4), options, steps=200)
    assert len(decoded.numbers()) >= 100
    assert max(Counter(decoded.numbers()).values()) == 1


def test_a_shard_decodes_only_its_own_rows_below_a_window(tmp_path):
    decoded = Log(tmp_path / "decoded")
    pipeline = fl.source(EVERY).filter(lambda n: n % 2).map(decoder(decoded))
    batches = run(pipeline.batch(8, "drop", list).shard(1, 4), THREADS)
    assert decoded.numbers() == [sample["id"] for batch in batches for sample in batch]


@pytest.mark.parametrize(("hosts", "options"), [(4, THREADS), (2, PROCESSES)])
def test_a_host_reads_only_its_lanes_blocks(hosts, options, tmp_path):
    every = []
    for index in range(hosts):
        source = fl.source(Chunks(log := Log(tmp_path / str(index))))
        batches = run(source.shuffle(blocks=2, lanes=4).batch(8).shard(index, hosts), options)
        assert log.numbers() == sorted(set(np.concatenate(batches) // 10))
        every += log.numbers()
    assert sorted(every) == list(range(RECORDS // 10))


@pytest.mark.parametrize("lanes", [5, 7])
def test_a_block_that_two_lanes_share_is_read_once(lanes, tmp_path):
    source = fl.source(Chunks(log := Log(tmp_path / "blocks")))
    run(source.shuffle(blocks=2, lanes=lanes).batch(lanes), THREADS)
    assert log.numbers() == list(range(RECORDS // 10))


def test_a_resume_does_one_window_again_for_each_part(tmp_path):
    def pipeline(log):
        part = fl.source(EVERY).shuffle().map(decoder(log)).pack(16, **PACK)
        return fl.mix({"a": part, "b": part}, {"a": 1, "b": 1}).batch(2)

    before, after = (pipeline(Log(tmp_path / name)) for name in ("before", "after"))
    after.step(before.skip(before.init(), 500))
    assert len(Log(tmp_path / "after").lines()) <= 2 * PACK["window"]


ARRANGEMENTS = {
    "slice": lambda a, b: a[5:-5].shuffle(blocks=3).batch(7),
    "backwards": lambda a, b: a[::-1].batch(7),
    "repeat_each above": lambda a, b: a.repeat_each(2).shuffle(blocks=3).batch(7),
    "repeat_each below": lambda a, b: a.shuffle(blocks=3).repeat_each(2).batch(7),
    "partition above": lambda a, b: a.partition(1, 3).shuffle(blocks=3).batch(7),
    "partition below": lambda a, b: a.shuffle(blocks=3).partition(1, 3).batch(7),
    "shard": lambda a, b: a.shuffle(blocks=3).batch(8, "pad").shard(1, 4),
    "concat": lambda a, b: fl.concat([a, b]).shuffle(blocks=3).batch(7),
    "concat of shuffles": lambda a, b: fl.concat([a.shuffle(2), b.shuffle(3)]).batch(7),
    "zip": lambda a, b: fl.zip({"a": a, "b": b.map(str)}).shuffle(blocks=3).batch(7),
    "mix": lambda a, b: mix_of(a, b).batch(7),
    "sharded mix": lambda a, b: mix_of(a, b).batch(4).shard(1, 4),
    "filtered mix": lambda a, b: mix_of(a, b).filter(bool, window=7).batch(7),
    "mix of filtered": lambda a, b: mix_of(a, b, lambda p: p.filter(bool, window=7)).batch(7),
    "no batch": lambda a, b: a.shuffle(blocks=3),
}


def mix_of(a, b, below=lambda part: part):
    """Too short for either part to begin its second epoch."""
    parts = {"a": below(a.shuffle(blocks=3)), "b": below(b.shuffle(blocks=2))}
    return fl.mix(parts, {"a": 4, "b": 1}, length=200)


@pytest.mark.parametrize("options", [{"workers": 0}, THREADS], ids=["inline", "threads"])
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_no_block_is_read_twice_however_the_stages_are_arranged(name, options, tmp_path):
    logs = [Log(tmp_path / part) for part in "ab"]
    run(ARRANGEMENTS[name](*(fl.source(Chunks(log)) for log in logs)), options)
    reads = Counter((log.path, block) for log in logs for block in log.numbers())
    assert set(reads.values()) == {1}


def test_filler_makes_a_host_read_only_the_first_rows_blocks_beside_its_own(tmp_path):
    source = fl.source(Chunks(log := Log(tmp_path / "blocks")))
    pipeline = source.shuffle(blocks=1, lanes=4).batch(232, "pad").shard(3, 4)
    (data, _), _ = pipeline.step(pipeline.skip(pipeline.init(), 1))
    assert log.numbers() == sorted(set(data // 10))

import json
import math

import pytest

import functional_loader as fl
from functional_loader import tools
from tests.tools.clock import NAP, install, slow
from tests.tools.material import Compressed, document, documents, kinds, numbers, read, same


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    install(monkeypatch)


def stage(found, name):
    return next(each for each in found.stages if each.name == name)


class SlowSource:
    __getitem__ = slow(lambda self, index: index)

    def __len__(self):
        return 99


def slow_read(part):
    return map(slow(same), range(12))


@pytest.mark.parametrize(
    "pipeline",
    [
        fl.source(SlowSource(), name="slow").map(same).batch(4),
        fl.stream([0], slow_read, name="slow").map(same).batch(4),
        numbers().map(same).map(slow(same), name="slow").map(same).batch(4),
        numbers(12).filter(slow(same), name="slow").map(same).batch(4),
        numbers(12).map(slow(document), name="slow").pack(16).batch(1),
        numbers().batch(1, collate=slow(list), name="slow"),
        numbers().batch(1).map(slow(same), name="slow"),
        fl.mix({"a": numbers(), "b": numbers().map(slow(same), name="slow")}, {"a": 1, "b": 9}),
    ],
)
def test_a_slow_stage_is_the_bottleneck(pipeline):
    found = tools.profile(pipeline, steps=12)
    assert found.bottleneck.name == "slow"
    assert f"The bottleneck is {found.bottleneck.title}," in str(found)
    assert sum(each.share for each in found.stages) == pytest.approx(1)


@pytest.mark.parametrize("kind", kinds())
def test_every_stage_that_touches_samples_has_figures(kind):
    found = tools.profile(kinds()[kind], steps=30)
    working = ("source", "stream", "map", "random_map", "filter", "flat_map", "pack", "bucket")
    working += ("batch",) * (kind not in ("array", "shuffle"))  # Or the source gathers the batch.
    for each in found.stages:
        if each.name.startswith(working):
            assert min(each.seconds_per_sample, each.bytes_per_sample, each.calls_per_record) > 0
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["steps"] == 30


class SlowBlocks(Compressed):
    read_block = slow(Compressed.read_block)


@pytest.mark.parametrize("steps", [1, 7, 70])
@pytest.mark.parametrize(
    ("pipeline", "naps"),
    [
        (numbers().map(slow(same)).filter(lambda n: n % 2), 2),
        (numbers(40).map(slow(lambda n: [n])).pack(4), 4),
        (fl.stream(range(5), slow_read, window=24).filter(lambda n: True), 1),
        (fl.source(SlowBlocks()).shuffle(blocks=8), 0.1),
        (fl.source(SlowBlocks()).filter(lambda n: True), 0.1),
    ],
)
def test_a_short_run_counts_only_its_part_of_a_window_or_block(pipeline, naps, steps):
    found = tools.profile(pipeline.batch(2), steps)
    assert found.bottleneck.seconds_per_sample == pytest.approx(naps * NAP, rel=0.01)


def decoding(pipeline):
    return pipeline.map(lambda n: bytes(100), name="decode")


@pytest.mark.parametrize(
    ("pipeline", "calls", "size"),
    [
        (decoding(numbers()).batch(8), 1, 100),
        (decoding(numbers(8)).batch(8), 1, 100),  # Another epoch is no repeat.
        (decoding(numbers()).repeat_each(4).batch(8), 4, 100),
        (decoding(numbers()).flat_map(lambda x: [x] * 4).batch(8), 1, 25),
        (decoding(numbers().filter(lambda n: n % 2)).batch(8), 0.5, 100),
        # A host filters all rows, and keeps a quarter.
        (decoding(numbers()).filter(len).batch(8, "drop").shard(0, 4), 1, 400),
        # The first window has 200 records, of which the steps use 40.
        (decoding(numbers()).filter(len).batch(8), 1, 100),
        (decoding(fl.stream(range(9), read)).filter(len).batch(8), 1, 100),
        (fl.mix({"a": decoding(numbers(5))}, {"a": 1}).batch(8), 1, 100),
    ],
)
def test_calls_per_record_and_bytes_per_sample(pipeline, calls, size):
    found = stage(tools.profile(pipeline, steps=5), "decode")
    assert found.calls_per_record == pytest.approx(calls)
    assert found.bytes_per_sample == pytest.approx(size, abs=8)


def test_calls_per_record_exposes_blocks_that_are_decoded_again():
    source = fl.source(Compressed())
    # A state without choices has a full shuffle, and keeps no block.
    thrashing = tools.profile(source.shuffle().batch(4), state=fl.State(0))
    assert 9 < thrashing.stages[0].calls_per_record <= 10
    assert "source reads or decodes each record" in str(thrashing)

    def calls(pipeline):
        return tools.profile(pipeline, steps=7).stages[0].calls_per_record

    assert calls(source.shuffle(blocks=8).batch(4)) == pytest.approx(1)
    assert calls(source.shuffle(blocks=8).batch(4).shard(0, 2)) == pytest.approx(2)
    assert calls(source.shuffle(blocks=8, lanes=2).batch(4).shard(0, 2)) == pytest.approx(1)


@pytest.mark.parametrize("pipeline", [documents().pack(16), documents().bucket({12: 4})])
def test_pack_and_bucket_see_each_record_once(pipeline):
    assert tools.profile(pipeline).stages[2].calls_per_record == pytest.approx(1, abs=0.3)


def test_workers_for_a_step_time():
    found = tools.profile(numbers().map(slow(same)).batch(5), steps=2, step_time=NAP)
    assert found.workers_for(NAP) == 6  # Five naps, and a little more.
    assert found.workers_for(3600) == 1
    assert str(found).endswith(f"A step every 4 ms needs {found.workers_for(NAP)} workers.")


def test_no_number_of_workers_speeds_up_a_streams_reader():
    found = tools.profile(fl.stream([0], slow_read).batch(4), steps=2, step_time=NAP)
    assert found.workers_for(NAP) is None
    assert "one worker reads a stream" in str(found)


@pytest.mark.parametrize("wrong", [{"steps": 0}, {"step_time": 0}, {"step_time": math.nan}])
def test_bad_arguments_are_refused(wrong):
    with pytest.raises(fl.PipelineError, match=next(iter(wrong))):
        tools.profile(numbers(), **wrong)

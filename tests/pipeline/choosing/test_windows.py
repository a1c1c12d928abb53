"""`init` sizes windows by the bytes and tokens of their samples."""

import logging
import tracemalloc

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import chosen, failing_on, numbers, take


def documents(mean, count=10**6, calls=None):
    def tokenize(number):
        if calls is not None:
            calls.append(number)
        return np.ones(1 + number * 7919 % (2 * mean), np.int32)

    return numbers(count).shuffle().map(tokenize)


def frame(number):
    return np.full((720, 1280, 3), number % 251, np.uint8)


def peak_bytes(pipeline, steps):
    tracemalloc.start()
    try:
        for _ in pipeline.iterate(pipeline.init(), steps=steps):
            pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_first_packed_batch_needs_few_documents():
    calls = []
    take(documents(1000, calls=calls).pack(2048, split=True).batch(32), 1)
    assert len(calls) < 400  # The fixed default is 8,192.


def test_a_large_global_batch_is_planned_from_few_windows():
    rows = documents(256).pack(2048, split=True)
    small, large = (chosen(rows.batch(size))["window"] for size in (64, 4096))
    assert small < 1024 and 4096 * 8 / large < 10  # About eight documents make a row.


@pytest.mark.parametrize(
    ("mean", "length", "options"),
    [
        (1000, 2048, {"split": True}),
        (20_000, 2048, {"split": True}),
        (15, 16_384, {"split": True}),
        (250, 2048, {}),
        (1000, 2048, {}),
    ],
)
def test_padding_stays_under_two_percent(mean, length, options):
    rows = documents(mean).pack(length, **options).batch(16)
    batches, _ = take(
        rows, 2**21 // length // 16 * (1 if options else 2) // (4 if mean < 99 else 1)
    )
    assert np.mean([batch["segment_ids"] == 0 for batch in batches]) < 0.02


@pytest.mark.parametrize(
    "pipeline",
    [
        documents(20_000).pack(2048, split=True).batch(8),
        documents(20_000).pack(2048, split=True).filter(len).shuffle().batch(8),
        numbers(10**6).map(frame).filter(np.any).batch(2),
        fl.stream([0, 1], lambda part: map(frame, range(10**4))).map(np.mean).batch(2),
    ],
)
def test_large_samples_get_small_windows(pipeline):
    assert peak_bytes(pipeline, 3) < 100e6


def test_pillow_images_count_by_their_pixels():
    from PIL import Image

    images = numbers(1000).map(lambda _: Image.new("RGB", (1280, 720))).filter(bool)
    assert chosen(images) == {"window": 2}


def test_small_samples_and_stated_sizes_get_no_choice():
    assert chosen(numbers(1000).filter(bool).batch(4)) == {}
    assert chosen(documents(1000).pack(2048, split=True, window=4096)) == {}


def test_a_group_that_drops_keeps_its_window():
    frames = numbers(10**4).map(frame)
    assert chosen(frames.group(len, 2).batch()) == {"window": 256}
    assert chosen(frames.group(len, 2, remainder="drop").batch()) == {}


def test_lengths_shards_and_the_seed_change_no_choice():
    lengths = 1 + np.arange(10**4) * 7919 % 2000
    rows = documents(1000, 10**4).pack(2048, split=True).batch(8, "drop")
    stated = documents(1000, 10**4).pack(2048, split=True, lengths=lengths).batch(8, "drop")
    assert chosen(rows) == chosen(stated) == chosen(rows.shard(1, 2), seed=5) == {"window": 192}
    assert np.array_equal(take(rows, 20)[0][-1]["tokens"], take(stated, 20)[0][-1]["tokens"])


@pytest.mark.parametrize(
    "batched",
    [
        lambda frames: frames.batch(4).shard(1, 2),
        lambda frames: frames.batch(4, microbatches=2),
    ],
)
def test_lanes_are_measured_where_a_short_batch_would_be_refused(batched):
    frames = numbers(1000).shuffle(lanes=2).map(frame).filter(np.any)
    assert chosen(batched(frames)) == {"window": 2}


def test_repeats_in_lanes_stay_together():
    (batch,), _ = take(numbers(30).shuffle(lanes=2).repeat_each(2).batch(8), 1)
    assert batch[::2].tolist() == batch[1::2].tolist()


def test_each_part_of_a_mix_gets_its_own_window():
    parts = {"web": documents(1000), "books": documents(20_000)}
    packed = {name: part.pack(2048, split=True) for name, part in parts.items()}
    mix = fl.mix(packed, {"web": 1, "books": 1}).batch(4)
    assert chosen(mix) == {"/books:window": 12, "/web:window": 192}


@pytest.mark.parametrize("error", [ValueError, lambda why: FileNotFoundError(2, why)])
def test_a_bad_record_is_left_for_its_step(error):
    pipeline = numbers(1000).map(failing_on(5, error=error)).map(frame).filter(np.any).batch(2)
    assert chosen(pipeline) == {"window": 2}
    with pytest.raises(fl.SampleError, match="record 5"):
        take(pipeline, 4)


def test_a_skipped_record_is_not_reported_by_init(caplog):
    with caplog.at_level(logging.WARNING):
        numbers(1000).map(failing_on(1)).on_error("skip").init()
    assert not caplog.records


def test_a_timeout_is_raised_since_other_hosts_may_not_meet_it():
    with pytest.raises(fl.SampleError, match="TimeoutError"):
        numbers(1000).map(failing_on(1, error=TimeoutError)).filter(bool).init()


def test_measuring_is_bounded_behind_a_filter_that_keeps_little():
    calls = []
    rare = documents(10, calls=calls).filter(lambda _: False)
    fl.mix({"rare": rare}, {"rare": 1}).pack(64).init()
    assert len(calls) < 1100


def test_only_the_first_init_measures():
    calls = []
    rows = documents(1000, calls=calls).pack(2048, split=True)
    rows.init(0), rows.init(1)
    assert len(calls) == 64


def test_a_new_row_length_gets_a_new_window_and_every_token_once():
    def rows(length):
        unique = numbers(1500).shuffle().map(lambda n: np.arange(1000) + 1000 * n + 1)
        return unique.pack(length, split=True).batch(4)

    before, state = take(rows(2048), 3)
    longer = rows(16_384)
    state = longer.adopt(state)
    assert dict(state.carry)["=window"] == (chosen(longer)["window"],) != (192,)
    after = [batch for batch, _ in longer.iterate(state, epochs=1)]
    tokens = np.concatenate([batch["tokens"].ravel() for batch in before + after])
    assert np.array_equal(np.sort(tokens[tokens > 0]), np.arange(1_500_000) + 1)


def test_a_part_that_joins_a_mix_gets_choices_of_its_own():
    def mix(*names):
        parts = {name: documents(1000).pack(2048, split=True) for name in names}
        return fl.mix(parts, dict.fromkeys(names, 1)).batch(4)

    _, state = take(mix("a"), 2)
    assert mix("a", "b").step(state)[1] == mix("a", "b").step(mix("a", "b").adopt(state))[1]
    assert dict(mix("a", "b").step(state)[1].carry)["=/b:window"] == (192,)


def test_a_resumed_mix_measures_nothing_again():
    def mixed(calls):
        parts = {name: documents(1000, calls=calls).pack(2048, split=True) for name in "ab"}
        return fl.mix(parts, {"a": 1, "b": 1}).batch(2)

    _, state = take(mixed([]), 1)
    calls = []
    mixed(calls).step(state)
    assert len(calls) == sum(chosen(mixed([])).values())


def test_several_parts_of_a_stream_are_measured():
    opened = set()
    fl.stream(range(8), lambda part: opened.add(part) or range(999)).init()
    assert len(opened) == 4

from collections import Counter

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.tools import profile
from tests.laws.material import Compressed
from tests.pipeline.running import epoch, even_mix, failing_on, first, flat, lists, numbers, take

KEYS = np.random.default_rng(0).choice(["wide", "tall", "square"], 3000, p=[0.7, 0.25, 0.05])
SIZES = {"wide": 8, "tall": 4, "square": 12}
SHUFFLED = numbers(3000).shuffle()


@pytest.mark.parametrize("remainder", ["keep", "drop"])
@pytest.mark.parametrize(
    ("records", "is_known"),
    [
        (SHUFFLED, True),
        (numbers(3000)[::3].shuffle().repeat_each(2), True),
        (numbers(3000).split([0.5, 0.5])[0].shuffle(), True),
        (SHUFFLED[:1000], False),
        (numbers(3000).sample(np.ones(3000), 900), False),
    ],
)
def test_the_batches_are_those_of_one_window_for_the_epoch(records, is_known, remainder):
    stated = records.group(KEYS, SIZES, remainder=remainder).batch()
    windowed = records.group(KEYS.item, SIZES, remainder=remainder, window=9999).batch()
    batches = lists(epoch(stated, number=1))
    assert batches == lists(epoch(windowed, number=1))
    assert stated.steps_per_epoch == (len(batches) if is_known else None)
    assert stated.skip(stated.init(0), 500) == take(stated, 500)[1]


def test_each_key_has_at_most_one_short_batch():
    batches = epoch(SHUFFLED.group(KEYS, 2).batch())
    short = Counter(KEYS[rows[0]] for rows, valid in batches if not valid.all())
    assert short == {key: 1 for key, count in Counter(KEYS).items() if count % 2}
    assert sorted(flat(rows[valid] for rows, valid in batches)) == list(range(3000))


def test_a_host_reads_only_its_own_rows():
    seen = []
    records = SHUFFLED.map(lambda n: seen.append(n) or n)
    batches, _ = take(records.group(KEYS, 8, remainder="drop").batch().shard(3, 8), 20)
    assert seen == flat(batches)


def test_a_compressed_block_is_decoded_once_if_no_key_is_rare():
    decoded = []

    class Counted(Compressed):
        def read_block(self, start, stop):
            decoded.append(start)
            return super().read_block(start, stop)

    records = fl.source(Counted(1000, 0, 50)).shuffle(blocks=2)
    epoch(records.group(np.arange(1000) % 2, 4).batch(collate=list))
    assert sorted(decoded) == list(range(0, 1000, 50))


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(
    "keys", [{"w": [1, 1, 2, 1], "h": [1, 2, 1, 1]}, [(1, 1), (1, 2), (2, 1), (1, 1)]]
)
def test_several_columns_make_a_tuple(keys, window):
    sizes = {(1, 1): 2, (1, 2): 1, (2, 1): 1}
    grouped = numbers(4).group(keys, sizes, remainder="keep", window=window)
    assert lists(epoch(grouped.batch())) == [[1], [2], [0, 3]]


def test_a_mix_is_grouped_in_windows():
    mix = even_mix(SHUFFLED, numbers(3000))
    stated = mix.group({"a": KEYS, "b": KEYS}, SIZES, remainder="keep").batch()
    by_function = mix.group(KEYS.item, SIZES, remainder="keep").batch()
    assert lists(take(stated, 200)[0]) == lists(take(by_function, 200)[0])


@pytest.mark.parametrize("window", [None, 500])
def test_a_bad_or_excluded_record_gives_way_to_one_with_its_key(window):
    def grouped(records):
        return records.group(KEYS, 4, window=window)

    rows = first(grouped(SHUFFLED).batch()).data
    bad, failing = int(rows[1]), SHUFFLED.map(failing_on(rows[1]))
    for pipeline, counts in [
        (grouped(failing).on_error("replace").batch(), True),
        (grouped(failing).on_error("skip").batch(), False),
        (grouped(failing).batch().exclude([("source", bad)]), False),
    ]:
        others, valid = first(pipeline)
        assert (others == rows).tolist() == [True, False, True, True]
        assert KEYS[others[1]] == KEYS[bad]
        assert valid.tolist() == [True, counts, True, True]


def test_a_state_is_refused_under_other_keys():
    _, state = take(SHUFFLED.group(KEYS, 4).batch(), 2)
    with pytest.raises(fl.StateMismatch):
        SHUFFLED.group(KEYS[::-1], 4).batch().step(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SHUFFLED.group(KEYS[1:], 4), "each of the 3000 records"),
        (lambda: SHUFFLED.group(KEYS, {"wide": 4, "tall": 4}), "no size for the key 'square'"),
        (lambda: numbers(2).group([1.0, np.nan], 4), "no None or NaN"),
        (lambda: numbers(2).group(["a", None], 4), "no None or NaN"),
        (lambda: SHUFFLED.on_error("replace").group(KEYS, 4), "Put on_error downstream"),
        (lambda: SHUFFLED.group(KEYS, 4).shuffle(), "cannot follow group"),
        (lambda: SHUFFLED.group(KEYS, 200, remainder="drop"), "'square' has .* drop_rare=True"),
        (lambda: SHUFFLED.group(KEYS, 5000, remainder="drop"), "no key fills a batch"),
    ],
)
def test_keys_that_cannot_work_are_refused(make, message):
    with pytest.raises(fl.PipelineError, match=message):
        first(make().batch())


def test_a_batch_that_is_excluded_whole_is_invalid_or_refused():
    gone = [("source", 0), ("source", 2)]
    rows, valid = first(numbers(4).group([0, 1, 0, 1], 2).batch().exclude(gone))
    assert (rows.tolist(), valid.tolist()) == ([0, 2], [False, False])
    with pytest.raises(fl.PipelineError, match="no substitute"):
        first(numbers(4).group([0, 1, 0, 1], 2, remainder="drop").batch().exclude(gone))


def test_the_tools_follow_a_cursor_that_counts_batches():
    pipeline = SHUFFLED.group(KEYS, 4, remainder="keep").batch()
    batches, state = take(pipeline, 50)
    (found,) = pipeline.find([int(batches[40][2])], pipeline.init(0), 50)
    assert (found.step, found.row) == (40, 2)
    assert pipeline.progress(state)[""].epochs == 50 / pipeline.steps_per_epoch
    assert "source" in str(profile(pipeline, steps=2))


def test_a_substitute_draws_anew_and_the_other_rows_draw_as_before():
    grouped = numbers(4).group([0] * 4, 4, remainder="drop")
    pipeline = grouped.random_map(lambda n, rng: rng.random()).batch()
    before, after = first(pipeline), first(pipeline.exclude([1]))
    assert (before == after).tolist() == [True, False, True, True] and len(set(after)) == 4


def test_only_a_new_run_is_refused_for_a_key_that_fills_no_batch():
    def groups(**options):
        return numbers(33).group(np.arange(33) == 0, 8, remainder="drop", **options).batch()

    with pytest.raises(fl.PipelineError, match="drop_rare"):
        first(groups())
    _, stored = take(groups(drop_rare=True), 1)
    assert len(flat(take(groups(), 7, stored)[0])) == 56

"""`progress` and `count_steps`."""

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import through_json
from tests.pipeline.running import DOCUMENTS, STREAM, document, numbers, take


@pytest.mark.parametrize("lanes", [1, 2])
def test_progress_counts_each_parts_samples_epochs_and_tokens(lanes):
    def packed(source):
        return source.shuffle(lanes=lanes).map(document).pack(16, window=20)

    rows = packed(numbers(40)).map(lambda row: {**row, "tokens": row["positions"], "part": 0})
    whole = fl.source(
        {name: np.ones((6, 16), np.int32) for name in ("tokens", "segment_ids", "positions")}
    )
    whole = whole.shuffle(lanes=lanes).map(lambda row: {**row, "part": 1})
    pipeline = fl.mix({"web": rows, "ones": whole}, {"web": 3, "ones": 1}).batch(4)
    batches, state = take(pipeline, 30)
    part, used = (np.concatenate([b[name] for b in batches]) for name in ("part", "segment_ids"))
    found = pipeline.progress(through_json(state))
    assert found["ones"] == (part.sum(), pytest.approx(part.sum() / 6), None)
    assert found["web"][::2] == ((part == 0).sum(), (used[part == 0] > 0).sum())
    assert 4 <= found["web"].epochs <= 6 and found[""].samples == 120
    assert str(found).splitlines()[1].split() == ["(all)", "120", "0.00", "-"]


@pytest.mark.parametrize(
    "pipeline",
    [
        numbers(50).batch(7, "wrap"),
        DOCUMENTS.pack(16).batch(3, "drop"),
        STREAM.filter(bool).batch(9),
    ],
)
def test_count_steps_is_what_a_loop_over_the_epoch_takes(pipeline):
    for state in pipeline.init(), pipeline.skip(pipeline.init(), 3):
        assert pipeline.count_steps(state) == len(list(pipeline.iterate(state, epochs=1)))


def test_progress_counts_the_parts_of_every_mix_in_a_concat():
    phases = [fl.mix({name: numbers(4)}, {name: 1}, 6) for name in ("early", "late")]
    pipeline = fl.concat(phases).batch(2)
    found = pipeline.progress(take(pipeline, 4)[1])
    assert {name: own.samples for name, own in found.items()} == {"": 8, "early": 6, "late": 2}


def test_the_parts_of_a_filtered_mix_have_no_count_of_tokens():
    pipeline = fl.mix({"a": numbers(9)}, {"a": 1}).filter(lambda n: True).batch(2)
    assert pipeline.progress(take(pipeline, 3)[1])["a"] == (6, 6 / 9, None)


def test_batches_are_not_counted_as_samples():
    fours, twos = numbers(100).batch(4), numbers(50).batch(2)
    mixed, first_ten = fl.mix({"fours": fours, "twos": twos}, {"fours": 1, "twos": 1}), fours[:10]
    assert mixed.progress(take(mixed, 6)[1])[""].samples == 3 * 4 + 3 * 2
    assert first_ten.progress(take(first_ten, 6)[1])[""] == (None, 0.6, None)


def test_a_delivery_is_still_counted_after_another_adopt():
    def records(count):
        return fl.source(np.arange(count)).shuffle().batch(10)

    _, state = take(records(20), 4)
    grown = records(30)
    for _ in range(2):
        state = grown.adopt(state)
        assert grown.progress(state)[""].samples == 40

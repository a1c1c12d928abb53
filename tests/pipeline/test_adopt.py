"""`adopt`: going on from a state of another pipeline."""

import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import through_json
from tests.pipeline.running import (
    DOCUMENTS,
    LENGTHS,
    STREAM,
    document,
    mix_of_ranges,
    numbers,
    take,
)


def test_adopt_drops_the_weights_of_other_parts():
    two, three = mix_of_ranges("a", "b"), mix_of_ranges("a", "b", "c")
    adopted = three.adopt(two.reweigh(two.init(), {"a": 1, "b": 0}))
    assert take(three, 9, adopted)[0] == take(three, 9)[0]


def test_only_the_window_that_was_open_at_a_ramp_keeps_its_size():
    def pipeline(length, window):
        documents = numbers(200).map(lambda n: np.full(4, n))
        return documents.pack(length, split=True, window=window)

    _, state = take(pipeline(8, 8), 2)
    _, state = take(pipeline(16, 32), 2, pipeline(16, 32).adopt(state))
    assert dict(state.carry)["window"] == (8, 32)


def tokens(batches):
    found = np.concatenate([batch["tokens"].ravel() for batch in batches])
    return found[found > 0].tolist()


def without_notes(state):
    return replace(state, carry=tuple(entry for entry in state.carry if entry[0][0] != "~"))


@pytest.mark.parametrize("source", [numbers(300), STREAM])
def test_an_edited_filter_is_noticed_and_adopt_says_what_it_may_cost(source):
    def pipeline(keep):
        return source.filter(keep).map(document).pack(16).batch(2)

    _, state = take(pipeline(bool), 5)
    edited = pipeline(lambda n: n % 50)
    with pytest.raises(fl.StateMismatch, match=r"open window of pack.*exclude.*adopt"):
        edited.step(through_json(state))
    with pytest.warns(UserWarning, match="Up to 10 outputs of open windows may be repeated"):
        adopted = edited.adopt(state)
    assert edited.step(adopted)[1] == edited.step(without_notes(state))[1] != state
    assert pipeline(lambda n: n > 0).adopt(state) == state


@pytest.mark.parametrize("length", [100, 512, 700])
@pytest.mark.parametrize("around", [lambda p: p, lambda p: fl.mix({"a": p}, {"a": 1})])
@pytest.mark.parametrize(
    "source", [numbers(6000), fl.stream([0, 3000], lambda at: range(at, at + 3000))]
)
def test_a_length_ramp_loses_no_token_and_repeats_less_than_a_row(source, around, length):
    def pipeline(length):
        documents = source.shuffle().map(lambda n: np.arange(3) + 3 * n + 1)
        return around(documents.pack(length, split=True))

    before, state = take(pipeline(400), 9)
    with warnings.catch_warnings(record=True, action="always") as caught:
        state = pipeline(length).adopt(state)
    after, state = take(pipeline(length), 1, through_json(state))
    counts = Counter(tokens(before + after))
    for batch, _ in pipeline(length).iterate(through_json(state), steps=400):
        if len(counts) < 18000:
            counts.update(tokens([batch]))
    assert (len(counts), counts.total()) == (18000, 18000 + 3600 % length)
    assert [str(w.message).split("repeats ")[1][:9] for w in caught] == [
        f"{3600 % length} tokens"[:9]
    ] * bool(3600 % length)


@pytest.mark.parametrize("released", [False, True])
def test_a_ramp_that_cannot_be_exact_loses_nothing_and_says_what_it_repeats(released):
    def pipeline(length):
        return DOCUMENTS.pack(length, split=released)

    before, state = take(pipeline(16), 9)
    with pytest.warns(UserWarning, match="repeats 9 rows of its open window"):
        state = pipeline(32).adopt(without_notes(state) if released else state)
    after = [batch for batch, _ in pipeline(32).iterate(state, epochs=1)]
    assert len(set(tokens(before + after))) == LENGTHS.sum()


@pytest.mark.parametrize("split", [False, True])
def test_a_ramp_between_windows_is_exact_and_does_not_warn(split):
    def pipeline(length):
        return numbers(64).map(lambda n: np.full(4, n + 1)).pack(length, split=split, window=8)

    before, state = take(pipeline(16), 4)
    with warnings.catch_warnings(action="error"):
        after, _ = take(pipeline(32), 6, pipeline(32).adopt(state))
    assert sorted(tokens(before + after)) == np.arange(1, 65).repeat(4).tolist()

"""Guards in windows, mixes and batches, each for a case that few runs meet."""

import warnings

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import first, flat, numbers, take


def mix_of(*names):
    parts = {name: numbers(50 * (n + 1))[50 * n :] for n, name in enumerate(names)}
    return fl.mix(parts, dict.fromkeys(names, 1))


def test_new_weights_leave_an_inner_mix_alone():
    outer = fl.mix({"inner": mix_of("a", "b"), "other": numbers(9)}, {"inner": 1, "other": 1})
    drawn, _ = take(outer, 40, outer.reweigh(outer.init(), {"inner": 1, "other": 0}))
    assert 15 <= sum(n >= 50 for n in drawn) <= 25


def test_adopt_drops_the_weights_of_other_parts():
    two, three = mix_of("a", "b"), mix_of("a", "b", "c")
    adopted = three.adopt(two.reweigh(two.init(), {"a": 1, "b": 0}))
    assert take(three, 9, adopted)[0] == take(three, 9)[0]


def test_damaged_weights_are_refused():
    mix = mix_of("a", "b")
    stored = mix.reweigh(mix.init(), {"a": 1, "b": 3}).to_dict()
    stored["carry"]["weights"][1] //= 2
    with pytest.raises(fl.StateError, match="weights"):
        mix.step(fl.State.from_dict(stored))


def test_a_slice_of_a_partition_is_iterated_by_steps():
    pipeline = numbers(9).partition(0, 2).filter(bool)[:4]
    with pytest.raises(fl.PipelineError, match="steps="):
        pipeline.iterate(pipeline.init(), epochs=1)


def test_only_the_window_that_was_open_at_a_ramp_keeps_its_size():
    def pipeline(length, window):
        documents = numbers(200).map(lambda n: np.full(4, n))
        return documents.pack(length, split=True, window=window)

    _, state = take(pipeline(8, 8), 2)
    _, state = take(pipeline(16, 32), 2, pipeline(16, 32).adopt(state))
    assert dict(state.carry)["window"] == (8, 32)


def test_a_passing_failure_in_an_open_window_is_not_taken_for_an_edit():
    failing = set()

    def read(number):
        if number in failing:
            raise ConnectionError
        return number

    def pipeline():
        return numbers(20).map(read).filter(bool).batch(2)

    _, state = take(pipeline(), 2)
    failing.add(15)
    with pytest.raises(fl.SampleError, match="ConnectionError"):
        take(pipeline(), 8, state)


def test_a_substitute_from_a_window_has_draws_of_its_own():
    kept = numbers(8).filter(lambda n: True).random_map(lambda n, rng: rng.random())
    assert len(set(first(kept.exclude([("source", 3)]).batch(8)))) == 8


def test_passing_over_empty_windows_again_keeps_the_counts():
    pipeline = numbers(64).filter(lambda n: n < 4 or n > 40, window=4).batch(3)
    _, state = take(pipeline, 1)
    pipeline.step(state)
    stored = state.to_dict()
    stored["carry"]["~offset"][3] += 1000
    _, after = pipeline.step(fl.State.from_dict(stored))
    assert pipeline.progress(after)[""].samples == 1006


def test_a_record_that_is_alone_in_its_window_can_be_left_out_as_advised():
    def pipeline(*gone):
        return numbers(40).filter(lambda n: n % 4 == 0 and n not in gone, window=4).batch(2)

    excluding = pipeline().exclude([("source", 20)])
    before, state = take(excluding, 2)
    with pytest.raises(fl.PipelineError, match=r"no substitute.*filter.*adopt"):
        excluding.step(state)
    with warnings.catch_warnings(action="error"):
        after, _ = take(pipeline(20), 3, pipeline(20).adopt(state))
    assert flat(before + after) == [0, 4, 8, 12, 16, 24, 28, 32, 36]

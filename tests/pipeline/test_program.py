"""A state's choices decide how the stages build, wherever its steps run."""

import pytest

import functional_loader as fl
from tests.pipeline.running import DOCUMENTS, take


def packed(**options):
    return DOCUMENTS.pack(16, split=True, **options).batch(4, "drop")


def with_window(pipeline, size):
    return pipeline.adopt(fl.State(0, carry=(("=window", (size,)),)))


def tokens(runner, state, steps=6):
    return [batch["tokens"].tolist() for batch in take(runner, steps, state)[0]]


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 2, "executor": "thread"}, {"workers": 2}]
)
def test_one_loader_follows_each_states_own_choices(options):
    pipeline = packed()
    with fl.Loader(pipeline, **options) as loader:
        for size in 8, 12, 8:
            expected = tokens(packed(window=size), fl.State(0))
            assert tokens(loader, with_window(pipeline, size)) == expected
        assert tokens(loader, fl.State(0)) == tokens(packed(window=1024), fl.State(0))


def test_choices_stay_in_the_state_and_are_printed():
    pipeline = packed()
    state = pipeline.skip(with_window(pipeline, 8), 100)
    assert state.epoch and "chosen={'window': 8}" in repr(state)
    stored = fl.State.from_dict(state.to_dict())
    assert packed().adopt(stored) == state
    assert packed().explain(stored) == packed(window=8).explain(stored)


def test_an_argument_that_differs_from_the_states_choice_is_refused():
    with pytest.raises(fl.StateMismatch, match="another ordering"):
        packed(window=1024).step(with_window(packed(), 8))


@pytest.mark.parametrize("numbers", [(), (0,), (8, 8)])
def test_a_corrupt_choice_is_refused(numbers):
    with pytest.raises(fl.StateError, match="'=window' is not one positive integer"):
        packed().step(fl.State(0, carry=(("=window", numbers),)))


def test_hosts_that_chose_differently_cannot_merge():
    with pytest.raises(fl.StateError, match="differ in"):
        fl.State.merge([with_window(packed(), 8), with_window(packed(), 12)])

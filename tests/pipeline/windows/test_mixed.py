"""Windows that are cut from a mix: schedules by tokens, prompt weights and true counts."""

from dataclasses import replace

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import through_json
from tests.pipeline.running import take

FIRST_OF_B = 10**7


def documents(first, longest):
    """Each token is different from all the others."""
    ends = np.cumsum(np.random.default_rng(first).integers(1, longest, 4000))
    return np.split(np.arange(ends[-1]) + first, ends[:-1])


A, B = documents(1, 16), documents(FIRST_OF_B, 60)
ONLY_A, ONLY_B = {"a": 1, "b": 0}, {"a": 0, "b": 1}


def parts(lanes=1):
    return {"a": fl.source(A).shuffle(lanes=lanes), "b": fl.source(B).shuffle(lanes=lanes)}


def tokens(batches):
    return np.concatenate([batch["tokens"][batch["segment_ids"] > 0] for batch in batches])


def first_step_with_b(pipeline, state, steps):
    batches, _ = take(pipeline, steps, state)
    return next(n for n, batch in enumerate(batches) if (batch["tokens"] >= FIRST_OF_B).any())


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("split", [True, False])
def test_a_key_in_tokens_acts_at_the_same_step_wherever_the_pack_stands(split, lanes):
    schedule = {0: ONLY_A, 20 * 8 * 64.0: ONLY_B}
    packed = {name: part.pack(64, split=split) for name, part in parts(lanes).items()}
    inside = fl.mix(packed, schedule, schedule_by="tokens").batch(8)
    mixed = fl.mix(parts(lanes), schedule, by="tokens", schedule_by="tokens")
    after = mixed.pack(64, split=split).batch(8)
    assert first_step_with_b(inside, inside.init(), 30) == 20
    assert first_step_with_b(after, after.init(), 30) in (20, 21)
    resumed = through_json(after.skip(after.init(), 15))
    assert first_step_with_b(after, resumed, 15) in (5, 6)
    given = tokens(take(after, 30)[0])
    assert len(set(given)) == len(given)


def test_tokens_go_on_counting_across_a_ramp():
    def rows(length):
        mixed = fl.mix(parts(), {0: ONLY_A, 20 * 8 * 64: ONLY_B}, schedule_by="tokens")
        return mixed.pack(length, split=True).batch(8)

    state = rows(64).adopt(rows(32).skip(rows(32).init(), 10))
    rest = take(rows(64), 40, state)[0]
    assert (rest[14]["tokens"] < FIRST_OF_B).all() and (rest[16]["tokens"] >= FIRST_OF_B).any()


def test_unpacked_samples_count_by_their_mean_length():
    rows = {"a": fl.source(np.zeros((9, 32), int)), "b": fl.source(np.ones((9, 32), int))}
    mixed = fl.mix(rows, {0: ONLY_A, 320: ONLY_B}, by="tokens", schedule_by="tokens").batch(16)
    assert mixed.step(mixed.init())[0][:, 0].tolist() == [0] * 10 + [1] * 6


def test_keys_that_could_count_either_are_refused():
    schedule = {0: ONLY_A, 9: ONLY_B}
    with pytest.raises(fl.PipelineError, match='schedule_by="tokens" or'):
        fl.mix(parts(), schedule, by="tokens")
    with pytest.raises(fl.PipelineError, match="Pack its samples"):
        fl.mix(parts(), schedule, schedule_by="tokens").batch(2).init()


@pytest.mark.parametrize("lanes", [1, 2])
def test_new_weights_act_at_once_and_lose_no_token(lanes):
    pipeline = fl.mix(parts(lanes), ONLY_A).pack(64, split=True, window=2000).batch(8)
    batches, state = take(pipeline, 5)
    state = through_json(pipeline.reweigh(state, ONLY_B))
    assert first_step_with_b(pipeline, state, 3) == 0
    rng = np.random.default_rng(0)
    for interval in rng.integers(1, 12, 25).tolist():
        more, state = take(pipeline, interval, state)
        batches += more
        state = through_json(pipeline.reweigh(state, {"a": rng.random(), "b": 0.5}))
    given = tokens(batches)
    assert len(set(given)) == len(given) > 0.94 * len(batches) * 8 * 64
    # Each document that the mix has passed was given whole.
    for name, source in ("a", A), ("b", B):
        order = fl.mix(parts(lanes), {"a": name == "a", "b": name == "b"}).batch(
            lanes, collate=list
        )
        drawn = take(order, pipeline.progress(state)[name].samples // lanes * 3 // 4)[0]
        assert len(source) > len(drawn) * lanes > 100
        assert np.isin(np.concatenate([each for row in drawn for each in row]), given).all()


def test_a_state_that_an_earlier_release_reweighed_finishes_its_window():
    pipeline = fl.mix(parts(), ONLY_A).pack(64, split=True, window=2000).batch(8)
    data = pipeline.reweigh(take(pipeline, 5)[1], ONLY_B).to_dict()
    del data["carry"]["weights:promptly"]
    assert first_step_with_b(pipeline, fl.State.from_dict(data), 40) > 20


def test_weights_at_every_step_do_not_multiply_the_work():
    calls = []
    counted = fl.mix(parts(), ONLY_A).map(lambda document: calls.append(1) or document)
    pipeline = counted.pack(64, split=True, window=1000).batch(8)
    state = pipeline.init()
    for step in range(60):
        _, state = pipeline.step(pipeline.reweigh(state, {"a": 100 + step, "b": 1}))
    assert len(calls) < 1.2 * pipeline.progress(state)["a"].samples + 1500


@pytest.mark.parametrize(
    "options",
    [{"split": True}, {}, {"split": True, "lengths": {"a": [*map(len, A)], "b": [*map(len, B)]}}],
)
@pytest.mark.parametrize("lanes", [1, 2])
def test_progress_is_true_at_every_step(lanes, options):
    mixed = fl.mix(parts(lanes), {"a": 2, "b": 1})
    pipeline = mixed.pack(64, window=100, **options).shuffle().batch(4)
    firsts = np.array([document[0] for document in A + B])
    state, batches = pipeline.init(), []
    for _ in range(30):
        batch, state = pipeline.step(through_json(state))
        batches.append(batch)
        given, found = tokens(batches), pipeline.progress(state)
        for name, own in ("a", given[given < FIRST_OF_B]), ("b", given[given >= FIRST_OF_B]):
            begun = len(set(firsts.searchsorted(own, "right")))
            assert found[name] == (begun, pytest.approx(begun / 4000), len(own))
        assert found[""].tokens == len(given)


def test_a_schedule_by_tokens_changes_no_row_before_its_first_key():
    plain = fl.mix(parts(), ONLY_A)
    scheduled = fl.mix(parts(), {0: ONLY_A, 10**9: ONLY_B}, schedule_by="tokens")
    expected, found = (take(m.pack(64, window=50).batch(4), 3)[0] for m in (plain, scheduled))
    assert tokens(found).tolist() == tokens(expected).tolist()


@pytest.mark.parametrize("steps", [1, 9])
def test_tokens_that_a_state_never_counted_stay_unknown(steps):
    pipeline = fl.mix(parts(), ONLY_A).pack(64, window=100).batch(4)
    state = pipeline.skip(pipeline.init(), steps)
    uncounted = replace(state, carry=tuple(e for e in state.carry if "given" not in e[0]))
    counts = pipeline.progress(pipeline.step(uncounted)[1])
    assert (counts["a"].tokens, counts["b"].tokens) == (None, 0)


def test_only_a_schedule_by_tokens_puts_their_count_in_the_state():
    pipeline = fl.mix(parts(), ONLY_A).pack(64, window=50).batch(4)
    assert "tokens" not in dict(pipeline.step(pipeline.init())[1].carry)

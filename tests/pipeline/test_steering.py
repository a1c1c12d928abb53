"""Changing a run midway: `exclude`, `reweigh`, `adopt`, `progress` and `count_steps`."""

import json
import warnings
from collections import Counter, UserList
from dataclasses import replace

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import rows, through_json
from tests.laws.generator import STEPS, generate
from tests.laws.recipe import build, every_call
from tests.pipeline.running import epoch, first, flat, numbers, take

LENGTHS = np.arange(300) % 11 + 1
STREAM = fl.stream([0, 100, 200], lambda at: range(at, at + 100))


def document(number):
    """Its tokens are all different from any other's, and none is 0."""
    return np.arange(LENGTHS[number]) + 100 * (number + 1)


def tokens(batches):
    found = np.concatenate([batch["tokens"].ravel() for batch in batches])
    return found[found > 0].tolist()


def without_notes(state):
    return replace(state, carry=tuple(entry for entry in state.carry if entry[0][0] != "~"))


DOCUMENTS = numbers(300).shuffle().map(document)
PACKED = {
    "whole": DOCUMENTS.pack(16, pad=-1),
    "split": DOCUMENTS.pack(16, split=True, pad=-1).shuffle(),
    "lengths": DOCUMENTS.pack(4, split=True, pad=-1, lengths=LENGTHS),
    "lanes": STREAM.shuffle(lanes=4).map(document).filter(len).pack(16, pad=-1),
    "mix": fl.mix({"a": DOCUMENTS.pack(16, pad=-1)}, {"a": 1}),
}


@pytest.mark.parametrize("kind", PACKED)
def test_excluded_documents_become_padding_and_every_other_token_stays(kind):
    pipeline = PACKED[kind].batch(4, "drop")
    state = pipeline.skip(pipeline.init(), 3)
    bad = pipeline.explain(pipeline.skip(state, 2))[::2]
    gone = [p.index + int((p.name or "part 0")[5:]) + 1 for p in bad]
    without = pipeline.exclude(bad)
    hosts = [take(without.shard(host, 2), 20, state)[0] for host in range(2)]
    for before, *halves in zip(take(pipeline, 20, state)[0], *hosts, strict=True):
        stays = ~np.isin(before["tokens"] // 100, gone)
        for field, filler in {"tokens": -1, "segment_ids": 0, "positions": 0}.items():
            after = np.concatenate([half[field] for half in halves])
            assert after.tolist() == np.where(stays, before[field], filler).tolist()
    assert take(without, 20, state)[1].to_dict() == take(pipeline, 20, state)[1].to_dict()
    assert not set(bad) & set(without.explain(pipeline.skip(state, 2)))


@pytest.mark.parametrize("prompts", [numbers(50).shuffle(), numbers(50).filter(lambda n: n % 5)])
def test_a_retired_prompts_group_gets_one_substitute_and_no_other_row_moves(prompts):
    pipeline = prompts.repeat_each(4).batch(8)
    before, after = (
        np.array(flat(epoch(p))) for p in (pipeline, pipeline.exclude([("source", 7)]))
    )
    assert ((before != after) == (before == 7)).all()
    assert len(set(after[before == 7])) == 1


@pytest.mark.parametrize(
    "batched", [numbers(9).batch(4, "pad"), numbers(9).group(lambda n: n // 8, 4).batch()]
)
def test_an_evaluation_counts_every_record_but_the_excluded(batched):
    batches = epoch(batched.exclude([("source", 2), ("source", 8)]))
    assert flat(data[valid] for data, valid in batches) == [0, 1, 3, 4, 5, 6, 7]


@pytest.mark.filterwarnings("ignore:.* decompresses")
def test_in_any_pipeline_the_rows_without_an_excluded_record_and_the_states_stay():
    tried = 0
    for case in map(generate, range(60)):
        pipeline = build(case.recipe)
        states = [
            state := pipeline.init(case.seed),
            *(s for _, s in pipeline.iterate(state, steps=STEPS - 1)),
        ]
        bad = pipeline.explain(state)[0]
        without = pipeline.exclude([bad])
        if any(call.args == ("replace",) for call in every_call(case.recipe)):
            continue
        try:
            steps = [without.step(state) for state in states[:-1]]
        except fl.PipelineError as error:
            assert "exclude" in str(error)
            continue
        tried += 1
        for state, (batch, after), expected in zip(states, steps, states[1:], strict=False):
            hit = {p.row for p in pipeline.explain(state) if p[1:4] == bad[1:4]}
            pairs = enumerate(zip(rows(batch), rows(pipeline.step(state)[0]), strict=True))
            assert all(new == old for row, (new, old) in pairs if row not in hit)
            assert not any(p.valid and p[1:4] == bad[1:4] for p in without.explain(state))
            assert after == expected
    assert tried > 30


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: numbers(3).exclude([1]), "pairs such as"),
        (lambda: numbers(3).exclude([("web", 1)]), r"only \['source'\]"),
        (lambda: numbers(3).exclude([("source", 3)]), "no record 3"),
        (lambda: STREAM.exclude([("source", 3)]), "name of one part"),
        (lambda: DOCUMENTS.exclude([("source", 3)]).pack(16).filter(len).init(), "above the pack"),
        (lambda: first(numbers(1).exclude([("source", 0)])), "no substitute"),
        (lambda: numbers(1).reweigh(numbers(1).init(), {}), "begins with fl.mix"),
    ],
)
def test_what_cannot_be_done_is_refused(make, why):
    with pytest.raises(fl.PipelineError, match=why):
        make()


def test_an_exclusion_in_a_part_holds_in_its_mix():
    part = numbers(5).exclude([("source", 1)])
    assert set(take(fl.mix({"a": part}, {"a": 1}), 20)[0]) == {0, 2, 3, 4}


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


def two_parts(weights, **options):
    parts = {"low": numbers(1000), "high": STREAM.map(lambda n: n + 1000)}
    return fl.mix(parts, dict(zip(parts, weights, strict=True)), **options)


@pytest.mark.parametrize(
    "finish",
    [
        lambda p: p,
        lambda p: p.filter(bool, window=16),
        lambda p: p.shuffle(lanes=2).filter(bool, window=4),
    ],
)
def test_reweigh_gives_what_a_mix_with_those_weights_would_and_is_remembered(finish):
    pipeline, other = (finish(two_parts(weights)).batch(10) for weights in ((1, 1), (1, 9)))
    _, state = take(pipeline, 3)
    steered = through_json(pipeline.reweigh(state, {"low": 1, "high": 9}))
    with fl.Loader(pipeline, 1, "thread") as loader:
        loader.step(state)
        found = list(loader.iterate(steered, steps=9))
    assert flat(batch for batch, _ in found) == flat(take(other, 9, state)[0])
    assert pipeline.reweigh(pipeline.adopt(found[-1][1]), None) == take(other, 9, state)[1]


def test_reweigh_says_that_a_stored_state_must_be_read_first():
    pipeline = two_parts((1, 1))
    with pytest.raises(fl.StateError, match=r"Expected a State.*from_dict"):
        pipeline.reweigh(pipeline.init().to_dict(), {"low": 1, "high": 2})


def test_weights_for_other_parts_are_refused_until_they_are_replaced():
    state = two_parts((1, 1)).reweigh(two_parts((1, 1)).init(), {"low": 0, "high": 1})
    other = fl.mix({"low": numbers(1000), "new": numbers(3)}, {"low": 1, "new": 0})
    with pytest.raises(fl.StateMismatch, match="weights for other parts"):
        other.step(state)
    assert take(other, 4, other.reweigh(state, {"low": 0, "new": 1}))[0] == [0, 1, 2, 0]


def test_a_loader_that_is_reweighed_every_few_steps_stops_computing_what_is_thrown_away():
    loaded = []
    pipeline = two_parts((1, 1)).map(loaded.append).batch(1)
    state = pipeline.init()
    with fl.Loader(pipeline, 2, "thread", prefetch=8) as loader:
        for step in range(200):
            _, state = loader.step(state)
            if step % 5 == 4:
                state = pipeline.reweigh(state, {"low": step, "high": 50})
    assert len(loaded) <= 200 + 8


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


def test_an_exclusion_in_a_part_leaves_the_other_parts_alone():
    def named(start):
        return fl.source(range(start, start + 5), name="train")

    mix = fl.mix({"a": named(0).exclude([("train", 1)]), "b": named(10)}, {"a": 1, "b": 1})
    assert set(take(mix, 40)[0]) == {0, 2, 3, 4, *range(10, 15)}
    inner = fl.concat([numbers(3), numbers(3)]).exclude([("#1", 1)])
    assert take(fl.concat([inner, numbers(9)]), 15)[0][6:] == list(range(9))


def test_what_explain_lists_can_be_kept_as_json():
    pipeline = STREAM.shuffle().batch(4)
    listed = json.loads(json.dumps(pipeline.explain(pipeline.init())))
    assert not set(first(pipeline)) & set(first(pipeline.exclude(listed)))


def test_weights_by_tokens_are_the_same_after_an_exclusion_and_in_each_partition():
    class Stated(UserList):
        lengths = LENGTHS

    def shares(part):
        mix = fl.mix({"a": part, "b": DOCUMENTS}, {"a": 1, "b": 1}, by="tokens")
        return repr(mix).splitlines()[0]

    longest = [("source", n) for n in np.flatnonzero(LENGTHS > 8)]
    assert shares(DOCUMENTS.exclude(longest)) == shares(DOCUMENTS)
    stated = fl.source(Stated(map(document, range(300))))
    assert shares(stated.partition(0, 11)) == shares(stated.partition(10, 11))


@pytest.mark.parametrize("split", [False, True])
def test_a_ramp_between_windows_is_exact_and_does_not_warn(split):
    def pipeline(length):
        return numbers(64).map(lambda n: np.full(4, n + 1)).pack(length, split=split, window=8)

    before, state = take(pipeline(16), 4)
    with warnings.catch_warnings(action="error"):
        after, _ = take(pipeline(32), 6, pipeline(32).adopt(state))
    assert sorted(tokens(before + after)) == np.arange(1, 65).repeat(4).tolist()

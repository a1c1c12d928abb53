"""`exclude`: the listed records go, and every other row stays in its place."""

import json
import warnings
from collections import UserList

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import rows
from tests.laws.generator import STEPS, generate
from tests.laws.recipe import build, every_call
from tests.pipeline.running import (
    DOCUMENTS,
    LENGTHS,
    STREAM,
    document,
    epoch,
    first,
    flat,
    numbers,
    take,
)


def test_a_substitute_from_a_window_has_draws_of_its_own():
    kept = numbers(8).filter(lambda n: True).random_map(lambda n, rng: rng.random())
    assert len(set(first(kept.exclude([("source", 3)]).batch(8)))) == 8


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.* decompresses")
def test_in_any_pipeline_the_rows_without_an_excluded_record_and_the_states_stay():
    tried = 0
    for case in map(generate, range(60)):
        pipeline = build(case.recipe)
        states = [
            state := case.first(pipeline),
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
        (lambda: numbers(3).exclude(["1"]), "pairs such as"),
        (lambda: numbers(3).exclude([0.5]), "pairs such as"),
        (lambda: numbers(3).exclude(np.ones(2, bool)), "mask of 2 entries"),
        (lambda: numbers(3).exclude(np.array([1, 3])), "no record 3"),
        (lambda: fl.concat([numbers(3)] * 2).exclude([1]), "which source"),
        (lambda: numbers(3).exclude([("web", 1)]), r"only \['source'\]"),
        (lambda: numbers(3).exclude([("source", 3)]), "no record 3"),
        (lambda: STREAM.exclude([("source", 3)]), "name of one part"),
        (
            lambda: DOCUMENTS.exclude([("source", 3)]).pack(16).filter(len).init(),
            "upstream of pack",
        ),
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


def test_a_record_may_be_missing_from_another_source_of_the_same_name():
    parts = [fl.source(range(at, 9), name="web") for at in (7, 0)]
    assert 5 not in epoch(fl.concat(parts).exclude([("web", 5)]))


def test_what_explain_lists_can_be_excluded_where_a_streams_files_share_a_name():
    records = {"a/data.txt": range(4), "b/data.txt": range(4, 8)}
    pipeline = fl.stream(list(records), records.get).batch(8, "pad")
    listed = pipeline.explain(pipeline.init())
    assert (listed[5].index, listed[5].name) == (1, "data.txt (part 1)")
    assert np.flatnonzero(~first(pipeline.exclude([listed[5]])).valid).tolist() == [5]
    with pytest.raises(fl.PipelineError, match=r"'data\.txt' fits 2"):
        pipeline.exclude([("source", 1, "data.txt")])


def test_an_array_of_records_is_taken_whole():
    class Unlisted(np.ndarray):
        def __iter__(self):
            raise AssertionError("Listing a million records would take too long.")

    pipeline = numbers(4).batch(4).exclude(np.array([1, 2]).view(Unlisted), skip=True)
    assert first(pipeline).tolist() == [0, 3]


def test_scores_are_not_taken_for_a_mask():
    with pytest.raises(fl.PipelineError, match=r"or a mask.*not float64\[4\]"):
        numbers(4).exclude(np.array([0.0, 1.0, 1.0, 0.0]))

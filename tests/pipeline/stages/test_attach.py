"""`attach`. `tests/laws` checks its order, with every other stage."""

from collections import Counter

import pytest

import functional_loader as fl
from functional_loader.tools.checking import check
from tests.pipeline.running import epoch, even_mix, failing_on, first, numbers, take

SPEECH = fl.source({"id": range(60)}).shuffle()
NOISE = fl.source(range(100, 107))
BAD_NOISE = NOISE.map(failing_on(103))


def drawn(pipeline, **options):
    return [sample["noise"] for sample in epoch(pipeline, **options)]


@pytest.mark.parametrize("length", [1, 7, 60, 5000])
def test_an_epoch_draws_evenly_whatever_the_length(length):
    lists = drawn(SPEECH.attach("noise", numbers(length), 5))
    counts = Counter(number for own in lists for number in own)
    assert {len(own) for own in lists} == {5}
    assert len(counts) == min(length, 300)
    assert max(counts.values()) - min(counts.values()) <= 1


def test_each_epoch_and_seed_draws_anew_from_all_of_a_long_pipeline():
    pipeline = SPEECH.attach("noise", numbers(10**12))
    runs = drawn(pipeline), drawn(pipeline, number=1), drawn(pipeline, seed=1)
    assert len({number for run in runs for number in run}) == 180
    assert min(map(max, runs)) > 10**11


def test_the_other_pipelines_maps_draw_anew_for_each_use_of_a_record():
    crops = numbers(1).random_map(lambda _, rng: rng.random())
    lists = drawn(SPEECH.flat_map(lambda sample: [sample] * 2).attach("noise", crops, 2))
    assert len({crop for own in lists for crop in own}) == 240


def test_it_changes_neither_the_order_nor_the_state():
    plain, state = take(SPEECH.batch(4), 3)
    attached, after = take(SPEECH.attach("noise", NOISE).batch(4), 3)
    assert [b["id"].tolist() for b in attached] == [b["id"].tolist() for b in plain]
    assert after == state


def test_a_shard_reads_only_its_own_rows_noise():
    read = []
    noise = NOISE.map(lambda n: read.append(n) or n)
    assert first(SPEECH.attach("noise", noise).batch(8).shard(1, 4))["noise"].tolist() == read


def test_explain_lists_both_records():
    pipeline = SPEECH.attach("noise", NOISE).batch(1)
    batch, listed = first(pipeline), pipeline.explain(pipeline.init())
    expected = [("source", batch["id"][0]), ("noise", batch["noise"][0] - 100)]
    assert [(placed.source, placed.index) for placed in listed] == expected


def test_a_bad_clip_is_blamed_on_the_noise():
    pipeline = SPEECH.attach("noise", BAD_NOISE).batch(4)
    with pytest.raises(fl.SampleError, match="failed on record 3 of 'noise'") as caught:
        epoch(pipeline)
    assert caught.value.record == 3
    blamed = {record for fault in check(pipeline, 0, 0).faults for record in fault.records}
    assert blamed == {("noise", 3, None)}


def test_a_map_that_fails_downstream_names_both():
    pipeline = SPEECH.attach("noise", NOISE).map(failing_on(103), field="noise")
    with pytest.raises(fl.SampleError, match=r"record \d+, record 3 of 'noise'"):
        epoch(pipeline)


@pytest.mark.parametrize(
    "pipeline",
    [
        SPEECH.attach("noise", BAD_NOISE.on_error("replace")),
        SPEECH.attach("noise", BAD_NOISE.exclude([("source", 3)])),
        SPEECH.attach("noise", BAD_NOISE).exclude([("noise", 3)]),
    ],
)
def test_a_bad_clip_can_be_passed_over_with_no_speech_lost(pipeline):
    samples = epoch(pipeline)
    assert sorted(sample["id"] for sample in samples) == list(range(60))
    assert {sample["noise"] for sample in samples} == {100, 101, 102, 104, 105, 106}


@pytest.mark.parametrize("action", ["skip", "replace"])
def test_on_error_downstream_goes_on_and_logs_the_noise(action, caplog):
    noises = drawn(SPEECH.attach("noise", BAD_NOISE).on_error(action))
    assert 103 not in noises
    assert len(noises) in ((60,) if action == "replace" else (51, 52))
    assert all(" record 3 of 'noise': " in message for message in caplog.messages)
    assert caplog.messages


def test_a_substitute_in_a_group_gets_another_clip():
    groups = SPEECH.group(lambda sample: sample["id"] % 2, 6)
    batches = epoch(groups.attach("noise", BAD_NOISE).on_error("replace").batch())
    assert len(batches) == 10
    assert not any(103 in batch.data["noise"] for batch in batches)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SPEECH.attach("noise", [1, 2]), "takes a pipeline, not a list"),
        (lambda: SPEECH.attach(3, NOISE), "name must be"),
        (lambda: SPEECH.attach("noise", NOISE, 0), "count must be"),
        (lambda: SPEECH.attach("noise", NOISE.on_error("skip")), r'use on_error\("replace"\)'),
        (lambda: SPEECH.attach("noise", NOISE.batch(2)), "needs a pipeline with an index"),
        (lambda: SPEECH.attach("noise", NOISE.partition(0, 2)), "Leave out its lanes= or"),
        (lambda: SPEECH.attach("noise", NOISE[:0]), "nothing to draw"),
        (lambda: SPEECH.batch(2).attach("noise", NOISE), "upstream of batch"),
        (lambda: SPEECH.attach("a", NOISE).attach("a", NOISE), "Use another name"),
        (lambda: even_mix(SPEECH).attach("a", NOISE), "Use another name"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises(fl.PipelineError, match=message):
        make()


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [(numbers(3), "Make it a dict"), (SPEECH.map(lambda _: {"noise": 0}), "of that name already")],
)
def test_a_sample_that_has_no_room_for_it_is_never_skipped(pipeline, message):
    with pytest.raises(fl.SampleError, match=message):
        epoch(pipeline.attach("noise", NOISE).on_error("skip"))


def test_stated_measures_still_hold_where_only_the_noise_is_replaced():
    lists = epoch(SPEECH.attach("noise", BAD_NOISE.on_error("replace")).combine([1] * 60, 4))
    assert sorted(sample["id"] for own in lists for sample in own) == list(range(60))


def test_a_cache_refuses_its_draws(tmp_path):
    with pytest.raises(fl.PipelineError, match=r"attach.*would depend on the seed"):
        fl.cache(fl.source({"id": range(4)}).attach("noise", NOISE), tmp_path, version="1")


def test_explain_lists_what_is_attached_within_a_side_of_a_zip():
    side = fl.source([{"id": n} for n in range(4)]).attach("extra", fl.source(range(50)))
    pipeline = fl.zip({"left": side, "right": fl.source(range(4))})
    state = pipeline.skip(pipeline.init(), 2)
    pair, _ = pipeline.step(state)
    assert [placed.index for placed in pipeline.explain(state)] == [2, pair["left"]["extra"], 2]


def test_a_pipeline_in_lanes_cannot_be_attached():
    with pytest.raises(fl.PipelineError, match="Leave out its lanes="):
        fl.source([{"x": 1}]).attach("noise", numbers(8).shuffle(lanes=2))

"""`on_error`: which failures it replaces or skips."""

import logging

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import epoch, failing_on, first, lists, numbers, odd, take


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("action", ["skip", "replace"])
def test_on_error_takes_the_errors_that_it_is_told_to(action, workers, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    texts = fl.source(["a", "gone", "b", "c"]).map(lambda name: (tmp_path / name).read_text())
    with pytest.raises(fl.SampleError, match="FileNotFoundError"):
        epoch(texts.on_error(action, errors=[PermissionError]))
    pipeline = texts.on_error(action, errors=FileNotFoundError).batch(4)
    with fl.Loader(pipeline, workers) as loader:
        batch, _ = loader.step(pipeline.init())
    assert (set(batch), len(batch)) == ({"a", "b", "c"}, 3 if action == "skip" else 4)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda p: p.on_error("replace"),
        lambda p: fl.concat([p[:20].on_error("replace"), p[20:].on_error("replace")]),
        lambda p: fl.concat([p[:20], p[20:]]).on_error("replace"),
    ],
)
def test_a_substitute_never_has_the_weight_0(arrange):
    weights = np.isin(np.arange(40), [3, 4, 25, 26]).astype(float)
    samples = epoch(arrange(numbers(40).map(failing_on(3, 25))).sample(weights, 200))
    assert (len(samples), set(samples)) == (200, {4, 26})


NUMBERS = np.arange(70 * 2).reshape(70, 2)


def test_a_substitute_that_a_map_keeps_is_copied_for_the_next_map():
    kept = np.zeros(2)

    def constant(row):
        if row[0] % 4:
            raise ValueError("bad")
        return kept

    def bump(row):
        row += 1
        return row

    pipeline = fl.source(NUMBERS).map(constant).on_error("replace").map(bump).batch(16)
    assert (pipeline.step(pipeline.init())[0] == 1).all()
    assert not kept.any()


def test_replace_keeps_the_length_and_the_other_rows_and_logs_the_record(caplog):
    pipeline = numbers(50).map(failing_on(3, 4)).on_error("replace")
    samples = epoch(pipeline)
    assert samples[:3] + samples[5:] == [n for n in range(50) if n not in (3, 4)]
    assert not {3, 4} & set(samples)
    assert caplog.record_tuples[0][:2] == ("functional_loader", logging.WARNING)
    assert caplog.messages[0].startswith("replaced record 3: ")
    assert epoch(pipeline) == samples != epoch(pipeline, number=1)


def test_skip_leaves_out_the_record_and_logs_it_once(caplog):
    assert epoch(numbers(5).map(failing_on(0, 4)).on_error("skip")) == [1, 2, 3]
    assert [line.split(":")[0] for line in caplog.messages] == [
        "skipped record 0",
        "skipped record 4",
    ]


def test_on_error_covers_only_the_stages_above_it():
    for action in ("skip", "replace"):
        with pytest.raises(fl.SampleError, match="record 1"):
            epoch(numbers(3).on_error(action).map(failing_on(1)))


def test_limits():
    tried = []
    hopeless = numbers(9).map(lambda n: tried.append(n) or 1 / 0)
    for limit, tries in [(None, 16), (2, 2)]:
        tried.clear()
        with pytest.raises(fl.SampleError, match=rf"tried {tries} substitutes.*ZeroDivision"):
            first(hopeless.on_error("replace", limit=limit))
        assert len(tried) == 1 + tries
    twice = numbers(9).map(failing_on(1, 5))
    assert len(epoch(twice.on_error("skip", limit=2))) == 7
    with pytest.raises(fl.SampleError, match=r"over 1 failures.*record 5"):
        epoch(twice.on_error("skip", limit=1))


def test_skip_passes_over_documents_that_pack_refuses():
    documents = fl.source([[1], [2] * 9, "text", [3]])
    assert first(documents.pack(3).on_error("skip"))["tokens"].tolist() == [1, 3, 0]


def groups(action, remainder, *bad):
    """Batches of 4 odd or 4 even numbers, in which the `bad` ones cannot be decoded."""
    grouped = numbers(16).group(odd, 4, remainder=remainder)
    return grouped.map(failing_on(*bad)).on_error(action).map(lambda n: n + 100).batch()


def test_a_substitute_in_a_group_has_the_same_key_on_every_host(caplog):
    pipeline = groups("replace", "drop", 3, 5)
    batches, sound = lists(epoch(pipeline)), lists(epoch(groups("replace", "drop")))
    assert [batches[n] for n in (0, 2, 3)] == [sound[n] for n in (0, 2, 3)]
    assert batches[1][::3] == [101, 107] and set(batches[1]) <= {101, 107, 109, 111, 113, 115}
    assert caplog.messages[0].startswith("replaced record 3")
    halves = [lists(epoch(pipeline.shard(index, 2))) for index in range(2)]
    assert [a + b for a, b in zip(*halves, strict=True)] == batches
    with fl.Loader(pipeline, 1) as loader:
        assert lists(batch for batch, _ in loader.iterate(pipeline.init(), epochs=1)) == batches


def test_a_skipped_row_of_a_group_is_left_out_or_marked_invalid():
    assert lists(epoch(groups("skip", "drop", 3)))[1] == [101, 105, 107]
    for shard, valid in enumerate([[True, False], [True, True]]):
        assert epoch(groups("skip", "pad", 3).shard(shard, 2))[1].valid.tolist() == valid
    with pytest.raises(fl.SampleError, match=r"left no row.*replace"):
        epoch(groups("skip", "keep", 1, 3, 5, 7))


@pytest.mark.parametrize("action", ["skip", "replace"])
def test_on_error_can_be_added_to_groups_at_the_step_that_failed(action):
    fragile = numbers(16).group(odd, 4).map(failing_on(3))
    _, state = take(fragile.batch(), 1)
    with pytest.raises(fl.SampleError, match="on_error"):
        fragile.batch().step(state)
    assert 3 not in fragile.on_error(action).batch().step(state)[0].data


@pytest.mark.parametrize("action", ["skip", "replace"])
def test_a_sample_whose_key_fails_is_left_out_of_the_groups(action):
    keyed = numbers(6).group(lambda n: odd(failing_on(2)(n)), 3, remainder="keep")
    assert lists(epoch(keyed.on_error(action).batch())) == [[1, 3, 5], [0, 4]]


def test_a_group_with_no_sound_sample_of_its_key_says_so():
    with pytest.raises(fl.SampleError, match=r"no other sound sample with this key.*filter"):
        epoch(groups("replace", "pad", *range(1, 16, 2)))

"""`on_error`: which failures it replaces or skips."""

import logging

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import epoch, failing_on, first, numbers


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

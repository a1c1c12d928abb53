"""Failures of user code, and `on_error`."""

import errno
import logging

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import epoch, failing_on, first, flat, lists, numbers, take

SHAPES = {
    "map": lambda check: numbers(8).map(check, name="check"),
    "above a window": lambda check: numbers(8).map(check, name="check").filter(lambda _: True),
    "filter": lambda check: numbers(8).filter(lambda n: check(n) >= 0, name="check"),
    "flat_map": lambda check: numbers(8).flat_map(lambda n: [check(n)], name="check"),
    "stream": lambda check: fl.stream([8], lambda n: (check(i) for i in range(n)), name="check"),
    "part": lambda check: fl.mix({"a": SHAPES["filter"](check)}, {"a": 1}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("error", [ValueError, StopIteration, SystemExit])
def test_a_failure_is_raised_at_its_own_step_with_its_record_stage_and_traceback(shape, error):
    pipeline = SHAPES[shape](failing_on(4, error=error)).batch(2)
    batches, state = take(pipeline, 2)
    assert lists(batches) == [[0, 1], [2, 3]]
    with pytest.raises(fl.SampleError, match=r"(?s)'check' failed on record 4.*, in check\n") as e:
        pipeline.step(state)
    assert (e.value.stage, e.value.record) == ("check", 4)
    assert error in (type(e.value.__cause__), type(e.value.__cause__.__cause__))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_state_can_be_used_again_once_the_fault_is_gone(shape):
    bad = {5}
    pipeline = SHAPES[shape](lambda n: failing_on(*bad)(n)).batch(2)
    _, state = take(pipeline, 2)
    with pytest.raises(fl.SampleError):
        pipeline.step(state)
    bad.clear()
    assert flat(take(pipeline, 2, state)[0]) == [4, 5, 6, 7]


@pytest.mark.parametrize("shape", ["flat_map", "stream"])
def test_a_failure_in_a_dropped_tail_does_not_shorten_the_epoch_in_silence(shape):
    with pytest.raises(fl.SampleError, match="record 4"):
        pipeline = SHAPES[shape](failing_on(4)).flat_map(lambda n: [n] * (4 if n == 4 else n < 4))
        epoch(pipeline.batch(4, "drop"))


@pytest.mark.parametrize(
    "finish", [lambda p: p.flat_map(list).batch(4), lambda p: p.pack(4).batch(2)]
)
def test_a_new_failure_before_a_resumed_place_is_raised_and_shifts_nothing(finish):
    def pipeline(*bad):
        return finish(numbers(20).map(failing_on(*bad, error=TimeoutError)).map(lambda n: [n] * 2))

    _, state = take(pipeline(), 2)
    with pytest.raises(fl.SampleError, match="record 0"):
        pipeline(0).step(state)


def test_failures_in_and_below_collate_name_the_batch():
    for pipeline in (numbers(4).batch(2, collate=int), numbers(4).batch(2).map(float)):
        with pytest.raises(fl.SampleError, match="the batch at position 0 of epoch 0: TypeError"):
            first(pipeline)


def test_ctrl_c_passes_through():
    with pytest.raises(KeyboardInterrupt):
        first(numbers(2).map(failing_on(0, error=KeyboardInterrupt)).on_error("skip"))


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


@pytest.mark.parametrize("action", ["skip", "replace"])
@pytest.mark.parametrize(
    "error",
    [MemoryError, TimeoutError, ConnectionError, ImportError, lambda why: OSError(errno.EIO, why)],
)
def test_a_failure_that_another_try_might_not_repeat_is_never_passed_over(action, error):
    with pytest.raises(fl.SampleError, match="no use for 1"):
        epoch(numbers(3).map(failing_on(1, error=error)).on_error(action))
    assert 1 not in epoch(numbers(3).map(failing_on(1, error=OSError)).on_error(action))


@pytest.mark.parametrize(
    "arrange", [lambda p: p, lambda p: p.shuffle(), lambda p: p.partition(1, 2)]
)
def test_a_streams_reader_cannot_be_skipped_since_the_rest_of_its_part_would_go(arrange):
    with pytest.raises(fl.SampleError, match="no use for 4"):
        take(arrange(SHAPES["stream"](failing_on(4))).on_error("skip"), 8)


def test_skip_passes_over_documents_that_pack_refuses():
    documents = fl.source([[1], [2] * 9, "text", [3]])
    assert first(documents.pack(3).on_error("skip"))["tokens"].tolist() == [1, 3, 0]


def test_a_damaged_block_fails_only_the_steps_that_need_it():
    class Damaged:
        blocks = 2

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.read_block(index, index + 1)[0]

        def read_block(self, start, stop):
            if start // 2 == 1:
                raise fl.SourceError("data.bin is damaged")
            return np.arange(start, stop)

    pipeline = fl.source(Damaged())
    samples, state = take(pipeline, 2)
    assert samples == [0, 1]
    with pytest.raises(fl.SourceError, match=r"data\.bin"):
        pipeline.step(state)
    assert flat(epoch(pipeline.on_error("skip").batch(3))) == [0, 1, 4, 5]

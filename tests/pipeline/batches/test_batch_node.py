"""Batches as the items of a slice or of another batch. `tests/laws` checks their order."""

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.errors import EmptyEpoch
from functional_loader.tools.checking import check
from tests.pipeline.running import epoch, even_mix, failing_on, lists, numbers, odd, take


def test_a_second_batch_stacks_whole_batches_after_their_maps():
    pipeline = numbers(12).batch(2).map(np.negative).batch(3)
    assert lists(epoch(pipeline)) == (-np.arange(12)).reshape(2, 3, 2).tolist()
    assert pipeline.steps_per_epoch == 2


def test_padded_batches_stack_with_their_flags():
    (batch,) = epoch(numbers(3).batch(2, "pad").batch(2))
    assert batch.data.tolist() == [[0, 1], [2, 2]]
    assert batch.valid.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize(
    ("followed", "rows"),
    [
        (numbers(5).batch(2, "drop").batch(2), 4),
        (numbers(5).batch(2, "wrap").batch(2), 6),
        (numbers(5).batch(2).batch(2, collate=list), 5),
    ],
)
def test_a_short_batch_is_refused_for_stacking_and_the_advice_works(followed, rows):
    with pytest.raises(fl.PipelineError, match=r'remainder="drop", "wrap".*collate=list'):
        numbers(5).batch(2).batch(2)
    assert sum(len(inner) for outer in epoch(followed) for inner in outer) == rows


def test_a_slice_of_batches_shortens_every_epoch():
    whole = numbers(20).shuffle().batch(4)
    assert whole[:2].steps_per_epoch == 2
    assert whole[:9].steps_per_epoch == 5
    taken, state = take(whole[:2], 6)
    assert lists(taken) == [b for n in range(3) for b in lists(epoch(whole, number=n))[:2]]
    assert (state.epoch, state.cursor) == (3, 0)


def test_a_slice_that_keeps_every_wrapped_batch_loses_and_repeats_nothing():
    for whole in (numbers(7).batch(3, "wrap"), numbers(2).batch(5, "wrap")):
        assert lists(take(whole[:9], 12)[0]) == lists(take(whole, 12)[0])


def test_shard_may_stand_before_or_after_a_slice_of_batches():
    whole = numbers(20).filter(odd).batch(4, "drop")
    assert lists(epoch(whole[:2].shard(1, 2))) == [[5, 7], [13, 15]]
    assert lists(epoch(whole.shard(1, 2)[:2])) == [[5, 7], [13, 15]]


def test_a_host_loads_only_its_own_inner_batches():
    loaded = []
    pipeline = numbers(8).map(lambda n: loaded.append(n) or n).batch(2).batch(4).shard(1, 2)
    assert lists(epoch(pipeline)) == [[[4, 5], [6, 7]]]
    assert loaded == [4, 5, 6, 7]


def test_a_state_that_counts_batches_is_refused_where_it_would_count_samples():
    _, state = take(numbers(24).batch(2).batch(3), 1)
    for other in (numbers(24).batch(2), numbers(24).batch(4).batch(3)):
        with pytest.raises(fl.StateMismatch, match="another ordering"):
            other.step(state)
    assert numbers(24).batch(2).batch(1).step(state)[0].tolist() == [[6, 7]]


def test_progress_counts_the_samples_within_nested_batches():
    pipeline = numbers(24).batch(2).batch(3)
    assert pipeline.progress(take(pipeline, 2)[1])[""].samples == 12


def test_a_failure_in_an_inner_batch_names_its_record():
    pipeline = numbers(8).map(failing_on(5, 4)).batch(2).batch(2)
    with pytest.raises(fl.SampleError, match="failed on record 4"):
        epoch(pipeline)
    assert [fault.records[0].index for fault in check(pipeline, 0, 0).faults] == [4, 5]


def test_a_mix_of_batches_can_be_batched():
    (batch,), _ = take(even_mix(numbers(4).batch(2), numbers(14)[10:].batch(2)).batch(8), 1)
    assert {tuple(row) for row in batch.tolist()} == {(0, 1), (2, 3), (10, 11), (12, 13)}


def test_an_empty_epoch_has_an_error_class_of_its_own():
    with pytest.raises(EmptyEpoch, match="keeps nothing"):
        take(numbers(4).filter(lambda _: False).batch(2)[:1], 1)


@pytest.mark.parametrize(
    ("rows", "remainder"),
    [
        (numbers(2**50), "keep"),
        (numbers(5), "pad"),
        (numbers(5), "wrap"),
        (even_mix(numbers(5)), "keep"),
    ],
)
def test_a_batch_past_the_limit_is_refused_at_once(rows, remainder):
    with pytest.raises(fl.PipelineError, match=r"1,099,511,627,776 rows, and the limit is 2\*\*31"):
        rows.batch(2**40, remainder)


def test_a_huge_size_may_stand_for_a_whole_epoch():
    assert lists(epoch(numbers(3).batch(2**40))) == [[0, 1, 2]]
    assert lists(epoch(numbers(4).filter(odd).batch(2**40))) == [[1, 3]]

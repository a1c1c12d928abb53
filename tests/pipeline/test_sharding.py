"""What the trainers add to a pipeline: its shard, and a flag for each row that is not filler."""

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.pipeline.sharding import check_each_record_once, flagged, sharded
from tests.pipeline.running import epoch, even_mix, first, lists, numbers


def test_the_shard_goes_between_the_last_batch_and_its_maps():
    assert lists(epoch(sharded(numbers(8).batch(4).map(np.cumsum)[:1], 1, 2))) == [[2, 5]]
    assert lists(epoch(sharded(numbers(4).batch(2).batch(2), 1, 2))) == [[[2, 3]]]
    assert first(sharded(even_mix(numbers(4).batch(4)).map(np.cumsum), 1, 2)).tolist() == [2, 5]


def test_flags_pass_a_map_that_runs_another_flagged_pipeline():
    other = flagged(numbers(1).batch(2), 1, 2, drops=False, fills=True)

    def total(batch):
        assert first(other)[1] == b"\0"
        return int(batch.sum())

    pipeline = flagged(numbers(7).batch(4).map(total)[:2], 1, 2, drops=True, fills=True)
    assert epoch(pipeline) == [(5, b"\1\1"), (6, b"\1\0")]


def test_filler_inside_a_row_is_refused():
    with pytest.raises(fl.PipelineError, match='first batch remainder="drop"'):
        flagged(numbers(7).batch(2, "pad").batch(2), 0, 2, drops=True, fills=True)
    followed = flagged(numbers(7).batch(2, "drop").batch(2), 0, 2, drops=True, fills=True)
    assert [batch.tolist() for batch, _ in epoch(followed)] == [[[0, 1]], [[4, 5]]]


def test_an_evaluation_that_drops_records_in_an_inner_batch_is_refused():
    with pytest.raises(fl.PipelineError, match="each record once"):
        check_each_record_once(numbers(7).batch(2, "drop").batch(3))


@pytest.mark.parametrize(
    "make",
    [
        lambda remainder: numbers(7).group(np.arange(7) % 2, 2, remainder=remainder).batch(),
        lambda remainder: even_mix(numbers(7).batch(2, remainder), length="once"),
    ],
)
def test_an_evaluation_may_drop_no_records_in_a_group_or_a_part(make):
    with pytest.raises(fl.PipelineError, match=r'each record once\. Use remainder="pad"'):
        check_each_record_once(make("drop"))
    check_each_record_once(make("pad"))

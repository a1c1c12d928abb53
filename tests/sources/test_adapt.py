import numpy as np
import pytest

import functional_loader as fl

MASKED = np.ma.masked_equal(np.float32([[1, 9], [9, 4]]), 9)


def first_batch(rows):
    pipeline = rows.batch(2)
    return pipeline.step(pipeline.init())[0]


@pytest.mark.parametrize(
    "rows",
    [fl.source(MASKED), fl.source(list(MASKED)), fl.source(range(2)).map(MASKED.__getitem__)],
)
def test_masked_floats_become_nan(rows):
    batch = first_batch(rows)
    np.testing.assert_array_equal(batch, np.float32([[1, np.nan], [np.nan, 4]]), strict=True)


def test_masked_times_become_nat_and_an_empty_mask_changes_nothing():
    times = np.ma.array(np.array([1, 2], "M8[D]"), mask=[False, True])
    batch = first_batch(fl.source({"time": times, "n": np.ma.array([5, 6], mask=False)}))
    assert np.isnat(batch["time"]).tolist() == [False, True] and batch["n"].tolist() == [5, 6]


def test_masked_integers_are_refused_with_ways_to_read_them():
    integers = MASKED.astype(int)
    with pytest.raises(fl.PipelineError, match=r"array\.filled.*astype\(float\).*array\.data"):
        fl.source(integers)
    assert np.isnan(first_batch(fl.source(integers.astype(float)))).sum() == 2
    assert first_batch(fl.source(integers.data)).tolist() == [[1, 9], [9, 4]]

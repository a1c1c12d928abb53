"""The sets of records behind `exclude`: what they hold, and how much memory they take."""

import pickle
import tracemalloc

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.pipeline.record_sets import RecordSet


@pytest.mark.parametrize("listed", [[], [0], [7, 8, 3, 3], [5, 10**6], [2**61, 9, 9]])
def test_a_set_holds_just_its_records(listed):
    records = RecordSet(np.array(listed, np.int64))
    asked = [*range(20), 10**6, 10**6 + 1, 2**61, 2**62]
    expected = [n in listed for n in asked]
    assert [n in records for n in asked] == records.holds(np.array(asked)).tolist() == expected
    assert len(records) == len(set(listed))


def test_a_later_edit_of_the_mask_changes_nothing():
    mask = np.array([True, False, False])
    pipeline = fl.source(range(3)).batch(3).exclude(mask, skip=True)
    mask[1] = True
    assert pipeline.step(pipeline.init())[0].tolist() == [1, 2]


def test_a_million_records_travel_to_a_worker_in_a_bit_each():
    pipeline = fl.source(range(2 * 10**6)).batch(8).exclude(np.arange(0, 2 * 10**6, 2))
    assert len(pickle.dumps(pipeline)) < 260_000


@pytest.mark.parametrize("samples", [fl.source(range(10**6)), fl.stream([10**6], range)])
def test_lanes_share_one_set(samples):
    pipeline = samples.shuffle(lanes=64).filter(bool)
    tracemalloc.start()
    pipeline.batch(64).exclude(np.arange(100_000)).progress(fl.State(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import epoch, first

SIZES = {4: 8, 8: 4, 16: 2}
SAMPLES = [{"id": n, "tokens": [n + 1] * (n * 7 % 17), "text": str(n)} for n in range(100)]


@pytest.mark.parametrize("lengths", [None, [len(sample["tokens"]) for sample in SAMPLES]])
def test_each_sample_comes_once_in_its_least_bucket_and_all_hosts_have_one_shape(lengths):
    pipeline = fl.source(SAMPLES).shuffle().bucket(SIZES, pad=-1, lengths=lengths, window=30)
    seen = []
    for batches in zip(*(epoch(pipeline.shard(index, 2)) for index in range(2)), strict=True):
        ((rows, width),) = {batch.data["tokens"].shape for batch in batches}
        assert 2 * rows == SIZES[width]
        for data, valid in batches:
            for row in np.flatnonzero(valid):
                tokens = SAMPLES[int(data["text"][row])]["tokens"]
                assert width == min(boundary for boundary in SIZES if boundary >= len(tokens))
                assert data["tokens"][row].tolist() == tokens + [-1] * (width - len(tokens))
                seen.append(data["id"][row])
    assert sorted(seen) == list(range(100))


def test_field_chooses_what_is_measured_and_padded():
    source = fl.source([{"a": [1], "b": [1, 2, 3], "fixed": np.zeros(9)}])
    batch = first(source.bucket({2: 1, 4: 1}, field=["a", "b"], pad={"b": -1})).data
    assert [batch[name].tolist() for name in "ab"] == [[[1, 0, 0, 0]], [[1, 2, 3, -1]]]
    assert batch["fixed"].shape == (1, 9)


@pytest.mark.parametrize(
    ("samples", "options", "why"),
    [
        ([[1], [1] * 17], {}, "record 1: its length, 17, fits no bucket"),
        ([[1], [1, 2]], {"lengths": [1, 3]}, "record 1: its length is 2, but lengths= says 3"),
        (["text"], {}, "record 0: it needs arrays or lists of numbers"),
        ([{"a": [1]}], {"field": "b"}, "record 0: there is no field 'b'"),
    ],
)
def test_a_sample_that_fits_no_bucket_is_named(samples, options, why):
    with pytest.raises(fl.SampleError, match=why):
        epoch(fl.source(samples).bucket(SIZES, **options))

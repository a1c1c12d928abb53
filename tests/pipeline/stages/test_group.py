import numpy as np
import pytest

import functional_loader as fl
from functional_loader.tools.checking import Findings, check
from tests.pipeline.running import epoch, first, flat, numbers, odd, take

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


@pytest.mark.parametrize(("remainder", "count"), [("pad", 100), ("drop", 96)])
def test_groups_hold_one_key_and_a_host_decodes_only_its_rows(remainder, count):
    decoded, seen, sizes = [], [], {0: 16, 1: 4, 2: 8}
    groups = numbers(100).shuffle().group(lambda n: np.int64(n % 3), sizes, remainder=remainder)
    pipeline = groups.map(lambda n: decoded.append(n) or n).batch()
    for host in range(2):
        decoded.clear()
        batches = epoch(pipeline.shard(host, 2))
        for batch in batches:
            rows, valid = batch if remainder == "pad" else (batch, slice(None))
            assert {sizes[n % 3] for n in rows} == {2 * len(rows)}
            seen += rows[valid].tolist()
        assert set(decoded) == set(flat(b.data if remainder == "pad" else b for b in batches))
    assert len(seen) == len(set(seen)) == count


def test_a_key_that_has_no_size_is_named():
    with pytest.raises(fl.SampleError, match=r"record 1: its key, 1, has no size.*\[0\]"):
        first(numbers(2).group(odd, {0: 1}).batch())


def test_the_batch_below_a_group_prints_as_it_is_written():
    assert repr(numbers(2).group(odd, 2).batch()).endswith(".group(odd, 2)\n  .batch()")


class Scalar:
    """Like a tensor of no dimensions, it is equal to nothing but itself in a dict."""

    shape = ()

    def __init__(self, number):
        self.item = lambda: number


def test_the_items_of_a_key_that_is_a_tuple_count_by_their_values():
    groups = numbers(4).group(lambda n: ("side", Scalar(n % 2)), 2, remainder="keep")
    assert [batch.tolist() for batch in epoch(groups.batch())] == [[0, 2], [1, 3]]


@pytest.mark.parametrize("item", [[3, 4], np.arange(2), float("nan")])
def test_a_key_with_an_unfit_item_names_its_record(item):
    with pytest.raises(fl.SampleError, match="record 0: its key must be a number, text or"):
        first(numbers(2).group(lambda _: ("side", item), 2).batch())


SPEECH = [{"sound": np.ones((80, n)), "text": [7] * (n // 20)} for n in (60, 70, 130)]


def test_bucket_pads_the_axis_and_the_fields_that_it_is_told_to():
    options = {"field": "sound", "axis": -1, "collate": fl.PadToLongest()}
    source = fl.source(SPEECH)
    (batch,) = epoch(source.bucket({100: 3}, too_long="truncate", remainder="drop", **options))
    assert (batch["sound"].shape, batch["text"].shape) == ((3, 80, 100), (3, 6))
    assert batch["sound"][:, 0].sum(axis=1).tolist() == [60, 70, 100]
    assert first(source.bucket({100: 3}, too_long="skip", **options)).valid.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("samples", "why", "followed", "shapes"),
    [
        ([np.ones((80, 60)), np.ones((80, 70))], "axis=-1", {"axis": -1}, [(2, 80, 100)]),
        ([np.ones((1, 60))] * 2, "axis=-1", {"axis": -1}, [(2, 1, 100)]),
        ([np.ones((60, 80))] * 2, "axis=0", {"axis": 0}, [(2, 100, 80)]),
        ([np.ones((60, 80))] * 2, "axis=0", {"lengths": [60, 60]}, [(2, 100, 80)]),
        (
            [{"sound": np.ones(n), "speaker": np.ones(10)} for n in (90, 10)],
            "field='sound'",
            {"field": "sound"},
            [(2, 100), (2, 10)],
        ),
    ],
)
def test_bucket_does_not_guess_which_axis_or_field_is_the_length(samples, why, followed, shapes):
    with pytest.raises(fl.SampleError, match=why):
        first(fl.source(samples).bucket({100: 2}))
    batch = first(fl.source(samples).bucket({100: 2}, **followed)).data
    assert [a.shape for a in (batch.values() if isinstance(batch, dict) else [batch])] == shapes


def one_in_ten(number):
    return "rare" if number % 10 == 0 else "common"


@pytest.mark.parametrize(
    "batches",
    [
        lambda **options: numbers(400).group(one_in_ten, 8, **options).batch(),
        lambda **options: (
            numbers(400)
            .map(lambda n: {"n": n, "tokens": [1] * (1 + (n % 10 == 0))})
            .bucket({1: 8, 2: 8}, **options)
            .map(lambda batch: batch["n"])
        ),
    ],
)
def test_a_new_run_refuses_to_drop_every_sample_of_a_key(batches):
    starved = batches(remainder="drop", window=40)
    with pytest.raises(
        fl.PipelineError, match=r"has 4 samples for a batch of 8.*window=.*drop_rare"
    ):
        first(starved)
    assert sum(n % 10 == 0 for n in flat(epoch(batches(remainder="drop", window=80)))) == 40

    accepted = batches(remainder="drop", window=40, drop_rare=True)
    assert not any(n % 10 == 0 for n in flat(epoch(accepted)))
    _, stored = take(accepted, 1)
    assert flat(take(starved, 60, stored)[0]) == flat(take(accepted, 60, stored)[0])


def test_a_check_goes_on_where_a_run_would_lose_a_key():
    groups = numbers(40).group(lambda n: n == 0, 8, remainder="drop").batch()
    assert check(groups, 0, 0) == Findings(records=40)


def test_three_lost_keys_are_named_at_most():
    with pytest.raises(fl.PipelineError) as caught:
        first(numbers(40).group(lambda n: min(n, 5), 8, remainder="drop").batch())
    assert str(caught.value).count("samples for a batch") == 3

"""`PadToLongest`, and the pad values that it shares with `bucket` and `pack`."""

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import first

NO = -100


def padded(samples, *value, **options):
    collate = fl.PadToLongest(*value, **options)
    return first(fl.source(samples).batch(len(samples), collate=collate))


def test_each_field_is_padded_with_its_own_value_and_keeps_its_dtype():
    samples = [
        {"ids": [1, 2, 3], "tags": np.array([4], np.int8), "boxes": np.ones((1, 2)), "n": 1},
        {"ids": [], "tags": np.array([5, 6], np.int8), "boxes": np.ones((0, 2)), "n": 2},
    ]
    batch = padded(samples, {"tags": -1}, fields=["ids", "tags", "boxes"], multiple_of=2, axis=0)
    assert {name: array.tolist() for name, array in batch.items()} == {
        "ids": [[1, 2, 3, 0], [0, 0, 0, 0]],
        "tags": [[4, -1], [5, 6]],
        "boxes": [[[1, 1], [0, 0]], [[0, 0], [0, 0]]],
        "n": [1, 2],
    }
    assert (batch["ids"].dtype, batch["tags"].dtype) == (np.int64, np.int8)


@pytest.mark.parametrize(
    ("values", "options", "why"),
    [
        ([np.ones(1, "u1")], {"value": -1}, "uint8, which cannot hold the pad value -1"),
        ([[1]], {"fields": "c"}, "no field 'c'"),
        ([np.ones(1, "f4"), np.ones(2)], {}, "'a.b' .* record 0 but .* record 1"),
        ([[1], None], {}, "'a.b' is None, which cannot be padded, in record 1"),
        ([[1]], {"multiple_of": 2, "axis": 1}, "has no axis 1"),
    ],
)
def test_what_cannot_be_padded_is_named(values, options, why):
    with pytest.raises(fl.SampleError, match=why):
        padded([{"a": {"b": value}} for value in values], **options)


PADDERS = {
    "PadToLongest": lambda s, pad: first(s.batch(1, collate=fl.PadToLongest(pad, multiple_of=3))),
    "bucket": lambda s, pad: first(s.bucket({3: 1}, pad=pad)).data,
    "pack": lambda s, pad: first(s.pack(3, pad=pad).batch(1)),
}


@pytest.mark.parametrize("padder", PADDERS)
@pytest.mark.parametrize("dtype", [np.int32, np.uint16])
@pytest.mark.parametrize("as_columns", [False, True])
@pytest.mark.parametrize(
    ("pad", "token", "label"),
    [(0, 0, NO), (7, 7, NO), ({"input_ids": 7}, 7, NO), ({"labels": 0}, 0, 0)],
)
def test_padding_is_never_learnt_or_attended_to(padder, dtype, as_columns, pad, token, label):
    tokens, ones = np.array([5, 65535], dtype), np.ones(2, dtype)
    sample = {"input_ids": tokens, "labels": tokens, "attention_mask": ones, "loss_mask": ones}
    data = {name: array[None] for name, array in sample.items()} if as_columns else [sample]
    batch = PADDERS[padder](fl.source(data), pad)
    assert batch["input_ids"].tolist() == [[5, 65535, token]]
    assert batch["labels"].tolist() == [[5, 65535, label]]
    assert batch["attention_mask"].tolist() == batch["loss_mask"].tolist() == [[1, 1, 0]]


def test_labels_are_known_by_their_name_and_dtype():
    samples = [{"a": {"chosen_labels": [1] * n}, "labels": [0.5] * n} for n in (2, 1)]
    assert padded(samples)["a"]["chosen_labels"][1].tolist() == [1, NO]
    assert padded(samples, -1)["a"]["chosen_labels"][1].tolist() == [1, -1]
    assert padded(samples)["labels"][1].tolist() == [0.5, 0]


def test_only_the_axis_of_time_is_rounded_up():
    features = [np.ones((80, 500)), np.ones((80, 729))]
    assert padded(features).shape == padded(features, axis=-1).shape == (2, 80, 729)
    for data in (features, np.ones((2, 80, 729))):
        with pytest.raises(fl.SampleError, match=r"shape \[80, .*axis=-1"):
            padded(data, multiple_of=300)
        assert padded(data, multiple_of=300, axis=-1).shape == (2, 80, 900)


def test_an_array_as_long_as_a_plain_sequence_needs_no_axis():
    samples = [{"words": [1] * n, "boxes": np.ones((n, 4))} for n in (3, 5)]
    assert padded(samples, multiple_of=8)["boxes"].shape == (2, 8, 4)


def test_a_vector_of_fixed_size_is_not_rounded_up():
    rows = [{"tokens": [1] * n, "speaker": np.ones(10)} for n in (3, 5)]
    for data in (rows, {"tokens": np.ones((2, 5)), "speaker": np.ones((2, 10))}):
        collate = fl.PadToLongest(multiple_of=8)
        with pytest.raises(fl.SampleError, match=r"different lengths.*fields="):
            first(fl.source(data).batch(2, collate=collate))
    batch = padded(rows, multiple_of=8, fields="tokens")
    assert (batch["tokens"].shape, batch["speaker"].shape) == ((2, 8), (2, 10))


def test_a_field_with_its_own_pad_value_may_have_its_own_length():
    batch = padded([{"input_ids": [1] * 5, "labels": [2]}], {"labels": NO}, multiple_of=4)
    assert (batch["input_ids"].shape, batch["labels"].shape) == ((1, 8), (1, 4))


def test_two_fields_of_several_axes_get_the_advice_to_name_one():
    pairs = fl.source([{"mel": np.zeros((5, 3)), "video": np.zeros((2, 4))}])
    with pytest.raises(fl.SampleError, match="name the fields to pad"):
        first(pairs.bucket({8: 1}))

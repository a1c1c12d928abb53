from typing import NamedTuple

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import epoch, first


def test_fields_get_their_lengths_and_keep_their_dtypes():
    sample = {"boxes": np.ones((2, 4), np.float32), "classes": np.array([7, 2], np.int16), "id": 5}
    pad = fl.PadTo({"boxes": 3, "classes": 3}, value={"classes": -1}, mask=True)
    padded = pad(sample)
    assert padded["boxes"].tolist() == [[1] * 4, [1] * 4, [0] * 4]
    assert padded["classes"].tolist() == [7, 2, -1]
    assert padded["boxes_mask"].tolist() == padded["classes_mask"].tolist() == [True, True, False]
    assert (padded["boxes"].dtype, padded["classes"].dtype) == (np.float32, np.int16)
    assert padded["id"] == 5
    assert list(sample) == ["boxes", "classes", "id"]


def test_the_last_axis_can_be_padded_or_cut():
    pad = fl.PadTo({"mel": 3}, axis=-1, too_long="truncate", mask=True)
    short, long = (pad({"mel": np.arange(2 * n).reshape(2, n)}) for n in (2, 4))
    assert short["mel"].tolist() == [[0, 1, 0], [2, 3, 0]]
    assert long["mel"].tolist() == [[0, 1, 2], [4, 5, 6]]
    assert long["mel_mask"].tolist() == [True] * 3


def test_padding_adds_nothing_to_the_loss():
    sample = {"input_ids": [5], "labels": np.array([5], np.uint16), "attention_mask": [1]}
    padded = fl.PadTo(dict.fromkeys(sample, 2), value=9)(sample)
    assert [field.tolist() for field in padded.values()] == [[5, 9], [5, -100], [1, 0]]


def test_boxes_from_json_stack_whether_whole_numbers_or_none_at_all():
    boxes = [[], [[1, 2, 3, 4]], [[0.5, 2, 3, 4], [5, 6, 7, 8]]]
    records = [{"objects": {"bbox": own, "category": [1] * len(own)}} for own in boxes]
    lengths = {"objects.bbox": (2, 4), "objects.category": 2}
    pad = fl.PadTo(lengths, value={"objects.bbox": 0.0}, mask=True)
    objects = first(fl.source(records).map(pad).batch(3))["objects"]
    assert objects["bbox"][:, :, 0].tolist() == [[0, 0], [1, 0], [0.5, 5]]
    assert objects["category"].tolist() == objects["bbox_mask"].tolist() == [[0, 0], [1, 0], [1, 1]]


class Pair(NamedTuple):
    tokens: list
    label: int


def test_tuples_stay_tuples():
    assert fl.PadTo({0: 2})(([4], 1))[0].tolist() == [4, 0]
    assert fl.PadTo({"tokens": 2})(Pair([4], 1)).tokens.tolist() == [4, 0]


def test_a_long_sample_is_named_and_can_be_skipped():
    padded = fl.source([{"x": [1]}, {"x": [1, 2, 3]}]).map(fl.PadTo({"x": 2}))
    with pytest.raises(fl.SampleError, match=r"record 1.*length 3, which is over 2.*truncate"):
        epoch(padded)
    assert [sample["x"].tolist() for sample in epoch(padded.on_error("skip"))] == [[1, 0]]


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ({"y": [1]}, {}, r"no field 'x' to pad: the sample has \['y'\]"),
        ([1], {}, "the sample is a list"),
        ({"x": ["a"]}, {}, "only arrays and lists of numbers"),
        ({"x": [[1], [1, 2]]}, {}, "a list of unequal items"),
        ({"x": 3}, {}, "no axis 0"),
        ({"x": [1], "x_mask": [1]}, {"mask": True}, "has one already"),
        (Pair([1], 1), {"lengths": {"tokens": 2}, "mask": True}, "not in a dict"),
        ({"x": [[1, 2, 3]]}, {"lengths": {"x": (2, 4)}}, r"cannot make \(2, 4\)"),
        ({"x": np.ones(1, np.uint8)}, {"value": -1}, "cannot hold the pad value"),
    ],
)
def test_a_sample_that_cannot_be_padded_says_why(sample, options, message):
    with pytest.raises(fl.SampleError, match=message):
        first(fl.source([sample]).map(fl.PadTo(**{"lengths": {"x": 2}, **options})))


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": 5},
        {"lengths": {"x": 0}},
        {"lengths": {"x": (2, 4)}, "axis": 2},
        {"too_long": "skip"},
        {"value": {"y": 1}},
    ],
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(fl.PipelineError, match="PadTo"):
        fl.PadTo(**{"lengths": {"x": 2}, **options})


def test_an_item_of_a_tuple_gets_its_own_value():
    assert fl.PadTo({1: 3}, value={1: -1})(("name", [7]))[1].tolist() == [7, -1, -1]

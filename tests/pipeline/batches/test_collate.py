from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import first


class Pair(NamedTuple):
    x: object
    y: object


@dataclass(frozen=True)
class Box:
    content: object

    def __post_init__(self):
        assert np.ndim(self.content) == 0


def collated(values, collate=None):
    source = fl.source([{"a": {"b": value}} for value in values])
    return first(source.batch(len(values), collate=collate))["a"]["b"]


@pytest.mark.parametrize(
    ("values", "dtype", "shape"),
    [
        ([1, 2], "int64", (2,)),
        ([0.5, 1.5], "float64", (2,)),
        ([1, 0.5], "float64", (2,)),
        ([0.5, 1], "float64", (2,)),
        ([True, False], "bool", (2,)),
        ([1j, 2j], "complex128", (2,)),
        ([2**63 - 1, -(2**63)], "int64", (2,)),
        ([np.float16(1), np.float16(2)], "float16", (2,)),
        ([np.uint8(1), np.array(2, np.uint8)], "uint8", (2,)),
        ([np.array(True), np.True_], "bool", (2,)),
        ([[1, 2], [3, 4]], "int64", (2, 2)),
        ([[1, 2], [3, 0.5]], "float64", (2, 2)),
        ([[[1], [2]], [[3], [4]]], "int64", (2, 2, 1)),
        ([[np.ones(3, "f4")] * 2] * 2, "float32", (2, 2, 3)),
        ([np.array([1, 2], "i8"), [3, 4]], "int64", (2, 2)),
        ([[], []], "int64", (2, 0)),
        ([np.empty((0, 4), "f4")] * 2, "float32", (2, 0, 4)),
        ([[], np.empty(0, "u1")], "uint8", (2, 0)),
    ],
)
def test_numbers_stack_with_their_dtype(values, dtype, shape):
    batch = collated(values)
    assert (batch.dtype, batch.shape) == (dtype, shape)
    assert batch.tolist() == [np.asarray(value).tolist() for value in values]


@pytest.mark.parametrize(
    "values",
    [
        ["a", "bc"],
        [b"a", b""],
        [None, None],
        ["a", None],
        [["a", "b"], ["c", "d"]],
        [[], ["a"], ["b", "c"]],
        [[{"box": 1}], []],
        [{1}, {2}],
    ],
)
def test_everything_else_is_a_list_with_one_item_for_each_record(values):
    assert collated(values) == values


def test_structure_is_kept():
    pair, (box, text) = collated([(Pair(n, {"k": 2 * n}), (Box(n), "t")) for n in range(2)])
    assert (type(pair), type(box), text) == (Pair, Box, ["t", "t"])
    assert [a.tolist() for a in (pair.x, pair.y["k"], box.content)] == [[0, 1], [0, 2], [0, 1]]


def test_the_order_of_a_dicts_keys_does_not_matter():
    batch = collated([{"x": 1, "y": 2}, {"y": 4, "x": 3}])
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([1, 3], [2, 4])


@pytest.mark.parametrize(
    "pair",
    [
        (np.ones(2, "f4"), np.ones(2, "f8")),
        (np.int32(1), np.int64(1)),
        (np.float32(1), 1.0),
        (1, None),
        (1, "1"),
        (1, True),
        (1, [1]),
        (np.ones(2), None),
        (np.ones(2), np.ones(3)),
        (np.ones(2), np.ones((1, 2))),
        (np.ones(2), np.ones(1)),
        ([1], [1, 2]),
        ([1], []),
        ([1], ["a"]),
        ({"x": 1}, {"y": 1}),
        ({"x": 1}, None),
        ((1, 2), (1,)),
    ],
)
@pytest.mark.parametrize("swapped", [False, True])
def test_a_mismatch_names_the_field_and_both_records(pair, swapped):
    usual, odd = pair[::-1] if swapped else pair
    with pytest.raises(fl.SampleError, match=r"field 'a.b' is .* record 0 but .* record 2\.") as e:
        collated([usual, usual, odd])
    assert (e.value.stage, e.value.record) == ("batch", 2)


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ([1, 2**63], "too large for int64 in record 1"),
        ([[1, 2], [-1, 2**63]], "too large for int64 in record 1"),
        ([[1, 2], [1, 2**64]], "too large for int64 in record 1"),
        ([[[1], [1, 2]]], "unequal items in record 0"),
        ([[1], [1, 2]], "PadToLongest"),
    ],
)
def test_what_cannot_be_stacked_is_never_rounded_or_left_ragged(values, why):
    with pytest.raises(fl.SampleError, match=why):
        collated(values)


def test_a_null_in_a_list_is_named():
    with pytest.raises(fl.SampleError, match=r"a null \(None\) in it in record 1"):
        first(fl.source([[1, 2], [1, None]]).batch(2))

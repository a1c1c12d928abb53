import collections
import dataclasses
import datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import functional_loader as fl
from functional_loader.caching.format import decode, encode
from functional_loader.sources import Cache
from tests.caching.support import inline, samples, typed

VALUES = [
    None,
    True,
    -(2**63),
    2**64 - 1,
    -(2**80),
    float("nan"),
    -0.0,
    1 + 2j,
    "",
    "caf\u00e9 \ud83d",
    b"\x00\xff",
    [],
    (),
    {},
    [1, 2.0, None, "three", [b"four"], (5, (6,))],
    {1: "a", "1": "b", b"1": "c", None: "d", (1, 2): "e"},
    [{"role": "user", "content": "Hello"}, {"role": "tool", "calls": [{"id": 7}]}],
    np.float64(0.1),
    np.bool_(True),
    np.str_("text"),
    np.datetime64("2024-02-29"),
    np.array(3, np.int8),
    np.zeros((0, 3), np.float16),
    np.arange(24, dtype=">u2").reshape(2, 3, 4).transpose(2, 0, 1),
    np.array(["a", "bcd"]),
    np.array([(1, [2.0, 3.0])], [("id", "<i4"), ("box", "<f4", (2,))]),
    {"ragged": [np.arange(n) for n in range(4)], "pair": (np.uint8(1), 2)},
]

LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
)
TREES = st.recursive(
    LEAVES,
    lambda some: st.lists(some) | st.lists(some).map(tuple) | st.dictionaries(st.text(), some),
    max_leaves=8,
)


def test_samples_of_every_kind_and_shape_come_back_with_their_types(tmp_path):
    assert typed(samples(inline(fl.source(VALUES), tmp_path))) == typed(VALUES)


@given(TREES)
@settings(max_examples=150, deadline=None, derandomize=True)
def test_any_tree_comes_back_as_it_was(tree):
    assert typed(decode(encode(tree))) == typed(tree)


def test_any_mapping_comes_back_as_a_dict_and_arrays_can_be_edited(tmp_path):
    inline(fl.source([collections.UserDict(ids=np.arange(3))]), tmp_path)
    source = Cache(tmp_path)
    source[0]["ids"][:] = 0
    assert typed(source[0]) == typed({"ids": np.arange(3)})


@dataclasses.dataclass
class Box:
    width: int


@pytest.mark.parametrize(
    ("value", "what"),
    [
        (datetime.date(2024, 1, 1), "a date"),
        ({1, 2}, "a set"),
        (Box(1), "a Box"),
        (collections.namedtuple("Pair", "a b")(1, 2), "a Pair"),
        (np.array([None]), "an array of Python objects"),
        (np.ma.masked_array([1], [True]), "a MaskedArray"),
    ],
)
def test_anything_else_is_an_error_that_names_the_record_and_the_field(value, what, tmp_path):
    records = [{"meta": (0, [value if n == 30 else None])} for n in range(200)]
    with pytest.raises(fl.SampleError, match=rf"record 30: field 'meta\.1\.0' is {what}\. A cache"):
        inline(fl.source(records), tmp_path)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_sample_that_is_nested_too_deeply_is_refused(kind, tmp_path):
    def nest(sample):
        for _ in range(5000):
            sample = kind([sample])
        return sample

    with pytest.raises(fl.SampleError, match="record 0"):
        inline(fl.source([0]).map(nest), tmp_path)


@pytest.mark.parametrize(
    ("sample", "length"),
    [
        (np.zeros((5, 80)), 5),
        ([1, 2, 3], 3),
        (b"byte", 4),
        ({"tokens": [], "text": "none"}, 0),
        ({"id": bytes(16), "tags": ["a"] * 9, "tokens": np.arange(4), "mask": [True] * 4}, 4),
    ],
)
def test_lengths_are_those_of_the_sequences(sample, length, tmp_path):
    inline(fl.source([sample]), tmp_path)
    assert Cache(tmp_path).lengths.tolist() == [length]


def test_text_has_no_length_so_that_pack_cannot_take_it_for_empty(tmp_path):
    stored = inline(fl.source([{"text": "not yet tokens"}]), tmp_path)
    with pytest.raises(fl.PipelineError, match="offers no `lengths`"):
        stored.map(lambda line: line["text"].encode()).pack(16, lengths=True)

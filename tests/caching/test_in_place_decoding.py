import numpy as np
import pytest
from hypothesis import given, settings

from functional_loader.caching.format import encode
from functional_loader.caching.in_place_decoding import decode_in_place
from tests.caching.support import typed
from tests.caching.test_format import TREES, VALUES

PIXELS = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
LARGE = [
    PIXELS,
    PIXELS > 100,
    np.arange(65530).astype(np.uint8),  # Its extension has a wider size than its bytes have.
    np.arange(20_000, dtype=">f4"),
    np.ones(9000, [("id", "<i4"), ("box", "<f4", (2,))]),
    np.array("text" * 5000),
    np.str_("text" * 5000),
    (PIXELS, 1),
    [PIXELS] * 16,
    PIXELS.tobytes(),
]


def stored(sample):
    return memoryview(bytearray(encode(sample)))


@pytest.mark.parametrize("value", [*VALUES, *LARGE], ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_it_was_alone_and_around_a_large_array(value):
    for sample in value, {"before": value, "image": PIXELS, "after": [value, 300, -1]}:
        assert typed(decode_in_place(stored(sample))) == typed(sample)


@settings(max_examples=50)
@given(TREES)
def test_any_tree_comes_back_as_it_was(tree):
    assert typed(decode_in_place(stored([tree, 1]))) == typed([tree, 1])


def test_only_the_array_that_is_most_of_a_record_keeps_the_record_in_memory():
    data = stored({"views": [np.tile(PIXELS, 2)], "mask": PIXELS})
    sample = decode_in_place(data)
    assert np.shares_memory(sample["views"][0], data) and sample["views"][0].flags.writeable
    assert not np.shares_memory(sample["mask"], data)


@pytest.mark.parametrize("offset", range(8))
def test_numbers_are_aligned_wherever_they_are_stored(offset):
    _, numbers = decode_in_place(stored(["a" * offset, np.arange(10_000.0)]))
    assert numbers.flags.aligned and numbers.tolist() == list(range(10_000))

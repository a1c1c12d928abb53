from collections import Counter

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from functional_loader.errors import PipelineError
from functional_loader.images import RandAugment
from tests.images.pictures import photo

IMAGE = photo(47, 31).point(lambda level: 20 + level * 7 // 8)


@pytest.mark.parametrize("magnitude", [0, 9, 17, 30])
def test_the_results_are_torchvisions_and_as_frequent(magnitude):
    torch.manual_seed(0)
    ours, theirs, rng = (
        RandAugment(1, magnitude),
        v2.RandAugment(1, magnitude),
        np.random.default_rng(0),
    )
    found = Counter(ours(IMAGE, rng).tobytes() for _ in range(3000))
    expected = Counter(theirs(IMAGE).tobytes() for _ in range(3000))
    assert len(found) == len(expected) == len(found & expected)
    assert all(abs(found[each] - count) < 6 * count**0.5 for each, count in expected.items())


def test_operations_follow_one_another():
    rng, once = np.random.default_rng(1), RandAugment(1)
    twice = RandAugment(2)(IMAGE, np.random.default_rng(1))
    assert np.array_equal(twice, once(once(IMAGE, rng), rng))


@pytest.mark.parametrize("arguments", [{"num_ops": 0}, {"magnitude": 31}, {"magnitude": 0.5}])
def test_a_bad_argument_is_refused_at_once(arguments):
    with pytest.raises(PipelineError, match=r"RandAugment's .* must be"):
        RandAugment(**arguments)

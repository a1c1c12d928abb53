import numpy as np
import pytest

import functional_loader as fl


def test_neighbouring_seeds_ranks_and_names_never_meet():
    spawns = [fl.Seeds(seed).spawn(rank) for seed in range(20) for rank in range(20)]
    spawns += [fl.Seeds(0), fl.Seeds(0).spawn(0).spawn(1), fl.Seeds(0).spawn(1).spawn(0)]
    values = [seeds.seed(name) for seeds in spawns for name in ("a", "b")]
    assert len(set(values)) == len(values)
    assert all(0 <= value < 2**32 for value in values)


def test_a_shared_seed_depends_on_the_seed_and_the_name_alone():
    seeds = fl.Seeds(3)
    assert seeds.shared_seed("a") == seeds.spawn(1).spawn(2).shared_seed("a")
    others = seeds.shared_seed("b"), fl.Seeds(4).shared_seed("a"), seeds.seed("a")
    assert seeds.shared_seed("a") not in others


def test_numpy_integers_count_as_python_ones():
    assert fl.Seeds(np.uint8(3)).spawn(np.int64(1)).seed("a") == fl.Seeds(3).spawn(1).seed("a")


@pytest.mark.parametrize("seed", [-1, 2**64, 1.0, "1", None, True, np.array([1, 2]), np.array(0.5)])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(fl.PipelineError, match="A seed must be an integer"):
        fl.Seeds(seed)

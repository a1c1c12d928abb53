"""The order is a format: these numbers never change. If one fails, mend the code."""

import numpy as np
import pytest

import functional_loader as fl
from functional_loader._util import hashing
from functional_loader.order import mixture
from functional_loader.order.permutation import permute
from functional_loader.sources import Files
from tests.laws import arithmetic as documented
from tests.laws import material as m


def first(pipeline, count, epoch=0):
    state = pipeline.adopt(fl.State(seed=1, epoch=epoch))
    return pipeline.batch(count).step(state)[0]


def test_the_hash():
    assert [hashing.scramble(word) for word in (1, 2**31, 2**32 - 1)] == [
        2261973619,
        3770504306,
        2578835075,
    ]
    assert hashing.fold((1, 2), 3, 4) == (554397154, 4118116910)
    assert hashing.epoch_key(2**64 - 1, 2**32) == (4164721504, 572128432)
    assert hashing.digest("é", [1, None, True]) == 12628463721519723039


def test_the_hash_is_the_same_on_arrays():
    words = [0, 1, 2**31, 2**32 - 1]
    a, b = hashing.fold((2**32 - 1, 2**31), np.array(words, np.uint32))
    assert a.dtype == b.dtype == np.uint32
    expected = [documented.fold((2**32 - 1, 2**31), word) for word in words]
    assert list(zip(a.tolist(), b.tolist(), strict=True)) == expected


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (5, [2, 0, 3]),
        (1024, [315, 383, 123]),
        (1025, [471, 409, 756]),
        (4294967297, [2207100324, 1738215347, 3347404399]),
        (1000000000000, [317639512897, 165987212728, 248476106021]),
        (4611686018427387904, [4295180387373817676, 85582293889781731, 361593980324928387]),
    ],
)
def test_the_permutation(length, expected):
    assert permute((1, 2), length, np.array([0, 1, length - 1])).tolist() == expected


def test_shuffles():
    assert first(fl.source(range(10)).shuffle(), 10).tolist() == [1, 4, 5, 3, 8, 6, 2, 9, 7, 0]
    assert first(fl.source(range(10)).shuffle(), 10, epoch=1).tolist() == [
        5,
        9,
        3,
        8,
        7,
        6,
        4,
        0,
        1,
        2,
    ]
    assert first(fl.source(range(10**12)).shuffle(), 3).tolist() == [
        506421823328,
        936879498147,
        383952222354,
    ]


def test_block_shuffles():
    ids = fl.source(m.Stored(14, 0, 3)).map(lambda document: document["id"])
    assert first(ids.shuffle(blocks=2), 14).tolist() == [
        5,
        1,
        3,
        0,
        4,
        2,
        9,
        10,
        11,
        13,
        12,
        6,
        8,
        7,
    ]
    assert first(ids.shuffle(blocks=1, lanes=2), 14).tolist() == [
        5,
        3,
        4,
        0,
        1,
        2,
        9,
        11,
        10,
        13,
        12,
        6,
        8,
        7,
    ]
    huge = fl.source(m.Stored(10**12, 0, 999)).map(lambda document: document["id"])
    assert first(huge.shuffle(blocks=32, lanes=2), 2).tolist() == [461263533091, 659360826404]


def test_splits_and_weighted_draws():
    halves = fl.source(range(5)).split([0.5, 0.5])
    assert [first(half, 5).tolist() for half in halves] == [[0, 3], [1, 2, 4]]
    assert first(fl.source(range(4)).sample([0.1, 0, 0.2, 0.7], 12), 12).tolist() == [
        3,
        3,
        2,
        2,
        3,
        3,
        0,
        3,
        3,
        3,
        3,
        3,
    ]


def test_weight_rounding():
    assert mixture.shares([1, 1, 1]) == (1431655765, 1431655765, 1431655766)
    assert mixture.shares([0.1, 0, 0.9]) == (429496729, 0, 3865470567)
    assert mixture.shares([1e-12, 1]) == (0, 2**32)


def test_a_mix():
    mix = fl.mix({"b": fl.source(["b"]), "a": fl.source(["a"])}, {"a": 1, "b": 2})
    assert "".join(first(mix, 40)) == "abbbbabbabbababbbbbbbabbbaaababbbaabbbaa"


def test_files_are_sorted_by_the_code_points_of_their_relative_paths(tmp_path):
    names = ["10", "9", "B", "a.b", "a/b", "a0", "c", "é"]
    for name in [*reversed(names), ".hidden", "_SUCCESS"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(name.encode())
    assert first(fl.source(Files(tmp_path)), 20)["path"] == names
    assert first(fl.stream(tmp_path, lambda path: [0]), 20).tolist() == [0] * len(names)
    assert fl.source(Files(tmp_path)).init().fingerprint == 253669856164986
    assert fl.stream(tmp_path, list).init().fingerprint == 2481161980886061


@pytest.mark.parametrize(
    ("make", "window"),
    [
        (lambda p, window: p.filter(bool, window=window), 256),
        (lambda p, window: p.flat_map(list, window=window), 256),
        (lambda p, window: p.on_error("skip").filter(bool, window=window), 256),
        (lambda p, window: p.pack(16, window=window), 1024),
        (lambda p, window: p.filter(bool).pack(512, window=window), 2048),
        (lambda p, window: p.pack(4096, window=window), 8192),
        (lambda p, window: p.bucket({8: 4}, window=window), 1024),
        (lambda p, window: p.bucket({8: 64, 16: 32}, window=window), 3072),
        (lambda p, window: fl.stream([1], list, window=window).filter(bool), 1024),
    ],
)
def test_default_windows(make, window):
    states = [make(fl.source([[1]]), size).init() for size in (None, window, window + 1)]
    assert states[0] == states[1] != states[2]


def test_fingerprints():
    numbers = fl.source(range(10))
    assert numbers.init().fingerprint == 3535473358847098
    assert numbers.shuffle().batch(2).init().fingerprint == 3535473379683911
    assert numbers.shuffle().pack(512).init().fingerprint == 3535473361934715
    assert (
        fl.source(m.Stored(10**12, 0, 999)).shuffle(blocks=32).init().fingerprint == 448724499079909
    )


def test_seeds_and_draws():
    assert fl.Seeds(1).spawn(2).seed("dropout") == 562460288
    assert fl.Seeds(1).spawn(2).shared_seed("data") == 3361775789

    def draw(_, rng):
        return rng.bit_generator.random_raw() >> 32

    assert first(fl.source(range(3)).random_map(draw), 3).tolist() == [
        38552968,
        487350310,
        3958369651,
    ]
    below = fl.source(range(4)).batch(2).shard(1, 2).random_map(draw)
    salt = documented.digest("", "random_map", 0)
    expected = draw(None, documented.generator(documented.entropy(1, salt, 0, 2, 1, 2)))
    assert below.step(below.skip(below.init(1), 1))[0] == expected == 3905606380

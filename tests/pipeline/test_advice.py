"""Each refused composition, with its error's advice followed and what the user meant by it."""

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.material import Stored
from tests.pipeline.running import epoch, failing_on, flat, numbers, take

S, R = numbers(12), fl.stream([0, 6], lambda at: range(at, at + 6))
ALL, ODD = list(range(12)), list(range(1, 12, 2))
FRAGILE, WORDS = S.map(failing_on(3)), S.map(lambda n: [n])
BLOCKS = fl.source(Stored(12, 0, 3)).map(lambda document: document["id"])


def odd(number):
    return number % 2


def mix(*parts, **options):
    named = dict(zip("ab", parts, strict=False))
    return fl.mix(named, dict.fromkeys(named, 1), **options)


def values(batches):
    batches = (b.data[b.valid] if isinstance(b, fl.Padded) else b for b in batches)
    return [
        n for b in batches for n in np.ravel(b["tokens"] if isinstance(b, dict) else b).tolist()
    ]


def gives(expected):
    return lambda pipeline: sorted(values(epoch(pipeline))) == expected


def draws_on(expected):
    return lambda pipeline: sorted(set(values(take(pipeline, 60)[0]))) == expected


def is_one_shuffled_subset(pipeline):
    one, other = epoch(pipeline), epoch(pipeline, seed=1)
    return one != other and sorted(one) == sorted(other) and len(one) == 6


def in_pairs(pipeline):
    rows = flat(take(pipeline, 3)[0])
    return rows[::2] == rows[1::2]


ADVICE = [
    (lambda: S.shuffle()[:6], "Shuffle below it", S[:6].shuffle(), is_one_shuffled_subset),
    (
        lambda: S.shuffle().split([0.5, 0.5]),
        "Shuffle below it",
        S.split([0.5, 0.5])[0].shuffle(),
        is_one_shuffled_subset,
    ),
    (
        lambda: fl.zip({"a": S.shuffle(), "b": S}),
        "Shuffle below it",
        fl.zip({"a": S, "b": S}).shuffle().map(lambda x: x["a"] * (x["a"] == x["b"])),
        gives(ALL),
    ),
    (
        lambda: S.shuffle().sample([0, 1] * 6, 9),
        "Leave out the shuffle",
        S.sample([0, 1] * 6, 9),
        draws_on(ODD),
    ),
    (
        lambda: FRAGILE.on_error("replace")[:6],
        "Put on_error below",
        FRAGILE[:6].on_error("replace"),
        draws_on([0, 1, 2, 4, 5]),
    ),
    (
        lambda: R.map(failing_on(3)).on_error("replace"),
        'use "skip"',
        R.map(failing_on(3)).on_error("skip"),
        gives(ALL[:3] + ALL[4:]),
    ),
    (
        lambda: S.filter(odd).split([0.5, 0.5]),
        "Move it above",
        S.split([0.5, 0.5])[0].filter(odd),
        gives(sorted(filter(odd, epoch(S.split([0.5, 0.5])[0])))),
    ),
    (
        lambda: R.split([0.5, 0.5]),
        "give each its own parts, or choose by filter",
        R.filter(odd),
        gives(ODD),
    ),
    (lambda: R[1::2], "choose by filter", R.filter(odd), gives(ODD)),
    (lambda: S.filter(odd)[6:], "any other subset above", S[6:].filter(odd), gives([7, 9, 11])),
    (
        lambda: mix(S, R).split([0.5, 0.5]),
        "Move it into the parts",
        mix(S[:3], R[:2]),
        draws_on([0, 1, 2]),
    ),
    (lambda: mix(S)[:5], "Give the mix length=5", mix(S, length=5), gives(ALL[:5])),
    (
        lambda: fl.concat([mix(S), S]),
        "Give its mix a length=",
        fl.concat([mix(S, length=6), S[6:]]),
        gives(ALL),
    ),
    (
        lambda: fl.concat([R[:6], S[6:]]).shuffle(),
        "Use fl.mix",
        mix(R[:6], S[6:]).shuffle(),
        draws_on(ALL),
    ),
    (
        lambda: fl.concat([S.partition(0, 2)]),
        "Put partition below",
        fl.concat([S]).partition(1, 2),
        gives(ODD),
    ),
    (
        lambda: fl.zip({"a": S.filter(odd)}),
        "Move it above",
        fl.zip({"a": S}).map(lambda x: x["a"]).filter(odd),
        gives(ODD),
    ),
    (lambda: S.shuffle(blocks=2), "Leave out blocks=", S.shuffle(), gives(ALL)),
    (
        lambda: R.shuffle(blocks=2),
        "interleave=",
        fl.stream([0, 6], lambda at: range(at, at + 6), 2).shuffle(),
        gives(ALL),
    ),
    (
        lambda: R.partition(1, 2).shuffle(),
        "Put it above partition",
        R.shuffle().partition(1, 2),
        lambda p: len(set(take(p, 6)[0])) == 6,
    ),
    (
        lambda: S.filter(bool).partition(1, 2),
        "Move it above",
        S.partition(1, 2).filter(bool),
        draws_on(ODD),
    ),
    (
        lambda: S.partition(0, 2).partition(0, 2),
        "product of both",
        S.partition(0, 4),
        gives([0, 4, 8]),
    ),
    (lambda: S.batch(2).repeat_each(2), "Put it above", S.repeat_each(2).batch(2), in_pairs),
    (
        lambda: S.batch(2).map(abs).shard(1, 2),
        "directly after batch",
        S.batch(2).shard(1, 2).map(abs),
        gives(ODD),
    ),
    (
        lambda: S.filter(bool).batch(2).shard(0, 2),
        '"pad"',
        S.filter(bool).batch(2, "pad").shard(0, 2),
        gives(ODD),
    ),
    (
        lambda: WORDS.filter(len).pack(1, lengths=[1] * 12),
        "records with a subset",
        WORDS[1::2].pack(1, lengths=[1] * 12),
        gives(ODD),
    ),
    (
        lambda: WORDS.pack(1, lengths=[1] * 12).filter(len),
        "Leave out lengths=",
        WORDS.pack(1).filter(len),
        gives(ALL),
    ),
    (
        lambda: mix(R.map(lambda n: [n])).pack(1, lengths=True),
        "Leave out lengths=",
        mix(R.map(lambda n: [n])).pack(1),
        draws_on(ALL),
    ),
    (
        lambda: WORDS.pack(1, lengths=True),
        "Give an array",
        WORDS.pack(1, lengths=[1] * 12),
        gives(ALL),
    ),
    (
        lambda: WORDS.filter(len, window=2).pack(1, window=3),
        "Give window= once",
        WORDS.filter(len).pack(1, window=3),
        gives(ALL),
    ),
    (lambda: S.group(odd, 2).init(), r"needs .batch\(\)", S.group(odd, 2).batch(), gives(ALL)),
    (lambda: S.group(odd, 2).batch(2), r"Write .batch\(\)", S.group(odd, 2).batch(), gives(ALL)),
    (
        lambda: S.group(odd, 2).filter(odd),
        "Put it above",
        S.filter(odd).group(odd, 2).batch(),
        gives(ODD),
    ),
    (
        lambda: S.group(odd, 2, remainder="keep").batch().shard(0, 2),
        '"pad"',
        S.group(odd, 2).batch().shard(0, 2),
        gives([0, 1, 4, 5, 8, 9]),
    ),
    (lambda: mix(S.batch(2), S), "Batch all or none", mix(S.batch(2), S.batch(3)), draws_on(ALL)),
    (
        lambda: mix(S.batch(2)).filter(odd),
        "Put it in the parts",
        mix(S.filter(odd).batch(2)),
        draws_on(ODD),
    ),
    (
        lambda: mix(S.batch(2).map(abs)).shard(1, 2),
        "Shard in each part",
        mix(S.batch(2).shard(1, 2).map(abs)),
        draws_on(ODD),
    ),
    (
        lambda: mix(S.batch(2).shard(1, 2), S.batch(2)),
        "Shard below the mix",
        mix(S.batch(2), S.batch(2)).shard(1, 2),
        draws_on(ODD),
    ),
    (
        lambda: mix(R.map(str), by="tokens"),
        "Tokenise in each part",
        mix(R.map(lambda n: [n]), by="tokens"),
        draws_on(ALL),
    ),
    (
        lambda: mix(S.shuffle(lanes=2), R),
        "in the part 'b' too",
        mix(S.shuffle(lanes=2), R.shuffle(lanes=2)).batch(2),
        draws_on(ALL),
    ),
    (
        lambda: mix(R.shuffle(lanes=2).batch(2)),
        "Batch below the mix",
        mix(R.shuffle(lanes=2)).batch(2),
        draws_on(ALL),
    ),
    (lambda: R.shuffle(lanes=2).init(), r"Add .batch", R.shuffle(lanes=2).batch(2), draws_on(ALL)),
    (
        lambda: S.shuffle(lanes=2).group(odd, 2),
        "Leave out lanes=",
        S.shuffle().group(odd, 2).batch(),
        gives(ALL),
    ),
    (
        lambda: S.shuffle(lanes=24).filter(odd),
        "Use fewer lanes",
        S.shuffle(lanes=2).filter(odd).batch(2),
        draws_on(ODD),
    ),
    (
        lambda: BLOCKS.shuffle(2, 2)[:6],
        "Put it above that shuffle",
        BLOCKS[:6].shuffle(1, 2),
        is_one_shuffled_subset,
    ),
]


@pytest.mark.parametrize(("refused", "advice", "followed", "is_meant"), ADVICE)
def test_the_advice_builds_and_gives_what_was_meant(refused, advice, followed, is_meant):
    with pytest.raises(fl.PipelineError, match=advice):
        refused()
    assert is_meant(followed)


ROWS = fl.source({"x": np.arange(3)})


@pytest.mark.parametrize(
    ("mistaken", "advice"),
    [
        (ROWS.map(lambda row, rng: row), "random_map calls fn"),
        (ROWS.random_map(lambda row: row), "map calls fn"),
        (ROWS.batch(2, "pad").map(lambda batch: batch["x"]), "Padded.* Give the map a field="),
        (
            fl.source([{"h": [1]}, {"h": [1, 2]}, {"h": None}]).batch(3, collate=fl.PadToLongest()),
            "'h' is None, which cannot be padded, in record 2",
        ),
    ],
)
def test_a_common_slip_is_named(mistaken, advice):
    with pytest.raises(fl.SampleError, match=advice):
        mistaken.step(mistaken.init())


def test_a_mask_of_another_length_is_told_both_lengths():
    with pytest.raises(fl.PipelineError, match="mask has 5 booleans, for 3 records"):
        ROWS[np.ones(5, bool)]

"""A bad description is refused as it is built, and a state that does not fit when it is used."""

import dataclasses
import random

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.material import Stored
from tests.laws.recipe import build
from tests.pipeline.running import epoch, even_mix, failing_on, flat, numbers, odd, take
from tests.stored.catalogue import RECIPES

P = numbers(10)
BLOCKS = fl.source(Stored(12, 0, 3))
STREAM = fl.stream([3], range)


def mix(part):
    return fl.mix({"a": part}, {"a": 1})


REFUSALS = [
    (lambda: fl.source("data/train"), "text or a path"),
    (lambda: fl.source(iter([1])), "fl.stream"),
    (lambda: fl.source({1, 2}), "fl.stream"),
    (lambda: fl.source(np.array(1)), "no dimensions"),
    (lambda: fl.source({"a": [1], "b": [1, 2]}), "equally long"),
    (lambda: fl.source({"a": 1}), "column 'a'"),
    (lambda: fl.source(P), "a pipeline already"),
    (lambda: fl.source([]).init(), "no records"),
    (lambda: fl.source([1], name=3), "name must be a string"),
    (lambda: fl.stream([], range), "no parts"),
    (lambda: fl.stream({1, 2}, range), "have an order"),
    (lambda: fl.stream([1], None), "must be a function"),
    (lambda: fl.concat([]), "at least one"),
    (lambda: fl.concat([P, [1]]), "part 1 is a list"),
    (lambda: fl.zip({"a": P, "b": P[1:]}), "equally long"),
    (lambda: fl.zip({"a": P.shuffle()}), "cannot follow shuffle"),
    (lambda: P.shuffle()[5:], "cannot follow shuffle"),
    (lambda: P.shuffle().split([0.5, 0.5]), "cannot follow shuffle"),
    (lambda: P.shuffle().sample([1] * 10, 5), "cannot follow shuffle"),
    (lambda: P.on_error("replace").split([0.5, 0.5]), "Put on_error downstream"),
    (lambda: fl.concat([P, P.on_error("replace")])[:5], "Put on_error downstream"),
    (lambda: fl.zip({"a": P, "b": P.on_error("replace")}), "Put on_error downstream"),
    (lambda: P[3], "A subset is"),
    (lambda: P[[10]], "index 10"),
    (lambda: P[[-11]], "index -11"),
    (lambda: P[[True]], "The mask has 1 booleans"),
    (lambda: P[[[1], [1, 2]]], "A subset is"),
    (lambda: P[::0], "cannot be sliced"),
    (lambda: P.split([0.5, 0.4]), "add up to 1"),
    (lambda: P.sample([1, 2], 5), "2 weights for 10"),
    *[(lambda w=w: P.sample([w] * 10, 5), "finite numbers") for w in (0, -1, np.nan, np.inf, "a")],
    (lambda: P.repeat_each(2**62), "limit is 2"),
    (lambda: BLOCKS.shuffle(2, 2).batch(3), "among 2 lanes"),
    (lambda: fl.source(Stored(10**12, 0, 1000))[::3].shuffle(2), "Put partition after"),
    (lambda: P.map(str, field=["a", "b"]), "must be one key.*a map for each"),
    (lambda: P.on_error("skip", errors="OSError"), "exception classes"),
    (lambda: P.batch(), "needs a size"),
    (lambda: P.group(bool, {}), "group's size"),
    (lambda: P.group("label", 2), "group's key must be a function"),
    (lambda: P.map_many(list, field=["a", "b"]), "map_many's field must be one key"),
    (lambda: P.exclude(12), "exclude takes what explain lists"),
    (lambda: STREAM[:-1], "end of a slice"),
    (lambda: fl.mix({"a": P}, {"a": 1}, by="words"), "'samples', 'tokens'"),
    (lambda: P.map(3), "must be a function"),
    (lambda: P.on_error("ignore"), "'replace', 'skip'"),
    (lambda: STREAM.on_error("replace"), 'use "skip"'),
    *[(lambda n=n: P.batch(n), "integer of at least 1") for n in (0, 2.0, True, np.ones(2, int))],
    (lambda: P.batch(2, "fill"), "remainder must be one of"),
    (lambda: P.batch(11, "drop"), "10 samples do not fill"),
    (lambda: P.batch(3).batch(2), "the last may be short"),
    (lambda: P.batch(2).shard(0, 2).batch(2), "Put shard after the last batch"),
    (lambda: P.batch(2)[1:], "only the first items"),
    (lambda: P.batch(2)[:2].filter(bool), "cannot follow batch"),
    (lambda: mix(P).batch(2)[:2], "Give the mix a length="),
    (lambda: P.shuffle(lanes=2).filter(bool).batch(2)[:2], "Iterate by steps="),
    (lambda: P.batch(2).shuffle(), "cannot follow batch"),
    (lambda: P.shard(0, 2), "directly after batch"),
    (lambda: P.batch(2).map(str).shard(0, 2), "directly after batch"),
    (lambda: P.batch(2).shard(2, 2), "below the count"),
    (lambda: P.batch(64, "pad").shard(1, 3), "64 is not a multiple of 3. Use .* 63 or 66"),
    (lambda: P.batch(4).shard(0, 4), "last batch"),
    (lambda: P.filter(bool).batch(2).shard(0, 2), "last batch"),
    (lambda: P.bucket({4: 4, 8: 3}).shard(0, 2), "3 is not a multiple of 2"),
    (lambda: P.partition(0, 2).batch(2, "pad").shard(0, 2), "a partition"),
    (lambda: P.filter(bool).partition(0, 2), "Move it upstream"),
    (lambda: P.filter(bool, window=2).pack(4, window=3), "both 2 and 3"),
    (lambda: P.filter(bool, window=2).pack(4), "give window=2 to pack"),
    (lambda: P.pack(4).flat_map(list, window=2), "give window=2 to pack"),
    (lambda: STREAM.shuffle().filter(bool, window=2), "window=2 to the shuffled stream"),
    (lambda: P.group(bool, 2, remainder="drop").on_error("skip").batch().shard(0, 2), "replace"),
    (lambda: P.group(bool, 2).on_error("skip", limit=1), "Leave out limit="),
    (lambda: P.pack(4, split=True, too_long="skip"), "no use"),
    (lambda: P.pack(4, fields=["a"], pad={"b": 1}), "'b', which is not in fields"),
    (lambda: P.pack(4, pad="x"), "pad must be a number"),
    (lambda: P.bucket({4: 2}, pad=None), "pad must be a number"),
    (lambda: fl.PadToLongest([1, 2]), "must be a number"),
    (lambda: P.pack(4, lengths=[1]), "one integer for each of the 10"),
    (lambda: P.pack(4, lengths=True), "offers no `lengths`"),
    (lambda: P.filter(bool).pack(4, lengths=[1] * 10), "cannot use lengths="),
    (lambda: P.pack(4, lengths=[1] * 10).filter(bool), "lengths="),
    (lambda: STREAM.pack(4, lengths=True), "no index"),
    (lambda: P.bucket({}), "batch sizes by boundary"),
    (lambda: mix(P[:0]), "part 'a' is empty"),
    (lambda: mix(P).iterate(mix(P).init(), epochs=1), "no epochs"),
    (lambda: fl.mix({"a": P}, {"b": 1}), "weight for 'b'"),
    (lambda: fl.mix({"a": P, "b": P}, {"a": 1}), "no weight for the part 'b'"),
    (lambda: fl.mix({"a": P}, {"a": 0}), "all 0"),
    (lambda: fl.mix({"a": P}, {"a": np.nan}), "not a number from 0 up"),
    (lambda: fl.mix({"a": P}, {5: {"a": 1}}), "begin at sample 0"),
    (lambda: P.init(-1), "A seed must be"),
]


@pytest.mark.parametrize(("make", "why"), REFUSALS, ids=[why for _, why in REFUSALS])
def test_a_bad_description_is_refused_as_it_is_built(make, why):
    with pytest.raises(fl.PipelineError, match=why):
        make()


@pytest.mark.parametrize(
    ("saved", "other", "why"),
    [
        (P, numbers(9), "other data"),
        (BLOCKS, fl.source(Stored(12, 1, 3)), "other data"),
        (fl.stream(["a/x", "a/y"], list), fl.stream(["a/y", "a/x"], list), "other data"),
        (P, P.shuffle(), "another ordering"),
        (P[:5], P[5:], "another ordering"),
        (P[[1, 2]], P[[2, 1]], "another ordering"),
        (P.sample([1] * 10, 5), P.sample(range(10), 5), "another ordering"),
        (BLOCKS.shuffle(2), BLOCKS.shuffle(3), "another ordering"),
        (BLOCKS.shuffle(2), fl.source(Stored(12, 0, 4)).shuffle(2), "another ordering"),
        (P.filter(bool, window=2), P.filter(bool, window=3), "another ordering"),
        (BLOCKS.bucket({9: 2}), BLOCKS.bucket({9: 3}), "another ordering"),
        (P.partition(0, 2), P.partition(1, 2), "another ordering"),
        (mix(P), mix(numbers(9)), "part 'a'.*other data"),
    ],
)
def test_a_state_of_another_pipeline_is_refused_until_it_is_adopted(saved, other, why):
    _, state = take(saved, 1)
    for use in (other.step, other.explain, other.iterate, lambda s: other.skip(s, 1)):
        with pytest.raises(fl.StateMismatch, match=f"{why}.*adopt"):
            use(state)
    with pytest.raises(fl.StateMismatch, match="may be repeated, and as many lost"):
        other.adopt(state)
    adopted = other.adopt(state, inexact=True)
    assert (adopted.epoch, adopted.cursor) == (state.epoch, state.cursor)
    assert other.step(adopted)[1] != adopted


def test_the_fingerprint_leaves_out_what_does_not_decide_the_order():
    plain = BLOCKS.shuffle().pack(8).batch(2)
    named = fl.source(Stored(12, 0, 4), name="n").map(str).shuffle().on_error("replace")
    assert named.pack(8, pad=1, lengths=True).batch(4, "pad").shard(1, 2).init() == plain.init()
    assert fl.stream(["here/x"], list).init() == fl.stream(["s3://there/x?key=1"], iter).init()


@pytest.mark.parametrize("around", [lambda pipeline: pipeline, mix])
def test_adopting_goes_on_from_the_same_place_when_a_window_comes_or_goes(around):
    samples, state = [], fl.State(0)
    for pipeline in map(around, [P, P.on_error("skip"), P, P.on_error("skip")]):
        more, state = take(pipeline, 2, pipeline.adopt(state, inexact=True))
        samples += more
    assert samples == list(range(8))


@pytest.mark.parametrize(
    ("pipeline", "change", "why"),
    [
        (P, {"cursor": 11}, "lies past"),
        (P, {"epoch": -1}, "'epoch' is -1"),
        (P.filter(bool), {"carry": ()}, "carry lacks"),
        (P.filter(bool), {"carry": (("offset", (1,)), ("window", (5, 2)))}, "its window"),
        (STREAM, {"carry": (("offset", (0,)), ("stream", (0, 0, 2, 0, 0)))}, "names parts"),
    ],
)
def test_a_corrupt_state_is_named(pipeline, change, why):
    with pytest.raises(fl.StateError, match=f"corrupt.*{why}"):
        pipeline.step(dataclasses.replace(pipeline.init(), **change))


def test_a_stored_dict_is_no_state():
    with pytest.raises(fl.StateError, match="from_dict"):
        P.step(P.init().to_dict())


@pytest.mark.parametrize("name", RECIPES)
def test_any_corruption_of_a_states_numbers_is_a_step_or_one_of_our_errors(name):
    pipeline, dice = build(RECIPES[name]), random.Random(name)
    for _ in range(20):
        data = take(pipeline, dice.randint(1, 4))[1].to_dict()
        places = [(data, "epoch"), (data, "cursor")]
        places += [(entry, n) for entry in data["carry"].values() for n in range(len(entry))]
        holder, key = dice.choice(places)
        holder[key] = dice.choice([0, 1, 7, 1000, 2**20, 2**63, 2**64 - 1])
        state = fl.State.from_dict(data)
        try:
            after = pipeline.step(state)[1]
        except (fl.StateError, fl.SourceError):
            continue
        assert fl.State.from_dict(after.to_dict()) == after != state


TWELVE, TWO_PARTS = numbers(12), fl.stream([0, 6], lambda at: range(at, at + 6))


ALL, ODD = list(range(12)), list(range(1, 12, 2))


FRAGILE, WORDS = TWELVE.map(failing_on(3)), TWELVE.map(lambda n: [n])


BLOCK_IDS = fl.source(Stored(12, 0, 3)).map(lambda document: document["id"])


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
    (
        lambda: TWELVE.shuffle()[6:],
        "Shuffle downstream of it",
        TWELVE[6:].shuffle(),
        is_one_shuffled_subset,
    ),
    (
        lambda: TWELVE.shuffle().split([0.5, 0.5]),
        "Shuffle downstream of it",
        TWELVE.split([0.5, 0.5])[0].shuffle(),
        is_one_shuffled_subset,
    ),
    (
        lambda: fl.zip({"a": TWELVE.shuffle(), "b": TWELVE}),
        "Shuffle downstream of it",
        fl.zip({"a": TWELVE, "b": TWELVE}).shuffle().map(lambda x: x["a"] * (x["a"] == x["b"])),
        gives(ALL),
    ),
    (
        lambda: TWELVE.shuffle().sample([0, 1] * 6, 9),
        "Leave out the shuffle",
        TWELVE.sample([0, 1] * 6, 9),
        draws_on(ODD),
    ),
    (
        lambda: FRAGILE.on_error("replace")[:6],
        "Put on_error downstream",
        FRAGILE[:6].on_error("replace"),
        draws_on([0, 1, 2, 4, 5]),
    ),
    (
        lambda: TWO_PARTS.map(failing_on(3)).on_error("replace"),
        'use "skip"',
        TWO_PARTS.map(failing_on(3)).on_error("skip"),
        gives(ALL[:3] + ALL[4:]),
    ),
    (
        lambda: TWELVE.filter(odd).split([0.5, 0.5]),
        "Move it upstream",
        TWELVE.split([0.5, 0.5])[0].filter(odd),
        gives(sorted(filter(odd, epoch(TWELVE.split([0.5, 0.5])[0])))),
    ),
    (
        lambda: TWO_PARTS.split([0.5, 0.5]),
        "give each its own parts, or choose by filter",
        TWO_PARTS.filter(odd),
        gives(ODD),
    ),
    (lambda: TWO_PARTS[1::2], "choose by filter", TWO_PARTS.filter(odd), gives(ODD)),
    (
        lambda: TWELVE.filter(odd)[6:],
        "any other subset upstream",
        TWELVE[6:].filter(odd),
        gives([7, 9, 11]),
    ),
    (
        lambda: even_mix(TWELVE, TWO_PARTS).split([0.5, 0.5]),
        "Move it into the parts",
        even_mix(TWELVE[:3], TWO_PARTS[:2]),
        draws_on([0, 1, 2]),
    ),
    (
        lambda: even_mix(TWELVE)[:5],
        "Give the mix length=5",
        even_mix(TWELVE, length=5),
        gives(ALL[:5]),
    ),
    (
        lambda: fl.concat([even_mix(TWELVE), TWELVE]),
        "Give its mix a length=",
        fl.concat([even_mix(TWELVE, length=6), TWELVE[6:]]),
        gives(ALL),
    ),
    (
        lambda: fl.concat([TWO_PARTS[:6], TWELVE[6:]]).shuffle(),
        "Use fl.mix",
        even_mix(TWO_PARTS[:6], TWELVE[6:]).shuffle(),
        draws_on(ALL),
    ),
    (
        lambda: fl.concat([TWELVE.partition(0, 2)]),
        "Put partition after",
        fl.concat([TWELVE]).partition(1, 2),
        gives(ODD),
    ),
    (
        lambda: fl.zip({"a": TWELVE.filter(odd)}),
        "Move it upstream",
        fl.zip({"a": TWELVE}).map(lambda x: x["a"]).filter(odd),
        gives(ODD),
    ),
    (lambda: TWELVE.shuffle(blocks=2), "Leave out blocks=", TWELVE.shuffle(), gives(ALL)),
    (lambda: TWELVE.shuffle(1000), "needs no buffer size", TWELVE.shuffle(), gives(ALL)),
    (
        lambda: TWO_PARTS.shuffle(blocks=2),
        "interleave=",
        fl.stream([0, 6], lambda at: range(at, at + 6), 2).shuffle(),
        gives(ALL),
    ),
    (
        lambda: TWO_PARTS.partition(1, 2).shuffle(),
        "Put it upstream of partition",
        TWO_PARTS.shuffle().partition(1, 2),
        lambda p: len(set(take(p, 6)[0])) == 6,
    ),
    (
        lambda: TWELVE.filter(bool).partition(1, 2),
        "Move it upstream",
        TWELVE.partition(1, 2).filter(bool),
        draws_on(ODD),
    ),
    (
        lambda: TWELVE.partition(0, 2).partition(0, 2),
        "product of both",
        TWELVE.partition(0, 4),
        gives([0, 4, 8]),
    ),
    (
        lambda: TWELVE.batch(2).repeat_each(2),
        "Put it upstream",
        TWELVE.repeat_each(2).batch(2),
        in_pairs,
    ),
    (
        lambda: TWELVE.batch(2).map(abs).shard(1, 2),
        "directly after batch",
        TWELVE.batch(2).shard(1, 2).map(abs),
        gives(ODD),
    ),
    (
        lambda: TWELVE.filter(bool).batch(2).shard(0, 2),
        '"pad"',
        TWELVE.filter(bool).batch(2, "pad").shard(0, 2),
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
        lambda: even_mix(TWO_PARTS.map(lambda n: [n])).pack(1, lengths=True),
        "Leave out lengths=",
        even_mix(TWO_PARTS.map(lambda n: [n])).pack(1),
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
    (
        lambda: TWELVE.group(odd, 2).init(),
        r"needs .batch\(\)",
        TWELVE.group(odd, 2).batch(),
        gives(ALL),
    ),
    (
        lambda: TWELVE.group(odd, 2).batch(2),
        r"Write .batch\(\)",
        TWELVE.group(odd, 2).batch(),
        gives(ALL),
    ),
    (
        lambda: TWELVE.group(odd, 2).filter(odd),
        "Put it upstream",
        TWELVE.filter(odd).group(odd, 2).batch(),
        gives(ODD),
    ),
    (
        lambda: TWELVE.group(odd, 2, remainder="keep").batch().shard(0, 2),
        '"pad"',
        TWELVE.group(odd, 2).batch().shard(0, 2),
        gives([0, 1, 4, 5, 8, 9]),
    ),
    (
        lambda: even_mix(TWELVE.batch(2), TWELVE),
        "Batch all or none",
        even_mix(TWELVE.batch(2), TWELVE.batch(3)),
        draws_on(ALL),
    ),
    (
        lambda: even_mix(TWELVE.batch(2)).filter(odd),
        "Put it in the parts",
        even_mix(TWELVE.filter(odd).batch(2)),
        draws_on(ODD),
    ),
    (
        lambda: even_mix(TWELVE.batch(2).map(abs)).shard(1, 2),
        "Shard in each part",
        even_mix(TWELVE.batch(2).shard(1, 2).map(abs)),
        draws_on(ODD),
    ),
    (
        lambda: even_mix(TWELVE.batch(2).shard(1, 2), TWELVE.batch(2)),
        "Shard after the mix",
        even_mix(TWELVE.batch(2), TWELVE.batch(2)).shard(1, 2),
        draws_on(ODD),
    ),
    (
        lambda: even_mix(TWO_PARTS.map(str), by="tokens"),
        "Tokenise in each part",
        even_mix(TWO_PARTS.map(lambda n: [n]), by="tokens"),
        draws_on(ALL),
    ),
    (
        lambda: even_mix(TWELVE.shuffle(lanes=2), TWO_PARTS),
        "in the part 'b' too",
        even_mix(TWELVE.shuffle(lanes=2), TWO_PARTS.shuffle(lanes=2)).batch(2),
        draws_on(ALL),
    ),
    (
        lambda: even_mix(TWO_PARTS.shuffle(lanes=2).batch(2)),
        "Batch after the mix",
        even_mix(TWO_PARTS.shuffle(lanes=2)).batch(2),
        draws_on(ALL),
    ),
    (
        lambda: TWO_PARTS.shuffle(lanes=2).init(),
        r"Add .batch",
        TWO_PARTS.shuffle(lanes=2).batch(2),
        draws_on(ALL),
    ),
    (
        lambda: TWELVE.shuffle(lanes=2).group(odd, 2),
        "Leave out lanes=",
        TWELVE.shuffle().group(odd, 2).batch(),
        gives(ALL),
    ),
    (
        lambda: TWELVE.shuffle(lanes=24).filter(odd),
        "Use fewer lanes",
        TWELVE.shuffle(lanes=2).filter(odd).batch(2),
        draws_on(ODD),
    ),
    (
        lambda: BLOCK_IDS.shuffle(2, 2)[:6],
        "Put it before that shuffle",
        BLOCK_IDS[:6].shuffle(1, 2),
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

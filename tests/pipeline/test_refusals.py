"""A bad description is refused as it is built, and a state that does not fit when it is used."""

import dataclasses
import random

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.material import Stored
from tests.laws.recipe import build
from tests.pipeline.running import numbers, take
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
    (lambda: P.shuffle()[:5], "cannot follow shuffle"),
    (lambda: P.shuffle().split([0.5, 0.5]), "cannot follow shuffle"),
    (lambda: P.shuffle().sample([1] * 10, 5), "cannot follow shuffle"),
    (lambda: P.on_error("replace").split([0.5, 0.5]), "Put on_error below"),
    (lambda: fl.concat([P, P.on_error("replace")])[:5], "Put on_error below"),
    (lambda: fl.zip({"a": P, "b": P.on_error("replace")}), "Put on_error below"),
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
    (lambda: fl.source(Stored(10**12, 0, 1000))[::3].shuffle(2), "Put partition below"),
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
    (lambda: P.batch(2).batch(2), "cannot follow batch"),
    (lambda: P.batch(2).shuffle(), "cannot follow batch"),
    (lambda: P.shard(0, 2), "directly after batch"),
    (lambda: P.batch(2).map(str).shard(0, 2), "directly after batch"),
    (lambda: P.batch(2).shard(2, 2), "below the count"),
    (lambda: P.batch(64, "pad").shard(1, 3), "64 is not a multiple of 3. Use .* 63 or 66"),
    (lambda: P.batch(4).shard(0, 4), "last batch"),
    (lambda: P.filter(bool).batch(2).shard(0, 2), "last batch"),
    (lambda: P.bucket({4: 4, 8: 3}).shard(0, 2), "3 is not a multiple of 2"),
    (lambda: P.partition(0, 2).batch(2, "pad").shard(0, 2), "a partition"),
    (lambda: P.filter(bool).partition(0, 2), "Move it above"),
    (lambda: P.filter(bool, window=2).pack(4, window=3), "both 2 and 3"),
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
    (lambda: P.init(-1), "A seed is"),
]


@pytest.mark.parametrize(("make", "why"), REFUSALS, ids=[why for _, why in REFUSALS])
def test_a_bad_description_is_refused_as_it_is_built(make, why):
    with pytest.raises(fl.PipelineError, match=why):
        make()


@pytest.mark.parametrize(
    ("saved", "other", "why"),
    [
        (P, numbers(11), "other data"),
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
        (mix(P), mix(numbers(11)), "part 'a'.*other data"),
    ],
)
def test_a_state_of_another_pipeline_is_refused_until_it_is_adopted(saved, other, why):
    _, state = take(saved, 1)
    for use in (other.step, other.explain, other.iterate, lambda s: other.skip(s, 1)):
        with pytest.raises(fl.StateMismatch, match=f"{why}.*adopt"):
            use(state)
    with pytest.warns(UserWarning, match="may be repeated, and as many lost"):
        adopted = other.adopt(state)
    assert (adopted.epoch, adopted.cursor) == (state.epoch, state.cursor)
    assert other.step(adopted)[1] != adopted


def test_the_fingerprint_leaves_out_what_does_not_decide_the_order():
    plain = BLOCKS.shuffle().pack(8).batch(2)
    named = fl.source(Stored(12, 0, 4), name="n").map(str).shuffle().on_error("replace")
    assert named.pack(8, pad=1, lengths=True).batch(4, "pad").shard(1, 2).init() == plain.init()
    assert fl.stream(["here/x"], list).init() == fl.stream(["s3://there/x?key=1"], iter).init()


@pytest.mark.filterwarnings("ignore:adopt is not exact")
@pytest.mark.parametrize("around", [lambda pipeline: pipeline, mix])
def test_adopting_goes_on_from_the_same_place_when_a_window_comes_or_goes(around):
    samples, state = [], fl.State(0)
    for pipeline in map(around, [P, P.on_error("skip"), P, P.on_error("skip")]):
        more, state = take(pipeline, 2, pipeline.adopt(state))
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
def test_a_damaged_state_is_named(pipeline, change, why):
    with pytest.raises(fl.StateError, match=f"damaged.*{why}"):
        pipeline.step(dataclasses.replace(pipeline.init(), **change))


def test_a_stored_dict_is_no_state():
    with pytest.raises(fl.StateError, match="from_dict"):
        P.step(P.init().to_dict())


@pytest.mark.parametrize("name", RECIPES)
def test_any_damage_to_a_states_numbers_is_a_step_or_one_of_our_errors(name):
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

from collections import Counter

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.pipeline.choosing import blocks
from tests.laws.material import Compressed, Stored
from tests.pipeline.running import epoch, even_mix, flat, numbers, odd


def ids(source):
    return fl.source(source).map(lambda document: document["id"])


def test_a_shuffle_is_new_for_each_seed_and_epoch():
    pipeline = numbers(50).shuffle()
    orders = [epoch(pipeline, seed, number) for seed in (0, 1) for number in (0, 1)]
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.parametrize(
    "index",
    [slice(2, 7), slice(None, None, -3), slice(-3, 99), [3, 3, -1], np.arange(10) % 3 == 0],
)
def test_a_subset_is_numpys_for_every_seed_and_epoch(index):
    pipeline = numbers(10)[index]
    assert epoch(pipeline) == epoch(pipeline, 5, 2) == np.arange(10)[index].tolist()


def test_a_split_is_disjoint_complete_and_depends_on_its_key_alone():
    parts = numbers(1000).split({"train": 0.8, "valid": 0.1, "test": 0.1})
    found = [epoch(part) for part in parts.values()]
    assert list(map(len, found)) == [800, 100, 100]
    assert sorted(number for part in found for number in part) == list(range(1000))
    assert epoch(parts["test"], 3, 4) == found[2]
    assert epoch(fl.mix({"a": parts["test"]}, {"a": 1}, length=100)) == found[2]
    assert len(set(epoch(numbers(1000).split([0.9, 0.1], key=1)[1])) & set(found[2])) < 30


def test_a_stratified_split_has_exact_sizes_and_each_class_in_proportion():
    labels = np.random.default_rng(0).permutation([0] * 500 + [1] * 30 + [*range(2, 472)])
    parts = numbers(1000).split({"a": 0.7, "b": 0.2, "c": 0.1, "none": 0}, stratify=labels)
    found = [epoch(parts[name]) for name in "abc"]
    assert list(map(len, found)) == [700, 200, 100]
    assert sorted(number for part in found for number in part) == list(range(1000))
    assert [np.bincount(labels[x])[:2].tolist() for x in found] == [[350, 21], [100, 6], [50, 3]]
    assert epoch(numbers(1000).split([0.9, 0.1], key=1, stratify=labels)[1]) != found[2]


def test_a_stratified_split_deals_as_the_format_says():
    labels = np.array(list("abbabbabbb"), object)
    dealt = epoch(numbers(10).split([1])[0])
    by_label = sorted(dealt, key=labels.__getitem__)
    chosen = {by_label[place] for place in (1, 5, 8)}
    first, rest = map(epoch, numbers(10).split([0.3, 0.7], stratify=labels))
    assert (first, rest) == (
        [n for n in dealt if n in chosen],
        [n for n in dealt if n not in chosen],
    )
    for wrong in "label", labels[1:], [None] * 10:
        with pytest.raises(fl.PipelineError, match="for each of the 10 records"):
            numbers(10).split([0.5, 0.5], stratify=wrong)


def test_sample_draws_by_weight_and_never_at_weight_zero():
    pipeline = numbers(5).sample([0, 1, 0, 3, 0], 20_000).batch(20_000)
    drawn = flat(epoch(pipeline))
    assert set(drawn) == {1, 3}
    assert abs(drawn.count(3) / 20_000 - 0.75) < 0.01
    assert drawn != flat(epoch(pipeline, number=1))


def test_each_repeat_has_its_own_draw():
    samples = epoch(numbers(3).random_map(lambda n, rng: (n, rng.random())).repeat_each(2))
    assert [n for n, _ in samples] == [0, 0, 1, 1, 2, 2]
    assert len(set(samples)) == 6


def test_a_block_shuffle_mixes_that_many_blocks_at_a_time():
    order = np.array(epoch(ids(Stored(1200, 0, 25)).shuffle(blocks=4)))
    assert sorted(order) == list(range(1200))
    groups = order.reshape(12, 100) // 25
    assert all(list(Counter(group).values()) == [25] * 4 for group in groups)
    assert 0.15 < np.mean(np.diff(groups) == 0) < 0.35


def test_only_an_order_that_init_cannot_mend_warns_of_compressed_blocks_and_only_once(monkeypatch):
    monkeypatch.setattr(blocks, "_BUDGET", 1)  # No data is small enough to keep.
    source = fl.source(Compressed(40, 0, 10))
    sampled = fl.concat([source, source]).sample([1] * 80, 80)
    batches = fl.mix({"a": sampled.map(len)}, {"a": 1}, length=9).batch(4)
    with pytest.warns(UserWarning, match=r"With shuffle\(\) after it") as caught:
        assert len(list(batches.iterate(batches.init(), epochs=1))) == 3
    assert [warning.filename for warning in caught] == [__file__]
    sampled.shuffle().init()
    source.shuffle().init()
    source.shuffle(blocks=2).init()
    fl.source(Stored(40, 0, 10)).sample([1] * 40, 40).init()


def test_partitions_share_draws_above_and_not_below():
    def drawing(pipeline):
        return pipeline.random_map(lambda sample, rng: (sample, rng.random()))

    above = drawing(numbers(12).shuffle())
    whole = epoch(above)
    for index in range(3):
        assert epoch(above.partition(index, 3)) == whole[index::3]
    below = [epoch(drawing(above.partition(index, 3))) for index in range(3)]
    assert len({draw for part in below for _, draw in part}) == 12


@pytest.mark.parametrize(
    "pipeline",
    [
        numbers(11).partition(0, 2),
        numbers(12).partition(0, 2).filter(bool),
        fl.stream([4], range).partition(0, 2),
    ],
)
def test_partitions_that_may_differ_in_length_iterate_by_steps_alone(pipeline):
    with pytest.raises(fl.PipelineError, match="steps="):
        pipeline.batch(2).iterate(pipeline.init(), epochs=1)
    assert len(list(pipeline.batch(2).iterate(pipeline.init(), steps=9))) == 9


S, R = numbers(2000), fl.stream([0, 1000], lambda start: range(start, start + 1000))


def test_the_first_samples_are_the_same_in_each_epoch():
    assert epoch(R[:1500]) == epoch(R[:1500], number=1) == list(range(1500))
    assert sorted(epoch(S.filter(odd)[:300].shuffle())) == list(range(1, 600, 2))
    assert epoch(R[:9].filter(odd)[:3].flat_map(lambda n: [n, n])) == [1, 1, 3, 3, 5, 5]
    assert epoch(fl.concat([R[:3], S.filter(odd)[:2], numbers(1)])) == [0, 1, 2, 1, 3, 0]


def finite_mix(length=40, each=lambda part: part):
    parts = {"a": each(fl.source(range(500))), "b": each(fl.source(range(500, 1000)))}
    return fl.mix(parts, {"a": 1, "b": 1}, length)


@pytest.mark.parametrize(
    "pipeline",
    [
        finite_mix().filter(odd)[:4],
        finite_mix().filter(odd).batch(2)[:2],
        finite_mix().filter(odd, window=1).batch(2).batch(1, "drop", list)[:2],
        finite_mix()[:30].filter(odd)[:4],
        fl.mix({"c": finite_mix().filter(odd)}, {"c": 1}, "once")[:4],
        fl.mix({"c": finite_mix().filter(odd)[:4]}, {"c": 1}),
    ],
)
def test_no_run_begins_with_a_slice_whose_epochs_would_repeat_a_mixs_samples(pipeline):
    with pytest.raises(fl.PipelineError, match="would give that window's samples again"):
        pipeline.step(pipeline.init())


def test_a_run_that_has_begun_with_such_a_slice_goes_on():
    pipeline = finite_mix().filter(odd)[:4]
    later = [sample for sample, _ in pipeline.iterate(pipeline.skip(pipeline.init(), 4), steps=8)]
    assert later[:4] == later[4:]


@pytest.mark.parametrize(
    "pipeline",
    [
        finite_mix(8).filter(odd),
        finite_mix()[:8].filter(odd),
        finite_mix(each=lambda part: part.filter(odd))[:4],
    ],
)
def test_the_advised_ways_to_shorten_a_mixs_epoch_repeat_no_sample(pipeline):
    samples = [sample for sample, _ in pipeline.iterate(pipeline.init(), epochs=5)]
    assert len(set(samples)) == len(samples) > 10


def test_a_slice_after_a_shuffle_is_the_start_of_each_epoch():
    shuffled = numbers(20).shuffle()
    starts = [epoch(shuffled[:5], number=number) for number in range(2)]
    assert starts == [epoch(shuffled, number=number)[:5] for number in range(2)]
    assert set(starts[0]) != set(starts[1])
    assert shuffled[:5].steps_per_epoch == 5
    with pytest.raises(fl.PipelineError, match="other records for each seed and epoch"):
        shuffled[5:]  # As a held-out set, it would leak into shuffled[:5].


TEN = numbers(10)


@pytest.mark.parametrize(
    "copies",
    [
        TEN.repeat_each(2),
        numbers(10**12).repeat_each(2)[:100],
        TEN[[1, 2, 3, 1]],
        fl.concat([TEN, TEN.map(abs)]),
        fl.concat([TEN[:6], TEN[5:]]),
    ],
)
def test_a_split_refuses_copies_of_a_record_unless_they_are_accepted(copies):
    with pytest.raises(
        fl.PipelineError, match=r"copies of one record.*Split first.*allow_overlap=True"
    ):
        copies.split({"train": 0.5, "test": 0.5})
    parts = copies.split({"train": 0.5, "test": 0.5}, allow_overlap=True)
    assert sorted(epoch(parts["train"]) + epoch(parts["test"])) == sorted(epoch(copies))


@pytest.mark.parametrize(
    "once", [TEN[[3, 1, 2]], fl.concat([TEN[:5], TEN[5:]]), TEN.repeat_each(1)]
)
def test_a_split_takes_rearranged_records_that_come_once(once):
    train, test = (set(epoch(part.repeat_each(2))) for part in once.split([0.5, 0.5]))
    assert train and test and not train & test


def test_a_stored_run_with_a_slice_that_repeats_a_mixs_samples_goes_on_in_any_epoch():
    pipeline = even_mix(numbers(50), numbers(50), length=40).filter(odd)[:4]
    later = pipeline.adopt(fl.State(0, epoch=1))
    assert len(list(pipeline.iterate(later, steps=8))) == 8

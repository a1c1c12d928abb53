"""The loader's epochs and state, against `pipeline.iterate`."""

import io
import itertools
import json

import pytest
import torch

import functional_loader as fl
from functional_loader.torch import DataLoader


def numbers(start=0, stop=11):
    return fl.source(range(start, stop)).shuffle()


def mixed(length=None):
    parts = {"a": numbers(), "b": numbers(100, 107).filter(lambda n: n != 103)}
    return fl.mix(parts, {"a": 2, "b": 1}, length)


FINITE = {
    "keep": numbers().batch(3),
    "exact": numbers(0, 12).batch(3),
    "drop": numbers().batch(3, "drop"),
    "wrap": numbers().batch(3, "wrap"),
    "filter": numbers(0, 20).filter(lambda n: n % 3, window=4).batch(3),
    "stream": fl.stream([0, 10, 20], lambda n: range(n, n + 4), window=3).shuffle().batch(3),
    "mix": mixed(10).batch(3),
    "mix, drop": mixed(11).batch(3, "drop"),
    "mix, filter": fl.mix({"a": numbers(), "b": numbers(100, 107)}, {"a": 1, "b": 1}, 16)
    .filter(lambda n: n % 4, window=4)
    .batch(3),
}
ENDLESS = mixed().batch(3)
finite = pytest.mark.parametrize("pipeline", FINITE.values(), ids=FINITE)


def load(pipeline, seed=5, **options):
    return DataLoader(pipeline, seed=seed, workers=0, **options)


def take(batches, count=None):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


def epochs(pipeline, count):
    state, found = pipeline.init(5), []
    for _ in range(count):
        steps = list(pipeline.iterate(state, epochs=1))
        found.append([batch.tolist() for batch, _ in steps])
        state = steps[-1][1]
    return found


def stream(pipeline, steps):
    return [batch.tolist() for batch, _ in pipeline.iterate(pipeline.init(5), steps=steps)]


@finite
def test_each_iter_gives_the_next_epoch(pipeline):
    loader = load(pipeline)
    for number, expected in enumerate(epochs(pipeline, 4)):
        assert loader.epoch == number
        if pipeline.steps_per_epoch is not None:
            assert len(loader) == len(expected)
        assert take(loader) == expected


@finite
def test_the_state_is_the_one_after_the_last_batch_handed_out(pipeline):
    loader = load(pipeline)
    assert loader.state == pipeline.init(5)
    reported = [fl.State.from_dict(loader.state_dict()) for _ in range(2) for _ in loader]
    assert reported == [state for _, state in pipeline.iterate(pipeline.init(5), epochs=2)]


@finite
def test_a_new_loader_can_take_over_after_every_batch(pipeline):
    saved = load(pipeline).state_dict()
    for number, epoch in enumerate(epochs(pipeline, 3)):
        for done in range(len(epoch)):
            loader, other = load(pipeline, seed=99), load(pipeline)
            for resumed in (loader, other):
                resumed.load_state_dict(json.loads(json.dumps(saved)))
            assert (other.epoch, take(other)) == (number, epoch[done:])
            assert take(loader, 1) == [epoch[done]]
            saved = loader.state_dict()


@finite
def test_after_a_break_comes_the_next_epoch_also_after_a_resume(pipeline):
    expected, loader = epochs(pipeline, 4), load(pipeline)
    assert [take(loader, 2) for _ in range(3)] == [epoch[:2] for epoch in expected[:3]]
    assert take(loader) == expected[3]
    loader.load_state_dict(pipeline.skip(pipeline.init(5), 1))
    assert [take(loader, 2), take(loader, 2)] == [expected[0][1:3], expected[1][:2]]


@finite
@pytest.mark.parametrize("set_epoch", [False, True])
def test_a_look_uses_nothing_up_and_repeats_nothing_that_was_trained(pipeline, set_epoch):
    expected = epochs(pipeline, 2)
    for done in range(len(expected[0])):
        loader = load(pipeline)
        loader.load_state_dict(pipeline.skip(pipeline.init(5), done))
        for _ in range(2 if done else 1):
            assert next(iter(loader)).tolist() == expected[0][done]
        assert loader.epoch == 0
        if set_epoch:
            loader.set_epoch(0)
        assert take(loader) == expected[0][done:]
        assert take(loader, 1) + take(loader) == expected[1][:1] + expected[1]


def by_next(loader, count):
    batches = iter(loader)
    return [next(batches).tolist() for _ in range(count)]


def by_break(loader, count):
    found = []
    for batch in loader:
        found.append(batch.tolist())
        if len(found) == count:
            break
    return found


@pytest.mark.parametrize("loop", [take, by_next, by_break])
def test_a_counted_loop_that_resumes_with_one_batch_left_does_not_repeat_it(loop):
    pipeline = FINITE["keep"]
    expected, loader = epochs(pipeline, 2), load(pipeline)
    loader.load_state_dict(pipeline.skip(pipeline.init(5), 3))
    assert loop(loader, 1) == expected[0][3:]
    assert (loader.epoch, loop(loader, 4)) == (1, expected[1])


def test_a_look_outside_a_loop_keeps_the_one_batch_that_is_left():
    pipeline = FINITE["keep"]
    loader = load(pipeline)
    loader.load_state_dict(pipeline.skip(pipeline.init(5), 3))
    batches = iter(loader)
    next(batches)
    for _ in loader:
        break
    assert take(loader) == epochs(pipeline, 1)[0][3:]


def test_a_loop_of_looks_moves_on():
    loader = load(FINITE["keep"])
    firsts = [epoch[0] for epoch in epochs(FINITE["keep"], 4)]
    assert [take(loader, 1)[0] for _ in range(5)] == firsts[:1] + firsts


def test_a_look_uses_up_nothing_of_an_endless_pipeline():
    loader = load(ENDLESS)
    take(loader, 1)
    assert take(loader, 4) == stream(ENDLESS, 4)


@finite
def test_set_epoch_goes_to_any_epoch(pipeline):
    expected, loader = epochs(pipeline, 6), load(pipeline)
    for epoch, count in [(2, None), (2, 1), (5, 2), (0, 1), (1, None), (4, 1), (4, None)]:
        loader.sampler.set_epoch(epoch)
        assert take(loader, count) == expected[epoch][:count]


def test_after_a_resume_set_epoch_keeps_the_place_and_finds_earlier_epochs_done():
    pipeline = FINITE["keep"]
    expected, loader = epochs(pipeline, 4), load(pipeline)
    loader.load_state_dict(pipeline.skip(pipeline.init(5), 9))
    found = []
    for epoch in range(4):
        loader.set_epoch(epoch)
        found.append(take(loader))
    assert found == [[], [], expected[2][1:], expected[3]]


def test_an_unused_iterator_does_not_spend_the_resume():
    pipeline = FINITE["keep"]
    loader = load(pipeline)
    early = iter(loader)
    loader.load_state_dict(pipeline.skip(pipeline.init(5), 2).to_dict())
    iter(loader)
    assert take(early) == epochs(pipeline, 1)[0][2:]


def test_a_look_at_the_first_batch_does_not_disturb_a_running_epoch():
    loader, found = load(FINITE["keep"]), []
    for batch in itertools.islice(loader, 3):
        found.append(batch.tolist())
        before = loader.state
        take(loader, 1)
        assert loader.state == before
    assert found == epochs(FINITE["keep"], 1)[0][:3]


def test_a_running_iterator_follows_a_rollback():
    expected, loader = epochs(FINITE["keep"], 1)[0], load(FINITE["keep"])
    batches = iter(loader)
    next(batches)
    saved = loader.state_dict()
    take(batches, 2)
    loader.load_state_dict(saved)
    assert take(batches) == expected[1:]
    loader.set_epoch(0)
    assert take(batches) == []


def test_an_endless_pipeline_always_continues():
    loader = load(ENDLESS)
    first = take(loader, 3)
    loader.set_epoch(1)
    assert first + take(loader, 9) == stream(ENDLESS, 12)


@pytest.mark.parametrize("pipeline", [ENDLESS, FINITE["filter"]])
def test_len_is_a_type_error_where_it_cannot_be_known(pipeline):
    loader = load(pipeline)
    assert loader
    with pytest.raises(TypeError, match="steps_per_epoch="):
        len(loader)
    with pytest.raises(TypeError):
        len(loader.dataset)


@pytest.mark.parametrize("pipeline", [ENDLESS, *FINITE.values()], ids=["endless", *FINITE])
def test_steps_per_epoch_cuts_the_stream_into_equal_epochs(pipeline):
    expected, loader = stream(pipeline, 28), load(pipeline, steps_per_epoch=7)
    assert len(loader) == 7
    assert take(loader) + take(loader, 3) == expected[:10]
    resumed = load(pipeline, seed=99, steps_per_epoch=7)
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.epoch, take(resumed)) == (1, expected[10:14])
    for epoch in (3, 1):
        resumed.set_epoch(epoch)
        assert take(resumed) == expected[7 * epoch : 7 * epoch + 7]


@pytest.mark.parametrize("name", ["filter", "wrap"])
def test_a_loop_that_calls_set_epoch_saves_its_place_in_epochs_of_any_length(name):
    loader, states = load(FINITE[name]), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        states += [fl.State.from_dict(loader.state_dict()) for _ in loader]
    assert states == [state for _, state in FINITE[name].iterate(FINITE[name].init(5), epochs=2)]


@pytest.mark.parametrize("samples", [numbers(), numbers().filter(lambda n: True, window=4)])
@pytest.mark.parametrize("set_epoch", [False, True])
def test_a_larger_batch_may_leave_the_resumed_epoch_empty(samples, set_epoch):
    small, large = samples.batch(3, "drop"), samples.batch(6, "drop")
    loader = load(large)
    loader.load_state_dict(small.skip(small.init(5), 2))
    if set_epoch:
        loader.set_epoch(1)
    else:
        assert take(loader) == []
    assert [take(loader), take(loader)] == epochs(large, 3)[1:]


@pytest.mark.parametrize("set_epoch", [False, True])
def test_an_epoch_that_is_left_empty_does_not_rewind_its_mix(set_epoch):
    samples = mixed(11).filter(lambda n: True, window=16)
    small, large = samples.batch(3, "drop"), samples.batch(6, "drop")
    state = small.skip(small.init(5), 2)
    loader = load(large)
    loader.load_state_dict(state)
    if set_epoch:
        loader.set_epoch(1)
    else:
        assert take(loader) == []
    assert take(loader) == [large.step(state)[0].tolist()]


def test_a_partition_with_unequal_epochs_needs_steps_per_epoch():
    pipeline = numbers().partition(0, 2).batch(2)
    with pytest.raises(fl.PipelineError, match="steps_per_epoch="):
        load(pipeline)
    assert take(load(pipeline, steps_per_epoch=5)) == stream(pipeline, 5)


def test_a_failed_batch_leaves_the_state_before_it():
    pipeline = fl.source([1, 2, 0, 4]).map(lambda n: 4 // n).batch(1)
    loader = load(pipeline)
    batches = iter(loader)
    assert take(batches, 2) == [[4], [2]]
    for _ in range(2):
        with pytest.raises(fl.SampleError, match="record 2"):
            next(batches)
    loader.load_state_dict(pipeline.skip(loader.state, 1))
    assert take(batches) == [[1]]


def test_the_state_dict_survives_torch_load_with_weights_only():
    loader, file = load(ENDLESS, seed=2**63 + 5), io.BytesIO()
    take(loader, 4)
    torch.save(loader.state_dict(), file)
    resumed = load(ENDLESS)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed.state == loader.state == ENDLESS.skip(ENDLESS.init(2**63 + 5), 4)


@pytest.mark.parametrize(
    "change", [{"carry": [1]}, {"carry": [["a", 1]]}, {"steps": -1}, {"cursor": 12}, {"x": 1}]
)
def test_a_corrupt_state_is_refused_and_changes_nothing(change):
    loader = load(FINITE["keep"])
    with pytest.raises(fl.StateError, match="corrupt"):
        loader.load_state_dict({**loader.state_dict(), "epoch": 3, **change})
    assert take(loader) == epochs(FINITE["keep"], 1)[0]


def test_another_pipelines_state_is_refused_as_it_is_loaded():
    with pytest.raises(fl.StateMismatch):
        load(FINITE["keep"]).load_state_dict(load(FINITE["exact"]).state_dict())


def test_the_dataset_has_the_epochs_samples_as_its_length_and_no_records():
    loader = load(FINITE["keep"])
    assert len(loader.dataset) == 11
    with pytest.raises(TypeError, match=r"fl\.source"):
        loader.dataset[0]


def test_new_weights_keep_the_place_in_a_counted_epoch():
    parts = {"a": fl.source(range(5)), "b": fl.source(range(10, 15))}
    pipeline = fl.mix(parts, {"a": 1, "b": 0}).batch(1)
    loader, seen = DataLoader(pipeline, workers=0, steps_per_epoch=4), []
    for batch in loader:
        seen.append(batch.item())
        if len(seen) == 2:
            loader.load_state_dict(pipeline.reweigh(loader.state, {"a": 0, "b": 1}))
    assert (seen, loader.epoch) == ([0, 1, 10, 11], 1)


@pytest.mark.parametrize("notes", [[], [["~/b:offset", [0, 256, 0, 6, 0]]]], ids=["0.1", "0.2"])
def test_a_state_dict_of_an_earlier_release_goes_on_with_the_same_epochs(notes):
    """Those releases wrote these dicts, and gave these batches after them. Never change one."""
    parts = [["/a", [70907140288071, 1, 1, 0]], ["/b", [3073027163649863, 0, 6, 0]]]
    carry = [*parts, ["/b:offset", [0]], ["/b:window", [7, 7]], ["mix", [18]], *notes]
    place = {"seed": 5, "epoch": 0, "cursor": 18, "carry": carry, "steps": 6}
    loader = load(ENDLESS, seed=0, steps_per_epoch=4)
    loader.load_state_dict({"format": 1, "fingerprint": 4248962729027794, **place})
    assert take(loader) == [[9, 0, 101], [8, 100, 7]]
    assert take(loader) == [[10, 2, 5], [1, 3, 6], [6, 104, 102], [106, 10, 3]]

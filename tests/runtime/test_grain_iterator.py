import json

import pytest

import functional_loader as fl

PIPELINE = fl.source(range(20)).shuffle().filter(lambda n: n % 7).batch(4)


def expected(epochs):
    return [batch.tolist() for batch, _ in PIPELINE.iterate(PIPELINE.init(seed=3), epochs=epochs)]


def iterator(seed=3, workers=0, pipeline=PIPELINE, **options):
    loader = fl.Loader(pipeline, workers, "thread")
    return fl.GrainIterator(loader, pipeline.init(seed), **options)


@pytest.mark.parametrize("taken", [0, 2, 5, 7, 10])
def test_a_restored_iterator_goes_on_from_the_last_batch_to_the_same_end(taken):
    with iterator(workers=2, epochs=2) as first:
        before = [next(first).tolist() for _ in range(taken)]
        saved = first.get_state()
    with iterator(seed=99, epochs=2) as second:
        second.set_state(saved)
        assert before + [batch.tolist() for batch in second] == expected(2)
        assert list(second) == []
    assert json.loads(saved) == first.state.to_dict()


def test_without_epochs_it_has_no_end_and_goes_back_to_a_state():
    batches = iterator()
    assert [next(batches).tolist() for _ in range(15)] == expected(3)
    batches.set_state(PIPELINE.init(seed=3))
    assert next(batches).tolist() == expected(1)[0]


def test_after_an_error_it_tries_the_same_batch_again():
    failures = [TimeoutError()]

    def flaky(n):
        if n == 2 and failures:
            raise failures.pop()
        return n

    batches = iterator(pipeline=fl.source(range(6)).map(flaky).batch(2), epochs=1)
    next(batches)
    with pytest.raises(fl.SampleError):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (b"", "not the JSON"),
        (b"\xff\xfe\xfd", "not the JSON"),
        (None, "not the JSON"),
        (b"[1]", "corrupt"),
        (b'{"format": 1}', "corrupt"),
        (b'{"next_index": 3}', "from Grain cannot be converted"),
        (fl.source(range(9)).batch(4).init(), "adopt"),
    ],
)
def test_an_unfit_state_is_refused_and_the_place_stays(state, message):
    batches = iterator()
    next(batches)
    with pytest.raises(fl.StateError, match=message):
        batches.set_state(state)
    assert next(batches).tolist() == expected(1)[1]


def test_closing_it_closes_the_loader():
    batches = iterator()
    batches.close()
    with pytest.raises(fl.LoaderError, match="closed"):
        next(batches)


def test_a_pipeline_in_place_of_a_loader_is_refused():
    with pytest.raises(fl.PipelineError, match=r"fl\.Loader\(pipeline\)"):
        fl.GrainIterator(PIPELINE, PIPELINE.init())

"""Two hosts in one process, which exchange their lanes through a dict."""

import pytest

import functional_loader as fl
from functional_loader.pipeline import exchange
from functional_loader.pipeline.api import program_of


def evens(keep=lambda n: n % 2 == 0):
    return fl.source(range(64)).shuffle(lanes=2).filter(keep, window=4).batch(2)


class Host:
    def __init__(self, store, pipeline, index):
        def get(keys):
            return [store[key] for key in keys if key in store]

        self.pipeline = pipeline.shard(index, 2)
        self.state = self.pipeline.init(0)
        self.exchange = exchange.Exchange(program_of(self.pipeline, "test"), store.__setitem__, get)

    def take(self, steps):
        """Returns the function that merges the last step's state."""
        for _ in range(steps):
            self.state = self.pipeline.skip(self.state, 1)
            merge = self.exchange.post(self.state)
        return merge


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0)
    exchange._recent_posts.clear()
    return {}


def whole(pipeline, steps):
    return pipeline.skip(pipeline.init(0), steps)


def test_the_ring_of_posts_wraps_and_an_overwritten_post_is_not_merged(store):
    pipeline = evens()
    slow, fast = Host(store, pipeline, 0), Host(store, pipeline, 1)
    merge = slow.take(300)
    fast.take(300 + 255)
    assert merge() == whole(pipeline, 300)
    fast.take(1)
    with pytest.raises(fl.StateError, match="over 256 steps further"):
        merge()
    assert len(store) == 2 * 256


@pytest.mark.parametrize(("looked", "saved"), [(1, 1), (1, 5), (3, 4)])
def test_one_host_may_look_at_batches_with_a_loader_of_its_own(store, looked, saved):
    pipeline = evens()
    Host(store, pipeline if saved == 1 else evens(), 0).take(looked)
    merges = [Host(store, pipeline, index).take(saved) for index in range(2)]
    assert [merge() for merge in merges] == [whole(pipeline, saved)] * 2


@pytest.mark.parametrize("steps", [1, 6])
def test_pipelines_with_one_fingerprint_keep_their_lanes_apart(store, steps):
    twins = evens(), evens(lambda n: n % 5)
    merges = [[Host(store, twin, index).take(steps) for twin in twins] for index in range(2)]
    assert [merge() for merge in merges[0]] == [whole(twin, steps) for twin in twins]


def test_after_a_rollback_the_earlier_posts_are_not_merged(store):
    hosts = [Host(store, evens(), index) for index in range(2)]
    for host in hosts:
        host.take(3)
        host.state = host.pipeline.init(0)
        host.exchange.restart()
    merge = hosts[0].take(2)
    with pytest.raises(fl.StateError, match="had not taken that step"):
        merge()
    hosts[1].take(2)
    assert merge() == whole(evens(), 2)


def test_a_host_that_posts_an_earlier_step_later_still_meets_the_other(store):
    pipeline = evens()
    hosts = [Host(store, pipeline, index) for index in range(2)]
    for steps in 1, 3, 2:
        merge = hosts[0].exchange.post(whole(hosts[0].pipeline, steps))
    hosts[1].take(2)
    assert merge() == whole(pipeline, 2)

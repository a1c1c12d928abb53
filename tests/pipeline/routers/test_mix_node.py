"""Stages downstream of a mix, and mixes of batches."""

from collections import Counter

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.material import Log
from tests.pipeline.running import even_mix, failing_on, first, numbers, odd, take

S, R = numbers(2000), fl.stream([0, 1000], lambda start: range(start, start + 1000))


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}])
def test_a_pack_below_a_mix_of_streams_loses_no_token_and_opens_each_part_once(options, tmp_path):
    def read(part):
        log.add(part)
        return range(part, part + 100)

    log = Log(tmp_path / "log")
    parts = (fl.stream(range(at, at + 3000, 100), read, window=16) for at in (0, 3000))
    rows = even_mix(*parts).map(lambda n: [n + 1] * 3).pack(6, split=True, window=100).batch(10)
    with fl.Loader(rows, **options) as loader:
        batches = [batch["tokens"] for batch, _ in loader.iterate(rows.init(), steps=100)]
    counts = Counter(np.concatenate(batches).ravel().tolist())
    assert (len(counts), set(counts.values())) == (2000, {3})
    assert max(Counter(log.lines()).values()) == 1


def test_windows_below_a_mix_of_streams_are_computed_ahead():
    seen = set()
    pipeline = even_mix(R, R).map_with_context(lambda n, c: seen.add(c.position // 2000) or n)
    pipeline = pipeline.filter(odd, window=2000).batch(1)
    with fl.Loader(pipeline, 2, "thread", prefetch=1) as loader:
        for _ in loader.iterate(pipeline.init(), steps=900):
            pass
    assert seen > {0}


def test_a_skip_below_a_mix_takes_the_failures_of_its_parts():
    parts = R.map(failing_on(3)).filter(odd), S.map(failing_on(4))
    assert {1, 5} <= set(take(even_mix(*parts).on_error("skip"), 20)[0]) - {3, 4}
    with pytest.raises(fl.SampleError, match="no use for 3"):
        take(even_mix(parts[0], S).filter(odd), 20)


def test_repeats_below_a_mix_stand_in_adjacent_rows_and_draw_apart():
    groups = even_mix(S.filter(odd), S).repeat_each(8).random_map(lambda n, rng: (n, rng.random()))
    for prompts, draws in take(groups.batch(16).shard(1, 2), 70)[0]:
        assert (len(set(prompts)), len(set(draws))) == (1, 8)


def test_each_step_of_a_mix_of_batches_is_one_parts_batch():
    pipeline = even_mix(numbers(8).batch(4), S[1000:].filter(odd).batch(2, "drop")).map(list)
    batches = take(pipeline, 200)[0]
    assert [b for b in batches if len(b) == 4][:3] == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    assert [b for b in batches if len(b) == 2][:2] == [[1001, 1003], [1005, 1007]]
    assert 90 < sum(len(batch) == 4 for batch in batches) < 110


@pytest.mark.parametrize("kind", ["mapped", "streamed", "stated"])
def test_weights_by_tokens_are_the_shares_of_tokens_in_packed_rows(kind):
    class Documents:
        def __init__(self, token, mean):
            self.token, self.lengths = token, np.random.default_rng(token).poisson(mean, 3000)

        def __len__(self):
            return 3000

        def __getitem__(self, index):
            return np.full(self.lengths[index], self.token)

    make = {
        "stated": fl.source,
        "mapped": lambda data: numbers(3000).map(data.__getitem__),
        "streamed": lambda data: fl.stream([data], iter),
    }[kind]
    parts = {
        name: make(Documents(*own))
        for name, own in {"a": (1, 5), "b": (2, 45), "c": (3, 25)}.items()
    }
    rows = fl.mix(parts, {"a": 60, "b": 30, "c": 10}, by="tokens").pack(256, split=True)
    counts = np.bincount(first(rows.batch(200))["tokens"].ravel())[1:]
    assert counts / counts.sum() == pytest.approx([0.6, 0.3, 0.1], abs=0.02)


def test_one_pipeline_serves_two_seeds():
    def owners(pipeline, seed):
        return pipeline.step(pipeline.init(seed))[0].tolist()

    def mixed():
        return fl.mix({"a": fl.source([0]), "b": fl.source([1])}, {"a": 1, "b": 2}).batch(64)

    shared = mixed()
    assert owners(shared, 1) != owners(shared, 2) == owners(mixed(), 2)

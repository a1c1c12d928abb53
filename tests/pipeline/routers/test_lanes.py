"""Lanes above data-dependent stages: each host does its share, and any number of them resumes."""

import cProfile
import pstats
import tracemalloc
from collections import Counter, UserList

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.sources import read_text_lines
from functional_loader.tools import check_pipeline, profile
from tests.laws.compare import through_json
from tests.laws.material import Log
from tests.laws.test_counting import Chunks
from tests.pipeline.running import chosen, even_mix, first, flat, numbers, take
from tests.sources.http_server import serve


def tokens(number):
    return np.full(number % 7 + 1, number + 1)


def text(lanes):
    web = fl.stream(range(0, 5000, 1000), lambda at: range(at, at + 300), interleave=2)
    parts = {"web": web.filter(lambda n: n % 3), "books": numbers(9000)[5000:]}
    mix = fl.mix(parts, {"web": 2, "books": 1}).shuffle(lanes=lanes)
    return mix.map(tokens).pack(8, split=True, window=20).batch(32)


def on_hosts(pipeline, hosts, state, steps):
    taken = [take(pipeline.shard(host, hosts), steps, state) for host in range(hosts)]
    rows = np.concatenate([[batch["tokens"] for batch in own] for own, _ in taken], axis=1)
    return rows.tolist(), [through_json(after) for _, after in taken]


@pytest.mark.parametrize("hosts", [1, 2, 16, 32])
def test_saved_on_8_hosts_it_resumes_on_any_number(hosts):
    pipeline = text(16)
    whole, (end,) = on_hosts(pipeline, 1, pipeline.init(), 30)
    before, states = on_hosts(pipeline, 8, pipeline.init(), 13)
    after, states = on_hosts(pipeline, hosts, fl.State.merge(states), 17)
    assert before + after == whole
    assert fl.State.merge(states) == end


def test_a_state_that_lacks_a_lane_says_how_to_recover_and_that_works():
    pipeline = text(4)
    _, (own, other) = on_hosts(pipeline, 2, pipeline.init(7), 3)
    with pytest.raises(fl.StateError, match=r"lacks lane 2 of 4.*State.merge.*skip"):
        pipeline.step(own)
    assert pipeline.skip(pipeline.init(7), 3) == fl.State.merge([own, other])
    with pytest.raises(fl.StateError, match="differ in 'cursor'"):
        fl.State.merge([own, pipeline.shard(1, 2).step(other)[1]])


SOURCES = {
    "indexed": numbers(10**6),
    "many files": fl.stream(range(0, 10**6, 500), lambda at: range(at, at + 500)),
    "few files": fl.stream([0, 10**6], lambda at: range(at, at + 10**6)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_one_host_of_1024_maps_what_a_lone_host_does(kind):
    def mapped(hosts):
        seen = []
        rows = SOURCES[kind].shuffle(lanes=hosts).map(lambda n: seen.append(n) or tokens(n))
        rows = rows.filter(len).pack(8, window=256).batch(8 * hosts)
        take(rows.shard(hosts // 2, hosts), 40)
        return len(seen)

    assert mapped(1024) <= 1.5 * mapped(1)


@pytest.mark.parametrize("files", [1, 3, 4, 8])
def test_the_lanes_of_a_stream_divide_its_samples_however_many_files_it_has(files):
    stream = fl.stream(range(files), lambda part: range(100 * part, 100 * part + 12))
    lanes = np.array(
        take(stream.shuffle(lanes=4).map_with_context(lambda n, c: [n, c.epoch]).batch(4), 24)[0]
    )
    samples = lanes[lanes[..., 1] == 0][:, 0]
    assert sorted(samples) == [100 * part + n for part in range(files) for n in range(12)]


def test_a_lane_decodes_only_its_own_blocks(tmp_path):
    for host in range(4):
        source = fl.source(Chunks(log := Log(tmp_path / str(host))))
        pipeline = source.shuffle(lanes=4).filter(lambda n: n % 2, window=10).batch(4)
        rows = flat(take(pipeline.shard(host, 4), 30, fl.State(0))[0])
        assert Counter(log.numbers()) == Counter({number // 10 for number in rows})


def test_default_windows_waste_under_2_percent():
    lengths = np.random.default_rng(0).lognormal(5.3, 0.8, 10**4).astype(int).clip(1, 2048)
    documents = fl.source(lengths).shuffle(lanes=2).map(lambda n: np.ones(n, np.int8))
    for split in (False, True):
        rows = first(documents.pack(2048, split=split).batch(1000))
        assert (rows["segment_ids"] == 0).mean() < 0.02


def test_the_tools_take_lanes():
    check_pipeline(text(4), workers=0)
    assert profile(text(4), 2).samples == 64


@pytest.mark.parametrize("lanes", [1, 8])
def test_a_schedule_counts_the_samples_of_all_lanes(lanes):
    parts = {"early": numbers(900), "late": numbers(2000)[1000:]}
    mix = fl.mix(parts, {0: {"early": 1}, 160: {"late": 1}}).shuffle(lanes=lanes)
    batches, _ = take(mix.batch(16), 12)
    assert [(batch >= 1000).sum() for batch in batches] == [0] * 10 + [16] * 2


def test_a_partition_of_blocks_has_lanes_unless_a_data_dependent_stage_follows():
    class Blocks(UserList):
        blocks = 4

    lanes = fl.source(Blocks(range(48))).partition(1, 2).shuffle(blocks=2, lanes=2)
    assert sorted(flat(take(lanes.batch(4), 6)[0])) == list(range(1, 48, 2))
    with pytest.raises(fl.PipelineError, match="lanes of a partition"):
        lanes.filter(bool)


def calls(fn, *arguments):
    profiler = cProfile.Profile()
    profiler.runcall(fn, *arguments)
    return pstats.Stats(profiler).total_calls


@pytest.mark.parametrize(("method", "more"), [("step", ()), ("skip", (1,)), ("explain", ())])
def test_a_first_step_costs_each_lane_the_same_however_many_there_are(method, more):
    each = []
    for lanes in (16, 128):
        pipeline = numbers(10**6).shuffle(lanes=lanes).filter(bool, window=2).batch(lanes)
        each.append(calls(getattr(pipeline, method), pipeline.init(), *more) / lanes)
    assert each[1] < 1.2 * each[0]


def test_skip_over_the_lanes_of_an_indexed_mix_is_arithmetic():
    parts = {"a": numbers(10**6), "b": numbers(1000)}
    pipeline = fl.mix(parts, {"a": 2, "b": 1}).shuffle(lanes=4).batch(8)
    state = pipeline.init()
    assert pipeline.skip(state, 300) == take(pipeline, 300)[1]
    assert calls(pipeline.skip, state, 3000) < 3 * calls(pipeline.skip, state, 300)


def memory_of_a_step(rows, hosts):
    """NumPy's work shows in its memory, and not in the count of calls."""
    pipeline = rows.batch(8 * hosts, "drop").shard(hosts // 2, hosts)
    _, state = take(pipeline, 2)
    _, state = pipeline.step(state)
    tracemalloc.start()
    try:
        pipeline.step(state)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_one_hosts_step_does_not_grow_with_the_hosts():
    few, many = (memory_of_a_step(numbers(10**12).shuffle(lanes=n), n) for n in (1024, 16384))
    assert many < 1.5 * few
    mix = even_mix(numbers(10**12).shuffle(), numbers(10**12).shuffle())
    assert memory_of_a_step(mix, 16384) < 1.5 * memory_of_a_step(mix, 1024)


@pytest.mark.parametrize("microbatches", [None, 2])
def test_one_of_very_many_hosts_gets_its_rows_of_a_mix(microbatches):
    parts = {"a": numbers(1000).shuffle(), "b": numbers(10**6)[1000:]}
    pipeline = fl.mix(parts, {"a": 1, "b": 3}).batch(40_000, microbatches=microbatches)
    state = pipeline.skip(pipeline.init(), 1)
    whole, after = pipeline.step(state)
    for host in (0, 617, 999):
        rows, own = pipeline.shard(host, 1000).step(state)
        assert (rows.tolist(), own) == (np.split(whole, 1000, axis=-1)[host].tolist(), after)


def test_filler_in_an_epochs_last_batch_goes_to_the_lanes_that_are_short():
    pipeline = numbers(13).shuffle(lanes=4).batch(8, "pad")
    _, last = take(pipeline, 2)[0]
    assert last.valid.tolist() == [True, True, True, False, True, False, True, False]


def test_two_unequal_files_are_dealt_to_lanes_by_size(tmp_path):
    for name, count in ("a", 3), ("b", 30):
        (tmp_path / f"{name}.txt").write_text("line\n" * count)
    lanes = fl.stream(tmp_path, read_text_lines).shuffle(lanes=2).batch(2)
    assert chosen(lanes)["dealing"] == 2


def test_init_asks_no_server_about_the_urls_of_a_users_own_read(tmp_path):
    with serve(tmp_path) as server:
        urls = [f"{server.url}/{name}" for name in "abc"]
        fl.stream(urls, lambda url: range(9)).shuffle(lanes=2).batch(2).init()
        assert not server.requests


def test_two_lanes_are_refused_where_all_samples_are_needed():
    with pytest.raises(fl.PipelineError, match="Leave out lanes="):
        numbers(8).shuffle(lanes=2).partition(0, 2)

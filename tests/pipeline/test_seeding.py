"""Draws from global and held generators are exact without any flag."""

import random
import subprocess
import sys
import threading
from collections import Counter
from functools import cached_property, partial
from random import random as imported_random

import numpy as np
import pytest

import functional_loader as fl
from functional_loader._util import generator_search, generators
from tests.laws import arithmetic as ar

NUMBERS = fl.source(range(64))
MODULE_RNG = np.random.default_rng()


class Records:
    def __init__(self, fn):
        self.fn = fn

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.fn(index)


class BulkRecords(Records):
    def __getitems__(self, indices):
        return [self.fn(index) for index in indices]


class BlockRecords(Records):
    blocks = 16

    def read_block(self, start, stop):
        return [self.fn(index) for index in range(start, stop)]


PLACES = {
    "map": lambda fn: NUMBERS.map(fn).batch(8),
    "filter": lambda fn: NUMBERS.filter(lambda n: fn(n) % 1 < 0.5, window=16).batch(8, "drop"),
    "flat_map": lambda fn: NUMBERS.flat_map(lambda n: (fn(n) for _ in "a"), window=16).batch(8),
    "map_many": lambda fn: NUMBERS.map_many(lambda ns: list(map(fn, ns)), window=16).batch(8),
    "group": lambda fn: NUMBERS.group(lambda n: fn(n) % 1 < 0.5, 4, remainder="keep").batch(),
    "collate": lambda fn: NUMBERS.batch(8, collate=lambda ns: np.array(list(map(fn, ns)))),
    "batch map": lambda fn: NUMBERS.batch(8).map(lambda ns: np.array(list(map(fn, ns)))),
    "stream": lambda fn: fl.stream([64], lambda n: map(fn, range(n)), window=16).batch(8),
    "source": lambda fn: fl.source(Records(fn)).batch(8),
    "bulk source": lambda fn: fl.source(BulkRecords(fn)).batch(8),
    "block source": lambda fn: fl.source(BlockRecords(fn)).batch(8),
}


def always(n):
    return n + random.random() * np.random.rand()


def seldom(n):
    return n + (random.random() * np.random.rand() if n % 16 >= 13 else 0.0)


def steps(stepper, state, count=6):
    taken = stepper.iterate(state, steps=count)
    return [(batch.tolist(), after) for batch, after in taken]


def global_states():
    _, words, *rest = np.random.get_state()
    return random.getstate(), words.tobytes(), rest


@pytest.mark.parametrize("fn", [always, seldom])
@pytest.mark.parametrize("place", PLACES)
def test_global_draws_resume_exactly_and_leave_the_callers_generators_alone(place, fn):
    pipeline = PLACES[place](fn)
    before = global_states()
    expected = steps(pipeline, pipeline.init(1))
    assert global_states() == before
    random.random(), np.random.rand()
    assert steps(PLACES[place](fn), expected[2][1], 3) == expected[3:]
    if place != "block source":  # One decoded block serves every seed and epoch.
        other_seed = steps(pipeline, pipeline.init(2))
        assert [batch for batch, _ in other_seed] != [batch for batch, _ in expected]


@pytest.mark.parametrize("fn", [always, seldom])
@pytest.mark.parametrize("place", PLACES)
def test_threads_give_the_inline_draws(place, fn):
    pipeline = PLACES[place](fn)
    with fl.Loader(pipeline, 2, "thread") as loader:
        assert steps(loader, pipeline.init()) == steps(PLACES[place](fn), pipeline.init())


class Jitter:
    def __init__(self):
        self.generators = {"all": [random.Random(), np.random.RandomState(), random.Random()]}
        self.lock = None

    def __call__(self, n):
        return n + sum(generator.random() for generator in self.generators["all"]) / 3


class Lazy:
    @cached_property
    def rng(self):
        return np.random.default_rng()

    def __call__(self, n):
        return n + self.rng.random()


def with_closure():
    rng = np.random.Generator(np.random.Philox())
    return lambda n: n + rng.normal()


def from_module(n):
    return n + MODULE_RNG.random()


HOLDERS = {
    "object": Jitter,
    "method": lambda: Jitter().__call__,
    "made on first use": Lazy,
    "closure": with_closure,
    "module": lambda: from_module,
    "partial": lambda: partial(lambda draw, n: n + draw(), random.Random().random),
    "global by another name": lambda: lambda n, draw=np.random.rand: n + draw() * imported_random(),
}


@pytest.mark.parametrize("place", ["map", "bulk source", "stream"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_held_generators_give_distinct_draws_that_resume(holder, place):
    pipeline = PLACES[place](HOLDERS[holder]())
    expected = steps(pipeline, pipeline.init())
    assert len({round(value % 1, 9) for batch, _ in expected for value in batch}) == 48
    assert steps(PLACES[place](HOLDERS[holder]()), expected[2][1], 3) == expected[3:]


def test_processes_give_the_inline_draws():
    def build():
        parts = {f"held {name}": PLACES["map"](make()) for name, make in HOLDERS.items()}
        parts |= {name: make(seldom) for name, make in PLACES.items() if name != "group"}
        return fl.mix(parts, dict.fromkeys(parts, 1))

    with fl.Loader(build(), 2) as loader:
        assert steps(loader, build().init(), 80) == steps(build(), build().init(), 80)


def test_two_held_generators_draw_differently_and_are_put_back():
    one, other = random.Random(1), random.Random(1)
    pipeline = NUMBERS.map(lambda _: one.random() - other.random()).batch(8)
    assert pipeline.step(pipeline.init())[0].all()
    assert one.getstate() == random.Random(1).getstate()


def test_a_generator_is_found_beside_what_cannot_be_pickled():
    def build():
        jitter = Jitter()
        jitter.lock = threading.Lock(), (n for n in "a")
        return NUMBERS.map(jitter).batch(8)

    assert steps(build(), fl.State(0)) == steps(build(), fl.State(0))


def test_a_long_list_is_searched_in_full_only_if_its_items_hold_generators(monkeypatch):
    many = [random.Random() for _ in range(2001)]
    assert len(generator_search.search(Records(many)).generators) == 2001

    visited = []
    monkeypatch.setattr(generator_search, "is_tensor", visited.append)
    holder = Records([random.Random(), [Records(None) for _ in range(20_000)]])
    assert len(generator_search.search(holder).generators) == 1
    assert len(visited) < 200


def test_the_seeds_are_those_of_the_format():
    def python_draw(data):
        return random.Random(int.from_bytes(data[:8], "little")).random()

    def draw(kind, ordinal, position, *path):
        return ar.entropy(7, ar.digest("", kind, ordinal), 0, position, *path)

    held = random.Random()
    pipeline = (
        fl.source(Records(lambda _: [random.random()]))
        .map(list)
        .map(lambda x: [*x, random.random()], seed_globals=True)
        .map(lambda x: [*x, random.random(), held.random()])
        .flat_map(lambda x: [[*x, random.random()]])
    )
    of_map = draw("map", 1, 3, 0)
    of_held = ar.entropy(*np.frombuffer(of_map, "<u8").tolist(), 0)
    draws = draw("source", 0, 3), draw("seeded map", 0, 3, 0), of_map, of_held
    expected = [python_draw(data) for data in (*draws, draw("flat_map", 0, 3, 0))]
    assert pipeline.step(pipeline.skip(pipeline.init(7), 3))[0] == expected


def test_shards_of_a_random_filter_divide_the_same_rows():
    def build():
        return NUMBERS.filter(lambda _: random.random() < 0.5).batch(8, "drop")

    whole = build().step(build().init())[0].tolist()
    halves = [build().shard(index, 2).step(build().init())[0] for index in range(2)]
    assert np.concatenate(halves).tolist() == whole


def test_one_draw_of_a_spare_normal_value_is_noticed():
    def draw():
        np.random.seed()
        np.random.randn()  # NumPy makes these in pairs, and keeps the second.
        pipeline = NUMBERS.map(lambda n: np.random.randn() if n == 3 else 0.0).batch(8)
        return pipeline.step(pipeline.init())[0][3]

    assert draw() == draw()


def test_a_failure_that_an_unseeded_draw_caused_is_not_raised():
    unlucky = random.Random(5).random()

    def fail_if_unlucky(n):
        if n == 3 and random.random() == unlucky:
            raise ValueError
        return n

    random.seed(5)
    pipeline = NUMBERS.map(fail_if_unlucky).batch(8)
    assert pipeline.step(pipeline.init())[0].tolist() == list(range(8))


def test_only_the_generator_that_a_stage_draws_from_is_seeded_and_no_call_repeats(monkeypatch):
    counts = Counter()
    monkeypatch.setattr(generators._Python, "seed", lambda *_: counts.update(["random"]))
    monkeypatch.setattr(generators._RandomState, "seed", lambda *_: counts.update(["numpy"]))
    pipeline = NUMBERS.map(lambda n: counts.update(["calls"]) or n).map(lambda _: random.random())
    steps(pipeline.batch(8), fl.State(0), 8)
    assert counts == {"calls": 64, "random": 1 + 64, "numpy": 1 + 1}


def test_a_repeated_step_counts_its_replacements_once():
    pipeline = NUMBERS.map(lambda n: seldom(n) / (n - 2)).on_error("replace").batch(16)
    with fl.Loader(pipeline, 0) as loader:
        loader.step(pipeline.init())
        assert loader.stats()["replaced"] == 1


def test_a_trainer_that_draws_keeps_its_threads_and_its_own_numbers():
    drawn = threading.Event()

    def overlap_the_trainers_draw(n):
        if n == 8:
            drawn.wait()
        return threading.get_ident()

    random.seed(3)
    pipeline, numbers, idents = NUMBERS.map(overlap_the_trainers_draw).batch(8), [], set()
    with fl.Loader(pipeline, 2, "thread") as loader:
        for batch, _ in loader.iterate(pipeline.init(), steps=8):
            numbers.append(random.random())
            drawn.set()
            idents.update(batch.tolist())
    own = random.Random(3)
    assert numbers == [own.random() for _ in range(8)]
    assert threading.get_ident() not in idents


def test_threads_that_draw_leave_the_trainers_generators_alone():
    pipeline, before = PLACES["map"](always), global_states()
    with fl.Loader(pipeline, 2, "thread") as loader:
        steps(loader, pipeline.init())
    assert global_states() == before


def test_a_step_off_the_main_thread_is_exact():
    found, before = [], global_states()
    thread = threading.Thread(
        target=lambda: found.extend(steps(PLACES["map"](always), fl.State(0)))
    )
    thread.start()
    thread.join()
    assert found == steps(PLACES["map"](always), fl.State(0))
    assert global_states() == before


@pytest.mark.parametrize("place", ["map", "filter", "source", "stream"])
def test_cache_refuses_a_stage_that_draws(tmp_path, place):
    def late(n):
        return n + (random.random() if n == 20 else 0.0)

    pipeline = fl.Pipeline(PLACES[place](late)._stages[:-1])
    with pytest.raises(fl.LoaderError, match=r"fl\.cache cannot store .* draws random numbers"):
        fl.cache(pipeline, tmp_path / "cache", version="1", workers=0)


def test_the_caches_advice_for_a_fixed_draw_works(tmp_path):
    pipeline = NUMBERS.map(lambda n: random.Random(n).random())
    cached = fl.cache(pipeline, tmp_path / "cache", version="1", workers=0).batch(2)
    assert cached.step(cached.init())[0].tolist() == [random.Random(n).random() for n in (0, 1)]


def test_a_cached_stream_loses_nothing_when_a_window_is_repeated(tmp_path):
    class MakesAGenerator:
        def __call__(self, n):
            self.unused = getattr(self, "unused", None) or random.Random()
            return True

    pipeline = fl.stream([100], range, window=16).filter(MakesAGenerator())
    cached = fl.cache(pipeline, tmp_path / "cache", version="1", workers=0).batch(200)
    assert cached.step(cached.init())[0].tolist() == list(range(100))


def test_a_torch_that_is_first_imported_during_a_call_is_seeded(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import random, types, numpy\n"
        "class Generator:\n"
        "    state = int(random.random() * 1e9)\n"
        "    def manual_seed(self, seed): self.state = seed >> 1\n"
        "    def set_state(self, state): self.state = int(state.view(int)[0])\n"
        "    def get_state(self):\n"
        "        return types.SimpleNamespace(numpy=numpy.array([self.state]).copy)\n"
        "default_generator, from_numpy = Generator(), numpy.asarray\n"
    )
    program = """if True:
        import random, sys
        import functional_loader as fl

        def draw(_):
            import torch
            torch.default_generator.state += 1
            return torch.default_generator.state, random.random()

        sys.path.insert(0, sys.argv[1])
        pipeline = fl.source([0]).map(draw)
        print(pipeline.step(pipeline.init()) == pipeline.step(pipeline.init()))
    """
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert printed.split() == ["True"]


def test_a_dict_may_grow_while_it_is_searched_for_generators():
    class Grows:
        """Stands in for a worker thread that fills a cache. Only a library's objects are run."""

        __module__ = "json"

        def __reduce_ex__(self, protocol):
            cache[len(cache)] = None
            return list, ()

    cache = {"first": Grows(), "rng": random.Random(), "last": None}
    cache["itself"] = cache
    pipeline = fl.source(range(4)).map(lambda _: cache["rng"].random()).batch(4)
    first, again = (pipeline.step(pipeline.init())[0].tolist() for _ in range(2))
    assert first == again and len(cache) > 4


def test_a_generator_is_found_behind_a_dict_that_holds_itself():
    holder = {}
    holder |= {"itself": holder, "rng": random.Random()}
    assert [each.wrapped for each in generator_search.search(holder).generators] == [holder["rng"]]


def test_a_librarys_own_generator_is_left_alone(monkeypatch):
    monkeypatch.setattr(np, "own_generator", random.Random(), raising=False)
    assert not generator_search.search(lambda: np.own_generator.random()).generators


def test_the_packages_own_functions_are_known_not_to_draw():
    assert not generator_search.search(fl.PadToLongest()).has_outside_code
    assert generator_search.search(lambda: None).has_outside_code

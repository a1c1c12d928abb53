import io
import random
import threading

import numpy as np
import pytest
from PIL import Image

import functional_loader as fl
from tests.pipeline.running import epoch, first, flat, numbers, take


def draw(_, rng):
    return rng.random()


def test_field_applies_to_one_key_above_and_below_batch():
    source = fl.source({"x": np.arange(3), "y": np.arange(3)})
    batch = first(source.map(np.negative, field="x").batch(4, "pad").map(np.square, field="y"))
    assert batch.data["x"].tolist() == [0, -1, -2, 0]
    assert batch.data["y"].tolist() == [0, 1, 4, 0]
    assert first(fl.source([(1, 2)]).map(str, field=1)) == (1, "2")
    with pytest.raises(fl.SampleError, match=r"no field 'z': the sample has \['x', 'y'\]"):
        first(source.map(str, field="z"))


def test_every_sample_stage_epoch_and_seed_has_its_own_draw():
    twice = numbers(5).random_map(draw).random_map(lambda x, rng: (x, rng.random()))
    pairs = [pair for place in ((0, 0), (0, 1), (1, 0)) for pair in epoch(twice, *place)]
    assert len(set(np.ravel(pairs))) == 30


def test_siblings_and_parts_have_their_own_draws():
    part = numbers(3).flat_map(lambda n: [n, n]).flat_map(lambda n: [n, n]).random_map(draw)
    assert len(set(take(fl.mix({"a": part, "b": part}, {"a": 1, "b": 1}), 60)[0])) == 60


def test_adding_a_map_or_a_name_changes_no_order_and_no_draw():
    def noisy(n, rng):
        return n + rng.random()

    plain = numbers(9).shuffle().random_map(noisy)
    longer = numbers(9).map(int).profile().shuffle(name="s").map(int).random_map(noisy, name="r")
    assert epoch(plain) == epoch(longer)
    assert plain.init() == longer.init()


def test_a_generator_is_a_whole_numpy_generator():
    pipeline = numbers(1).random_map(lambda _, rng: [child.random() for child in rng.spawn(2)])
    assert first(pipeline) == first(pipeline)
    assert len(set(first(pipeline))) == 2


def test_the_context_above_batch_is_the_same_on_every_host():
    def place(_, context):
        return [context.epoch, context.position, *context.shard]

    pipeline = numbers(4).map_with_context(place).shuffle().batch(4).shard(1, 2)
    assert flat(epoch(pipeline, number=3)) == [[3, 2, 0, 1], [3, 3, 0, 1]]


def test_below_shard_only_the_shared_seed_is_equal_on_all_hosts():
    def look(_, context):
        seeds = context.seeds
        return context.shard, seeds.shared_seed("s"), seeds.seed("s"), context.rng.random()

    hosts = [epoch(numbers(4).batch(2).shard(i, 2).map_with_context(look)) for i in range(2)]
    shards, shared, own, draws = zip(*hosts[0], *hosts[1], strict=True)
    assert shards == ((0, 2), (0, 2), (1, 2), (1, 2))
    assert shared[:2] == shared[2:]
    assert (len(set(shared)), len(set(own)), len(set(draws))) == (2, 4, 4)


@pytest.mark.parametrize(
    "pipeline",
    [
        numbers(4).map(lambda _: random.random() + np.random.rand(), seed_globals=True),
        numbers(8).batch(2, collate=lambda _: np.random.rand(), seed_globals=True),
        fl.stream([2, 2], lambda n: (random.random() for _ in range(n)), seed_globals=True),
    ],
)
def test_seed_globals_seeds_each_call_and_puts_the_generators_back(pipeline):
    random.seed(1)
    np.random.seed(1)
    draws, _ = take(pipeline, 8)
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert len(set(draws)) == 8
    assert take(pipeline, 8)[0] == draws


@pytest.mark.parametrize(
    "rows",
    [
        lambda p: first(p.batch(3)),
        lambda p: first(p.batch(4, "pad")).data[:3],
        lambda p: first(p.batch(3, collate=np.stack)),
        lambda p: first(p.filter(len).batch(3)),
        lambda p: first(p.on_error("skip").batch(3)),
        lambda p: first(p.pack(1).batch(3))["tokens"],
        lambda p: first(p.pack(1, lengths=[1, 1, 1]).batch(3))["tokens"],
        lambda p: first(p.bucket({1: 3})).data,
        lambda p: first(fl.mix({"a": p}, {"a": 1}).partition(0, 1).batch(3)),
    ],
)
def test_a_map_may_return_the_same_memory_for_every_sample(rows):
    memory = np.zeros(1, int)

    def fill(number):
        memory[0] = number
        return memory

    assert rows(numbers(3).map(fill)).tolist() == [[0], [1], [2]]


@pytest.mark.parametrize(
    "finish",
    [
        lambda p, fill: p.map(lambda n: fill([n]))[::2],
        lambda p, fill: p.batch(2, collate=fill),
        lambda p, fill: p.batch(2).map(fill),
    ],
)
def test_a_batch_never_changes_although_user_code_reuses_its_memory(finish):
    memory = np.zeros(1, int)

    def fill(batch):
        memory[0] = batch[0]
        return memory

    assert flat(epoch(finish(numbers(6), fill))) == [0, 2, 4]


class Decoder:
    def __init__(self):
        self.handle = memoryview(b"a pointer")

    def __reduce_ex__(self, protocol):
        raise SystemExit("a crash")


class Annotation:
    def __init__(self):
        self.boxes = [np.zeros(4)]


def test_only_what_is_safe_to_copy_is_copied():
    def edit(sample):
        sample["annotation"].boxes[0] += 1
        sample["loaded"].putpixel((0, 0), 9)
        return sample

    Image.new("L", (2, 2)).save(file := io.BytesIO(), "PNG")
    others = {"decoder": Decoder(), "lazy": Image.open(file), "lock": threading.Lock()}
    record = {**others, "annotation": Annotation(), "loaded": Image.new("L", (2, 2))}
    found = first(fl.source([record]).map(edit))
    assert all(found[name] is value for name, value in others.items())
    assert record["lazy"].tile
    assert (record["annotation"].boxes[0][0], record["loaded"].getpixel((0, 0))) == (0, 0)
    assert (found["annotation"].boxes[0][0], found["loaded"].getpixel((0, 0))) == (1, 9)


def doubling(calls, *bad):
    def double(numbers):
        calls.append(list(numbers))
        if set(bad) & set(numbers):
            raise ValueError("a bad number")
        return [2 * n for n in numbers]

    return double


def test_a_batched_map_gets_only_this_hosts_rows_in_one_call():
    calls = []
    pipeline = numbers(4096).map(doubling(calls), batched=True).shuffle().batch(512).shard(3, 8)
    rows = first(numbers(4096).shuffle().batch(512).shard(3, 8))
    assert first(pipeline).tolist() == (2 * rows).tolist()
    assert calls == [rows.tolist()] and pipeline.steps_per_epoch == 8


@pytest.mark.parametrize("source", [numbers(600), fl.stream([600], range)])
def test_a_batched_map_takes_long_lists_in_a_window(source):
    calls = []
    pipeline = source.map(doubling(calls), batched=True).filter(lambda n: n % 3).batch(50)
    assert flat(epoch(pipeline)) == [2 * n for n in range(600) if n % 3]
    assert list(map(len, calls)) == [256, 256, 88]


def test_a_batched_maps_failure_names_its_record_and_spares_the_others():
    doubled = numbers(20).map(doubling([], 7, 13), batched=True)
    with pytest.raises(fl.SampleError, match=r"record 7.*a bad number"):
        first(doubled.batch(20))
    assert flat(epoch(doubled.on_error("skip").batch(20))) == [
        2 * n for n in range(20) if n not in (7, 13)
    ]


def test_a_batched_map_that_fails_only_on_lists_gives_single_results_and_says_so(caplog):
    ragged = fl.source([[1], [2, 3]] * 4).map(lambda rows: np.stack(rows).sum(1), batched=True)
    assert first(ragged.batch(8)).tolist() == [1, 5] * 4
    assert "on none of them alone" in caplog.text


@pytest.mark.parametrize("fn", [lambda rows: rows[:1], lambda rows: {"x": rows}, len])
def test_a_batched_map_must_give_a_result_for_each_sample_whatever_on_error_says(fn):
    with pytest.raises(fl.SampleError, match="a result for each of its 8 samples"):
        first(numbers(8).map(fn, batched=True).on_error("skip").batch(8))


@pytest.mark.parametrize("least", [0, 13])
def test_a_batched_map_draws_as_a_plain_map_does(least):
    def one(n):
        return random.random() if n >= least else 0.0

    batched = numbers(24).map(lambda rows: list(map(one, rows)), batched=True).batch(8)
    assert flat(epoch(batched)) == flat(epoch(numbers(24).map(one).batch(8)))


def test_a_batched_map_may_edit_its_samples_and_use_its_memory_again():
    records, memory = [{"x": np.array([n]), "n": n} for n in range(12)], np.zeros((12, 1), int)

    def add_one(arrays):
        for row, array in enumerate(arrays):
            array += 1
            memory[row] = array
        return memory[: len(arrays)]

    mapped = fl.source(records).map(add_one, field="x", batched=True)
    for batch in take(mapped.shuffle(lanes=2).batch(16, "wrap"), 3)[0]:
        assert batch["x"].ravel().tolist() == (batch["n"] + 1).tolist()


def test_a_batched_map_is_refused_downstream_of_batch():
    with pytest.raises(fl.PipelineError, match="Move it upstream of batch"):
        numbers(8).batch(4).map(list, batched=True)


def test_check_pipeline_finds_a_batched_map_whose_results_depend_on_their_company():
    def less_the_least(rows):
        return [row - min(rows) for row in rows]

    fl.tools.check_pipeline(numbers(64).map(np.square, batched=True).batch(8), workers=0)
    with pytest.raises(fl.PipelineError, match=r"less_the_least.*batched map"):
        fl.tools.check_pipeline(numbers(64).map(less_the_least, batched=True).batch(8), workers=0)


def test_rows_that_were_read_together_draw_and_fail_as_rows_read_alone_do():
    def noisy(n, rng):
        return 1 / (int(n) - 70) + rng.random()

    together, alone = (
        fl.source(data).random_map(noisy).on_error("replace").batch(200)
        for data in (np.arange(200), range(200))
    )
    assert first(together).tolist() == first(alone).tolist()
    with pytest.raises(fl.SampleError, match="record 70"):
        first(fl.source(np.arange(200)).random_map(noisy).batch(200))

"""`adopt` where data has grown: every record comes exactly once an epoch."""

import json
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.sources import Files, JsonLines, read_json_lines
from tests.laws.compare import through_json

FILE = 40


class Compressed:
    """Numbers in blocks of 10, which counts how often each is decoded."""

    blocks = 10

    def __init__(self, count):
        self.count, self.decoded = count, Counter()

    def __len__(self):
        return self.count

    def read_block(self, start, stop):
        self.decoded[start] += 1
        return list(range(start, stop))

    def __getitem__(self, index):
        return self.read_block(index, index + 1)[0]


def indexed(count):
    return fl.source(np.arange(count))


def blocks(count):
    return fl.source(Compressed(count))


def stream(count, **options):
    files = [range(at, at + FILE) for at in range(0, count, FILE)]
    return fl.stream(files, iter, **options)


def document(number):
    return np.full(number % 3 + 1, number + 1)


def packed(records, **options):
    rows = records.map(document).pack(8, **options)
    return rows.map(lambda row: row["tokens"][(row["positions"] == 0) & (row["tokens"] > 0)] - 1)


def mixed(records, lanes=1):
    others = fl.source(range(10**6, 10**6 + 30))
    return fl.mix({"web": records, "other": others}, {"web": 3, "other": 1}).shuffle(lanes=lanes)


def is_odd(number):
    return number % 2


def is_even(number):
    return not number % 2


def batched(samples):
    return samples.batch(4, collate=list)


def numbers_in(batch):
    return [n for row in batch for n in np.ravel(row).tolist() if n < 10**6]


def run(pipeline, state, **horizon):
    """The numbers that come from `state`, and the state after them."""
    steps = list(pipeline.iterate(state, **horizon))
    return [n for batch, _ in steps for n in numbers_in(batch)], steps[-1][1] if steps else state


def deliver(make, plan, seed=1):
    """Steps at each size of the data. Returns the numbers, the state and the last pipeline."""
    seen, state = [], batched(make(plan[0][0])).init(seed)
    for count, steps in plan:
        pipeline = batched(make(count))
        state = through_json(pipeline.adopt(through_json(state)))
        numbers, state = run(pipeline, state, steps=steps)
        seen += numbers
    return seen, through_json(state), pipeline


PLAN = [(200, 7), (280, 0), (320, 5), (360, 1)]
FINITE = {
    "in order": indexed,
    "shuffled": lambda n: indexed(n).shuffle(),
    "shuffled twice": lambda n: indexed(n).shuffle().shuffle(),
    "blocks": lambda n: blocks(n).shuffle(blocks=2),
    "chosen blocks": lambda n: blocks(n).shuffle(),
    "blocks in lanes": lambda n: blocks(n).shuffle(blocks=2, lanes=4),
    "a tail": lambda n: fl.source(range(-7, n))[7:].shuffle(),
    "a zip": lambda n: fl.zip({0: indexed(n), 1: indexed(n)}).map(lambda r: r[0]).shuffle(),
    "more parts": lambda n: fl.concat(
        [fl.source(range(at, at + FILE)) for at in range(0, n, FILE)]
    ).shuffle(),
    "packed": lambda n: packed(indexed(n).shuffle(), window=32),
    "in one window": lambda n: packed(indexed(n)).shuffle(),
    "by lengths": lambda n: packed(indexed(n).shuffle(), lengths=np.arange(n) % 3 + 1, window=32),
    "streamed": lambda n: stream(n, window=16),
    "streamed in one window": lambda n: packed(stream(n).shuffle()),
    "interleaved": lambda n: stream(n, interleave=7, window=16).shuffle(),
    "a concat with no index": lambda n: fl.concat(
        [indexed(n).shuffle().filter(keep, window=16) for keep in (is_odd, is_even)]
    ),
}


@pytest.mark.parametrize("name", FINITE)
def test_after_several_deliveries_the_epoch_gives_each_record_once(name):
    seen, state, pipeline = deliver(FINITE[name], PLAN)
    assert pipeline.adopt(state) == state
    rest, state = run(pipeline, state, epochs=1)
    assert sorted(seen + rest) == list(range(360))
    assert (state.epoch, state.cursor) == (1, 0)
    assert not any("grown" in name for name, _ in state.carry)


ENDLESS = {
    "a part": lambda n: mixed(indexed(n)),
    "a part in blocks": lambda n: mixed(blocks(n).shuffle(blocks=2)),
    "a streamed part": lambda n: mixed(stream(n, window=16)),
    "a packed part": lambda n: mixed(packed(indexed(n), window=32)),
    "a packed mix": lambda n: packed(mixed(indexed(n)), window=32),
    "a packed mix of streams": lambda n: packed(mixed(stream(n, window=16)), window=32),
    "lanes": lambda n: packed(indexed(n).shuffle(lanes=4), window=8),
    "lanes of blocks": lambda n: packed(blocks(n).shuffle(lanes=4), window=8),
    "lanes of a stream": lambda n: stream(n, window=8).shuffle(lanes=4),
    "lanes of a mix": lambda n: mixed(indexed(n), lanes=2),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_parts_and_lanes_give_each_record_once_in_their_epoch(name):
    seen, state, pipeline = deliver(ENDLESS[name], PLAN)
    assert len(set(seen)) == len(seen)
    rest, state = run(pipeline, state, steps=260)
    seen += rest
    assert set(seen) == set(range(360))
    if "part" in name:  # Lanes and a mix's windows overlap the epochs. The next test counts those.
        assert sorted(seen[:360]) == list(range(360))
    assert not any("grown" in name for name, _ in state.carry)


def visits(make, plan):
    """How often each record is read in each epoch of its source."""
    counts = Counter()

    def noted(records):
        return records.map_with_context(lambda n, context: (n, context.epoch))

    state = batched(make(plan[0][0], noted)).init(2)
    for count, steps in plan:
        pipeline = batched(make(count, noted))
        state = through_json(pipeline.adopt(state))
        for _ in range(steps):
            batch, state = pipeline.step(state)
            counts.update(row for row in batch if isinstance(row, tuple))
    return counts


def kept(sample):
    """Keeps more of some lanes' records than of others', so that the lanes drift apart."""
    return not isinstance(sample, tuple) or sample[0] % 7 < 4


DRIFTING = {
    "lanes": lambda n, noted: noted(indexed(n).shuffle(lanes=4)).filter(kept, window=8),
    "stream lanes": lambda n, noted: noted(stream(n, window=8).shuffle(lanes=4)).filter(kept),
    "a window of epochs": lambda n, noted: mixed(noted(indexed(n))).filter(kept, window=300),
    "of a stream's epochs": lambda n, noted: mixed(noted(stream(n))).filter(kept, window=300),
    "both": lambda n, noted: mixed(noted(indexed(n)), lanes=2).filter(kept, window=50),
}


@pytest.mark.parametrize("steps", [3, 11, 30])
@pytest.mark.parametrize("name", DRIFTING)
def test_no_epoch_repeats_or_loses_a_record_where_lanes_or_windows_straddle_epochs(name, steps):
    counts = visits(DRIFTING[name], [(80, steps), (120, 4), (160, 160)])
    assert max(counts.values()) == 1
    sizes = []
    for epoch in range(4):
        given = sorted(n for n, own in counts if own == epoch)
        sizes.append(next(size for size in (80, 120, 160) if size > given[-1]))
        assert given == [n for n in range(sizes[-1]) if n % 7 < 4]
    assert sizes == sorted(sizes) and sizes[-1] == 160


def test_new_records_are_spread_over_the_rest_and_blocks_are_still_decoded_once():
    data = Compressed(500)
    _, state, _ = deliver(lambda n: blocks(n).shuffle(blocks=3), [(400, 50)])
    pipeline = batched(fl.source(data).shuffle(blocks=3))
    rest = [batch for batch, _ in pipeline.iterate(pipeline.adopt(state), epochs=1)]
    assert {sum(n >= 400 for n in batch) for batch in rest} == {1, 2}
    assert max(data.decoded.values()) == 1


def test_a_group_of_repeats_stays_whole():
    seen, state, pipeline = deliver(lambda n: indexed(n).shuffle().repeat_each(3), PLAN)
    seen += [n for batch, _ in pipeline.iterate(state, epochs=1) for n in batch]
    assert sorted(seen[::3]) == list(range(360)) and seen[::3] == seen[1::3] == seen[2::3]


def test_growth_costs_nothing_at_a_trillion_records_and_find_and_skip_follow_it():
    old = fl.source(range(10**12)).shuffle().batch(1000)
    state = old.skip(old.init(), 5 * 10**8)
    new = fl.source(range(2 * 10**12)).shuffle().batch(1000)
    adopted = new.adopt(state)
    batch, _ = new.step(new.skip(adopted, 10**9))
    assert 666 <= (batch >= 10**12).sum() <= 667
    found = new.find([batch[0], batch[1], old.step(old.init())[0][0]], adopted, 15 * 10**8)
    assert [(record.step, record.row) for record in found] == [(10**9, 0), (10**9, 1)]


def write(folder, name, numbers):
    (folder / name).write_text("".join(f"{json.dumps(n)}\n" for n in numbers))


READERS = {
    "indexed": lambda folder: fl.source(JsonLines(folder)),
    "streamed": lambda folder: fl.stream(folder, read_json_lines, window=8),
    "cached": lambda folder: fl.cache(
        fl.stream(folder, read_json_lines), f"{folder}-c", version="1", append=True, workers=0
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_hosts_with_lanes_take_in_new_files_and_resume_on_other_hosts(tmp_path, name):
    def hosts(count):
        samples = READERS[name](tmp_path).shuffle(lanes=4)
        rows = samples.map_with_context(lambda n, at: (n, at.epoch)).filter(len, window=8)
        return [batched(rows).shard(host, count) for host in range(count)]

    def resume(pipelines, state, steps):
        states = []
        for pipeline in pipelines:
            for batch, own in pipeline.iterate(pipeline.adopt(state), steps=steps):  # noqa: B007
                seen.extend(n for n, epoch in batch if not epoch)
            states.append(own)
        return states

    seen = []
    for file, numbers in enumerate(np.split(np.arange(200), [30, 100, 120])):
        write(tmp_path, f"{file}.jsonl", numbers.tolist())
    states = resume(hosts(2), hosts(1)[0].init(), 13)
    write(tmp_path, "4.jsonl", range(200, 270))
    with pytest.raises(fl.StateMismatch, match=r"added at the end, pipeline\.adopt\(state\)"):
        hosts(2)[0].step(states[0])
    with pytest.raises(fl.StateMismatch, match=r"State\.merge"):
        hosts(2)[0].adopt(states[0])
    states = resume(hosts(4), through_json(fl.State.merge(states)), 9)
    write(tmp_path, "5.jsonl", range(270, 273))
    write(tmp_path, "6.jsonl", range(273, 300))
    resume(hosts(2), through_json(fl.State.merge(states)), 90)
    assert sorted(seen) == list(range(300))


@pytest.mark.parametrize("name", ["a packed mix", "lanes of a stream", "a part in blocks"])
def test_workers_give_the_same_batches_after_a_delivery(name):
    _, state, pipeline = deliver(ENDLESS[name], PLAN)
    expected = [(numbers_in(b), s) for b, s in pipeline.iterate(state, steps=120)]
    with fl.Loader(pipeline, workers=2) as loader:
        assert [(numbers_in(b), s) for b, s in loader.iterate(state, steps=120)] == expected


@pytest.mark.parametrize(
    "read", [READERS["indexed"], READERS["streamed"], lambda folder: fl.source(Files(folder))]
)
@pytest.mark.parametrize(
    ("names", "why"),
    [
        (["0a.jsonl"], "inserted"),
        (["1.jsonl", "2.jsonl"], "old files .* have changed"),
    ],
)
def test_files_that_were_inserted_or_changed_are_not_taken_for_growth(tmp_path, read, names, why):
    write(tmp_path, "0.jsonl", range(10))
    write(tmp_path, "1.jsonl", range(10))
    state = read(tmp_path).skip(read(tmp_path).init(), 1)
    for name in names:
        write(tmp_path, name, range(20))
    with pytest.raises(fl.StateMismatch, match=f"{why}.*inexact=True"):
        read(tmp_path).adopt(state)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda n: indexed(500 - n).shuffle(), "fewer records"),
        (lambda n: indexed(n).shuffle()[:100], "slice or a partition"),
        (lambda n: indexed(n).shuffle().partition(0, 2), "slice or a partition"),
        (lambda n: indexed(n).sample(np.ones(n), 100), "another order"),
        (lambda n: indexed(n)[-100:], "another order"),
        (lambda n: indexed(n).shuffle(lanes=n // 100), "another order"),
        (lambda n: indexed(n).shuffle().group(np.arange(n) % 2, 4).batch(), "another order"),
        (lambda n: fl.concat([indexed(n), indexed(5)]).shuffle(), "not its last"),
    ],
)
def test_growth_that_cannot_be_exact_is_refused(make, why):
    state = make(200).skip(make(200).init(), 9)
    with pytest.raises(fl.StateMismatch, match=why):
        make(300).adopt(state)
    make(300).step(make(300).adopt(state, inexact=True))


def test_a_state_without_notes_gets_them_from_the_old_pipeline():
    old, new = indexed(20).shuffle(), indexed(30).shuffle()
    state = replace(old.skip(old.init(), 5), carry=())
    with pytest.raises(fl.StateMismatch, match="pipeline with the old data first"):
        new.adopt(state)
    assert dict(new.adopt(old.adopt(state)).carry)["grown"] == (0, 5, 20, 0)


def members(pipeline):
    return [n for n, _ in pipeline.iterate(pipeline.init(), epochs=1)]


@pytest.mark.parametrize("stratified", [False, True])
@pytest.mark.parametrize("source", [indexed, blocks])
def test_a_split_of_grown_data_names_the_argument_that_keeps_its_sides(source, stratified):
    def sides(count, **options):
        labels = np.arange(count) % 2 if stratified else None
        return source(count).split([0.8, 0.2], stratify=labels, **options)

    seen, state, _ = deliver(lambda n: sides(n)[0].shuffle(), [(200, 9)])
    for start in state, batched(sides(200)[0].shuffle()).init():
        with pytest.raises(fl.StateMismatch, match="split would move") as caught:
            batched(sides(300)[0].shuffle()).adopt(start)
    first = int(re.search(r"grown_from=(\d+)", str(caught.value))[1])
    held_out = set(members(sides(200)[1]))
    for count, steps in (300, 9), (400, None):
        train, test = sides(count, grown_from=first)
        pipeline = batched(train.shuffle())
        numbers, state = run(pipeline, pipeline.adopt(state), epochs=1, steps=steps)
        seen += numbers
        assert held_out < set(members(test))
        held_out = set(members(test))
    assert sorted([*seen, *held_out]) == list(range(400)) and abs(len(held_out) - 80) < 12


@pytest.mark.parametrize("chosen", [["=blocks"], ["=split"], ["=blocks", "=split"]])
@pytest.mark.parametrize("shuffled", [False, True])
def test_blocks_that_init_chose_stay_through_a_delivery(chosen, shuffled):
    def sides(count):
        train, test = blocks(count).split([0.8, 0.2], grown_from=205)
        return batched(train.shuffle() if shuffled else train), members(test)

    (old, _), (new, held_out) = sides(205), sides(300)
    first = old.adopt(fl.State(1, carry=tuple((name, (2,)) for name in chosen)))
    seen, state = run(old, first, steps=9)
    rest, _ = run(new, new.adopt(state), epochs=1)
    assert sorted(seen + rest + held_out) == list(range(300))


def test_a_split_of_an_appended_cache_keeps_its_sides_by_itself(tmp_path):
    def sides(count):
        stored = fl.cache(indexed(count), tmp_path, version="1", append=True, workers=0)
        return stored.split([0.8, 0.2])

    held_out = members(sides(200)[1])
    seen, state, pipeline = deliver(lambda n: sides(n)[0].shuffle(), PLAN)
    seen += [n for batch, _ in pipeline.iterate(state, epochs=1) for n in batch]
    assert members(sides(360)[1])[:40] == held_out
    assert sorted(seen + members(sides(360)[1])) == list(range(360))


def beside_others(records, **options):
    others = fl.source(range(10**6, 10**6 + 12))
    return fl.mix({"web": records, "other": others}, {"web": 3, "other": 1}, **options)


COUNTED = {
    "shuffled": lambda n: indexed(n).shuffle(),
    "in lanes": lambda n: indexed(n).shuffle(lanes=2),
    "repeated": lambda n: indexed(n).shuffle().repeat_each(2),
    "a part": lambda n: mixed(indexed(n)),
    "a part in lanes": lambda n: mixed(indexed(n), lanes=2),
    "a part of one pass": lambda n: beside_others(indexed(n), length="once"),
    "in a window of several epochs": lambda n: mixed(indexed(n)).filter(np.isfinite, window=90),
}


@pytest.mark.parametrize("first_steps", [2, 10, 13])
@pytest.mark.parametrize("name", COUNTED)
def test_progress_is_true_at_every_step_while_data_grows(name, first_steps):
    state, rows, own = batched(COUNTED[name](20)).init(1), 0, 0
    for count, steps in (20, first_steps), (28, 1), (32, 25), (40, 50):
        pipeline = batched(COUNTED[name](count))
        state = pipeline.adopt(through_json(state))
        for _ in range(steps):
            batch, state = pipeline.step(state)
            rows, own = rows + len(batch), own + len(numbers_in(batch))
            counts = pipeline.progress(state)
            assert counts[""].samples == rows
            assert counts.get("web", counts[""]).samples == own
    assert {len(numbers) for name, numbers in state.carry if "lacked" in name} == {1}


def test_more_attached_records_leave_a_split_as_it_was():
    def training(noises):
        noisy = fl.source({"speech": np.arange(20)}).attach("noise", indexed(noises))
        return noisy.split([0.8, 0.2])[0].shuffle().batch(2)

    state = training(5).skip(training(5).init(), 3)
    assert training(9).adopt(state) == state


def test_columns_of_files_that_have_grown_together_are_taken_in(tmp_path):
    def pairs():
        columns = {side: JsonLines(tmp_path / side) for side in ("left", "right")}
        return batched(fl.source(columns).shuffle().map(lambda pair: pair["left"]))

    for side in "left", "right":
        (tmp_path / side).mkdir()
        write(tmp_path / side, "0.jsonl", range(20))
    seen, state = run(pairs(), pairs().init(), steps=2)
    for side in "left", "right":
        write(tmp_path / side, "1.jsonl", range(20, 30))
    assert sorted(seen + run(pairs(), pairs().adopt(state), epochs=1)[0]) == list(range(30))


def test_of_two_splits_only_the_first_is_named_while_it_would_move():
    def training(count):
        return batched(indexed(count).split([0.8, 0.2])[0].split([0.5, 0.5])[0])

    with pytest.raises(fl.StateMismatch) as caught:
        training(300).adopt(training(200).init())
    assert re.findall(r"grown_from=(\d+)", str(caught.value)) == ["200"]


def test_a_subset_of_an_appended_cache_is_split_by_its_own_length(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(2):
        write(tmp_path / "data", f"{number}.jsonl", range(40 * number, 40 * number + 40))
        cached = READERS["cached"](tmp_path / "data")
    assert [len(members(part)) for part in cached[:10].split([0.8, 0.2])] == [8, 2]


def test_a_part_may_join_a_mix_as_another_grows():
    old = batched(fl.mix({"web": indexed(20).shuffle()}, {"web": 1}))
    parts = {"web": indexed(30).shuffle(), "new": fl.source([10**6])}
    new = batched(fl.mix(parts, {"web": 1, "new": 1}))
    seen, state = run(old, old.init(), steps=2)
    seen += run(new, new.adopt(state), steps=20)[0]
    assert sorted(seen[:30]) == list(range(30))


def test_a_mix_whose_blocks_are_shuffled_downstream_takes_in_a_block_of_another_size():
    def web(count):
        return fl.mix({"web": blocks(count)}, {"web": 1}).shuffle(blocks=2)

    seen, _, _ = deliver(web, [(200, 7), (284, 64)])
    assert sorted(seen) == list(range(284))


def test_the_old_blocks_are_still_decoded_once_in_a_grown_epoch():
    data = Compressed(500)
    _, state, _ = deliver(lambda n: blocks(n).shuffle(blocks=3), [(400, 50)])
    pipeline = batched(fl.source(data).shuffle(blocks=3))
    adopted = pipeline.adopt(state)
    data.decoded.clear()
    list(pipeline.iterate(adopted, epochs=1))
    assert all(start % data.blocks == 0 for start in data.decoded)

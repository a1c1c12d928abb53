import itertools
import operator
from dataclasses import replace

import numpy as np
import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.pipeline.load import Workspace
from functional_loader.pipeline.task_results import ResultCache
from tests.laws.compare import through_json
from tests.pipeline.running import epoch, failing_on, first, flat, take
from tests.sources.http_server import serve


def letters(parts, interleave=1, **options):
    return fl.stream(parts, iter, interleave, **options)


@pytest.mark.parametrize("window", [1, 3, None])
@pytest.mark.parametrize(
    ("interleave", "expected"), [(1, "abcdefgh"), (2, "adbecfhg"), (9, "adehbfcg")]
)
def test_open_parts_take_turns_and_empty_ones_are_passed(interleave, expected, window):
    stream = letters(["", "abc", "", "d", "efg", "h", ""], interleave, window=window)
    assert "".join(epoch(stream)) == expected


def test_one_part_serves_any_number_of_hosts():
    pipeline = fl.stream([10], range).batch(4, "pad")
    steps = zip(*(epoch(pipeline.shard(index, 4)) for index in range(4)), strict=True)
    assert flat(batch.data[batch.valid] for step in steps for batch in step) == list(range(10))


def test_a_shuffle_permutes_the_parts_and_mixes_within_windows():
    stream = fl.stream(range(0, 200, 10), lambda n: range(n, n + 10), window=20).shuffle()
    samples = epoch(stream)
    assert sorted(samples) == list(range(200))
    windows = [samples[start : start + 20] for start in range(0, 200, 20)]
    parts = [sorted({n // 10 for n in window}) for window in windows]
    assert all(len(pair) == 2 for pair in parts) and parts != sorted(parts)
    assert all([n % 10 for n in window] != list(range(10)) * 2 for window in windows)
    assert samples != epoch(stream, number=1)


def test_a_resume_reads_only_the_open_parts_again():
    opened = []

    def stream():
        return fl.stream(range(9), lambda n: opened.append(n) or [n] * 10, 2, window=4).batch(4)

    batches, state = take(stream(), 13)
    opened.clear()
    assert stream().step(through_json(state))[0].tolist() == [4, 5, 4, 5] == batches[-1].tolist()
    assert opened == [4, 5]


def test_a_folder_or_a_glob_gives_its_files_in_order(tmp_path):
    for name in ("b.txt", "a.txt", "c.md", ".hidden"):
        (tmp_path / name).write_text(name)

    def read(path):
        with open(path) as file:
            yield from file

    assert epoch(fl.stream(tmp_path, read)) == ["a.txt", "b.txt", "c.md"]
    assert epoch(fl.stream(f"{tmp_path}/*.txt", read)) == ["a.txt", "b.txt"]


def test_a_part_that_has_shrunk_since_the_state_was_saved_is_named():
    _, state = take(fl.stream(["x.txt"], lambda _: range(9), window=2), 5)
    with pytest.raises(fl.SourceError, match=r"x\.txt ends after 3 samples"):
        fl.stream(["x.txt"], lambda _: range(3), window=2).step(state)


def test_a_stream_with_no_samples_is_an_error():
    with pytest.raises(fl.PipelineError, match="yield no samples"):
        first(letters(["", ""]))


def test_a_reader_may_yield_the_same_object_again():
    def read(count):
        sample = {}
        for sample["n"] in range(count):
            yield sample

    assert first(fl.stream([3], read).batch(3))["n"].tolist() == [0, 1, 2]


def test_a_reader_that_fails_while_it_catches_up_says_so():
    """A replacement worker is given a later window, and the place of an earlier one."""
    program = fl.stream([9, 9], lambda n: map(failing_on(0), range(n)), window=2)._program
    cache = ResultCache(ahead=2)
    next(program.plan(fl.State(0), cache))
    (ahead,) = (expected.entries for expected in cache.expected.values())
    _, summary = program.compute(ahead[-1].task, {}, Workspace())
    assert "no use for 0" in str(summary.failures[0])


@pytest.mark.parametrize("listed", [False, True])
def test_a_stream_notices_a_file_of_another_size_at_a_resume(listed, tmp_path):
    def pipeline(lines):
        (path := tmp_path / "rows.jsonl").write_text("".join(f"{n}\n" for n in lines))
        return fl.stream([path] if listed else tmp_path, sources.read_json_lines, window=2)

    _, state = take(pipeline(range(9)), 3)
    with pytest.raises(fl.StateMismatch, match=r"another size.*adopt"):
        pipeline(range(1, 9)).step(state)
    shorter = pipeline(range(6))
    assert shorter.step(shorter.adopt(state, inexact=True))[0] == 3
    released = replace(state, carry=tuple(entry for entry in state.carry if entry[0] != "~files"))
    assert pipeline(range(9)).step(released) == pipeline(range(9)).step(state)


@pytest.mark.parametrize("finish", [lambda p: p, lambda p: p.filter(lambda _: True)])
def test_an_adopted_stream_state_gives_one_batch_whatever_was_stepped_before(finish):
    def pipeline(window):
        return finish(fl.stream([99], range, window=window)).batch(2)

    adopted = pipeline(4).adopt(take(pipeline(8), 4)[1], inexact=True)
    used = pipeline(4)
    state = used.init()
    for _ in range(3):
        _, state = used.step(state)
    assert used.step(adopted)[0].tolist() == pipeline(4).step(adopted)[0].tolist() == [8, 9]


def hundreds(part):
    return range(1000 * part, 1000 * part + 300)


def test_a_shuffled_stream_interleaves_unless_told_otherwise():
    def parts_in_a_batch(pipeline):
        return len(set(first(pipeline.batch(64)) // 1000))

    def long_part(part):
        return [1000 * part] * 2000

    assert parts_in_a_batch(fl.stream(range(20), long_part).shuffle()) == 8
    assert parts_in_a_batch(fl.stream(range(20), long_part, interleave=1).shuffle()) == 1
    assert parts_in_a_batch(fl.stream(range(20), long_part)) == 1


def test_a_run_with_a_chosen_interleave_refuses_another():
    state = fl.stream(range(20), hundreds).shuffle().init()
    one_by_one = fl.stream(range(20), hundreds, interleave=1).shuffle()
    with pytest.raises(fl.StateMismatch, match="Leave out interleave="):
        one_by_one.step(state)
    assert one_by_one.adopt(state, inexact=True) == one_by_one.init()


def missed_in_one_pass(stream, lanes, total):
    batches, _ = take(stream.shuffle(lanes=lanes).batch(lanes * 5), total // lanes // 5)
    return 1 - len(set(flat(batches))) / total


@pytest.mark.parametrize(("parts", "lanes"), [(12, 8), (100, 64), (48, 64)])
def test_lanes_cover_one_pass_of_equal_parts(parts, lanes):
    assert missed_in_one_pass(fl.stream(range(parts), hundreds), lanes, 300 * parts) < 0.02


def unequal_files(folder):
    edges = np.cumsum([0, *np.random.default_rng(0).integers(100, 1500, 16)])
    for number, span in enumerate(itertools.pairwise(edges)):
        lines = (f'{{"n": {100_000 + n}}}\n' for n in range(*span))
        (folder / f"{number:02}.jsonl").write_text("".join(lines))
    return int(edges[-1])


def test_lanes_cover_one_pass_of_unequal_files(tmp_path):
    total = unequal_files(tmp_path)
    stream = fl.stream(tmp_path, sources.read_json_lines).map(operator.itemgetter("n"))
    assert missed_in_one_pass(stream, 8, total) < 0.02


def test_files_are_dealt_alike_from_a_url_on_any_host_and_after_a_resume(tmp_path):
    def rows(folder):
        stream = fl.stream([f"{folder}/{n:02}.jsonl" for n in range(16)], sources.read_json_lines)
        return stream.shuffle(lanes=4).map(operator.itemgetter("n")).batch(400)

    unequal_files(tmp_path)
    batches, _ = take(rows(tmp_path), 40)  # Into each lane's second epoch.
    state = rows(tmp_path).skip(rows(tmp_path).init(), 20)
    with serve(tmp_path) as server:
        assert rows(server.url).init() == rows(tmp_path).init()
        own, _ = take(rows(server.url).shard(1, 2), 20, state)
    assert flat(own) == flat(batch[200:] for batch in batches[20:])


def test_two_iterators_that_take_turns_each_keep_their_reader():
    opened = []
    pipeline = fl.stream([0], lambda part: opened.append(part) or range(1000), window=4).batch(4)
    iterators = [pipeline.iterate(pipeline.init(seed), steps=20) for seed in (0, 1)]
    assert len(list(zip(*iterators, strict=True))) == 20
    assert len(opened) == 2

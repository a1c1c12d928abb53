"""`adopt`: going on from a state of another pipeline."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.sources import JsonLines
from tests.laws.compare import through_json
from tests.pipeline.running import (
    DOCUMENTS,
    LENGTHS,
    STREAM,
    document,
    mix_of_ranges,
    numbers,
    take,
)


def test_adopt_drops_the_weights_of_other_parts():
    two, three = mix_of_ranges("a", "b"), mix_of_ranges("a", "b", "c")
    adopted = three.adopt(two.reweigh(two.init(), {"a": 1, "b": 0}))
    assert take(three, 9, adopted)[0] == take(three, 9)[0]


def test_only_the_window_that_was_open_at_a_ramp_keeps_its_size():
    def pipeline(length, window):
        documents = numbers(200).map(lambda n: np.full(4, n))
        return documents.pack(length, split=True, window=window)

    _, state = take(pipeline(8, 8), 2)
    _, state = take(pipeline(16, 32), 2, pipeline(16, 32).adopt(state))
    assert dict(state.carry)["window"] == (8, 32)


def tokens(batches):
    found = np.concatenate([batch["tokens"].ravel() for batch in batches])
    return found[found > 0].tolist()


def without_notes(state):
    return replace(state, carry=tuple(entry for entry in state.carry if entry[0][0] != "~"))


@pytest.mark.parametrize("source", [numbers(300), STREAM])
def test_an_edited_filter_is_noticed_and_adopt_says_what_it_may_cost(source):
    def pipeline(keep):
        return source.filter(keep).map(document).pack(16).batch(2)

    _, state = take(pipeline(bool), 5)
    edited = pipeline(lambda n: n % 50)
    with pytest.raises(fl.StateMismatch, match=r"open window of pack.*exclude.*adopt"):
        edited.step(through_json(state))
    with pytest.raises(fl.StateMismatch, match=r"Up to 10 outputs .* repeated.*inexact=True"):
        edited.adopt(state)
    adopted = edited.adopt(state, inexact=True)
    assert edited.step(adopted)[1] == edited.step(without_notes(state))[1] != state
    assert pipeline(lambda n: n > 0).adopt(state) == state


@pytest.mark.parametrize("length", [100, 512, 700])
@pytest.mark.parametrize("around", [lambda p: p, lambda p: fl.mix({"a": p}, {"a": 1})])
@pytest.mark.parametrize(
    "source", [numbers(6000), fl.stream([0, 3000], lambda at: range(at, at + 3000))]
)
def test_a_length_ramp_gives_every_token_once(source, around, length):
    def pipeline(length):
        documents = source.shuffle().map(lambda n: np.arange(3) + 3 * n + 1)
        return around(documents.pack(length, split=True))

    before, state = take(pipeline(400), 9)
    state = pipeline(length).adopt(state)
    after, state = take(pipeline(length), 1, through_json(state))
    counts = Counter(tokens(before + after))
    for batch, _ in pipeline(length).iterate(through_json(state), steps=400):
        counts.update(tokens([batch]))
        if len(counts) == 18000:
            break
    assert (len(counts), counts.total()) == (18000, 18000)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("ramp", [(16, 24, 48, 13), (32, 16, 16, 40)])
def test_ramps_within_one_window_give_every_token_once(ramp, split, shuffled, lengths):
    def pipeline(length):
        rows = DOCUMENTS.pack(length, split=split, lengths=lengths, window=200)
        return (rows.shuffle() if shuffled else rows).batch(2)

    batches, state = [], pipeline(ramp[0]).init()
    for length, steps in zip(ramp, [3, 2, 0, None], strict=True):
        adopted = through_json(pipeline(length).adopt(state))
        for batch, state in pipeline(length).iterate(adopted, epochs=1, steps=steps):
            batches.append(batch)
            assert pipeline(length).adopt(state) == state
        state = adopted if steps == 0 else state
    assert sorted(tokens(batches)) == np.concatenate(list(map(document, range(300)))).tolist()
    assert "offset:resized" not in dict(state.carry)


def test_a_ramp_in_lanes_gives_each_shard_its_rows_and_no_token_twice():
    def pipeline(length):
        return numbers(300).shuffle(lanes=2).map(document).pack(length).shuffle().batch(2)

    before, state = take(pipeline(16), 5)
    after, _ = take(pipeline(24), 20, pipeline(24).adopt(state))
    assert max(Counter(tokens(before + after)).values()) == 1
    second = pipeline(24).shard(1, 2)
    assert second.step(second.adopt(state))[0]["tokens"].tolist() == after[0]["tokens"][1:].tolist()


@pytest.mark.parametrize(
    ("old", "new", "cost"),
    [
        (DOCUMENTS.pack(16), DOCUMENTS.pack(32).shuffle(), "cursor 9 of another order"),
        (DOCUMENTS.pack(16), numbers(299).shuffle().map(document).pack(32), "another order"),
        (DOCUMENTS.pack(16).filter(len), DOCUMENTS.pack(32).filter(len), "repeats 9 rows"),
    ],
)
def test_a_ramp_with_another_change_or_a_later_stage_is_not_called_exact(old, new, cost):
    _, state = take(old, 9)
    with pytest.raises(fl.StateMismatch, match=cost):
        new.adopt(state)
    assert take(new, 1, new.adopt(state, inexact=True))[0][0]["tokens"].shape == (32,)


def test_a_ramp_from_a_state_without_notes_loses_nothing_and_says_what_it_repeats():
    before, state = take(DOCUMENTS.pack(16, split=True), 9)
    longer = DOCUMENTS.pack(32, split=True)
    with pytest.raises(fl.StateMismatch, match="repeats 9 rows of its open window"):
        longer.adopt(without_notes(state))
    state = longer.adopt(without_notes(state), inexact=True)
    after = [batch for batch, _ in longer.iterate(state, epochs=1)]
    assert len(set(tokens(before + after))) == LENGTHS.sum()


def test_changed_files_of_a_stream_are_not_adopted_between_windows_either(tmp_path):
    def pipeline(count):
        (tmp_path / "rows.jsonl").write_text("".join(f"{n}\n" for n in range(count)))
        return fl.stream(tmp_path, sources.read_json_lines, window=2)

    _, state = take(pipeline(9), 4)
    with pytest.raises(fl.StateMismatch, match="files that have changed"):
        pipeline(8).adopt(state)


@pytest.mark.parametrize("split", [False, True])
def test_a_ramp_between_windows_is_exact(split):
    def pipeline(length):
        return numbers(64).map(lambda n: np.full(4, n + 1)).pack(length, split=split, window=8)

    before, state = take(pipeline(16), 4)
    after, _ = take(pipeline(32), 6, pipeline(32).adopt(state))
    assert sorted(tokens(before + after)) == np.arange(1, 65).repeat(4).tolist()


def test_a_file_of_the_same_size_with_other_contents_is_not_adopted_silently(tmp_path):
    def lines(text):
        (tmp_path / "a.jsonl").write_text(text)
        return fl.source(JsonLines(tmp_path / "a.jsonl")).batch(1)

    before = lines("1\n2\n3\n")
    _, state = before.step(before.init())
    with pytest.raises(fl.StateMismatch, match="files that have changed"):
        lines("3\n2\n1\n").adopt(state)

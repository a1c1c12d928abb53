import itertools

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import (
    DOCUMENTS,
    LENGTHS,
    document,
    epoch,
    even_mix,
    first,
    numbers,
    take,
)


def with_images(number):
    return {"tokens": document(number), "images": [b"%d" % number] * (number % 3), "id": number}


ILLUSTRATED = numbers(300).shuffle().map(with_images)


def check_kept_fields_match_segments(batch):
    assert type(batch["id"]) is list
    for row, ids in enumerate(batch["id"]):
        assert batch["segment_ids"][row].max() == len(ids)
        assert batch["images"][row] == [with_images(n)["images"] for n in ids]
        for segment, number in enumerate(ids, 1):
            tokens = batch["tokens"][row][batch["segment_ids"][row] == segment]
            assert set(tokens // 100) == {number + 1}


@pytest.mark.parametrize("collate", [None, fl.PadToLongest()])
@pytest.mark.parametrize(
    "options", [{}, {"split": True}, {"lengths": LENGTHS}, {"max_segments": 1}]
)
def test_kept_fields_come_with_their_segments_and_are_never_stacked(options, collate):
    batches = epoch(
        ILLUSTRATED.pack(16, keep=["images", "id"], **options).batch(4, collate=collate)
    )
    for batch in batches:
        check_kept_fields_match_segments(batch)
    assert {n for batch in batches for ids in batch["id"] for n in ids} == set(range(300))


def test_an_excluded_document_takes_its_kept_fields_with_it():
    packed = ILLUSTRATED.pack(32, keep=["images", "id"]).batch(2)
    gone, *others = first(packed)["id"][0]
    batch = first(packed.exclude([("source", gone)]))
    assert batch["id"][0] == others
    check_kept_fields_match_segments(batch)


@pytest.mark.parametrize("split", [False, True])
def test_no_row_has_more_than_max_segments(split):
    rows = epoch(DOCUMENTS.pack(24, max_segments=3, split=split))
    assert max(row["segment_ids"].max() for row in rows) == 3
    tokens = [token for row in rows for token in row["tokens"].tolist() if token]
    assert sorted(tokens) == np.concatenate(list(map(document, range(300)))).tolist()
    assert len(rows) <= 112  # The segments alone need 100.


def test_a_new_row_length_is_exact_under_max_segments():
    old, new = (DOCUMENTS.pack(n, max_segments=2, split=True) for n in (16, 8))
    rows, state = take(old, 7)
    rows += [row for row, _ in new.iterate(new.adopt(state), epochs=1)]
    tokens = [token for row in rows for token in row["tokens"].tolist() if token]
    assert sorted(tokens) == np.concatenate(list(map(document, range(300)))).tolist()


def seq2seq(number):
    return {"inputs": document(number), "targets": document(number)[: number % 5], "id": number}


@pytest.mark.parametrize("too_long", ["truncate", "skip"])
def test_fields_with_their_own_lengths_have_matching_segments(too_long):
    pairs, widths = numbers(300).shuffle().map(seq2seq), {"inputs": 20, "targets": 3}
    packed = pairs.pack(widths, keep=["id"], too_long=too_long)
    rows = epoch(packed)
    for row, (field, width) in itertools.product(rows, widths.items()):
        assert row[field].shape == (width,)
        for segment, number in enumerate(row["id"], 1):
            own = row[f"{field}_segment_ids"] == segment
            assert row[field][own].tolist() == seq2seq(number)[field][:width].tolist()
            assert row[f"{field}_positions"][own].tolist() == list(range(own.sum()))
    expected = [n for n in range(300) if too_long == "truncate" or len(seq2seq(n)["targets"]) < 4]
    assert sorted(n for row in rows for n in row["id"]) == expected
    lengths = {field: [len(seq2seq(n)[field]) for n in range(300)] for field in widths}
    stated = pairs.pack(widths, keep=["id"], too_long=too_long, lengths=lengths)
    np.testing.assert_equal(epoch(stated), rows)


def test_other_lengths_for_the_fields_are_not_adopted_in_silence():
    old, new = (numbers(300).map(seq2seq).pack({"inputs": n, "targets": 8}) for n in (20, 40))
    _, state = take(old, 5)
    with pytest.raises(fl.StateMismatch, match="inexact=True"):
        new.adopt(state)
    np.testing.assert_equal(new.step(new.adopt(state, inexact=True))[0], first(new))


def test_a_mask_is_not_dropped_for_having_no_length():
    pairs = fl.source([{"inputs": [1, 2], "targets": [3, 4], "loss_mask": [0, 1]}])
    with pytest.raises(fl.SampleError, match=r"'loss_mask' keeps tokens out.*length too"):
        first(pairs.pack({"inputs": 4, "targets": 4}))


@pytest.mark.parametrize("packs_each_part", [False, True])
def test_part_ids_say_where_each_token_came_from(packs_each_part):
    def packed(pipeline):
        return pipeline.pack(16, split=True, part_ids=["web", "a/b", "books"])

    parts = {"web": fl.source([[7, 7, 7]] * 5), "a/b": fl.stream([0], lambda _: [[8, 8]] * 3)}
    if packs_each_part:
        pipeline = fl.mix(
            {name: packed(part) for name, part in parts.items()}, dict.fromkeys(parts, 1)
        )
    else:
        pipeline = packed(fl.mix(parts, dict.fromkeys(parts, 1), 21))
    batch = first(pipeline.batch(8))
    pairs = zip(batch["tokens"].ravel().tolist(), batch["part_ids"].ravel().tolist(), strict=True)
    assert set(pairs) == {(7, 0), (8, 1), (0, -1)}


def test_part_ids_need_a_mix_and_all_its_parts():
    with pytest.raises(fl.PipelineError, match="it lacks 'b'"):
        even_mix(DOCUMENTS, DOCUMENTS).pack(16, part_ids=["a", "c"])
    with pytest.raises(fl.SampleError, match="this record is in none"):
        first(DOCUMENTS.pack(16, part_ids=["a"]))


@pytest.mark.parametrize("split", [False, True])
def test_spare_leaves_room_for_the_tokens_that_a_map_may_add(split):
    def lengthened(number):
        return np.arange(LENGTHS[number] + number % 4) + 100 * (number + 1)

    documents = numbers(300).shuffle().map(lengthened)
    with pytest.raises(fl.SampleError, match="give spare="):
        epoch(documents.pack(16, split=split, lengths=LENGTHS, spare=2))
    rows = epoch(documents.pack(16, split=split, lengths=LENGTHS, spare=3))
    for row in rows:  # The padding is at the end, and no segment is empty.
        ids = np.trim_zeros(row["segment_ids"], "b")
        assert set(np.diff(ids, prepend=0)) <= {0, 1}
    tokens = [token for row in rows for token in row["tokens"].tolist() if token]
    assert sorted(tokens) == np.concatenate(list(map(lengthened, range(300)))).tolist()


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        ({"a": 4}, {"split": True}, "takes no fields=, split= or spare="),
        ({"a": 0}, {}, "The length of 'a'"),
        ({"a": 4}, {"lengths": LENGTHS}, r"a dict for \['a'\]"),
        (4, {"fields": ["a"], "keep": ["a"]}, "cannot keep 'a'"),
        (4, {"keep": ["positions"]}, "cannot keep 'positions'"),
        (4, {"max_segments": 0}, "max_segments"),
        (4, {"part_ids": True}, "a list of the names"),
        (4, {"spare": 3}, "no use without lengths="),
    ],
)
def test_options_that_do_not_go_together_are_refused(length, options, message):
    with pytest.raises(fl.PipelineError, match=message):
        DOCUMENTS.pack(length, **options)


def test_init_can_measure_a_sharded_pack_in_lanes_with_spare():
    documents = numbers(300).shuffle(lanes=2).map(document)
    host = documents.pack(16, lengths=LENGTHS, spare=1).batch(4).shard(1, 2)
    assert first(host)["tokens"].shape == (2, 16)

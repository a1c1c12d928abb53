import json
from collections import UserList

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.material import Stored
from tests.pipeline.running import epoch, first, take

L = 8


def documents(lengths):
    """No two tokens are equal, and none is 0."""
    return np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])


def speech_lengths(count):
    """Mostly short with a long tail, as the speeches of a play are."""
    normal = np.random.RandomState(0).standard_normal(count)
    return np.ceil(np.exp(3.2 + normal)).astype(int)


def segments(rows):
    found = []
    for row in rows:
        ids = row["segment_ids"]
        used = np.count_nonzero(ids)
        assert ids[0] == 1 and set(np.diff(ids[:used])) <= {0, 1}
        assert not row["tokens"][used:].any() and not row["positions"][used:].any()
        for segment in range(1, ids.max() + 1):
            assert row["positions"][ids == segment].tolist() == list(range(sum(ids == segment)))
            found.append(row["tokens"][ids == segment].tolist())
    return found


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("window", [1, 3, None])
@pytest.mark.parametrize("how", ["split", "truncate", "skip"])
def test_no_token_is_lost_or_repeated(how, window, stated):
    lengths = [0, 1, L, L + 1, 2 * L + 1, 0, 2 * L + 1, 1, 1, L + 1, L, 0]
    whole = [document.tolist() for document in documents(lengths)]
    options = {"split": True} if how == "split" else {"too_long": how}
    packed = fl.source(whole).pack(L, window=window, lengths=lengths if stated else None, **options)
    found = segments(epoch(packed))
    if how == "split":
        assert [token for piece in found for token in piece] == list(range(1, sum(lengths) + 1))
        assert all(any(set(piece) <= set(document) for document in whole) for piece in found)
    else:
        assert sorted(found) == [d[:L] for d in whole if d and (how == "truncate" or len(d) <= L)]


def test_fields_are_packed_in_step_each_with_its_pad_and_dtype():
    samples = [
        {"x": np.array([1, 2], np.uint16), "y": [3, 4], "z": np.ones((2, 2), "f4"), "url": "a"},
        {"x": [], "y": [], "z": [], "url": "b"},
        {"x": np.array([5], np.uint16), "y": [6], "z": np.ones((1, 2), "f4"), "url": "c"},
    ]
    row = first(fl.source(samples).pack(4, fields=["x", "y", "z"], pad={"y": -100}))
    assert {name: (array.tolist(), array.dtype) for name, array in row.items()} == {
        "x": ([1, 2, 5, 0], "uint16"),
        "y": ([3, 4, 6, -100], "int64"),
        "z": ([[1, 1]] * 3 + [[0, 0]], "float32"),
        "segment_ids": ([1, 1, 2, 0], "int32"),
        "positions": ([0, 1, 0, 0], "int32"),
    }


@pytest.mark.parametrize("bare", [[7, 8], (7, 8), np.array([7, 8]), b"\7\10", range(7, 9)])
def test_a_bare_sequence_comes_out_as_tokens(bare):
    assert first(fl.source([bare]).pack(3, pad=9))["tokens"].tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    ("samples", "options", "why"),
    [
        ([[1], [1] * 9], {}, "record 1: its 9 tokens do not fit a row of 8"),
        ([[1], [1] * 9], {"lengths": [1, 9]}, "record 1: its 9 tokens do not fit a row of 8"),
        ([[1], [1, 2]], {"lengths": [1, 3]}, "record 1: its length is 2, but lengths= says 3"),
        ([[1], [1] * 9], {"lengths": [1, 8], "split": True}, "record 1: its length is 9"),
        ([[1], [1]], {"lengths": [1, -1]}, "record 1: lengths= says -1"),
        ([{"a": [1], "b": [1, 2]}], {}, "record 0: fields are packed in step"),
        ([{"a": [1], "id": 3}], {}, "record 0: field 'id' is no sequence"),
        ([{"a": [1]}], {"fields": "b"}, "record 0: there is no field 'b'"),
        (["text"], {}, "record 0: field 'tokens' is text"),
        ([np.ones(1, "u1")], {"pad": -1}, "cannot hold the pad value -1"),
        ([np.ones(1, "u1"), np.ones(1, "i4")], {}, "record 0 has .*uint8.* record 1 has .*int32"),
    ],
)
def test_a_document_that_does_not_fit_is_named(samples, options, why):
    with pytest.raises(fl.SampleError, match=why):
        epoch(fl.source(samples).pack(L, **options))


@pytest.mark.parametrize("length", [512, 2048])
@pytest.mark.parametrize(
    ("options", "most"), [({"too_long": "truncate"}, 0.01), ({"split": True}, 0.005)]
)
def test_the_default_window_leaves_little_padding(length, options, most):
    packed = fl.source(documents(speech_lengths(16_384))).shuffle().pack(length, **options)
    ids = np.concatenate([batch["segment_ids"] for batch in epoch(packed.batch(64))])
    assert np.mean(ids == 0) <= most


def test_a_packed_state_stays_under_400_bytes_and_grows_only_with_the_parts():
    def saved(pipeline):
        return take(pipeline.batch(8), 3, far(pipeline))[1].to_dict()

    def size_of_place(parts):
        """Without the note of the sources' sizes, which is three numbers for each."""
        state = saved(fl.mix(parts, dict.fromkeys(parts, 1)))
        assert len(state["carry"].pop("~sizes")) == 3 * len(parts)
        return len(json.dumps(state))

    def far(pipeline):
        return pipeline.adopt(fl.State(2**64 - 1, epoch=10**6, cursor=10**11))

    huge = fl.source(range(10**12)).shuffle().map(lambda n: [n] * 9)
    packed = huge.filter(len).pack(32, split=True)
    assert len(json.dumps(saved(packed))) < 400
    mixes = [dict.fromkeys("abcd"[:count], packed) for count in (1, 2, 4)]
    one, two, four = map(size_of_place, mixes)
    assert two < 400
    assert one < two < four < one + 3 * 130


@pytest.mark.parametrize(
    "group",
    [
        lambda p, lengths: p.pack(512, too_long="truncate", lengths=lengths).batch(16, "pad"),
        lambda p, lengths: p.pack(2048, too_long="truncate", lengths=lengths).batch(8, "pad"),
        lambda p, lengths: p.pack(512, split=True, lengths=lengths).batch(16, "pad"),
        lambda p, lengths: p.bucket({32: 64, 4096: 32}, lengths=lengths),
    ],
)
def test_with_lengths_each_of_8_shards_reads_about_an_eighth(group):
    lengths, reads = speech_lengths(6000), []
    source = fl.source(range(6000)).shuffle().map(lambda n: reads.append(n) or np.ones(lengths[n]))
    pipeline, read = group(source, lengths), set()
    state = pipeline.init()
    assert len(reads) <= 64
    reads.clear()
    pipeline.explain(pipeline.skip(state, 9))
    assert reads == []
    for index in range(8):
        epoch(pipeline.shard(index, 8))
        assert len(reads) <= 1.2 / 8 * 6000
        read.update(reads)
        reads.clear()
    assert len(read) == 6000


def test_pack_refuses_a_tuple_of_sequences_and_its_advice_works():
    pairs = fl.source([([1, 2, 3], [4, 5, 6])])
    with pytest.raises(fl.SampleError, match="tuple of 2 sequences"):
        first(pairs.pack(3))
    named = pairs.map(lambda pair: {"tokens": pair[0], "labels": pair[1]})
    assert first(named.pack(3))["labels"].tolist() == [4, 5, 6]
    assert first(fl.source([(1, 2, 3)]).pack(3))["tokens"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("lengths", [None, True])
def test_documents_that_are_too_long_are_counted(lengths):
    documents = fl.source(Stored(100, 0, 10))
    for pipeline in (
        documents.pack(6, fields=["tokens"], too_long="skip", lengths=lengths),
        documents.bucket({6: 4}, too_long="skip", lengths=lengths),
    ):
        with fl.Loader(pipeline, 0) as loader:
            list(loader.iterate(pipeline.init(), epochs=1))
            assert loader.stats()["skipped"] == 30


@pytest.mark.parametrize(
    "mask",
    [
        {"loss_mask": [0, 0, 1]},
        {"completion_mask": np.array([False, False, True])},
        {"labels": [-100, -100, 7]},
    ],
)
def test_fields_cannot_leave_out_what_decides_the_loss(mask):
    source = fl.source([{"input_ids": [5, 6, 7], "id": 1, **mask}])
    with pytest.raises(fl.SampleError, match=rf"Give fields=\['input_ids', '{min(mask)}'\]"):
        first(source.pack(3, fields=["input_ids"]).on_error("skip"))
    followed = source.pack(3, fields=["input_ids", *mask]).batch(1).map(fl.causal_lm)
    assert first(followed)["labels"].tolist() == [[-100, -100, 7]]


def test_fields_may_leave_out_masks_that_change_nothing():
    sample = {"input_ids": [5, 6], "attention_mask": [1, 1], "labels": [5, 6]}
    assert first(fl.source([sample]).pack(2, fields=["input_ids"]))["input_ids"].tolist() == [5, 6]
    sample = {"input_ids": [5, 6], "loss_mask": [0, 1], "labels": [-100, 6]}
    row = first(fl.source([sample]).pack(2, fields=["input_ids", "labels"]))
    assert row["labels"].tolist() == [-100, 6]


def test_truncation_that_cuts_off_every_label_is_refused():
    source = fl.source([{"input_ids": [5] * 6, "loss_mask": [0] * 5 + [1]}] * 4)
    with pytest.raises(fl.PipelineError, match=r"cuts off every label. Use rows longer than 4"):
        first(source.pack(4, too_long="truncate"))
    assert first(source.pack(6, too_long="truncate"))["loss_mask"].sum() == 1


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("split", [False, True])
def test_a_batch_is_packed_at_once_with_the_bytes_of_its_single_rows(split, stated, monkeypatch):
    lengths = np.arange(400) % L + 1
    samples = [
        {"tokens": d, "labels": d.astype(np.uint16), "pairs": np.stack([d, -d], 1).astype("f4")}
        for d in documents(lengths)
    ]
    rows = fl.source(samples).shuffle()
    rows = rows.pack(L, split=split, window=150, lengths=lengths if stated else None)
    singly = epoch(rows.map(dict).batch(64))
    monkeypatch.delattr("functional_loader.pipeline.stages.pack._Packing.assemble")
    for found, expected in zip(epoch(rows.batch(64)), singly, strict=True):
        assert list(found) == list(expected)
        for field, array in expected.items():
            np.testing.assert_array_equal(found[field], array, strict=True)


def test_a_source_is_asked_for_the_lengths_of_the_packed_field():
    class Pairs(UserList):
        lengths = np.full(4, 9)

        def lengths_of(self, field):
            return np.array([len(record[field]) for record in self])

    source = fl.source(Pairs([{"short": [1, 2], "long": [3] * 9}] * 4))
    assert first(source.pack(4, fields=["short"], lengths=True))["short"].tolist() == [1, 2, 1, 2]


def test_max_segments_holds_where_each_field_has_its_length():
    rows = fl.source([{"a": [1], "b": [2]}] * 6).pack({"a": 8, "b": 8}, max_segments=2)
    assert [row["a_segment_ids"].max() for row in epoch(rows)] == [2, 2, 2]


@pytest.mark.parametrize("fields", [["positions"], ["tokens", "segment_ids"]])
def test_fields_cannot_be_those_that_a_pack_adds(fields):
    with pytest.raises(fl.PipelineError, match="and none of"):
        fl.source([{"tokens": [1]}]).pack(4, fields=fields)

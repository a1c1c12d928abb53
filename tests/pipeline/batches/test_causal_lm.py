import functools

import numpy as np
import pytest

import functional_loader as fl

NO = -100


def first(pipeline):
    return pipeline.step(pipeline.init())[0]


def test_unsigned_tokens_become_int64_with_no_label_on_padding_or_a_first_token():
    documents = [np.array(tokens, np.uint16) for tokens in ([0, 6, 0], [8], [65535, 2])]
    batch = first(fl.source(documents).pack(7, split=True).batch(1).map(fl.causal_lm))
    assert batch.pop("use_cache") is False
    assert {array.dtype.name for array in batch.values()} == {"int64"}
    assert {name: array.tolist() for name, array in batch.items()} == {
        "input_ids": [[0, 6, 0, 8, 65535, 2, 0]],
        "position_ids": [[0, 1, 2, 0, 0, 1, 0]],
        "labels": [[NO, 6, 0, NO, NO, 2, NO]],
    }


@pytest.mark.parametrize(
    "fields",
    [
        *({name: [1, 0, 1]} for name in ("loss_mask", "assistant_masks", "completion_mask")),
        {"labels": [5, NO, 7]},
        {"loss_mask": [True, False, True], "attention_mask": [1] * 3, "token_type_ids": [0] * 3},
    ],
)
def test_masks_and_labels_are_heeded(fields):
    documents = [{"input_ids": [5, 6, 7], **fields}] * 2
    batch = first(fl.source(documents).pack(7).batch(1).map(fl.causal_lm))
    assert batch["labels"].tolist() == [[NO, NO, 7, NO, NO, 7, NO]]
    assert "attention_mask" not in batch


def test_an_excluded_document_is_padding_between_the_others():
    rows = (
        fl.source([[5, 6], [7, 8], [9, 10]]).pack(6, split=True).batch(1).exclude([("source", 1)])
    )
    batch = first(rows.map(functools.partial(fl.causal_lm, cu_seqlens=True)))
    assert batch["labels"].tolist() == [[NO, 6, NO, NO, NO, 10]]
    assert batch["position_ids"][0, 4:].tolist() == [0, 1]
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4, 6]


def test_filler_rows_have_no_labels():
    data, valid = first(fl.source([[5, 6]]).pack(2).batch(2, "pad").map(fl.causal_lm))
    assert (data["labels"].tolist(), valid.tolist()) == ([[NO, 6], [NO, NO]], [True, False])


def test_edges_part_rows_documents_and_padding():
    rows = fl.source([[1] * 6, [2]]).pack(5, split=True).batch(2)
    batch = first(rows.map(functools.partial(fl.causal_lm, cu_seqlens=True)))
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 5, 6, 7, 10]
    assert (batch["cu_seq_lens_q"].dtype, batch["max_length_k"]) == (np.int32, 5)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"mask": [0, 1]}, "a mask for the loss 'loss_mask'"),
        ({"attention_mask": [1, 0]}, "without padding"),
        ({"loss_mask": [1, 0.5]}, "only 0 and 1"),
    ],
)
def test_a_field_that_would_go_unheeded_is_refused(fields, advice):
    with pytest.raises(fl.SampleError, match=advice):
        first(fl.source([{"input_ids": [5, 6], **fields}]).pack(2).batch(1).map(fl.causal_lm))


def test_it_says_where_it_belongs():
    with pytest.raises(fl.SampleError, match="downstream of batch"):
        first(fl.source([[5, 6]]).pack(2).map(fl.causal_lm).batch(1))
    with pytest.raises(fl.SampleError, match="takes packed batches"):
        first(fl.source([{"input_ids": [5, 6]}]).batch(1).map(fl.causal_lm))


@pytest.mark.parametrize("fields", [{"labels": [NO] * 3}, {"assistant_masks": [1, 0, 0]}])
def test_a_batch_with_nothing_to_learn_is_refused_unless_it_is_allowed(fields):
    rows = fl.source([{"input_ids": [5, 6, 7], **fields}] * 2).pack(6).batch(1)
    with pytest.raises(fl.SampleError, match=f"no token to learn.*{min(fields)}.*allow_no_labels"):
        first(rows.map(fl.causal_lm))
    batch = first(rows.map(fl.causal_lm(allow_no_labels=True)))
    assert batch["labels"].tolist() == [[NO] * 6]


def test_the_start_of_a_long_prompt_and_a_row_of_padding_are_not_refused():
    rows = fl.source([{"input_ids": [5] * 6, "loss_mask": [0] * 5 + [1]}]).pack(3, split=True)
    for batches in (rows.batch(1), rows.batch(1).exclude([("source", 0)])):
        assert first(batches.map(fl.causal_lm))["labels"].tolist() == [[NO] * 3]


def test_shifted_targets_are_the_next_tokens_of_the_same_document():
    documents = [np.array(tokens, np.uint16) for tokens in ([4, 0, 65535], [8], [9, 2])]
    batch = first(fl.source(documents).pack(7, split=True).batch(1).map(fl.causal_lm(shift=True)))
    assert batch["loss_mask"].dtype == bool
    assert {name: array.tolist() for name, array in batch.items()} == {
        "input_ids": [[4, 0, 65535, 8, 9, 2, 0]],
        "position_ids": [[0, 1, 2, 0, 0, 1, 0]],
        "segment_ids": [[1, 1, 1, 2, 3, 3, 0]],
        "targets": [[0, 65535, 0, 0, 2, 0, 0]],
        "loss_mask": [[1, 1, 0, 0, 1, 0, 0]],
    }


def test_no_target_crosses_the_end_of_a_row():
    rows = fl.source([[1, 2, 3, 4, 5, 6]]).pack(3, split=True)
    batch = first(rows.batch(2).map(fl.causal_lm(shift=True)))
    assert batch["targets"].tolist() == [[2, 3, 0], [5, 6, 0]]
    assert batch["loss_mask"].tolist() == [[1, 1, 0]] * 2


@pytest.mark.parametrize(
    ("fields", "target"), [({"assistant_masks": [1, 0, 1]}, 7), ({"labels": [5, NO, 3]}, 3)]
)
def test_masks_and_labels_shift_with_the_targets(fields, target):
    rows = fl.source([{"input_ids": [5, 6, 7], **fields}] * 2).pack(6)
    data, _ = first(rows.batch(2, "pad").map(fl.causal_lm(shift=True)))
    assert data["targets"].tolist() == [[0, target, 0] * 2, [0] * 6]
    assert data["loss_mask"].tolist() == [[0, 1, 0] * 2, [0] * 6]


@pytest.mark.parametrize("shift", [False, True])
def test_kept_fields_and_part_ids_come_through(shift):
    documents = fl.source([{"tokens": [5, 6], "weight": 0.5}])
    rows = fl.mix({"a": documents}, {"a": 1}).pack(5, keep=["weight"], part_ids=["b", "a"])
    pipeline = rows.batch(2).map(fl.causal_lm(shift=shift))
    batch, _ = pipeline.step(pipeline.init())
    assert batch["weight"] == [[0.5, 0.5]] * 2
    assert batch["part_ids"].tolist() == [[1, 1, 1, 1, -1]] * 2


def test_a_kept_field_is_never_overwritten():
    rows = fl.source([{"tokens": [5, 6], "position_ids": [3, 4]}]).pack(4, keep=["position_ids"])
    pipeline = rows.batch(1).map(fl.causal_lm)
    with pytest.raises(fl.SampleError, match="makes 'position_ids' itself"):
        pipeline.step(pipeline.init())


def test_the_edges_of_microbatches_are_refused():
    rows = fl.source([[1, 2, 3]] * 4).pack(3).batch(4, "drop", microbatches=2)
    with pytest.raises(fl.SampleError, match="cannot stack cu_seqlens"):
        first(rows.map(fl.causal_lm(cu_seqlens=True)))

"""`batch(microbatches=)`. `tests/laws` checks its order, with lanes and shards."""

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.pipeline import flagged
from functional_loader.tools import preview
from functional_loader.tools.checking import Findings, check
from tests.pipeline.running import DOCUMENTS, epoch, first, lists, numbers, odd, take


def test_it_is_the_plain_batch_reshaped_and_has_its_states():
    rows = fl.source({"x": np.arange(72).reshape(24, 3), "name": list("abcdef" * 4)}).shuffle()
    (plain, _), state = take(rows.batch(6), 2)
    (batch, _), after = take(rows.batch(6, microbatches=2), 2)
    assert batch["x"].tolist() == plain["x"].reshape(2, 3, 3).tolist()
    assert batch["name"] == [plain["name"][:3], plain["name"][3:]]
    assert after == state


def test_bare_arrays_have_microbatches_in_the_middle_of_an_epoch_too():
    assert {batch.shape for batch in epoch(numbers(40).batch(4, microbatches=1))} == {(1, 4)}


def test_a_shard_reads_only_its_columns():
    read = []
    pipeline = numbers(8).map(lambda n: read.append(n) or n).batch(8, microbatches=2).shard(1, 2)
    assert lists(epoch(pipeline)) == [[[2, 3], [6, 7]]]
    assert read == [2, 3, 6, 7]


@pytest.mark.parametrize("windows", [False, True])
def test_a_shard_reads_the_same_lanes_as_without_microbatches(windows):
    rows = numbers(200).shuffle(lanes=4)
    rows = rows.filter(odd) if windows else rows
    plain, divided = (first(rows.batch(16, microbatches=k).shard(1, 4)) for k in (None, 2))
    assert divided.tolist() == plain.reshape(2, 2).tolist()


def test_flags_have_the_same_two_axes():
    batch = first(numbers(3).batch(4, "pad", microbatches=2))
    assert batch.data.tolist() == [[0, 1], [2, 0]]
    assert batch.valid.tolist() == [[True, True], [True, False]]


def test_a_collator_gets_all_rows_so_that_microbatches_have_one_shape():
    ragged = fl.source([[1], [2], [3], [4, 4]])
    assert first(ragged.batch(4, collate=fl.PadToLongest(), microbatches=2)).shape == (2, 2, 2)
    assert first(ragged.batch(4, collate=list, microbatches=2)) == [[[1], [2]], [[3], [4, 4]]]
    columns = numbers(4).batch(4, collate=lambda rows: [np.array(rows)] * 2, microbatches=2)
    assert lists(first(columns)) == [[[0, 1], [2, 3]]] * 2


def test_a_field_without_a_row_for_each_sample_is_refused():
    joined = numbers(4).batch(4, collate=lambda rows: {"x": np.zeros(8)}, microbatches=2)
    with pytest.raises(fl.PipelineError, match="field 'x': collate gave it 8 items for 4 rows"):
        first(joined)


@pytest.mark.parametrize("shift", [False, True])
def test_causal_lm_takes_microbatches(shift):
    packed = DOCUMENTS.pack(16)
    plain, divided = (
        first(packed.batch(4, "pad", microbatches=k).map(fl.causal_lm(shift=shift))).data
        for k in (None, 2)
    )
    name = "targets" if shift else "labels"
    assert divided[name].tolist() == plain[name].reshape(2, 2, 16).tolist()


def test_a_preview_shows_every_row(tmp_path):
    rows = fl.source({"id": range(7100, 7104), "name": ["ant", "bee", "cow", "doe"]})
    page = preview(rows.batch(4, microbatches=2), path=tmp_path / "batch.html").read_text()
    assert page.index("record 3") < page.index(">7103<") < page.index("doe")


def test_check_gives_the_maps_microbatches():
    def needs_two_axes(batch):
        return batch[:, 1]

    pipeline = numbers(11).batch(4, "drop", microbatches=2).map(needs_two_axes)
    assert check(pipeline, 0, 0) == Findings(records=11)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: numbers(12).batch(6, microbatches=4), "a multiple of 4"),
        (lambda: numbers(11).batch(4, microbatches=2), 'last batch.*Use remainder="drop"'),
        (lambda: numbers(8).shuffle(lanes=4).batch(4, microbatches=2), "2 microbatches of 4 lanes"),
        (lambda: numbers(12).batch(6, microbatches=2).shard(0, 2), "batch size of 4 or 8"),
        (lambda: numbers(10).batch(4, microbatches=2).shard(0, 2), "last batch"),
        (lambda: numbers(8).group(odd, 2).batch(microbatches=2), "size of one microbatch"),
        (lambda: numbers(8).batch(4, microbatches=0), "microbatches must be"),
        (
            lambda: flagged(
                numbers(9).batch(4, "pad", microbatches=2), 0, 2, drops=True, fills=True
            ),
            "filler of microbatches",
        ),
    ],
)
def test_what_cannot_be_divided_is_refused_at_once(make, message):
    with pytest.raises(fl.PipelineError, match=message):
        make()

"""`find`: the steps and rows in which records come."""

import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import DOCUMENTS, mix_of_ranges, numbers


class InBlocks:
    blocks = 37

    def __len__(self):
        return 1500

    def __getitem__(self, index):
        return index


BLOCKS = fl.source(InBlocks())
SHUFFLED = numbers(40).shuffle()
PIPELINES = {
    "in order": numbers(50).batch(8, "pad"),
    "dropped": numbers(1500).shuffle().batch(64, "drop"),
    "wrapped": numbers(7).shuffle().batch(16, "wrap"),
    "a shard": numbers(90).shuffle(lanes=2).batch(8, "drop").shard(1, 2),
    "blocks": BLOCKS.shuffle(blocks=3).batch(50),
    "blocks in lanes": BLOCKS.shuffle(blocks=2, lanes=7).batch(49),
    "regrouped": BLOCKS.split([0.9, 0.1])[0].shuffle(blocks=2).batch(50),
    "slices": numbers(90)[80:2:-3].shuffle().repeat_each(3)[:50].batch(4),
    "a split": numbers(2000).split([0.2, 0.8])[1].batch(100),
    "draws": numbers(30).sample(np.arange(30), 50).batch(4),
    "a concat": fl.concat([SHUFFLED, numbers(30)[[5, 3, 5]], numbers(9)]).shuffle().batch(4),
    "a zip": fl.zip({"x": numbers(30), "y": numbers(60)[::2]}).shuffle().batch(4),
    "a mix": fl.mix({"a": SHUFFLED, "b": numbers(9)}, {0: {"a": 1}, 99: {"a": 1, "b": 2}}).batch(8),
    "mixed batches": fl.mix({"a": SHUFFLED.batch(3), "b": SHUFFLED.batch(5)}, {"a": 1, "b": 1}),
    "batched batches": SHUFFLED.batch(3, "drop").batch(2),
    "mixed lanes": mix_of_ranges("a", "b").shuffle(lanes=2).batch(4),
    "packed": DOCUMENTS.pack(16, split=True).batch(4),
    "a stream": fl.stream([20, 30], range).shuffle().batch(4),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_find_agrees_with_explain_at_every_step(name):
    pipeline = PIPELINES[name]
    first = state = pipeline.skip(pipeline.init(3), 2)
    placed = []
    for step in range(60):
        placed += [(*record[:4], step) for record in pipeline.explain(state) if record.valid]
        state = pipeline.skip(state, 1)
    wanted = {record[1:4] for record in placed[:: len(placed) // 3]}
    expected = [record for record in placed if record[1:4] in wanted]
    assert list(pipeline.find(wanted, first, 60)) == expected


def test_a_record_is_found_among_a_trillion_without_a_replay():
    web = fl.source(range(10**12)).shuffle()
    pipeline = fl.mix({"web": web, "code": web}, {"web": 3, "code": 1}).batch(1000)
    state = pipeline.init(1)
    (found,) = pipeline.find([("web", 123456789)], state, 10**12 // 750)
    batch, _ = pipeline.step(pipeline.skip(state, found.step))
    assert batch[found.row] == 123456789
    assert pipeline.find([found], state, found.step) == ()


def test_an_excluded_record_is_not_found_and_results_can_be_excluded():
    pipeline = SHUFFLED.batch(4)
    found = pipeline.find([7], pipeline.init(), 20)
    assert [record.step // 10 for record in found] == [0, 1]
    assert repr(found).split()[:5] == ["step", "row", "source", "record", "name"]
    assert pipeline.exclude(found).find([7], pipeline.init(), 20) == ()


@pytest.mark.parametrize(("records", "why"), [([40], "no record 40"), ([("web", 1)], "'web'")])
def test_an_unknown_record_is_an_error(records, why):
    with pytest.raises(fl.PipelineError, match=f"find .*{why}"):
        SHUFFLED.find(records, SHUFFLED.init(), 1)


def test_records_that_attach_draws_are_found():
    speech = fl.source({"speech": np.arange(12)}).shuffle()
    pipeline = speech.attach("noise", fl.source(np.arange(4))).batch(3)
    batches = [batch for batch, _ in pipeline.iterate(pipeline.init(), steps=4)]
    expected = np.argwhere(np.array([batch["noise"] for batch in batches]) == 2).tolist()
    found = pipeline.find([("noise", 2)], pipeline.init(), 4)
    assert [[each.step, each.row] for each in found] == expected and len(expected) == 3


def test_a_record_is_found_in_a_concat_that_also_has_a_zip():
    pairs = fl.zip({"x": numbers(4), "y": numbers(4)})
    pipeline = fl.concat([pairs, fl.source(range(4), name="last")]).batch(2, collate=list)
    (found,) = pipeline.find([("last", 3)], pipeline.init(), 4)
    assert (found.step, found.row) == (3, 1)

import os
import time

import numpy as np
import pytest

import functional_loader as fl
from functional_loader._util.extras import require
from functional_loader.errors import MissingExtra
from functional_loader.tools.checking import check
from tests.tools.material import LENGTHS, Compressed, document, documents, kinds, numbers

BAD = [0, 1, 2, 50, 198, 199]


def fragile(sample):
    if np.ravel(sample)[0] in BAD:
        raise ValueError("broken")
    return sample


def frail(pipeline=None):
    return (pipeline or numbers()).map(fragile, name="frail")


def listed(findings):
    assert findings.stopped is None
    return [record[:2] for fault in findings.faults for record in fault.records]


PIPELINES = {
    **{name: frail().batch(16, name) for name in ("keep", "drop", "wrap", "pad")},
    "shuffled": frail().shuffle().batch(16, "drop"),
    "no batch": frail(),
    "sharded": frail().batch(16, "drop").shard(0, 4).map(lambda batch: batch.reshape(2, 2)),
    "padded": frail().batch(16, "pad").shard(1, 2).map(lambda b: b.data[b.valid]),
    "partitioned": frail().partition(1, 4).batch(16),
    "replaced": frail().on_error("replace").batch(16),
    "skipped": frail().on_error("skip", limit=1).batch(16, "drop"),
    "within a part": fl.concat([frail().on_error("replace")]).batch(16),
    "above a window": frail().filter(lambda n: True, window=32).batch(16, "drop"),
    "below a window": frail(numbers().filter(lambda n: True, window=32)).batch(16, "wrap"),
    "twice": frail(numbers().repeat_each(2)).batch(16),
    "pack": frail(documents()).pack(16, window=32).batch(4, "drop"),
    "planned pack": frail(documents()).pack(16, split=True, lengths=LENGTHS).batch(4),
    "bucket": frail(documents()).bucket({4: 8, 12: 4}).shard(0, 2),
    "planned bucket": frail(documents()).bucket({4: 8, 12: 4}, lengths=LENGTHS),
    "stream": frail(fl.stream([200], range, window=32)).batch(16, "drop"),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_every_bad_record_is_listed_once(name):
    findings = check(PIPELINES[name], 0, 2 if name in ("skipped", "pack", "sharded") else 0)
    assert [index for _, index in listed(findings)] == BAD
    assert {fault[1:] for fault in findings.faults} == {("frail", "ValueError: broken")}
    assert findings.records == (400 if name == "twice" else 200)


@pytest.mark.parametrize("kind", sorted(kinds().keys() - {"replace", "skip"}))
def test_sound_pipelines_have_no_faults(kind):
    findings = check(kinds()[kind], 0, 0)
    assert (findings.faults, findings.stopped) == ([], None)


def test_an_endless_mix_is_checked_for_one_epoch_of_each_part():
    inner = fl.mix({"c": frail(numbers(2)).filter(lambda n: True)}, {"c": 1})
    parts = {"rare": frail(), "common": numbers(7), "inner": inner, "never": frail()}
    weights = {0: {"rare": 1e-3, "common": 1, "never": 0}, 10**9: {"inner": 1}}
    findings = check(fl.mix(parts, weights).batch(8), 0, 0)
    assert listed(findings) == [("inner/c", 0), ("inner/c", 1), *(("rare", n) for n in BAD)]
    assert findings.records == 209


def test_a_filter_may_keep_nothing_of_a_part():
    mix = fl.mix({"a": numbers(1), "b": frail().profile()}, {"a": 1, "b": 1})
    assert listed(check(mix.filter(bool).batch(8), 0, 0)) == [("b", n) for n in BAD]


def test_a_partition_stays_where_a_subset_depends_on_it():
    assert listed(check(frail().partition(1, 3)[[0, 5, 66]], 0, 0)) == [("", 1), ("", 199)]


def test_lengths_follow_their_part_of_a_mix():
    wrong = np.where(np.arange(200) == 77, 12, LENGTHS)
    mix = fl.mix({"a": documents(), "b": documents()}, {"a": 1, "b": 1})
    findings = check(mix.pack(16, lengths={"a": LENGTHS, "b": wrong}).batch(4), 0, 0)
    assert listed(findings) == [("b", 77)]


def test_parts_that_do_not_fit_each_other():
    mix = fl.mix({"a": numbers(), "b": numbers().map(str)}, {"a": 9, "b": 1})
    assert {source for source, _ in listed(check(mix.batch(16), 0, 0))} == {"b"}


@pytest.mark.parametrize("collate", [None, np.stack])
def test_records_that_do_not_fit_their_batch(collate):
    pipeline = numbers().map(lambda n: np.zeros(2 + (n in BAD))).batch(20, collate=collate)
    assert listed(check(pipeline, 0, 0)) == [("", index) for index in BAD]


def test_documents_that_are_too_long():
    pipeline = numbers().map(document).pack(10).batch(4)
    assert listed(check(pipeline, 0, 0)) == [("", n) for n in np.flatnonzero(LENGTHS > 10)]


def test_a_stream_goes_on_with_the_next_part():
    pipeline = fl.stream([47, 196], lambda n: map(fragile, range(n, n + 9))).batch(4)
    faults = check(pipeline, 0, 0).faults
    assert [fault.records[0][1:] for fault in faults] == [(2, "part 196"), (3, "part 47")]


def test_a_stage_below_batch_fails_for_a_batch():
    (fault,) = check(numbers(8).batch(4).map(lambda b: 1 / (int(b[0]) - 4)), 0, 0).faults
    assert fault.records == () and "position 4" in fault.error


def deadly(pipeline):
    return pipeline.map(lambda n: os._exit(1) if n in (28, 29, 30, 31, 39) else n)


DEADLY = {
    "in a batch": deadly(frail(numbers(40))).batch(8),
    "above a window": deadly(frail(numbers(40))).filter(lambda _: True, window=16).batch(8),
    "below a window": deadly(frail(numbers(40)).filter(lambda _: True, window=16)).batch(8),
    "in a stream": deadly(frail(fl.stream([40], range, window=16))).batch(8),
}


@pytest.mark.parametrize("name", DEADLY)
def test_records_that_kill_workers_are_listed_with_the_rest(name):
    findings = check(DEADLY[name], 0, 2)
    assert [index for _, index in listed(findings)] == [0, 1, 2, 28, 29, 30, 31, 39]
    assert findings.faults[-1][1:] == ("", "its worker exited with status 1")
    assert findings.records == 40


def test_a_record_that_hangs_its_worker_is_listed_with_the_rest():
    pipeline = frail(numbers(60).map(lambda n: time.sleep(600) if n == 30 else n)).batch(8)
    findings = check(pipeline, 0, 1, timeout=2)
    assert [index for _, index in listed(findings)] == [0, 1, 2, 30, 50]
    assert findings.faults[3].error == "its worker made no progress for 2 s"


class Treacherous(Compressed):
    def __init__(self, accident):
        super().__init__()
        self.accident = accident

    def read_block(self, start, stop):
        return self.accident() if start == 20 else super().read_block(start, stop)


BLOCKS = {
    "in order": lambda source: frail(fl.source(source)),
    "shuffled": lambda source: frail(fl.source(source).shuffle(blocks=3)),
    "above a window": lambda source: frail(fl.source(source)).filter(lambda _: True, window=16),
    "as a column": lambda source: frail(fl.source((source, np.arange(400))).map(max)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_that_kills_workers_is_listed_once_with_the_rest(name):
    findings = check(BLOCKS[name](Treacherous(lambda: os._exit(1))).batch(8), 0, 2)
    assert [index for _, index in listed(findings)] == [0, 1, 2, 20, 50, 198, 199]
    assert "status 1 on the block of 10 records that begins here" in findings.faults[3].error


def test_a_block_that_hangs_its_worker_is_listed_with_the_rest():
    pipeline = frail(fl.source(Treacherous(lambda: time.sleep(600)))).batch(8)
    findings = check(pipeline, 0, 1, timeout=2)
    assert [index for _, index in listed(findings)] == [0, 1, 2, 20, 50, 198, 199]


def test_a_batch_that_kills_workers_is_blamed_on_no_record():
    pipeline = frail(numbers(60)).batch(8).map(lambda batch: os._exit(1) if 20 in batch else batch)
    findings = check(pipeline, 0, 1)
    assert [index for _, index in listed(findings)] == [0, 1, 2, 50]
    assert "status 1 (in the batch at position 16 of" in findings.faults[0].error


def test_a_reader_that_kills_workers_ends_only_its_own_part():
    def read(part):
        return (os._exit(1) if n == 13 else n for n in range(part, part + 10))

    findings = check(frail(fl.stream([10, 45], read, window=4)).batch(2), 0, 1)
    assert (findings.stopped, [fault.stage for fault in findings.faults]) == (None, ["", "frail"])


def test_an_interrupted_check_tells_what_it_found():
    def interrupting(n):
        if n == 30:
            raise KeyboardInterrupt

    findings = check(frail().map(interrupting).batch(16), 0, 0)
    assert len(findings.faults) == 3 and "interrupted" in findings.stopped


def test_a_missing_extra_is_no_fault_of_the_records():
    with pytest.raises(MissingExtra):
        check(numbers().map(lambda n: require("absent_library", "images", "It")).batch(4), 0, 0)


KEYS = np.arange(200) % 7
ENDLESS = fl.mix({"a": numbers(), "b": numbers(100)}, {"a": 1, "b": 1})


@pytest.mark.parametrize(
    "pipeline",
    [
        frail(ENDLESS).combine({"a": KEYS, "b": KEYS[:100]}, 8, window=32).batch(2, collate=list),
        frail(ENDLESS).group({"a": KEYS, "b": KEYS[:100]}, 2, window=32).batch(),
        frail(ENDLESS).batch(48, microbatches=16),
    ],
)
def test_each_part_is_checked_under_the_stages_that_follow_its_mix(pipeline):
    found = set(listed(check(pipeline, 0, 0)))
    assert found == {("a", n) for n in BAD} | {("b", n) for n in BAD[:4]}


def test_the_records_that_a_group_would_drop_are_checked():
    grouped = frail(numbers().group(KEYS, 16, remainder="drop")).batch()
    pipeline = grouped.map(lambda batch: batch.reshape(4, 4))
    assert [index for _, index in listed(check(pipeline, 0, 0))] == BAD


@pytest.mark.parametrize("skip", [False, True])
def test_records_that_are_excluded_downstream_of_a_mix_are_not_listed_again(skip):
    pipeline = frail(ENDLESS).batch(16).exclude({"a": BAD[1:], "b": BAD[:3]}, skip=skip)
    assert listed(check(pipeline, 0, 0)) == [("a", 0), ("b", 50)]

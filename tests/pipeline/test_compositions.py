"""Any chain of stages either works or is refused with one of the package's errors.

The laws check the results of the chains that their generator knows to be allowed. These tests take
stages in every order, and look only for an exception that comes from a fault of the package.
"""

import itertools
import random
import warnings
from contextlib import suppress

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import through_json

COUNT = 24


def document(number):
    return {"tokens": np.full(number % 5 + 1, number + 1)}


class Compressed:
    blocks = 4

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return document(index)

    def read_block(self, start, stop):
        return list(map(document, range(start, stop)))


def records():
    return fl.source(list(map(document, range(COUNT))))


def beside(pipeline, **options):
    return fl.mix({"a": pipeline, "b": pipeline}, {"a": 2, "b": 1}, **options)


LENGTHS = np.arange(COUNT) % 5 + 1
SOURCES = {
    "list": records,
    "blocks": lambda: fl.source(Compressed()),
    "stream": lambda: fl.stream([0, 8, 16], lambda at: map(document, range(at, at + 8))),
}
STAGES = {
    "shuffle": lambda p: p.shuffle(),
    "blocks": lambda p: p.shuffle(blocks=2),
    "lanes": lambda p: p.shuffle(lanes=2),
    "first": lambda p: p[:12],
    "indices": lambda p: p[[7, 1, 2, 9, 4, 3]],
    "split": lambda p: p.split([0.75, 0.25])[0],
    "sample": lambda p: p.sample(np.ones(COUNT), 12),
    "repeat_each": lambda p: p.repeat_each(2),
    "partition": lambda p: p.partition(1, 2),
    "random_map": lambda p: p.random_map(lambda sample, rng: sample),
    "batched map": lambda p: p.map(list, batched=True),
    "attach": lambda p: p.attach("other", records()),
    "replace": lambda p: p.on_error("replace"),
    "skip": lambda p: p.on_error("skip"),
    "filter": lambda p: p.filter(lambda sample: len(sample["tokens"]) != 3),
    "flat_map": lambda p: p.flat_map(lambda sample: [sample, sample]),
    "combine": lambda p: p.combine(lambda sample: 1, 2).map(lambda some: some[0]),
    "pack": lambda p: p.pack(8, fields=["tokens"]),
    "split pack": lambda p: p.pack(8, fields=["tokens"], split=True),
    "pack by lengths": lambda p: p.pack(8, fields=["tokens"], lengths=LENGTHS),
    "bucket": lambda p: p.bucket({2: 4, 8: 2}, field="tokens"),
    "group": lambda p: p.group(lambda sample: len(sample["tokens"]), 2).batch(),
    "group by array": lambda p: p.group(LENGTHS, 2).batch(),
    "batch": lambda p: p.batch(4, "pad", collate=list),
    "wrapped batch": lambda p: p.batch(4, "wrap", collate=fl.PadToLongest()),
    "shard": lambda p: p.batch(4, "drop", collate=list).shard(1, 2),
    "exclude": lambda p: p.exclude(np.array([2])),
    "exclude and skip": lambda p: p.exclude(np.array([2]), skip=True),
    "concat": lambda p: fl.concat([p, records()]),
    "zip": lambda p: fl.zip({"a": p, "b": p}).map(lambda pair: pair["a"]),
    "mix": beside,
    "mix by tokens": lambda p: beside(p, by="tokens"),
    "mix once": lambda p: beside(p, length="once"),
}


def works(source, names):
    """Whether the chain gives batches. If so, a new pipeline must resume with the same records."""

    def build():
        pipeline = SOURCES[source]()
        for name in names:
            pipeline = STAGES[name](pipeline)
        return pipeline

    try:
        pipeline = build()
        state = pipeline.init(seed=1)
        _, state = pipeline.step(state)
        expected = repr(list(pipeline.iterate(state, steps=3)))
    except fl.LoaderError:
        return False
    again = build()
    assert repr(list(again.iterate(again.adopt(through_json(state)), steps=3))) == expected
    for question in again.explain, again.progress, again.count_steps:
        with suppress(fl.LoaderError):
            question(state)
    return True


def count_working(source, chains):
    working = 0
    for names in chains:
        try:
            with warnings.catch_warnings(action="ignore"):  # Some of these chains are slow ones.
                working += works(source, names)
        except Exception as error:
            error.add_note(f"The stages were {names}.")
            raise
    return working


@pytest.mark.slow
def test_every_pair_of_stages_works_or_is_refused():
    assert count_working("list", itertools.product(STAGES, repeat=2)) > len(STAGES) ** 2 / 5


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_longer_chains_work_or_are_refused(source):
    rng = random.Random(source)
    chains = (rng.choices(list(STAGES), k=rng.choice([3, 4])) for _ in range(80))
    assert count_working(source, chains) > 4

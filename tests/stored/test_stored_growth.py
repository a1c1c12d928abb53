"""States whose data has grown in mid-epoch, and splits of such data. Never change one."""

import numpy as np
import pytest

import functional_loader as fl


class InBlocks:
    blocks = 4

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index


def numbers(count):
    return fl.source(np.arange(count))


def stream(count):
    return fl.stream(range(0, count, 4), lambda start: range(start, start + 4), 2, window=3)


PIPELINES = {
    "shuffled": lambda n: numbers(n).shuffle().batch(4),
    "blocks in lanes": lambda n: fl.source(InBlocks(n)).shuffle(blocks=2, lanes=2).batch(4),
    "repeated": lambda n: numbers(n).shuffle().repeat_each(3).batch(4),
    "a stream": lambda n: stream(n).shuffle().batch(4),
    "a stream's lanes": lambda n: stream(n).shuffle(lanes=2).batch(4),
    "a filtered mix": lambda n: (
        fl.mix({"a": numbers(n).shuffle()}, {"a": 1}).filter(bool, window=30).batch(12)
    ),
    "a split": lambda n: numbers(n).split([0.7, 0.3], grown_from=20)[0].shuffle().batch(2),
}

# The state after one step with 20 records and one with 28, adopted for 40, and what follows it.
STORED = {
    "shuffled": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 8,
            "carry": {"grown": [0, 4, 20, 0, 0, 8, 28, 0]},
            "fingerprint": 514563101994567,
        },
        "2 25 38 1 10 30 20 39 5 17 35 23 6 34 0 31 26 19 29 12",
    ),
    "blocks in lanes": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 8,
            "carry": {"grown": [0, 4, 20, 0, 0, 8, 28, 0]},
            "fingerprint": 514563079283036,
        },
        "25 6 22 2 28 5 33 0 24 31 20 35 15 37 9 38 13 26 10 23",
    ),
    "repeated": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 8,
            "carry": {"grown": [0, 4, 20, 0, 0, 8, 28, 0]},
            "fingerprint": 514563080972020,
        },
        "18 9 9 9 4 4 4 24 24 24 38 38 38 13 13 13 11 11 11 30",
    ),
    "a stream": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 8,
            "carry": {
                "grown": [0, 2, 5, 2, 0, 3, 7, 3],
                "offset": [2],
                "stream": [2, 0, 2, 1, 3, 2, 3],
            },
            "fingerprint": 1928534822461604,
        },
        "19 5 0 1 6 7 2 20 3 36 37 21 22 23 38 39 13 12 32 34",
    ),
    "a stream's lanes": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 8,
            "carry": {
                "=dealing": [1],
                "@0": [0, 0, 4, 0],
                "@0:grown": [0, 2, 5, 1, 0, 2, 7, 2],
                "@0:offset": [1],
                "@0:stream": [1, 1, 2, 1, 2, 2, 1],
                "@1": [0, 0, 4, 0],
                "@1:grown": [0, 2, 5, 1, 0, 3, 7, 2],
                "@1:offset": [1],
                "@1:stream": [1, 1, 2, 1, 2, 2, 1],
            },
            "fingerprint": 1928534836910480,
        },
        "10 18 2 12 11 4 3 14 19 6 13 15 36 37 24 25 20 21 33 35",
    ),
    "a filtered mix": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 24,
            "carry": {
                "/a": [514563101994567, 0, 0, 4294967296],
                "/a:grown": [1, 10, 20, 0, 1, 10, 28, 0],
                "mix": [0],
                "offset": [24],
                "window": [0, 30],
            },
            "fingerprint": 4248962718732871,
        },
        "9 11 8 6 3 4 29 22 30 7 24 37 13 32 27 10 28 25 39 17 5 34 21 31 18 26 33 19 35 20 "
        "2 36 23 38 9 32 35 34 19 27 11 28 10 6 30 38 31 12 2 4 14 15 36 37 1 24 23 8 26 20",
    ),
    "a split": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 4,
            "carry": {"grown": [0, 2, 14, 0, 0, 4, 20, 0]},
            "fingerprint": 514563077532072,
        },
        "25 18 31 0 27 36 19 12 35 20",
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_stored_state_with_deliveries_goes_on_with_the_same_records(name):
    state, expected = STORED[name]
    steps = PIPELINES[name](40).iterate(fl.State.from_dict(state), steps=5)
    assert np.concatenate([batch for batch, _ in steps]).tolist() == list(
        map(int, expected.split())
    )


def test_a_stored_state_can_take_in_new_records():
    stored = {
        "format": 1,
        "seed": 7,
        "epoch": 0,
        "cursor": 8,
        "carry": {"~sizes": [717960949029, 20, 129576222784]},
        "fingerprint": 2710997767335495,
    }
    pipeline = PIPELINES["shuffled"](30)
    batch, _ = pipeline.step(pipeline.adopt(fl.State.from_dict(stored)))
    assert batch.tolist() == [1, 10, 24, 5]

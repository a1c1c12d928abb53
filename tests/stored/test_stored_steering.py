"""States that a run has steered, and orders that `catalogue.py` cannot write. Never change one."""

import numpy as np
import pytest

import functional_loader as fl

NUMBERS = fl.source(range(20), name="numbers")
DOCUMENTS = fl.source(np.arange(150_000).reshape(-1, 100)).shuffle()
MIXED = fl.mix({"a": NUMBERS.shuffle(), "b": fl.source(range(50, 60))}, {"a": 9, "b": 1}).batch(8)
EXCLUDED = [("numbers", n) for n in range(0, 20, 2)]
PARTS = {"a": fl.source(np.arange(3000).reshape(-1, 10)), "b": fl.source(-np.ones((9, 10), int))}
ROWS = (
    fl.mix(PARTS, {"a": 1, "b": 0})
    .pack(8, split=True, window=200)
    .map(lambda row: row["tokens"][0])
    .batch(9)
)


def shuffled_rows(length):
    rows = DOCUMENTS.pack(length, split=True).shuffle()
    return rows.map(lambda row: row["tokens"][::100]).batch(1)


def in_groups(action):
    halves = NUMBERS.shuffle().group(lambda n: n % 2, 4, remainder="keep")
    return halves.map(lambda n: n + 0 // (n % 3)).on_error(action).batch()


def packed(length):
    return DOCUMENTS.pack(length, split=True).map(lambda row: row["tokens"][::100]).batch(1)


def after(pipeline, steps=1):
    return pipeline.skip(pipeline.init(seed=7), steps)


def plain(pipeline):
    return pipeline, lambda: after(pipeline)


CASES = {
    "reweigh in a window": (ROWS, lambda: ROWS.reweigh(after(ROWS, 2), {"a": 0, "b": 1})),
    "reweigh": (MIXED, lambda: MIXED.reweigh(after(MIXED), {"a": 1, "b": 3})),
    "another row length": (packed(512), lambda: packed(512).adopt(after(packed(256), 4))),
    "another length of shuffled rows": (
        shuffled_rows(512),
        lambda: shuffled_rows(512).adopt(after(shuffled_rows(256), 4)),
    ),
    "replace in a group": plain(in_groups("replace")),
    "skip in a group": plain(in_groups("skip")),
    "exclude": plain(NUMBERS.shuffle().batch(6).exclude(EXCLUDED)),
    "exclude in a window": plain(NUMBERS.shuffle().filter(bool).batch(6).exclude(EXCLUDED)),
    "stratified split": plain(NUMBERS.split([0.75, 0.25], stratify=np.arange(20) % 3)[0].batch(6)),
}

STORED = {
    "reweigh in a window": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 18,
            "carry": {
                "/a": [3590021054119034, 0, 0, 4294967296],
                "/b": [1958672954211450, 0, 0, 0],
                "mix": [0],
                "offset": [18],
                "weights": [339704032701110, 0, 4294967296],
                "weights:promptly": [1],
                "window": [0, 200],
            },
            "fingerprint": 4248962703985009,
        },
        [144, -1, -1, -1, -1, -1, -1, -1, -1],
    ),
    "reweigh": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 8,
            "carry": {
                "/a": [2710997767335495, 0, 8, 0],
                "/b": [3535473358847098, 0, 0, 0],
                "mix": [8],
                "weights": [339704032701110, 1073741824, 3221225472],
            },
            "fingerprint": 4248962729027794,
        },
        [50, 6, 51, 52, 53, 54, 55, 56],
    ),
    "another row length": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 4,
            "carry": {
                "offset": [2],
                "offset:resized": [1024],
                "window": [0, 1024],
                "~offset": [0, 1024, 512, 4, 1024],
            },
            "fingerprint": 736577406240018,
        },
        [[149324, 33824, 66224, 68324, 76124, 58224]],
    ),
    "exclude": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 6,
            "carry": {},
            "fingerprint": 2710997767335495,
        },
        [11, 1, 1, 5, 5, 17],
    ),
    "exclude in a window": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 6,
            "carry": {"offset": [6], "window": [0, 20], "~offset": [2505971241, 256, 0, 6, 0]},
            "fingerprint": 2710997726492487,
        },
        [11, 3, 1, 1, 5, 17],
    ),
    "stratified split": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 6,
            "carry": {},
            "fingerprint": 2710997768067537,
        },
        [13, 16, 12, 18, 2, 5],
    ),
    "another length of shuffled rows": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 4,
            "carry": {
                "offset": [0],
                "offset:resized": [1024, 256, 4],
                "window": [0, 1024],
                "~offset": [0, 1024, 512, 4, 1024],
            },
            "fingerprint": 736577377520316,
        },
        [[16828, 126428, 69128, 113428, 113028, 60728]],
    ),
    "replace in a group": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 4,
            "carry": {"offset": [4], "window": [0, 20], "~offset": [1570793153, 1024, 0, 4, 0]},
            "fingerprint": 2710997723160699,
        },
        [14, 2, 4, 2],
    ),
    "skip in a group": (
        {
            "format": 1,
            "seed": 7,
            "epoch": 0,
            "cursor": 4,
            "carry": {"offset": [4], "window": [0, 20], "~offset": [1570793153, 1024, 0, 4, 0]},
            "fingerprint": 2710997723160699,
        },
        [14, 4, 2],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_gives_the_stored_batch(name):
    (pipeline, reach), (state, batch) = CASES[name], STORED[name]
    state = fl.State.from_dict(state)
    assert pipeline.step(state)[0].tolist() == batch
    assert reach() == state

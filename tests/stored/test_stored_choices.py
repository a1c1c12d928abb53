"""States over files, with and without choices. If one of these fails, mend the code."""

import json

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.sources import read_json_lines

FILES = [(2, 1100), (20, 1300), (5, 400), (9, 2000), (3, 150)]
"""The length of each file's documents, and their number."""


def tokens(record):
    return np.full(len(record["text"]), record["id"])


def write(folder):
    for file, (length, count) in enumerate(FILES):
        records = ({"id": 10_000 * (file + 1) + n, "text": "x" * length} for n in range(count))
        lines = "".join(json.dumps(record) + "\n" for record in records)
        (folder / f"{file}.jsonl").write_bytes(lines.encode())
    return fl.stream(folder, read_json_lines).map(tokens)


def in_lanes(stream):
    return stream.shuffle(lanes=3).batch(6, collate=list)


def by_tokens(stream):
    parts = {"a": stream, "b": fl.source(np.zeros((7, 8), int))}
    return fl.mix(parts, {"a": 1, "b": 1}, by="tokens").batch(6, collate=list)


def ids_at_step_200(pipeline, choices):
    batch, _ = pipeline.step(pipeline.skip(pipeline.adopt(fl.State(7, carry=choices)), 200))
    return [int(row[0]) for row in batch]


@pytest.mark.parametrize(
    ("arrange", "choices", "ids"),
    [
        (in_lanes, (), [10275, 10248, 40025, 30398, 20425, 20398]),
        (
            in_lanes,
            (("=dealing", (2,)), ("=interleave", (2,))),
            [30212, 20068, 10212, 20686, 40503, 40472],
        ),
        (by_tokens, (), [10621, 10622, 10623, 10624, 0, 10625]),
        (
            by_tokens,
            (("=/a:mean", (9900,)), ("=/b:mean", (8192,))),
            [10547, 10548, 10549, 0, 0, 10550],
        ),
    ],
)
def test_a_state_gives_the_stored_records(tmp_path, arrange, choices, ids):
    assert ids_at_step_200(arrange(write(tmp_path)), choices) == ids

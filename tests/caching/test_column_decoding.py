"""Batches that are decoded by columns, against those that are decoded record by record."""

from itertools import product

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.caching import column_decoding
from functional_loader.sources import Cache
from tests.caching.support import inline, samples, typed
from tests.sources.http_server import serve

# On both sides of each size at which MessagePack changes its encoding.
EDGES = [edge + step for edge in (0, 32, 128, 2**8, 2**15, 2**16) for step in (0, 1)]
INTEGERS = [
    s * 2**n + d for n in (0, 5, 7, 8, 15, 16, 31, 32, 62) for s in (1, -1) for d in (-1, 0)
]
VALUES = {
    "integers": [*INTEGERS, 2**63 - 1, -(2**63)],
    "past int64": [1, 2**63],
    "past uint64": [1, -(2**70)],
    "floats": [0.1, -0.0, float("nan"), float("inf")],
    "booleans": [True, False],
    "mixed numbers": [1, 2.5, True],
    "mixed scalars": [np.float32(1), np.int32(1), 1],
    "a scalar and an array": [np.int8(1), np.ones(2, np.int8), np.array(1, np.int8)],
    "complex": [1j, np.complex64(2)],
    "text": ["\ud800", None, *("a" * n for n in EDGES)],
    "bytes": [bytes(n) for n in EDGES],
    "ragged": [np.arange(n).astype(np.uint8) for n in [*range(12), *EDGES]],
    "ragged of two types": [np.ones(2, np.int32), np.ones(2, np.float32)],
    "ragged with two axes": [np.ones((n, 2)) for n in range(3)],
    "empty": [np.ones(0)],
    "big-endian": [np.arange(n, dtype=">i4") for n in (2, 3)],
    "times": [np.datetime64("2020-01-01")],
    "tuples": [(1, np.ones(2)), (2, np.ones(3))],
    "lists": [[1, 2], [3], np.ones(2, int)],
    "keys in any order": [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
    "other keys": [{"a": 1}, {"a" * 40: 1}, {}, None],
    "many keys": [dict.fromkeys(range(20), n) for n in range(2)],
}


def outcome(pipeline):
    try:
        return typed(samples(pipeline))
    except fl.SampleError as error:
        return str(error)


@pytest.mark.parametrize("name", VALUES)
def test_columns_give_the_bytes_and_the_errors_of_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(column_decoding, "_LEAST_SAMPLES", 1)
    values = VALUES[name] * 2
    records = [{"first": n, "x": value, "last": value} for n, value in enumerate(values)]
    stored = inline(fl.stream([records], iter), tmp_path)
    for start in range(min(len(VALUES[name]), 4)):
        for size in 1, 2, len(values):
            for collate in None, fl.PadToLongest():
                own = stored[start:]
                by_rows = own.map(lambda row: row).batch(size, collate=collate)
                assert outcome(own.batch(size, collate=collate)) == outcome(by_rows)


def test_parts_with_numbers_of_different_types_batch_as_their_rows_do(tmp_path):
    kinds = [int, float, bool, np.int64, np.float64, np.float32, np.int8]
    parts = [inline(fl.stream([[kind(1)] * 30], iter), tmp_path / kind.__name__) for kind in kinds]
    for first, second in product(parts, repeat=2):
        for both in fl.concat([first, second]), fl.concat([first, second[:9]]):
            assert outcome(both.batch(60)) == outcome(both.map(lambda n: n).batch(60))


def table(path):
    def row(n):
        numbers = {"id": -(n**3), "odd": n % 2 == 1, "half": n / 2, "small": np.float32(n)}
        return {**numbers, "in": {"fixed": np.full((2, 2), n), "ragged": np.arange(n % 5)}}

    return inline(fl.stream([300, 500], range).map(row), path)


def test_one_record_of_a_batch_is_decoded_here_and_over_a_network(tmp_path, monkeypatch):
    def batches(rows):
        return typed(samples(rows.shuffle(blocks=2).batch(200, collate=fl.PadToLongest())))

    expected, decoded, decode = batches(table(tmp_path).map(dict)), [], column_decoding.decode
    monkeypatch.setattr(column_decoding, "decode", lambda data: decoded.append(1) or decode(data))
    with serve(tmp_path) as server:
        for place in tmp_path, server.url:
            assert batches(fl.source(Cache(place))) == expected and len(decoded) == 4
            decoded.clear()


def test_corruption_is_named_in_a_batch_of_columns(tmp_path):
    stored = table(tmp_path)
    chunk = tmp_path / "chunks/000001-000000.msgpack"
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"!")
    with pytest.raises(fl.SourceError, match=rf"{chunk.name} is corrupt at record 49\."):
        samples(stored.batch(200, collate=fl.PadToLongest()))

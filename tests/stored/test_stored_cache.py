"""Users' caches must open as they did. If one of these fails, mend the code, not the files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.sources import Cache
from tests.caching.support import contents, samples, typed

pytest.importorskip("msgpack", reason="The `tests` session has it; the `numpy` one has no extras.")

FOLDER = Path(__file__).parent / "cache_format_1"


def sample(n):
    return {
        "tokens": np.arange(n, dtype=np.uint16),
        "boxes": np.full((1, 2), n / 2, np.float32),
        "meta": (n, f"caf\u00e9 {n}", b"\xff", None, [np.int8(n), 2**70, 1j, {n: True}]),
    }


PIPELINES = {
    "indexed": fl.source(range(3)).filter(bool).map(sample),
    "stream": fl.stream([4, 0, 2], range).map(sample),
}
NUMBERS = {"indexed": [1, 2], "stream": [0, 1, 2, 3, 0, 1]}
IDENTITIES = {
    "indexed": "d10d8de7e121d64a8eaa04e82206e115",
    "stream": "392d55d7c9d4dc2932f8cdd8d6fc6fc3",
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_stored_cache_gives_its_samples_and_keeps_its_identity(name):
    source, expected = Cache(FOLDER / name), list(map(sample, NUMBERS[name]))
    assert typed(samples(fl.source(source))) == typed(expected)
    assert source.lengths.tolist() == [max(n, 1) for n in NUMBERS[name]]
    assert source.identity == IDENTITIES[name]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_stored_build_that_was_not_finished_is_finished_to_the_same_bytes(name, tmp_path):
    path = shutil.copytree(FOLDER / name, tmp_path / name)
    for file in "manifest.json", "index.bin", "chunks/000002-000000.msgpack":
        (path / file).unlink()
    fl.cache(PIPELINES[name], path, version="stored", workers=0)
    assert contents(path) == contents(FOLDER / name)


def halved(batch):
    return batch // 2


def test_a_stored_cache_that_was_appended_to_opens_and_takes_another_delivery(tmp_path):
    path = shutil.copytree(FOLDER.with_name("cache_format_2"), tmp_path / "appended")
    assert Cache(path).identity == "3823a9950d0fdde8f2a8879f0b87033d"
    stored = fl.cache(
        fl.stream([2, 1, 3], range).map(sample), path, version="stored", append=True, workers=0
    )
    assert typed(samples(stored)) == typed(list(map(sample, [0, 1, 0, 0, 1, 2])))


def test_a_stored_inference_that_was_not_finished_goes_on(tmp_path):
    path = shutil.copytree(FOLDER / "applied", tmp_path / "applied")
    pipeline = fl.source(range(9)).batch(2)
    stored = fl.cache(pipeline, path, version="stored", apply=halved, workers=0)
    assert samples(stored) == [0, 1, 2, 3, 4, 5, 3, 3, 4]  # The stored rows were not halved.

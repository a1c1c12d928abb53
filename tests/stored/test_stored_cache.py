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
